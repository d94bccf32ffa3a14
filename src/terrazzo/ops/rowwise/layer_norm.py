"""LayerNorm, which the indexer of sparse attention applies to its keys."""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import finite_number
from terrazzo.ops.rowwise.rows import WIDTH, Stored, store_rows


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
        for start in range(0, columns, WIDTH):
            total += tz.sum(x.values(start).to(tz.float32))
        mean = total / columns
        for start in range(0, columns, WIDTH):
            centered = tz.where(tz.span(start, WIDTH) < columns, x.values(start) - mean, 0.0)
            squares += tz.sum(centered * centered)
        factor = tz.rsqrt(squares / columns + self.eps)
        return _Standardized(x, self.weight, self.bias, self.eps, mean, factor)

    @tz.function
    def values(self, start: tz.Index) -> tz.Tile:
        columns = tz.span(start, WIDTH)
        return (self.x.values(start) - self.mean) * self.factor * self.weight[columns] + self.bias[columns]

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        self.x.look_ahead(start)


@tz.program
def _layer_norm_program(x: tz.Tensor, weight: tz.Tensor, bias: tz.Tensor, eps: float, out: tz.Tensor) -> None:
    store_rows(_Standardized(Stored(x), weight, bias, eps), out)


@tz.operator
def layer_norm(x: Operand, weight: Operand, bias: Operand, eps: float) -> Operand:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis, computed in float32."""
    D, out = x.check(..., "D").shape[-1], x.empty(x.shape)
    eps = finite_number(eps, "eps", 0)
    _layer_norm_program(x.flatten(), weight.check(D), bias.check(D), eps, out.flatten())
    return out
