/* The CPython built-ins of the fast path, which cost a fraction of what ctypes does: one describes a tensor, and one
 * repeats a call with other addresses.
 *
 * They are handed the few functions of CPython's stable ABI that they need. So the library needs no Python headers,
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
  void *(*PyLong_FromVoidPtr)(void *);
  void *(*PyTuple_New)(ptrdiff_t);
  int (*PyTuple_SetItem)(void *, ptrdiff_t, void *);
  void *(*PyBytes_FromStringAndSize)(const void *, ptrdiff_t);
};

/* The contents of the bytes object that is the built-in's `self`. */
typedef struct {
  int64_t slot_count, address_count;
  int64_t words[]; /* the slot of each address, then the function that runs the program, the program, and its slots */
} recorded_call;

static tzrt_python_api python;

static void *fastcall(void *self, void *const *addresses, ptrdiff_t count) {
  const recorded_call *call = (const recorded_call *)python.PyBytes_AsString(self);
  if (count != call->address_count) {
    python.PyErr_BadArgument();
    return NULL;
  }
  uint64_t words[2 + call->slot_count], *slots = words + 2;
  memcpy(words, call->words + count, sizeof words);
  for (ptrdiff_t n = 0; n < count; n++) {
    void *address = python.PyLong_AsVoidPtr(addresses[n]);
    if (!address && python.PyErr_Occurred()) return NULL;
    slots[call->words[n]] = (uintptr_t)address;
  }
  void *thread = python.PyEval_SaveThread();
  int32_t status = ((int32_t (*)(void *, const uint64_t *))words[0])((void *)words[1], slots);
  python.PyEval_RestoreThread(thread);
  return python.PyLong_FromLong(status);
}

typedef struct {
  char *data;
  int32_t device_type, device_id, ndim, dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;

/* DLPackExchangeAPI of major version 1, as far as the function that reads a tensor without owning it. */
typedef struct {
  void *before[5];
  int (*read)(void *tensor, dl_tensor *);
} exchange_api;

/* Takes over its one or two items. It gives null if Python had no memory for one of them. */
static void *tuple_of(int count, void *first, void *second) {
  void *tuple = first && (second || count == 1) ? python.PyTuple_New(count) : NULL;
  for (int n = 0; tuple && n < count; n++) python.PyTuple_SetItem(tuple, n, n ? second : first);
  return tuple;
}

/* Gives (the bytes of the device, dtype, shape and strides, (the address,)). `self` holds an exchange_api's address. */
static void *describe(void *self, void *tensor) {
  dl_tensor read;
  if ((*(exchange_api **)python.PyBytes_AsString(self))->read(tensor, &read)) return NULL;
  int64_t words[2 + 2 * read.ndim];
  memcpy(words, &read.device_type, 16);
  for (int axis = 0; axis < read.ndim; axis++)
    words[2 + 2 * axis] = read.shape[axis], words[3 + 2 * axis] = read.strides[axis];
  void *address = python.PyLong_FromVoidPtr(read.data + read.byte_offset);
  return tuple_of(2, python.PyBytes_FromStringAndSize(words, sizeof words), tuple_of(1, address, NULL));
}

const void *tzrt_fastcall_method(const tzrt_python_api *api, int32_t number) {
  enum { METH_O = 0x8, METH_FASTCALL = 0x80 };
  static const struct {
    const char *name;
    void *function;
    int flags;
    const char *doc;
  } methods[] = {{"fastcall", fastcall, METH_FASTCALL, NULL}, {"describe", describe, METH_O, NULL}};
  python = *api;
  return methods + number;
}
