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
  SPINS = 8192,          /* a few hundred microseconds: enough to span the Python between two launches */
};

/* Claiming workgroups */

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
static void drain(const tzrt_job *job, int64_t share, bool is_own) {
  _Atomic uint64_t *place = &job->shares[share].state;
  /* An owner guesses: a failed exchange fetches the line to write, where a read would have to fetch it again. */
  uint64_t state = is_own ? 0 : atomic_load_explicit(place, memory_order_relaxed);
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

/* Runs a thread's own workgroups, then any that others have not begun, on its own node first. It is harmless to
 * call this however late: of a job that has ended, it reads only the shares. */
static void work_on(const tzrt_job *job, const tzrt_seat *seat) {
  int64_t shares = share_count(job), own = first_share(job, seat->thread);
  /* With fewer workgroups than threads, those that have none stay out of the owners' way. */
  if (own == first_share(job, seat->thread + 1)) return;
  /* The caller has just written these. Fetching them now overlaps their misses with that of the claim. */
  __builtin_prefetch(&job->context->status);
  for (int line = 0; line < 4; line++) __builtin_prefetch((char *)job->data + 64 * line);
  int64_t node_begin = first_share(job, seat->node_begin), node_end = first_share(job, seat->node_end);
  const int64_t walks[][2] = {{own, node_end}, {node_begin, own}, {node_end, shares}, {0, node_begin}};
  for (size_t n = 0; n < COUNT(walks); n++)
    for (int64_t share = walks[n][0]; share < walks[n][1]; share++) drain(job, share, share == own);
}

/* Handing jobs to workers */

void tzrt_init_team(tzrt_team *team, tzrt_share *shares, int64_t threads) {
  *team = (tzrt_team){.job.shares = shares, .mutex = PTHREAD_MUTEX_INITIALIZER, .wakeup = PTHREAD_COND_INITIALIZER};
  for (int64_t n = 0; n < threads; n++) atomic_init(&shares[n].state, 0);
}

/* A worker may read the team's job while the next is written, and then finds that the version has changed. */
static void copy_job(tzrt_job *to, const tzrt_job *from) {
  for (size_t n = 0; n < sizeof *to / sizeof(uint64_t); n++) {
    uint64_t word = __atomic_load_n((const uint64_t *)from + n, __ATOMIC_RELAXED);
    __atomic_store_n((uint64_t *)to + n, word, __ATOMIC_RELAXED);
  }
}

static bool wake_sleepers(tzrt_team *team) {
  if (!team->sleepers) return false;
  pthread_mutex_lock(&team->mutex); /* a worker that has decided to sleep is asleep once we hold this */
  pthread_mutex_unlock(&team->mutex);
  pthread_cond_broadcast(&team->wakeup);
  return true;
}

bool tzrt_post(tzrt_team *team, tzrt_job job) {
  job.shares = team->job.shares;
  job.number = team->job.number + 1;
  atomic_store_explicit(&team->version, 2 * job.number - 1, memory_order_relaxed);
  atomic_thread_fence(memory_order_release);
  copy_job(&team->job, &job);
  team->version = 2 * job.number;
  return wake_sleepers(team);
}

void tzrt_finish(tzrt_team *team, const tzrt_seat *seat) {
  const tzrt_job *job = &team->job;
  work_on(job, seat);
  for (int64_t share = 0, spins = 0; share < share_count(job); share++) {
    while (atomic_load_explicit(&job->shares[share].state, memory_order_acquire) != FINISHED(job)) {
      if (spins++ < SPINS) spin_hint();
      else sched_yield();
    }
  }
}

void tzrt_retire(tzrt_team *team) {
  team->is_retired = true;
  wake_sleepers(team);
}

static bool read_job_after(tzrt_team *team, uint64_t seen, tzrt_job *job) {
  uint64_t version = atomic_load_explicit(&team->version, memory_order_acquire);
  if (version == 2 * seen || version % 2) return false;
  copy_job(job, &team->job);
  atomic_thread_fence(memory_order_acquire);
  return atomic_load_explicit(&team->version, memory_order_relaxed) == version;
}

/* Spins, then sleeps, until there is a job after number `seen`. Returns false if the team has retired without one. */
static bool await_job(tzrt_team *team, uint64_t seen, tzrt_job *job) {
  for (;;) {
    for (int spins = 0; spins < SPINS; spins++) {
      bool is_retired = team->is_retired; /* read first, so that the last job is not missed */
      if (read_job_after(team, seen, job)) return true;
      if (is_retired) return false;
      spin_hint();
    }
    pthread_mutex_lock(&team->mutex);
    team->sleepers++;
    while (team->version <= 2 * seen + 1 && !team->is_retired) pthread_cond_wait(&team->wakeup, &team->mutex);
    team->sleepers--;
    pthread_mutex_unlock(&team->mutex);
  }
}

void tzrt_serve(tzrt_team *team, const tzrt_seat *seat) {
  tzrt_job job;
  for (uint64_t seen = 0; await_job(team, seen, &job); seen = job.number) work_on(&job, seat);
}
