/* The native runtime, as the JIT, bundles and TensorFlow's device see it. Any thread may call any function.
 *
 * The library is linked with -Bsymbolic, so the copies in several bundles keep apart in one process. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "types.h"

#define TZRT_API __attribute__((visibility("default")))

/* The calling convention. host/abi.py describes it, and mirrors the context. */

enum { TZRT_MESSAGE_BYTES = 1024, TZRT_ERROR_RECORD_WORDS = 32 };

/* Statuses that only the runtime gives, beside those of terrazzo_status. */
enum { TZRT_DEVICE_FAILED = -1, TZRT_PYTHON_FAILED = -2, TZRT_NOT_QUEUED = -3, TZRT_FORKED = -4 };

typedef struct tzrt_context tzrt_context;
typedef int32_t (*tzrt_program)(tzrt_context *, const uint64_t *slots);
typedef int32_t (*tzrt_task)(tzrt_context *, void *data, int64_t begin, int64_t end);

/* All that a program knows of its caller, who may keep more state after these fields. */
struct tzrt_context {
  void (*parallel_for)(tzrt_context *, tzrt_task, void *data, int64_t count);
  int64_t (*workers)(tzrt_context *);
  void *(*allocate)(tzrt_context *, int64_t bytes, const char *name);
  void (*release)(tzrt_context *);
  void (*print)(tzrt_context *, const char *format, void **values);
  int64_t (*launch)(tzrt_context *, int64_t kernel, uint64_t *slots);
  void *stream;
  int64_t status;
  char message[TZRT_MESSAGE_BYTES];
};

/* context.c: calls on the CPU. */

/* Why this thread's latest call failed. */
TZRT_API const char *tzrt_error(void);
/* Runs a program on the calling thread and the pool. A failure's message is in tzrt_error(). */
TZRT_API int32_t tzrt_run_on_cpu(tzrt_program, const uint64_t *slots);
/* As tzrt_run_on_cpu, but a profile sees the call. */
TZRT_API int32_t tzrt_run_traced(tzrt_program, const uint64_t *slots);
/* One run of a program by a stream, a graph or tzrt_run_traced. Times are CLOCK_MONOTONIC's nanoseconds. */
typedef struct {
  uint64_t stream, thread, program, first_slot, start, end;
} tzrt_span;
/* `spans` must never be freed: a stream may be about to write one when the trace stops. */
TZRT_API void tzrt_start_trace(tzrt_span *spans, uint64_t capacity);
/* Returns the number of spans, counting those that did not fit. */
TZRT_API uint64_t tzrt_stop_trace(void);
/* A context's `print`. It calls tzrt_printer, which the JIT sets, and prints nothing in a bundle. */
TZRT_API void tzrt_print(tzrt_context *, const char *format, void **values);
TZRT_API extern void (*tzrt_printer)(const char *format, void **values);
/* Sets the thread's floating-point control register, and returns what it held. */
TZRT_API uint64_t tzrt_swap_float_mode(uint64_t mode);
TZRT_API extern const uint64_t tzrt_default_float_mode;

/* pool.c: the threads that run workgroups. */

typedef struct tzrt_pool tzrt_pool;
typedef void (*tzrt_openmp_parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);

/* The CPUs of each NUMA node that threads are spread over. None is empty. */
typedef struct {
  uint64_t bits[16];
} tzrt_cpus;
typedef struct {
  int64_t count;
  tzrt_cpus cpus[];
} tzrt_nodes;

/* The nodes for the pool's own threads, which must never be freed, or null. They apply from tzrt_configure_pool. */
TZRT_API extern const tzrt_nodes *_Atomic tzrt_chosen_nodes;
/* The count that the user set, or 0. It takes effect in the next tzrt_configure_pool. */
TZRT_API extern _Atomic int tzrt_chosen_threads;
TZRT_API int32_t tzrt_set_num_threads(int count);
/* The threads that a launch on this thread would take, or 0 after an error. */
TZRT_API int tzrt_get_num_threads(void);
/* Sets the default thread count, and lends the pool another library's OpenMP threads unless `parallel` is null.
 * Returns the pool that now serves plain calls, or null after an error. */
TZRT_API tzrt_pool *tzrt_configure_pool(int cores, tzrt_openmp_parallel parallel, int (*max_threads)(void));
/* Gives streams as many threads as a plain call on this thread would take. Returns their pool, or null. */
TZRT_API tzrt_pool *tzrt_refresh_stream_pool(void);

/* streams.c: queues of programs. Functions that queue work return 0, or TZRT_NOT_QUEUED. */

typedef struct tzrt_stream tzrt_stream;

/* A point in a stream. Tickets number a stream's work from 1, and a null stream has reached every ticket. */
typedef struct {
  tzrt_stream *stream;
  int64_t ticket;
} tzrt_event;

/* Every stream that was ever made, linked from the newest. */
TZRT_API extern tzrt_stream *_Atomic tzrt_streams;

TZRT_API tzrt_stream *tzrt_stream_create(void);
TZRT_API void tzrt_stream_destroy(tzrt_stream *);
/* Copies the slots, and never waits, so its caller may hold a lock that the stream's work needs. */
TZRT_API int32_t tzrt_stream_enqueue(tzrt_stream *, tzrt_program, const void *slots, size_t bytes);
/* As tzrt_stream_enqueue, but it holds back a producer that is far ahead of the stream. */
TZRT_API int32_t tzrt_stream_launch(tzrt_stream *, tzrt_program, const void *slots, size_t bytes);
TZRT_API int32_t tzrt_stream_wait(tzrt_stream *waiter, tzrt_stream *other, int64_t ticket);
TZRT_API int32_t tzrt_stream_wait_event(tzrt_stream *waiter, const tzrt_event *);
/* The ticket of the latest work that was queued. */
TZRT_API int64_t tzrt_stream_position(tzrt_stream *);
TZRT_API bool tzrt_stream_has_reached(tzrt_stream *, int64_t ticket);
/* Waits for a ticket, but returns false after 50 ms, so that Python can look for Ctrl-C. */
TZRT_API bool tzrt_stream_wait_briefly(tzrt_stream *, int64_t ticket);
TZRT_API void tzrt_stream_synchronize(tzrt_stream *);
/* Removes the first failure up to a ticket. Returns its status or 0, and copies out its message. */
TZRT_API int32_t tzrt_stream_take_error(tzrt_stream *, int64_t ticket, char message[TZRT_MESSAGE_BYTES]);
/* Waits for a stream, returns its first failure as tzrt_stream_take_error does, and drops the others. */
TZRT_API int32_t tzrt_stream_finish(tzrt_stream *, char message[TZRT_MESSAGE_BYTES]);
TZRT_API void tzrt_event_record(tzrt_event *, tzrt_stream *);
TZRT_API bool tzrt_event_query(const tzrt_event *);
TZRT_API void tzrt_event_synchronize(const tzrt_event *);
/* The program that tzrt_stream_wait queues. Its slots are a tzrt_event. */
TZRT_API int32_t tzrt_await_program(tzrt_context *, const uint64_t *slots);

/* programs.c: copies, fills and graphs, as programs that a stream can run. */

TZRT_API int32_t tzrt_stream_copy(tzrt_stream *, void *to, const void *from, size_t bytes);
TZRT_API int32_t tzrt_stream_fill(tzrt_stream *, void *to, uint32_t pattern, size_t bytes);
TZRT_API int32_t tzrt_copy_program(tzrt_context *, const uint64_t *slots);
TZRT_API int32_t tzrt_fill_program(tzrt_context *, const uint64_t *slots);
TZRT_API int32_t tzrt_graph_program(tzrt_context *, const uint64_t *slots);
TZRT_API int32_t tzrt_branch_program(tzrt_context *, const uint64_t *slots);
TZRT_API int32_t tzrt_record_program(tzrt_context *, const uint64_t *slots);
TZRT_API int32_t tzrt_wait_program(tzrt_context *, const uint64_t *slots);
/* tzrt_copy_program, in the form of a GPU driver's host function. */
TZRT_API void tzrt_copy_callback(void *slots);

/* allocator.c: cached host memory, aligned to 64 bytes, in a stream's order or, for a null stream, idle. */

TZRT_API void *tzrt_allocate(tzrt_stream *, size_t bytes);
TZRT_API void tzrt_free(tzrt_stream *, void *memory);
/* Returns idle blocks to the system, the largest first, until at most `kept_bytes` are left. */
TZRT_API void tzrt_trim(int64_t kept_bytes);
TZRT_API void tzrt_memory_usage(int64_t *in_use, int64_t *cached);

/* fastcall.c: the CPython built-ins of the fast path. */

typedef struct tzrt_python_api tzrt_python_api;
/* Takes the functions of CPython that the built-ins need, and returns the PyMethodDef of one. */
TZRT_API const void *tzrt_fastcall_method(const tzrt_python_api *, int32_t number);

/* features.c: whether this CPU has a feature, named as in LLVM. */
bool tzrt_has_feature(const char *name);
