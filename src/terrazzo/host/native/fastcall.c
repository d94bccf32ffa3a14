/* A CPython built-in that repeats a call with other addresses, at a fraction of the cost of ctypes.
 *
 * It is handed the few functions of CPython's stable ABI that it needs. So the library needs no Python headers,
 * serves every version of Python, and loads into a C program that has none. */
#include <string.h>

#include "internal.h"

/* In the order of _PYTHON_API in host/runtime.py. */
struct tzrt_python_api {
  char *(*PyBytes_AsString)(void *);
  void *(*PyLong_AsVoidPtr)(void *);
  void *(*PyLong_FromLong)(long);
  void *(*PyErr_Occurred)(void);
  int (*PyErr_BadArgument)(void);
  void *(*PyEval_SaveThread)(void);
  void (*PyEval_RestoreThread)(void *);
};

/* The contents of the bytes object that is the built-in's `self`. */
typedef struct {
  int64_t slot_count, address_count;
  int64_t words[]; /* the slot of each address, then the program and the slots */
} recorded_call;

static tzrt_python_api python;

static void *fastcall(void *self, void *const *addresses, ptrdiff_t count) {
  const recorded_call *call = (const recorded_call *)python.PyBytes_AsString(self);
  if (count != call->address_count) {
    python.PyErr_BadArgument();
    return NULL;
  }
  uint64_t words[1 + call->slot_count], *slots = words + 1;
  memcpy(words, call->words + count, sizeof words);
  for (ptrdiff_t n = 0; n < count; n++) {
    void *address = python.PyLong_AsVoidPtr(addresses[n]);
    if (!address && python.PyErr_Occurred()) return NULL;
    slots[call->words[n]] = (uintptr_t)address;
  }
  void *thread = python.PyEval_SaveThread();
  int32_t status = tzrt_run_on_cpu((tzrt_program)words[0], slots);
  python.PyEval_RestoreThread(thread);
  return python.PyLong_FromLong(status);
}

const void *tzrt_fastcall_method(const tzrt_python_api *api) {
  enum { METH_FASTCALL = 0x80 };
  static const struct {
    const char *name;
    void *(*function)(void *, void *const *, ptrdiff_t);
    int flags;
    const char *doc;
  } method = {"fastcall", fastcall, METH_FASTCALL, NULL};
  python = *api;
  return &method;
}
