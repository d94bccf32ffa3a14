/* Work stealing over contiguous shares of a job's workgroups.
 *
 * Each thread owns one share and walks it in order, so it streams through adjacent weights, and meets the same ones
 * in every launch. Threads have no counter in common: a share's cache line leaves its owner only when another thread
 * has run out of work. Thieves too take from the front, so that workgroups which come longest first still balance.
 *
 * The caller waits for workgroups, never for threads, so a thread that is asleep or descheduled holds up nobody. */
#include "job.h"

#include <sched.h>

enum {
  CHUNKS_PER_SHARE = 16, /* rounding makes up to 31 */
  JOIN_SPINS = 8192,
};

/* A share's state is the number of the last job that touched it, and that job's unfinished and unclaimed chunks.
 * An earlier number stands for a share that is still whole, so starting a job writes to no share. */
#define COUNT_BITS 5
#define UNCLAIMED(state) ((int64_t)(state) & ((1 << COUNT_BITS) - 1))
#define ONE_UNFINISHED (UINT64_C(1) << COUNT_BITS)
#define FINISHED(job) ((job)->number << 2 * COUNT_BITS)
_Static_assert(2 * CHUNKS_PER_SHARE <= 1 << COUNT_BITS, "a share's chunks must fit in its counts");

static int64_t share_count(const tzrt_job *job) { return MIN(job->count, job->threads); }

/* The first share that belongs to this thread, or to a later one. */
static int64_t first_share(const tzrt_job *job, int64_t thread) {
  thread = MIN(thread, job->threads);
  return job->count >= job->threads ? thread : cut(job->count, thread, job->threads);
}

static bool has_unclaimed(const tzrt_job *job, uint64_t state) {
  return state < FINISHED(job) || (state >> 2 * COUNT_BITS == job->number && UNCLAIMED(state));
}

/* Runs chunks of a share until none is left. After a failure they are only counted off. */
static void drain(const tzrt_job *job, int64_t share) {
  _Atomic uint64_t *place = &job->shares[share].state;
  uint64_t state = atomic_load_explicit(place, memory_order_relaxed);
  if (!has_unclaimed(job, state)) return;
  int64_t first = cut(job->count, share, share_count(job)), end = cut(job->count, share + 1, share_count(job));
  int64_t step = MAX((end - first) / CHUNKS_PER_SHARE, 1), chunks = (end - first - 1) / step + 1;
  do {
    uint64_t current = state < FINISHED(job) ? FINISHED(job) + chunks * ONE_UNFINISHED + chunks : state;
    if (!atomic_compare_exchange_weak(place, &state, current - 1)) continue;
    int64_t begin = first + (chunks - UNCLAIMED(current)) * step;
    if (!__atomic_load_n(&job->context->status, __ATOMIC_RELAXED))
      job->task(job->context, job->data, begin, begin + MIN(step, end - begin));
    state = atomic_fetch_sub_explicit(place, ONE_UNFINISHED, memory_order_release) - ONE_UNFINISHED;
  } while (has_unclaimed(job, state));
}

void tzrt_work_on(const tzrt_job *job, const tzrt_seat *seat) {
  int64_t shares = share_count(job), own = first_share(job, seat->thread);
  /* With fewer workgroups than threads, those that have none stay out of the owners' way. */
  if (own == first_share(job, seat->thread + 1)) return;
  /* The caller has just written these. Fetching them now overlaps their misses with that of the claim. */
  __builtin_prefetch(&job->context->status);
  for (int line = 0; line < 4; line++) __builtin_prefetch((char *)job->data + 64 * line);
  int64_t node_begin = first_share(job, seat->node_begin), node_end = first_share(job, seat->node_end);
  const int64_t walks[][2] = {{own, node_end}, {node_begin, own}, {node_end, shares}, {0, node_begin}};
  for (size_t n = 0; n < COUNT(walks); n++)
    for (int64_t share = walks[n][0]; share < walks[n][1]; share++) drain(job, share);
}

void tzrt_join(const tzrt_job *job) {
  for (int64_t share = 0, spins = 0; share < share_count(job); share++) {
    while (atomic_load_explicit(&job->shares[share].state, memory_order_acquire) != FINISHED(job)) {
      if (spins++ < JOIN_SPINS) spin_hint();
      else sched_yield();
    }
  }
}
