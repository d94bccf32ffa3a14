/* Intel's GPUs, behind the calls that drivers.h lists for HIP. A stream is a `sycl::queue *`, as PyTorch's are.

   The queue gives the Level Zero context that the tensors belong to. SYCL does not order its own work with what others
   add to a queue's command list. So each launch waits for the queue, and then runs to its end on a list of ours. */
#include "level_zero.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launch.h"

enum { MAX_XPUS = 64, REFUSED = 1, SYCL_LEVEL_ZERO = 2, DPAS_LANES = 16, ALIGNMENT = 256 };

/* Members of SYCL's classes. Each class is one shared_ptr, and one that is returned comes through a first parameter. */
#define SYCL_CALLS(CALL)                                                                                       \
  CALL(char, backend, (void *queue), "_ZNK4sycl3_V15queue11get_backendEv")                                     \
  CALL(int, is_recording, (void *queue), "_ZNK4sycl3_V15queue20ext_oneapi_get_stateEv")                        \
  CALL(void, wait, (void *queue, void *location), "_ZN4sycl3_V15queue10wait_proxyERKNS0_6detail13code_locationE") \
  CALL(void, context, (void *result, void *queue), "_ZNK4sycl3_V15queue11get_contextEv")                       \
  CALL(void, device, (void *result, void *queue), "_ZNK4sycl3_V15queue10get_deviceEv")                         \
  CALL(void *, native_context, (void *context), "_ZNK4sycl3_V17context9getNativeEv")                           \
  CALL(void *, native_device, (void *device), "_ZNK4sycl3_V16device9getNativeEv")

#define DECLARE_SYCL(result, member, parameters, symbol) result (*member) parameters;
#define DECLARE_ZE(name, parameters) int (*name) parameters;
static struct { SYCL_CALLS(DECLARE_SYCL) } sycl;
static struct { LEVEL_ZERO_CALLS(DECLARE_ZE) } ze;

typedef struct {
  void *context, *device, *list;
  pthread_mutex_t lock; /* of the list, and of its kernels' arguments */
} xpu;

typedef struct {
  void *handle;
  int slots;
} xpu_function;

static xpu xpus[MAX_XPUS];
static _Thread_local int current;
static _Thread_local char reason[TZRT_MESSAGE_BYTES];

__attribute__((format(printf, 1, 2))) static int refuse(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  return REFUSED;
}

static int checked(const char *name, int result) {
  if (!result) return 0;
  refuse("%s gave error 0x%x", name, result);
  return result == ZE_OUT_OF_HOST_MEMORY || result == ZE_OUT_OF_DEVICE_MEMORY ? OUT_OF_DEVICE_MEMORY : REFUSED;
}
#define ZE(name, ...) checked(#name, ze.name(__VA_ARGS__))

/* Devices */

static const char *error_text(int result) { return reason; }
static int get_device(int *ordinal) { return *ordinal = current, 0; }
static int set_device(int ordinal) { return current = ordinal, 0; }
static int do_nothing(void) { return 0; }
static int refuse_call(void) { return refuse("Terrazzo cannot do that on an Intel GPU"); }

static int adopt(xpu *unit, void *queue) {
  void *context[2], *device[2]; /* never destroyed, so the context lasts */
  if (!queue) return refuse("the stream is null; it should point to a sycl::queue");
  if (sycl.backend(queue) != SYCL_LEVEL_ZERO) return refuse("its SYCL queue should be one of Level Zero's");
  sycl.context(context, queue), sycl.device(device, queue);
  *unit = (xpu){sycl.native_context(context), sycl.native_device(device), NULL, PTHREAD_MUTEX_INITIALIZER};
  /* A GPU's first group of queues is the one that computes. */
  ze_queue kind = {.type = ZE_QUEUE, .mode = ZE_SYNCHRONOUS};
  return ZE(zeCommandListCreateImmediate, unit->context, unit->device, &kind, &unit->list);
}

int describe_xpu(const driver *api, gpu *unit, void *queue) {
  if (unit->ordinal >= MAX_XPUS) return tzrt_fail(TERRAZZO_BAD_VALUE, "there is no Intel GPU %d", unit->ordinal);
  xpu *own = xpus + unit->ordinal;
  ze_device device = {.type = ZE_DEVICE};
  ze_compute compute = {.type = ZE_COMPUTE};
  int result = adopt(own, queue);
  if (!result) result = ZE(zeDeviceGetProperties, own->device, &device);
  if (!result) result = ZE(zeDeviceGetComputeProperties, own->device, &compute);
  TRY(check_result(api, "opening an Intel GPU", "", result));
  uint32_t lanes = UINT32_MAX; /* DPAS is as wide as the smallest sub-group */
  for (uint32_t n = 0; n < compute.sub_group_size_count; n++) lanes = MIN(lanes, compute.sub_group_sizes[n]);
  gpu_description *facts = &unit->description;
  snprintf(facts->chip, sizeof facts->chip, lanes == DPAS_LANES ? "xpu" : "Xe with sub-groups of %u", lanes);
  memcpy(facts->name, device.name, sizeof facts->name);
  facts->units = device.slices * device.cores_per_slice;
  return TERRAZZO_OK;
}

/* Kernels */

#define EXACT_DIVISION "-cl-fp32-correctly-rounded-divide-sqrt"
#define MORE_REGISTERS "-cl-intel-enable-auto-large-GRF-mode" /* where a kernel would spill; it halves the threads */

static int build(const xpu *unit, const kernel_outline *outline, const void *image, size_t bytes, void **module) {
  const char *options = outline->threads > 512 ? EXACT_DIVISION : EXACT_DIVISION " " MORE_REGISTERS;
  ze_module given = {.type = ZE_MODULE, .format = ZE_SPIRV, .bytes = bytes, .image = image, .options = options};
  void *log = NULL;
  size_t length = 0, used;
  int result = ZE(zeModuleCreate, unit->context, unit->device, &given, module, &log);
  if (!log) return result;
  char *text = result && !ze.zeModuleBuildLogGetString(log, &length, NULL) ? calloc(length + 1, 1) : NULL;
  if (text && !ze.zeModuleBuildLogGetString(log, &length, text))
    used = strlen(reason), snprintf(reason + used, sizeof reason - used, ": %s", text);
  free(text), ze.zeModuleBuildLogDestroy(log);
  return result;
}

int load_spirv(const kernel_outline *outline, const void *image, size_t bytes, void **function) {
  void *module, *kernel;
  TRY(build(xpus + current, outline, image, bytes, &module));
  TRY(ZE(zeKernelCreate, module, &(ze_kernel){.type = ZE_KERNEL, .name = outline->symbol}, &kernel));
  TRY(ZE(zeKernelSetGroupSize, kernel, outline->threads, 1, 1));
  TRY(ZE(zeKernelSetIndirectAccess, kernel, ZE_ALL_KINDS_OF_MEMORY)); /* a kernel takes addresses as integers */
  xpu_function loaded = {kernel, 3 + outline->parameters + 1};
  if (!(*function = malloc(sizeof loaded))) return refuse("there is no memory left"), OUT_OF_DEVICE_MEMORY;
  return memcpy(*function, &loaded, sizeof loaded), 0;
}

static int is_capturing(void *queue, int *result) { return *result = queue && sycl.is_recording(queue), 0; }

static int wait_for(void *queue) {
  void *nowhere[4] = {0}; /* a sycl::detail::code_location */
  if (!queue) return refuse("the stream is null; it should point to a sycl::queue");
  if (sycl.is_recording(queue)) return refuse("its queue is recording a graph, which cannot hold Terrazzo's calls");
  return sycl.wait(queue, nowhere), 0;
}

static int launch(void *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                  unsigned threads_z, unsigned shared_bytes, void *queue, void **slots, void **extra) {
  const xpu_function *kernel = function;
  xpu *unit = xpus + current;
  int result = wait_for(queue);
  pthread_mutex_lock(&unit->lock);
  for (int n = 0; n < kernel->slots && !result; n++)
    result = ZE(zeKernelSetArgumentValue, kernel->handle, n, 8, slots[n]);
  if (!result) result = ZE(zeCommandListAppendLaunchKernel, unit->list, kernel->handle, (uint32_t[]){x, y, z}, 0, 0, 0);
  pthread_mutex_unlock(&unit->lock);
  return result;
}

/* Waits for other threads' launches. */
static int synchronize(void) {
  pthread_mutex_lock(&xpus[current].lock);
  return pthread_mutex_unlock(&xpus[current].lock);
}

/* Memory */

static int allocate(void **address, size_t bytes, void *queue) {
  const xpu *unit = xpus + current;
  ze_memory kind = {.type = ZE_DEVICE_MEMORY};
  int result = ze.zeMemAllocDevice(unit->context, &kind, bytes, ALIGNMENT, unit->device, address);
  return checked("zeMemAllocDevice", result == ZE_UNSUPPORTED_SIZE ? ZE_OUT_OF_DEVICE_MEMORY : result);
}

/* Error records take atomics, which a discrete GPU cannot do in the host's own memory. */
static int allocate_shared(void **address, size_t bytes, unsigned flags) {
  const xpu *unit = xpus + current;
  ze_memory on_device = {.type = ZE_DEVICE_MEMORY}, on_host = {.type = ZE_HOST_MEMORY};
  return ZE(zeMemAllocShared, unit->context, &on_device, &on_host, bytes, ALIGNMENT, unit->device, address);
}

static int map_shared(void **on_gpu, void *address, unsigned flags) { return *on_gpu = address, 0; }
static int free_shared(void *address) { return ZE(zeMemFree, xpus[current].context, address); }
static int free_memory(void *address, void *queue) { return free_shared(address); }

static int copy(void *to, const void *from, size_t bytes, int kind, void *queue) {
  xpu *unit = xpus + current;
  TRY(wait_for(queue));
  pthread_mutex_lock(&unit->lock);
  int result = ZE(zeCommandListAppendMemoryCopy, unit->list, to, from, bytes, NULL, 0, NULL);
  pthread_mutex_unlock(&unit->lock);
  return result;
}

/* Work never waits in a queue of ours, so an event is just the time at which it was recorded. */

static int call_on_host(void *queue, void (*run)(void *), void *data) {
  TRY(wait_for(queue));
  return run(data), 0;
}

static int create_event(void **event, unsigned flags) {
  return (*event = malloc(sizeof(int64_t))) ? 0 : (refuse("there is no memory left"), OUT_OF_DEVICE_MEMORY);
}

static int record_event(void *event, void *queue) {
  TRY(wait_for(queue));
  return *(int64_t *)event = nanoseconds(CLOCK_MONOTONIC), 0;
}

static int elapsed_time(float *ms, void *start, void *end) {
  return *ms = (*(int64_t *)end - *(int64_t *)start) / 1e6, 0;
}

/* Opening the libraries. The process has loaded and initialised both, if it has a queue. */

int open_level_zero(driver *api) {
  if (api->is_ready) return TERRAZZO_OK;
  void *runtime = open_loaded("/libsycl.so");
  if (!runtime)
    return tzrt_fail(TERRAZZO_CANNOT_RUN, "libsycl.so is not loaded; Intel GPUs are reached through PyTorch for XPU");
  if (!(api->library = open_loaded("/libze_loader.so")) && !(api->library = dlopen("libze_loader.so.1", RTLD_NOW)))
    return tzrt_fail(TERRAZZO_CANNOT_RUN, "Level Zero cannot be loaded: %s", dlerror());
#define FIND(pointer, library, symbol)      \
  if (!(pointer = dlsym(library, symbol))) \
    return tzrt_fail(TERRAZZO_CANNOT_RUN, "oneAPI is too old or too new: %s", dlerror());
#define FIND_SYCL(result, member, parameters, symbol) FIND(sycl.member, runtime, symbol)
#define FIND_ZE(name, parameters) FIND(ze.name, api->library, #name)
#define REFUSE(member, parameters, cuda, hip) api->member.symbol = #member, api->member.call = (void *)refuse_call;
  SYCL_CALLS(FIND_SYCL) LEVEL_ZERO_CALLS(FIND_ZE) DRIVER_CALLS(REFUSE)
  api->hip_error_text = error_text, api->hip_get_device.call = get_device, api->hip_set_device.call = set_device;
  api->launch.call = launch, api->synchronize.call = synchronize, api->is_capturing.call = is_capturing;
  api->allocate.call = allocate, api->free.call = free_memory, api->hip_copy.call = copy;
  api->allocate_pinned.call = allocate_shared, api->map_pinned.call = map_shared, api->free_pinned.call = free_shared;
  api->call_on_host.call = call_on_host, api->create_event.call = create_event;
  api->record_event.call = record_event, api->elapsed_time.call = elapsed_time;
  void *nothing = do_nothing;
  api->hip_clear_error.call = nothing, api->exchange_capture_mode.call = nothing, api->create_stream.call = nothing;
  api->query_event.call = nothing, api->wait_for_event.call = nothing;
  strcpy(api->description.version, "Level Zero");
  api->is_ready = 1;
  return TERRAZZO_OK;
}
