/* Calls of programs on the CPU: their contexts, workspace arenas, errors and profiling. */
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/* Errors */

static _Thread_local char error[8 * TZRT_MESSAGE_BYTES];

const char *tzrt_error(void) { return error; }

int32_t tzrt_fail(int32_t status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(error, sizeof error, format, values);
  va_end(values);
  return status;
}

void tzrt_append_error(const char *format, ...) {
  size_t used = strlen(error);
  va_list values;
  va_start(values, format);
  vsnprintf(error + used, sizeof error - used, format, values);
  va_end(values);
}

/* Workspace */

enum { ALIGNMENT = 64, KEPT_ARENA_BYTES = 64 << 20 };

static void *allocate_workspace(tzrt_context *context, int64_t bytes, const char *name) {
  tzrt_arena *arena = &cpu_context(context)->arena;
  uint64_t offset = arena->used, rounded = (MIN((uint64_t)bytes, BEYOND_ANY_MEMORY) | (ALIGNMENT - 1)) + 1;
  arena->used += rounded;
  if (arena->used <= arena->size) return arena->base + offset;
  void **block = aligned_alloc(ALIGNMENT, ALIGNMENT + rounded);
  if (!block) return NULL;
  *block = arena->overflow;
  arena->overflow = block;
  return (char *)block + ALIGNMENT;
}

/* Grows the arena to what this call needed, up to a limit, so that the next call allocates nothing. */
static void release_workspace(tzrt_context *context) {
  tzrt_arena *arena = &cpu_context(context)->arena;
  for (void **block; (block = arena->overflow); free(block)) arena->overflow = *block;
  if (arena->used > arena->size && arena->used <= KEPT_ARENA_BYTES) {
    free(arena->base);
    arena->base = aligned_alloc(ALIGNMENT, arena->used);
    arena->size = arena->base ? arena->used : 0;
  }
  arena->used = 0;
}

/* Profiling */

static tzrt_span *_Atomic trace;
static _Atomic uint64_t trace_capacity, traced;

void tzrt_start_trace(tzrt_span *spans, uint64_t capacity) {
  traced = 0;
  trace_capacity = capacity;
  trace = spans;
}

uint64_t tzrt_stop_trace(void) {
  trace = NULL;
  return traced;
}

int32_t tzrt_call_traced(tzrt_context *context, tzrt_program program, const uint64_t *slots) {
  tzrt_span *spans = trace;
  if (!spans) return program(context, slots);
  int64_t start = nanoseconds(CLOCK_MONOTONIC);
  int32_t status = program(context, slots);
  int64_t end = nanoseconds(CLOCK_MONOTONIC);
  uint64_t number = traced++, stream = (uintptr_t)context->stream, thread = (uintptr_t)pthread_self();
  if (number < trace_capacity) spans[number] = (tzrt_span){stream, thread, (uintptr_t)program, *slots, start, end};
  return status;
}

/* Contexts */

void (*tzrt_printer)(const char *format, void **values);

void tzrt_print(tzrt_context *context, const char *format, void **values) {
  if (tzrt_printer) tzrt_printer(format, values);
}

void tzrt_init_context(tzrt_cpu_context *context, tzrt_stream *owner) {
  *context = (tzrt_cpu_context){.services = {
      .parallel_for = tzrt_parallel_for,
      .workers = tzrt_workers,
      .allocate = allocate_workspace,
      .release = release_workspace,
      .print = tzrt_print,
      .stream = owner,
  }};
}

/* Shared by all threads, so that there are only as many arenas as there have been calls at once. */
static tzrt_cpu_context *idle_contexts;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void reset_after_fork(void) {
  trace = NULL;
  unlock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, reset_after_fork); }

static tzrt_cpu_context *take_context(void) {
  lock();
  tzrt_cpu_context *context = idle_contexts;
  if (context) idle_contexts = context->next_idle;
  unlock();
  if (!context && (context = malloc(sizeof *context))) tzrt_init_context(context, NULL);
  return context;
}

static int32_t run(tzrt_program program, const uint64_t *slots, bool is_traced) {
  TRY(tzrt_require_pool(false));
  tzrt_cpu_context *context = take_context();
  if (!context) return NO_MEMORY();
  tzrt_context *services = &context->services;
  int32_t status = is_traced ? tzrt_call_traced(services, program, slots) : program(services, slots);
  if (status) tzrt_fail(status, "%s", services->message);
  lock();
  context->next_idle = idle_contexts;
  idle_contexts = context;
  unlock();
  return status;
}

int32_t tzrt_run_on_cpu(tzrt_program program, const uint64_t *slots) { return run(program, slots, false); }
int32_t tzrt_run_traced(tzrt_program program, const uint64_t *slots) { return run(program, slots, true); }

/* The floating-point mode */

#ifdef __x86_64__
const uint64_t tzrt_default_float_mode = 0x1F80; /* every exception masked */

uint64_t tzrt_swap_float_mode(uint64_t mode) {
  uint64_t old = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode);
  return old;
}
#else
const uint64_t tzrt_default_float_mode = 0;

uint64_t tzrt_swap_float_mode(uint64_t mode) {
  uint64_t old;
  __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode));
  return old;
}
#endif
