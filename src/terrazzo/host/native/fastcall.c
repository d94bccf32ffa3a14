/* The CPython built-ins of the fast path, which cost a fraction of what ctypes does: two read the keys of a call's
 * arguments, and one repeats a call with other addresses.
 *
 * They are handed the few functions of CPython that they need, whose ABI is stable. So the library needs no Python
 * headers, serves every version of Python, and loads into a C program that has none. */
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
  void *(*PyTuple_GetItem)(void *, ptrdiff_t);
  ptrdiff_t (*PyTuple_Size)(void *);
  void *(*PyList_New)(ptrdiff_t);
  int (*PyList_Append)(void *, void *);
  void *(*PyList_AsTuple)(void *);
  void *(*PyObject_Type)(void *);
  void *(*PyObject_GetItem)(void *, void *);
  void *(*PyObject_GetAttr)(void *, void *);
  void *(*PyObject_Vectorcall)(void *, void *const *, size_t, void *);
  int (*PyObject_IsTrue)(void *);
  void *(*PyCFunction_GetFunction)(void *);
  void *(*PyCFunction_GetSelf)(void *);
  void (*PyErr_Clear)(void);
  void (*Py_IncRef)(void *);
  void (*Py_DecRef)(void *); /* it accepts null */
  double (*PyFloat_AsDouble)(void *);
  void *PyCFunction_Type, *PyFloat_Type;
};

/* The contents of the bytes object that is the built-in's `self`. */
typedef struct {
  int64_t slot_count, address_count;
  int64_t words[]; /* the slot of each address, then the function that runs the program, the program, and its slots */
} recorded_call;

static tzrt_python_api python;

/* Some built-ins take any number of arguments and then a tuple of more, since unpacking one in Python is slow. */
static ptrdiff_t count_all(void *const *arguments, ptrdiff_t count) {
  ptrdiff_t packed = count ? python.PyTuple_Size(arguments[count - 1]) : -1;
  return packed < 0 ? -1 : count - 1 + packed;
}

static void *argument_at(void *const *arguments, ptrdiff_t count, ptrdiff_t n) {
  return n < count - 1 ? arguments[n] : python.PyTuple_GetItem(arguments[count - 1], n - (count - 1));
}

static void *fastcall(void *self, void *const *arguments, ptrdiff_t argument_count) {
  const recorded_call *call = (const recorded_call *)python.PyBytes_AsString(self);
  ptrdiff_t count = count_all(arguments, argument_count);
  if (count != call->address_count) return python.PyErr_BadArgument(), NULL;
  uint64_t words[2 + call->slot_count], *slots = words + 2;
  memcpy(words, call->words + count, sizeof words);
  for (ptrdiff_t n = 0; n < count; n++) {
    void *address = python.PyLong_AsVoidPtr(argument_at(arguments, argument_count, n));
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

/* Takes over its one or two items. It gives null if one of them is, as after an exception. */
static void *tuple_of(int count, void *first, void *second) {
  void *tuple = first && (second || count == 1) ? python.PyTuple_New(count) : NULL;
  if (!tuple) python.Py_DecRef(first), python.Py_DecRef(second);
  for (int n = 0; tuple && n < count; n++) python.PyTuple_SetItem(tuple, n, n ? second : first);
  return tuple;
}

/* Takes over a result, and gives its truth, or -1 after an exception. */
static int truth_of(void *result) {
  int truth = result ? python.PyObject_IsTrue(result) : -1;
  python.Py_DecRef(result);
  return truth;
}

static void *call_with(void *function, void *argument) {
  return python.PyObject_Vectorcall(function, &argument, argument != NULL, NULL);
}

/* What `describer` in host/runtime.py gives `describe` as its `self`. */
enum { EXCHANGE, OTHERWISE, ATTRIBUTE, METHOD, FUNCTION };

/* Gives the bytes of a tensor's device, dtype, shape and strides, and its address. It gives null for a tensor that is
   left to Python, and after an exception. `*asked` is the FUNCTION that this call has already found false. */
static void *read_tensor(void *self, void *tensor, void **address, void **asked) {
  const uint64_t beyond_offsets = (uint64_t)1 << 40; /* a view whose memory was freed gives its offset as its address */
  void *function = python.PyTuple_GetItem(self, FUNCTION);
  if (truth_of(python.PyObject_GetAttr(tensor, python.PyTuple_GetItem(self, ATTRIBUTE))) ||
      truth_of(call_with(python.PyTuple_GetItem(self, METHOD), tensor)) ||
      (*asked != function && truth_of(call_with(function, NULL))))
    return NULL;
  *asked = function;
  dl_tensor read;
  if ((*(exchange_api **)python.PyBytes_AsString(python.PyTuple_GetItem(self, EXCHANGE)))->read(tensor, &read))
    return python.PyErr_Clear(), NULL;
  if ((uintptr_t)(*address = read.data + read.byte_offset) < beyond_offsets) return NULL;
  int64_t words[2 + 2 * read.ndim];
  memcpy(words, &read.device_type, 16);
  for (int axis = 0; axis < read.ndim; axis++)
    words[2 + 2 * axis] = read.shape[axis], words[3 + 2 * axis] = read.strides[axis];
  return python.PyBytes_FromStringAndSize(words, sizeof words);
}

/* Gives a tensor's (key, (address,)). */
static void *describe(void *self, void *tensor) {
  void *address, *asked = NULL, *key = read_tensor(self, tensor, &address, &asked);
  if (key) return tuple_of(2, key, tuple_of(1, python.PyLong_FromVoidPtr(address), NULL));
  return python.PyErr_Occurred() ? NULL : call_with(python.PyTuple_GetItem(self, OTHERWISE), tensor);
}

/* Gives the key from `reader(value)`, and appends the addresses to a list. It gives null after an exception. */
static void *key_of(void *reader, void *value, void *addresses, void **asked) {
  void *key = NULL, *address, *type = python.PyObject_Type(reader);
  python.Py_DecRef(type);
  if (type == python.PyCFunction_Type && python.PyCFunction_GetFunction(reader) == (void *)describe) {
    void *self = python.PyCFunction_GetSelf(reader); /* this spares its two tuples */
    if ((key = read_tensor(self, value, &address, asked))) {
      void *number = python.PyLong_FromVoidPtr(address);
      if (!number || python.PyList_Append(addresses, number)) python.Py_DecRef(key), key = NULL;
      python.Py_DecRef(number);
    }
    if (key || python.PyErr_Occurred()) return key;
    reader = python.PyTuple_GetItem(self, OTHERWISE);
  }
  void *pair = call_with(reader, value), *own = pair ? python.PyTuple_GetItem(pair, 1) : NULL;
  ptrdiff_t count = own ? python.PyTuple_Size(own) : -1, added = 0;
  while (added < count && !python.PyList_Append(addresses, python.PyTuple_GetItem(own, added))) added++;
  if (added == count) python.Py_IncRef(key = python.PyTuple_GetItem(pair, 0));
  python.Py_DecRef(pair);
  return key;
}

/* Gives ((the first argument, each other's key...), all their addresses). `self` holds the mapping from types to their
   readers, and then the types whose values are their own keys. */
static void *read_keys(void *self, void *const *arguments, ptrdiff_t argument_count) {
  ptrdiff_t count = count_all(arguments, argument_count), held_count = python.PyTuple_Size(self);
  if (count < 0) return python.PyErr_BadArgument(), NULL;
  void *held[held_count], *asked = NULL;
  for (ptrdiff_t n = 0; n < held_count; n++) held[n] = python.PyTuple_GetItem(self, n);
  void *addresses = python.PyList_New(0), *keys = addresses ? python.PyTuple_New(count) : NULL;
  for (ptrdiff_t n = 0; keys && n < count; n++) {
    void *key = argument_at(arguments, argument_count, n), *type = python.PyObject_Type(key);
    ptrdiff_t plain = 1;
    while (plain < held_count && held[plain] != type) plain++;
    if (!n || plain < held_count) {
      python.Py_IncRef(key);
    } else if (type == python.PyFloat_Type) { /* 0.0 equals both 0 and -0.0, but their bits differ */
      key = python.PyBytes_FromStringAndSize(&(double){python.PyFloat_AsDouble(key)}, sizeof(double));
    } else {
      void *reader = python.PyObject_GetItem(held[0], type);
      key = reader ? key_of(reader, key, addresses, &asked) : NULL;
      python.Py_DecRef(reader);
    }
    python.Py_DecRef(type);
    if (key) python.PyTuple_SetItem(keys, n, key);
    else python.Py_DecRef(keys), keys = NULL;
  }
  void *result = tuple_of(2, keys, keys ? python.PyList_AsTuple(addresses) : NULL);
  python.Py_DecRef(addresses);
  return result;
}

const void *tzrt_fastcall_method(const tzrt_python_api *api, int32_t number) {
  enum { METH_O = 0x8, METH_FASTCALL = 0x80 };
  static const struct {
    const char *name;
    void *function;
    int flags;
    const char *doc;
  } methods[] = {{"fastcall", fastcall, METH_FASTCALL, NULL},
                 {"describe", describe, METH_O, NULL},
                 {"read_keys", read_keys, METH_FASTCALL, NULL}};
  python = *api;
  return methods + number;
}
