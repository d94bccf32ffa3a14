/* Loads the GPU drivers, finds GPUs, and exports the calls for memory, streams, events and graphs. */
#include "drivers.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __linux__
#include <link.h>
#endif

enum { OLDEST_CUDA = 12 };

pthread_mutex_t gpu_lock = PTHREAD_MUTEX_INITIALIZER;
static driver drivers[] = {[TERRAZZO_CUDA] = {.is_cuda = 1}, [TERRAZZO_XPU] = {.is_xpu = 1}};
static gpu *known_gpus;

/* A forked child inherits neither a GPU's context nor its pinned memory. */
static void forget_error_records(void) {
  gpu_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  for (gpu *unit = known_gpus; unit; unit = unit->next) unit->kernels_that_can_fail = NULL;
}

__attribute__((constructor)) static void watch_gpu_forks(void) { pthread_atfork(NULL, NULL, forget_error_records); }

int check_result(const driver *api, const char *what, const char *subject, int result) {
  if (!result) return TERRAZZO_OK;
  const char *text = NULL, *name = NULL;
  if (api->is_cuda) {
    api->cuda_error_text.call(result, &text);
    api->cuda_error_name.call(result, &name);
  } else {
    api->hip_clear_error.call(); /* or PyTorch would take the error for its own */
    text = api->hip_error_text ? api->hip_error_text(result) : NULL;
  }
  tzrt_fail(0, "%s%s failed: %s", what, subject, text ? text : "unknown error");
  if (name) tzrt_append_error(" (%s)", name);
  else if (!api->is_xpu) tzrt_append_error(" (%s error %d)", api->is_cuda ? "CUDA" : "HIP", result);
  return result == OUT_OF_DEVICE_MEMORY ? TERRAZZO_OUT_OF_MEMORY : TERRAZZO_CANNOT_RUN;
}

/* Opening a driver */

#ifdef __linux__
/* Replaces a prefix by the path that matches it. */
static int find_loaded(struct dl_phdr_info *library, size_t size, void *text) {
  const char *name = strrchr(library->dlpi_name, '/');
  return name && !strncmp(name, text, strlen(text)) && snprintf(text, PATH_MAX, "%s", library->dlpi_name);
}
#endif

void *open_loaded(const char *prefix) {
#ifdef __linux__
  char path[PATH_MAX];
  if (dl_iterate_phdr(find_loaded, strcpy(path, prefix))) return dlopen(path, RTLD_NOW);
#endif
  return NULL;
}

static void *open_first(const char *const *paths) {
  void *library = NULL;
  while (!library && paths && *paths) library = dlopen(*paths++, RTLD_NOW);
  return library;
}

/* The copy that is already loaded comes first: streams and memory mean nothing to another. */
static void *open_hip(const char *const *preferred) {
  char installed[PATH_MAX];
  const char *root = getenv("ROCM_PATH");
  snprintf(installed, sizeof installed, "%s/lib/libamdhip64.so", root ? root : "/opt/rocm");
  const char *usual[] = {installed, "libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", NULL};
  void *library = open_loaded("/libamdhip64.so");
  if (!library) library = open_first(preferred);
  return library ? library : open_first(usual);
}

static int read_version(driver *api) {
  int number = 0, (*get)(int *) = dlsym(api->library, api->is_cuda ? "cuDriverGetVersion" : "hipRuntimeGetVersion");
  if (get) get(&number);
  driver_description *facts = &api->description;
  facts->major = number / (api->is_cuda ? 1000 : 10000000);
  facts->minor = number / (api->is_cuda ? 10 : 100000) % 100;
  snprintf(facts->version, sizeof facts->version, "%s %d.%d", api->is_cuda ? "CUDA" : "HIP", facts->major,
           facts->minor);
  if (!api->is_cuda || facts->major >= OLDEST_CUDA) return TERRAZZO_OK;
  return tzrt_fail(TERRAZZO_CANNOT_RUN, "NVIDIA's driver is for %s; it should be for CUDA %d or later", facts->version,
              OLDEST_CUDA);
}

/* Call it with `gpu_lock` held. `hip_paths` is null, or a null-terminated list of libraries to prefer. */
static int open_driver(terrazzo_backend backend, const char *const *hip_paths, driver **opened) {
  driver *api = *opened = drivers + backend;
  if (api->is_xpu) return open_sycl(api);
  if (!api->library) api->library = api->is_cuda ? dlopen("libcuda.so.1", RTLD_NOW) : open_hip(hip_paths);
  if (!api->library && api->is_cuda)
    return tzrt_fail(TERRAZZO_CANNOT_RUN, "NVIDIA's driver cannot be loaded: %s", dlerror());
  if (!api->library)
    return tzrt_fail(TERRAZZO_CANNOT_RUN,
                     "libamdhip64.so cannot be loaded; install ROCm 6 or later, or PyTorch for ROCm");
  TRY(read_version(api));
  if (api->is_ready) return TERRAZZO_OK;
#define LOOK_UP(member, parameters, cuda, hip)                                                          \
  api->member.symbol = api->is_cuda ? cuda : hip;                                                       \
  if (api->member.symbol && !(api->member.call = dlsym(api->library, api->member.symbol)))              \
    return tzrt_fail(TERRAZZO_CANNOT_RUN, "the driver for %s has no %s; it should be from %s or later", \
                     api->description.version, api->member.symbol, api->is_cuda ? "CUDA 12" : "ROCm 6");
  DRIVER_CALLS(LOOK_UP)
  api->hip_error_text = dlsym(api->library, "hipGetErrorString");
  api->hip_launch_clusters = dlsym(api->library, "hipDrvLaunchKernelEx");
  api->cuda_encode_map = dlsym(api->library, "cuTensorMapEncodeTiled");
  TRY(ASK(api, init, 0));
  TRY(ASK(api, count_gpus, &api->description.gpu_count));
  api->is_ready = 1;
  return TERRAZZO_OK;
}

TZRT_API int32_t tzrt_describe_driver(terrazzo_backend backend, const char *const *hip_paths,
                                      driver_description *facts) {
  driver *api;
  pthread_mutex_lock(&gpu_lock);
  int status = open_driver(backend, hip_paths, &api);
  *facts = api->description;
  pthread_mutex_unlock(&gpu_lock);
  return status;
}

/* Finding a GPU */

static int describe_cuda(const driver *api, gpu *unit) {
  enum { MULTIPROCESSOR_COUNT = 16, MAJOR = 75, MINOR = 76 };
  gpu_description *facts = &unit->description;
  int major, minor;
  TRY(ASK(api, cuda_get_device, &unit->cuda_device, unit->ordinal));
  TRY(ASK(api, cuda_get_name, facts->name, sizeof facts->name, unit->cuda_device));
  TRY(ASK(api, cuda_get_attribute, &facts->units, MULTIPROCESSOR_COUNT, unit->cuda_device));
  TRY(ASK(api, cuda_get_attribute, &major, MAJOR, unit->cuda_device));
  TRY(ASK(api, cuda_get_attribute, &minor, MINOR, unit->cuda_device));
  snprintf(facts->chip, sizeof facts->chip, "sm_%d%d", major, minor);
  return TERRAZZO_OK;
}

static int describe_hip(const driver *api, gpu *unit) {
  hip_properties properties;
  gpu_description *facts = &unit->description;
  TRY(ASK(api, hip_get_properties, &properties, unit->ordinal));
  facts->units = properties.multiprocessor_count;
  memcpy(facts->name, properties.name, sizeof facts->name);
  memcpy(facts->chip, properties.architecture, strcspn(properties.architecture, ":")); /* "gfx942:sramecc+:xnack-" */
  return TERRAZZO_OK;
}

static int find_or_add_gpu(terrazzo_backend backend, int ordinal, void *stream, gpu **found) {
  for (*found = known_gpus; *found; *found = (*found)->next)
    if ((*found)->ordinal == ordinal && (*found)->api == drivers + backend) return TERRAZZO_OK;
  driver *api;
  TRY(open_driver(backend, NULL, &api));
  gpu described = {.api = api, .ordinal = ordinal, .next = known_gpus};
  if (api->is_xpu) TRY(describe_xpu(api, &described, stream));
  else TRY((api->is_cuda ? describe_cuda : describe_hip)(api, &described));
  if (!(*found = malloc(sizeof described))) return NO_MEMORY();
  known_gpus = memcpy(*found, &described, sizeof described);
  return TERRAZZO_OK;
}

int32_t tzrt_find_gpu(terrazzo_backend backend, int ordinal, void *stream, gpu **found) {
  if (backend < TERRAZZO_CUDA || backend > TERRAZZO_XPU || ordinal < 0)
    return tzrt_fail(TERRAZZO_BAD_VALUE, "there is no GPU %d of backend %d", ordinal, backend);
  pthread_mutex_lock(&gpu_lock);
  int status = find_or_add_gpu(backend, ordinal, stream, found);
  pthread_mutex_unlock(&gpu_lock);
  return status;
}

/* A cubin runs on later chips of its major version. PTX runs on all later chips, unless it is a family's, as sm_120f's. */
int32_t tzrt_gpu_fit(const gpu *unit, const char *target, const char *architecture) {
  int built, chip;
  char suffix = 0;
  if (!strcmp(target, unit->description.chip)) return 2 * RUNS_BINARY;
  if (sscanf(architecture, "sm_%d%c", &built, &suffix) < 1 || sscanf(unit->description.chip, "sm_%d", &chip) < 1) return 0;
  if (chip < built) return 0;
  return chip / 10 == built / 10 ? RUNS_BINARY + built : suffix ? 0 : built;
}

/* Using a GPU */

int enter_gpu(gpu *unit, int *previous) {
  const driver *api = unit->api;
  if (!api->is_cuda) {
    TRY(ASK(api, hip_get_device, previous));
    return *previous == unit->ordinal ? TERRAZZO_OK : ASK(api, hip_set_device, unit->ordinal);
  }
  void *primary = __atomic_load_n(&unit->cuda_context, __ATOMIC_ACQUIRE);
  if (!primary) { /* threads that race here get the same context */
    TRY(ASK(api, cuda_retain_context, &primary, unit->cuda_device));
    __atomic_store_n(&unit->cuda_context, primary, __ATOMIC_RELEASE);
  }
  return ASK(api, cuda_push_context, primary);
}

void leave_gpu(const gpu *unit, int previous) {
  if (unit->api->is_cuda) unit->api->cuda_pop_context.call(&(void *){NULL});
  else if (previous != unit->ordinal) unit->api->hip_set_device.call(previous);
}

int allocate_pinned(const driver *api, size_t bytes, void **address) {
  enum { MAPPED = 0x2, HIP_COHERENT = 0x40000000 };
  return ASK(api, allocate_pinned, address, bytes, MAPPED | (api->is_cuda ? 0 : HIP_COHERENT));
}

static int allocate_print_log(const driver *api, size_t bytes, void **address) {
  if (!api->is_xpu) return allocate_pinned(api, bytes, address);
  return check_result(api, "allocating the print log", "", allocate_shared_with_xpu(address, bytes));
}

/* The addresses say which way the copy goes. */
static int queue_copy(const driver *api, void *to, void *from, size_t bytes, void *stream) {
  enum { HIP_MEMCPY_DEFAULT = 4 };
  if (api->is_cuda) return ASK(api, cuda_copy, to, from, bytes, stream);
  return ASK(api, hip_copy, to, from, bytes, HIP_MEMCPY_DEFAULT, stream);
}

static int query_event(const driver *api, void *event, int *has_happened) {
  int result = api->query_event.call(event);
  *has_happened = result != NOT_READY;
  if (result == NOT_READY && !api->is_cuda) api->hip_clear_error.call();
  return check_result(api, api->query_event.symbol, "", result == NOT_READY ? 0 : result);
}

/* Gives the graph ready to launch. */
static int end_capture(const driver *api, void *stream, void **graph) {
  void *capture;
  TRY(ASK(api, end_capture, stream, &capture));
  int status = ASK(api, instantiate, graph, capture, 0);
  api->destroy_capture.call(capture);
  return status;
}

/* Every parameter after the GPU is a 64-bit word, and a result comes back through the last. */
GPU_FUNCTION(synchronize, ASK(api, synchronize))
GPU_FUNCTION(allocate, ASK(api, allocate, address, bytes, stream), size_t bytes, void *stream, void **address)
GPU_FUNCTION(free, ASK(api, free, address, stream), void *address, void *stream)
GPU_FUNCTION(free_memory, ASK(api, memory_info, bytes, &(size_t){0}), size_t *bytes)
GPU_FUNCTION(allocate_pinned, allocate_pinned(api, bytes, address), size_t bytes, void **address)
GPU_FUNCTION(allocate_print_log, allocate_print_log(api, bytes, address), size_t bytes, void **address)
GPU_FUNCTION(free_pinned, ASK(api, free_pinned, address), void *address)
GPU_FUNCTION(copy, queue_copy(api, to, from, bytes, stream), void *to, void *from, size_t bytes, void *stream)
GPU_FUNCTION(create_stream, ASK(api, create_stream, stream, NON_BLOCKING), void **stream)
GPU_FUNCTION(call_on_host, ASK(api, call_on_host, stream, run, data), void (*run)(void *), void *data, void *stream)
GPU_FUNCTION(create_event, ASK(api, create_event, event, is_timed ? 0 : DISABLE_TIMING), int64_t is_timed, void **event)
GPU_FUNCTION(record_event, ASK(api, record_event, event, stream), void *event, void *stream)
GPU_FUNCTION(wait_for_event, ASK(api, wait_for_event, stream, event, 0), void *event, void *stream)
GPU_FUNCTION(query_event, query_event(api, event, has_happened), void *event, int *has_happened)
GPU_FUNCTION(elapsed_time, ASK(api, elapsed_time, ms, start, end), void *start, void *end, float *ms)
GPU_FUNCTION(is_capturing, ASK(api, is_capturing, stream, is_capturing), void *stream, int *is_capturing)
GPU_FUNCTION(begin_capture, ASK(api, begin_capture, stream, RELAXED_CAPTURE), void *stream)
GPU_FUNCTION(end_capture, end_capture(api, stream, graph), void *stream, void **graph)
GPU_FUNCTION(launch_graph, ASK(api, launch_graph, graph, stream), void *graph, void *stream)
GPU_FUNCTION(destroy_graph, ASK(api, destroy_graph, graph), void *graph)
