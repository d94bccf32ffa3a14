// Real SYCL queues on the CPU, as PyTorch makes them on a GPU, and the few answers that make the CPU pass for one.
#include <dlfcn.h>

#include <future>
#include <map>
#include <sycl/sycl.hpp>

namespace ours {
#include "../../../src/terrazzo/host/native/sycl.h"
}

using namespace sycl;
using namespace sycl::ext::oneapi::experimental;

// What sycl.h says of SYCL's headers.
static_assert(sizeof(ours::sycl_handle) == sizeof(queue) && sizeof(queue) == sizeof(context));
static_assert(sizeof(ours::sycl_handle) == sizeof(event) && sizeof(event) == sizeof(kernel));
static_assert(sizeof(ours::sycl_handle) == sizeof(kernel_bundle<bundle_state::executable>));
static_assert(sizeof(ours::sycl_handle) == sizeof(kernel_bundle<bundle_state::ext_oneapi_source>));
static_assert(sizeof(ours::sycl_device) == sizeof(device) && sizeof(int) == sizeof(sycl::detail::SubmissionInfo));
static_assert(sizeof(ours::sycl_text) == sizeof(sycl::detail::string_view));
static_assert(sizeof(ours::sycl_range) == sizeof(sycl::detail::nd_range_view));
static_assert(sizeof(ours::sycl_location) == sizeof(sycl::detail::code_location));
static_assert(sizeof(ours::sycl_command_group) == sizeof(sycl::detail::type_erased_cgfo_ty));
static_assert(sizeof(ours::sycl_properties) == sizeof(property_list));
static_assert(sizeof(ours::std_function) == sizeof(std::function<void()>));
static_assert(ours::STD_CLONE == int(std::__clone_functor) && ours::SYCL_SPIRV == int(source_language::spirv));
static_assert(ours::SYCL_IN_ORDER == 1 << sycl::detail::InOrder && 0 == int(event_mode_enum::none));
static_assert(ours::SYCL_PLAIN_ARGUMENT == int(sycl::detail::kernel_param_kind_t::kind_std_layout));
static_assert(ours::SYCL_PROFILING_TAG == int(sycl::detail::CGType::ProfilingTag));
static_assert(ours::SYCL_COMPLETE == int(sycl::info::event_command_status::complete));
static_assert(ours::SYCL_FAILED == int(UR_EVENT_STATUS_ERROR));
static_assert(ours::SYCL_HAS_PROFILING_TAGS == int(aspect::ext_oneapi_queue_profiling_tag));

#define ROW(result, member, parameters, symbol) {#member, symbol},
static const std::map<std::string, const char *> symbols = {SYCL_CALLS(ROW)};

extern "C" {
int (*prepare)(const void *image, size_t bytes, std::byte **module, size_t *module_bytes);
int (*change_options)(const char *given, const char **changed);
size_t smallest_sub_group = 16;
int is_lost;

queue *new_queue(int is_in_order, int has_own_context) {
  static context common{device(cpu_selector_v)};
  device cpu(cpu_selector_v);
  return new queue(has_own_context ? context(cpu) : common, cpu,
                   is_in_order ? property_list{sycl::property::queue::in_order()} : property_list{});
}

void delete_queue(queue *dropped) { delete dropped; }
void wait_for(queue *awaited) { awaited->wait(); }
void copy(queue *on, void *to, const void *from, size_t bytes) { on->memcpy(to, from, bytes); }

// Holds a queue up until `open_gate`.
void *add_gate(queue *on) {
  auto gate = new std::promise<void>;
  on->submit([&](handler &group) { group.host_task([opened = gate->get_future().share()] { opened.wait(); }); });
  return gate;
}

void open_gate(std::promise<void> *gate) { gate->set_value(), delete gate; }
}

// Terrazzo finds these before SYCL's own.

void sub_group_sizes(std::vector<size_t> *sizes) __asm__(DEVICE_INFO("4info6device15sub_group_sizes", "6"));
void sub_group_sizes(std::vector<size_t> *sizes) { new (sizes) std::vector<size_t>{32, smallest_sub_group}; }

uint64_t free_bytes() __asm__(DEVICE_INFO("3ext5intel4info6device11free_memory", "8"));
uint64_t free_bytes() { return 1 << 28; }

void queue::wait_proxy(const sycl::detail::code_location &where) {
  if (is_lost) throw sycl::exception(errc::runtime, "the device is lost");
  reinterpret_cast<void (*)(queue *, const void *)>(dlsym(RTLD_NEXT, symbols.at("wait")))(this, &where);
}

// A CPU has no DPAS and no choice of registers, so machine.py changes the module and the options.
namespace sycl::ext::oneapi::experimental::detail {
using text = sycl::detail::string_view;
using source = kernel_bundle<bundle_state::ext_oneapi_source>;

source make_kernel_bundle_from_source(const context &owner, source_language language,
                                      const std::vector<std::byte> &bytes,
                                      std::vector<std::pair<text, text>> includes) {
  std::byte *module;
  size_t size;
  if (prepare(bytes.data(), bytes.size(), &module, &size)) throw std::runtime_error("machine.py failed");
  using Real = source (*)(const context &, source_language, const std::vector<std::byte> &, decltype(includes));
  return Real(dlsym(RTLD_NEXT, symbols.at("take_source")))(owner, language, {module, module + size}, includes);
}

kernel_bundle<bundle_state::executable> build_from_source(source &module, const std::vector<device> &devices,
                                                          const std::vector<text> &options, sycl::detail::string *log,
                                                          const std::vector<text> &names) {
  std::string given;
  for (auto each : options) given.append(given.empty() ? "" : " ").append(std::string_view(each));
  const char *changed;
  if (change_options(given.c_str(), &changed)) throw std::runtime_error("machine.py failed");
  using Real = kernel_bundle<bundle_state::executable> (*)(source &, decltype(devices), decltype(options),
                                                           decltype(log), decltype(names));
  return Real(dlsym(RTLD_NEXT, symbols.at("build")))(module, devices, {text(std::string_view(changed))}, log, names);
}
} // namespace sycl::ext::oneapi::experimental::detail
