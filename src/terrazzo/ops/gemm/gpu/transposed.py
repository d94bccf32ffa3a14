"""`x @ w` on every GPU. A workgroup owns a tile of the result, and decodes w in registers."""

from typing import Any

import terrazzo as tz
from terrazzo.ops.decoders import code_values
from terrazzo.ops.gemm.operands import DEPTH, Matrix
from terrazzo.ops.shuffling import SQUARE

_TOKENS, _ROWS = 64, 32
# Products are summed apart over this many rows, which keeps rounding errors small.
_SUMMED_ROWS = 256


@tz.function
def _codes(w: Matrix, first_row: Any, block: Any) -> Any:
    width = DEPTH // w.codes_per_element()
    if w.packing is None:
        return w.data[tz.span(first_row, _ROWS), tz.span(block * width, width)]
    bands = w.data[
        tz.span(first_row // SQUARE, _ROWS // SQUARE), tz.span(block * width * SQUARE, width * SQUARE)
    ]
    squares = bands.reshape(_ROWS // SQUARE, width // SQUARE, SQUARE, SQUARE)
    return tz.transpose(squares, (0, 2, 1, 3)).reshape(_ROWS, width)


@tz.function
def _by_group(w: Matrix, table: tz.Tensor, first_row: Any, block: Any) -> Any:
    """Scales or offsets, as [rows, groups, 1]."""
    (height, width), groups = w.scheme.block, DEPTH // w.group()  # type: ignore[union-attr]
    rows = tz.span(first_row, _ROWS)
    down = rows if height == 1 else rows * 0 if height is None else rows // height
    return table[down, tz.span(0 if width is None else block * groups, groups)].to(tz.float32)[:, :, None]


@tz.function
def _weights(w: Matrix, first_row: Any, block: Any) -> Any:
    values = code_values(_codes(w, first_row, block), w.element())
    if w.scheme is None:
        return values
    grouped = values.reshape(_ROWS, DEPTH // w.group(), w.group())
    scales = _by_group(w, w.scale, first_row, block)
    if w.has_tensor_scale():
        scales *= w.tensor_scale_tile(first_row, _ROWS)[:, None, None]
    grouped *= scales
    if w.has_offset():
        grouped += _by_group(w, w.extra, first_row, block)
    return grouped.reshape(_ROWS, DEPTH)


@tz.kernel
def _multiply_tiles(x: tz.Tensor, w: Matrix, out: tz.Tensor) -> None:
    tokens, block = tz.span(tz.program_id(0) * _TOKENS, _TOKENS), tz.program_id(1)
    product = tz.bfloat16 if x.dtype is out.dtype is tz.bfloat16 else tz.float32
    total = tz.zeros((_TOKENS, DEPTH))
    for first in range(0, w.rows, _SUMMED_ROWS):
        part = tz.zeros((_TOKENS, DEPTH))
        for row in range(first, min(first + _SUMMED_ROWS, w.rows), _ROWS):
            part = tz.dot(
                x[tokens, tz.span(row, _ROWS)].to(product), _weights(w, row, block).to(product), part
            )
        total += part
    out[tokens, tz.span(block * DEPTH, DEPTH)] = total


@tz.function
def multiply(x: tz.Tensor, w: Matrix, out: tz.Tensor) -> None:
    _multiply_tiles[tz.cdiv(x.shape[0], _TOKENS), tz.cdiv(w.depth, DEPTH)](x, w, out)
