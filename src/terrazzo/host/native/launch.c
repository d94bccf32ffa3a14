/* Runs programs whose kernels go to a GPU. A program's library describes them, as launch_table.py writes. */

enum { MAX_SLOTS = 512, RECORD_BYTES = 8 * RECORD_WORDS };

/* In `text`, a byte 1 and the two after it stand for the next value: 'i', 'u' or 'f', and its bytes. */
typedef struct {
  int64_t status;
  const char *text;
} failure_site;

typedef struct {
  const char *file, *symbol;
  int64_t parameters, threads, cluster[3], shared_bytes, failure_count;
  const failure_site *failures;
} kernel;

typedef struct {
  int64_t count;
  kernel kernels[];
} launch_table;

typedef struct loaded_kernel {
  const kernel *outline;
  void *function, *record_on_gpu;
  volatile uint64_t *record; /* in host memory, so that looking costs no synchronisation */
  struct loaded_kernel *next;
} loaded_kernel;

/* A variant, ready to run on one device. `unit` is null for the CPU. */
typedef struct program {
  entry main;
  gpu *unit;
  struct program *next;
  char folder[PATH_MAX];
  loaded_kernel kernels[];
} program;

typedef struct workspace {
  void *address;
  struct workspace *next;
} workspace;

typedef struct {
  context services;
  program *code;
  const terrazzo_device *device;
  workspace *pooled;
} gpu_call;

static int load_function(program *code, loaded_kernel *loaded) {
  enum { MAX_DYNAMIC_SHARED_BYTES = 8, MAPPED = 0x2, HIP_COHERENT = 0x40000000 };
  gpu *unit = code->unit;
  const kernel *outline = loaded->outline;
  char *image; /* never freed: a driver may load it lazily */
  void *module, *function, *record;
  TRY(read_file(code->folder, outline->file, &image));
  TRY(ASK(unit->api, load_module, &module, image));
  TRY(ASK(unit->api, get_function, &function, module, outline->symbol));
  if (unit->is_cuda && outline->shared_bytes)
    TRY(ASK(unit->api, set_function_attribute, function, MAX_DYNAMIC_SHARED_BYTES, outline->shared_bytes));
  if (outline->failure_count) {
    TRY(ASK(unit->api, allocate_mapped, &record, RECORD_BYTES, MAPPED | (unit->is_cuda ? 0 : HIP_COHERENT)));
    TRY(ASK(unit->api, get_mapped_address, &loaded->record_on_gpu, record, 0));
    loaded->record = memset(record, 0, RECORD_BYTES);
    loaded->next = unit->kernels_that_can_fail;
    __atomic_store_n(&unit->kernels_that_can_fail, loaded, __ATOMIC_RELEASE);
  }
  __atomic_store_n(&loaded->function, function, __ATOMIC_RELEASE);
  return TERRAZZO_OK;
}

/* Loading is no part of any stream, so it must not end a graph's capture. */
static int load_once(program *code, loaded_kernel *loaded) {
  if (__atomic_load_n(&loaded->function, __ATOMIC_ACQUIRE)) return TERRAZZO_OK;
  int mode = RELAXED_CAPTURE;
  TRY(ASK(code->unit->api, exchange_capture_mode, &mode));
  take_lock();
  int status = loaded->function ? TERRAZZO_OK : load_function(code, loaded);
  drop_lock();
  code->unit->api->exchange_capture_mode(&mode);
  return status;
}

static int check_grid(const gpu *unit, const kernel *outline, const uint64_t *grid) {
  uint64_t limits[3] = {INT32_MAX, UINT16_MAX, UINT16_MAX};
  if (!unit->is_cuda && UINT32_MAX / outline->threads < INT32_MAX) limits[0] = UINT32_MAX / outline->threads;
  for (int axis = 0; axis < 3; axis++)
    if (grid[axis] > limits[axis] || grid[axis] % outline->cluster[axis])
      return FAIL(TERRAZZO_BAD_VALUE,
                  "the grid of %s has size %lld along axis %d; on %s it should be a multiple of %d, and at most %lld",
                  outline->symbol, (long long)grid[axis], axis, unit->chip, (int)outline->cluster[axis],
                  (long long)limits[axis]);
  return TERRAZZO_OK;
}

static int launch(gpu_call *call, loaded_kernel *loaded, uint64_t *slots) {
  const gpu *unit = call->code->unit;
  const kernel *outline = loaded->outline;
  if (!slots[0] || !slots[1] || !slots[2]) return TERRAZZO_OK;
  TRY(check_grid(unit, outline, slots));
  TRY(load_once(call->code, loaded));
  void *parameters[MAX_SLOTS], *stream = call->device->stream;
  for (int n = 0; n < outline->parameters + 3; n++) parameters[n] = slots + n;
  parameters[outline->parameters + 3] = &loaded->record_on_gpu;
  const int64_t *cluster = outline->cluster;
  /* A cubin holds its cluster's shape. */
  if (unit->is_cuda || cluster[0] * cluster[1] * cluster[2] == 1)
    return ASK(unit->api, launch, loaded->function, slots[0], slots[1], slots[2], outline->threads, 1, 1,
               outline->shared_bytes, stream, parameters, NULL);
  if (!unit->launches_clusters)
    return FAIL(TERRAZZO_CANNOT_RUN, "%s has clusters, which this HIP runtime cannot launch; install a newer ROCm",
                outline->symbol);
  enum { CLUSTER_DIMENSION = 4 };
  _Alignas(8) unsigned attribute[18] = {CLUSTER_DIMENSION, 0, cluster[0], cluster[1], cluster[2]};
  struct { /* HIP_LAUNCH_CONFIG */
    unsigned grid[3], workgroup[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
  } configuration = {
      {slots[0], slots[1], slots[2]}, {outline->threads, 1, 1}, outline->shared_bytes, stream, attribute, 1};
  return ASK(unit->api, launch_clusters, &configuration, loaded->function, parameters, NULL);
}

/* Each service leaves its status in the context. */

static int64_t serve_launch(gpu_call *call, int64_t number, uint64_t *slots) {
  return call->services.status = launch(call, call->code->kernels + number, slots);
}

static int64_t serve_workers(gpu_call *call) {
  call->services.status = TERRAZZO_OK;
  return call->code->unit->units;
}

static void *serve_allocate(gpu_call *call, int64_t bytes) {
  const terrazzo_device *device = call->device;
  call->services.status = TERRAZZO_OK;
  if (!bytes) return (void *)256; /* aligned, and not the null of a failure */
  if (device->allocate) return device->allocate(device->user, bytes);
  workspace *block = malloc(sizeof *block);
  if (!block) return NULL;
  if ((call->services.status = ASK(call->code->unit->api, allocate, &block->address, bytes, device->stream))) {
    free(block);
    return NULL;
  }
  block->next = call->pooled, call->pooled = block;
  return block->address;
}

static void serve_release(gpu_call *call) {
  for (workspace *block; (block = call->pooled); free(block)) {
    call->code->unit->api->free(block->address, call->device->stream);
    call->pooled = block->next;
  }
}

static void show_value(char kind, int bytes, uint64_t word) {
  union { uint64_t word; float narrow; double wide; } value = {word};
  int spare = 64 - 8 * bytes;
  if (kind == 'f') ADD_TO_ERROR("%g", bytes == 8 ? value.wide : value.narrow);
  else if (kind == 'i') ADD_TO_ERROR("%lld", (long long)(word << spare) >> spare);
  else ADD_TO_ERROR("%llu", (unsigned long long)(word << spare >> spare));
}

/* Adds a kernel's failure to the message, and empties its record. */
static int take_failure(loaded_kernel *loaded) {
  const kernel *outline = loaded->outline;
  failure_site site = {TERRAZZO_CANNOT_RUN, "a kernel overwrote its error record"};
  if (loaded->record[0] <= (uint64_t)outline->failure_count) site = outline->failures[loaded->record[0] - 1];
  volatile uint64_t *word = loaded->record + 1;
  for (const char *at = site.text; *at; at += *at == 1 ? 3 : 1)
    if (*at == 1) show_value(at[1], at[2] - '0', *word++);
    else ADD_TO_ERROR("%c", *at);
  ADD_TO_ERROR("\nThis comes from an earlier launch of %s.", outline->symbol);
  memset((void *)loaded->record, 0, RECORD_BYTES);
  return site.status;
}

/* Waits for the current GPU first: a message's values land after its flag. */
static int report_failures(gpu *unit) {
  int status = ASK(unit->api, synchronize);
  take_lock();
  for (loaded_kernel *each = unit->kernels_that_can_fail; each; each = each->next) {
    if (!each->record[0]) continue;
    if (status) ADD_TO_ERROR("\nAlso: ");
    else last_error[0] = 0;
    int own = take_failure(each);
    status = status ? status : own;
  }
  drop_lock();
  return status;
}

static int has_failed(gpu *unit) {
  loaded_kernel *each = __atomic_load_n(&unit->kernels_that_can_fail, __ATOMIC_ACQUIRE);
  while (each && !each->record[0]) each = each->next;
  return each != NULL;
}

static int run_on_gpu(program *code, const uint64_t *slots, const terrazzo_device *device) {
  int previous = 0;
  TRY(enter(code->unit, &previous));
  int status = has_failed(code->unit) ? report_failures(code->unit) : TERRAZZO_OK;
  if (!status) {
    context services = {
        .workers = serve_workers, .allocate = serve_allocate, .release = serve_release, .launch = serve_launch};
    gpu_call call = {services, code, device, NULL};
    status = code->main(&call.services, slots);
    if (status && call.services.message[0]) (void)FAIL(status, "%s", call.services.message);
  }
  leave(code->unit, previous);
  return status;
}

EXPORT int API(synchronize)(const terrazzo_device *device) {
  if (!device || device->backend == TERRAZZO_CPU) return TERRAZZO_OK;
  gpu *unit;
  take_lock();
  int previous = 0, status = find_gpu(device, &unit);
  drop_lock();
  TRY(status ? status : enter(unit, &previous));
  status = report_failures(unit);
  leave(unit, previous);
  return status;
}
