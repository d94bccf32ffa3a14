"""Gathers that quantised checkpoints need: rows of a quantised table, and columns in a weight's order."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.formats.dtypes import DType
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import INDICES
from terrazzo.ops.quantization.blocks import Recipe
from terrazzo.ops.quantization.kernels import Blocks, Decoded
from terrazzo.ops.quantized_tensor import QuantizedOperand
from terrazzo.ops.rowwise.rows import store_rows


class _TableRows(NamedTuple):
    """The rows of `table` that `indices` picks, as a `RowSource`."""

    table: Blocks
    indices: tz.Tensor
    token: tz.Index = 0

    @tz.function
    def row(self, at: tz.Index) -> "_TableRows":
        index, count = self.indices[at].to(tz.int64), self.table.data.shape[0]
        tz.require(index < count, f"indices[{at}] is {index}; it should be less than {count}")
        return _TableRows(self.table, self.indices, index)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        return tz.where(self.token < 0, 0.0, Decoded(self.table, max(self.token, 0)).values(start, width))

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        """Prefetch nothing, since a step looks up few rows."""


@tz.program
def _gather_dequantized_program(
    codes: tz.Tensor,
    scales: tz.Tensor,
    extra: tz.Tensor | None,
    indices: tz.Tensor,
    out: tz.Tensor,
    scheme: tz.Const[Scheme],
) -> None:
    store_rows(_TableRows(Blocks(codes, scales, Recipe(scheme), extra), indices), out)


@tz.operator
def gather_dequantized(table: QuantizedOperand, indices: Operand, out_dtype: DType) -> Operand:
    """Return the rows `indices`, [N], of a table [V, D] that is not packed. A negative index gives zeros."""
    table, (N,) = table.unpacked(), indices.check("N", dtypes=INDICES).shape
    out = indices.empty((N, table.shape[1]), out_dtype)
    _gather_dequantized_program(table.data, table.scale, table.extra, indices, out, table.scheme)
    return out


class _Columns(NamedTuple):
    """The columns `order` of x, as a `RowSource`."""

    x: tz.Tensor
    order: tz.Tensor
    at: tz.Index = 0

    @tz.function
    def row(self, at: tz.Index) -> "_Columns":
        return _Columns(self.x, self.order, at)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        return self.x[self.at, self.order[tz.span(start, width)]]

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        """Prefetch nothing, since x has just been written."""


@tz.program
def _gather_columns_program(x: tz.Tensor, order: tz.Tensor, out: tz.Tensor) -> None:
    store_rows(_Columns(x, order), out)


@tz.operator
def gather_columns(x: Operand, order: Operand) -> Operand:
    """Return `x[..., order]`, where `order` is a permutation of x's columns."""
    order.check(x.check(..., "K").shape[-1], dtypes=INDICES)
    out = x.empty(x.shape)
    _gather_columns_program(x.flatten(), order, out.flatten())
    return out
