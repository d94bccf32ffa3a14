/* A bundle's shared library, which serves both C and the bundle's Python. linking.py defines the macros. */
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

#define JOIN(prefix, name) prefix##_##name
#define PREFIXED(prefix, name) JOIN(prefix, name)
#define API(name) PREFIXED(BUNDLE, name)
#define EXPORT __attribute__((visibility("default")))
#define FIELD(type, base, offset) (*(type *)((char *)(base) + (offset)))

enum { MESSAGE_BYTES = TZRT_MESSAGE_BYTES, RECORD_WORDS = TZRT_ERROR_RECORD_WORDS };
typedef struct {
  void *parallel_for, *workers, *allocate, *release, *print, *launch, *stream;
  int64_t status;
  char message[MESSAGE_BYTES];
} context;
typedef int32_t (*entry)(context *, const uint64_t *slots);

/* Guards all that is set up on first use. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t room, const char *format, ...) {
  size_t used = strlen(text);
  va_list values;
  va_start(values, format);
  vsnprintf(text + used, room - used, format, values);
  va_end(values);
}

#define ADD_TO_ERROR tzrt_append_error
#define FAIL tzrt_fail
#define last_error ((char *)tzrt_error())
#define has_feature tzrt_has_feature
#define run_on_cpu(program, slots) tzrt_run_on_cpu((tzrt_program)(program), slots)

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }

EXPORT const char *API(error)(void) { return tzrt_error(); }
EXPORT int API(set_num_threads)(int count) { return tzrt_set_num_threads(count); }
EXPORT int API(get_num_threads)(void) { return tzrt_get_num_threads(); }
EXPORT void API(share_threads)(int cores, void *parallel, void *max_threads) {
  tzrt_configure_pool(cores, parallel, max_threads);
}

/* The contents, with a zero after them. */
static int read_file(const char *folder, const char *name, char **contents) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "rb");
  long size = file && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
  *contents = size < 0 ? NULL : calloc(size + 1, 1);
  int is_whole = *contents && !fseek(file, 0, SEEK_SET) && fread(*contents, 1, size, file) == (size_t)size;
  if (file) fclose(file);
  if (is_whole) return TERRAZZO_OK;
  free(*contents);
  return FAIL(TERRAZZO_CANNOT_RUN, "cannot read %s; if the bundle was replaced, load it again", path);
}

/* One translation unit, so that only the interface is visible. */
#include "drivers.c"
#include "launch.c"
#include "variants.c"
#include "calls.c"
