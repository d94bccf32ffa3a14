// One call of an op: its tensors, its first error, and the arguments of the programs that it queues.
#pragma once

#include <inttypes.h>
#include <string.h>

#include "device.h"
#include "tensorflow/c/kernels_experimental.h"

#define MAX_RANK 254  // TensorFlow's own limit
#define MAX_ATTRIBUTES 5

typedef struct Call Call;

// A row of the table in table.py.
typedef struct {
  const char *name;
  void (*family)(Call *);
  int64_t variant;  // what the family computes: a formula, a reduction, a mode
  const char *type_attribute, *attributes[MAX_ATTRIBUTES];
  int64_t gradient;  // the input of an update that is no scalar
} Op;

// An op with the values of its attributes.
typedef struct {
  const Op *op;
  TF_DataType dtype;
  double attributes[MAX_ATTRIBUTES];
} Node;

typedef struct {
  int rank;
  int64_t sizes[MAX_RANK];
} Shape;

// Dense and row-major, as all of a device's tensors are.
typedef struct {
  char *data;
  TF_DataType dtype;
  int64_t count;
  Shape shape;
} Tensor;

typedef struct {
  size_t count, capacity;
  int64_t *words;
} List;

// After an error, the functions below give empty tensors and queue nothing.
struct Call {
  TF_OpKernelContext *context;
  TF_Status *status;
  const Node *node;
  List slots, temporaries;
  // The latest tensors that the op took or made, for the log.
  unsigned access_count;
  Access accesses[16];
};

// Defines a function that serves some rows of the table. The block that follows is its body, and has `call`.
#define FAMILY(name) EXPORTED void terrazzo_family_##name(Call *call)

typedef struct {
  char text[160];
} Text;

// calls.c

bool is_fine(const Call *call);
void refuse(Call *call, const char *format, ...) __attribute__((format(printf, 2, 3)));
// The value of the attribute at this place in the op's row. That of data_format says whether it is NCHW.
double attribute(const Call *call, int place);
int64_t variant_of(const char *op);

Text shown(const Shape *shape);
int64_t product(const Shape *shape, int first_axis, int end_axis);
// The size of the axis at this place from the end, counting from 1. It is 1 where there is no such axis.
int64_t size_from_end(const Shape *shape, int place);
bool is_same(const Shape *a, const Shape *b);
void require_same(Call *call, const Shape *first, const Shape *other, int index);
void add_axis(Call *call, Shape *shape, int64_t size);
void add_axes(Call *call, Shape *shape, const Shape *source, int first_axis, int end_axis);
// Counts a negative axis from the end. Gives 0 after an error.
int axis_within(Call *call, int64_t axis, int rank);

// A variable stands for its tensor, which the op may write.
Tensor input(Call *call, int index);
// Integers in host memory, which are read before the op returns, and one of them.
Tensor host_input(Call *call, int index);
int64_t integer_at(const Tensor *integers, int64_t index);
int64_t host_scalar(Call *call, int index, const char *name);
// A vector in host memory, of at most MAX_RANK integers. With a `length` that is not negative, of so many.
Shape host_vector(Call *call, int index, const char *name, int length);

// These are false if there is nothing to compute: the tensor is empty, or there has been an error.
bool allocate_output(Call *call, int index, const Shape *shape, Tensor *output);
// The only output, in the memory of an input if nothing else holds that.
bool allocate_in_place(Call *call, const Shape *shape, Tensor *output);
// It lasts for the call.
bool allocate_temporary(Call *call, TF_DataType dtype, const Shape *shape, Tensor *temporary);

void pass_integer(Call *call, int64_t value);
void pass_strided(Call *call, void *data, int rank, const int64_t *sizes, const int64_t *strides);
void pass_dense(Call *call, void *data, int rank, const int64_t *sizes);
void pass_words(Call *call, size_t count, const int64_t *words);
#define WORDS(...) sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]){__VA_ARGS__}
#define PASS(call, data, ...) pass_dense(call, data, WORDS(__VA_ARGS__))
// These queue the program of a name and a dtype, with what was passed since the last one.
void launch(Call *call, const char *program, TF_DataType dtype);
void launch_with_workspace(Call *call, const char *program);
// What was passed is a job, as in kernels/memory.py.
void launch_job(Call *call, const char *program, TF_DataType dtype);

// elementwise.c

// An operand that takes no memory.
Tensor constant(float value);
bool broadcast(Shape *shape, const Shape *other);
// Computes an elementwise op of the table. The operands broadcast to the result's shape.
void apply(Call *call, const char *op, const Tensor *out, const Tensor *x, const Tensor *y);
void fill(Call *call, const Tensor *out, float value);
// A tensor in float32: itself, or a temporary. `widened` converts it, and `store` converts a result back.
Tensor float_room(Call *call, const Tensor *tensor);
Tensor widened(Call *call, const Tensor *tensor);
void store(Call *call, const Tensor *out, const Tensor *result);

// copies.c

void copy_tensor(Call *call, const Tensor *to, const Tensor *from);
// Broadcasts `from` to the shape of `to`.
void spread(Call *call, const Tensor *to, const Tensor *from);

// indexing.c

void require_indices(Call *call, const Tensor *indices, int64_t lowest, int64_t limit);
// Gathers or scatters as `op` does. Each index chooses one element along the middle of [outer, choices, inner].
void move_chosen(Call *call, const char *op, const Tensor *table, const Tensor *dense, const Tensor *indices,
                 int64_t choices, int64_t inner);
