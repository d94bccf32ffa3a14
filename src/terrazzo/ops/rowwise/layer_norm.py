"""LayerNorm, which the indexer of sparse attention applies to its keys."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import finite_number
from terrazzo.ops.rowwise.rows import Stored, store_rows, tile_width


class _Standardized(NamedTuple):
    """LayerNorm as a `RowSource`. `row` computes one row's mean, and the reciprocal of its deviation."""

    x: Stored
    weight: tz.Tensor
    bias: tz.Tensor
    eps: float
    mean: tz.Scalar | None = None
    factor: tz.Scalar | None = None

    @tz.function
    def row(self, at: tz.Index) -> "_Standardized":
        x, columns, total, squares = self.x.row(at), self.x.matrix.shape[1], 0.0, 0.0
        width = tile_width()
        for start in range(0, columns, width):
            total += tz.sum(x.values(start, width).to(tz.float32))
        mean = total / columns
        for start in range(0, columns, width):
            centered = tz.where(tz.span(start, width) < columns, x.values(start, width) - mean, 0.0)
            squares += tz.sum(centered * centered)
        factor = tz.rsqrt(squares / columns + self.eps)
        return _Standardized(x, self.weight, self.bias, self.eps, mean, factor)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        columns = tz.span(start, width)
        centered = self.x.values(start, width) - self.mean
        return centered * self.factor * self.weight[columns] + self.bias[columns]

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        self.x.look_ahead(start)


@tz.program
def _layer_norm_program(x: tz.Tensor, weight: tz.Tensor, bias: tz.Tensor, eps: float, out: tz.Tensor) -> None:
    store_rows(_Standardized(Stored(x), weight, bias, eps), out, whole_rows=True)


@tz.operator
def layer_norm(x: Operand, weight: Operand, bias: Operand, eps: float) -> Operand:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis, computed in float32."""
    D, out = x.check(..., "D").shape[-1], x.empty(x.shape)
    eps = finite_number(eps, "eps", 0)
    _layer_norm_program(x.flatten(), weight.check(D), bias.check(D), eps, out.flatten())
    return out
