/* The thread pool that runs a kernel's workgroups: our own threads, or another library's OpenMP threads.
 *
 * Two pools that spin on the same cores stall each other for milliseconds, hence the sharing. While other
 * processes keep the cores busy, OpenMP's barriers stall instead, and the pool falls back on its own threads. */
#include <ctype.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "internal.h"

enum {
  MAX_THREADS = 1024,
  CHUNKS_PER_THREAD = 16,
  SPINS = 8192, /* a few hundred microseconds: enough to span the Python between two launches */
  CACHE_LINE = 128,
};

/* A pool's state is its job's generation, whether workers may still enter that job, and how many are in it. */
#define GENERATION(state) ((state) >> 32)
#define NEXT_GENERATION (UINT64_C(1) << 32)
#define OPEN (UINT64_C(1) << 31)
#define WORKERS_INSIDE(state) ((state) & (OPEN - 1))

typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t next;
  _Alignas(CACHE_LINE) tzrt_context *context;
  tzrt_task task;
  void *data;
  int64_t count, chunk;
  _Atomic int64_t longest_share; /* the most nanoseconds that one of OpenMP's threads spent on the job */
} job;

typedef struct {
  int64_t threads;
  tzrt_openmp_parallel openmp_parallel; /* GOMP_parallel, if OpenMP's threads are shared */
  int (*openmp_threads)(void);          /* omp_get_max_threads, if its setting is followed */
} settings;

/* Pools are never freed, since a call on another thread may be in one. host/threads.py reads the settings. */
struct tzrt_pool {
  settings wanted, granted;
  _Atomic int64_t avoid_openmp_until, backoff, stalls_forgiven_at;
  _Alignas(CACHE_LINE) _Atomic uint64_t state;
  _Alignas(CACHE_LINE) job *job;
  int64_t started_workers;
  _Atomic int sleepers;
  atomic_bool is_busy, is_retired;
  pthread_mutex_t mutex;
  pthread_cond_t wakeup;
};

/* Streams have a pool of their own when OpenMP is shared, which would start a whole team for each of them. */
static tzrt_pool *_Atomic plain_pool, *_Atomic stream_pool;

/* Our own threads */

/* Takes chunks of a job until none is left, or one has failed. */
static void drain(job *job) {
  for (;;) {
    int64_t begin = atomic_fetch_add_explicit(&job->next, job->chunk, memory_order_relaxed);
    if (begin >= job->count || __atomic_load_n(&job->context->status, __ATOMIC_RELAXED)) return;
    job->task(job->context, job->data, begin, MIN(begin + job->chunk, job->count));
  }
}

static void wake_workers(tzrt_pool *pool) {
  pthread_mutex_lock(&pool->mutex); /* a worker that has decided to sleep is asleep once we hold this */
  pthread_mutex_unlock(&pool->mutex);
  pthread_cond_broadcast(&pool->wakeup);
}

/* Spins, then sleeps, until there is a job after generation `seen`. Returns false if the pool has retired. */
static bool await_job(tzrt_pool *pool, uint64_t seen) {
  for (int spins = 0; spins < SPINS; spins++) {
    if (GENERATION(atomic_load_explicit(&pool->state, memory_order_relaxed)) != seen) return true;
    spin_hint();
  }
  pthread_mutex_lock(&pool->mutex);
  pool->sleepers++;
  while (GENERATION(pool->state) == seen && !pool->is_retired) pthread_cond_wait(&pool->wakeup, &pool->mutex);
  pool->sleepers--;
  pthread_mutex_unlock(&pool->mutex);
  return !pool->is_retired;
}

/* A worker enters a job only while the job is open, so one that is slow to wake never holds up the caller. */
static void *work(void *argument) {
  tzrt_pool *pool = argument;
  for (uint64_t seen = UINT64_MAX; await_job(pool, seen);) {
    uint64_t state = pool->state;
    while (state & OPEN && !atomic_compare_exchange_weak(&pool->state, &state, state + 1)) continue;
    seen = GENERATION(state);
    if (state & OPEN) {
      drain(pool->job);
      pool->state--;
    }
  }
  return NULL;
}

static void run_on_workers(tzrt_pool *pool, job *job, int64_t threads) {
  /* If the system refuses a thread, the job runs on those that exist. */
  for (pthread_t worker; pool->started_workers < threads - 1; pool->started_workers++) {
    if (pthread_create(&worker, NULL, work, pool)) break;
    pthread_detach(worker);
  }
  pool->job = job;
  pool->state += NEXT_GENERATION + OPEN;
  if (pool->sleepers) wake_workers(pool);
  drain(job);
  pool->state -= OPEN;
  for (int64_t spins = 0; WORKERS_INSIDE(pool->state); spins++) {
    if (spins < SPINS) spin_hint();
    else sched_yield();
  }
}

/* OpenMP's threads */

static void drain_and_time(void *argument) {
  job *job = argument;
  int64_t start = nanoseconds(CLOCK_MONOTONIC);
  drain(job);
  int64_t spent = nanoseconds(CLOCK_MONOTONIC) - start, longest = job->longest_share;
  while (spent > longest && !atomic_compare_exchange_weak(&job->longest_share, &longest, spent)) continue;
}

/* OpenMP waits for every thread of its team, even for one that is not running, so on busy cores each job costs
 * a time slice. A stray stall is cheaper than two pools on the same cores, so only stalls that come faster than
 * they are forgiven start a back-off. The back-off doubles while they recur, and time without them wears it off. */
static void charge_stall(tzrt_pool *pool, int64_t stall, int64_t start, int64_t end) {
  const int64_t time_per_stall = 4;  /* so stalls may take a quarter of the time */
  const int64_t max_debt = 30000000; /* or 10 ms at once */
  const int64_t backoff_per_debt = 8, max_backoff = 4000000000;
  int64_t earlier = pool->stalls_forgiven_at, forgiven_at = MAX(earlier, start) + stall * time_per_stall;
  int64_t debt = forgiven_at - end;
  pool->stalls_forgiven_at = forgiven_at;
  if (debt <= max_debt) return;
  int64_t doubled = 2 * pool->backoff - (start - pool->avoid_openmp_until);
  int64_t backoff = MIN(MAX(doubled, debt * backoff_per_debt), max_backoff);
  pool->backoff = backoff;
  pool->avoid_openmp_until = end + backoff;
}

/* Returns false, without running the job, during a back-off. */
static bool run_on_openmp(tzrt_pool *pool, job *job, int64_t threads) {
  const int64_t least_stall = 1000000; /* more than waking a thread takes, and less than a time slice */
  int64_t start = nanoseconds(CLOCK_MONOTONIC);
  if (start < pool->avoid_openmp_until) return false;
  pool->granted.openmp_parallel(drain_and_time, job, threads, 0);
  int64_t end = nanoseconds(CLOCK_MONOTONIC), stall = end - start - job->longest_share;
  if (stall > least_stall) charge_stall(pool, stall, start, end);
  return true;
}

/* The services of a context */

static tzrt_pool *pool_of(const tzrt_context *context) { return context->stream ? stream_pool : plain_pool; }

static int64_t threads_of(const tzrt_pool *pool) {
  int64_t limit = pool->granted.openmp_threads ? pool->granted.openmp_threads() : INT64_MAX;
  return MIN(pool->granted.threads, limit);
}

int64_t tzrt_workers(tzrt_context *context) { return threads_of(pool_of(context)); }

void tzrt_parallel_for(tzrt_context *context, tzrt_task task, void *data, int64_t count) {
  if (!count) return;
  tzrt_pool *pool = pool_of(context); /* read once: another thread may replace it */
  int64_t threads = count == 1 ? 1 : threads_of(pool);
  if (threads > 1) {
    int64_t chunk = MAX(count / (threads * CHUNKS_PER_THREAD), 1);
    job job = {.context = context, .task = task, .data = data, .count = count, .chunk = chunk};
    if (pool->granted.openmp_parallel && run_on_openmp(pool, &job, threads)) return;
    if (!atomic_exchange(&pool->is_busy, true)) { /* or else another caller has the cores */
      run_on_workers(pool, &job, threads);
      atomic_store_explicit(&pool->is_busy, false, memory_order_release);
      return;
    }
  }
  task(context, data, 0, count);
}

/* Making and replacing pools. `mutex` guards all that follows. */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static settings defaults; /* 0 threads stands for the visible cores */
_Atomic int tzrt_chosen_threads;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void *pass_gate(void *gate) {
  pthread_mutex_lock(gate);
  pthread_mutex_unlock(gate);
  return NULL;
}

/* How many more threads, up to `wanted`, the system lets this process have at once. */
static int64_t spare_threads(int64_t wanted) {
  pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
  pthread_t probes[wanted + 1];
  int64_t count = 0;
  pthread_mutex_lock(&gate);
  while (count < wanted && !pthread_create(&probes[count], NULL, pass_gate, &gate)) count++;
  pthread_mutex_unlock(&gate);
  for (int64_t n = 0; n < count; n++) pthread_join(probes[n], NULL);
  return count;
}

static void init_pool(tzrt_pool *pool, settings wanted) {
  *pool = (tzrt_pool){.wanted = wanted, .granted = wanted};
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wakeup, NULL);
}

/* Under a limit on memory or processes, a pool takes at most half of the threads that are left, and none of
 * OpenMP's: GNU OpenMP ends the process when it is refused one. */
static tzrt_pool *new_pool(settings wanted) {
  tzrt_pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool);
  if (!pool) return NULL;
  init_pool(pool, wanted);
  int64_t needed = 2 * (wanted.threads - 1), spare = spare_threads(needed);
  if (spare < needed) pool->granted = (settings){1 + spare / 2, NULL, wanted.openmp_threads};
  return pool;
}

/* A job in flight on the old pool still ends, since its caller takes whatever work the workers leave. */
static int32_t replace_pool(tzrt_pool *_Atomic *place, tzrt_pool *pool) {
  if (!pool) return NO_MEMORY();
  tzrt_pool *old = atomic_exchange(place, pool);
  if (old) {
    old->is_retired = true;
    wake_workers(old);
  }
  return TERRAZZO_OK;
}

static bool has_settings(const tzrt_pool *pool, settings wanted) {
  return pool && !pool->is_retired && pool->wanted.threads == wanted.threads &&
         pool->wanted.openmp_parallel == wanted.openmp_parallel &&
         pool->wanted.openmp_threads == wanted.openmp_threads;
}

static int32_t update_stream_pool(void) {
  if (stream_pool == plain_pool) return TERRAZZO_OK;
  if (!plain_pool->granted.openmp_parallel) return replace_pool(&stream_pool, plain_pool);
  settings wanted = {.threads = threads_of(plain_pool)};
  return has_settings(stream_pool, wanted) ? TERRAZZO_OK : replace_pool(&stream_pool, new_pool(wanted));
}

static int64_t visible_cores(void) {
#ifdef __linux__
  cpu_set_t mask;
  if (!sched_getaffinity(0, sizeof mask, &mask)) return CPU_COUNT(&mask);
#endif
  return sysconf(_SC_NPROCESSORS_ONLN);
}

static const char *skip_spaces(const char *text) {
  while (isspace((unsigned char)*text)) text++;
  return text;
}

/* The count that was chosen, or else TERRAZZO_NUM_THREADS, or else 0. */
static int32_t requested_threads(int64_t *count) {
  const char *text = getenv("TERRAZZO_NUM_THREADS");
  *count = tzrt_chosen_threads;
  if (*count || !text || !*skip_spaces(text)) return TERRAZZO_OK;
  char *end;
  *count = strtol(text, &end, 10);
  if (!*skip_spaces(end) && *count >= 1 && *count <= MAX_THREADS) return TERRAZZO_OK;
  return tzrt_fail(TERRAZZO_BAD_VALUE, "TERRAZZO_NUM_THREADS is '%s'; it should be from 1 to %d", text, MAX_THREADS);
}

static int32_t update_pools(void) {
  int64_t requested;
  TRY(requested_threads(&requested));
  settings wanted = requested ? (settings){requested, defaults.openmp_parallel, NULL} : defaults;
  if (!wanted.threads) wanted.threads = visible_cores();
  if (has_settings(plain_pool, wanted)) return TERRAZZO_OK;
  TRY(replace_pool(&plain_pool, new_pool(wanted)));
  return stream_pool ? update_stream_pool() : TERRAZZO_OK;
}

static int32_t locked(int32_t (*update)(void)) {
  lock();
  int32_t status = update();
  unlock();
  return status;
}

int32_t tzrt_require_pool(bool for_streams) {
  if (!plain_pool) TRY(locked(update_pools));
  return for_streams && !stream_pool ? locked(update_stream_pool) : TERRAZZO_OK;
}

tzrt_pool *tzrt_configure_pool(int cores, tzrt_openmp_parallel parallel, int (*max_threads)(void)) {
  lock();
  defaults = (settings){cores, parallel, max_threads};
  unlock();
  return locked(update_pools) ? NULL : plain_pool;
}

tzrt_pool *tzrt_refresh_stream_pool(void) {
  return tzrt_require_pool(false) || locked(update_stream_pool) ? NULL : stream_pool;
}

int32_t tzrt_set_num_threads(int count) {
  if (count < 1 || count > MAX_THREADS)
    return tzrt_fail(TERRAZZO_BAD_VALUE, "the number of threads is %d; it should be from 1 to %d", count, MAX_THREADS);
  tzrt_chosen_threads = count;
  return locked(update_pools);
}

int tzrt_get_num_threads(void) { return tzrt_require_pool(false) ? 0 : threads_of(plain_pool); }

/* The workers are gone, and GNU OpenMP hangs after a fork. The parent has found room for this many threads, and
 * asking again would start them all in every child. */
static void reset_after_fork(void) {
  defaults = (settings){.threads = defaults.threads};
  if (plain_pool) init_pool(plain_pool, (settings){.threads = plain_pool->granted.threads});
  if (stream_pool) stream_pool = plain_pool;
  unlock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, reset_after_fork); }
