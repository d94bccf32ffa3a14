"""The device's programs that stream through their operands. The glue has checked the shapes."""

import math
from typing import Any

import terrazzo as tz
from terrazzo.ops.rowwise.rows import my_share, workgroups_for

_LANES = 32
# Long sums go in runs of this many terms, which keeps their rounding errors small.
_RUN = 128


@tz.function
def _rectified(features: Any, _: Any) -> Any:
    return tz.where(features < 0, 0.0, features)  # NaN stays


@tz.function
def _where_positive(gradients: Any, features: Any) -> Any:
    return gradients * tz.where(features > 0, 1.0, 0.0)  # a product, as in TensorFlow: NaN stays


@tz.kernel
def _combine(x: tz.Tensor, y: tz.Tensor, out: tz.Tensor, formula: tz.Const[Any]) -> None:
    first, last = my_share(tz.cdiv(out.shape[0], _LANES))
    for start in range(first * _LANES, last * _LANES, _LANES):
        some = tz.lanes(start, _LANES)
        out[some] = formula(x[some], y[some])


@tz.program
def relu(features: tz.Tensor, out: tz.Tensor) -> None:
    _combine[workgroups_for(out.shape[0], out.shape[0])](features, features, out, _rectified)


@tz.program
def relu_gradient(gradients: tz.Tensor, features: tz.Tensor, out: tz.Tensor) -> None:
    _combine[workgroups_for(out.shape[0], out.shape[0])](gradients, features, out, _where_positive)


@tz.kernel
def _add_bias(x: tz.Tensor, bias: tz.Tensor, out: tz.Tensor, biases_rows: bool) -> None:
    first, last = my_share(out.shape[0])
    for row in range(first, last):
        for start in range(0, out.shape[1], _LANES):
            some = tz.lanes(start, _LANES)
            out[row, some] = x[row, some] + (bias[row % bias.shape[0]] if biases_rows else bias[some])


@tz.program
def bias_add(x: tz.Tensor, bias: tz.Tensor, out: tz.Tensor) -> None:
    """`x` and `out` are [before, channel, after]."""
    before, channels, after = x.shape
    rows, columns = (before, channels) if after == 1 else (before * channels, after)
    matrix, result = x.reshape(rows, columns), out.reshape(rows, columns)
    _add_bias[workgroups_for(rows, rows * columns)](matrix, bias, result, after != 1)


@tz.function
def _column_sums(matrix: tz.Tensor, start: Any) -> Any:
    total = tz.splat(0.0, _LANES)
    for top in range(0, matrix.shape[0], _RUN):
        part = tz.splat(0.0, _LANES)
        for row in range(top, min(top + _RUN, matrix.shape[0])):
            part += matrix[row, tz.lanes(start, _LANES)]
        total += part
    return total


@tz.kernel
def _sum_columns(matrix: tz.Tensor, out: tz.Tensor) -> None:
    first, last = my_share(tz.cdiv(out.shape[0], _LANES))
    for start in range(first * _LANES, last * _LANES, _LANES):
        out[tz.lanes(start, _LANES)] = _column_sums(matrix, start)


@tz.kernel
def _sum_channels(x: tz.Tensor, out: tz.Tensor) -> None:
    first, last = my_share(out.shape[0])
    for channel in range(first, last):
        total = tz.splat(0.0, _LANES, tz.float64)
        for start in range(0, x.shape[2], _LANES):
            total += _column_sums(x[:, channel], start)
        out[channel] = tz.sum(total).to(tz.float32)


@tz.program
def bias_gradient(x: tz.Tensor, out: tz.Tensor) -> None:
    """`x` is [before, channel, after]."""
    before, channels, after = x.shape
    workgroups = workgroups_for(channels, before * channels * after)
    if after == 1:
        _sum_columns[workgroups](x.reshape(before, channels), out)
    else:
        _sum_channels[workgroups](x, out)


@tz.function
def _logits(row: tz.Tensor, start: Any) -> Any:
    return row.load(tz.lanes(start, _LANES), -math.inf).to(tz.float32)


@tz.kernel
def _softmax(x: tz.Tensor, out: tz.Tensor) -> None:
    """A NaN or an infinity makes its row's total NaN, and so the whole row."""
    (first, last), columns = my_share(x.shape[0]), x.shape[1]
    for row in range(first, last):
        peaks, total = tz.splat(-math.inf, _LANES), tz.splat(0.0, _LANES)
        for start in range(0, columns, _LANES):
            peaks = tz.maximum(peaks, _logits(x[row], start))
        peak = tz.max(peaks)
        for left in range(0, columns, _RUN * _LANES):
            part = tz.splat(0.0, _LANES)
            for start in range(left, min(left + _RUN * _LANES, columns), _LANES):
                weights = tz.exp(_logits(x[row], start) - peak)
                part += weights
                if out.dtype is tz.float32:  # a narrower one would round twice
                    out[row, tz.lanes(start, _LANES)] = weights
            total += part
        factor = 1 / tz.sum(total)
        for start in range(0, columns, _LANES):
            some = tz.lanes(start, _LANES)
            kept = out[row, some] if out.dtype is tz.float32 else tz.exp(_logits(x[row], start) - peak)
            out[row, some] = kept * factor


@tz.program
def softmax(x: tz.Tensor, out: tz.Tensor) -> None:
    _softmax[workgroups_for(x.shape[0], x.shape[0] * x.shape[1])](x, out)
