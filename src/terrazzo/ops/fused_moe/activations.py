"""What lies between an expert's two layers, on float32 vectors or tiles."""

import math
from typing import Any, NamedTuple

import terrazzo as tz

# Abramowitz and Stegun, 7.1.26: erfc(x) to 1.5e-7, as exp(-x**2) times a polynomial in 1 / (1 + p * x).
_ERFC_P, _ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@tz.function
def _silu(gate: Any, up: Any, softcaps: Any) -> Any:
    return gate * tz.sigmoid(gate), up


@tz.function
def _gelu(gate: Any, up: Any, softcaps: Any) -> Any:
    distance = abs(gate) * math.sqrt(0.5)
    ratio, polynomial = 1 / (1 + _ERFC_P * distance), 0.0
    for term in _ERFC_TERMS:
        polynomial = (polynomial + term) * ratio
    tail = 0.5 * polynomial * tz.exp(-distance * distance)
    return gate * tz.where(gate < 0, tail, 1 - tail), up


@tz.function
def _swiglu(gate: Any, up: Any, softcaps: Any) -> Any:
    return gate * tz.sigmoid(1.702 * gate), up + 1


@tz.function
def _situv2(gate: Any, up: Any, softcaps: Any) -> Any:
    capped_gate, capped_up = [
        cap * tz.tanh(each / cap) for each, cap in zip((gate, up), softcaps, strict=True)
    ]
    return capped_gate * tz.sigmoid(gate), capped_up


# Each gives the two factors of the result.
ACTIVATIONS = {"silu": _silu, "gelu": _gelu, "swiglu": _swiglu, "situv2": _situv2}


class Activation(NamedTuple):
    factors: Any
    is_gated: bool
    limit: float | None
    softcaps: tuple[float, float] | None

    @tz.function
    def apply(self, halves: Any) -> Any:
        """`halves` holds the gate and the up projection, or the gate alone."""
        gate, up = halves[0], halves[-1]
        if self.limit is not None:
            gate, up = tz.minimum(gate, self.limit), tz.clamp(up, -self.limit, self.limit)
        gate, up = self.factors(gate, up, self.softcaps)
        return gate * up if self.is_gated else gate
