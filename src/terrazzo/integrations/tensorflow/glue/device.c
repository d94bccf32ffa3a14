// TensorFlow's StreamExecutor interface, over Terrazzo's native streams, events and allocator.
//
// Ops only queue work on the compute stream. Three rules order that with everything else:
//
// 1. Memory is freed in the compute stream's order. Our ops may have it again at once; others get idle memory.
// 2. A copy waits for the compute stream, unless it is an upload into memory that was just given out idle.
//    TensorFlow itself holds both ends of a copy until an event follows it.
// 3. TensorFlow gives every device some kernels of its own. Those of tensor lists move elements through
//    `copy_within`, which waits. AssignAddVariableOp, AssignSubVariableOp and Copy would touch memory from the
//    calling thread at once, and SyncDevice would do nothing, so table.py replaces them.
#include "device.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

// TensorFlow's opaque handles are the native runtime's streams and events.
static tzrt_stream *ours(SP_Stream stream) { return (tzrt_stream *)stream; }
static tzrt_event *our_event(SP_Event event) { return (tzrt_event *)event; }

// The first streams that TensorFlow asks for are those for compute, uploads and downloads.
enum { FIRST_STREAMS = 3 };
EXPORTED tzrt_stream *terrazzo_streams[FIRST_STREAMS];
static atomic_int streams_given;
tzrt_stream *compute;

EXPORTED bool terrazzo_connect(void) {
  for (int each = 0; each < FIRST_STREAMS; each++)
    if (!(terrazzo_streams[each] = tzrt_stream_create())) return false;
  // This starts the stream's thread. One that TensorFlow's threads started would flush subnormals, as they do.
  static char unused;
  return !tzrt_stream_fill(compute = terrazzo_streams[0], &unused, 0, 1);
}

void require_room(bool granted, TF_Status *status) {
  if (!granted) TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, "the Terrazzo device is out of memory or threads");
}

void report_failure(TF_Status *status) {
  char message[TZRT_MESSAGE_BYTES];
  int32_t error = tzrt_stream_take_error(compute, INT64_MAX, message);
  if (error) TF_SetStatus(status, error == TERRAZZO_OUT_OF_MEMORY ? TF_RESOURCE_EXHAUSTED : TF_INTERNAL, message);
}

static tzrt_event end_of(tzrt_stream *stream) { return (tzrt_event){stream, tzrt_stream_position(stream)}; }

static bool has_reached(tzrt_event point) {
  bool is_reached = tzrt_event_query(&point);
  if (is_reached) log_wait(NULL, point);
  return is_reached;
}

static void wait_on_host(tzrt_event point) {
  tzrt_event_synchronize(&point);
  log_wait(NULL, point);
}

static void wait_on_stream(tzrt_stream *waiter, tzrt_event point, TF_Status *status) {
  require_room(!tzrt_stream_wait_event(waiter, &point), status);
  log_wait(waiter, point);
}

// Copies

// Copying this much takes less time than waking a thread.
#define SMALL_COPY (32 << 10)

// The idle block that this thread was given last, until it queues an op or a copy.
static _Thread_local void *fresh;

// `access` is the end of the copy that lies on the device.
static void copy(tzrt_stream *stream, void *to, const void *from, Access access, TF_Status *status) {
  bool is_independent = access.is_written && to == fresh, is_small = access.bytes <= SMALL_COPY;
  const char *name = access.is_written ? "an upload" : "a download";
  fresh = NULL;
  if (is_small && (is_independent || (has_reached(end_of(compute)) && has_reached(end_of(stream))))) {
    LOGGED(NULL, name, &access, 1, memmove(to, from, access.bytes));
    return;
  }
  if (!is_independent) wait_on_stream(stream, end_of(compute), status);
  LOGGED(stream, name, &access, 1, require_room(!tzrt_stream_copy(stream, to, from, access.bytes), status));
}

static void upload(const SP_Device *, SP_Stream stream, SP_DeviceMemoryBase *to, const void *from,
                   uint64_t bytes, TF_Status *status) {
  copy(ours(stream), to->opaque, from, (Access){to->opaque, bytes, true}, status);
}

static void download(const SP_Device *, SP_Stream stream, void *to, const SP_DeviceMemoryBase *from,
                     uint64_t bytes, TF_Status *status) {
  copy(ours(stream), to, from->opaque, (Access){from->opaque, bytes}, status);
}

static void upload_now(const SP_Device *device, SP_DeviceMemoryBase *to, const void *from, uint64_t bytes,
                       TF_Status *status) {
  upload(device, (SP_Stream)compute, to, from, bytes, status);
  wait_on_host(end_of(compute));
}

static void download_now(const SP_Device *device, void *to, const SP_DeviceMemoryBase *from, uint64_t bytes,
                         TF_Status *status) {
  download(device, (SP_Stream)compute, to, from, bytes, status);
  wait_on_host(end_of(compute));
}

// Only TensorFlow's own kernels copy within the device or fill, and in any dtype, so these are done at once.
static void copy_within_now(const SP_Device *, SP_DeviceMemoryBase *to, const SP_DeviceMemoryBase *from,
                            uint64_t bytes, TF_Status *) {
  wait_on_host(end_of(compute));
  Access accesses[] = {{to->opaque, bytes, true}, {from->opaque, bytes}};
  LOGGED(NULL, "a copy", accesses, 2, memmove(to->opaque, from->opaque, bytes));
}

static void copy_within(const SP_Device *device, SP_Stream, SP_DeviceMemoryBase *to,
                        const SP_DeviceMemoryBase *from, uint64_t bytes, TF_Status *status) {
  copy_within_now(device, to, from, bytes, status);
}

static void fill_words(const SP_Device *, SP_Stream, SP_DeviceMemoryBase *to, uint32_t pattern, uint64_t bytes,
                       TF_Status *status) {
  require_room(!tzrt_stream_fill(compute, to->opaque, pattern, bytes), status);
  wait_on_host(end_of(compute));
}

static void fill_bytes(const SP_Device *device, SP_Stream stream, SP_DeviceMemoryBase *to, uint8_t pattern,
                       uint64_t bytes, TF_Status *status) {
  fill_words(device, stream, to, pattern * 0x01010101u, bytes, status);
}

static void fill_zeros(const SP_Device *device, SP_Stream stream, SP_DeviceMemoryBase *to, uint64_t bytes,
                       TF_Status *status) {
  fill_words(device, stream, to, 0, bytes, status);
}

static int32_t run_callback(tzrt_context *, const uint64_t *slots) {
  TF_Status *unread = TF_NewStatus();
  ((SE_StatusCallbackFn)slots[0])((void *)slots[1], unread);
  TF_DeleteStatus(unread);
  return 0;
}

static TF_Bool queue_callback(const SP_Device *, SP_Stream stream, SE_StatusCallbackFn function, void *data) {
  uint64_t slots[] = {(uintptr_t)function, (uintptr_t)data};
  return !tzrt_stream_launch(ours(stream), run_callback, slots, sizeof slots);
}

// Streams and events

static void create_stream(const SP_Device *, SP_Stream *stream, TF_Status *status) {
  int number = streams_given++;
  *stream = (SP_Stream)(number < FIRST_STREAMS ? terrazzo_streams[number] : tzrt_stream_create());
  require_room(*stream, status);
}

static void destroy_stream(const SP_Device *, SP_Stream stream) {
  if (ours(stream) != compute) tzrt_stream_destroy(ours(stream));
}

// TensorFlow has every copy wait for the compute stream. `copy` knows which need to.
static void wait_for_stream(const SP_Device *, SP_Stream waiter, SP_Stream other, TF_Status *status) {
  if (ours(other) != compute) wait_on_stream(ours(waiter), end_of(ours(other)), status);
}

// A failure belongs to an op, and leaves the streams usable.
static void stream_status(const SP_Device *, SP_Stream, TF_Status *) {}

void finish_ops(TF_Status *status) {
  wait_on_host(end_of(compute));
  report_failure(status);
}

// TensorFlow waits for each copy on the other streams before it counts as done.
static void synchronize_device(const SP_Device *, TF_Status *status) { finish_ops(status); }

// The ops of further logical devices share the one compute stream.
static void synchronize(const SP_Device *device, SP_Stream stream, TF_Status *status) {
  wait_on_host(end_of(ours(stream)));
  synchronize_device(device, status);
}

static void create_event(const SP_Device *, SP_Event *event, TF_Status *status) {
  require_room(*event = calloc(1, sizeof(tzrt_event)), status);
}

static void destroy_event(const SP_Device *, SP_Event event) { free(event); }

static SE_EventStatus event_status(const SP_Device *, SP_Event event) {
  return has_reached(*our_event(event)) ? SE_EVENT_COMPLETE : SE_EVENT_PENDING;
}

static void record_event(const SP_Device *, SP_Stream stream, SP_Event event, TF_Status *) {
  tzrt_event_record(our_event(event), ours(stream));
}

static void wait_for_event(const SP_Device *, SP_Stream stream, SP_Event event, TF_Status *status) {
  wait_on_stream(ours(stream), *our_event(event), status);
}

static void synchronize_event(const SP_Device *, SP_Event event, TF_Status *) {
  wait_on_host(*our_event(event));
}

// Memory

#define HUGE_PAGE ((uintptr_t)2 << 20)

// Weights stream faster from huge pages, which many systems give only on request.
static void prefer_huge_pages(uintptr_t address, uint64_t bytes) {
  uintptr_t first = (address + HUGE_PAGE - 1) & -HUGE_PAGE, end = (address + bytes) & -HUGE_PAGE;
  if (first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
}

// A caller that has freed this much that queued work still uses is too far ahead.
#define MOST_PENDING_BYTES (1 << 30)

static bool is_far_ahead(void) {
  int64_t in_use, cached;
  tzrt_memory_usage(&in_use, &cached);
  return cached > MOST_PENDING_BYTES;
}

void *allocate_block(tzrt_stream *stream, uint64_t bytes) {
  void *address = tzrt_allocate(stream, bytes);
  if (!address) {
    wait_on_host(end_of(compute));
    address = tzrt_allocate(stream, bytes);
  }
  if (address && !stream) log_renewal(address);
  if (address) prefer_huge_pages((uintptr_t)address, bytes);
  fresh = NULL;
  return address;
}

static void allocate(const SP_Device *, uint64_t bytes, int64_t, SP_DeviceMemoryBase *memory) {
  bool is_ours = is_in_an_op();
  if (!is_ours && is_far_ahead()) wait_on_host(end_of(compute));
  void *address = allocate_block(is_ours ? compute : NULL, bytes);
  if (!is_ours) fresh = address;
  *memory = (SP_DeviceMemoryBase){SP_DEVICE_MEMORY_BASE_STRUCT_SIZE, .opaque = address, .size = bytes};
}

static void deallocate(const SP_Device *, SP_DeviceMemoryBase *memory) { tzrt_free(compute, memory->opaque); }

// TensorFlow keeps a pool of its own in these, and aborts if they are less aligned.
static void *allocate_staging(const SP_Device *, uint64_t bytes) { return aligned_alloc(256, (bytes | 255) + 1); }
static void deallocate_staging(const SP_Device *, void *memory) { free(memory); }

static TF_Bool allocator_statistics(const SP_Device *, SP_AllocatorStats *) { return false; }

static TF_Bool memory_usage(const SP_Device *, int64_t *available, int64_t *total) {
  *available = *total = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return true;
}

// The platform. TensorFlow requires timers and destructors, although it never calls them.

static void create_timer(const SP_Device *, SP_Timer *, TF_Status *status) {
  TF_SetStatus(status, TF_UNIMPLEMENTED, "the Terrazzo device has no timers");
}

static void destroy_timer(const SP_Device *, SP_Timer) {}
static void mark_timer(const SP_Device *, SP_Stream, SP_Timer, TF_Status *) {}
static uint64_t read_timer(SP_Timer) { return 0; }

static void create_timer_functions(const SP_Platform *, SP_TimerFns *functions, TF_Status *) {
  *functions = (SP_TimerFns){SP_TIMER_FNS_STRUCT_SIZE, .nanoseconds = read_timer};
}

static void create_executor(const SP_Platform *, SE_CreateStreamExecutorParams *params, TF_Status *) {
  *params->stream_executor = (SP_StreamExecutor){
      SP_STREAMEXECUTOR_STRUCT_SIZE,
      .allocate = allocate, .deallocate = deallocate,
      .host_memory_allocate = allocate_staging, .host_memory_deallocate = deallocate_staging,
      .get_allocator_stats = allocator_statistics, .device_memory_usage = memory_usage,
      .create_stream = create_stream, .destroy_stream = destroy_stream,
      .create_stream_dependency = wait_for_stream, .get_stream_status = stream_status,
      .create_event = create_event, .destroy_event = destroy_event, .get_event_status = event_status,
      .record_event = record_event, .wait_for_event = wait_for_event,
      .create_timer = create_timer, .destroy_timer = destroy_timer,
      .start_timer = mark_timer, .stop_timer = mark_timer,
      .memcpy_htod = upload, .memcpy_dtoh = download, .memcpy_dtod = copy_within,
      .sync_memcpy_htod = upload_now, .sync_memcpy_dtoh = download_now, .sync_memcpy_dtod = copy_within_now,
      .block_host_for_event = synchronize_event, .block_host_until_done = synchronize,
      .synchronize_all_activity = synchronize_device,
      .mem_zero = fill_zeros, .memset = fill_bytes, .memset32 = fill_words, .host_callback = queue_callback,
  };
}

static void count_devices(const SP_Platform *, int *count, TF_Status *) { *count = 1; }

static void create_device(const SP_Platform *, SE_CreateDeviceParams *params, TF_Status *) {
  *params->device = (SP_Device){SP_DEVICE_STRUCT_SIZE, .ordinal = params->ordinal, .hardware_name = "Terrazzo"};
}

static void create_device_functions(const SP_Platform *, SE_CreateDeviceFnsParams *params, TF_Status *) {
  *params->device_fns = (SP_DeviceFns){SP_DEVICE_FNS_STRUCT_SIZE};
}

static void destroy_device(const SP_Platform *, SP_Device *) {}
static void destroy_device_functions(const SP_Platform *, SP_DeviceFns *) {}
static void destroy_executor(const SP_Platform *, SP_StreamExecutor *) {}
static void destroy_timer_functions(const SP_Platform *, SP_TimerFns *) {}
static void destroy_platform(SP_Platform *) {}
static void destroy_platform_functions(SP_PlatformFns *) {}

EXPORTED void SE_InitPlugin(SE_PlatformRegistrationParams *params, TF_Status *) {
  *params->platform = (SP_Platform){SP_PLATFORM_STRUCT_SIZE, .name = DEVICE_TYPE, .type = DEVICE_TYPE};
  *params->platform_fns = (SP_PlatformFns){
      SP_PLATFORM_FNS_STRUCT_SIZE,
      .get_device_count = count_devices, .create_device = create_device, .destroy_device = destroy_device,
      .create_device_fns = create_device_functions, .destroy_device_fns = destroy_device_functions,
      .create_stream_executor = create_executor, .destroy_stream_executor = destroy_executor,
      .create_timer_fns = create_timer_functions, .destroy_timer_fns = destroy_timer_functions,
  };
  params->destroy_platform = destroy_platform;
  params->destroy_platform_fns = destroy_platform_functions;
}
