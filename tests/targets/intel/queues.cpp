// Real SYCL queues on the CPU, as PyTorch makes them on a GPU. All that is mocked here is the name of their backend.
#include <chrono>
#include <cstring>
#include <thread>

#include <sycl/sycl.hpp>

extern "C" {
sycl::backend claimed_backend = sycl::backend::ext_oneapi_level_zero;

sycl::queue *new_queue() { return new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order()); }
void *context_of(sycl::queue *queue) { return sycl::get_native<sycl::backend::opencl>(queue->get_context()); }
void *device_of(sycl::queue *queue) { return sycl::get_native<sycl::backend::opencl>(queue->get_device()); }

void copy_slowly(sycl::queue *queue, void *to, const void *from, size_t bytes) {
  queue->submit([=](sycl::handler &handler) {
    handler.host_task([=] {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      std::memcpy(to, from, bytes);
    });
  });
}
}

sycl::backend sycl::queue::get_backend() const noexcept { return claimed_backend; }
