"""`tz.ops.sample`. A workgroup takes a row, and sorts nothing: each filter is a threshold on the logits."""

import math
from typing import Any

import terrazzo as tz
from terrazzo.host.operands import Operand, surely
from terrazzo.ops.checks import INDICES, check_optional
from terrazzo.ops.sampling.logits import THREADS, best_logits, load_logits, tile_width, total_weight

# Top-k counts in float32, which is exact up to here.
MAX_VOCABULARY = 1 << 24
_NO_TOKEN = -1


@tz.function
def _first_equal(row: tz.Tensor, value: tz.Scalar) -> tz.Index:
    for start in range(0, row.shape[0], tile_width()):
        is_equal = load_logits(row, start) == value
        if tz.any(is_equal):
            return start + tz.min(tz.where(is_equal, tz.span(0, tile_width()).to(tz.int32), tile_width()))
    return _NO_TOKEN


@tz.function
def _mass_from(row: tz.Tensor, weights: tz.Tensor | None, pivot: tz.Scalar) -> tuple[tz.Scalar, ...]:
    """The weight, or the count, of the logits from `pivot` up; the least of them; and the next below."""
    mass, above = tz.zeros(tile_width()), tz.full(tile_width(), math.inf, tz.float32)
    below = -above
    for start in range(0, row.shape[0], tile_width()):
        logits = load_logits(row, start)
        is_kept = logits >= pivot
        mass += tz.where(is_kept, 1.0 if weights is None else weights[tz.span(start, tile_width())], 0.0)
        above = tz.where(is_kept & (logits < above), logits, above)
        below = tz.where(~is_kept & (logits > below), logits, below)
    return tz.sum(mass), tz.min(above), tz.max(below)


@tz.function
def _threshold(
    row: tz.Tensor, weights: tz.Tensor | None, low: Any, high: tz.Scalar, wanted: tz.Scalar | int
) -> tz.Scalar:
    """The largest logit from which up the mass reaches `wanted`, or else `low`.

    It is a bisection whose bounds snap to logits of the row, so it ends in a few passes, and exactly.
    """
    while low < high:
        middle = low * 0.5 + high * 0.5
        mass, above, below = _mass_from(row, weights, middle if low < middle <= high else high)
        if mass >= wanted:
            low = above
        else:
            high = below
    return low


@tz.function
def _kept_weights(
    row: tz.Tensor, weights: tz.Tensor, start: tz.Index, floor: tz.Scalar, min_p: tz.Scalar | float
) -> tz.Tile:
    tile = weights[tz.span(start, tile_width())]
    return tz.where((load_logits(row, start) >= floor) & (tile >= min_p), tile, 0.0)


@tz.function
def _invert_in_tile(weights: tz.Tile, rest: tz.Scalar | float) -> tz.Index:
    """The first place at which the running sum passes `rest`. Rounding never picks a weight of 0."""
    places, first, half = tz.span(0, tile_width()).to(tz.int32), 0, tile_width() // 2
    while half > 0:
        left = tz.sum(tz.where((places >= first) & (places < first + half), weights, 0.0))
        right = tz.sum(tz.where((places >= first + half) & (places < first + 2 * half), weights, 0.0))
        if rest >= left and right > 0:
            first, rest = first + half, rest - left
        half //= 2
    return first


@tz.function
def _draw(
    row: tz.Tensor, weights: tz.Tensor, floor: tz.Scalar, min_p: tz.Scalar | float, uniform: tz.Scalar
) -> tz.Index:
    """Invert the distribution function of the kept tokens. Sums over tiles are in float64."""
    total = 0.0
    for start in range(0, row.shape[0], tile_width()):
        total += tz.sum(_kept_weights(row, weights, start, floor, min_p)).to(tz.float64)
    rest, chosen, within = total * uniform, 0, total
    for start in range(0, row.shape[0], tile_width()):
        mass = tz.sum(_kept_weights(row, weights, start, floor, min_p)).to(tz.float64)
        if mass > 0:
            chosen, within, rest = start, rest, rest - mass
            if rest < 0:
                break
    return chosen + _invert_in_tile(_kept_weights(row, weights, chosen, floor, min_p), within)


@tz.function
def _lowest_candidate(
    row: tz.Tensor,
    bests: tz.Tile,
    scratch: tz.Tensor,
    top_k: tz.Index,
    spare: tz.Scalar,
    temperature: tz.Scalar | float,
) -> tz.Scalar:
    """A logit below which top-k keeps nothing; or without top-k, below which the weight is under `spare`."""
    best, lowest = tz.max(bests), -tz.float32.max
    if top_k > 0:
        scratch[tz.span(0, tile_width())] = bests
        return _threshold(scratch[: tile_width()], None, lowest, best, top_k)
    return tz.maximum(best + temperature * tz.log(spare / (2 * row.shape[0])), lowest)


@tz.function
def _shortlist(row: tz.Tensor, lowest: tz.Scalar, logits: tz.Tensor, tokens: tz.Tensor) -> tz.Tensor:
    """Copy the logits from `lowest` up, and their tokens, in order. Return the logits that were copied."""
    count = 0
    for start in range(0, row.shape[0], tile_width()):
        tile = load_logits(row, start)
        is_listed = tile >= lowest
        ranks = tz.cumsum(is_listed.to(tz.int32))
        places = tz.where(is_listed, ranks + count - 1, -1)
        logits[places], tokens[places] = tile, tz.span(start, tile_width()).to(tz.int32)
        count += tz.max(ranks)
    return logits[:count]


@tz.kernel
def _sample(
    logits: tz.Tensor,
    uniforms: tz.Tensor | None,
    temperatures: tz.Tensor | None,
    top_ks: tz.Tensor | None,
    top_ps: tz.Tensor | None,
    min_ps: tz.Tensor | None,
    scratch: tz.Tensor | None,
    shortlists: tuple[tz.Tensor, tz.Tensor] | None,
    out: tz.Tensor,
) -> None:
    tz.set_workgroup(THREADS)
    b = tz.program_id(0)
    row, bests = logits[b], best_logits(logits[b])
    best = tz.max(bests)
    if not -math.inf < best < math.inf:
        out[b] = _NO_TOKEN
        return
    temperature = 1.0 if temperatures is None else temperatures[b].to(tz.float32)
    tz.require(0 <= temperature < math.inf, f"temperature[{b}] is {temperature}; it should be 0 or more")
    if uniforms is None or scratch is None or temperature == 0:
        out[b] = _first_equal(row, best)
        return
    uniform, top_k = uniforms[b].to(tz.float32), 0 if top_ks is None else top_ks[b]
    top_p = 1.0 if top_ps is None else top_ps[b].to(tz.float32)
    min_p = 0.0 if min_ps is None else min_ps[b].to(tz.float32)
    tz.require(0 <= uniform <= 1, f"uniforms[{b}] is {uniform}; it should be from 0 to 1")
    tz.require(top_k >= 0, f"top_k[{b}] is {top_k}; it should be 0 or more")
    tz.require(0 <= top_p <= 1, f"top_p[{b}] is {top_p}; it should be from 0 to 1")
    tz.require(0 <= min_p <= 1, f"min_p[{b}] is {min_p}; it should be from 0 to 1")

    total: Any = 0.0
    if shortlists is not None:
        if top_k == 0 and top_p < 1:
            total = total_weight(row, best, temperature)
        lowest = _lowest_candidate(row, bests, scratch[b], top_k, total * (1 - top_p), temperature)
        row = _shortlist(row, lowest, shortlists[0][b], shortlists[1][b])

    weights, least = scratch[b, : row.shape[0]], tz.full(tile_width(), best, tz.float32)
    for start in range(0, row.shape[0], tile_width()):
        tile = load_logits(row, start)
        weight = tz.exp((tile - best) / temperature)
        weights[tz.span(start, tile_width())] = weight
        least = tz.where((weight > 0) & (tile < least), tile, least)
    tz.barrier()
    floor = tz.min(least)
    if top_k > 0:
        floor = _threshold(row, None, floor, best, top_k)
    if top_p < 1:
        total = total if total > 0 else _mass_from(row, weights, floor)[0]
        floor = _threshold(row, weights, floor, best, total * top_p)
    drawn = _draw(row, weights, floor, min_p, uniform)
    out[b] = drawn if shortlists is None else shortlists[1][b, drawn]


@tz.program
def sample_program(
    logits: tz.Tensor,
    uniforms: tz.Tensor | None,
    temperature: tz.Tensor | None,
    top_k: tz.Tensor | None,
    top_p: tz.Tensor | None,
    min_p: tz.Tensor | None,
    out: tz.Tensor,
) -> None:
    scratch = None if uniforms is None else tz.workspace(logits.shape, tz.float32)
    # A filter takes many passes, so a GPU first lists the few tokens that it might keep.
    shortlists = None
    if tz.target().is_gpu and (top_k is not None or top_p is not None):
        shortlists = tz.workspace(logits.shape, tz.float32), tz.workspace(logits.shape, tz.int32)
    _sample[logits.shape[0]](logits, uniforms, temperature, top_k, top_p, min_p, scratch, shortlists, out)


@tz.operator
def sample(
    logits: Operand,
    uniforms: Operand | None = None,
    *,
    temperature: Operand | None = None,
    top_k: Operand | None = None,
    top_p: Operand | None = None,
    min_p: Operand | None = None,
) -> Operand:
    """Draw a token from each row's softmax, after the temperature, top-k, top-p and min-p, in that order.

    Each option has a value for each row, [B]. A filter keeps any tokens that tie with its last.

    Args:
        logits: [B, V], in float32, bfloat16 or float16.
        uniforms: Random numbers from 0 to 1. A row gives the first token at which its cumulative probability
            passes its number. Without them, each row gives its first best token.
        temperature: The divisor of the logits; by default 1. With 0, the row gives its first best token.
        top_k: How many of the best tokens to keep, in int32 or int64; 0 keeps all.
        top_p: Keep the fewest best tokens that have this much of the remaining probability.
        min_p: Keep the tokens that are at least this share as likely as the best.

    Returns:
        The tokens, [B] in int32. A row that holds NaN or +inf, or only -inf, gives -1.
    """
    B, V = logits.check("B", "V").shape
    if surely(V > MAX_VOCABULARY):
        raise ValueError(f"logits has {V:,} columns; the limit is {MAX_VOCABULARY:,}")
    for each in (uniforms, temperature, top_p, min_p):
        check_optional(each, B)
    check_optional(top_k, B, dtypes=INDICES)
    if uniforms is None and any(each is not None for each in (temperature, top_k, top_p, min_p)):
        raise ValueError(
            "uniforms is None, which picks the best token; the other options need random numbers"
        )
    out = logits.empty((B,), tz.int32)
    sample_program(logits, uniforms, temperature, top_k, top_p, min_p, out)
    return out
