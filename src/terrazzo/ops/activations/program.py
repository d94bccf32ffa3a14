"""`silu(gate) * up`, as a source of rows."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.quantization.blocks import Recipe
from terrazzo.ops.quantization.kernels import deliver_rows
from terrazzo.ops.rows import Stored


class _Gated(NamedTuple):
    gate: Stored
    up: Stored

    @tz.function
    def row(self, at: Any) -> "_Gated":
        return _Gated(self.gate.row(at), self.up.row(at))

    @tz.function
    def values(self, start: Any) -> Any:
        gate, up = self.gate.values(start).to(tz.float32), self.up.values(start)
        return gate / (1.0 + tz.exp(-gate)) * up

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
