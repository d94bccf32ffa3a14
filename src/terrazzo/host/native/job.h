/* A job is one launch's workgroups. A team is the threads that run one caller's jobs. */
#pragma once

#include <pthread.h>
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
  /* tzrt_post fills in these. */
  tzrt_share *shares;
  uint64_t number; /* from 1 */
} tzrt_job;

typedef struct {
  /* Idle workers spin on this line, and find the whole job in it. `version` is odd while the job is written. */
  _Alignas(CACHE_LINE) _Atomic uint64_t version;
  tzrt_job job;
  atomic_bool is_retired;

  _Alignas(CACHE_LINE) _Atomic int sleepers;
  pthread_mutex_t mutex;
  pthread_cond_t wakeup;
} tzrt_team;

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

/* `shares` has room for the most threads that a job will have. */
void tzrt_init_team(tzrt_team *, tzrt_share *shares, int64_t threads);
/* Starts a job, once the last is finished. Returns whether workers had to be woken. */
bool tzrt_post(tzrt_team *, tzrt_job);
/* The caller, as thread 0, works on its job until every workgroup has ended. */
void tzrt_finish(tzrt_team *, const tzrt_seat *);
/* A worker works on each job that it sees, until the team retires. */
void tzrt_serve(tzrt_team *, const tzrt_seat *);
/* Lets the workers leave after the latest job. */
void tzrt_retire(tzrt_team *);

/* numa.c */

/* Nodes get threads in order, in proportion to their CPUs. Null `nodes` stands for one node. */
tzrt_seat tzrt_seat_of(const tzrt_nodes *nodes, int64_t thread, int64_t threads);
/* Keeps the calling thread on its node. */
void tzrt_bind_to_node(const tzrt_seat *);
/* Moves the calling thread to its node, but leaves its affinity as it was. */
void tzrt_visit_node(const tzrt_seat *);
