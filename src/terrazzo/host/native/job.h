/* One launch's workgroups, and how threads divide them. */
#pragma once

#include <stdatomic.h>

#include "internal.h"

enum { CACHE_LINE = 128 }; /* Apple's, and the pair of lines that x86 fetches together */

/* The progress of one thread's workgroups. It starts as zeros, and serves jobs of rising numbers without a reset. */
typedef struct {
  _Alignas(CACHE_LINE) _Atomic uint64_t state;
} tzrt_share;

typedef struct {
  tzrt_context *context;
  tzrt_task task;
  void *data;
  int64_t count, threads;
  tzrt_share *shares; /* one for each thread */
  uint64_t number;    /* from 1 */
} tzrt_job;

/* Runs a thread's own workgroups, then any that others have not begun. When thread 0 returns, all have begun.
 * It is harmless to call this however late: for a job that has ended, it reads nothing but the shares. */
void tzrt_work_on(const tzrt_job *, int64_t thread);
/* After thread 0's tzrt_work_on, waits for the workgroups that other threads are running. */
void tzrt_join(const tzrt_job *);
