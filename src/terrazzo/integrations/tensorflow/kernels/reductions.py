"""Reductions along the middle axis of an [outer, n, inner] tensor, and softmax along rows."""

import math
from typing import Any

import terrazzo as tz
from terrazzo.integrations.tensorflow.kernels import formulas
from terrazzo.ops.rowwise.rows import my_share, workgroups_for

_LANES = 32
# Long sums go in runs of this many terms, which keeps their rounding errors small.
_RUN = 128

# How each op combines two values, and what it gives for none.
REDUCTIONS = {
    "Sum": (formulas.add, 0.0),
    "Prod": (formulas.multiply, 1.0),
    "Max": (formulas.maximum, -math.inf),
    "Min": (formulas.minimum, math.inf),
}


@tz.function
def _fold(x: tz.Tensor, count: tz.Index, step: tz.Index, combine: Any, identity: float) -> Any:
    """Combine `count` vectors that lie `step` apart. Elements past the end count as the identity."""
    total = tz.splat(identity, _LANES)
    for first in range(0, count, _RUN):
        part = tz.splat(identity, _LANES)
        for number in range(first, min(first + _RUN, count)):
            part = combine(part, x.load(tz.lanes(number * step, _LANES), identity))
        total = combine(total, part)
    return total


@tz.kernel
def _reduce(x: tz.Tensor, out: tz.Tensor, reduction: int, divisor: int) -> None:
    outer, n, inner = x.shape
    strips, by = tz.cdiv(inner, _LANES), tz.splat(float(divisor), 1, tz.float32)[0]
    first, last = my_share(outer * strips)
    for number, (combine, identity) in enumerate(REDUCTIONS.values()):
        for unit in range(first, last if reduction == number else first):
            member, start = divmod(unit, strips)
            flat = tz.Tensor(x[member].pointer, tz.Layout(n * inner, 1))[start * _LANES :]
            count, step = (tz.cdiv(n, _LANES), _LANES) if inner == 1 else (n, inner)
            total = _fold(flat, count, step, combine, identity)
            if inner == 1:
                out[member, 0] = tz.reduce(combine, total) / by
            else:
                out[member, tz.lanes(start * _LANES, _LANES)] = total / by


@tz.program
def reduce(x: tz.Tensor, out: tz.Tensor, reduction: int, divisor: int) -> None:
    """`reduction` is a place in `REDUCTIONS`."""
    outer, n, inner = x.shape
    _reduce[workgroups_for(outer * tz.cdiv(inner, _LANES), outer * n * inner)](x, out, reduction, divisor)


@tz.kernel
def _find_extreme(x: tz.Tensor, out: tz.Tensor, sign: int, limit: tz.Scalar) -> None:
    first, last = my_share(out.shape[0])
    for unit in range(first, last):
        member, column = divmod(unit, x.shape[2])
        best, place = -limit.to(tz.int32).bitcast(tz.float32), 0
        for index in range(x.shape[1]):
            value = x[member, index, column] * sign
            if value > best:
                best, place = value, index
        out[unit] = place


@tz.program
def find_extreme(x: tz.Tensor, out: tz.Tensor, sign: int, limit: int) -> None:
    """Find the first greatest of `x * sign`. `limit` is the op's largest finite number, as a float32's bits.

    As in TensorFlow, NaN and whatever does not exceed `-limit` are passed over, and the default is 0.
    """
    _find_extreme[workgroups_for(out.shape[0], out.shape[0] * x.shape[1])](x, out, sign, limit)


@tz.function
def _logits(row: tz.Tensor, start: tz.Index) -> Any:
    return row.load(tz.lanes(start, _LANES), -math.inf).to(tz.float32)


@tz.kernel
def _softmax(x: tz.Tensor, out: tz.Tensor, takes_log: bool) -> None:
    """A NaN or an infinity makes its row's total NaN, and so the whole row."""
    (first, last), columns = my_share(x.shape[0]), x.shape[1]
    for row in range(first, last):
        peaks, total = tz.splat(-math.inf, _LANES), tz.splat(0.0, _LANES)
        for start in range(0, columns, _LANES):
            peaks = tz.maximum(peaks, _logits(x[row], start))
        peak = tz.max(peaks)
        for left in range(0, columns, _RUN * _LANES):
            part = tz.splat(0.0, _LANES)
            for start in range(left, min(left + _RUN * _LANES, columns), _LANES):
                weights = tz.exp(_logits(x[row], start) - peak)
                part += weights
                if out.dtype is tz.float32:  # a narrower one would round twice
                    out[row, tz.lanes(start, _LANES)] = weights
            total += part
        if takes_log:
            shift = tz.log(tz.sum(total))
            for start in range(0, columns, _LANES):
                out[row, tz.lanes(start, _LANES)] = _logits(x[row], start) - peak - shift
            continue
        factor = 1 / tz.sum(total)
        for start in range(0, columns, _LANES):
            some = tz.lanes(start, _LANES)
            kept = out[row, some] if out.dtype is tz.float32 else tz.exp(_logits(x[row], start) - peak)
            out[row, some] = kept * factor


@tz.program
def softmax(x: tz.Tensor, out: tz.Tensor, takes_log: bool) -> None:
    _softmax[workgroups_for(x.shape[0], x.shape[0] * x.shape[1])](x, out, takes_log)
