"""SwiGLU in gpt-oss's general form, for callers that run an MoE's two GEMMs apart."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import DTypeLike, finite_number, result_dtype
from terrazzo.ops.rowwise.rows import Stored, store_rows


class _Swiglu(NamedTuple):
    """`swiglu` as a `RowSource`."""

    gate: Stored
    up: Stored
    alpha: float
    limit: float
    offset: float

    @tz.function
    def row(self, at: tz.Index) -> "_Swiglu":
        return _Swiglu(self.gate.row(at), self.up.row(at), self.alpha, self.limit, self.offset)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        gate, up = [each.values(start, width).to(tz.float32) for each in (self.gate, self.up)]
        gate, up = tz.minimum(gate, self.limit), tz.clamp(up, -self.limit, self.limit)
        return gate * tz.sigmoid(self.alpha * gate) * (up + self.offset)

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        self.gate.look_ahead(start)
        self.up.look_ahead(start)


@tz.program
def _swiglu_program(
    gate: tz.Tensor, up: tz.Tensor, alpha: float, limit: float, offset: float, out: tz.Tensor
) -> None:
    store_rows(_Swiglu(Stored(gate), Stored(up), alpha, limit, offset), out)


@tz.operator
def swiglu(
    gate: Operand,
    up: Operand,
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
) -> Operand:
    """`gate * sigmoid(alpha * gate) * (up + offset)`, where `limit` clamps the inputs as in `tz.ops.moe`."""
    up.check(*gate.check(..., "D").shape)
    out = gate.empty(gate.shape, result_dtype(out_dtype, gate.dtype))
    bound = float("inf") if limit is None else finite_number(limit, "limit", 0)
    numbers = finite_number(alpha, "alpha"), bound, finite_number(offset, "offset")
    _swiglu_program(gate.flatten(), up.flatten(), *numbers, out.flatten())
    return out
