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

/* A thread's number, and the run of threads that share its NUMA node. */
typedef struct {
  int64_t thread, node_begin, node_end;
  const tzrt_cpus *cpus; /* the node's, or null if threads are not placed */
} tzrt_seat;

/* Where part `n` starts when `total` is cut into even `parts`. It rounds up, so part 0 is never empty. */
static inline int64_t cut(int64_t total, int64_t n, int64_t parts) {
  return total / parts * n + (total % parts * n + parts - 1) / parts;
}

/* job.c */

/* Runs a thread's own workgroups, then any that others have not begun, on its own node first. When thread 0 returns,
 * all have begun. It is harmless to call this however late: of a job that has ended, it reads only the shares. */
void tzrt_work_on(const tzrt_job *, const tzrt_seat *);
/* After thread 0's tzrt_work_on, waits for the workgroups that other threads are running. */
void tzrt_join(const tzrt_job *);

/* numa.c */

/* Nodes get threads in order, in proportion to their CPUs. Null `nodes` stands for one node. */
tzrt_seat tzrt_seat_of(const tzrt_nodes *nodes, int64_t thread, int64_t threads);
/* Keeps the calling thread on its node. */
void tzrt_bind_to_node(const tzrt_seat *);
/* Moves the calling thread to its node, but leaves its affinity as it was. */
void tzrt_visit_node(const tzrt_seat *);
