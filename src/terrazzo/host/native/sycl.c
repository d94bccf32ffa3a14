/* Intel's GPUs, behind the calls that drivers.h lists for HIP. A stream is a `sycl::queue *`, as PyTorch's are.

   All work is submitted through SYCL, as PyTorch's own is, since SYCL does not promise to order its work with what
   others add to a queue's Level Zero command list. */
#include "sycl.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launch.h"

enum { MAX_XPUS = 64, REFUSED = 1, DPAS_LANES = 16, ENGINES_IN_CORE = 8, ALIGNMENT = 256 };

/* One command for a queue. `fill` hands the words to SYCL. */
typedef struct step {
  void (*fill)(const void *step, void *handler);
  const void *subject;
  size_t count;
  const uint64_t *words;
  struct step *next;
} step;

/* A graph is its steps in the order of their capture, which agrees with every wait among them. */
typedef struct {
  step *first, **end;
} graph;

/* Every queue that has been used, so that `synchronize` can wait for it. */
typedef struct stream {
  sycl_handle queue;
  graph *capture;
  struct stream *next;
} stream;

typedef struct {
  sycl_handle mark;
  graph *capture; /* of the stream that it was last recorded on */
  enum { UNTIMED, TIMED_BY_GPU, TIMED_BY_HOST } timing; /* by the host, if the GPU has no profiling tags */
  int64_t host_time;
} event;

/* Memory to free once its stream has reached `mark`. */
typedef struct garbage {
  void *address;
  sycl_handle mark;
  struct garbage *next;
} garbage;

typedef struct {
  sycl_handle context;
  sycl_device device;
  stream *streams;
  garbage *garbage;
} xpu;

static sycl_functions sycl;
static const sycl_location nowhere;
static const std_vector no_items;
static const int usual_mode;
static xpu xpus[MAX_XPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of the lists. Nothing that can throw runs under it. */
static _Thread_local int current;
static _Thread_local char reason[TZRT_MESSAGE_BYTES];

__attribute__((format(printf, 1, 2))) static int refuse(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  return REFUSED;
}

static int found_memory(const void *address) {
  return address ? 0 : (refuse("there is no memory left"), OUT_OF_DEVICE_MEMORY);
}

/* C++, from C */

static sycl_handle shared(const sycl_handle *handle) {
  __atomic_add_fetch(&handle->counts->owners, 1, __ATOMIC_RELAXED);
  return *handle;
}

static void release(const sycl_handle *handle) {
  enum { DISPOSE = 2, DESTROY = 3 };
  struct counts *counts = handle->counts;
  if (!counts || __atomic_sub_fetch(&counts->owners, 1, __ATOMIC_ACQ_REL)) return;
  counts->methods[DISPOSE](counts);
  if (!__atomic_sub_fetch(&counts->watchers, 1, __ATOMIC_ACQ_REL)) counts->methods[DESTROY](counts);
}

static _Thread_local jmp_buf *catcher;
static void restore_catcher(jmp_buf **outer) { catcher = *outer; }

/* The personality routine of the Itanium C++ ABI, for a frame that catches everything. By the time that the unwinder
   asks it to handle an exception, the destructors of all inner frames have run. */
__attribute__((used)) int tzrt_catch(int version, int actions, uint64_t kind, char *header, void *frame) {
  enum { SEARCHING = 1, HANDLING = 4, FOUND = 6, GO_ON = 8, HEADER_BYTES = 32, WHAT = 2 };
  const uint64_t plain_gnu_exception = 0x474e5543432b2b00;
  if (!(actions & HANDLING)) return actions & SEARCHING ? FOUND : GO_ON;
  void *object = header + HEADER_BYTES;
  sycl.begin_catch(header);
  bool has_text = kind == plain_gnu_exception && sycl.catches(sycl.std_exception, sycl.thrown_type(), &object, 1);
  refuse("%s", has_text ? (*(const char *(***)(void *))object)[WHAT](object) : "SYCL threw an exception");
  sycl.end_catch();
  longjmp(*catcher, 1);
}

#ifdef __linux__
#define PERSONALITY ".cfi_personality 0x1b, tzrt_catch"
#else
#define PERSONALITY ""
#endif

/* From here on, an exception makes this function refuse, with its message. Uncaught, it would end the process. */
#define CATCH_EXCEPTIONS                                                   \
  jmp_buf here, *outer __attribute__((cleanup(restore_catcher))) = catcher; \
  __asm__(PERSONALITY);                                                    \
  catcher = &here;                                                         \
  if (setjmp(here)) return REFUSED

/* Devices */

static const char *error_text(int result) { return reason; }
static int get_device(int *ordinal) { return *ordinal = current, 0; }
static int set_device(int ordinal) { return current = ordinal, 0; }
static int do_nothing(void) { return 0; }
static int refuse_call(void) { return refuse("Terrazzo cannot do that on an Intel GPU"); }
static int refuse_null(void) { return refuse("the stream is null; it should point to a sycl::queue"); }

/* The context and the two descriptions are never destroyed. */
static int adopt(xpu *unit, gpu_description *facts, sycl_handle *queue) {
  char *name;
  std_vector sizes;
  CATCH_EXCEPTIONS;
  if (!queue) return refuse_null();
  sycl.context_of(&unit->context, queue), sycl.device_of(&unit->device, queue);
  sycl.name(&name, &unit->device), sycl.sub_group_sizes(&sizes, &unit->device);
  size_t lanes = SIZE_MAX; /* DPAS is as wide as the smallest sub-group */
  for (const size_t *size = sizes.begin; size != sizes.end; size++) lanes = MIN(lanes, *size);
  snprintf(facts->chip, sizeof facts->chip, lanes == DPAS_LANES ? "xpu" : "Xe with sub-groups of %zu", lanes);
  snprintf(facts->name, sizeof facts->name, "%s", name);
  facts->units = (sycl.vector_engines(&unit->device) + ENGINES_IN_CORE - 1) / ENGINES_IN_CORE;
  return 0;
}

int describe_xpu(const driver *api, gpu *unit, void *queue) {
  if (unit->ordinal >= MAX_XPUS) return tzrt_fail(TERRAZZO_BAD_VALUE, "there is no Intel GPU %d", unit->ordinal);
  return check_result(api, "opening an Intel GPU", "", adopt(xpus + unit->ordinal, &unit->description, queue));
}

/* Streams */

static int check_queue(const xpu *unit, sycl_handle *queue) {
  sycl_handle context;
  sycl_device device;
  CATCH_EXCEPTIONS;
  sycl.context_of(&context, queue), sycl.device_of(&device, queue);
  release(&context); /* the queue still holds it */
  if (context.object != unit->context.object || device != unit->device)
    return refuse("the stream should have the SYCL context and device of the first one that this GPU was used with");
  return sycl.is_in_order(queue) ? 0 : refuse("the stream should be an in-order queue");
}

/* The result lasts while the caller's queue does. Threads that race here may each add the queue, which does no harm. */
static int find_stream(sycl_handle *queue, stream **found) {
  xpu *unit = xpus + current;
  if (!queue) return refuse_null();
  pthread_mutex_lock(&lock);
  for (*found = unit->streams; *found && (*found)->queue.object != queue->object;) *found = (*found)->next;
  pthread_mutex_unlock(&lock);
  if (*found) return 0;
  TRY(check_queue(unit, queue));
  TRY(found_memory(*found = malloc(sizeof(stream))));
  pthread_mutex_lock(&lock);
  **found = (stream){shared(queue), NULL, unit->streams}, unit->streams = *found;
  return pthread_mutex_unlock(&lock);
}

static int create_stream(void **queue, unsigned flags) {
  xpu *unit = xpus + current;
  CATCH_EXCEPTIONS;
  TRY(found_memory(*queue = malloc(sizeof(sycl_handle))));
  return sycl.new_queue(*queue, &unit->context, &unit->device, &(sycl_properties){.flags = SYCL_IN_ORDER}), 0;
}

static int is_capturing(void *queue, int *result) {
  stream *on;
  CATCH_EXCEPTIONS;
  TRY(find_stream(queue, &on));
  return *result = on->capture || sycl.is_recording(queue), 0;
}

static int submit(void *queue, const step *given) {
  stream *on;
  CATCH_EXCEPTIONS;
  TRY(find_stream(queue, &on));
  const sycl_command_group group = {given, given->fill};
  if (!on->capture) return sycl.submit(queue, &group, &usual_mode, &nowhere, true), 0;
  step *kept = malloc(sizeof(step) + 8 * given->count);
  TRY(found_memory(kept));
  *kept = (step){given->fill, given->subject, given->count, memcpy(kept + 1, given->words, 8 * given->count), NULL};
  *on->capture->end = kept, on->capture->end = &kept->next;
  return 0;
}

static void fill_copy(const void *data, void *handler) {
  const uint64_t *words = ((const step *)data)->words;
  sycl.copy(handler, (void *)words[0], (void *)words[1], words[2]);
}

static int copy(void *to, const void *from, size_t bytes, int kind, void *queue) {
  return submit(queue, &(step){fill_copy, NULL, 3, (uint64_t[]){(uint64_t)to, (uint64_t)from, bytes}, NULL});
}

static void invoke(const std_function *function) { function->captured.run(function->captured.data); }

static bool manage(std_function *to, const std_function *from, int operation) {
  if (operation == STD_CLONE) to->captured = from->captured;
  return false;
}

static void fill_host_task(const void *data, void *handler) {
  const step *call = data;
  sycl.set_host_task(handler, &(std_function){{call->subject, (void *)call->words[0]}, manage, invoke});
}

static int call_on_host(void *queue, void (*run)(void *), void *data) {
  return submit(queue, &(step){fill_host_task, run, 1, (uint64_t[]){(uint64_t)data}, NULL});
}

/* Kernels */

#define EXACT_DIVISION "-cl-fp32-correctly-rounded-divide-sqrt"
#define TEXT(text) ((sycl_text){text, strlen(text)})

/* Twice the registers halve a core's threads. Left to choose, the compiler lets some kernels with DPAS spill. */
static const char *register_option(const void *image, size_t bytes) {
  const char dpas[] = "_matrix_mad_";
  if (memmem(image, bytes, dpas, strlen(dpas))) return "-cl-intel-256-GRF-per-thread";
  return "-cl-intel-enable-auto-large-GRF-mode";
}

typedef struct {
  sycl_handle kernel;
  int slots;
} xpu_function;

/* SYCL lets such a kernel reach all of the context's memory, which it needs, since it takes addresses as integers. */
int load_spirv(const kernel_outline *outline, const void *image, size_t bytes, void **function) {
  xpu *unit = xpus + current;
  const sycl_text options[] = {TEXT(EXACT_DIVISION), TEXT(register_option(image, bytes))};
  sycl_handle source, built;
  xpu_function loaded = {.slots = 3 + outline->parameters + 1};
  CATCH_EXCEPTIONS;
  sycl.take_source(&source, &unit->context, SYCL_SPIRV, VECTOR_OF((const char *)image, bytes), &(std_vector){0});
  sycl.build(&built, &source, VECTOR_OF(&unit->device, 1), VECTOR_OF(options, outline->threads > 512 ? 1 : 2), NULL,
             &no_items);
  sycl.find_kernel(&loaded.kernel, &built, TEXT(outline->symbol));
  release(&source), release(&built);
  TRY(found_memory(*function = malloc(sizeof loaded)));
  return memcpy(*function, &loaded, sizeof loaded), 0;
}

/* The words are the workgroup's threads, and then the slots, which start with the grid. */
static void fill_launch(const void *data, void *handler) {
  const step *launch = data;
  const uint64_t threads = launch->words[0], *slots = launch->words + 1;
  for (size_t n = 0; n < launch->count - 1; n++)
    sycl.add_argument(handler, SYCL_PLAIN_ARGUMENT, sycl.keep_argument(handler, slots + n, 8), 8, n);
  sycl_handle kernel = shared(launch->subject);
  sycl.take_kernel(handler, &kernel), release(&kernel);
  const size_t all[] = {slots[2], slots[1], slots[0] * threads}, workgroup[] = {1, 1, threads}, offset[3] = {0};
  sycl.set_range(handler, (sycl_range){all, workgroup, offset, 3}, false);
  sycl.end_arguments(handler);
}

static int launch(void *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                  unsigned threads_z, unsigned shared_bytes, void *queue, void **slots, void **extra) {
  const xpu_function *loaded = function;
  uint64_t words[1 + MAX_SLOTS];
  words[0] = threads;
  for (int n = 0; n < loaded->slots; n++) words[1 + n] = *(uint64_t *)slots[n];
  return submit(queue, &(step){fill_launch, &loaded->kernel, 1 + loaded->slots, words, NULL});
}

/* Events */

static int create_event(void **made, unsigned flags) {
  CATCH_EXCEPTIONS;
  TRY(found_memory(*made = calloc(1, sizeof(event))));
  if (flags & DISABLE_TIMING) return 0;
  ((event *)*made)->timing = sycl.has(&xpus[current].device, SYCL_HAS_PROFILING_TAGS) ? TIMED_BY_GPU : TIMED_BY_HOST;
  return 0;
}

static void note_time(void *timed) { ((event *)timed)->host_time = nanoseconds(CLOCK_MONOTONIC); }
static void fill_profiling_tag(const void *data, void *handler) { sycl.set_kind(handler, SYCL_PROFILING_TAG); }

static int record_event(void *handle, void *queue) {
  const sycl_command_group tag = {NULL, fill_profiling_tag};
  event *recorded = handle;
  stream *on;
  sycl_handle mark;
  CATCH_EXCEPTIONS;
  TRY(find_stream(queue, &on));
  if ((recorded->capture = on->capture)) return 0;
  if (recorded->timing == TIMED_BY_HOST) TRY(call_on_host(queue, note_time, recorded));
  if (recorded->timing != TIMED_BY_GPU) sycl.mark(&mark, queue, &nowhere);
  else sycl.submit_with_event(&mark, queue, &tag, &usual_mode, &nowhere, true);
  return release(&recorded->mark), recorded->mark = mark, 0;
}

/* A barrier alone would block the caller while the event is behind a host task. */
static void fill_wait(const void *data, void *handler) {
  const sycl_handle *mark = ((const step *)data)->subject;
  sycl.follow(handler, VECTOR_OF(mark, 1)), sycl.await(handler, VECTOR_OF(mark, 1));
}

static int wait_for_event(void *queue, void *handle, unsigned flags) {
  event *awaited = handle;
  stream *on;
  TRY(find_stream(queue, &on));
  if (awaited->capture) return on->capture = awaited->capture, 0;
  if (on->capture) return refuse("a graph cannot wait for an event that was recorded outside it");
  return submit(queue, &(step){fill_wait, &awaited->mark, 0, NULL, NULL});
}

static int query(sycl_handle *mark) {
  CATCH_EXCEPTIONS;
  int status = sycl.status(mark);
  return status == SYCL_COMPLETE ? 0 : status == SYCL_FAILED ? refuse("work on the GPU has failed") : NOT_READY;
}

static int query_event(void *handle) { return query(&((event *)handle)->mark); }

static int64_t time_of(event *timed) {
  return timed->timing == TIMED_BY_HOST ? timed->host_time : (int64_t)sycl.end_time(&timed->mark);
}

static int elapsed_time(float *ms, void *start, void *end) {
  CATCH_EXCEPTIONS;
  return *ms = (time_of(end) - time_of(start)) / 1e6, 0;
}

/* Graphs */

static int begin_capture(void *queue, int mode) {
  stream *on;
  TRY(find_stream(queue, &on));
  TRY(found_memory(on->capture = malloc(sizeof(graph))));
  return *on->capture = (graph){NULL, &on->capture->first}, 0;
}

static int end_capture(void *queue, void **captured) {
  stream *on;
  TRY(find_stream(queue, &on));
  *captured = on->capture;
  pthread_mutex_lock(&lock);
  for (on = xpus[current].streams; on; on = on->next)
    if (on->capture == *captured) on->capture = NULL;
  return pthread_mutex_unlock(&lock);
}

static int instantiate(void **ready, void *captured, unsigned long long flags) { return *ready = captured, 0; }

static int launch_graph(void *ready, void *queue) {
  for (const step *each = ((graph *)ready)->first; each; each = each->next) TRY(submit(queue, each));
  return 0;
}

static int destroy_graph(void *ready) {
  for (step *each = ((graph *)ready)->first, *next; each; each = next) next = each->next, free(each);
  return free(ready), 0;
}

/* Memory */

static int free_now(void *address) {
  CATCH_EXCEPTIONS;
  return sycl.free(address, &xpus[current].context, &nowhere), 0;
}

static void add_garbage(garbage *block) {
  pthread_mutex_lock(&lock);
  block->next = xpus[current].garbage, xpus[current].garbage = block;
  pthread_mutex_unlock(&lock);
}

static void collect_garbage(void) {
  pthread_mutex_lock(&lock);
  garbage *block = xpus[current].garbage, *next;
  xpus[current].garbage = NULL;
  pthread_mutex_unlock(&lock);
  for (; block; block = next) {
    next = block->next;
    if (query(&block->mark)) add_garbage(block);
    else free_now(block->address), release(&block->mark), free(block);
  }
}

static int allocate(void **address, size_t bytes, void *queue) {
  xpu *unit = xpus + current;
  int is_captured = 0;
  CATCH_EXCEPTIONS;
  TRY(is_capturing(queue, &is_captured));
  if (is_captured) return refuse("the stream is recording a graph, so the call needs an `allocate` for its workspace");
  collect_garbage();
  return found_memory(*address = sycl.allocate(ALIGNMENT, bytes, &unit->device, &unit->context, &nowhere));
}

static int free_in_order(void *address, void *queue) {
  event reached = {0};
  TRY(record_event(&reached, queue));
  garbage *block = malloc(sizeof(garbage));
  TRY(found_memory(block));
  return *block = (garbage){address, reached.mark, NULL}, add_garbage(block), 0;
}

static int allocate_on_host(void **address, size_t bytes, unsigned flags) {
  CATCH_EXCEPTIONS;
  return found_memory(*address = sycl.allocate_pinned(ALIGNMENT, bytes, &xpus[current].context, &nowhere));
}

int allocate_shared_with_xpu(void **address, size_t bytes) {
  xpu *unit = xpus + current;
  CATCH_EXCEPTIONS;
  return found_memory(*address = sycl.allocate_shared(ALIGNMENT, bytes, &unit->device, &unit->context, &nowhere));
}

static int map_pinned(void **on_gpu, void *address, unsigned flags) { return *on_gpu = address, 0; }

static int memory_info(size_t *free_bytes, size_t *unused) {
  CATCH_EXCEPTIONS;
  return *free_bytes = sycl.free_bytes(&xpus[current].device), 0;
}

/* Waiting */

static int wait_for(sycl_handle *queue) {
  CATCH_EXCEPTIONS;
  return sycl.wait(queue, &nowhere), 0;
}

/* Waits for every stream, and forgets those that the caller has destroyed. */
static int synchronize(void) {
  static pthread_mutex_t forgetting = PTHREAD_MUTEX_INITIALIZER;
  int result = 0;
  pthread_mutex_lock(&forgetting), pthread_mutex_lock(&lock);
  for (stream **link = &xpus[current].streams, *each = *link, *next; each && !result; each = next) {
    bool is_dropped = __atomic_load_n(&each->queue.counts->owners, __ATOMIC_ACQUIRE) == 1;
    pthread_mutex_unlock(&lock);
    result = wait_for(&each->queue);
    pthread_mutex_lock(&lock);
    next = each->next;
    if (!is_dropped || result) continue;
    while (*link != each) link = &(*link)->next; /* new streams come first */
    *link = next, release(&each->queue), free(each);
  }
  pthread_mutex_unlock(&lock), pthread_mutex_unlock(&forgetting);
  if (!result) collect_garbage();
  return result;
}

/* Opening the library. The process has loaded and initialised it, if it has a queue. */

#define REMEDY "Intel GPUs are reached through oneAPI 2026 alone, which PyTorch 2.13 for XPU brings"

/* A queue does not say which library made it, so no other version may be loaded beside ours. */
static int refuse_other_versions(void) {
  char name[32];
  for (int major = 2; major < 20; major++) {
    snprintf(name, sizeof name, "/libsycl.so.%d", major);
    if (strcmp(name + 1, SYCL_LIBRARY) && open_loaded(name))
      return tzrt_fail(TERRAZZO_CANNOT_RUN, "%s is loaded; " REMEDY, name + 1);
  }
  return TERRAZZO_OK;
}

int open_sycl(driver *api) {
  if (api->is_ready) return TERRAZZO_OK;
  TRY(refuse_other_versions());
  if (!(api->library = open_loaded("/" SYCL_LIBRARY)))
    return tzrt_fail(TERRAZZO_CANNOT_RUN, SYCL_LIBRARY " is not loaded; " REMEDY);
#define FIND(result, member, parameters, symbol)    \
  if (!(sycl.member = dlsym(api->library, symbol))) \
    return tzrt_fail(TERRAZZO_CANNOT_RUN, "this SYCL runtime is not that of oneAPI 2026: %s", dlerror());
#define REFUSE(member, parameters, cuda, hip) api->member.symbol = #member, api->member.call = (void *)refuse_call;
#define SERVE(member) api->member.call = member
  SYCL_CALLS(FIND) DRIVER_CALLS(REFUSE)
  SERVE(launch), SERVE(synchronize), SERVE(create_stream), SERVE(call_on_host), SERVE(allocate), SERVE(map_pinned);
  SERVE(memory_info), SERVE(create_event), SERVE(record_event), SERVE(wait_for_event), SERVE(query_event);
  SERVE(elapsed_time), SERVE(is_capturing), SERVE(begin_capture), SERVE(end_capture), SERVE(instantiate);
  SERVE(launch_graph), SERVE(destroy_graph);
  api->hip_error_text = error_text, api->hip_get_device.call = get_device, api->hip_set_device.call = set_device;
  api->free.call = free_in_order, api->allocate_pinned.call = allocate_on_host, api->free_pinned.call = free_now;
  void *nothing = do_nothing;
  api->hip_copy.call = copy, api->hip_clear_error.call = nothing;
  api->exchange_capture_mode.call = nothing, api->destroy_capture.call = nothing;
  strcpy(api->description.version, "SYCL 9");
  api->is_ready = 1;
  return TERRAZZO_OK;
}
