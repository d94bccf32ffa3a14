"""`tz.ops.rms_norm`. A row is read twice, the second time from the cache."""

from typing import NamedTuple, Unpack

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.host.binder import flat_signature
from terrazzo.host.operands import Operand
from terrazzo.ops.checks import DTypeLike, check_optional, finite_number
from terrazzo.ops.quantization.kernels import FLAT_OUTPUT, Blocks, store_or_quantize
from terrazzo.ops.quantization.operator import Options, allocate_output, flatten_output, result_of
from terrazzo.ops.quantized_tensor import QuantizedOperand
from terrazzo.ops.rowwise.rows import (
    THREADS,
    WIDTH,
    Stored,
    my_share,
    prefetch_tile,
    tile_width,
    workgroups_for,
)

# Rows as short as an attention head would leave most of a tile empty, so several share one.
_SHORT = 128
# A row whose mean square overflows, or is under _TINY, is multiplied by a power of two and summed again.
_TINY, _SHRINK, _GROW = 2.0**-100, 2.0**-80, 2.0**90


@tz.function
def _gain_for(mean_square: tz.Value) -> tz.Value:
    """The power of two that brings a row's squares into the range of float32, or 1 if they are in it."""
    gain = tz.where(mean_square > tz.float32.max, _SHRINK, tz.where(mean_square < _TINY, _GROW, 1.0))
    return gain.to(tz.float32)


@tz.function
def _gains(weight: tz.Tensor, columns: tz.Span, offset: float | None) -> tz.Tile:
    gains = weight[columns].to(tz.float32)
    return gains if offset is None else gains + offset


@tz.function
def _squares(values: tz.Tile) -> tz.Value:
    """A tile's squares. A GPU sums them at once, since a tile of partial sums would take many registers."""
    return tz.sum(values * values) if tz.target().is_gpu else values * values


class _Normalized(NamedTuple):
    """RMSNorm as a `RowSource`. With a residual, the sum is stored in `total`, and is what is normalised."""

    x: Stored
    residual: Stored | None
    total: Stored | None
    weight: tz.Tensor | None
    eps: float
    offset: float | None  # what is added to the weight
    x_scale: float | None  # x's factor in the sum
    # The reciprocal of one row's root mean square, which `row` computes.
    factor: tz.Scalar | None = None

    @tz.function
    def row(self, at: tz.Index) -> "_Normalized":
        x, columns = self.x.row(at), self.x.matrix.shape[1]
        residual, total = [None if each is None else each.row(at) for each in (self.residual, self.total)]
        width = tile_width(is_narrow=True)
        squares = tz.zeros(1 if tz.target().is_gpu else width)
        for start in range(0, columns, width):
            if self.weight is not None and not tz.target().is_gpu:  # in decode, the weight comes from DRAM
                tz.prefetch(self.weight, start)
            values = x.values(start, width)
            if residual is not None and total is not None:
                values = values if self.x_scale is None else values * self.x_scale
                values = (values + residual.values(start, width)).to(total.matrix.dtype)
                total.matrix[at, tz.span(start, width)] = values
            squares += _squares(values)
        if residual is not None:
            tz.barrier()
        mean_square = tz.sum(squares) / columns
        gain = _gain_for(mean_square + self.eps)
        if gain != 1:
            squares = tz.zeros(1 if tz.target().is_gpu else width)
            for start in range(0, columns, width):
                scaled = (x if total is None else total).values(start, width) * gain
                squares += _squares(scaled)
            mean_square = tz.sum(squares) / columns
        factor = tz.rsqrt(mean_square + self.eps * gain * gain) * gain
        return _Normalized(x, residual, total, self.weight, self.eps, self.offset, self.x_scale, factor)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        if width < WIDTH:  # memory would be idle in this second pass
            prefetch_tile(self.x.matrix, min(self.x.at + 1, self.x.matrix.shape[0] - 1), start, width)
        values = (self.x if self.total is None else self.total).values(start, width) * self.factor
        return (
            values
            if self.weight is None
            else values * _gains(self.weight, tz.span(start, width), self.offset)
        )

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        for each in (self.x, self.residual):
            if each is not None:
                each.look_ahead(start)


@tz.kernel
def _normalize_short_rows(
    x: tz.Tensor, weight: tz.Tensor | None, eps: float, offset: float | None, out: tz.Tensor
) -> None:
    tz.set_workgroup(THREADS)
    height, columns = WIDTH // _SHORT, tz.span(0, _SHORT)
    weights = 1.0 if weight is None else _gains(weight, columns, offset)[None, :]
    first, last = my_share(tz.cdiv(x.shape[0], height))
    for top in range(first * height, last * height, height):
        values = x[tz.span(top, height), columns].to(tz.float32)
        means = tz.sum(values * values, axis=1) / x.shape[1] + eps
        gains = _gain_for(means)
        if tz.any(gains != 1):
            values *= gains[:, None]
            means = tz.sum(values * values, axis=1) / x.shape[1] + eps * gains * gains
        out[tz.span(top, height), columns] = values * tz.rsqrt(means)[:, None] * weights


@tz.function
def _normalize(
    x: tz.Tensor,
    weight: tz.Tensor | None,
    eps: float,
    residual: tz.Tensor | None,
    total: tz.Tensor | None,
    out: Blocks,
    offset: float | None = None,
    x_scale: float | None = None,
) -> None:
    rows, columns = x.shape
    if residual is None and out.recipe is None and columns <= _SHORT:
        workgroups = workgroups_for(tz.cdiv(rows, WIDTH // _SHORT), rows * columns)
        _normalize_short_rows[workgroups](x, weight, eps, offset, out.data)
        return
    addend, sums = [None if each is None else Stored(each) for each in (residual, total)]
    source = _Normalized(Stored(x), addend, sums, weight, eps, offset, x_scale)
    store_or_quantize(source, out, is_narrow=True, whole_rows=True)


@tz.program
@flat_signature(f"x, weight, eps, residual, total, {FLAT_OUTPUT}")
def rms_norm_program(
    x: tz.Tensor,
    weight: tz.Tensor | None,
    eps: float,
    residual: tz.Tensor | None,
    total: tz.Tensor | None,
    out: Blocks,
) -> None:
    _normalize(x, weight, eps, residual, total, out)


@tz.operator(ignores_gradient="options")
def rms_norm(
    x: Operand,
    weight: Operand | None = None,
    *,
    eps: float = 1e-6,
    residual: Operand | None = None,
    out_dtype: DTypeLike | None = None,
    scheme: str | Scheme | None = None,
    **options: Unpack[Options],
) -> Operand | QuantizedOperand | tuple[Operand | QuantizedOperand, Operand]:
    """RMSNorm along the last axis: `x / sqrt(mean(x**2) + eps) * weight`, computed in float32.

    Args:
        x: [..., D], in float32, bfloat16 or float16.
        weight: The gains, [D]; by default ones.
        eps: What is added to the mean square.
        residual: A float tensor of x's shape. With one, `x + residual` is rounded to the residual's dtype,
            and is normalised in place of x.
        out_dtype: The dtype of a float result; by default that of `x`.
        scheme: A quantisation scheme. With one, the float32 values are quantised in the same pass.
        **options: With a `scheme`, the options of `tz.quantize`.

    Returns:
        A new tensor [..., D], or with a `scheme` a `QuantizedTensor`. With a `residual`, the pair of that
        result and the sum `x + residual`.
    """
    check_optional(weight, x.check(..., "D").shape[-1])
    eps = finite_number(eps, "eps", 0)
    out = allocate_output(x, x.shape, out_dtype, scheme, options)
    if residual is None:
        rms_norm_program(x.flatten(), weight, eps, None, None, flatten_output(out, x))
        return result_of(out)
    total = x.empty(x.shape, residual.check(*x.shape).dtype)
    rms_norm_program(x.flatten(), weight, eps, residual.flatten(), total.flatten(), flatten_output(out, x))
    return result_of(out), total


@tz.program
def _decoder_norm_program(
    x: tz.Tensor,
    weight: tz.Tensor,
    eps: float,
    residual: tz.Tensor | None,
    total: tz.Tensor | None,
    out: Blocks,
    offset: float,
    x_scale: float,
) -> None:
    _normalize(x, weight, eps, residual, total, out, offset, x_scale)


@tz.operator
def decoder_norm(
    x: Operand,
    weight: Operand,
    eps: float,
    offset: float,
    residual: Operand | None = None,
    x_scale: float = 1.0,
) -> Operand | tuple[Operand, Operand]:
    """`rms_norm` with the gains `offset + weight`, and, with a residual, the sum `x * x_scale + residual`."""
    weight.check(x.check(..., "D").shape[-1])
    out = x.empty(x.shape)
    given = x.flatten(), weight, finite_number(eps, "eps", 0)
    rest = Blocks(out.flatten()), finite_number(offset, "offset"), finite_number(x_scale, "x_scale")
    if residual is None:
        _decoder_norm_program(*given, None, None, *rest)
        return out
    total = x.empty(x.shape, residual.check(*x.shape).dtype)
    _decoder_norm_program(*given, residual.flatten(), total.flatten(), *rest)
    return out, total
