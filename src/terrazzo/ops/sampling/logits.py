"""Passes over one row of logits, which a workgroup makes a tile at a time."""

import math

import terrazzo as tz

_GPU_WIDTH = 1024


@tz.function
def tile_width() -> int:
    """A CPU's tile is a few registers, so that a pass can keep several partial results in the others."""
    return _GPU_WIDTH if tz.target().is_gpu else tz.target().vector_bytes


@tz.function
def load_logits(row: tz.Tensor, start: tz.Index) -> tz.Tile:
    """One tile of a row in float32, with -inf past the row's end."""
    return row.load(tz.span(start, tile_width()), -math.inf).to(tz.float32)


@tz.function
def best_logit(row: tz.Tensor) -> tz.Scalar:
    """The largest logit, or +inf if there is a NaN."""
    best = tz.full(tile_width(), -math.inf, tz.float32)
    for start in range(0, row.shape[0], tile_width()):
        logits = load_logits(row, start)
        logits = tz.where(logits < math.inf, logits, math.inf)
        best = tz.where(logits > best, logits, best)
    return tz.max(best)
