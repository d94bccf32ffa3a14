/* What the runtime's own files, and a bundle's, share. Nothing here leaves the library. */
#pragma once

#include <time.h>

#include "runtime.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Larger requests for memory are refused or clamped, so that no sum of sizes wraps. */
#define BEYOND_ANY_MEMORY ((uint64_t)1 << 60)

/* Errors. A function returns a status, and leaves the message in this thread's tzrt_error(). */

/* Replaces the message, and returns `status`. */
int32_t tzrt_fail(int32_t status, const char *format, ...) __attribute__((format(printf, 2, 3)));
void tzrt_append_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define NO_MEMORY() tzrt_fail(TERRAZZO_OUT_OF_MEMORY, "there is no memory left")
#define TRY(call)                \
  do {                           \
    int32_t failure = (call);    \
    if (failure) return failure; \
  } while (0)

/* The context of calls on the CPU. It serves one call at a time. */

/* Workspace. A block that does not fit in `base` is allocated apart, and starts with the address of the next. */
typedef struct {
  char *base;
  uint64_t size, used;
  void *overflow;
} tzrt_arena;

typedef struct tzrt_cpu_context {
  tzrt_context services; /* `stream` is the tzrt_stream that owns the context, or null */
  tzrt_arena arena;
  struct tzrt_region *region; /* of OpenMP, if the call is inside tzrt_call_in_one_region */
  uint64_t regions_ended;     /* by launches that each took their own */
  struct tzrt_cpu_context *next_idle;
} tzrt_cpu_context;

static inline tzrt_cpu_context *cpu_context(tzrt_context *services) { return (tzrt_cpu_context *)services; }

void tzrt_init_context(tzrt_cpu_context *, tzrt_stream *owner);
/* Calls a program, and records a span if a profile is being taken. */
int32_t tzrt_call_traced(tzrt_context *, tzrt_program, const uint64_t *slots);

/* Makes the pool of plain calls, or of streams, if there is none yet. */
int32_t tzrt_require_pool(bool for_streams);
void tzrt_parallel_for(tzrt_context *, tzrt_task, void *data, int64_t count);
int64_t tzrt_workers(tzrt_context *);
/* Calls a program, and holds OpenMP's threads through all its launches: a region costs several times a hand-off. */
int32_t tzrt_call_in_one_region(tzrt_context *, tzrt_program, const uint64_t *slots);

static inline int64_t nanoseconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static inline void spin_hint(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");
#endif
}
