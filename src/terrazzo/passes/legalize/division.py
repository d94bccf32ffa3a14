"""Quotients, remainders and reciprocal roots."""

import math
from typing import Any

from terrazzo.formats.dtypes import float32
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.values import Value
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.ops.maths import sqrt
from terrazzo.passes.legalize.floats import LEAST_NORMAL, anywhere, approximate, has_instruction


def rsqrt(x: Value) -> Any:
    if x.dtype is not float32 or not has_instruction("rsqrt", ulps=1):
        return 1 / sqrt(x)
    is_subnormal = x < LEAST_NORMAL
    root = approximate("rsqrt", where(is_subnormal, x * 2.0**24, x))
    return where(is_subnormal, root * 2.0**12, root)


@function
def remainder(a: Value, b: Value) -> Any:
    """The exact remainder by long division: each subtraction is of numbers within a factor of two."""
    rest, divisor = abs(a), abs(b)
    is_defined = (rest < math.inf) & (divisor > 0)
    multiple = divisor
    while anywhere(is_defined & (multiple * 2 <= rest)):
        multiple = where(multiple * 2 <= rest, multiple * 2, multiple)
    while anywhere(is_defined & (rest >= divisor)):
        rest, multiple = where((rest >= multiple) & (rest >= divisor), rest - multiple, rest), multiple / 2
    return where(is_defined, where(a < 0, -rest, where(a == 0, a, rest)), math.nan)
