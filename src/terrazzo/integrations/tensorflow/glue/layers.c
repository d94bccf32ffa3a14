// Biases and activations: shapes, and calls of programs.py.
#include <inttypes.h>
#include <string.h>

#include "calls.h"

KERNEL(relu) {
  Tensor features = input(call, 0), out;
  if (!allocate_output(call, &features.shape, &out)) return;
  PASS(call, features.data, out.count);
  PASS(call, out.data, out.count);
  launch(call, "relu");
}

KERNEL(relu_gradient) {
  Tensor gradients = input(call, 0), features = input(call, 1), out;
  if (gradients.shape.rank != features.shape.rank ||
      memcmp(gradients.shape.sizes, features.shape.sizes, features.shape.rank * sizeof(int64_t)))
    return refuse(call, "gradients has shape %s and features has %s; they should be equal",
                  shown(&gradients.shape).text, shown(&features.shape).text);
  if (!allocate_output(call, &features.shape, &out)) return;
  PASS(call, gradients.data, out.count);
  PASS(call, features.data, out.count);
  PASS(call, out.data, out.count);
  launch(call, "relu_gradient");
}

KERNEL(softmax) {
  Tensor logits = input(call, 0), out;
  if (!logits.shape.rank) return refuse(call, "logits is a scalar; it should have at least 1 axis");
  if (!allocate_output(call, &logits.shape, &out)) return;
  int64_t classes = out.shape.sizes[out.shape.rank - 1];
  PASS(call, logits.data, out.count / classes, classes);
  PASS(call, out.data, out.count / classes, classes);
  launch(call, "softmax");
}

// Sizes as [before, channel, after].
static bool around_channels(Call *call, const Shape *shape, int64_t sizes[3]) {
  if (shape->rank < 2) {
    refuse(call, "the input has shape %s; it should have at least 2 axes", shown(shape).text);
    return false;
  }
  int axis = call->attributes.channels_first ? 1 : shape->rank - 1;
  sizes[0] = product(shape, 0, axis);
  sizes[1] = shape->sizes[axis];
  sizes[2] = product(shape, axis + 1, shape->rank);
  return true;
}

KERNEL(bias_add) {
  Tensor x = input(call, 0), bias = input(call, 1), out;
  int64_t sizes[3];
  if (!around_channels(call, &x.shape, sizes)) return;
  if (bias.shape.rank != 1 || bias.count != sizes[1])
    return refuse(call, "bias has shape %s; for an input of shape %s it should be [%" PRId64 "]",
                  shown(&bias.shape).text, shown(&x.shape).text, sizes[1]);
  if (!allocate_output(call, &x.shape, &out)) return;
  pass_dense(call, x.data, 3, sizes);
  PASS(call, bias.data, bias.count);
  pass_dense(call, out.data, 3, sizes);
  launch(call, "bias_add");
}

KERNEL(bias_gradient) {
  Tensor x = input(call, 0), out;
  int64_t sizes[3];
  if (!around_channels(call, &x.shape, sizes) || !allocate_output(call, &(Shape){1, {sizes[1]}}, &out)) return;
  if (!x.count) return queue_zeros(out.data, out.count * TF_DataTypeSize(call->dtype), call->status);
  pass_dense(call, x.data, 3, sizes);
  PASS(call, out.data, out.count);
  launch(call, "bias_gradient");
}

void register_layers(void) {
  register_kernel("Relu", "relu", relu);
  register_kernel("ReluGrad", "relu_gradient", relu_gradient);
  register_kernel("Softmax", "softmax", softmax);
  register_kernel("BiasAdd", "bias_add", bias_add);
  register_kernel("BiasAddGrad", "bias_gradient", bias_gradient);
}
