/* The thread pool that runs a kernel's workgroups: our own threads, or another library's OpenMP threads. job.c
 * divides the workgroups among them.
 *
 * Two pools that spin on the same cores stall each other for milliseconds, hence the sharing. While other
 * processes keep the cores busy, OpenMP's barriers stall instead, and the pool falls back on its own threads. */
#include <ctype.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "job.h"

enum { MAX_THREADS = 1024 };

typedef struct {
  int64_t threads;
  tzrt_openmp_parallel openmp_parallel; /* GOMP_parallel, if OpenMP's threads are shared */
  int (*openmp_threads)(void);          /* omp_get_max_threads, if its setting is followed */
  const tzrt_nodes *nodes;              /* if our own threads are bound to NUMA nodes */
} settings;

/* Pools are never freed, since a call on another thread may be in one. host/threads.py reads the settings. */
struct tzrt_pool {
  settings wanted, granted;
  _Atomic int64_t avoid_openmp_until, backoff, stalls_forgiven_at;
  int (*openmp_thread_number)(void); /* omp_get_thread_num, if it was found */
  tzrt_seat caller;
  tzrt_team team;
  int64_t started_workers;
  _Atomic int64_t numbered_workers;
  atomic_bool is_busy;
  tzrt_share shares[]; /* one for each thread */
};

/* Streams have a pool of their own when OpenMP is shared, which would start a whole team for each of them. */
static tzrt_pool *_Atomic plain_pool, *_Atomic stream_pool;

/* Our own threads */

static void *work(void *argument) {
  tzrt_pool *pool = argument;
  tzrt_seat seat = tzrt_seat_of(pool->granted.nodes, ++pool->numbered_workers, pool->granted.threads);
  tzrt_bind_to_node(&seat);
  tzrt_serve(&pool->team, &seat);
  return NULL;
}

static void run_on_workers(tzrt_pool *pool, tzrt_job job) {
  /* If the system refuses a thread, the job runs on those that exist. */
  for (pthread_t worker; pool->started_workers < job.threads - 1; pool->started_workers++) {
    if (pthread_create(&worker, NULL, work, pool)) break;
    pthread_detach(worker);
  }
  job.threads = MIN(job.threads, pool->started_workers + 1);
  bool has_paused = tzrt_post(&pool->team, job);
  if (has_paused) tzrt_visit_node(&pool->caller); /* the caller is not ours to bind, and may have moved meanwhile */
  tzrt_finish(&pool->team, &pool->caller);
}

/* OpenMP's threads */

/* One of OpenMP's parallel regions. In it the caller finishes one job, or else runs a program that posts many. */
typedef struct tzrt_region {
  tzrt_team team;
  int64_t threads;
  int (*thread_number)(void);
  pthread_t caller;
  tzrt_context *context;
  tzrt_program program;
  const uint64_t *slots;
  int32_t status;
  int64_t caller_nanoseconds;
} region;

static void finish_job(region *region) {
  tzrt_seat seat = tzrt_seat_of(NULL, 0, region->threads);
  tzrt_finish(&region->team, &seat);
}

static void enter_region(void *argument) {
  region *region = argument;
  __builtin_prefetch(&region->team.version);
  __builtin_prefetch(&region->team.is_retired);
  if (!pthread_equal(pthread_self(), region->caller)) {
    tzrt_seat seat = tzrt_seat_of(NULL, region->thread_number ? region->thread_number() : 0, region->threads);
    tzrt_serve(&region->team, &seat);
    return;
  }
  int64_t start = nanoseconds(CLOCK_MONOTONIC);
  if (region->program) {
    cpu_context(region->context)->region = region;
    region->status = region->program(region->context, region->slots);
    cpu_context(region->context)->region = NULL;
    tzrt_retire(&region->team);
  } else {
    finish_job(region);
  }
  region->caller_nanoseconds = nanoseconds(CLOCK_MONOTONIC) - start;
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

/* Runs the region's program, or else `job`. Returns false, without running anything, during a back-off. */
static bool run_on_openmp(tzrt_pool *pool, region *region, const tzrt_job *job) {
  const int64_t least_stall = 1000000; /* more than waking a thread takes, and less than a time slice */
  int64_t start = nanoseconds(CLOCK_MONOTONIC);
  if (start < pool->avoid_openmp_until) return false;
  tzrt_share shares[region->threads]; /* not the pool's, since each caller has OpenMP threads of its own */
  tzrt_init_team(&region->team, shares, region->threads);
  region->thread_number = pool->openmp_thread_number;
  region->caller = pthread_self();
  if (job) {
    tzrt_post(&region->team, *job);
    tzrt_retire(&region->team);
  }
  pool->granted.openmp_parallel(enter_region, region, region->threads, 0);
  int64_t end = nanoseconds(CLOCK_MONOTONIC), stall = end - start - region->caller_nanoseconds;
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
  region *open = cpu_context(context)->region;
  int64_t threads = count == 1 ? 1 : open ? open->threads : threads_of(pool);
  if (threads > 1) {
    tzrt_job job = {.context = context, .task = task, .data = data, .count = count, .threads = threads};
    if (open) {
      tzrt_post(&open->team, job);
      finish_job(open);
      return;
    }
    if (pool->granted.openmp_parallel && run_on_openmp(pool, &(region){.threads = threads}, &job)) {
      cpu_context(context)->regions_ended++;
      return;
    }
    if (!atomic_exchange(&pool->is_busy, true)) { /* or else another caller has the cores */
      run_on_workers(pool, job);
      atomic_store_explicit(&pool->is_busy, false, memory_order_release);
      return;
    }
  }
  task(context, data, 0, count);
}

int32_t tzrt_call_in_one_region(tzrt_context *context, tzrt_program program, const uint64_t *slots) {
  tzrt_pool *pool = pool_of(context);
  region whole = {.threads = threads_of(pool), .context = context, .program = program, .slots = slots};
  return pool->granted.openmp_parallel && run_on_openmp(pool, &whole, NULL) ? whole.status : program(context, slots);
}

/* Making and replacing pools. `mutex` guards all that follows. */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static settings defaults; /* 0 threads stands for the visible cores */
_Atomic int tzrt_chosen_threads;
const tzrt_nodes *_Atomic tzrt_chosen_nodes;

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

/* Looks up a function in the library that defines another, since a process may hold several OpenMP runtimes. */
static void *function_beside(void *known, const char *name) {
  Dl_info found;
  void *library = known && dladdr(known, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  return library ? dlsym(library, name) : NULL;
}

static void init_pool(tzrt_pool *pool, settings wanted, settings granted) {
  *pool = (tzrt_pool){.wanted = wanted, .granted = granted, .caller = tzrt_seat_of(granted.nodes, 0, granted.threads)};
  tzrt_init_team(&pool->team, pool->shares, granted.threads);
}

/* Under a limit on memory or processes, a pool takes at most half of the threads that are left, and none of
 * OpenMP's: GNU OpenMP ends the process when it is refused one. */
static tzrt_pool *new_pool(settings wanted) {
  tzrt_pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool + wanted.threads * sizeof *pool->shares);
  if (!pool) return NULL;
  settings granted = wanted;
  int64_t needed = 2 * (wanted.threads - 1), spare = spare_threads(needed);
  if (spare < needed) granted = (settings){1 + spare / 2, NULL, wanted.openmp_threads, wanted.nodes};
  init_pool(pool, wanted, granted);
  pool->openmp_thread_number = function_beside(granted.openmp_parallel, "omp_get_thread_num");
  return pool;
}

/* A job in flight on the old pool still ends, since its caller takes whatever work the workers leave. */
static int32_t replace_pool(tzrt_pool *_Atomic *place, tzrt_pool *pool) {
  if (!pool) return NO_MEMORY();
  tzrt_pool *old = atomic_exchange(place, pool);
  if (old) tzrt_retire(&old->team);
  return TERRAZZO_OK;
}

static bool has_settings(const tzrt_pool *pool, settings wanted) {
  return pool && !pool->team.is_retired && !memcmp(&pool->wanted, &wanted, sizeof wanted);
}

static int32_t update_stream_pool(void) {
  if (stream_pool == plain_pool) return TERRAZZO_OK;
  if (!plain_pool->granted.openmp_parallel) return replace_pool(&stream_pool, plain_pool);
  settings wanted = {.threads = threads_of(plain_pool), .nodes = plain_pool->granted.nodes};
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
  settings wanted = requested ? (settings){requested, defaults.openmp_parallel, NULL, NULL} : defaults;
  wanted.nodes = tzrt_chosen_nodes;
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
  defaults = (settings){cores, parallel, max_threads, NULL};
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
  if (plain_pool) {
    settings kept = {.threads = plain_pool->granted.threads, .nodes = plain_pool->granted.nodes};
    init_pool(plain_pool, kept, kept);
  }
  if (stream_pool) stream_pool = plain_pool;
  unlock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, reset_after_fork); }
