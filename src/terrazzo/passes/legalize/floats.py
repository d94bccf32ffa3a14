"""What the expansions of float32 functions share: polynomials, bit tricks and the chip's approximations."""

import math
from collections.abc import Sequence
from typing import Any

from terrazzo.formats.dtypes import float32, int32
from terrazzo.lang.core.arithmetic import apply, where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.ops import reductions
from terrazzo.lang.ops.maths import fma

SIGN = -(1 << 31)
LEAST_NORMAL = 2.0**-126
# Adding this leaves the nearest integer in a float's low bits.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
WIDE_ROUNDER = 1.5 * 2**52


def polynomial(x: Value, coefficients: Sequence[float], *, fused: bool = True) -> Any:
    """Evaluate by Horner's rule. The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient) if fused else total * x + coefficient
    return total


def limited(x: Value, low: float, high: float) -> Any:
    """Clamp, keeping NaN. Unlike `tz.clamp`, this takes two instructions on x86."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def times_sign(value: Value, x: Value) -> Any:
    """`value`, negated where the sign bit of `x` is set."""
    return (value.bitcast(int32) ^ (x.bitcast(int32) & SIGN)).bitcast(float32)


def minnum(a: Value, b: Any) -> Any:
    return apply("minnum", a.type, False, a, b)


def maxnum(a: Value, b: Any) -> Any:
    return apply("maxnum", a.type, False, a, b)


@function
def anywhere(condition: Value) -> Any:
    return reductions.any(condition) if condition.shape else condition


def has_instruction(name: str, ulps: float = math.inf) -> bool:
    """Whether the target approximates the function `name` in hardware, with at most this error."""
    errors = current().target.approximations
    return name in errors and errors[name] <= ulps


def approximate(name: str, x: Value) -> Any:
    """Apply the hardware's approximation, which takes subnormal inputs and results as zero."""
    return emit("approximate", (x,), x.type, function=name)


def reciprocal(x: Value) -> Any:
    """`1 / x` within an ulp, where both are normal numbers."""
    return approximate("reciprocal", x) if has_instruction("reciprocal", ulps=1) else 1 / x
