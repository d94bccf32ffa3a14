"""`silu(gate) * up`, as a source of rows."""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.quantization.blocks import Recipe
from terrazzo.ops.quantization.kernels import deliver_rows
from terrazzo.ops.rowwise.rows import Stored

_LOG2_E = math.log2(math.e)
# Adding this leaves the nearest integer in a float's low bits, with the bias of an exponent.
_ROUNDER = 1.5 * 2**23 + 127
# The polynomial nearest to 2**f between -1/2 and 1/2, from the highest power down.
_POWER_OF_TWO = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)


@tz.function
def silu(x: Any) -> Any:
    """Half the work of `tz.exp`, since an exponential that is added to 1 need not underflow gradually."""
    limited = tz.where(x < 87.0, x, 87.0)
    limited = tz.where(limited > -89.0, limited, -89.0)
    rounded = tz.fma(limited, -_LOG2_E, _ROUNDER)
    fraction, power = tz.fma(limited, -_LOG2_E, _ROUNDER - rounded), _POWER_OF_TWO[0]
    for coefficient in _POWER_OF_TWO[1:]:
        power = tz.fma(power, fraction, coefficient)
    return x / tz.fma(power, (rounded.bitcast(tz.int32) << 23).bitcast(tz.float32), 1.0)


class _Gated(NamedTuple):
    gate: Stored
    up: Stored

    @tz.function
    def row(self, at: Any) -> "_Gated":
        return _Gated(self.gate.row(at), self.up.row(at))

    @tz.function
    def values(self, start: Any) -> Any:
        gate, up = self.gate.values(start).to(tz.float32), self.up.values(start)
        return silu(gate) * up

    @tz.function
    def look_ahead(self, start: Any) -> None:
        self.gate.look_ahead(start)
        self.up.look_ahead(start)


@tz.program
def silu_mul_program(
    gate: tz.Tensor,
    up: tz.Tensor,
    out: tz.Tensor,
    scale: tz.Tensor | None,
    extra: tz.Tensor | None,
    ceiling: tz.Tensor | None,
    recipe: tz.Const[Recipe | None],
) -> None:
    deliver_rows(_Gated(Stored(gate), Stored(up)), out, scale, extra, ceiling, recipe)
