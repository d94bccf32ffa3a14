"""Every program that the device can run. TensorFlow's callbacks cannot compile, so all are compiled first."""

import math
from collections.abc import Iterator
from typing import Any

import terrazzo as tz
from terrazzo.formats import SCHEMES
from terrazzo.host.binder import Constant
from terrazzo.host.provider import use_target
from terrazzo.host.tensors import signature_of
from terrazzo.ops.gemm.cpu import blocked, dispatch
from terrazzo.ops.gemm.operands import Epilogue, Matrix
from terrazzo.ops.gemm.program import linear_program
from terrazzo.ops.rowwise.rows import my_share, workgroups_for
from terrazzo.runtime.jit.specialization import Specialization
from terrazzo.targets.cpu.host import host_target

SCHEME = SCHEMES["fp8-block128"]
_SQUARE = 16
_LANES = 32
# Long sums go in runs of this many terms, which keeps their rounding errors small.
_RUN = 128


# Matrix products: the GEMM of `tz.ops.linear`, given TensorFlow's layouts


@tz.kernel
def _transpose(source: tz.Tensor, out: tz.Tensor) -> None:
    members, rows, columns = out.shape
    strips = tz.cdiv(rows, _SQUARE)
    first, last = my_share(members * strips)
    for unit in range(first, last):
        member, down = unit // strips, tz.span(unit % strips * _SQUARE, _SQUARE)
        for start in range(0, columns, _SQUARE):
            across = tz.span(start, _SQUARE)
            out[member, down, across] = source[member, across, down].T


@tz.program
def matmul(
    a: tz.Tensor, transpose_a: bool, b: tz.Tensor, b_step: int, out: tz.Tensor, transpose_b: tz.Const[bool]
) -> None:
    """`a` and `out` are stacks. `b` is flat, and its matrices lie `b_step` elements apart."""
    members, count, rows = out.shape
    depth = a.shape[1] if transpose_a else a.shape[2]
    if transpose_a:
        turned = tz.workspace((members, count, depth), a.dtype)
        units = members * tz.cdiv(count, _SQUARE)
        _transpose[workgroups_for(units, members * count * depth)](a, turned)
        a = turned
    strides = (b_step, depth, 1) if transpose_b else (b_step, 1, rows)
    weights = b.with_layout(tz.Layout((members, rows, depth), strides))
    x, w = Matrix(a, None, None, None, count, depth), Matrix(weights, None, None, None, rows, depth)
    if not transpose_b and members == 1 and count > blocked.MC:  # it pays to pack b
        blocked.gemm(x.member(0), w.member(0), Epilogue(out[0], None), blocked.plan_for(x, w, "exact"))
    else:
        dispatch.grouped_gemm(x, w, Epilogue(out, None), None)


@tz.program
def linear(x: tz.Tensor, codes: tz.Tensor, scale: tz.Tensor, bias: tz.Tensor, out: tz.Tensor) -> None:
    w = tz.QuantizedOperand(codes, scale, SCHEME, rows=codes.shape[0], columns=codes.shape[1])
    linear_program(tz.QuantizedOperand(x), w, bias, out)


# Activations and biases. The glue has checked the shapes.


@tz.function
def _rectified(features: tz.Vector, _: tz.Vector) -> Any:
    return tz.where(features < 0, 0.0, features)  # NaN stays


@tz.function
def _where_positive(gradients: tz.Vector, features: tz.Vector) -> Any:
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
def _column_sums(matrix: tz.Tensor, start: tz.Index) -> Any:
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
def _logits(row: tz.Tensor, start: tz.Index) -> Any:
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


def _uses(dtype: tz.DType) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Yield each program's name in the glue, the program, and the kind of each of its arguments."""
    flat, matrix, stack = (signature_of(dtype, ndim, True) for ndim in (1, 2, 3))
    codes, scale = signature_of(SCHEME.storage, 2, True), signature_of(tz.float32, 2, True)
    yield "matmul_kn", matmul, (stack, bool, flat, int, stack, Constant(False))
    yield "matmul_nk", matmul, (stack, bool, flat, int, stack, Constant(True))
    yield "linear", linear, (matrix, codes, scale, signature_of(dtype, 1, False), matrix)
    yield "relu", relu, (flat, flat)
    yield "relu_gradient", relu_gradient, (flat, flat, flat)
    yield "softmax", softmax, (matrix, matrix)
    yield "bias_add", bias_add, (stack, flat, stack)
    yield "bias_gradient", bias_gradient, (stack, flat)


def compile_programs() -> dict[tuple[str, tz.DType], Specialization]:
    compiled = {}
    with use_target(host_target()):  # even inside tz.simulate
        for dtype in (tz.float32, tz.bfloat16):
            for name, program, kinds in _uses(dtype):
                names = [parameter.name for parameter in program.parameters]
                compiled[name, dtype] = program.specialize(**dict(zip(names, kinds, strict=True)))
    return compiled
