// The ops of kernels/formulas.py: their shape rules, and the jobs of kernels/elementwise.py.
#include "calls.h"

enum { MAX_OPERANDS = 14, JOB_HEADER = 5 };

// The kernel's buffers, by workgroup and operand. One kernel runs at a time.
static _Alignas(64) char buffers[64][MAX_OPERANDS][8 * 1024 + 64];

Tensor constant(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (Tensor){(char *)(uintptr_t)bits, .count = 1};
}

bool broadcast(Shape *shape, const Shape *other) {
  Shape result = {shape->rank > other->rank ? shape->rank : other->rank};
  for (int place = 1; place <= result.rank; place++) {
    int64_t a = size_from_end(shape, place), b = size_from_end(other, place);
    if (a != b && a != 1 && b != 1) return false;
    result.sizes[result.rank - place] = a == 1 ? b : a;
  }
  *shape = result;
  return true;
}

// Writes an operand's part of the job, and returns its length. Neighbouring axes of one kind become one.
static int describe(const Tensor *operand, const Shape *shape, int64_t *words) {
  int64_t rank = 0, stride = 1, *axes = words + 3;
  for (int place = 1; place <= shape->rank; place++) {
    int64_t size = size_from_end(shape, place), own = size_from_end(&operand->shape, place);
    if (size == 1) continue;
    if (rank && (own == 1) == (axes[2 * rank - 1] == 0)) axes[2 * rank - 2] *= size;
    else axes[2 * rank] = size, axes[2 * rank + 1] = own == 1 ? 0 : stride, rank++;
    stride *= own;
  }
  if (!rank) axes[0] = 1, axes[1] = 0, rank++;
  words[0] = (intptr_t)operand->data, words[1] = operand->dtype, words[2] = rank;
  return 3 + 2 * rank;
}

static bool is_integer(TF_DataType dtype) { return dtype == TF_INT64 || dtype == TF_INT32 || dtype == TF_UINT8; }
static bool is_float(TF_DataType dtype) { return dtype == TF_FLOAT || dtype == TF_BFLOAT16 || dtype == TF_HALF; }

// `operands` are the inputs, and then the outputs, which have one shape.
static void evaluate(Call *call, int64_t formula, const Tensor **operands, int inputs, int outputs) {
  const Tensor *out = operands[inputs];
  if (!out->count || !is_fine(call)) return;
  // A tensor that is not empty has fewer than 64 axes of more than one element.
  int64_t words[MAX_OPERANDS * (3 + 2 * 64)], used = 0;
  bool has_integers = false, has_floats = false;
  pass_words(call, WORDS(formula, inputs, outputs, out->count, (intptr_t)buffers));
  for (int each = 0; each < inputs + outputs; each++) {
    pass_integer(call, JOB_HEADER + inputs + outputs + used);
    used += describe(operands[each], &out->shape, words + used);
    has_integers |= is_integer(operands[each]->dtype), has_floats |= is_float(operands[each]->dtype);
  }
  pass_words(call, used, words);
  launch_job(call, "elementwise", has_integers && !has_floats ? TF_INT64 : TF_FLOAT);
}

void apply(Call *call, const char *op, const Tensor *out, const Tensor *x, const Tensor *y) {
  evaluate(call, variant_of(op), (const Tensor *[]){x, y ?: out, out}, y ? 2 : 1, 1);
}

void fill(Call *call, const Tensor *out, float value) {
  Tensor x = constant(value);
  apply(call, "Snapshot", out, &x, NULL);
}

Tensor float_room(Call *call, const Tensor *tensor) {
  Tensor room = *tensor;
  if (tensor->dtype != TF_FLOAT) allocate_temporary(call, TF_FLOAT, &tensor->shape, &room);
  return room;
}

Tensor widened(Call *call, const Tensor *tensor) {
  Tensor room = float_room(call, tensor);
  store(call, &room, tensor);
  return room;
}

void store(Call *call, const Tensor *out, const Tensor *result) {
  if (out->data != result->data) apply(call, "Snapshot", out, result, NULL);
}

typedef struct {
  int count;
  Tensor tensors[MAX_OPERANDS];
} Inputs;

static void read_inputs(Call *call, Inputs *inputs) {
  inputs->count = TF_NumInputs(call->context);
  for (int each = 0; each < inputs->count; each++) inputs->tensors[each] = input(call, each);
}

// Computes the op's own formula. Its attribute, if it has one, is a further input.
static void evaluate_op(Call *call, Inputs *inputs, bool takes_attribute, const Tensor *outputs, int output_count) {
  const Tensor *operands[MAX_OPERANDS];
  int count = inputs->count;
  if (takes_attribute && call->node->op->attributes[0]) inputs->tensors[count++] = constant(attribute(call, 0));
  for (int each = 0; each < count + output_count; each++)
    operands[each] = each < count ? &inputs->tensors[each] : &outputs[each - count];
  evaluate(call, call->node->op->variant, operands, count, output_count);
}

static void broadcast_and_evaluate(Call *call, Inputs *inputs, bool takes_attribute) {
  Shape shape = {};
  Tensor out;
  for (const Tensor *each = inputs->tensors; each < inputs->tensors + inputs->count; each++)
    if (!broadcast(&shape, &each->shape))
      return refuse(call, "Incompatible shapes: %s and %s; they should broadcast", shown(&shape).text,
                    shown(&each->shape).text);
  if (allocate_in_place(call, &shape, &out)) evaluate_op(call, inputs, takes_attribute, &out, 1);
}

FAMILY(elementwise) {
  Inputs inputs;
  read_inputs(call, &inputs);
  broadcast_and_evaluate(call, &inputs, true);
}

FAMILY(same_shapes) {
  Inputs inputs;
  read_inputs(call, &inputs);
  require_same(call, &inputs.tensors[0].shape, &inputs.tensors[1].shape, 1);
  broadcast_and_evaluate(call, &inputs, true);
}

// Unless the attribute makes it an error, tensors that do not broadcast compare as two different scalars.
FAMILY(equality) {
  Inputs inputs;
  read_inputs(call, &inputs);
  Shape shape = inputs.tensors[0].shape;
  if (!attribute(call, 0) && !broadcast(&shape, &inputs.tensors[1].shape))
    inputs.tensors[0] = constant(0), inputs.tensors[1] = constant(1);
  broadcast_and_evaluate(call, &inputs, false);
}

FAMILY(cast) {
  Tensor x = input(call, 0), out;
  if (!allocate_output(call, 0, &x.shape, &out)) return;
  Tensor dropped_bits = constant(out.dtype == TF_BFLOAT16 ? 16 : 13);
  bool truncates = attribute(call, 0) && x.dtype == TF_FLOAT && (out.dtype == TF_BFLOAT16 || out.dtype == TF_HALF);
  apply(call, truncates ? "Cast" : "Snapshot", &out, &x, truncates ? &dropped_bits : NULL);
}

FAMILY(add_all) {
  Tensor first = input(call, 0), out;
  int count = TF_NumInputs(call->context);
  for (int each = 1; each < count; each++) {
    Tensor term = input(call, each);
    require_same(call, &first.shape, &term.shape, each);
  }
  if (!allocate_in_place(call, &first.shape, &out)) return;
  if (count == 1) return store(call, &out, &first);
  Tensor total = count > 2 && is_float(out.dtype) ? float_room(call, &out) : out;
  for (int each = 1; each < count; each++) {
    Tensor term = input(call, each);
    apply(call, "Add", each + 1 < count ? &total : &out, each > 1 ? &total : &first, &term);
  }
}

FAMILY(bias_add) {
  Tensor x = input(call, 0), bias = input(call, 1), out;
  if (x.shape.rank < 2)
    return refuse(call, "the input has shape %s; it should have at least 2 axes", shown(&x.shape).text);
  int axis = attribute(call, 0) ? 1 : x.shape.rank - 1;
  if (bias.shape.rank != 1 || bias.count != x.shape.sizes[axis])
    return refuse(call, "bias has shape %s; for an input of shape %s it should be [%" PRId64 "]",
                  shown(&bias.shape).text, shown(&x.shape).text, x.shape.sizes[axis]);
  while (bias.shape.rank < x.shape.rank - axis) add_axis(call, &bias.shape, 1);
  if (allocate_in_place(call, &x.shape, &out)) apply(call, "Add", &out, &x, &bias);
}

// The variables and the gradient have one shape. The other inputs are scalars.
FAMILY(update) {
  Inputs inputs;
  read_inputs(call, &inputs);
  int variables = 0;
  for (int each = 0; each < inputs.count; each++) {
    const Tensor *tensor = &inputs.tensors[each];
    bool is_variable = TF_InputDatatype(call->context, each) == TF_RESOURCE;
    variables += is_variable;
    if (is_variable || each == call->node->op->gradient)
      require_same(call, &inputs.tensors->shape, &tensor->shape, each);
    else if (tensor->shape.rank)
      refuse(call, "input %d has shape %s; it should be a scalar", each, shown(&tensor->shape).text);
  }
  evaluate_op(call, &inputs, true, inputs.tensors, variables);
}

// The inputs are the shape, the key, the counter and the algorithm.
FAMILY(uniform) {
  enum { PHILOX = 1, AUTO_SELECT = 3 };
  Shape shape = host_vector(call, 0, "shape", -1), key = host_vector(call, 1, "key", 1);
  Shape counter = host_vector(call, 2, "counter", -1);
  int64_t algorithm = host_scalar(call, 3, "alg");
  if (algorithm != PHILOX && algorithm != AUTO_SELECT)
    refuse(call, "alg is %" PRId64 "; it should be Philox, which is %d", algorithm, PHILOX);
  if (counter.rank < 2) refuse(call, "counter has %d words; it should have at least 2", counter.rank);
  Tensor out;
  if (!allocate_output(call, 0, &shape, &out)) return;
  Tensor result = float_room(call, &out);
  int fraction_bits = out.dtype == TF_FLOAT ? 23 : out.dtype == TF_HALF ? 10 : 7;
  PASS(call, result.data, out.count);
  pass_words(call, WORDS(key.sizes[0], counter.sizes[0], counter.sizes[1], fraction_bits));
  launch(call, "uniform", TF_FLOAT);
  store(call, &out, &result);
}
