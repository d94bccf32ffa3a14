"""Math functions in the kernel language, for which LLVM would call libm on each lane.

exp, log and tanh are for float32, within a few units in the last place. GPUs also need `remainder`.
"""

import math
from collections.abc import Sequence
from typing import Any

from terrazzo.formats.dtypes import float32, int32
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.ops import reductions
from terrazzo.lang.ops.maths import fma

_LN2 = math.log(2)
# Few enough bits that any exponent times it is exact.
_LN2_HIGH = round(_LN2 * 2**12) / 2**12
_LN2_LOW = _LN2 - _LN2_HIGH
# Adding this leaves the nearest integer in a float's low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_TANH_SERIES = (-1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075, -929569 / 638512875)


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _limited(x: Any, limit: float) -> Any:
    return where(x < -limit, -limit, where(x > limit, limit, x))


def _scaled_exp(reduced: Any, rounded: Any) -> Any:
    """exp(reduced) * 2**n, in two factors so that results may be subnormal or overflow."""
    n = rounded.bitcast(int32) - _ROUNDER_BITS
    first, second = (((part + 127) << 23).bitcast(float32) for part in (n >> 1, n - (n >> 1)))
    return _polynomial(reduced, [1 / math.factorial(power) for power in range(8)]) * first * second


def exp(x: Any) -> Any:
    x = _limited(x, 110.0)
    rounded = fma(x, 1 / _LN2, _ROUNDER)
    n = rounded - _ROUNDER
    return _scaled_exp(fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x)), rounded)


def exp2(x: Any) -> Any:
    x = _limited(x, 160.0)
    rounded = x + _ROUNDER
    return _scaled_exp((x - (rounded - _ROUNDER)) * _LN2, rounded)


def _split_log(x: Any) -> tuple[Any, Any]:
    """n and log(m), where x = m * 2**n and m is near 1."""
    is_subnormal = x < 2.0**-126
    bits = where(is_subnormal, x * 2.0**24, x).bitcast(int32) - _SQRT_HALF_BITS
    n = (bits >> 23).to(float32)
    f = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bitcast(float32) - 1.0
    s = f / (f + 2.0)  # log(1 + f) = 2 atanh(s), and 2s = f - sf
    tail = s * s * _polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9))
    return where(is_subnormal, n - 24.0, n), fma(s, tail - f, f)


def _with_log_limits(x: Any, result: Any) -> Any:
    return where(x > 0.0, where(x == math.inf, x, result), where(x == 0.0, -math.inf, x * math.nan))


def log(x: Any) -> Any:
    n, rest = _split_log(x)
    return _with_log_limits(x, fma(n, _LN2_HIGH, fma(n, _LN2_LOW, rest)))


def log2(x: Any) -> Any:
    n, rest = _split_log(x)
    return _with_log_limits(x, fma(rest, 1 / _LN2, n))


def tanh(x: Any) -> Any:
    size, square = abs(x), x * x
    near_zero = fma(size * square, _polynomial(square, _TANH_SERIES), size)
    magnitude = where(size < 0.5, near_zero, 1.0 - 2.0 / (exp(size + size) + 1.0))
    return (magnitude.bitcast(int32) | (x.bitcast(int32) & -(1 << 31))).bitcast(float32)


@function
def _anywhere(condition: Any) -> Any:
    return reductions.any(condition) if condition.shape else condition


@function
def remainder(a: Any, b: Any) -> Any:
    """The exact remainder by long division: each subtraction is of numbers within a factor of two."""
    rest, divisor = abs(a), abs(b)
    is_defined = (rest < math.inf) & (divisor > 0)
    multiple = divisor
    while _anywhere(is_defined & (multiple * 2 <= rest)):
        multiple = where(multiple * 2 <= rest, multiple * 2, multiple)
    while _anywhere(is_defined & (rest >= divisor)):
        rest, multiple = where((rest >= multiple) & (rest >= divisor), rest - multiple, rest), multiple / 2
    return where(is_defined, where(a < 0, -rest, where(a == 0, a, rest)), math.nan)
