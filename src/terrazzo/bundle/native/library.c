/* A bundle's shared library is this file and the native runtime, host/native. It serves C and the bundle's Python.
   builder/native.py defines BUNDLE, the prefix of these functions, and PLATFORM. */
#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launch.h"

#define JOIN(prefix, name) prefix##_##name
#define PREFIXED(prefix, name) JOIN(prefix, name)
#define API(name) PREFIXED(BUNDLE, name)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the choice of a flavour, and loaded variants */

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }

TZRT_API const char *API(error)(void) { return tzrt_error(); }
TZRT_API int API(set_num_threads)(int count) { return tzrt_set_num_threads(count); }
TZRT_API int API(get_num_threads)(void) { return tzrt_get_num_threads(); }
TZRT_API void API(share_threads)(int cores, void *parallel, void *max_threads) {
  tzrt_configure_pool(cores, parallel, max_threads);
}

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t room, const char *format, ...) {
  size_t used = strlen(text);
  va_list values;
  va_start(values, format);
  vsnprintf(text + used, room - used, format, values);
  va_end(values);
}

/* Gives a file's contents, with a zero after them. */
static int read_file(const char *folder, const char *name, char **contents, size_t *bytes) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "rb");
  long size = file && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
  *contents = size < 0 ? NULL : calloc(size + 1, 1);
  int is_whole = *contents && !fseek(file, 0, SEEK_SET) && fread(*contents, 1, size, file) == (size_t)size;
  if (file) fclose(file);
  if (is_whole) return *bytes = size, TERRAZZO_OK;
  free(*contents);
  return tzrt_fail(TERRAZZO_CANNOT_RUN, "cannot read %s; if the bundle was replaced, load it again", path);
}

/* Choosing a flavour for the machine, and finding its variants, by the index that store/manifest.py writes */

enum { FIELDS = 6 };

/* What a GPU program's library says of its kernels, as builder/variants.py writes it. */
typedef struct {
  int64_t count;
  struct {
    const char *file; /* the binary; for CUDA also the PTX, and the oldest driver for each: "a.cubin b.ptx 13.0 12.4" */
    kernel_outline outline;
  } kernels[];
} launch_table;

/* A variant, ready to run on one device. `code.unit` is null for the CPU. */
typedef struct program {
  gpu_program code;
  const launch_table *table;
  bool takes_ptx;
  struct program *next;
  char folder[PATH_MAX];
  gpu_kernel kernels[];
} program;

/* A line of the index. Flavours come best first. */
typedef struct {
  union {
    char *fields[FIELDS];
    struct { char *kind, *name, *platform, *features, *caps, *facts; } flavour;
    struct { char *kind, *flavour, *kernel, *arguments, *file, *writes; } variant;
  };
  program *loaded;
} line;

typedef struct {
  char folder[PATH_MAX];
  const char *cpu_flavour;
  size_t count;
  line lines[];
} bundle;

TZRT_API int API(open)(const char *folder, bundle **result) {
  char *text;
  size_t count = 0;
  TRY(read_file(folder, "index.tsv", &text, &(size_t){0}));
  for (const char *at = text; *at; at++) count += *at == '\n';
  bundle *opened = calloc(1, sizeof *opened + count * sizeof(line));
  if (!opened) return NO_MEMORY();
  snprintf(opened->folder, sizeof opened->folder, "%s", folder);
  for (; opened->count < count; opened->count++) {
    char *rest = strsep(&text, "\n");
    for (int n = 0; n < FIELDS; n++) opened->lines[opened->count].fields[n] = rest ? strsep(&rest, "\t") : "";
  }
  *result = opened;
  return TERRAZZO_OK;
}

#define EACH_LINE(opened, type, each)                                         \
  for (line *each = (opened)->lines; each < (opened)->lines + (opened)->count; each++) \
    if (!strcmp(each->fields[0], type))

/* Whether a CPU flavour can run here. If not, it adds the reason to the error message. */
static int suits_cpu(const line *each) {
  char word[64], cap[64] = "";
  const char *setting = getenv("TERRAZZO_CPU");
  int length, is_allowed = !setting || sscanf(setting, "%63s", cap) < 1;
  for (const char *at = each->flavour.caps; sscanf(at, "%63s%n", word, &length) == 1; at += length)
    is_allowed |= !strcasecmp(word, cap);
  if (!is_allowed) return tzrt_append_error("; TERRAZZO_CPU=%s rules out %s", cap, each->flavour.name), 0;
  for (const char *at = each->flavour.features; sscanf(at, "%63s%n", word, &length) == 1; at += length)
    if (!tzrt_has_feature(word)) return tzrt_append_error("; %s needs %s", each->flavour.name, word), 0;
  return 1;
}

/* A GPU flavour's one feature, if it has any, is the architecture by which it also serves later chips. */
static int fit_of(const line *each, const gpu *unit) {
  return tzrt_gpu_fit(unit, each->flavour.name, each->flavour.features);
}

/* Call it with the lock held. All kernels take one flavour, since they share the layouts of packed weights. */
static int choose(bundle *opened, const terrazzo_device *device, gpu **unit, const char **flavour) {
  *unit = NULL;
  if (device && device->backend != TERRAZZO_CPU)
    TRY(tzrt_find_gpu(device->backend, device->ordinal, device->stream, unit));
  else if ((*flavour = opened->cpu_flavour)) return TERRAZZO_OK;
  tzrt_fail(0, "the bundle has no code for this %s", *unit ? "GPU, " : "CPU");
  if (*unit) tzrt_append_error("%s", (*unit)->description.chip);
  int best = 0;
  EACH_LINE(opened, "flavour", each) {
    int is_for_cpus = !!*each->flavour.caps;
    if (strcmp(each->flavour.platform, PLATFORM) || is_for_cpus == !!*unit) continue;
    if (!*unit && suits_cpu(each)) return *flavour = opened->cpu_flavour = each->flavour.name, TERRAZZO_OK;
    int fit = *unit ? fit_of(each, *unit) : 0;
    if (fit > best) best = fit, *flavour = each->flavour.name;
  }
  if (best) return TERRAZZO_OK;
  tzrt_append_error(". It was built for:");
  EACH_LINE(opened, "flavour", each) tzrt_append_error(" %s", each->flavour.name);
  return TERRAZZO_CANNOT_RUN;
}

TZRT_API int API(choose)(bundle *opened, const terrazzo_device *device, const char **flavour) {
  gpu *unit;
  take_lock();
  int status = choose(opened, device, &unit, flavour);
  drop_lock();
  return status;
}

/* A file is named after its contents, so the loader never mistakes a new one for one that it has. */
static int load(bundle *opened, line *found, gpu *unit, program **result) {
  for (*result = found->loaded; *result; *result = (*result)->next)
    if ((*result)->code.unit == unit) return TERRAZZO_OK;
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", opened->folder, found->variant.file);
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  tzrt_program main = library ? dlsym(library, "terrazzo_program") : NULL;
  const launch_table *table = main && unit ? dlsym(library, "terrazzo_launches") : &(launch_table){0};
  if (!main || !table)
    return tzrt_fail(TERRAZZO_CANNOT_RUN, "%s; if the bundle was replaced, load it again", dlerror());
  program *loaded = calloc(1, sizeof *loaded + table->count * sizeof(gpu_kernel));
  if (!loaded) return NO_MEMORY();
  loaded->code = (gpu_program){main, unit, loaded->kernels};
  loaded->table = unit ? table : NULL, loaded->next = found->loaded;
  EACH_LINE(opened, "flavour", each)
    if (unit && !strcmp(each->flavour.name, found->variant.flavour)) loaded->takes_ptx = fit_of(each, unit) < RUNS_BINARY;
  snprintf(loaded->folder, sizeof loaded->folder, "%.*s", (int)(strrchr(path, '/') - path), path);
  for (int n = 0; n < table->count; n++)
    loaded->kernels[n] = (gpu_kernel){.name = table->kernels[n].outline.symbol, .outline = table->kernels[n].outline};
  *result = found->loaded = loaded;
  return TERRAZZO_OK;
}

static int find(bundle *opened, const char *name, const char *arguments, const terrazzo_device *device,
                program **result) {
  gpu *unit;
  const char *flavour;
  TRY(choose(opened, device, &unit, &flavour));
#define EACH_VARIANT(each) \
  EACH_LINE(opened, "variant", each) if (!strcmp(each->variant.kernel, name) && !strcmp(each->variant.flavour, flavour))
  EACH_VARIANT(each) if (!strcmp(each->variant.arguments, arguments)) return load(opened, each, unit, result);
  tzrt_fail(0, "%s was not built for %s with\n  %s\nIts variants are:", name, flavour, arguments);
  EACH_VARIANT(each) tzrt_append_error("\n  %s", each->variant.arguments);
  return TERRAZZO_BAD_VALUE;
}

TZRT_API int API(find)(bundle *opened, const char *name, const char *arguments, const terrazzo_device *device,
                     program **result) {
  take_lock();
  int status = find(opened, name, arguments, device, result);
  drop_lock();
  return status;
}

/* Running a variant */

/* Waits for the GPU, and fails as all of its kernels that have left an error record. */
static int report_failures(gpu *unit) {
  char text[8 * TZRT_MESSAGE_BYTES] = "";
  int status = tzrt_gpu_synchronize(unit);
  if (status) append(text, sizeof text, "%s", tzrt_error());
  for (gpu_kernel *kernel; (kernel = tzrt_gpu_failed_kernel(unit));) {
    int own = tzrt_take_failure(kernel);
    if (!own) continue; /* another thread took it */
    append(text, sizeof text, "%s%s\nThis comes from an earlier launch of %s.", status ? "\nAlso: " : "",
           tzrt_error(), kernel->name);
    status = status ? status : own;
  }
  return status ? tzrt_fail(status, "%s", text) : TERRAZZO_OK;
}

/* Reads a kernel's binary, or its PTX if the chip or the driver cannot take that. */
static int read_image(const program *variant, const char *listed, char **image, size_t *bytes) {
  const driver *api = variant->code.unit->api;
  char files[2][NAME_MAX + 1] = {""};
  int major[2] = {13, 13}, minor[2] = {0}; /* for a variant that an earlier release built, which lists none */
  sscanf(listed, "%255s %255s %d.%d %d.%d", files[0], files[1], major, minor, major + 1, minor + 1);
  int version = 100 * api->description.major + api->description.minor, oldest = -1;
  for (int n = variant->takes_ptx; n < 2 && *files[n]; n++) {
    int needed = 100 * major[n] + minor[n];
    if (!api->is_cuda || version >= needed) return read_file(variant->folder, files[n], image, bytes);
    oldest = oldest < 0 ? needed : MIN(oldest, needed);
  }
  return tzrt_fail(TERRAZZO_CANNOT_RUN, "NVIDIA's driver is for %s; it should be for CUDA %d.%d or later",
                   api->description.version, oldest / 100, oldest % 100);
}

static int run_on_gpu(program *variant, const uint64_t *slots, const terrazzo_device *device) {
  gpu *unit = variant->code.unit;
  if (tzrt_gpu_failed_kernel(unit)) TRY(report_failures(unit));
  int64_t bytes;
  while ((bytes = tzrt_gpu_plan(&variant->code, slots)) < 0) {
    char *image;
    size_t image_bytes;
    TRY(read_image(variant, variant->table->kernels[~bytes].file, &image, &image_bytes));
    TRY(tzrt_gpu_load(unit, variant->kernels + ~bytes, image, image_bytes));
  }
  if (!bytes || !device->allocate) return run_with_pool(&variant->code, slots, device->stream, bytes, false);
  void *workspace = device->allocate(device->user, bytes);
  if (!workspace) return tzrt_fail(TERRAZZO_OUT_OF_MEMORY, "cannot allocate %lld bytes", (long long)bytes);
  return tzrt_gpu_run(&variant->code, slots, device->stream, workspace, false);
}

TZRT_API int API(run)(program *variant, const uint64_t *slots, const terrazzo_device *device) {
  return variant->code.unit ? run_on_gpu(variant, slots, device) : tzrt_run_on_cpu(variant->code.main, slots);
}

TZRT_API int API(synchronize)(const terrazzo_device *device) {
  gpu *unit;
  if (!device || device->backend == TERRAZZO_CPU) return TERRAZZO_OK;
  TRY(tzrt_find_gpu(device->backend, device->ordinal, device->stream, &unit));
  return report_failures(unit);
}

/* `call` is the program, the number of slots, that of addresses, the slot of each address, and the slots. */
TZRT_API int API(repeat)(const uint64_t *call, const uint64_t *addresses, const terrazzo_device *device) {
  uint64_t slots[call[1] + 1];
  memcpy(slots, call + 3 + call[2], 8 * call[1]);
  for (uint64_t n = 0; n < call[2]; n++) slots[call[3 + n]] = addresses[n];
  return API(run)((program *)call[0], slots, device);
}

/* Calls from C: checking the arguments, and naming their variant as the bundle's Python does */

enum { KEY_BYTES = 8192 };

static char own_folder[PATH_MAX];
static bundle *own_bundle;
static pthread_once_t opened_once = PTHREAD_ONCE_INIT;

/* Runs at load, before the working directory can change. The library is in lib/PLATFORM. */
__attribute__((constructor)) static void find_own_folder(void) {
  Dl_info self;
  char path[PATH_MAX];
  const char *end = dladdr(own_folder, &self) ? strrchr(self.dli_fname, '/') : NULL;
  if (!end) return;
  snprintf(path, sizeof path, "%.*s/../..", (int)(end - self.dli_fname), self.dli_fname);
  if (!realpath(path, own_folder)) own_folder[0] = 0;
}

static void open_own_bundle(void) { API(open)(own_folder, &own_bundle); }

static int require_own_bundle(void) {
  pthread_once(&opened_once, open_own_bundle);
  if (own_bundle) return TERRAZZO_OK;
  return tzrt_fail(TERRAZZO_CANNOT_RUN, "cannot read %s/index.tsv; the library should stay in its bundle", own_folder);
}

TZRT_API const char *API(target)(const terrazzo_device *device) {
  const char *flavour;
  return require_own_bundle() || API(choose)(own_bundle, device, &flavour) ? NULL : flavour;
}

static int read_tensor(const char *name, const terrazzo_tensor *tensor, char *key, uint64_t **slot) {
  int ndim = tensor->ndim, is_empty = 0;
  if (!tensor->dtype || ndim < 0 || ndim > TERRAZZO_MAX_AXES)
    return tzrt_fail(TERRAZZO_BAD_VALUE, "%s should have a dtype, and 0 to %d axes", name, TERRAZZO_MAX_AXES);
  *(*slot)++ = (uint64_t)tensor->data;
  for (int axis = 0; axis < ndim; axis++) {
    if (tensor->shape[axis] < 0) return tzrt_fail(TERRAZZO_BAD_VALUE, "%s has a negative size on axis %d", name, axis);
    is_empty |= !tensor->shape[axis];
    (*slot)[axis] = tensor->shape[axis], (*slot)[ndim + axis] = tensor->strides[axis];
  }
  *slot += 2 * ndim;
  if (!tensor->data && !is_empty) return tzrt_fail(TERRAZZO_BAD_VALUE, "%s has no memory", name);
  int is_strided = ndim && !is_empty && tensor->strides[ndim - 1] != 1 && tensor->shape[ndim - 1] > 1;
  append(key, KEY_BYTES, "%s[%.*s%s]", tensor->dtype, ndim ? 2 * ndim - 1 : 0, ":,:,:,:,:,:,:,:",
         is_strided ? ":" : "");
  return TERRAZZO_OK;
}

TZRT_API int API(call)(const char *name, const terrazzo_device *device, const terrazzo_argument *arguments, int count) {
  static const char *const SCALARS[] = {[TERRAZZO_INT] = "int", [TERRAZZO_FLOAT] = "float", [TERRAZZO_BOOL] = "bool"};
  if (!name || count < 0 || count > MAX_SLOTS || (count && !arguments))
    return tzrt_fail(TERRAZZO_BAD_VALUE, "a call should have a kernel's name, and 0 to %d arguments", MAX_SLOTS);
  TRY(require_own_bundle());
  char key[KEY_BYTES] = "";
  uint64_t slots[1 + count * (1 + 2 * TERRAZZO_MAX_AXES)], *slot = slots;
  for (const terrazzo_argument *each = arguments; each < arguments + count; each++) {
    if (!each->name || (unsigned)each->kind > TERRAZZO_CONSTANT)
      return tzrt_fail(TERRAZZO_BAD_VALUE, "argument %d should have a name and a kind", (int)(each - arguments));
    if ((each->kind == TERRAZZO_TENSOR || each->kind == TERRAZZO_CONSTANT) && !each->pointer) continue;
    append(key, KEY_BYTES, "%s%s=", *key ? " " : "", each->name);
    if (each->kind == TERRAZZO_TENSOR) {
      TRY(read_tensor(each->name, each->pointer, key, &slot));
    } else if (each->kind == TERRAZZO_CONSTANT) {
      append(key, KEY_BYTES, "%s", (const char *)each->pointer);
    } else {
      append(key, KEY_BYTES, "%s", SCALARS[each->kind]);
      if (each->kind == TERRAZZO_FLOAT) memcpy(slot++, &each->real, 8);
      else *slot++ = each->kind == TERRAZZO_BOOL ? !!each->integer : each->integer;
    }
  }
  program *code;
  TRY(API(find)(own_bundle, name, key, device, &code));
  return API(run)(code, slots, device);
}
