"""The in-memory form of packed weights on a GPU, which is AITER's (16, 16) shuffle.

Rows go in bands of 16. A band is contiguous, and is a run of row-major 16 x 16 squares along K, so the lanes
of a wave read their parts of a matrix instruction's operand from adjacent addresses. Edges are zero.
"""

from typing import Any

import terrazzo as tz

SQUARE = 16
# A workgroup moves this many squares at a time.
_SQUARES = 16


def shuffled_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """[..., N, K] as [..., bands, codes of a band]."""
    *leading, rows, depth = shape
    return (*leading, tz.cdiv(rows, SQUARE), tz.cdiv(depth, SQUARE) * SQUARE * SQUARE)


@tz.function
def _swap_outer_axes(tile: Any, outer: int, inner: int) -> Any:
    return tz.transpose(tile.reshape(outer, inner, SQUARE), (1, 0, 2))


@tz.kernel
def shuffle_band(codes: tz.Tensor, packed: tz.Tensor, found_nan: None) -> None:
    band, width = tz.program_id(0), _SQUARES * SQUARE
    for start in range(0, codes.shape[1], width):
        rows = codes.view(tz.uint8)[tz.span(band * SQUARE, SQUARE), tz.span(start, width)]
        squares = _swap_outer_axes(rows, SQUARE, _SQUARES).reshape(SQUARE * width)
        packed.view(tz.uint8)[band, tz.span(start * SQUARE, SQUARE * width)] = squares


@tz.kernel
def unshuffle_band(codes: tz.Tensor, packed: tz.Tensor, found_nan: None) -> None:
    band, width = tz.program_id(0), _SQUARES * SQUARE
    for start in range(0, codes.shape[1], width):
        squares = packed.view(tz.uint8)[band, tz.span(start * SQUARE, SQUARE * width)]
        rows = _swap_outer_axes(squares, _SQUARES, SQUARE).reshape(SQUARE, width)
        codes.view(tz.uint8)[tz.span(band * SQUARE, SQUARE), tz.span(start, width)] = rows
