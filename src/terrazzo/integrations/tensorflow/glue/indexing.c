// Gathers and scatters: their shape rules, and the jobs of `move_rows` in kernels/movement.py.
//
// Indices are in host memory, so a bad one is an error of the op itself, as on the CPU.
#include "calls.h"

static void begin_rows(Call *call, int64_t mode, const Tensor *table, const Tensor *dense, const int64_t sizes[5]) {
  pass_words(call, WORDS(mode, (intptr_t)table->data, (intptr_t)dense->data, TF_DataTypeSize(table->dtype)));
  pass_words(call, 5, sizes);
}

void require_indices(Call *call, const Tensor *indices, int64_t lowest, int64_t limit) {
  for (int64_t each = 0; each < indices->count; each++)
    if (integer_at(indices, each) < lowest || integer_at(indices, each) >= limit)
      return refuse(call, "index number %" PRId64 " is %" PRId64 ", which is not in [0, %" PRId64 ")", each,
                    integer_at(indices, each), limit);
}

static void move_rows(Call *call, int64_t mode, const Tensor *table, const Tensor *dense, const int64_t sizes[5],
                      const Tensor *indices) {
  if (!dense->count || !is_fine(call)) return;
  begin_rows(call, mode, table, dense, sizes);
  for (int64_t each = 0; each < indices->count; each++) pass_integer(call, integer_at(indices, each));
  launch_job(call, "move_rows", TF_UINT8);
}

void move_chosen(Call *call, const char *op, const Tensor *table, const Tensor *dense, const Tensor *indices,
                 int64_t choices, int64_t inner) {
  if (!dense->count || !is_fine(call)) return;
  begin_rows(call, variant_of(op), table, dense, (int64_t[]){1, 1, table->count, indices->count, 1});
  for (int64_t each = 0; each < indices->count; each++) {
    int64_t index = integer_at(indices, each);
    pass_integer(call, index < 0 || index >= choices ? -1 : (each / inner * choices + index) * inner + each % inner);
  }
  launch_job(call, "move_rows", TF_UINT8);
}

// ResourceGather has no axis: it takes the first after the batch axes.
FAMILY(gather) {
  Tensor table = input(call, 0), indices = host_input(call, 1), out;
  int64_t batch_axes = attribute(call, 0) + (attribute(call, 0) < 0 ? indices.shape.rank : 0);
  int64_t given = TF_NumInputs(call->context) > 2 ? host_scalar(call, 2, "axis") : batch_axes;
  int rank = table.shape.rank, axis = axis_within(call, given, rank);
  if (batch_axes < 0 || batch_axes > indices.shape.rank || batch_axes > axis ||
      memcmp(table.shape.sizes, indices.shape.sizes, batch_axes * sizeof(int64_t)))
    return refuse(call, "params has shape %s and indices has %s; their %" PRId64 " batch axes should be equal, "
                  "and come before axis %d", shown(&table.shape).text, shown(&indices.shape).text, batch_axes, axis);
  Shape shape = {};
  add_axes(call, &shape, &table.shape, 0, axis);
  add_axes(call, &shape, &indices.shape, batch_axes, indices.shape.rank);
  add_axes(call, &shape, &table.shape, axis + 1, rank);
  if (!allocate_output(call, 0, &shape, &out)) return;
  int64_t sizes[] = {product(&table.shape, 0, batch_axes), product(&table.shape, batch_axes, axis),
                     table.shape.sizes[axis], product(&indices.shape, batch_axes, indices.shape.rank),
                     product(&table.shape, axis + 1, rank)};
  require_indices(call, &indices, 0, table.shape.sizes[axis]);
  move_rows(call, call->node->op->variant, &table, &out, sizes, &indices);
}

// Modes that are not negative do arithmetic, which is in float32.
static void scatter(Call *call, const Tensor *table, const Tensor *indices, const Tensor *updates) {
  int64_t mode = call->node->op->variant;
  int64_t sizes[] = {1, 1, table->shape.sizes[0], indices->count, product(&table->shape, 1, table->shape.rank)};
  Tensor result = mode < 0 ? *table : widened(call, table), rows = mode < 0 ? *updates : widened(call, updates);
  move_rows(call, mode, &result, &rows, sizes, indices);
  store(call, table, &result);
}

FAMILY(scatter) {
  Tensor variable = input(call, 0), indices = host_input(call, 1), updates = input(call, 2), rows = updates;
  if (!variable.shape.rank) return refuse(call, "the variable is a scalar; it should have at least 1 axis");
  Shape shape = indices.shape;
  add_axes(call, &shape, &variable.shape, 1, variable.shape.rank);
  if (updates.shape.rank && !is_same(&updates.shape, &shape))
    refuse(call, "updates has shape %s; it should be %s, or a scalar", shown(&updates.shape).text, shown(&shape).text);
  require_indices(call, &indices, 0, variable.shape.sizes[0]);
  if (!updates.shape.rank && allocate_temporary(call, updates.dtype, &shape, &rows)) spread(call, &rows, &updates);
  scatter(call, &variable, &indices, &rows);
}

// Rows with a negative segment are dropped.
FAMILY(segment_sum) {
  Tensor rows = input(call, 0), segments = host_input(call, 1), out;
  Shape shape = {1, {host_scalar(call, 2, "num_segments")}}, leading = rows.shape;
  leading.rank = segments.shape.rank;
  if (rows.shape.rank < segments.shape.rank || !is_same(&leading, &segments.shape))
    return refuse(call, "data has shape %s; it should start with that of segment_ids, %s", shown(&rows.shape).text,
                  shown(&segments.shape).text);
  add_axes(call, &shape, &rows.shape, segments.shape.rank, rows.shape.rank);
  if (rows.count) require_indices(call, &segments, INT64_MIN, shape.sizes[0]);
  if (!allocate_output(call, 0, &shape, &out)) return;
  fill(call, &out, 0);
  scatter(call, &out, &segments, &rows);
}

// An index outside the depth leaves every choice off.
FAMILY(one_hot) {
  Tensor indices = host_input(call, 0), on = input(call, 2), off = input(call, 3), out, ons;
  int64_t depth = host_scalar(call, 1, "depth"), given = attribute(call, 0);
  int rank = indices.shape.rank, axis = axis_within(call, given, rank + 1);
  if (given < -1) refuse(call, "axis is %" PRId64 "; it should be -1 or more", given);
  if (on.shape.rank || off.shape.rank) refuse(call, "on_value and off_value should be scalars");
  Shape shape = {};
  add_axes(call, &shape, &indices.shape, 0, axis);
  add_axis(call, &shape, depth);
  add_axes(call, &shape, &indices.shape, axis, rank);
  if (!allocate_output(call, 0, &shape, &out) || !allocate_temporary(call, on.dtype, &indices.shape, &ons)) return;
  spread(call, &out, &off);
  spread(call, &ons, &on);
  move_chosen(call, "ResourceScatterUpdate", &out, &ons, &indices, depth, product(&indices.shape, axis, rank));
}
