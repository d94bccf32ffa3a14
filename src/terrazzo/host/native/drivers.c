/* NVIDIA's driver and AMD's HIP runtime, loaded on first use. Most of their calls differ only in name. */

enum { OUT_OF_DEVICE_MEMORY = 2, RELAXED_CAPTURE = 2, MAX_GPUS = 64, OLDEST_CUDA = 13000 };

/* A member, its parameters, and its names in CUDA and in HIP. */
#define DRIVER_CALLS(CALL)                                                                                      \
  CALL(init, (unsigned), "cuInit", "hipInit")                                                                   \
  CALL(exchange_capture_mode, (int *), "cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode") \
  CALL(load_module, (void **, const void *), "cuModuleLoadData", "hipModuleLoadData")                           \
  CALL(get_function, (void **, void *, const char *), "cuModuleGetFunction", "hipModuleGetFunction")            \
  CALL(launch, (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,  \
                void **), "cuLaunchKernel", "hipModuleLaunchKernel")                                            \
  CALL(allocate, (void **, size_t, void *), "cuMemAllocAsync", "hipMallocAsync")                                \
  CALL(free, (void *, void *), "cuMemFreeAsync", "hipFreeAsync")                                                \
  CALL(allocate_mapped, (void **, size_t, unsigned), "cuMemHostAlloc", "hipHostMalloc")                         \
  CALL(get_mapped_address, (void **, void *, unsigned), "cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer") \
  CALL(synchronize, (void), "cuCtxSynchronize", "hipDeviceSynchronize")                                         \
  CALL(cuda_error_text, (int, const char **), "cuGetErrorString", NULL)                                         \
  CALL(get_device, (int *, int), "cuDeviceGet", NULL)                                                           \
  CALL(get_attribute, (int *, int, int), "cuDeviceGetAttribute", NULL)                                          \
  CALL(retain_context, (void **, int), "cuDevicePrimaryCtxRetain", NULL)                                        \
  CALL(push_context, (void *), "cuCtxPushCurrent_v2", NULL)                                                     \
  CALL(pop_context, (void **), "cuCtxPopCurrent_v2", NULL)                                                      \
  CALL(set_function_attribute, (void *, int, int), "cuFuncSetAttribute", NULL)                                  \
  CALL(clear_error, (void), NULL, "hipGetLastError")                                                            \
  CALL(get_properties, (void *, int), NULL, "hipGetDevicePropertiesR0600")                                      \
  CALL(get_current, (int *), NULL, "hipGetDevice")                                                              \
  CALL(set_current, (int), NULL, "hipSetDevice")

typedef struct {
  int is_ready;
#define DECLARE(member, parameters, cuda, hip) int (*member) parameters;
  DRIVER_CALLS(DECLARE)
  /* Only HIP has these, and only its newer releases the second. */
  const char *(*hip_error_text)(int);
  int (*launch_clusters)(const void *configuration, void *function, void **parameters, void **extra);
} driver;

typedef struct {
  const driver *api; /* null until it has been described */
  int is_cuda, ordinal, units, launches_clusters;
  char chip[256];
  void *primary_context;
  struct loaded_kernel *kernels_that_can_fail;
} gpu;

static int check(const driver *api, const char *what, int result) {
  if (!result) return TERRAZZO_OK;
  const char *text = NULL;
  if (api->cuda_error_text) api->cuda_error_text(result, &text);
  if (api->hip_error_text) text = api->hip_error_text(result);
  if (api->clear_error) api->clear_error(); /* or PyTorch would take it for its own */
  return FAIL(result == OUT_OF_DEVICE_MEMORY ? TERRAZZO_OUT_OF_MEMORY : TERRAZZO_CANNOT_RUN,
              "the driver refused %s: %s (error %d)", what, text ? text : "unknown error", result);
}

#define ASK(api, member, ...) check(api, #member, (api)->member(__VA_ARGS__))

#ifdef __linux__
#include <link.h>

static int find_hip(struct dl_phdr_info *library, size_t size, void *path) {
  const char *name = strrchr(library->dlpi_name, '/');
  return name && !strncmp(name, "/libamdhip64.so", 15) && snprintf(path, PATH_MAX, "%s", library->dlpi_name);
}
#endif

/* The copy that is loaded comes first: streams and memory mean nothing to another. */
static void *open_hip(void) {
  char loaded[PATH_MAX] = "libamdhip64.so", installed[PATH_MAX];
#ifdef __linux__
  dl_iterate_phdr(find_hip, loaded);
#endif
  const char *root = getenv("ROCM_PATH");
  snprintf(installed, sizeof installed, "%s/lib/libamdhip64.so", root ? root : "/opt/rocm");
  const char *paths[] = {loaded, installed, "libamdhip64.so.7", "libamdhip64.so.6"};
  void *library = NULL;
  for (size_t n = 0; !library && n < COUNT(paths); n++) library = dlopen(paths[n], RTLD_NOW);
  return library;
}

static int open_driver(driver *api, int is_cuda) {
  const char *title = is_cuda ? "NVIDIA's driver for CUDA 13" : "the HIP runtime of ROCm 6 or later", *name;
  void *library = is_cuda ? dlopen("libcuda.so.1", RTLD_NOW) : open_hip();
  if (!library) return FAIL(TERRAZZO_CANNOT_RUN, "cannot load %s: %s", title, dlerror());
  if (is_cuda) { /* a cubin holds no PTX for an older driver to compile */
    int version = 0, (*get_version)(int *) = dlsym(library, "cuDriverGetVersion");
    if (get_version) get_version(&version);
    if (version < OLDEST_CUDA)
      return FAIL(TERRAZZO_CANNOT_RUN, "the driver is for CUDA %d.%d; it should be %s or later", version / 1000,
                  version % 1000 / 10, title);
  }
#define LOOK_UP(member, parameters, cuda, hip)                                  \
  if ((name = is_cuda ? cuda : hip) && !(api->member = dlsym(library, name))) \
    return FAIL(TERRAZZO_CANNOT_RUN, "the driver has no %s; it should be %s", name, title);
  DRIVER_CALLS(LOOK_UP)
  api->hip_error_text = dlsym(library, "hipGetErrorString");
  api->launch_clusters = dlsym(library, "hipDrvLaunchKernelEx");
  TRY(ASK(api, init, 0));
  api->is_ready = 1;
  return TERRAZZO_OK;
}

static int describe_cuda(const driver *api, gpu *unit) {
  enum { UNITS = 16, MAJOR = 75, MINOR = 76 };
  int device, major, minor;
  TRY(ASK(api, get_device, &device, unit->ordinal));
  TRY(ASK(api, get_attribute, &unit->units, UNITS, device));
  TRY(ASK(api, get_attribute, &major, MAJOR, device));
  TRY(ASK(api, get_attribute, &minor, MINOR, device));
  snprintf(unit->chip, sizeof unit->chip, "sm_%d%d", major, minor);
  return ASK(api, retain_context, &unit->primary_context, device);
}

static int describe_hip(const driver *api, gpu *unit) {
  /* Offsets in hipDeviceProp_tR0600, whose name fixes its layout. */
  enum { UNITS = 388, LAUNCHES_CLUSTERS = 772, ARCHITECTURE = 1160, BYTES = 1472 };
  _Alignas(8) char facts[BYTES];
  TRY(ASK(api, get_properties, facts, unit->ordinal));
  unit->units = FIELD(int, facts, UNITS);
  unit->launches_clusters = FIELD(int, facts, LAUNCHES_CLUSTERS) && api->launch_clusters;
  memcpy(unit->chip, facts + ARCHITECTURE, strcspn(facts + ARCHITECTURE, ":")); /* "gfx942:sramecc+:xnack-" */
  return TERRAZZO_OK;
}

/* Call it with the lock held. */
static int find_gpu(const terrazzo_device *device, gpu **found) {
  static driver drivers[2];
  static gpu units[2][MAX_GPUS];
  int is_cuda = device->backend == TERRAZZO_CUDA;
  if ((!is_cuda && device->backend != TERRAZZO_ROCM) || device->ordinal < 0 || device->ordinal >= MAX_GPUS)
    return FAIL(TERRAZZO_BAD_VALUE, "there is no GPU %d of backend %d", device->ordinal, device->backend);
  driver *api = drivers + is_cuda;
  gpu *unit = *found = units[is_cuda] + device->ordinal;
  if (unit->api) return TERRAZZO_OK;
  if (!api->is_ready) TRY(open_driver(api, is_cuda));
  unit->is_cuda = is_cuda, unit->ordinal = device->ordinal;
  TRY((is_cuda ? describe_cuda : describe_hip)(api, unit));
  unit->api = api;
  return TERRAZZO_OK;
}

/* Makes the GPU this thread's current one, until `leave`. */
static int enter(const gpu *unit, int *previous) {
  if (unit->is_cuda) return ASK(unit->api, push_context, unit->primary_context);
  TRY(ASK(unit->api, get_current, previous));
  return *previous == unit->ordinal ? TERRAZZO_OK : ASK(unit->api, set_current, unit->ordinal);
}

static void leave(const gpu *unit, int previous) {
  if (unit->is_cuda) unit->api->pop_context(&(void *){NULL});
  else if (previous != unit->ordinal) unit->api->set_current(previous);
}
