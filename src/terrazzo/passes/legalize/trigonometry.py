"""Trigonometric functions of float32, and their inverses."""

import math
from typing import Any

from terrazzo.formats.dtypes import float32, float64, int32, int64
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch, count_up
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value
from terrazzo.lang.ops.maths import fma, rint, sqrt
from terrazzo.lang.ops.vectors import concat, vector
from terrazzo.passes.legalize.floats import ROUNDER, WIDE_ROUNDER, anywhere, polynomial, times_sign

# Minimax fits in x**2: of (f(x) - x) / x**3, and for the cosine of (cos(x) - 1) / x**2.
_SIN = (-0.16666654, 0.008332096, -0.00019505629)  # up to a little over pi / 4
_COS = (-0.5, 0.04166664, -0.001388713, 2.441208e-05)
_ASIN = (0.16666754, 0.07495252, 0.04547604, 0.024152093, 0.042211797)  # up to 1 / 2
_ATAN = (
    -0.33333153,
    0.19993769,
    -0.14211024,
    0.10665893,
    -0.075519934,
    0.043209426,
    -0.01636652,
    0.0029203598,
)

# pi / 2 as the sum of three float32, which is enough bits for angles up to the limit.
_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
_NEAR_LIMIT = 2.0**16
# The binary digits of 2 / pi, 24 at a time, so that a float32 times each is exact in float64.
_DIGITS = (0xA2F983, 0x6E4E44, 0x1529FC, 0x2757D1, 0xF534DD, 0xC0DB62, 0x95993C, 0x439041)


def _reduce_near(size: Value) -> tuple[Value, Value]:
    """Cody and Waite's reduction. It needs exact products, which float64 gives where there is no FMA."""
    dtype = float32 if current().target.fuses_multiply_add else float64
    rounded = fma(size, 2 / math.pi, ROUNDER)
    rest, quadrants = size.to(dtype), (rounded - ROUNDER).to(dtype)
    for part in _HALF_PI:
        rest = fma(quadrants, -part, rest)
    return rounded.bitcast(int32), rest.to(float32)


def _reduce_far(size: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: a long multiplication by 2 / pi, which drops whole turns as it goes."""

    def step(_: Value, so_far: tuple[Any, ...]) -> tuple[Any, ...]:
        quadrants, rest, scaled, digits = so_far
        scaled *= 2.0**-24
        product = scaled * digits[0]
        rest += product - rint(product * 0.25) * 4.0
        whole = rint(rest)
        # The digits move up, since a register that is chosen at run time is slow, and hides hazards.
        return quadrants + whole, rest - whole, scaled, concat(digits[1:], digits[:1])

    wide = size.to(float64)
    zero = coerce(0.0, wide.type)
    quadrants, rest, *_ = count_up(len(_DIGITS), step, (zero, zero, wide, vector(_DIGITS, int32)))
    return (quadrants + WIDE_ROUNDER).bitcast(int64).to(int32), (rest * (math.pi / 2)).to(float32)


def _reduce(size: Value) -> Any:
    near, is_far = _reduce_near(size), size > _NEAR_LIMIT

    def mixed() -> tuple[Value, ...]:
        return tuple(where(is_far, *pair) for pair in zip(_reduce_far(size), near, strict=True))

    return branch(anywhere(is_far), mixed, lambda: near)


def _odd(x: Value, coefficients: tuple[float, ...]) -> Any:
    square = x * x
    return fma(x * square, polynomial(square, coefficients), x)


def _in_quadrant(x: Value) -> tuple[Value, Value, Value]:
    """Return n, modulo 4, and the sine and the cosine of r, where |x| = n pi / 2 + r."""
    quadrant, rest = _reduce(abs(x))
    return quadrant, _odd(rest, _SIN), polynomial(rest * rest, (1.0, *_COS))


def _sine(quadrant: Value, sine: Value, cosine: Value) -> Any:
    return times_sign(where(quadrant & 1, cosine, sine), quadrant << 30)


def sin(x: Value) -> Any:
    return times_sign(_sine(*_in_quadrant(x)), x)


def cos(x: Value) -> Any:
    quadrant, sine, cosine = _in_quadrant(x)
    return _sine(quadrant + 1, sine, cosine)


def tan(x: Value) -> Any:
    quadrant, sine, cosine = _in_quadrant(x)
    return times_sign(where(quadrant & 1, -cosine, sine) / where(quadrant & 1, sine, cosine), x)


def _small_arcsine(x: Value) -> tuple[Value, Value]:
    """Return whether |x| is over 1 / 2, and then acos(|x|) / 2, or else asin(|x|)."""
    size = abs(x)
    is_large = size > 0.5
    square = where(is_large, fma(size, -0.5, 0.5), x * x)
    sine = where(is_large, sqrt(square), size)
    return is_large, fma(sine * square, polynomial(square, _ASIN), sine)


def _from_right_angles(count: Any, angle: Value) -> Any:
    """`count * pi / 2 + angle`, for a count of 0, 1 or 2."""
    return fma(count, _HALF_PI[0], fma(count, _HALF_PI[1], angle))


def asin(x: Value) -> Any:
    is_large, angle = _small_arcsine(x)
    return times_sign(where(is_large, _from_right_angles(1.0, angle * -2.0), angle), x)


def acos(x: Value) -> Any:
    is_large, angle = _small_arcsine(x)
    count = where(is_large, where(x < 0.0, 2.0, coerce(0.0, x.type)), 1.0)
    return _from_right_angles(count, times_sign(where(is_large, angle * 2.0, -angle), x))


def atan2(y: Value, x: Value) -> Any:
    across, up = abs(x), abs(y)
    is_steep, is_left = up > across, x.bitcast(int32) < 0
    slope = where(is_steep, across, up) / where(is_steep, up, across)
    slope = where(across == up, (up != 0.0).to(float32), slope)  # two zeros or two infinities gave NaN
    angle = _odd(slope, _ATAN)
    count = where(is_steep, 1.0, is_left.to(float32) * 2.0)
    return times_sign(_from_right_angles(count, where(is_steep ^ is_left, -angle, angle)), y)
