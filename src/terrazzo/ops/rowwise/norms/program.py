"""RMSNorm, as a source of rows. A row is read twice, the second time from the cache."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.quantization.blocks import Recipe
from terrazzo.ops.quantization.kernels import deliver_rows
from terrazzo.ops.rowwise.rows import THREADS, WIDTH, Stored, my_share, workgroups_for

# Rows as short as an attention head would leave most of a tile empty, so several share one.
_SHORT = 128
# A row whose mean square overflows, or is under _TINY, is multiplied by a power of two and summed again.
_TINY, _SHRINK, _GROW = 2.0**-100, 2.0**-80, 2.0**90


@tz.function
def _gain_for(mean_square: Any) -> Any:
    return tz.where(mean_square > tz.float32.max, _SHRINK, tz.where(mean_square < _TINY, _GROW, 1.0)).to(
        tz.float32
    )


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
            if residual is not None and total is not None:
                values = (values + residual.values(start)).to(total.matrix.dtype)
                total.matrix[at, tz.span(start, WIDTH)] = values
            squares += tz.sum(values * values)
        if residual is not None:
            tz.barrier()
        gain = _gain_for(squares / columns + self.eps)
        if gain != 1:
            squares = 0.0
            for start in range(0, columns, WIDTH):
                scaled = (x if total is None else total).values(start) * gain
                squares += tz.sum(scaled * scaled)
        factor = tz.rsqrt(squares / columns + self.eps * gain * gain) * gain
        return _Normalized(x, residual, total, self.weight, self.eps, factor)

    @tz.function
    def values(self, start: Any) -> Any:
        values = (self.x if self.total is None else self.total).values(start) * self.factor
        return values if self.weight is None else values * self.weight[tz.span(start, WIDTH)]

    @tz.function
    def look_ahead(self, start: Any) -> None:
        for each in (self.x, self.residual):
            if each is not None:
                each.look_ahead(start)


@tz.kernel
def _normalize_short_rows(x: tz.Tensor, weight: tz.Tensor | None, eps: float, out: tz.Tensor) -> None:
    tz.set_workgroup(THREADS)
    height, columns = WIDTH // _SHORT, tz.span(0, _SHORT)
    weights = 1.0 if weight is None else weight[columns].to(tz.float32)[None, :]
    first, last = my_share(tz.cdiv(x.shape[0], height))
    for top in range(first * height, last * height, height):
        values = x[tz.span(top, height), columns].to(tz.float32)
        means = tz.sum(values * values, axis=1) / x.shape[1] + eps
        gains = _gain_for(means)
        if tz.any(gains != 1):
            values *= gains[:, None]
            means = tz.sum(values * values, axis=1) / x.shape[1] + eps * gains * gains
        out[tz.span(top, height), columns] = values * tz.rsqrt(means)[:, None] * weights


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
    rows, columns = x.shape
    if residual is None and recipe is None and columns <= _SHORT:
        _normalize_short_rows[workgroups_for(tz.cdiv(rows, WIDTH // _SHORT), rows * columns)](
            x, weight, eps, out
        )
        return
    addend, sums = [None if each is None else Stored(each) for each in (residual, total)]
    deliver_rows(_Normalized(Stored(x), addend, sums, weight, eps), out, scale, extra, ceiling, recipe)
