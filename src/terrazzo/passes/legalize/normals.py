"""Normal random numbers, with the same bits on every target.

Only correctly rounded operations appear here: no `fma`, which some CPUs round twice, and no approximations.
"""

from typing import Any

from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.values import Value
from terrazzo.lang.ops.maths import sqrt
from terrazzo.passes.legalize.exponentials import LN2, split_exponent
from terrazzo.passes.legalize.floats import ROUNDER, polynomial

_LEAST_UNIFORM = 1e-7
# Minimax fits: log(1 + f) / f from sqrt(1/2) - 1 to sqrt(2) - 1, and sin(2 pi t) / t in t**2, up to t = 1/4.
_LOG = (
    1.0,
    -0.4999999,
    0.33333948,
    -0.25001785,
    0.19962157,
    -0.1657003,
    0.14916763,
    -0.14309868,
    0.087405376,
)
_SINE = (6.283185, -41.341618, 81.59865, -76.496025, 39.13364)


def box_muller(uniform: Value, turns: Value, phase: float) -> Any:
    n, mantissa = split_exponent(where(uniform < _LEAST_UNIFORM, _LEAST_UNIFORM, uniform))
    f = mantissa - 1.0
    radius = sqrt((n * LN2 + f * polynomial(f, _LOG, fused=False)) * -2.0)
    turns -= phase
    t = 0.25 - abs(turns - ((turns + ROUNDER) - ROUNDER))
    return radius * (t * polynomial(t * t, _SINE, fused=False))
