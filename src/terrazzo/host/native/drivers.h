/* The one binding of NVIDIA's driver and AMD's HIP runtime. Most of their calls differ only in name.
   sycl.c serves HIP's column for Intel's GPUs. */
#pragma once

#include <pthread.h>

#include "internal.h"

/* These have one value in both. */
enum { OUT_OF_DEVICE_MEMORY = 2, NOT_READY = 600, RELAXED_CAPTURE = 2, NON_BLOCKING = 0x1, DISABLE_TIMING = 0x2 };

/* Each row is a member of `driver`, its parameters, and its symbols in CUDA 12 or later and in ROCm 6 or later.
   A CUDA symbol has the version suffix that cuda.h adds by macro. Stream 0 is the legacy default stream. */
#define DRIVER_CALLS(CALL)                                                                                        \
  CALL(init, (unsigned), "cuInit", "hipInit")                                                                     \
  CALL(count_gpus, (int *), "cuDeviceGetCount", "hipGetDeviceCount")                                              \
  CALL(synchronize, (void), "cuCtxSynchronize", "hipDeviceSynchronize")                                           \
  CALL(load_module, (void **, const void *), "cuModuleLoadData", "hipModuleLoadData")                             \
  CALL(get_function, (void **, void *, const char *), "cuModuleGetFunction", "hipModuleGetFunction")              \
  CALL(launch, (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,    \
                void **), "cuLaunchKernel", "hipModuleLaunchKernel")                                              \
  CALL(allocate, (void **, size_t, void *), "cuMemAllocAsync", "hipMallocAsync")                                  \
  CALL(free, (void *, void *), "cuMemFreeAsync", "hipFreeAsync")                                                  \
  CALL(memory_info, (size_t *, size_t *), "cuMemGetInfo_v2", "hipMemGetInfo")                                     \
  CALL(allocate_pinned, (void **, size_t, unsigned), "cuMemHostAlloc", "hipHostMalloc")                           \
  CALL(map_pinned, (void **, void *, unsigned), "cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer")        \
  CALL(free_pinned, (void *), "cuMemFreeHost", "hipHostFree")                                                     \
  CALL(create_stream, (void **, unsigned), "cuStreamCreate", "hipStreamCreateWithFlags")                          \
  CALL(call_on_host, (void *, void (*)(void *), void *), "cuLaunchHostFunc", "hipLaunchHostFunc")                 \
  CALL(create_event, (void **, unsigned), "cuEventCreate", "hipEventCreateWithFlags")                             \
  CALL(record_event, (void *, void *), "cuEventRecord", "hipEventRecord")                                         \
  CALL(wait_for_event, (void *, void *, unsigned), "cuStreamWaitEvent", "hipStreamWaitEvent")                     \
  CALL(query_event, (void *), "cuEventQuery", "hipEventQuery")                                                    \
  /* Not cuEventElapsedTime_v2, which drivers before CUDA 12.8 lack. */                                           \
  CALL(elapsed_time, (float *, void *, void *), "cuEventElapsedTime", "hipEventElapsedTime")                      \
  CALL(exchange_capture_mode, (int *), "cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode") \
  CALL(is_capturing, (void *, int *), "cuStreamIsCapturing", "hipStreamIsCapturing")                              \
  CALL(begin_capture, (void *, int), "cuStreamBeginCapture_v2", "hipStreamBeginCapture")                          \
  CALL(end_capture, (void *, void **), "cuStreamEndCapture", "hipStreamEndCapture")                               \
  CALL(instantiate, (void **, void *, unsigned long long), "cuGraphInstantiateWithFlags",                         \
       "hipGraphInstantiateWithFlags")                                                                            \
  CALL(destroy_capture, (void *), "cuGraphDestroy", "hipGraphDestroy")                                            \
  CALL(launch_graph, (void *, void *), "cuGraphLaunch", "hipGraphLaunch")                                         \
  CALL(destroy_graph, (void *), "cuGraphExecDestroy", "hipGraphExecDestroy")                                      \
  CALL(cuda_error_text, (int, const char **), "cuGetErrorString", NULL)                                           \
  CALL(cuda_error_name, (int, const char **), "cuGetErrorName", NULL)                                             \
  CALL(cuda_get_device, (int *, int), "cuDeviceGet", NULL)                                                        \
  CALL(cuda_get_name, (char *, int, int), "cuDeviceGetName", NULL)                                                \
  CALL(cuda_get_attribute, (int *, int, int), "cuDeviceGetAttribute", NULL)                                       \
  CALL(cuda_retain_context, (void **, int), "cuDevicePrimaryCtxRetain", NULL)                                     \
  CALL(cuda_push_context, (void *), "cuCtxPushCurrent_v2", NULL)                                                  \
  CALL(cuda_pop_context, (void **), "cuCtxPopCurrent_v2", NULL)                                                   \
  CALL(cuda_set_attribute, (void *, int, int), "cuFuncSetAttribute", NULL)                                        \
  CALL(cuda_copy, (void *, void *, size_t, void *), "cuMemcpyAsync", NULL)                                        \
  CALL(hip_clear_error, (void), NULL, "hipGetLastError")                                                          \
  CALL(hip_get_properties, (void *, int), NULL, "hipGetDevicePropertiesR0600")                                    \
  CALL(hip_get_device, (int *), NULL, "hipGetDevice")                                                             \
  CALL(hip_set_device, (int), NULL, "hipSetDevice")                                                               \
  CALL(hip_copy, (void *, const void *, size_t, int, void *), NULL, "hipMemcpyAsync")

/* Python mirrors these two, in runtime/gpus/driver.py. */
typedef struct {
  int gpu_count, major, minor;
  char version[32];
} driver_description;

typedef struct {
  char name[256], chip[256];
  int units;
} gpu_description;

typedef struct {
  void *library;
  int is_cuda, is_xpu, is_ready;
  driver_description description;
#define DECLARE(member, parameters, cuda, hip) struct { int (*call) parameters; const char *symbol; } member;
  DRIVER_CALLS(DECLARE)
  const char *(*hip_error_text)(int);
  int (*hip_launch_clusters)(const void *config, void *function, void **parameters, void **extra); /* may be null */
  int (*cuda_encode_map)(void *map, int type, unsigned rank, void *address, const uint64_t *sizes,
                         const uint64_t *strides, const unsigned *box, const unsigned *steps, int interleave,
                         int swizzle, int l2_promotion, int fill); /* may be null */
} driver;

typedef struct gpu {
  gpu_description description; /* first, for Python to read */
  const driver *api;
  int ordinal, cuda_device;
  void *cuda_context;
  struct gpu_kernel *kernels_that_can_fail;
  char *spare_records;
  int spare_record_count;
  struct gpu *next;
} gpu;

/* hipDeviceProp_tR0600, whose name fixes its layout. */
typedef struct {
  _Alignas(8) char name[256];
  char to_388[132];
  int multiprocessor_count;
  char to_772[380];
  int cluster_launch;
  char to_1160[384], architecture[256], to_1472[56];
} hip_properties;
_Static_assert(sizeof(hip_properties) == 1472, "hip_properties should match hipDeviceProp_tR0600");

extern pthread_mutex_t gpu_lock; /* guards all that is set up on first use */

/* The result lasts for good. Finding a GPU makes no context on it. An Intel GPU is that of the first `stream`. */
TZRT_API int32_t tzrt_find_gpu(terrazzo_backend, int ordinal, void *stream, gpu **found);
/* Opens the library whose file name starts as `prefix`, such as "/libsycl.so", if the process has loaded it. */
void *open_loaded(const char *prefix);
int open_sycl(driver *);
int describe_xpu(const driver *, gpu *, void *queue);
/* As `allocate_pinned`, but kernels may use atomics there. Gives the driver's result. */
int allocate_shared_with_xpu(void **address, size_t bytes);
/* How well a target's code suits the GPU: 0 if not at all, under RUNS_BINARY if the driver has to compile its PTX, and
   higher for a newer target. `architecture` is empty unless the code also serves later chips. */
enum { RUNS_BINARY = 1 << 16 };
TZRT_API int32_t tzrt_gpu_fit(const gpu *, const char *target, const char *architecture);
/* Makes the GPU's primary context this thread's current one, until `leave_gpu`. */
int enter_gpu(gpu *, int *previous);
void leave_gpu(const gpu *, int previous);
/* Host memory that kernels can write to, and that the host sees them write. */
int allocate_pinned(const driver *, size_t bytes, void **address);
TZRT_API int32_t tzrt_gpu_allocate(gpu *, size_t bytes, void *stream, void **address);
TZRT_API int32_t tzrt_gpu_free(gpu *, void *address, void *stream);
TZRT_API int32_t tzrt_gpu_synchronize(gpu *);

/* Turns a driver's result into a status, and into a message that `what` and `subject` failed. */
int check_result(const driver *, const char *what, const char *subject, int result);
#define ASK(api, member, ...) check_result(api, (api)->member.symbol, "", (api)->member.call(__VA_ARGS__))

/* Defines `tzrt_gpu_NAME(unit, ...)`, which evaluates `action` with the GPU current. It does so in the relaxed capture
   mode: in the default one, even a query invalidates the graph that any thread is capturing. */
#define GPU_FUNCTION(name, action, ...)                        \
  TZRT_API int32_t tzrt_gpu_##name(gpu *unit, ##__VA_ARGS__) { \
    const driver *api = unit->api;                             \
    int previous = 0, mode = RELAXED_CAPTURE;                  \
    TRY(enter_gpu(unit, &previous));                           \
    int status = ASK(api, exchange_capture_mode, &mode);       \
    if (!status) {                                             \
      status = (action);                                       \
      api->exchange_capture_mode.call(&mode);                  \
    }                                                          \
    leave_gpu(unit, previous);                                 \
    return status;                                             \
  }
