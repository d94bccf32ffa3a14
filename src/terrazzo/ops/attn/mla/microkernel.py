"""Small float32 matrix products and transposes on a CPU, between buffers that are already in its caches."""

from typing import Any, NamedTuple

import terrazzo as tz

UNROLL = 4


class Block(NamedTuple):
    """The sums that stay in registers: `span` vectors of `lanes`."""

    lanes: int
    span: int


# By the number of vector registers, and their bytes.
_BLOCKS = {(16, 16): Block(8, 6), (16, 32): Block(16, 6), (32, 16): Block(16, 6), (32, 64): Block(32, 12)}


@tz.function
def register_block(most_lanes: int) -> Block:
    lanes, span = _BLOCKS[tz.target().registers, tz.target().vector_bytes]
    return Block(min(lanes, most_lanes), span)


@tz.function
def accumulated(sums: Any, elements: tz.Tensor, vectors: tz.Tensor, depth: Any) -> Any:
    """`sums[n] += elements[n, k] * vectors[k]`, for each k below `depth` rounded up to UNROLL."""
    for start in range(0, depth, UNROLL):
        for k in [start + offset for offset in range(UNROLL)]:
            vector = vectors[k, tz.lanes(0, vectors.shape[1])]
            sums = [tz.fma(elements[n, k], vector, total) for n, total in enumerate(sums)]
    return sums


@tz.function
def _exchanged(square: Any, bit: int) -> Any:
    """Swaps this bit of each element's row with that of its lane."""
    size = len(square)
    picks = [[(lane & ~bit | own) + (size if lane & bit else 0) for lane in range(size)] for own in (0, bit)]
    return [tz.permute(square[n & ~bit], picks[bool(n & bit)], square[n | bit]) for n in range(size)]


@tz.function
def transpose(source: tz.Tensor, destination: tz.Tensor, rows: int, columns: int) -> None:
    size = tz.target().vector_bytes // 4
    for top in range(0, rows, size):
        for left in range(0, columns, size):
            square = [source[top + n, tz.lanes(left, size)] for n in range(size)]
            for bit in [bit for bit in (1, 2, 4, 8) if bit < size]:
                square = _exchanged(square, bit)
            for n, line in enumerate(square):
                destination[left + n, tz.lanes(top, size)] = line
