"""Converts activations to a 16-bit MMA type ahead of a GEMM whose matrix unit reads them from memory."""

import terrazzo as tz
from terrazzo.ops.gemm.gpu.mainloop import OperandTile
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix

WIDENED_ROWS = 32


@tz.function
def widen_tile(x: Matrix, wide: tz.Tensor, k_run: int) -> None:
    """Decode this workgroup's rows and K block, with any fine scales, in the order that `k_run` gives."""
    m, k_block = tz.span(tz.program_id(0) * WIDENED_ROWS, WIDENED_ROWS), tz.program_id(1)
    rows, width = OperandTile(x, m.start, WIDENED_ROWS, True, k_run), BLOCK_K // x.codes_per_element()
    scales = rows.load_scales(k_block)[0] if x.has_fine_scales() else None
    values = rows.decode(x.data[m, tz.span(k_block * width, width)], scales, wide.dtype)
    wide[m, tz.span(k_block * BLOCK_K, BLOCK_K)] = values


@tz.kernel
def widen_rows(x: Matrix, wide: tz.Tensor, k_run: tz.Const[int]) -> None:
    if wide.ndim == 3:
        x, wide = x.member(tz.program_id(2)), wide[tz.program_id(2)]
    widen_tile(x, wide, k_run)


@tz.function
def widening_grid(x: Matrix) -> tuple[tz.Index, ...]:
    return tz.cdiv(x.rows, WIDENED_ROWS), tz.cdiv(x.K, BLOCK_K), *x.data.shape[:-2]


@tz.function
def allocate_wide(x: Matrix, dtype: tz.DType) -> Matrix:
    """In a program: an operand for `widen_tile` to fill. It keeps the scales that apply to sums."""
    data = tz.workspace((*x.data.shape[:-1], tz.cdiv(x.K, BLOCK_K) * BLOCK_K), dtype)
    scale, scheme = (None, None) if x.has_fine_scales() else (x.scale, x.scheme)
    return Matrix(data, scale, scheme, None, x.rows, x.K, x.extra)
