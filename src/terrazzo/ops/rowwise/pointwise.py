"""The elementwise steps between a model's larger operators: gains, sigmoid gates, sums and soft caps."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import check_optional, finite_number
from terrazzo.ops.rowwise.rows import Stored, store_rows


class _MultiplyAdd(NamedTuple):
    """`multiply_add` as a `RowSource`. `row_gate` is a column [T, 1]."""

    x: Stored
    factor: float | tz.Scalar
    gate: Stored | None
    row_gate: tz.Tensor | None
    addend: Stored | None
    softcap: float | None

    @tz.function
    def row(self, at: tz.Index) -> "_MultiplyAdd":
        gate, addend = [None if each is None else each.row(at) for each in (self.gate, self.addend)]
        factor = self.factor
        if self.row_gate is not None:
            factor = factor * tz.sigmoid(self.row_gate[at, 0].to(tz.float32))
        return _MultiplyAdd(self.x.row(at), factor, gate, None, addend, self.softcap)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        values = self.x.values(start, width).to(tz.float32) * self.factor
        if self.gate is not None:
            values *= tz.sigmoid(self.gate.values(start, width).to(tz.float32))
        if self.addend is not None:
            values += self.addend.values(start, width)
        return values if self.softcap is None else tz.tanh(values / self.softcap) * self.softcap

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        self.x.look_ahead(start)


@tz.program
def _multiply_add_program(
    x: tz.Tensor,
    factor: float,
    gate: tz.Tensor | None,
    row_gate: tz.Tensor | None,
    addend: tz.Tensor | None,
    softcap: float | None,
    out: tz.Tensor,
) -> None:
    gates, addends = [None if each is None else Stored(each) for each in (gate, addend)]
    store_rows(_MultiplyAdd(Stored(x), factor, gates, row_gate, addends, softcap), out)


@tz.operator
def multiply_add(
    x: Operand,
    factor: float = 1.0,
    *,
    gate: Operand | None = None,
    addend: Operand | None = None,
    softcap: float | None = None,
) -> Operand:
    """`y = x * factor * sigmoid(gate) + addend` in float32; with a `softcap` c, `c * tanh(y / c)`.

    Args:
        x: [..., D], whose dtype the result has.
        factor: A number.
        gate: Of x's shape, or [..., 1] for one gate a row.
        addend: Of x's shape.
        softcap: The bound on the result's magnitude.
    """
    *leading, D = x.check(..., "D").shape
    is_by_row = gate is not None and gate.shape[-1:] == (1,)
    check_optional(gate, *leading, 1 if is_by_row else D)
    check_optional(addend, *leading, D)
    gate, addend = (None if each is None else each.flatten() for each in (gate, addend))
    gates = (None, gate) if is_by_row else (gate, None)
    softcap = None if softcap is None else finite_number(softcap, "softcap", 1e-30)
    out = x.empty(x.shape)
    _multiply_add_program(
        x.flatten(), finite_number(factor, "factor"), *gates, addend, softcap, out.flatten()
    )
    return out
