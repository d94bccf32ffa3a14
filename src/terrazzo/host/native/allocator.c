/* A caching allocator in stream order. A freed block remembers the stream's ticket: that stream may have it again
 * at once, and others when the ticket is reached. Blocks are never split or merged. */
#include <pthread.h>
#include <stdlib.h>

#include "internal.h"

enum { ALIGNMENT = 64, SMALLEST_BLOCK = 512, BINS = 256, KEPT_BYTES = 256 << 20 };

/* The memory follows this header. */
typedef struct block {
  _Alignas(ALIGNMENT) struct block *next;
  tzrt_event freed_at;
  size_t size, bin;
} block;

static block *bins[BINS];
static _Atomic int64_t bytes_in_use, bytes_cached;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, unlock); }

static bool may_use(const tzrt_stream *stream, const block *cached) {
  tzrt_event freed_at = cached->freed_at;
  return freed_at.stream == stream || tzrt_stream_has_reached(freed_at.stream, freed_at.ticket);
}

/* Takes from a bin the first block that the stream may use, or returns null. */
static block *take_block(size_t bin, const tzrt_stream *stream) {
  lock();
  block **link = &bins[bin];
  while (*link && !may_use(stream, *link)) link = &(*link)->next;
  block *found = *link;
  if (found) {
    *link = found->next;
    bytes_cached -= found->size;
  }
  unlock();
  return found;
}

void tzrt_trim(int64_t kept_bytes) {
  for (int bin = BINS - 1; bin >= 0; bin--)
    for (block *idle; bytes_cached > kept_bytes && (idle = take_block(bin, NULL));) free(idle);
}

static block *new_block(size_t size, int64_t kept_bytes) {
  tzrt_trim(kept_bytes);
  return aligned_alloc(ALIGNMENT, sizeof(block) + size);
}

void *tzrt_allocate(tzrt_stream *stream, size_t bytes) {
  if (bytes > BEYOND_ANY_MEMORY) return NULL;
  /* Sizes are rounded up to three significant bits, so there are four bins for each power of two. */
  size_t last = MAX(bytes, SMALLEST_BLOCK) - 1, shift = 61 - __builtin_clzll(last), top = last >> shift;
  size_t size = (top + 1) << shift, bin = 4 * shift + top;
  block *found = take_block(bin, stream);
  if (!found) found = new_block(size, KEPT_BYTES);
  if (!found) found = new_block(size, 0);
  if (!found) return NULL;
  *found = (block){.size = size, .bin = bin};
  bytes_in_use += size;
  return found + 1;
}

void tzrt_free(tzrt_stream *stream, void *memory) {
  if (!memory) return;
  block *freed = (block *)memory - 1;
  freed->freed_at = (tzrt_event){stream, stream ? tzrt_stream_position(stream) : 0};
  lock();
  freed->next = bins[freed->bin];
  bins[freed->bin] = freed;
  bytes_cached += freed->size;
  bytes_in_use -= freed->size;
  unlock();
}

void tzrt_memory_usage(int64_t *in_use, int64_t *cached) {
  *in_use = bytes_in_use;
  *cached = bytes_cached;
}
