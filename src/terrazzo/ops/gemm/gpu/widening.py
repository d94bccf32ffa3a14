"""Converts activations to a 16-bit MMA type ahead of a GEMM whose matrix unit reads them from memory."""

import terrazzo as tz
from terrazzo.ops.gemm.gpu.mainloop import OperandTile
from terrazzo.ops.gemm.operands import BLOCK_K, Matrix

_ROWS = 32


@tz.kernel
def widen_rows(x: Matrix, wide: tz.Tensor, k_run: tz.Const[int]) -> None:
    """Decode one K block of some rows, with any fine scales."""
    rows, k_block = OperandTile(x, tz.program_id(0) * _ROWS, _ROWS, True, k_run), tz.program_id(1)
    m, width = tz.span(rows.first, _ROWS), BLOCK_K // x.codes_per_element()
    scales = rows.load_scales(k_block)[0] if x.has_fine_scales() else None
    values = rows.decode(x.data[m, tz.span(k_block * width, width)], scales, wide.dtype)
    wide[m, tz.span(k_block * BLOCK_K, BLOCK_K)] = values


@tz.function
def allocate_wide(x: Matrix, dtype: tz.DType) -> Matrix:
    """In a program: an operand for `widen` to fill. It keeps the scales that apply to sums."""
    data = tz.workspace((x.rows, tz.cdiv(x.K, BLOCK_K) * BLOCK_K), dtype)
    scale, scheme = (None, None) if x.has_fine_scales() else (x.scale, x.scheme)
    return Matrix(data, scale, scheme, None, x.rows, x.K, x.extra)


@tz.function
def widen(x: Matrix, wide: Matrix, k_run: int) -> None:
    """Launch the conversion, into the order along K that `OperandTile.k_run` describes."""
    widen_rows[tz.cdiv(x.rows, _ROWS), tz.cdiv(x.K, BLOCK_K)](x, wide.data, k_run)
