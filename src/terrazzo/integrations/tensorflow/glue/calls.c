#include "calls.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The programs, which Python hands over before TensorFlow asks for kernels.
typedef struct {
  char name[32];
  TF_DataType dtype;
  tzrt_program entry;
} Compiled;

static const Compiled *programs;
static size_t program_count;

EXPORTED void terrazzo_set_programs(const Compiled *table, size_t count) {
  programs = table;
  program_count = count;
}

bool is_fine(const Call *call) { return TF_GetCode(call->status) == TF_OK; }

void refuse(Call *call, const char *format, ...) {
  char message[4 * sizeof(Text)];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TF_SetStatus(call->status, TF_INVALID_ARGUMENT, message);
}

Text shown(const Shape *shape) {
  Text result = {"["};
  size_t used = 1, longest_item = sizeof ", 9223372036854775807...]";
  int axis = 0;
  for (; axis < shape->rank && used + longest_item < sizeof result; axis++)
    used += sprintf(result.text + used, "%s%" PRId64, axis ? ", " : "", shape->sizes[axis]);
  strcat(result.text, axis < shape->rank ? "...]" : "]");
  return result;
}

// Unsigned, since the other axes of an empty tensor may multiply to anything.
int64_t product(const Shape *shape, int first_axis, int end_axis) {
  uint64_t result = 1;
  for (int axis = first_axis; axis < end_axis; axis++) result *= shape->sizes[axis];
  return result;
}

// The context holds the memory for the rest of the call.
static Tensor read_and_release(TF_Tensor *handle) {
  Tensor tensor = {TF_TensorData(handle), TF_TensorElementCount(handle), {TF_NumDims(handle)}};
  for (int axis = 0; axis < tensor.shape.rank; axis++) tensor.shape.sizes[axis] = TF_Dim(handle, axis);
  TF_DeleteTensor(handle);
  return tensor;
}

Tensor input(Call *call, int index) {
  TF_Tensor *handle = NULL;
  if (is_fine(call)) TF_GetInput(call->context, index, &handle, call->status);
  return handle ? read_and_release(handle) : (Tensor){};
}

bool allocate_output(Call *call, const Shape *shape, Tensor *output) {
  if (!is_fine(call)) return false;
  int64_t bytes = TF_DataTypeSize(call->dtype);
  for (int axis = 0; axis < shape->rank; axis++)
    if (__builtin_mul_overflow(bytes, shape->sizes[axis], &bytes)) {  // TensorFlow would abort
      refuse(call, "the result would have shape %s, which is too large", shown(shape).text);
      return false;
    }
  TF_Tensor *handle =
      TF_AllocateOutput(call->context, 0, call->dtype, shape->sizes, shape->rank, bytes, call->status);
  if (handle) *output = read_and_release(handle);
  return handle && is_fine(call) && bytes;
}

void pass_integer(Call *call, int64_t value) { call->slots[call->slot_count++] = value; }

void pass_strided(Call *call, void *data, int rank, const int64_t *sizes, const int64_t *strides) {
  pass_integer(call, (intptr_t)data);
  for (int axis = 0; axis < rank; axis++) pass_integer(call, sizes[axis]);
  for (int axis = 0; axis < rank; axis++) pass_integer(call, strides[axis]);
}

void pass_dense(Call *call, void *data, int rank, const int64_t *sizes) {
  int64_t strides[rank], stride = 1;
  for (int axis = rank - 1; axis >= 0; stride *= sizes[axis--]) strides[axis] = stride;
  pass_strided(call, data, rank, sizes, strides);
}

void launch(Call *call, const char *program) {
  for (const Compiled *each = programs; each < programs + program_count; each++)
    if (each->dtype == call->dtype && !strcmp(each->name, program) && is_fine(call))
      queue_program(each->entry, call->slots, call->slot_count, call->status);
  call->slot_count = 0;
}

void run_kernel(void (*body)(Call *), const Attributes *attributes, TF_OpKernelContext *context) {
  Call call = {context, TF_NewStatus(), TF_InputDatatype(context, 0), *attributes};
  begin_turn();
  body(&call);
  end_turn(call.status);
  if (!is_fine(&call)) TF_OpKernelContext_Failure(context, call.status);
  TF_DeleteStatus(call.status);
}

// An attribute that the op lacks reads as false.
static bool flag(TF_OpKernelConstruction *node, const char *name, TF_Status *unread) {
  TF_Bool value = false;
  TF_OpKernelConstruction_GetAttrBool(node, name, &value, unread);
  return value;
}

static void *read_attributes(TF_OpKernelConstruction *node) {
  TF_Status *status = TF_NewStatus();
  char format[8] = "";
  TF_OpKernelConstruction_GetAttrString(node, "data_format", format, sizeof format - 1, status);
  Attributes *attributes = malloc(sizeof *attributes);
  if (attributes) {
    attributes->transpose_a = flag(node, "transpose_a", status) || flag(node, "adj_x", status);
    attributes->transpose_b = flag(node, "transpose_b", status) || flag(node, "adj_y", status);
    attributes->channels_first = !strcmp(format, "NCHW");
  } else {
    TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, "out of memory");
    TF_OpKernelConstruction_Failure(node, status);
  }
  TF_DeleteStatus(status);
  return attributes;
}

void register_kernel(const char *op, const char *program, void (*compute)(void *, TF_OpKernelContext *)) {
  TF_Status *status = TF_NewStatus();
  for (const Compiled *each = programs; each < programs + program_count; each++) {
    if (strcmp(each->name, program)) continue;
    TF_KernelBuilder *builder = TF_NewKernelBuilder(op, DEVICE_TYPE, read_attributes, compute, free);
    TF_KernelBuilder_TypeConstraint(builder, "T", each->dtype, status);
    TF_RegisterKernelBuilder(op, builder, status);
  }
  TF_DeleteStatus(status);
}

EXPORTED void TF_InitKernel(void) {
  register_products();
  register_layers();
}
