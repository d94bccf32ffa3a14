/* Streams on the CPU: each is a queue of programs, and a thread that runs them in order.
 *
 * Streams are recycled but never freed, and their tickets never go back, so no event or cached block can dangle.
 * One mutex guards them all. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum {
  SPINS = 1024, /* some tens of microseconds: a longer spin would take a core from the kernels */
  MAX_QUEUED = 4096,
  MAX_FAILURES = 8,
};

typedef struct node {
  struct node *next;
  tzrt_program program;
  uint64_t slots[];
} node;

typedef struct {
  int64_t ticket;
  int32_t status;
  char message[TZRT_MESSAGE_BYTES];
} failure;

struct tzrt_stream {
  /* runtime/streams/cpu.py reads these five. */
  tzrt_stream *older;
  _Atomic int64_t submitted, completed;
  int64_t failure_count;
  failure failures[MAX_FAILURES]; /* in order, until they are taken */

  tzrt_cpu_context context;
  bool is_in_use, has_thread;
  node *_Atomic head, *tail;
  int64_t awaited; /* the earliest ticket that a sleeper wants */
  pthread_cond_t arrival, progress;
};

tzrt_stream *_Atomic tzrt_streams;
static _Thread_local tzrt_stream *served_here;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* Waiting */

int64_t tzrt_stream_position(tzrt_stream *stream) { return stream->submitted; }

bool tzrt_stream_has_reached(tzrt_stream *stream, int64_t ticket) { return !stream || stream->completed >= ticket; }

bool tzrt_stream_wait_briefly(tzrt_stream *stream, int64_t ticket) {
  for (int spins = 0; spins < SPINS; spins++) {
    if (tzrt_stream_has_reached(stream, ticket)) return true;
    spin_hint();
  }
  int64_t deadline = nanoseconds(CLOCK_REALTIME) + 50000000;
  lock();
  if (stream->completed < ticket) {
    stream->awaited = MIN(stream->awaited, ticket);
    pthread_cond_timedwait(&stream->progress, &mutex, &(struct timespec){deadline / 1000000000, deadline % 1000000000});
  }
  unlock();
  return stream->completed >= ticket;
}

static void wait_until(tzrt_stream *stream, int64_t ticket) {
  while (!tzrt_stream_wait_briefly(stream, ticket)) continue;
}

void tzrt_stream_synchronize(tzrt_stream *stream) { wait_until(stream, stream->submitted); }

/* Failures */

/* When the list is full, the newest failure takes the last place. */
static void add_failure(tzrt_stream *stream, int32_t status) {
  stream->failure_count = MIN(stream->failure_count + 1, MAX_FAILURES);
  failure *added = &stream->failures[stream->failure_count - 1];
  added->ticket = stream->completed + 1;
  added->status = status;
  memcpy(added->message, stream->context.services.message, TZRT_MESSAGE_BYTES);
}

int32_t tzrt_stream_take_error(tzrt_stream *stream, int64_t ticket, char message[TZRT_MESSAGE_BYTES]) {
  int32_t status = TERRAZZO_OK;
  failure *first = stream->failures;
  lock();
  if (stream->failure_count && first->ticket <= ticket) {
    status = first->status;
    memcpy(message, first->message, TZRT_MESSAGE_BYTES);
    memmove(first, first + 1, --stream->failure_count * sizeof *first);
  }
  unlock();
  return status;
}

int32_t tzrt_stream_finish(tzrt_stream *stream, char message[TZRT_MESSAGE_BYTES]) {
  char dropped[TZRT_MESSAGE_BYTES];
  int64_t ticket = stream->submitted;
  wait_until(stream, ticket);
  int32_t status = tzrt_stream_take_error(stream, ticket, message);
  while (status && tzrt_stream_take_error(stream, ticket, dropped)) continue;
  return status;
}

/* A stream's thread */

/* Waits for work. Returns null, and ends the thread's hold on the stream, once the stream is destroyed. */
static node *take_work(tzrt_stream *stream) {
  for (int spins = 0; spins < SPINS && !stream->head; spins++) spin_hint();
  lock();
  while (!stream->head && stream->is_in_use) pthread_cond_wait(&stream->arrival, &mutex);
  node *work = stream->head;
  if (work) {
    stream->head = work->next;
  } else {
    free(stream->context.arena.base);
    stream->context.arena = (tzrt_arena){0};
    stream->has_thread = false;
  }
  unlock();
  return work;
}

static void *serve(void *argument) {
  tzrt_stream *stream = served_here = argument;
  for (node *work; (work = take_work(stream));) {
    int32_t status = tzrt_call_traced(&stream->context.services, work->program, work->slots);
    free(work);
    lock();
    if (status) add_failure(stream, status);
    if (++stream->completed >= stream->awaited) {
      stream->awaited = INT64_MAX;
      pthread_cond_broadcast(&stream->progress);
    }
    unlock();
  }
  return NULL;
}

/* The thread starts with the first work, so a stream also works in a forked child. */
static bool require_thread(tzrt_stream *stream) {
  pthread_t thread;
  if (!stream->has_thread && !pthread_create(&thread, NULL, serve, stream)) {
    pthread_detach(thread);
    stream->has_thread = true;
  }
  return stream->has_thread;
}

/* Queueing */

int32_t tzrt_stream_enqueue(tzrt_stream *stream, tzrt_program program, const void *slots, size_t bytes) {
  node *work = calloc(1, sizeof *work + bytes + sizeof(uint64_t)); /* a trace reads a slot even if there is none */
  if (!work) return TZRT_NOT_QUEUED;
  work->program = program;
  memcpy(work->slots, slots, bytes);
  lock();
  if (!require_thread(stream)) {
    unlock();
    free(work);
    return TZRT_NOT_QUEUED;
  }
  if (stream->head) stream->tail->next = work;
  else stream->head = work;
  stream->tail = work;
  stream->submitted++;
  unlock();
  pthread_cond_signal(&stream->arrival);
  return TERRAZZO_OK;
}

int32_t tzrt_stream_launch(tzrt_stream *stream, tzrt_program program, const void *slots, size_t bytes) {
  int64_t oldest = stream->submitted - MAX_QUEUED;
  if (stream->completed < oldest && stream != served_here) wait_until(stream, oldest + 64);
  return tzrt_stream_enqueue(stream, program, slots, bytes);
}

int32_t tzrt_await_program(tzrt_context *context, const uint64_t *slots) {
  const tzrt_event *event = (const tzrt_event *)slots;
  wait_until(event->stream, event->ticket);
  return TERRAZZO_OK;
}

int32_t tzrt_stream_wait(tzrt_stream *waiter, tzrt_stream *other, int64_t ticket) {
  if (other == waiter || tzrt_stream_has_reached(other, ticket)) return TERRAZZO_OK;
  return tzrt_stream_enqueue(waiter, tzrt_await_program, &(tzrt_event){other, ticket}, sizeof(tzrt_event));
}

/* Events. One thread may record an event while another reads it. */

void tzrt_event_record(tzrt_event *event, tzrt_stream *stream) {
  lock();
  *event = (tzrt_event){stream, stream->submitted};
  unlock();
}

static tzrt_event read_event(const tzrt_event *event) {
  lock();
  tzrt_event point = *event;
  unlock();
  return point;
}

bool tzrt_event_query(const tzrt_event *event) {
  tzrt_event point = read_event(event);
  return tzrt_stream_has_reached(point.stream, point.ticket);
}

void tzrt_event_synchronize(const tzrt_event *event) {
  tzrt_event point = read_event(event);
  wait_until(point.stream, point.ticket);
}

int32_t tzrt_stream_wait_event(tzrt_stream *waiter, const tzrt_event *event) {
  tzrt_event point = read_event(event);
  return tzrt_stream_wait(waiter, point.stream, point.ticket);
}

/* Lifetime */

static void init_conditions(tzrt_stream *stream) {
  stream->awaited = INT64_MAX;
  pthread_cond_init(&stream->arrival, NULL);
  pthread_cond_init(&stream->progress, NULL);
}

tzrt_stream *tzrt_stream_create(void) {
  if (tzrt_require_pool(true)) return NULL;
  lock();
  tzrt_stream *stream = tzrt_streams;
  while (stream && stream->is_in_use) stream = stream->older;
  if (!stream && (stream = calloc(1, sizeof *stream))) {
    tzrt_init_context(&stream->context, stream);
    init_conditions(stream);
    stream->older = tzrt_streams;
    tzrt_streams = stream;
  }
  if (stream) stream->is_in_use = true;
  unlock();
  return stream;
}

void tzrt_stream_destroy(tzrt_stream *stream) {
  tzrt_stream_synchronize(stream);
  lock();
  stream->failure_count = 0;
  stream->is_in_use = false;
  unlock();
  pthread_cond_signal(&stream->arrival);
}

/* The threads are gone, and work that was queued or running is the parent's. */
static void reset_after_fork(void) {
  for (tzrt_stream *stream = tzrt_streams; stream; stream = stream->older) {
    init_conditions(stream);
    stream->head = NULL;
    stream->has_thread = false;
    if (stream->completed == stream->submitted) continue;
    stream->failure_count = 0;
    add_failure(stream, TZRT_FORKED);
    stream->completed = stream->submitted;
    stream->context.arena = (tzrt_arena){0};
  }
  unlock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, reset_after_fork); }
