// A log of what the device queues and waits for. ordering.py reads it, since no Python may run in a callback.
#include <pthread.h>

#include "device.h"

typedef struct {
  enum : int64_t { READ, WRITE, RUN, WAIT, RENEW } kind;
  const void *subject;  // an address, or the stream that runs or waits
  const void *object;   // the name of the work, or the stream that is waited for
  int64_t amount;       // bytes, or a ticket
} Entry;

static Entry *_Atomic entries;
static uint64_t capacity, used;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

// Starts a log, or with null stops it. Returns the number of entries so far, counting those that did not fit.
EXPORTED uint64_t terrazzo_set_log(Entry *room, uint64_t count) {
  pthread_mutex_lock(&mutex);
  uint64_t before = used;
  entries = room, capacity = count, used = 0;
  pthread_mutex_unlock(&mutex);
  return before;
}

bool lock_log(void) { return entries && !pthread_mutex_lock(&mutex); }

static void add(Entry entry) {
  if (used < capacity) entries[used] = entry;
  used++;
}

static void add_alone(Entry entry) {
  if (!lock_log()) return;
  add(entry);
  pthread_mutex_unlock(&mutex);
}

void log_wait(tzrt_stream *waiter, tzrt_event point) { add_alone((Entry){WAIT, waiter, point.stream, point.ticket}); }
void log_renewal(const void *address) { add_alone((Entry){RENEW, address}); }

void log_and_unlock(tzrt_stream *stream, const char *name, const Access *accesses, int count) {
  for (const Access *each = accesses; each < accesses + count; each++)
    add((Entry){each->is_written ? WRITE : READ, each->address, NULL, each->bytes});
  add((Entry){RUN, stream, name, stream ? tzrt_stream_position(stream) : 0});
  pthread_mutex_unlock(&mutex);
}
