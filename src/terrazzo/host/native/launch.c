/* Loading, launching and error records. launch.h describes a call. */
#include "launch.h"

#include <stdio.h>
#include <string.h>

/* After a record comes the address of the print log. */
enum { RECORD_BYTES = 8 * TZRT_ERROR_RECORD_WORDS + 8, RECORDS_IN_BLOCK = 256, WORKSPACE_ALIGNMENT = 256 };

/* Loading */

static int has_clusters(const kernel_outline *outline) {
  return outline->cluster[0] * outline->cluster[1] * outline->cluster[2] > 1;
}

/* An older HIP runtime would ignore the launch attribute, and the workgroups would wait for each other for ever. */
static int require_hip_clusters(const gpu *unit, const kernel_outline *outline) {
  hip_properties properties;
  TRY(ASK(unit->api, hip_get_properties, &properties, unit->ordinal));
  if (properties.cluster_launch && unit->api->hip_launch_clusters) return TERRAZZO_OK;
  return tzrt_fail(TERRAZZO_CANNOT_RUN,
              "%s has clusters of (%d, %d, %d), which this HIP runtime cannot launch on this GPU; install a newer ROCm",
              outline->symbol, (int)outline->cluster[0], (int)outline->cluster[1], (int)outline->cluster[2]);
}

/* A kernel keeps its error record for good, so the replays of a graph report there too. */
static int add_error_record(gpu *unit, gpu_kernel *kernel) {
  if (!unit->spare_record_count) {
    TRY(allocate_pinned(unit->api, RECORD_BYTES * RECORDS_IN_BLOCK, (void **)&unit->spare_records));
    memset(unit->spare_records, 0, RECORD_BYTES * RECORDS_IN_BLOCK);
    unit->spare_record_count = RECORDS_IN_BLOCK;
  }
  char *block_on_gpu;
  TRY(ASK(unit->api, map_pinned, (void **)&block_on_gpu, unit->spare_records, 0));
  int offset = RECORD_BYTES * --unit->spare_record_count;
  kernel->record = (uint64_t *)(unit->spare_records + offset), kernel->record_on_gpu = block_on_gpu + offset;
  if (kernel->print_log)
    TRY(ASK(unit->api, map_pinned, (void **)kernel->record + TZRT_ERROR_RECORD_WORDS, kernel->print_log, 0));
  gpu_kernel **end = &unit->kernels_that_can_fail;
  while (*end) end = &(*end)->next;
  __atomic_store_n(end, kernel, __ATOMIC_RELEASE);
  return TERRAZZO_OK;
}

static int load_function(gpu *unit, gpu_kernel *kernel, const void *image, size_t bytes) {
  enum { MAX_DYNAMIC_SHARED_BYTES = 8 };
  const driver *api = unit->api;
  const kernel_outline *outline = &kernel->outline;
  void *module, *function;
  if (!api->is_cuda && has_clusters(outline)) TRY(require_hip_clusters(unit, outline));
  if (api->is_xpu) {
    TRY(check_result(api, "loading ", outline->symbol, load_spirv(outline, image, bytes, &function)));
  } else {
    TRY(ASK(api, load_module, &module, image));
    TRY(ASK(api, get_function, &function, module, outline->symbol));
  }
  if (api->is_cuda && outline->dynamic_shared_bytes) /* a function may take only 48 KiB unless it has asked */
    TRY(ASK(api, cuda_set_attribute, function, MAX_DYNAMIC_SHARED_BYTES, outline->dynamic_shared_bytes));
  if (outline->failure_count || kernel->print_log) TRY(add_error_record(unit, kernel));
  __atomic_store_n(&kernel->function, function, __ATOMIC_RELEASE);
  return TERRAZZO_OK;
}

static int load_once(gpu *unit, gpu_kernel *kernel, const void *image, size_t bytes) {
  pthread_mutex_lock(&gpu_lock);
  int status = kernel->function ? TERRAZZO_OK : load_function(unit, kernel, image, bytes);
  pthread_mutex_unlock(&gpu_lock);
  return status;
}

GPU_FUNCTION(load, load_once(unit, kernel, image, bytes), gpu_kernel *kernel, const void *image, size_t bytes)

/* Launching */

static void add_with_commas(uint64_t number) {
  if (number >= 1000) add_with_commas(number / 1000);
  tzrt_append_error(number >= 1000 ? ",%03d" : "%d", (int)(number % 1000));
}

/* Simulated devices call this too. */
TZRT_API int32_t tzrt_check_grid(const gpu_kernel *kernel, const uint64_t *grid, const char *chip,
                                 const uint64_t *limits) {
  for (int axis = 0; axis < 3; axis++) {
    int is_too_large = grid[axis] > limits[axis];
    if (!is_too_large && grid[axis] % kernel->outline.cluster[axis] == 0) continue;
    tzrt_fail(0, "the grid of %s has size ", kernel->name);
    add_with_commas(grid[axis]);
    tzrt_append_error(" along axis %d; on %s it should be %s ", axis, chip,
                 is_too_large ? "at most" : "a multiple of its cluster's,");
    add_with_commas(is_too_large ? limits[axis] : (uint64_t)kernel->outline.cluster[axis]);
    return TERRAZZO_BAD_VALUE;
  }
  return TERRAZZO_OK;
}

typedef struct {
  _Alignas(64) char bytes[sizeof(tensor_map_slots)];
} tensor_map;
enum { MAP_SLOTS = sizeof(tensor_map) / 8 };

/* Copies move bits, so a map's elements are integers. The driver only does arithmetic here, so nothing is cached. */
static int encode_map(const driver *api, const tensor_map_slots *given, tensor_map *map) {
  static const int types[9] = {[1] = 0, [2] = 1, [4] = 2, [8] = 4}; /* CU_TENSOR_MAP_DATA_TYPE_UINT8 and on */
  enum { PROMOTE_256_BYTES = 3, NOT_SUPPORTED = 801 };
  const unsigned box[5] = {given->columns, given->rows, 1, 1, 1}, steps[5] = {1, 1, 1, 1, 1};
  int swizzle = given->swizzle == 128 ? 3 : given->swizzle / 32;
  void *address = (void *)(given->address < 16 ? 16 : given->address & -16); /* an empty tensor's may be anything */
  if (!api->cuda_encode_map) return NOT_SUPPORTED;
  int result = api->cuda_encode_map(map, types[given->itemsize], given->rank, address, given->sizes, given->strides,
                                    box, steps, 0, swizzle, PROMOTE_256_BYTES, 0);
  /* Drivers may set bit 85 for a tensor of under 128 KiB, and Blackwell then faults. Hopper ignores the bit. */
  double bytes = given->sizes[0] * given->itemsize;
  for (uint64_t axis = 1; axis < given->rank; axis++) bytes += (given->sizes[axis] - 1.0) * given->strides[axis - 1];
  if (bytes < 128 << 10) map->bytes[85 / 8] &= ~(1 << 85 % 8);
  return result;
}

/* `slots` are the grid's sizes and then the arguments. Gives the driver's result. */
static int launch_kernel(const driver *api, gpu_kernel *kernel, uint64_t *slots, void *stream) {
  const kernel_outline *outline = &kernel->outline;
  void *parameters[MAX_SLOTS];
  tensor_map maps[MAX_SLOTS / MAP_SLOTS];
  int plain = 3 + outline->parameters - MAP_SLOTS * outline->tensor_maps;
  for (int n = 0; n < plain; n++) parameters[n] = slots + n;
  for (int n = 0; n < outline->tensor_maps; n++) {
    int result = encode_map(api, (const tensor_map_slots *)(slots + plain) + n, parameters[plain + n] = maps + n);
    if (result) return result;
  }
  parameters[plain + outline->tensor_maps] = &kernel->record_on_gpu;
  if (api->is_cuda || !has_clusters(outline)) /* a cubin holds its cluster's shape */
    return api->launch.call(kernel->function, slots[0], slots[1], slots[2], outline->threads, 1, 1,
                            outline->dynamic_shared_bytes, stream, parameters, NULL);
  enum { CLUSTER_DIMENSION = 4 }; /* newer than ROCm 7.1 */
  const int64_t *cluster = outline->cluster;
  _Alignas(8) unsigned attribute[18] = {CLUSTER_DIMENSION, 0, cluster[0], cluster[1], cluster[2]};
  struct { /* HIP_LAUNCH_CONFIG */
    unsigned grid[3], workgroup[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
  } config = {
      {slots[0], slots[1], slots[2]}, {outline->threads, 1, 1}, outline->dynamic_shared_bytes, stream, attribute, 1};
  return api->hip_launch_clusters(&config, kernel->function, parameters, NULL);
}

/* One run of a program's host code. Each of its services leaves a status in the context. */
typedef struct {
  tzrt_context services;
  const gpu_program *program;
  int is_dry_run;
  uint64_t workspace, workspace_bytes;
  int64_t missing_kernel;
} gpu_call;

static int try_launch(gpu_call *call, int64_t number, uint64_t *slots) {
  const gpu *unit = call->program->unit;
  gpu_kernel *kernel = call->program->kernels + number;
  if (!slots[0] || !slots[1] || !slots[2]) return TERRAZZO_OK;
  uint64_t limits[3] = {INT32_MAX, UINT16_MAX, UINT16_MAX};
  /* AMD's and Intel's dispatches count the threads along the first axis in 32 bits. */
  if (!unit->api->is_cuda) limits[0] = MIN(INT32_MAX, UINT32_MAX / kernel->outline.threads);
  TRY(tzrt_check_grid(kernel, slots, unit->description.chip, limits));
  if (!__atomic_load_n(&kernel->function, __ATOMIC_ACQUIRE)) {
    call->missing_kernel = number;
    return tzrt_fail(TERRAZZO_CANNOT_RUN, "%s is launched before it is loaded", kernel->name);
  }
  if (call->is_dry_run) return TERRAZZO_OK;
  int result = launch_kernel(unit->api, kernel, slots, call->services.stream);
  return check_result(unit->api, "the launch of ", kernel->outline.symbol, result);
}

static int64_t serve_launch(tzrt_context *services, int64_t number, uint64_t *slots) {
  return services->status = try_launch((gpu_call *)services, number, slots);
}

static int64_t serve_workers(tzrt_context *services) {
  services->status = TERRAZZO_OK;
  return ((gpu_call *)services)->program->unit->description.units;
}

/* Carves each workspace from the call's one block. The total saturates, so that its allocation is what fails. */
static void *serve_allocate(tzrt_context *services, int64_t bytes, const char *name) {
  gpu_call *call = (gpu_call *)services;
  uint64_t offset = (call->workspace_bytes + WORKSPACE_ALIGNMENT - 1) / WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT;
  services->status = TERRAZZO_OK;
  if (!bytes) return (void *)WORKSPACE_ALIGNMENT; /* not the null of a failure */
  call->workspace_bytes = MIN(offset + MIN((uint64_t)bytes, BEYOND_ANY_MEMORY), BEYOND_ANY_MEMORY);
  return (void *)(call->workspace + offset);
}

/* The `release` of any program whose caller owns the workspace. */
TZRT_API void tzrt_release_nothing(tzrt_context *services) {}

TZRT_API void tzrt_print_nothing(tzrt_context *services, const char *format, void **values) {}

static int run_host_code(gpu_call *call, const uint64_t *slots, bool prints) {
  tzrt_context *services = &call->services;
  services->launch = serve_launch, services->workers = serve_workers, services->allocate = serve_allocate;
  services->release = tzrt_release_nothing, services->print = prints ? tzrt_print : tzrt_print_nothing;
  return call->program->main(services, slots);
}

int64_t tzrt_gpu_plan(const gpu_program *program, const uint64_t *slots) {
  gpu_call call = {.program = program, .is_dry_run = 1, .workspace = WORKSPACE_ALIGNMENT, .missing_kernel = -1};
  run_host_code(&call, slots, false);
  return call.missing_kernel < 0 ? (int64_t)call.workspace_bytes : ~call.missing_kernel;
}

int32_t tzrt_gpu_run(const gpu_program *program, const uint64_t *slots, void *stream, void *workspace, bool prints) {
  gpu_call call = {.services.stream = stream, .program = program, .workspace = (uint64_t)workspace};
  int previous = 0;
  TRY(enter_gpu(program->unit, &previous));
  int status = run_host_code(&call, slots, prints);
  leave_gpu(program->unit, previous);
  return status && call.services.message[0] ? tzrt_fail(status, "%s", call.services.message) : status;
}

int run_with_pool(const gpu_program *program, const uint64_t *slots, void *stream, int64_t bytes, bool prints) {
  void *workspace = NULL;
  if (bytes) TRY(tzrt_gpu_allocate(program->unit, bytes, stream, &workspace));
  int status = tzrt_gpu_run(program, slots, stream, workspace, prints);
  if (bytes) tzrt_gpu_free(program->unit, workspace, stream);
  return status;
}

int32_t tzrt_gpu_repeat(const gpu_program *program, const repeated_call *call) {
  uint64_t stray_bits = 0;
  for (int64_t n = 0; n < call->slot_count; n++) stray_bits |= call->slots[n] & call->slots[call->slot_count + n];
  if (stray_bits || tzrt_gpu_failed_kernel(program->unit)) return NEEDS_CALLER;
  int64_t bytes = tzrt_gpu_plan(program, call->slots); /* other addresses may need other kernels */
  if (bytes < 0 || bytes > call->workspace_bytes) return NEEDS_CALLER;
  if (!call->workspace) return run_with_pool(program, call->slots, call->stream, bytes, true);
  return tzrt_gpu_run(program, call->slots, call->stream, call->workspace, true);
}

/* Error records: a record's first word is 1 + the number of a failure site, and the message's values follow. */

static int show_value(char *text, size_t room, char kind, int bytes, uint64_t word) {
  union { uint64_t word; float narrow; double wide; } value = {word};
  int spare = 64 - 8 * bytes;
  if (kind == 'f') return snprintf(text, room, "%g", bytes == 8 ? value.wide : value.narrow);
  if (kind == 'i') return snprintf(text, room, "%lld", (long long)(word << spare) >> spare);
  return snprintf(text, room, "%llu", (unsigned long long)(word << spare >> spare));
}

/* Fails as the site does on a CPU. Each value is in the low bytes of a word. */
TZRT_API int32_t tzrt_fail_at(const failure_site *site, const volatile uint64_t *values) {
  char text[TZRT_MESSAGE_BYTES] = "";
  size_t used = 0;
  for (const char *at = site->text; *at && used < sizeof text - 1; at += *at == 1 ? 3 : 1)
    if (*at == 1) used += show_value(text + used, sizeof text - used, at[1], at[2] - '0', *values++);
    else text[used++] = *at;
  return tzrt_fail(site->status, "%s", text);
}

/* Fails as the record says, unless it is empty. */
TZRT_API int32_t tzrt_check_record(const gpu_kernel *kernel, const volatile uint64_t *record) {
  uint64_t site = record[0];
  if (site > (uint64_t)kernel->outline.failure_count)
    return tzrt_fail(TERRAZZO_CANNOT_RUN, "%s overwrote its error record; run it under tz.simulate", kernel->name);
  return site ? tzrt_fail_at(kernel->outline.failures + site - 1, record + 1) : TERRAZZO_OK;
}

gpu_kernel *tzrt_gpu_failed_kernel(gpu *unit) {
  gpu_kernel *kernel = __atomic_load_n(&unit->kernels_that_can_fail, __ATOMIC_ACQUIRE);
  while (kernel && !kernel->record[0]) kernel = __atomic_load_n(&kernel->next, __ATOMIC_ACQUIRE);
  return kernel;
}

int32_t tzrt_take_failure(gpu_kernel *kernel) {
  pthread_mutex_lock(&gpu_lock);
  int status = tzrt_check_record(kernel, kernel->record);
  if (status) memset((void *)kernel->record, 0, 8 * TZRT_ERROR_RECORD_WORDS);
  pthread_mutex_unlock(&gpu_lock);
  return status;
}
