"""Matrix products: the GEMM of `tz.ops.linear`, given TensorFlow's layouts."""

import terrazzo as tz
from terrazzo.formats import SCHEMES
from terrazzo.ops.gemm.cpu import blocked, dispatch
from terrazzo.ops.gemm.operands import Epilogue, Matrix
from terrazzo.ops.gemm.program import linear_program
from terrazzo.ops.rowwise.rows import my_share, workgroups_for

SCHEME = SCHEMES["fp8-block128"]
_SQUARE = 16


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
