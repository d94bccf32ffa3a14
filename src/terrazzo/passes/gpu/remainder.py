"""The exact remainder of floats, for which GPUs have neither an instruction nor a library."""

import math
from typing import Any

from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.ops import reductions


@function
def _anywhere(condition: Any) -> Any:
    return reductions.any(condition) if condition.shape else condition


@function
def remainder(a: Any, b: Any) -> Any:
    """Long division: each subtraction is of numbers within a factor of two, so it is exact."""
    rest, divisor = abs(a), abs(b)
    is_defined = (rest < math.inf) & (divisor > 0)
    multiple = divisor
    while _anywhere(is_defined & (multiple * 2 <= rest)):
        multiple = where(multiple * 2 <= rest, multiple * 2, multiple)
    while _anywhere(is_defined & (rest >= divisor)):
        rest, multiple = where((rest >= multiple) & (rest >= divisor), rest - multiple, rest), multiple / 2
    return where(is_defined, where(a < 0, -rest, where(a == 0, a, rest)), math.nan)
