/* What the headers of all bundles share. */
#ifndef TERRAZZO_TYPES_1
#define TERRAZZO_TYPES_1

#include <stdint.h>

#define TERRAZZO_MAX_AXES 8

typedef enum {
  TERRAZZO_OK,
  TERRAZZO_BAD_VALUE,
  TERRAZZO_OUT_OF_BOUNDS,
  TERRAZZO_DIVISION_BY_ZERO,
  TERRAZZO_FAILED_ASSERTION,
  TERRAZZO_OUT_OF_MEMORY,
  TERRAZZO_CANNOT_RUN /* no code suits this machine, a file is missing, or a driver refused */
} terrazzo_status;

/* `dtype` is named as in PyTorch: "float32", "bfloat16", "float8_e4m3fn". Strides count elements. */
typedef struct {
  const void *data;
  const char *dtype;
  int ndim;
  int64_t shape[TERRAZZO_MAX_AXES], strides[TERRAZZO_MAX_AXES];
} terrazzo_tensor;

typedef enum { TERRAZZO_CPU, TERRAZZO_CUDA, TERRAZZO_ROCM, TERRAZZO_XPU } terrazzo_backend;

/* Where a call's tensors are. A null pointer to one stands for the CPU. */
typedef struct {
  terrazzo_backend backend;
  int ordinal;
  void *stream; /* a CUstream, a hipStream_t, or the address of a sycl::queue */
  /* Gives workspace that stays valid in the stream's order. If null, the driver's pool does. */
  void *(*allocate)(void *user, int64_t bytes);
  void *user;
} terrazzo_device;

typedef enum { TERRAZZO_TENSOR, TERRAZZO_INT, TERRAZZO_FLOAT, TERRAZZO_BOOL, TERRAZZO_CONSTANT } terrazzo_kind;

/* `pointer` is a terrazzo_tensor, or a constant's text. A null one stands for None. */
typedef struct {
  const char *name;
  terrazzo_kind kind;
  const void *pointer;
  int64_t integer;
  double real;
} terrazzo_argument;

#endif
