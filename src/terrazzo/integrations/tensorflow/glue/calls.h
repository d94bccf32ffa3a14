// One call of a kernel: its tensors, its first error, and the arguments of the program that it queues.
#pragma once

#include "device.h"
#include "tensorflow/c/kernels.h"

#define MAX_RANK 255  // TensorFlow's own limit is one less

typedef struct {
  bool transpose_a, transpose_b, channels_first;
} Attributes;

typedef struct {
  int rank;
  int64_t sizes[MAX_RANK];
} Shape;

// Dense and row-major, as all of a device's tensors are.
typedef struct {
  char *data;
  int64_t count;
  Shape shape;
} Tensor;

typedef struct {
  TF_OpKernelContext *context;
  TF_Status *status;
  TF_DataType dtype;
  Attributes attributes;
  size_t slot_count;
  uint64_t slots[32];
} Call;

typedef struct {
  char text[160];
} Text;

bool is_fine(const Call *call);
void refuse(Call *call, const char *format, ...) __attribute__((format(printf, 2, 3)));
Text shown(const Shape *shape);
int64_t product(const Shape *shape, int first_axis, int end_axis);

Tensor input(Call *call, int index);
// False if there is nothing to compute: the output is empty, or could not be allocated.
bool allocate_output(Call *call, const Shape *shape, Tensor *output);

void pass_integer(Call *call, int64_t value);
void pass_strided(Call *call, void *data, int rank, const int64_t *sizes, const int64_t *strides);
void pass_dense(Call *call, void *data, int rank, const int64_t *sizes);
#define PASS(call, data, ...) \
  pass_dense(call, data, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]){__VA_ARGS__})
// Queues the program of this name and the call's dtype, with what was passed since the last one.
void launch(Call *call, const char *program);

// Registers `op` for each dtype that `program` was compiled for.
void register_kernel(const char *op, const char *program, void (*compute)(void *, TF_OpKernelContext *));
void run_kernel(void (*body)(Call *), const Attributes *attributes, TF_OpKernelContext *context);

// Defines `name` as TensorFlow calls it. The block that follows is the body, and has `call`.
#define KERNEL(name)                                                \
  static void name##_body(Call *call);                              \
  static void name(void *attributes, TF_OpKernelContext *context) { \
    run_kernel(name##_body, attributes, context);                   \
  }                                                                 \
  static void name##_body(Call *call)

void register_products(void);
void register_layers(void);
