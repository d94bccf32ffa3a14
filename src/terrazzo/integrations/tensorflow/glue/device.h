// What the ops need of the device, and the log that `tz.check_streams` reads.
#pragma once

#include "runtime.h"
#include "tensorflow/c/tf_status.h"

#define DEVICE_TYPE "TERRAZZO"
#define EXPORTED __attribute__((visibility("default")))

extern tzrt_stream *compute;

void require_room(bool granted, TF_Status *status);
// Reports the failure of queued work. Ops check shapes and reserve memory first, so none is expected.
void report_failure(TF_Status *status);
// Waits for all queued ops, and then does `report_failure`.
void finish_ops(TF_Status *status);
// Memory that is ready in a stream's order, or idle if the stream is null. Null if there is none.
void *allocate_block(tzrt_stream *stream, uint64_t bytes);
// Whether this thread is inside one of our ops.
bool is_in_an_op(void);

// log.c. A null stream stands for the host.

typedef struct {
  const void *address;
  uint64_t bytes;
  bool is_written;
} Access;

void log_wait(tzrt_stream *waiter, tzrt_event point);
// Notes that an idle block was given out, so that its earlier uses no longer count.
void log_renewal(const void *address);
bool lock_log(void);
void log_and_unlock(tzrt_stream *stream, const char *name, const Access *accesses, int count);

// Runs a statement that queues work, and logs the work with its ticket.
#define LOGGED(stream, name, accesses, count, statement)          \
  do {                                                            \
    bool is_logging = lock_log();                                 \
    statement;                                                    \
    if (is_logging) log_and_unlock(stream, name, accesses, count); \
  } while (0)
