// MatMul, BatchMatMulV2 and TerrazzoLinear: shapes, broadcasting, and calls of kernels/products.py.
#include "calls.h"

// ops.h names these as only C++ may.
typedef struct TF_DimensionHandle TF_DimensionHandle;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_ShapeHandle TF_ShapeHandle;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;
#include "tensorflow/c/ops.h"

// Of a scale's block, and of the padding of K.
#define BLOCK 128
// One launch copies this many elements of A into workspace, or as many rows as amortise a pass over B.
#define STAGED_ELEMENTS (1 << 22)
#define MIN_STAGED_ROWS 288

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t blocks(int64_t size) { return size / BLOCK + (size % BLOCK != 0); }

// A leading axis, with the distances between its matrices in elements. A broadcast operand's is 0.
typedef struct {
  int64_t size, a_step, b_step, out_step;
} Axis;

typedef struct {
  int64_t m, n, k, item_bytes;
  bool transpose_a, transpose_b;
  int axis_count;
  Axis axes[MAX_RANK];  // the innermost first
} Product;

static void launch_stack(Call *call, const Product *p, int64_t members, int64_t m, char *a, char *b, char *out) {
  const Axis *stack = &p->axes[0];
  int64_t a_sizes[] = {members, p->transpose_a ? p->k : m, p->transpose_a ? m : p->k};
  pass_strided(call, a, 3, a_sizes, (int64_t[]){stack->a_step, p->transpose_a ? p->m : p->k, 1});
  pass_integer(call, p->transpose_a);
  PASS(call, b, (members - 1) * stack->b_step + p->n * p->k);
  pass_integer(call, stack->b_step);
  pass_strided(call, out, 3, (int64_t[]){members, m, p->n}, (int64_t[]){stack->out_step, p->n, 1});
  launch_with_workspace(call, p->transpose_b ? "matmul_nk" : "matmul_kn");
}

static void launch_axis(Call *call, const Product *p, int level, char *a, char *b, char *out) {
  const Axis *axis = &p->axes[level];
  int64_t rows = STAGED_ELEMENTS / (blocks(p->k) * BLOCK), bytes = p->item_bytes;
  rows = rows < MIN_STAGED_ROWS ? MIN_STAGED_ROWS : rows;
  int64_t together = level || p->m > rows ? 1 : rows / p->m;
  for (int64_t at = 0; at < axis->size && is_fine(call); at += together) {
    char *own_a = a + at * axis->a_step * bytes, *own_b = b + at * axis->b_step * bytes;
    char *own_out = out + at * axis->out_step * bytes;
    if (level) {
      launch_axis(call, p, level - 1, own_a, own_b, own_out);
      continue;
    }
    for (int64_t top = 0; top < p->m; top += rows)
      launch_stack(call, p, least(together, axis->size - at), least(rows, p->m - top),
                   own_a + top * (p->transpose_a ? 1 : p->k) * bytes, own_b, own_out + top * p->n * bytes);
  }
}

// Joins the leading axes wherever it can, so that there are few launches.
static void find_axes(Product *p, const Shape *a, const Shape *b, const Shape *out) {
  int64_t a_step = p->m * p->k, b_step = p->n * p->k, out_step = p->m * p->n;
  for (int place = 3; place <= out->rank; place++) {
    int64_t a_size = size_from_end(a, place), b_size = size_from_end(b, place);
    Axis axis = {size_from_end(out, place), a_size > 1 ? a_step : 0, b_size > 1 ? b_step : 0, out_step};
    Axis *inner = p->axis_count ? &p->axes[p->axis_count - 1] : NULL;
    if (!inner && b_size == 1 && !p->transpose_a)
      p->m *= axis.size;
    else if (inner && axis.a_step == inner->a_step * inner->size && axis.b_step == inner->b_step * inner->size)
      inner->size *= axis.size;
    else if (axis.size > 1)
      p->axes[p->axis_count++] = axis;
    a_step *= a_size, b_step *= b_size, out_step *= axis.size;
  }
  if (!p->axis_count) p->axes[p->axis_count++] = (Axis){1};
}

static void multiply(Call *call, bool is_batched) {
  Tensor a = input(call, 0), b = input(call, 1), out;
  Shape shape = {a.shape.rank > b.shape.rank ? a.shape.rank : b.shape.rank};
  if (a.shape.rank < 2 || b.shape.rank < 2 || (shape.rank > 2 && !is_batched))
    return refuse(call, "a has shape %s and b has %s; each should have %s2 axes", shown(&a.shape).text,
                  shown(&b.shape).text, is_batched ? "at least " : "");
  bool transpose_a = attribute(call, 0), transpose_b = attribute(call, 1);
  int64_t m = size_from_end(&a.shape, 2 - transpose_a), k = size_from_end(&a.shape, 1 + transpose_a);
  int64_t n = size_from_end(&b.shape, 1 + transpose_b), b_depth = size_from_end(&b.shape, 2 - transpose_b);
  if (k != b_depth)
    return refuse(call, "a has shape %s and b has %s; the sizes that are summed over, %" PRId64 " and %" PRId64
                  ", should be equal", shown(&a.shape).text, shown(&b.shape).text, k, b_depth);
  for (int place = 3; place <= shape.rank; place++) {
    int64_t a_size = size_from_end(&a.shape, place), b_size = size_from_end(&b.shape, place);
    if (a_size != b_size && a_size != 1 && b_size != 1)
      return refuse(call, "a has shape %s and b has %s; their leading axes should broadcast",
                    shown(&a.shape).text, shown(&b.shape).text);
    shape.sizes[shape.rank - place] = a_size == 1 ? b_size : a_size;
  }
  shape.sizes[shape.rank - 2] = m, shape.sizes[shape.rank - 1] = n;
  if (!allocate_output(call, 0, &shape, &out)) return;
  int64_t item_bytes = TF_DataTypeSize(out.dtype);
  if (!k) return fill(call, &out, 0);

  // A vector lies the same way in either layout, and is quickest along K.
  Product p = {m, n, k, item_bytes, transpose_a && m > 1, transpose_b || n == 1};
  find_axes(&p, &a.shape, &b.shape, &shape);
  launch_axis(call, &p, p.axis_count - 1, a.data, b.data, out.data);
}

FAMILY(matmul) { multiply(call, false); }
FAMILY(batch_matmul) { multiply(call, true); }

FAMILY(linear) {
  Tensor x = input(call, 0), codes = input(call, 1), scale = input(call, 2), out;
  if (codes.shape.rank != 2)
    return refuse(call, "w has shape %s; it should be a matrix, [N, K]", shown(&codes.shape).text);
  int64_t n = codes.shape.sizes[0], k = codes.shape.sizes[1];
  if (!x.shape.rank || size_from_end(&x.shape, 1) != k)
    return refuse(call, "x has shape %s; for w of shape %s it should be [..., %" PRId64 "]",
                  shown(&x.shape).text, shown(&codes.shape).text, k);
  Shape scales = {2, {blocks(n), blocks(k)}}, shape = x.shape;
  if (scale.shape.rank != 2 || scale.shape.sizes[0] != blocks(n) || scale.shape.sizes[1] != blocks(k))
    return refuse(call, "the scale has shape %s; for w of shape %s it should be %s", shown(&scale.shape).text,
                  shown(&codes.shape).text, shown(&scales).text);
  int biases = TF_NumInputs(call->context) - 3;
  if (biases > 1) return refuse(call, "there are %d biases; there should be one or none", biases);
  Tensor bias = biases ? input(call, 3) : (Tensor){};
  if (biases && (bias.shape.rank != 1 || bias.count != n))
    return refuse(call, "bias has shape %s; it should be [%" PRId64 "]", shown(&bias.shape).text, n);
  shape.sizes[shape.rank - 1] = n;
  if (!allocate_output(call, 0, &shape, &out)) return;

  static float zero;  // in either dtype; with a stride of 0, it saves compiling a program without a bias
  PASS(call, x.data, out.count / n, k);
  PASS(call, codes.data, n, k);
  PASS(call, scale.data, blocks(n), blocks(k));
  pass_strided(call, biases ? bias.data : (char *)&zero, 1, &n, (int64_t[]){biases});
  PASS(call, out.data, out.count / n, n);
  launch_with_workspace(call, "linear");
}

// `tf.load_op_library` makes Python functions for the ops that a library defines while it loads.
__attribute__((constructor)) static void define_linear(void) {
  TF_OpDefinitionBuilder *op = TF_NewOpDefinitionBuilder("TerrazzoLinear");
  TF_OpDefinitionBuilderAddAttr(op, "T: {float, bfloat16}");
  TF_OpDefinitionBuilderAddAttr(op, "biases: int >= 0");
  TF_OpDefinitionBuilderAddInput(op, "x: T");
  TF_OpDefinitionBuilderAddInput(op, "codes: uint8");
  TF_OpDefinitionBuilderAddInput(op, "scale: float");
  TF_OpDefinitionBuilderAddInput(op, "bias: biases * T");
  TF_OpDefinitionBuilderAddOutput(op, "y: T");
  // fp8.py sets the shape: in some versions, a shape function in C can read only its first input.
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_Status *status = TF_NewStatus();
  TF_RegisterOpDefinition(op, status);
  TF_DeleteStatus(status);
}
