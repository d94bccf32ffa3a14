"""Scans and histograms of vectors and tiles. A scan's grouping depends only on the type and the target."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from terrazzo.formats.dtypes import bool_, int32, int64
from terrazzo.lang.core.arithmetic import truth, where
from terrazzo.lang.core.combiners import Combiner, Fields, combined, emit_parts, packed_like, with_combiner
from terrazzo.lang.core.promotion import cast, checked_lanes, coerce, index_value
from terrazzo.lang.core.values import describe, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.indices import span
from terrazzo.lang.ops.memory import atomic_add, shared
from terrazzo.lang.ops.reductions import checked_axis, checked_flag, shaped, summands
from terrazzo.lang.ops.vectors import permute, vector


def scan_lanes(combine: str | Combiner, fields: Fields, count: int, stride: int, reverse: bool) -> Fields:
    """Scan vectors along runs of `count` lanes that are `stride` apart, by Sklansky's network."""
    lanes, direction = range(len(fields[0])), -stride if reverse else stride
    places = [(~(lane // stride) if reverse else lane // stride) % count for lane in lanes]
    for step in (1 << bit for bit in range((count - 1).bit_length())):
        # The second half of each block of 2 * step takes in the last of the first half.
        backs = [place % step + 1 if place & step else 0 for place in places]
        earlier = tuple(permute(each, [lane - backs[lane] * direction for lane in lanes]) for each in fields)
        picks = [lane + len(lanes) * (backs[lane] > 0) for lane in lanes]
        pairs = zip(fields, combined(combine, earlier, fields), strict=True)
        fields = tuple(permute(old, picks, new) for old, new in pairs)
    return fields


def _scan(combine: str | Combiner, fields: Fields, axis: int, reverse: bool) -> Fields:
    x = fields[0]
    axis, reverse = checked_axis(axis, len(x.shape)), checked_flag("reverse", reverse)
    if x.type.is_vector:
        return scan_lanes(combine, fields, len(x), 1, reverse)
    return emit_parts("scan", fields, x.shape, combine=combine, axis=axis, reverse=reverse)


def scan(combine: Callable[[Any, Any], Any], x: Any, axis: int = -1, reverse: bool = False) -> Any:
    """Each prefix of a vector or tile, or of a tuple of them, folded with `combine(earlier, later)`.

    `combine` is as in `tz.reduce`. With `reverse` the scan starts at the end, which is then `earlier`.
    """
    return packed_like(x, _scan(*with_combiner("tz.scan", combine, x), axis, reverse))


def cumsum(x: Any, axis: int | None = None, reverse: bool = False) -> Any:
    """The running sums along `axis`, from its end if `reverse`. They have the type of `tz.sum`."""
    return _scan("add", *_accumulated("tz.cumsum", x, axis), reverse)[0]


def cumprod(x: Any, axis: int | None = None, reverse: bool = False) -> Any:
    """The running products along `axis`, from its end if `reverse`. They have the type of `tz.sum`."""
    return _scan("mul", *_accumulated("tz.cumprod", x, axis), reverse)[0]


def _accumulated(what: str, x: Any, axis: int | None) -> tuple[Fields, int]:
    """Without an axis a tile is flattened, as in NumPy."""
    x = summands(x, what)
    if axis is None:
        return (x.reshape(x.type.size) if x.type.is_tile else x,), 0
    return (x,), axis


def histogram(x: Any, bins: int, mask: Any = None) -> Any:
    """How often each of `range(bins)` occurs among the integers of a vector or tile, in int32.

    Other integers are not counted, and nor are the elements where `mask` is false.
    """
    x = index_value(shaped(x, "tz.histogram"), "each element")
    if type(bins) is not int or bins < 1:
        raise CompileError(f"bins is {describe(bins)}; it should be a positive constant")
    if mask is not None:
        x = where(coerce(truth(mask), x.type.with_dtype(bool_)), x, -1)
    if x.type.is_vector:
        numbers = vector(range(checked_lanes(bins)), int64)
        return sum(cast(numbers == each, int32) for each in x)
    counts, every = shared(bins, int32), span(0, bins)
    synchronize = partial(perform, "barrier", phase="both", scope="workgroup", memory="shared", implicit=True)
    synchronize()  # in a loop, the last counts may still be being read
    counts[every] = 0
    synchronize()
    atomic_add(counts, x, 1, order="relaxed", scope="workgroup")
    synchronize()
    return counts[every]
