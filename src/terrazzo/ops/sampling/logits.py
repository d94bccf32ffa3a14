"""Passes over one row of logits, which a workgroup makes a tile at a time."""

import math

import terrazzo as tz

# One workgroup takes a whole row, so it is as large as leaves a thread enough registers.
THREADS = 512
_THREAD_LOGITS = 8


@tz.function
def tile_width() -> int:
    """A CPU's tile is a few registers, so that a pass can keep several partial results in the others."""
    return tz.target().threads * _THREAD_LOGITS if tz.target().is_gpu else tz.target().vector_bytes


@tz.function
def load_logits(row: tz.Tensor, start: tz.Index) -> tz.Tile:
    """One tile of a row in float32, with -inf past the row's end."""
    return row.load(tz.span(start, tile_width()), -math.inf).to(tz.float32)


@tz.function
def best_logits(row: tz.Tensor) -> tz.Tile:
    """For each place in a tile, the largest logit of any of the row's tiles; or +inf if there is a NaN."""
    best = tz.full(tile_width(), -math.inf, tz.float32)
    for start in range(0, row.shape[0], tile_width()):
        logits = load_logits(row, start)
        logits = tz.where(logits < math.inf, logits, math.inf)
        best = tz.where(logits > best, logits, best)
    return best


@tz.function
def total_weight(row: tz.Tensor, best: tz.Scalar, temperature: tz.Scalar | float | None = None) -> tz.Scalar:
    """The sum of `exp((logit - best) / temperature)` over a row."""
    sums = tz.zeros(tile_width())
    for start in range(0, row.shape[0], tile_width()):
        below = load_logits(row, start) - best
        sums += tz.exp(below if temperature is None else below / temperature)
    return tz.sum(sums)
