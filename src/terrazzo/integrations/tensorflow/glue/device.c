// TensorFlow's StreamExecutor interface, over Terrazzo's native streams, events and allocator.
//
// TensorFlow gives every device some kernels of its own, such as AssignAddVariableOp and TensorListStack, which
// touch the device's memory from the calling thread and wait for no stream. So work on the compute stream ends
// before the op that queued it does. TensorFlow itself holds both ends of a copy until an event follows it.
// Memory that is freed is therefore idle.
#include "device.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

// TensorFlow's opaque handles are the native runtime's streams and events.
static tzrt_stream *ours(SP_Stream stream) { return (tzrt_stream *)stream; }
static tzrt_event *our_event(SP_Event event) { return (tzrt_event *)event; }

// The first stream that TensorFlow asks for is the one that it computes on.
static tzrt_stream *compute;
static atomic_bool compute_is_given;
// Held for a turn, so that a failure reaches the op that caused it.
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

EXPORTED bool terrazzo_connect(void) { return (compute = tzrt_stream_create()); }

static void require_room(bool granted, TF_Status *status) {
  if (!granted) TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, "the Terrazzo device is out of memory or threads");
}

// Kernels

void begin_turn(void) { pthread_mutex_lock(&turn); }

void queue_program(tzrt_program program, const uint64_t *slots, size_t count, TF_Status *status) {
  require_room(!tzrt_stream_launch(compute, program, slots, count * sizeof *slots), status);
}

void queue_zeros(void *to, size_t bytes, TF_Status *status) {
  require_room(!tzrt_stream_fill(compute, to, 0, bytes), status);
}

void end_turn(TF_Status *status) {
  char message[TZRT_MESSAGE_BYTES];
  int32_t error = tzrt_stream_finish(compute, message);
  if (error) TF_SetStatus(status, error == TERRAZZO_OUT_OF_MEMORY ? TF_RESOURCE_EXHAUSTED : TF_INTERNAL, message);
  pthread_mutex_unlock(&turn);
}

// Copies

// Copying this much takes less time than waking a thread.
#define SMALL_COPY (32 << 10)

static void copy(tzrt_stream *stream, void *to, const void *from, uint64_t bytes, TF_Status *status) {
  bool is_idle = tzrt_stream_has_reached(stream, tzrt_stream_position(stream));
  if (bytes <= SMALL_COPY && is_idle) return (void)memmove(to, from, bytes);
  require_room(!tzrt_stream_copy(stream, to, from, bytes), status);
  if (stream == compute) tzrt_stream_synchronize(stream);
}

static void upload(const SP_Device *, SP_Stream stream, SP_DeviceMemoryBase *to, const void *from,
                   uint64_t bytes, TF_Status *status) {
  copy(ours(stream), to->opaque, from, bytes, status);
}

static void download(const SP_Device *, SP_Stream stream, void *to, const SP_DeviceMemoryBase *from,
                     uint64_t bytes, TF_Status *status) {
  copy(ours(stream), to, from->opaque, bytes, status);
}

// TensorFlow counts this as done at once, and each further logical device has a compute stream of its own.
static void copy_within(const SP_Device *, SP_Stream stream, SP_DeviceMemoryBase *to,
                        const SP_DeviceMemoryBase *from, uint64_t bytes, TF_Status *status) {
  copy(ours(stream), to->opaque, from->opaque, bytes, status);
  tzrt_stream_synchronize(ours(stream));
}

static void upload_now(const SP_Device *, SP_DeviceMemoryBase *to, const void *from, uint64_t bytes,
                       TF_Status *status) {
  copy(compute, to->opaque, from, bytes, status);
}

static void download_now(const SP_Device *, void *to, const SP_DeviceMemoryBase *from, uint64_t bytes,
                         TF_Status *status) {
  copy(compute, to, from->opaque, bytes, status);
}

static void copy_within_now(const SP_Device *, SP_DeviceMemoryBase *to, const SP_DeviceMemoryBase *from,
                            uint64_t bytes, TF_Status *status) {
  copy(compute, to->opaque, from->opaque, bytes, status);
}

static void fill_words(const SP_Device *, SP_Stream stream, SP_DeviceMemoryBase *to, uint32_t pattern,
                       uint64_t bytes, TF_Status *status) {
  require_room(!tzrt_stream_fill(ours(stream), to->opaque, pattern, bytes), status);
  tzrt_stream_synchronize(ours(stream));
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
  *stream = (SP_Stream)(atomic_exchange(&compute_is_given, true) ? tzrt_stream_create() : compute);
  require_room(*stream, status);
}

static void destroy_stream(const SP_Device *, SP_Stream stream) {
  if (ours(stream) != compute) tzrt_stream_destroy(ours(stream));
}

static void wait_for_stream(const SP_Device *, SP_Stream waiter, SP_Stream other, TF_Status *status) {
  require_room(!tzrt_stream_wait(ours(waiter), ours(other), tzrt_stream_position(ours(other))), status);
}

// A failure belongs to an op, and leaves the streams usable.
static void stream_status(const SP_Device *, SP_Stream, TF_Status *) {}

static void synchronize(const SP_Device *, SP_Stream stream, TF_Status *) { tzrt_stream_synchronize(ours(stream)); }

// TensorFlow waits for each copy on the other streams before it counts as done.
static void synchronize_device(const SP_Device *, TF_Status *) { tzrt_stream_synchronize(compute); }

static void create_event(const SP_Device *, SP_Event *event, TF_Status *status) {
  require_room(*event = calloc(1, sizeof(tzrt_event)), status);
}

static void destroy_event(const SP_Device *, SP_Event event) { free(event); }

static SE_EventStatus event_status(const SP_Device *, SP_Event event) {
  return tzrt_event_query(our_event(event)) ? SE_EVENT_COMPLETE : SE_EVENT_PENDING;
}

static void record_event(const SP_Device *, SP_Stream stream, SP_Event event, TF_Status *) {
  tzrt_event_record(our_event(event), ours(stream));
}

static void wait_for_event(const SP_Device *, SP_Stream stream, SP_Event event, TF_Status *status) {
  require_room(!tzrt_stream_wait_event(ours(stream), our_event(event)), status);
}

static void synchronize_event(const SP_Device *, SP_Event event, TF_Status *) {
  tzrt_event_synchronize(our_event(event));
}

// Memory

#define HUGE_PAGE ((uintptr_t)2 << 20)

// Weights stream faster from huge pages, which many systems give only on request.
static void prefer_huge_pages(uintptr_t address, uint64_t bytes) {
  uintptr_t first = (address + HUGE_PAGE - 1) & -HUGE_PAGE, end = (address + bytes) & -HUGE_PAGE;
  if (first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
}

static void allocate(const SP_Device *, uint64_t bytes, int64_t, SP_DeviceMemoryBase *memory) {
  void *address = tzrt_allocate(NULL, bytes);
  if (address) prefer_huge_pages((uintptr_t)address, bytes);
  *memory = (SP_DeviceMemoryBase){SP_DEVICE_MEMORY_BASE_STRUCT_SIZE, .opaque = address, .size = bytes};
}

static void deallocate(const SP_Device *, SP_DeviceMemoryBase *memory) {
  if (memory->opaque) tzrt_free(NULL, memory->opaque);
}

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
