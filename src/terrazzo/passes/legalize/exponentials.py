"""Exponentials and logarithms of float32, and the functions built on them.

Where the chip's exp2 and log2 are good to an ulp, they take the place of polynomials.
"""

import math
from collections.abc import Callable
from typing import Any

from terrazzo.formats.dtypes import float32, int32
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.values import Value
from terrazzo.lang.ops import maths
from terrazzo.lang.ops.maths import clamp, fma
from terrazzo.passes.legalize.floats import (
    LEAST_NORMAL,
    ROUNDER,
    ROUNDER_BITS,
    approximate,
    has_instruction,
    limited,
    maxnum,
    minnum,
    polynomial,
    reciprocal,
    times_sign,
)

LN2 = math.log(2)
# Few enough bits that any exponent times it is exact.
_LN2_HIGH = round(LN2 * 2**12) / 2**12
_LN2_LOW = LN2 - _LN2_HIGH
_SQRT_HALF_BITS = 0x3F3504F3
# The minimax fit of (tanh(x) - x) / x**3 in x**2, up to 1.
_TANH = (-0.33333296, 0.13332348, -0.05387999, 0.021487199, -0.007946894, 0.0023019298, -0.00035861123)


def _in_two_parts(constant: float) -> tuple[float, float]:
    """Split into a float32 and a rest that is positive too, so that their products with infinity add up."""
    mantissa, exponent = math.frexp(constant)
    high = math.ldexp(math.floor(mantissa * 2**24), exponent - 24)
    return high, constant - high


def _scaled_exp(reduced: Value, rounded: Value) -> Any:
    """exp(reduced) * 2**n, in two factors so that results may be subnormal or overflow."""
    n = rounded.bitcast(int32) - ROUNDER_BITS
    first, second = (((part + 127) << 23).bitcast(float32) for part in (n >> 1, n - (n >> 1)))
    return polynomial(reduced, [1 / math.factorial(power) for power in range(8)]) * first * second


def exp(x: Value) -> Any:
    if has_instruction("exp2", ulps=1):
        # 2**n * exp2(x / ln(2) - n). Only n is clamped, so exp2 sees to overflow, infinities and NaN.
        high, low = _in_two_parts(1 / LN2)
        biased = clamp(fma(x, high, ROUNDER + 127).bitcast(int32), ROUNDER_BITS + 1, ROUNDER_BITS + 254)
        rest = fma(x, low, fma(x, high, ROUNDER + 127 - biased.bitcast(float32)))
        return approximate("exp2", rest) * (biased << 23).bitcast(float32)
    x = limited(x, -110.0, 110.0)
    rounded = fma(x, 1 / LN2, ROUNDER)
    n = rounded - ROUNDER
    return _scaled_exp(fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x)), rounded)


def exp2(x: Value) -> Any:
    if has_instruction("exp2", ulps=1):
        # 1 where the result is subnormal, else 0. This is one instruction, and the selects would be three.
        is_tiny = minnum(maxnum(fma(x, -(2.0**24), -126 * 2.0**24), 0.0), 1.0)
        return approximate("exp2", fma(is_tiny, 24.0, x)) * fma(is_tiny, 2.0**-24 - 1, 1.0)
    x = limited(x, -160.0, 160.0)
    rounded = x + ROUNDER
    return _scaled_exp((x - (rounded - ROUNDER)) * LN2, rounded)


def _split_log(x: Value) -> tuple[Value, Value]:
    """Return n and log(m), where x = m * 2**n and m is near 1."""
    is_subnormal = x < LEAST_NORMAL
    bits = where(is_subnormal, x * 2.0**24, x).bitcast(int32) - _SQRT_HALF_BITS
    n = (bits >> 23).to(float32)
    f = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bitcast(float32) - 1.0
    s = f / (f + 2.0)  # log(1 + f) = 2 atanh(s), and 2s = f - sf
    tail = s * s * polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9))
    return where(is_subnormal, n - 24.0, n), fma(s, tail - f, f)


def _with_log_limits(x: Value, result: Value) -> Any:
    return where(x > 0.0, where(x == math.inf, x, result), where(x == 0.0, -math.inf, x * math.nan))


def log(x: Value) -> Any:
    if has_instruction("log2", ulps=1):
        binary, (high, low) = log2(x), _in_two_parts(LN2)
        return fma(binary, high, binary * low)
    n, rest = _split_log(x)
    return _with_log_limits(x, fma(n, _LN2_HIGH, fma(n, _LN2_LOW, rest)))


def log2(x: Value) -> Any:
    if has_instruction("log2", ulps=1):
        is_subnormal = x < LEAST_NORMAL
        binary = approximate("log2", where(is_subnormal, x * 2.0**24, x))
        return where(is_subnormal, binary - 24.0, binary)
    n, rest = _split_log(x)
    return _with_log_limits(x, fma(rest, 1 / LN2, n))


def tanh(x: Value, exponential: Callable[[Value], Any] = exp) -> Any:
    size, square = abs(x), x * x
    near_zero = fma(size * square, polynomial(square, _TANH), size)
    far = fma(reciprocal(exponential(size + size) + 1.0), -2.0, 1.0)
    return times_sign(where(size < 1.0, near_zero, far), x)


def sigmoid(x: Value) -> Any:
    if x.dtype is not float32 or not has_instruction("reciprocal", ulps=1):
        return 1 / (1 + maths.exp(-x))
    # The divisor is from 1 to 2, so one step of Newton's method does for a division.
    small = exp(-abs(x))
    dividend, inverse = where(x < 0.0, small, 1.0), reciprocal(1.0 + small)
    quotient = dividend * inverse
    return fma(fma(-quotient, small, dividend - quotient), inverse, quotient)
