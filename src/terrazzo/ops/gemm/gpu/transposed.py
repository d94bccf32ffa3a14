"""The backward GEMM `x @ w` on GPUs, for x of [M, N] and w of [N, K]. It dequantises w in registers."""

import terrazzo as tz
from terrazzo.ops.decoders import code_values
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix
from terrazzo.ops.packing import SQUARE

BLOCK_M, BLOCK_N = 64, 32
# Products are summed apart over this much of N, which keeps rounding errors small.
_PROMOTION_INTERVAL = 256


@tz.function
def _load_codes(w: Matrix, n0: tz.Index, k_block: tz.Index) -> tz.Tile:
    """Load a row-major tile of w's codes, undoing any pre-shuffle."""
    width = BLOCK_K // w.codes_per_element()
    if w.packing is None:
        return w.data[tz.span(n0, BLOCK_N), tz.span(k_block * width, width)]
    panels = w.data[
        tz.span(n0 // SQUARE, BLOCK_N // SQUARE), tz.span(k_block * width * SQUARE, width * SQUARE)
    ]
    squares = panels.reshape(BLOCK_N // SQUARE, width // SQUARE, SQUARE, SQUARE)
    return tz.transpose(squares, (0, 2, 1, 3)).reshape(BLOCK_N, width)


@tz.function
def _load_groups(w: Matrix, table: tz.Tensor, n0: tz.Index, k_block: tz.Index) -> tz.Tile:
    """Load a tile's scales or offsets, as [BLOCK_N, groups, 1]."""
    (height, width), groups, n = w.scale_block(), BLOCK_K // w.group_size(), tz.span(n0, BLOCK_N)
    rows = n if height == 1 else n * 0 if height is None else n // height
    return table[rows, tz.span(0 if width is None else k_block * groups, groups)].to(tz.float32)[:, :, None]


@tz.function
def _dequantize(w: Matrix, n0: tz.Index, k_block: tz.Index) -> tz.Tile:
    values = code_values(_load_codes(w, n0, k_block), w.element())
    if w.scheme is None:
        return values
    groups = values.reshape(BLOCK_N, BLOCK_K // w.group_size(), w.group_size())
    scales = _load_groups(w, w.scale, n0, k_block)
    if w.has_tensor_scale():
        scales *= w.tensor_scale_tile(n0, BLOCK_N)[:, None, None]
    groups *= scales
    if w.has_offset():
        groups += _load_groups(w, w.extra, n0, k_block)
    return groups.reshape(BLOCK_N, BLOCK_K)


@tz.kernel
def gemm_nn_kernel(x: tz.Tensor, w: Matrix, out: tz.Tensor) -> None:
    if x.ndim == 3:
        x, w, out = x[tz.program_id(2)], w.member(tz.program_id(2)), out[tz.program_id(2)]
    m, k_block = tz.span(tz.program_id(0) * BLOCK_M, BLOCK_M), tz.program_id(1)
    dtype = tz.bfloat16 if x.dtype is out.dtype is tz.bfloat16 else tz.float32
    acc = tz.zeros((BLOCK_M, BLOCK_K))
    for start in range(0, w.rows, _PROMOTION_INTERVAL):
        partial = tz.zeros((BLOCK_M, BLOCK_K))
        for n0 in range(start, min(start + _PROMOTION_INTERVAL, w.rows), BLOCK_N):
            a = x[m, tz.span(n0, BLOCK_N)].to(dtype)
            partial = tz.dot(a, _dequantize(w, n0, k_block).to(dtype), partial)
        acc += partial
    out[m, tz.span(k_block * BLOCK_K, BLOCK_K)] = acc


@tz.function
def gemm_nn(x: tz.Tensor, w: Matrix, out: tz.Tensor) -> None:
    """Launch `out = x @ w`. All three may have a batch axis."""
    count = x.shape[0] if x.ndim == 3 else 1
    gemm_nn_kernel[tz.cdiv(x.shape[-2], BLOCK_M), tz.cdiv(w.K, BLOCK_K), count](x, w, out)
