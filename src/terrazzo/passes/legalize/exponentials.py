"""Exponentials and logarithms of float32, and the functions built on them.

Where the chip's exp2 and log2 are good to an ulp, they take the place of polynomials.
"""

import math
from collections.abc import Callable
from typing import Any

from terrazzo.formats.dtypes import float32, float64, int32, int64
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.values import Value
from terrazzo.lang.ops import maths
from terrazzo.lang.ops.maths import clamp, floor, fma
from terrazzo.passes.legalize.floats import (
    LEAST_NORMAL,
    ROUNDER,
    ROUNDER_BITS,
    WIDE_ROUNDER,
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
# Those of (expm1(x) - x) / x**2 within 0.7, erf(x) / x - 1 in x**2 up to 1, and log2(erfc(1 + x)) up to 3.
_EXPM1 = (0.5000003, 0.16666655, 0.04166167, 0.008333902, 0.0014098439, 0.00019897713)
_ERF = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
_LOG2_ERFC = (-2.6684167, -3.8072214, -1.2164017, -0.059698768, 0.0139460135, -0.0023766863, 0.0001954663)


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


def expm1(x: Value) -> Any:
    result = where(abs(x) < 0.7, fma(x * x, polynomial(x, _EXPM1), x), exp(x) - 1.0)
    return times_sign(abs(result), x)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """Return n and m, where the normal number x is m * 2**n, and m is from sqrt(1/2) to sqrt(2)."""
    bits = x.bitcast(int32) - _SQRT_HALF_BITS
    return (bits >> 23).to(float32), ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bitcast(float32)


def _split_any_exponent(x: Value) -> tuple[Value, Value]:
    is_subnormal = x < LEAST_NORMAL
    n, mantissa = split_exponent(where(is_subnormal, x * 2.0**24, x))
    return where(is_subnormal, n - 24.0, n), mantissa


def _split_log(x: Value) -> tuple[Value, Value]:
    """Return n and log(m), where x = m * 2**n and m is near 1."""
    n, mantissa = _split_any_exponent(x)
    f = mantissa - 1.0
    s = f / (f + 2.0)  # log(1 + f) = 2 atanh(s), and 2s = f - sf
    tail = s * s * polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9))
    return n, fma(s, tail - f, f)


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


def log1p(x: Value) -> Any:
    total = 1.0 + x
    n, rest = _split_log(total)
    rest = fma(x - (total - 1.0), reciprocal(total), rest)  # for what the sum lost
    return times_sign(abs(_with_log_limits(total, fma(n, _LN2_HIGH, fma(n, _LN2_LOW, rest)))), x)


def _positive_power(size: Value, y: Value) -> Any:
    """`exp2(y * log2(size))` in float64, since `y` multiplies the logarithm's error."""
    n, mantissa = _split_any_exponent(size)
    wide = mantissa.to(float64)
    s = (wide - 1.0) / (wide + 1.0)
    series = polynomial(s * s, [2 / LN2 / odd for odd in range(1, 13, 2)])
    exponent = limited(fma(s, series, _with_log_limits(size, n).to(float64)) * y, -200.0, 200.0)
    biased = exponent + (WIDE_ROUNDER + 1023)
    rest = exponent - (biased - (WIDE_ROUNDER + 1023))
    fraction = polynomial(rest, [LN2**power / math.factorial(power) for power in range(9)])
    return (fraction * (biased.bitcast(int64) << 52).bitcast(float64)).to(float32)


def pow(x: Value, y: Value) -> Any:
    size, whole, half = abs(x), floor(y), y * 0.5
    result = where((y == 0.0) | (size == 1.0), 1.0, _positive_power(size, y))
    result = where((whole == y) & (floor(half) != half), times_sign(result, x), result)
    return where((x < 0.0) & (size < math.inf) & (whole != y), math.nan, result)


def erf(x: Value) -> Any:
    size = abs(x)
    near_zero = fma(size, polynomial(x * x, _ERF), size)
    far = 1.0 - exp2(polynomial(where(size > 4.0, 4.0, size) - 1.0, _LOG2_ERFC))
    return times_sign(where(size < 1.0, near_zero, far), x)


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
