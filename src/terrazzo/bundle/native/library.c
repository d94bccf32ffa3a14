/* A bundle's shared library, which serves both C and the bundle's Python. linking.py defines the macros. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "types.h"

#define JOIN(prefix, name) prefix##_##name
#define PREFIXED(prefix, name) JOIN(prefix, name)
#define API(name) PREFIXED(BUNDLE, name)
#define EXPORT __attribute__((visibility("default")))
#define FIELD(type, base, offset) (*(type *)((char *)(base) + (offset)))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* targets/cpu/abi.py */
typedef struct {
  void *parallel_for, *workers, *allocate, *release, *print, *launch, *stream;
  int64_t status;
  char message[MESSAGE_BYTES];
} context;
_Static_assert(sizeof(context) == CONTEXT_BYTES, "the context of programs has changed");

typedef int32_t (*entry)(context *, const uint64_t *slots);

/* Guards all that is set up on first use. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local char last_error[8 * MESSAGE_BYTES];

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t room, const char *format, ...) {
  size_t used = strlen(text);
  va_list values;
  va_start(values, format);
  vsnprintf(text + used, room - used, format, values);
  va_end(values);
}

#define ADD_TO_ERROR(...) append(last_error, sizeof last_error, __VA_ARGS__)
#define FAIL(status, ...) (last_error[0] = 0, ADD_TO_ERROR(__VA_ARGS__), status)
#define NO_MEMORY() FAIL(TERRAZZO_OUT_OF_MEMORY, "there is no memory left")
#define TRY(call) \
  for (int failure = (call); failure;) return failure

EXPORT const char *API(error)(void) { return last_error; }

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
#include "features.c"
#include "pool.c"
#include "drivers.c"
#include "launch.c"
#include "variants.c"
#include "calls.c"
