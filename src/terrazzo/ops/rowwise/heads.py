"""What RoPE and the KV cache's writers share: one token's heads as tiles, and its slot in a paged pool."""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.rowwise.rows import MAX_GRID_Y

_GPU_TILE = 16, 64
_FLOAT16_OVERFLOW = 65520.0


@tz.function
def head_tile() -> tuple[int, int]:
    """The heads and the features of a tile."""
    return _GPU_TILE if tz.target().is_gpu else (1, 32)


@tz.function
def head_groups(heads: tz.Index) -> tz.Index:
    """How many workgroups share a token's heads. On a GPU each takes a tile of them."""
    return min(max(tz.cdiv(heads, head_tile()[0]), 1), MAX_GRID_Y // 2) if tz.target().is_gpu else 1


class HeadShare(NamedTuple):
    """A workgroup's share of a token's heads: one tile of them in `parts`, from tile `part` on."""

    part: tz.Index = 0
    parts: tz.Index = 1

    @tz.function
    def tops(self) -> tuple[tz.Index, tz.Index]:
        """The first head of the first tile, and the step to the next tile."""
        return self.part * head_tile()[0], self.parts * head_tile()[0]


_ALL_HEADS = HeadShare()


@tz.function
def overflow_to_nan(values: tz.Tile, source: tz.Tensor, destination: tz.Tensor) -> tz.Tile:
    """Make NaN of what overflows from float32 to float16. Attention would ignore a key that scores -inf."""
    if source.dtype is tz.float32 and destination.dtype is tz.float16:
        return tz.where(abs(values) < _FLOAT16_OVERFLOW, values, math.nan)
    return values


@tz.function
def copy_heads(
    source: tz.Tensor,
    destination: tz.Tensor,
    divisor: float | None = None,
    is_key: bool = False,
    share: HeadShare = _ALL_HEADS,
) -> None:
    """Copy each head of `source`, [H, D], into the first features of the destination's."""
    fitting = destination[:, : source.shape[1]]
    (height, width), (top, step) = head_tile(), share.tops()
    for head in range(top, source.shape[0], step):
        for start in range(0, source.shape[1], width):
            place = tz.span(head, height), tz.span(start, width)
            values = source[place] if divisor is None else source[place] / divisor
            fitting[place] = overflow_to_nan(values, source, destination) if is_key else values


@tz.function
def locate_slot(pool: tz.Tensor, slots: tz.Tensor, token: tz.Index) -> tuple[tz.Index, tz.Index]:
    """A token's page in `pool`, [pages, page size, ...], and its row there. Slot -1 gives page -1."""
    slot, count = slots[token].to(tz.int64), pool.shape[0] * pool.shape[1]
    tz.require(-1 <= slot < count, f"slots[{token}] is {slot}; it should be -1, or one of {count} slots")
    return divmod(slot, max(pool.shape[1], 1))
