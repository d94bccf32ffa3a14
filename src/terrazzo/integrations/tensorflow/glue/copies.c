// Ops that copy from one strided view to another: their shape rules, and the jobs of `copy` in kernels/movement.py.
#include "calls.h"

// Strides are in elements, and wrap like the sizes of an empty tensor.
typedef struct {
  char *data;
  int64_t width;
  Shape shape;
  uint64_t strides[MAX_RANK];
} View;

static View view_of(const Tensor *tensor) {
  View view = {tensor->data, TF_DataTypeSize(tensor->dtype), tensor->shape};
  uint64_t stride = 1;
  for (int axis = view.shape.rank - 1; axis >= 0; stride *= view.shape.sizes[axis--]) view.strides[axis] = stride;
  return view;
}

static View *narrow(View *view, int axis, int64_t start, int64_t size, int64_t step) {
  view->data = (char *)((uintptr_t)view->data + start * view->strides[axis] * view->width);
  view->shape.sizes[axis] = size, view->strides[axis] *= step;
  return view;
}

typedef struct {
  int64_t size, to_stride, from_stride;
} Axis;

// The axes of a copy that is not empty, the innermost first.
typedef struct {
  int rank;
  Axis axes[64];
} Plan;

static void add_outer_axis(Plan *plan, Axis axis) {
  Axis *inner = plan->rank ? &plan->axes[plan->rank - 1] : NULL;
  if (inner && axis.to_stride == inner->to_stride * inner->size && axis.from_stride == inner->from_stride * inner->size)
    inner->size *= axis.size;
  else if (axis.size > 1)
    plan->axes[plan->rank++] = axis;
}

static void launch_copy(Call *call, const View *to, const View *from, Plan *plan) {
  while (plan->rank < 2) plan->axes[plan->rank++] = (Axis){1};
  int64_t elements = 1;
  for (Axis *axis = plan->axes; axis < plan->axes + plan->rank; axis++) {
    elements *= axis->size;
    // The kernel goes in blocks of the first two axes, so a transpose reads whole cache lines too.
    if (axis > plan->axes + 1 && axis->from_stride == 1 && plan->axes->from_stride > 1) {
      Axis second = plan->axes[1];
      plan->axes[1] = *axis, *axis = second;
    }
  }
  pass_words(call, WORDS((intptr_t)to->data, (intptr_t)from->data, to->width, plan->rank, elements));
  pass_words(call, 3 * plan->rank, &plan->axes->size);
  launch_job(call, "copy", TF_UINT8);
}

// The views have one shape.
static void copy_view(Call *call, const View *to, const View *from) {
  if (!is_fine(call) || !product(&to->shape, 0, to->shape.rank)) return;
  Plan plan = {};
  for (int axis = to->shape.rank - 1; axis >= 0; axis--)
    add_outer_axis(&plan, (Axis){to->shape.sizes[axis], to->strides[axis], from->strides[axis]});
  launch_copy(call, to, from, &plan);
}

// Copies between a view and dense memory that has as many elements.
static void copy_out(Call *call, const Tensor *dense, const View *from) {
  View to = view_of(&(Tensor){dense->data, dense->dtype, .shape = from->shape});
  copy_view(call, &to, from);
}

static void copy_in(Call *call, const View *to, const Tensor *dense) {
  View from = view_of(&(Tensor){dense->data, dense->dtype, .shape = to->shape});
  copy_view(call, to, &from);
}

static void output_view(Call *call, int index, const Shape *shape, const View *from) {
  Tensor out;
  if (allocate_output(call, index, shape, &out)) copy_out(call, &out, from);
}

void copy_tensor(Call *call, const Tensor *to, const Tensor *from) {
  View view = view_of(from);
  copy_out(call, to, &view);
}

void spread(Call *call, const Tensor *to, const Tensor *from) {
  View own = view_of(from), view = {own.data, own.width, to->shape};
  for (int place = 1; place <= view.shape.rank; place++)
    if (size_from_end(&own.shape, place) > 1)
      view.strides[view.shape.rank - place] = own.strides[own.shape.rank - place];
  copy_out(call, to, &view);
}

// Repeating

FAMILY(fill) {
  Shape shape = host_vector(call, 0, "dims", -1);
  Tensor value = input(call, 1), out;
  if (value.count != 1 || value.shape.rank > 1)
    refuse(call, "value has shape %s; it should be a scalar", shown(&value.shape).text);
  if (allocate_output(call, 0, &shape, &out)) spread(call, &out, &value);
}

FAMILY(broadcast_to) {
  Tensor x = input(call, 0), out;
  Shape shape = host_vector(call, 1, "shape", -1), common = shape;
  if (!broadcast(&common, &x.shape) || !is_same(&common, &shape))
    refuse(call, "the input has shape %s; it should broadcast to %s", shown(&x.shape).text, shown(&shape).text);
  if (allocate_output(call, 0, &shape, &out)) spread(call, &out, &x);
}

FAMILY(tile) {
  Tensor x = input(call, 0), out;
  Shape multiples = host_vector(call, 1, "multiples", x.shape.rank), shape = x.shape;
  for (int axis = 0; axis < multiples.rank; axis++)
    if (multiples.sizes[axis] < 0 ||
        __builtin_mul_overflow(shape.sizes[axis], multiples.sizes[axis], &shape.sizes[axis]))
      refuse(call, "multiples is %s, which is negative or too large", shown(&multiples).text);
  if (!allocate_output(call, 0, &shape, &out)) return;
  View to = view_of(&out), from = view_of(&x);
  Plan plan = {};
  for (int axis = shape.rank - 1; axis >= 0; axis--) {
    add_outer_axis(&plan, (Axis){x.shape.sizes[axis], to.strides[axis], from.strides[axis]});
    add_outer_axis(&plan, (Axis){multiples.sizes[axis], to.strides[axis] * x.shape.sizes[axis], 0});
  }
  launch_copy(call, &to, &from, &plan);
}

// Reordering

FAMILY(transpose) {
  Tensor x = input(call, 0);
  Shape order = host_vector(call, 1, "perm", x.shape.rank);
  View from = view_of(&x), turned = from;
  bool is_taken[MAX_RANK] = {};
  for (int axis = 0; axis < order.rank; axis++) {
    int source = axis_within(call, order.sizes[axis], order.rank);
    if (is_taken[source]) refuse(call, "perm is %s; it should name each axis once", shown(&order).text);
    is_taken[source] = true;
    turned.shape.sizes[axis] = from.shape.sizes[source], turned.strides[axis] = from.strides[source];
  }
  output_view(call, 0, &turned.shape, &turned);
}

FAMILY(reverse) {
  Tensor x = input(call, 0);
  Shape axes = host_vector(call, 1, "axis", -1);
  View from = view_of(&x);
  bool is_taken[MAX_RANK] = {};
  for (int each = 0; each < axes.rank && is_fine(call); each++) {
    int axis = axis_within(call, axes.sizes[each], x.shape.rank);
    if (is_taken[axis]) refuse(call, "axis is %s; it should name no axis twice", shown(&axes).text);
    is_taken[axis] = true;
    narrow(&from, axis, x.shape.sizes[axis] - 1, x.shape.sizes[axis], -1);
  }
  output_view(call, 0, &x.shape, &from);
}

// Between dtypes of different widths, the last axis holds the pieces of the wider.
FAMILY(bitcast) {
  Tensor x = input(call, 0), out;
  int64_t width = TF_DataTypeSize(x.dtype), new_width = TF_DataTypeSize(TF_ExpectedOutputDataType(call->context, 0));
  Shape shape = x.shape;
  if (width > new_width) add_axis(call, &shape, width / new_width);
  if (width < new_width && size_from_end(&shape, 1) != new_width / width)
    return refuse(call, "the input has shape %s; it should be [..., %" PRId64 "]", shown(&shape).text,
                  new_width / width);
  shape.rank -= width < new_width;
  if (allocate_output(call, 0, &shape, &out)) copy_tensor(call, &(Tensor){out.data, x.dtype}, &x);
}

// Slices

FAMILY(slice) {
  Tensor x = input(call, 0);
  Shape starts = host_vector(call, 1, "begin", x.shape.rank), sizes = host_vector(call, 2, "size", x.shape.rank);
  View from = view_of(&x);
  for (int axis = 0; axis < sizes.rank; axis++) {
    int64_t start = starts.sizes[axis], size = sizes.sizes[axis], whole = x.shape.sizes[axis];
    if (start < 0 || start > whole || size < -1 || size > whole - start)
      return refuse(call, "begin is %s and size is %s; they should lie within %s", shown(&starts).text,
                    shown(&sizes).text, shown(&x.shape).text);
    narrow(&from, axis, start, size < 0 ? whole - start : size, 1);
  }
  output_view(call, 0, &from.shape, &from);
}

// A bound of a slice, as Python clamps it.
static int64_t clamped(int64_t index, int64_t size, int64_t step) {
  int64_t lowest = step > 0 ? 0 : -1;
  index += index < 0 ? size : 0;
  return index < lowest ? lowest : index > size + lowest ? size + lowest : index;
}

// Narrows a view by inputs 1 to 3 and the five masks. Returns the shape, with new axes and without indexed ones.
static Shape take_strided_slice(Call *call, View *view) {
  enum { BEGIN, END, ELLIPSIS, NEW_AXIS, SHRINK, MOST_INDICES = 31 };
  Shape begins = host_vector(call, 1, "begin", -1), ends = host_vector(call, 2, "end", begins.rank);
  Shape steps = host_vector(call, 3, "strides", begins.rank), whole = view->shape, shape = {};
  uint32_t masks[MAX_ATTRIBUTES];
  for (int each = 0; each < MAX_ATTRIBUTES; each++) masks[each] = (int64_t)attribute(call, each);
  if (begins.rank > MOST_INDICES)
    refuse(call, "there are %d indices; there should be at most %d", begins.rank, MOST_INDICES);
  if (masks[ELLIPSIS] & (masks[ELLIPSIS] - 1)) refuse(call, "there should be at most one ellipsis");
  int axis = 0;
  for (int each = 0; each < begins.rank && is_fine(call); each++) {
    uint32_t bit = 1u << each;
    if (masks[ELLIPSIS] & bit) {
      int end = whole.rank;
      for (int later = each + 1; later < begins.rank; later++) end -= !(masks[NEW_AXIS] >> later & 1);
      while (axis < end) add_axis(call, &shape, whole.sizes[axis++]);
    } else if (masks[NEW_AXIS] & bit) {
      add_axis(call, &shape, 1);
    } else if (axis == whole.rank) {
      refuse(call, "there are too many indices for a tensor of shape %s", shown(&whole).text);
    } else {
      int64_t size = whole.sizes[axis], begin = begins.sizes[each], step = steps.sizes[each], count = 1;
      if (!step || (masks[SHRINK] & bit && step < 0))
        return refuse(call, "a stride should not be %" PRId64, step), shape;
      if (masks[SHRINK] & bit) {
        if (begin < -size || begin >= size)
          refuse(call, "slice index %" PRId64 " of dimension %d out of bounds: the shape is %s", begin, axis,
                 shown(&whole).text);
        begin += begin < 0 ? size : 0;
      } else {
        int64_t first = step > 0 ? -size : size, past = step > 0 ? size : -size - 1;
        begin = clamped(masks[BEGIN] & bit ? first : begin, size, step);
        int64_t span = clamped(masks[END] & bit ? past : ends.sizes[each], size, step) - begin;
        count = span && (span < 0) == (step < 0) ? span / step + (span % step != 0) : 0;
        add_axis(call, &shape, count);
      }
      narrow(view, axis++, begin, count, count > 1 ? step : 1);
    }
  }
  add_axes(call, &shape, &whole, axis, whole.rank);
  return shape;
}

FAMILY(strided_slice) {
  Tensor x = input(call, 0);
  View from = view_of(&x);
  Shape shape = take_strided_slice(call, &from);
  output_view(call, 0, &shape, &from);
}

FAMILY(strided_slice_gradient) {
  Shape whole = host_vector(call, 0, "shape", -1);
  Tensor gradient = input(call, 4), out;
  allocate_output(call, 0, &whole, &out);
  View to = view_of(&out);
  Shape shape = take_strided_slice(call, &to);
  if (!is_same(&shape, &gradient.shape))
    refuse(call, "dy has shape %s; it should be %s", shown(&gradient.shape).text, shown(&shape).text);
  fill(call, &out, 0);
  copy_in(call, &to, &gradient);
}

FAMILY(assign_slice) {
  Tensor variable = input(call, 0), value = input(call, 4), dense = value;
  View to = view_of(&variable);
  Shape shape = take_strided_slice(call, &to), common = shape;
  if (!broadcast(&common, &value.shape) || !is_same(&common, &shape))
    refuse(call, "the value has shape %s; it should broadcast to %s", shown(&value.shape).text, shown(&shape).text);
  if (!is_same(&shape, &value.shape) && allocate_temporary(call, value.dtype, &shape, &dense))
    spread(call, &dense, &value);
  copy_in(call, &to, &dense);
}

FAMILY(pad) {
  Tensor x = input(call, 0), paddings = host_input(call, 1), out;
  bool has_value = TF_NumInputs(call->context) > 2;
  Tensor value = has_value ? input(call, 2) : constant(0);
  Shape shape = x.shape;
  if (!is_same(&paddings.shape, &(Shape){2, {shape.rank, 2}}))
    return refuse(call, "paddings has shape %s; it should be [%d, 2]", shown(&paddings.shape).text, shape.rank);
  if (value.shape.rank) refuse(call, "constant_values has shape %s; it should be a scalar", shown(&value.shape).text);
  for (int each = 0; each < paddings.count; each++) {
    int64_t padding = integer_at(&paddings, each), *size = &shape.sizes[each / 2];
    if (padding < 0 || __builtin_add_overflow(*size, padding, size))
      refuse(call, "a padding is %" PRId64 ", which is negative or too large", padding);
  }
  if (!allocate_output(call, 0, &shape, &out)) return;
  apply(call, "Snapshot", &out, &value, NULL);
  View to = view_of(&out);
  for (int axis = 0; axis < shape.rank; axis++)
    narrow(&to, axis, integer_at(&paddings, 2 * axis), x.shape.sizes[axis], 1);
  copy_in(call, &to, &x);
}

// Joining and splitting

// The inputs go side by side along an axis of `shape`. With `is_new`, they lack that axis.
static void join(Call *call, int count, const Shape *shape, int axis, bool is_new) {
  Tensor out;
  if (!allocate_output(call, 0, shape, &out)) return;
  for (int64_t each = 0, start = 0; each < count && is_fine(call); each++) {
    Tensor part = input(call, each);
    View to = view_of(&out);
    copy_in(call, narrow(&to, axis, start, is_new ? 1 : part.shape.sizes[axis], 1), &part);
    start += to.shape.sizes[axis];
  }
}

FAMILY(concatenate) {
  int count = TF_NumInputs(call->context) - 1;
  Shape first = input(call, 0).shape, shape = first;
  int axis = axis_within(call, host_scalar(call, count, "axis"), first.rank);
  for (int each = 1; each < count && is_fine(call); each++) {
    Shape own = input(call, each).shape, matching = first;
    matching.sizes[axis] = own.sizes[axis];
    if (!is_same(&own, &matching) || __builtin_add_overflow(shape.sizes[axis], own.sizes[axis], &shape.sizes[axis]))
      refuse(call, "input 0 has shape %s and input %d has %s; they should differ only along axis %d",
             shown(&first).text, each, shown(&own).text, axis);
  }
  join(call, count, &shape, axis, false);
}

FAMILY(stack) {
  int count = TF_NumInputs(call->context);
  Shape first = input(call, 0).shape, shape = {};
  int axis = axis_within(call, attribute(call, 0), first.rank + 1);
  for (int each = 1; each < count; each++) {
    Tensor part = input(call, each);
    require_same(call, &first, &part.shape, each);
  }
  add_axes(call, &shape, &first, 0, axis);
  add_axis(call, &shape, count);
  add_axes(call, &shape, &first, axis, first.rank);
  join(call, count, &shape, axis, true);
}

FAMILY(unstack) {
  Tensor x = input(call, 0);
  int axis = axis_within(call, attribute(call, 0), x.shape.rank), count = TF_NumOutputs(call->context);
  if (x.shape.sizes[axis] != count)
    refuse(call, "the input has shape %s; axis %d should have size %d", shown(&x.shape).text, axis, count);
  Shape shape = {};
  add_axes(call, &shape, &x.shape, 0, axis);
  add_axes(call, &shape, &x.shape, axis + 1, x.shape.rank);
  for (int each = 0; each < count && is_fine(call); each++) {
    View from = view_of(&x);
    output_view(call, each, &shape, narrow(&from, axis, each, 1, 1));
  }
}

// Split has the inputs (axis, x), and makes equal parts. SplitV has (x, sizes, axis), and one size may be -1.
FAMILY(split) {
  bool has_sizes = TF_NumInputs(call->context) > 2;
  Tensor x = input(call, !has_sizes), sizes = host_input(call, has_sizes);
  int axis = axis_within(call, host_scalar(call, has_sizes ? 2 : 0, "the axis"), x.shape.rank);
  int count = TF_NumOutputs(call->context), unknown = 0;
  int64_t whole = x.shape.sizes[axis], rest = has_sizes ? whole : whole % count;
  if (has_sizes && (sizes.shape.rank != 1 || sizes.count != count))
    return refuse(call, "size_splits has shape %s; it should be [%d]", shown(&sizes.shape).text, count);
  for (int each = 0; has_sizes && each < count && rest >= 0; each++) {
    int64_t size = integer_at(&sizes, each);
    if (size == -1) unknown++;
    else rest = size < 0 ? -1 : rest - size;
  }
  if (rest < 0 || unknown > 1 || (rest && !unknown))
    refuse(call, "the input has shape %s; the %d parts should make up axis %d", shown(&x.shape).text, count, axis);
  for (int64_t each = 0, start = 0; each < count && is_fine(call); each++) {
    int64_t size = has_sizes ? integer_at(&sizes, each) : whole / count;
    View from = view_of(&x);
    output_view(call, each, &from.shape, narrow(&from, axis, start, size < 0 ? rest : size, 1));
    start += from.shape.sizes[axis];
  }
}
