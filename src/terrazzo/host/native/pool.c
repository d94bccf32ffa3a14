/* Runs programs on the CPU, with the pool and the arena of host/host.ll. */

void terrazzo_pool_init(void *pool), terrazzo_pool_retire(void *pool);
void terrazzo_parallel_for(void), terrazzo_allocate(void), terrazzo_release(void);
int64_t terrazzo_workers(context *);

enum { MAX_THREADS = 1024 };

typedef struct host {
  _Alignas(context) char fields[HOST_BYTES];
  struct host *next;
} host;

static host *idle_hosts;
static void *current_pool; /* Pools are never freed: a call on another thread may be in one. */
static struct {
  int chosen, cores;
  void *openmp_parallel, *openmp_threads;
} threads;

static int visible_cores(void) {
#ifdef __linux__
  cpu_set_t mask;
  if (!sched_getaffinity(0, sizeof mask, &mask)) return CPU_COUNT(&mask);
#endif
  return sysconf(_SC_NPROCESSORS_ONLN);
}

/* Call it with the lock held. */
static int install_pool(void) {
  const char *text = getenv("TERRAZZO_NUM_THREADS");
  long requested = threads.chosen;
  if (!requested && text && text[strspn(text, " ")]) {
    char *end;
    requested = strtol(text, &end, 10);
    if (end[strspn(end, " ")] || requested < 1 || requested > MAX_THREADS)
      return FAIL(TERRAZZO_BAD_VALUE, "TERRAZZO_NUM_THREADS is '%s'; it should be from 1 to %d", text, MAX_THREADS);
  }
  void *pool = calloc(1, POOL_BYTES), *old = current_pool;
  if (!pool) return NO_MEMORY();
  FIELD(int64_t, pool, POOL_THREADS) = requested ? requested : threads.cores ? threads.cores : visible_cores();
  FIELD(void *, pool, POOL_OPENMP_PARALLEL) = threads.openmp_parallel;
  FIELD(void *, pool, POOL_OPENMP_THREADS) = requested ? NULL : threads.openmp_threads;
  terrazzo_pool_init(pool);
  __atomic_store_n(&current_pool, pool, __ATOMIC_RELEASE);
  if (old) terrazzo_pool_retire(old);
  return TERRAZZO_OK;
}

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

/* The workers are gone, and GNU OpenMP hangs after a fork. */
static void forget_threads(void) {
  current_pool = threads.openmp_parallel = threads.openmp_threads = NULL;
  drop_lock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(take_lock, drop_lock, forget_threads); }

EXPORT int API(set_num_threads)(int count) {
  if (count < 1 || count > MAX_THREADS)
    return FAIL(TERRAZZO_BAD_VALUE, "the number of threads is %d; it should be from 1 to %d", count, MAX_THREADS);
  take_lock();
  threads.chosen = count;
  int status = install_pool();
  drop_lock();
  return status;
}

/* Two pools that spin on the same cores stall each other, so Python lends us PyTorch's. */
EXPORT void API(share_threads)(int cores, void *openmp_parallel, void *openmp_threads) {
  take_lock();
  threads.cores = cores, threads.openmp_parallel = openmp_parallel, threads.openmp_threads = openmp_threads;
  if (current_pool) install_pool();
  drop_lock();
}

static int run_on_cpu(entry program, const uint64_t *slots) {
  take_lock();
  int status = current_pool ? TERRAZZO_OK : install_pool();
  host *own = status ? NULL : idle_hosts;
  if (own) idle_hosts = own->next;
  drop_lock();
  if (status) return status;
  if (!own && !(own = calloc(1, sizeof *own))) return NO_MEMORY();
  context *services = (context *)own;
  services->parallel_for = terrazzo_parallel_for, services->workers = terrazzo_workers;
  services->allocate = terrazzo_allocate, services->release = terrazzo_release;
  FIELD(void **, own, HOST_POOL) = &current_pool;
  if ((status = program(services, slots))) (void)FAIL(status, "%s", services->message);
  take_lock();
  own->next = idle_hosts, idle_hosts = own;
  drop_lock();
  return status;
}

static int32_t count_workers(context *services, const uint64_t *slots) {
  *(int *)slots[0] = terrazzo_workers(services);
  return TERRAZZO_OK;
}

/* 0 if TERRAZZO_NUM_THREADS is wrong. */
EXPORT int API(get_num_threads)(void) {
  int count = 0;
  run_on_cpu(count_workers, &(uint64_t){(uint64_t)&count});
  return count;
}
