// Reductions, softmax and its losses: their shape rules, and calls of kernels/reductions.py.
#include "calls.h"

// `sizes` are those of the source, as [outer, n, inner].
static void launch_reduce(Call *call, int64_t reduction, const Tensor *out, const Tensor *source,
                          const int64_t sizes[3], int64_t divisor) {
  pass_dense(call, source->data, 3, sizes);
  PASS(call, out->data, sizes[0], sizes[2]);
  pass_words(call, WORDS(reduction, divisor));
  launch(call, "reduce", TF_FLOAT);
}

// Reduces the marked axes into `out`, which is not empty: one run of neighbours at a time, from the innermost on.
static void reduce(Call *call, int64_t reduction, const Tensor *x, const bool *is_reduced, bool averages,
                   const Tensor *out) {
  Tensor source = widened(call, x), result = float_room(call, out), partial;
  const int64_t *sizes = x->shape.sizes;
  int64_t terms = x->count / out->count, outer = 1, n = terms, inner = terms > 1 ? 1 : out->count;
  for (int end = x->shape.rank; terms > 1; source = partial) {
    while (!is_reduced[end - 1] || sizes[end - 1] == 1) inner *= sizes[--end];
    for (n = 1; end && (is_reduced[end - 1] || sizes[end - 1] == 1);) n *= sizes[--end];
    outer = product(&x->shape, 0, end);
    if (outer * inner == out->count) break;
    allocate_temporary(call, TF_FLOAT, &(Shape){2, {outer, inner}}, &partial);
    launch_reduce(call, reduction, &partial, &source, (int64_t[]){outer, n, inner}, 1);
  }
  launch_reduce(call, reduction, &result, &source, (int64_t[]){outer, n, inner}, averages ? terms : 1);
  store(call, out, &result);
}

static void reduce_axes(Call *call, bool averages) {
  Tensor x = input(call, 0), axes = host_input(call, 1), out;
  bool is_reduced[MAX_RANK] = {};
  for (int64_t each = 0; each < axes.count && is_fine(call); each++) {
    int axis = axis_within(call, integer_at(&axes, each), x.shape.rank);
    if (is_reduced[axis]) refuse(call, "axis %d is named twice; it should be reduced once", axis);
    is_reduced[axis] = true;
  }
  Shape shape = {};
  for (int axis = 0; axis < x.shape.rank; axis++)
    if (!is_reduced[axis] || attribute(call, 0)) add_axis(call, &shape, is_reduced[axis] ? 1 : x.shape.sizes[axis]);
  if (allocate_output(call, 0, &shape, &out)) reduce(call, call->node->op->variant, &x, is_reduced, averages, &out);
}

FAMILY(reduce) { reduce_axes(call, false); }
FAMILY(mean) { reduce_axes(call, true); }

FAMILY(bias_gradient) {
  Tensor x = input(call, 0), out;
  if (x.shape.rank < 2)
    return refuse(call, "the input has shape %s; it should have at least 2 axes", shown(&x.shape).text);
  int channels = attribute(call, 0) ? 1 : x.shape.rank - 1;
  bool is_reduced[MAX_RANK];
  for (int axis = 0; axis < x.shape.rank; axis++) is_reduced[axis] = axis != channels;
  if (allocate_output(call, 0, &(Shape){1, {x.shape.sizes[channels]}}, &out))
    reduce(call, variant_of("Sum"), &x, is_reduced, false, &out);
}

FAMILY(find_extreme) {
  Tensor x = input(call, 0), out, places;
  int rank = x.shape.rank, axis = axis_within(call, host_scalar(call, 1, "dimension"), rank);
  if (!x.shape.sizes[axis])
    refuse(call, "the input has shape %s; axis %d should not be empty", shown(&x.shape).text, axis);
  Shape shape = {};
  add_axes(call, &shape, &x.shape, 0, axis);
  add_axes(call, &shape, &x.shape, axis + 1, rank);
  if (!allocate_output(call, 0, &shape, &out)) return;
  if (out.dtype == TF_INT64) places = out;
  else allocate_temporary(call, TF_INT64, &shape, &places);
  char *values = widened(call, &x).data;
  PASS(call, values, product(&x.shape, 0, axis), x.shape.sizes[axis], product(&x.shape, axis + 1, rank));
  PASS(call, places.data, places.count);
  int64_t limit = x.dtype == TF_HALF ? 0x477FE000 : x.dtype == TF_BFLOAT16 ? 0x7F7F0000 : 0x7F7FFFFF;
  pass_words(call, WORDS(call->node->op->variant, limit));
  launch(call, "find_extreme", TF_FLOAT);
  store(call, &out, &places);
}

static void softmax(Call *call, const Tensor *out, const Tensor *logits, bool takes_log) {
  int64_t classes = size_from_end(&out->shape, 1);
  if (!out->count) return;
  PASS(call, logits->data, out->count / classes, classes);
  PASS(call, out->data, out->count / classes, classes);
  pass_integer(call, takes_log);
  launch(call, "softmax", out->dtype);
}

FAMILY(softmax) {
  Tensor logits = input(call, 0), out;
  if (!logits.shape.rank) return refuse(call, "logits is a scalar; it should have at least 1 axis");
  if (allocate_output(call, 0, &logits.shape, &out)) softmax(call, &out, &logits, call->node->op->variant);
}

// The two losses give the loss of each row, and its gradient.

FAMILY(cross_entropy) {
  Tensor logits = input(call, 0), labels = input(call, 1), loss, gradient, whole, terms;
  Shape shape = logits.shape;
  if (!broadcast(&shape, &labels.shape) || shape.rank != 2)
    return refuse(call, "logits has shape %s and labels has %s; they should broadcast to a matrix",
                  shown(&logits.shape).text, shown(&labels.shape).text);
  allocate_output(call, 1, &shape, &gradient);
  if (!allocate_output(call, 0, &(Shape){1, {shape.sizes[0]}}, &loss)) return;
  allocate_temporary(call, TF_FLOAT, &shape, &terms);
  if (is_same(&shape, &logits.shape)) whole = widened(call, &logits);
  else if (allocate_temporary(call, TF_FLOAT, &shape, &whole)) store(call, &whole, &logits);
  softmax(call, &terms, &whole, true);
  apply(call, "Mul", &terms, &terms, &labels);
  reduce(call, variant_of("Sum"), &terms, (bool[]){false, true}, false, &loss);
  apply(call, "Neg", &loss, &loss, NULL);
  softmax(call, &terms, &whole, false);
  apply(call, "Sub", &gradient, &terms, &labels);
}

FAMILY(sparse_cross_entropy) {
  Tensor logits = input(call, 0), labels = host_input(call, 1), loss, gradient, chosen;
  int64_t classes = size_from_end(&logits.shape, 1);
  if (logits.shape.rank != 2 || !classes || labels.shape.rank != 1 || labels.count != logits.shape.sizes[0])
    return refuse(call,
                  "logits has shape %s and labels has %s; they should be [N, classes] and [N], with a class or more",
                  shown(&logits.shape).text, shown(&labels.shape).text);
  require_indices(call, &labels, 0, classes);
  allocate_output(call, 1, &logits.shape, &gradient);
  if (!allocate_output(call, 0, &labels.shape, &loss) || !allocate_temporary(call, TF_FLOAT, &labels.shape, &chosen))
    return;
  Tensor whole = widened(call, &logits), terms = float_room(call, &gradient);
  softmax(call, &terms, &whole, true);
  move_chosen(call, "GatherV2", &terms, &chosen, &labels, classes, 1);
  apply(call, "Neg", &loss, &chosen, NULL);
  softmax(call, &terms, &whole, false);
  fill(call, &chosen, 1);
  move_chosen(call, "ResourceScatterSub", &terms, &chosen, &labels, classes, 1);
  store(call, &gradient, &terms);
}
