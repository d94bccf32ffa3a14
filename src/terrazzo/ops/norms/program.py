"""RMSNorm, as a source of rows. A row is read twice, the second time from the cache."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.quantization.blocks import Recipe
from terrazzo.ops.quantization.kernels import deliver_rows
from terrazzo.ops.rows import WIDTH, Stored


class _Normalized(NamedTuple):
    """With a residual, `total` takes the sum, and it is that which is normalised."""

    x: Stored
    residual: Any
    total: Any
    weight: Any
    eps: Any
    factor: Any = None

    @tz.function
    def row(self, at: Any) -> "_Normalized":
        x, columns = self.x.row(at), self.x.matrix.shape[1]
        residual, total = [None if each is None else each.row(at) for each in (self.residual, self.total)]
        squares = 0.0
        for start in range(0, columns, WIDTH):
            values = x.values(start)
            if residual is not None:
                values = (values + residual.values(start)).to(total.matrix.dtype)
                total.matrix[at, tz.span(start, WIDTH)] = values
            squares += tz.sum(values * values)
        if residual is not None:
            tz.barrier()
        return _Normalized(x, residual, total, self.weight, self.eps, tz.rsqrt(squares / columns + self.eps))

    @tz.function
    def values(self, start: Any) -> Any:
        values = (self.x if self.total is None else self.total).values(start) * self.factor
        return values if self.weight is None else values * self.weight[tz.span(start, WIDTH)]

    @tz.function
    def look_ahead(self, start: Any) -> None:
        for each in (self.x, self.residual):
            if each is not None:
                each.look_ahead(start)


@tz.program
def rms_norm_program(
    x: tz.Tensor,
    weight: tz.Tensor | None,
    eps: float,
    residual: tz.Tensor | None,
    total: tz.Tensor | None,
    out: tz.Tensor,
    scale: tz.Tensor | None,
    extra: tz.Tensor | None,
    ceiling: tz.Tensor | None,
    recipe: tz.Const[Recipe | None],
) -> None:
    addend, sums = [None if each is None else Stored(each) for each in (residual, total)]
    deliver_rows(_Normalized(Stored(x), addend, sums, weight, eps), out, scale, extra, ceiling, recipe)
