"""What RoPE and the KV cache's writers share: one token's heads as tiles, and its slot in a paged pool."""

import math

import terrazzo as tz

COLUMNS = 32
_FLOAT16_OVERFLOW = 65520.0


@tz.function
def heads_at_once() -> int:
    return 8 if tz.target().is_gpu else 1


@tz.function
def overflow_to_nan(values: tz.Tile, source: tz.Tensor, destination: tz.Tensor) -> tz.Tile:
    """Make NaN of what overflows from float32 to float16. Attention would ignore a key that scores -inf."""
    if source.dtype is tz.float32 and destination.dtype is tz.float16:
        return tz.where(abs(values) < _FLOAT16_OVERFLOW, values, math.nan)
    return values


@tz.function
def copy_heads(
    source: tz.Tensor, destination: tz.Tensor, divisor: float | None = None, is_key: bool = False
) -> None:
    """Copy each head of `source`, [H, D], into the first features of the destination's."""
    fitting = destination[:, : source.shape[1]]
    for head in range(0, source.shape[0], heads_at_once()):
        for start in range(0, source.shape[1], COLUMNS):
            place = tz.span(head, heads_at_once()), tz.span(start, COLUMNS)
            values = source[place] if divisor is None else source[place] / divisor
            fitting[place] = overflow_to_nan(values, source, destination) if is_key else values


@tz.function
def locate_slot(pool: tz.Tensor, slots: tz.Tensor, token: tz.Index) -> tuple[tz.Index, tz.Index]:
    """A token's page in `pool`, [pages, page size, ...], and its row there. Slot -1 gives page -1."""
    slot, count = slots[token].to(tz.int64), pool.shape[0] * pool.shape[1]
    tz.require(-1 <= slot < count, f"slots[{token}] is {slot}; it should be -1, or one of {count} slots")
    return divmod(slot, max(pool.shape[1], 1))
