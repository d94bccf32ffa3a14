"""The CPU's program. Few tokens are bound by memory and many by arithmetic, so there are two schedules."""

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.ops.gemm import cpu_panels, cpu_stream
from terrazzo.ops.gemm.operands import Matrix


@tz.function
def _matrix(name: str, data: tz.Tensor, scale: tz.Tensor | None, scheme: Scheme | None) -> Matrix:
    if scheme is None or scale is None:
        return Matrix(data, None, 0)
    wanted = tz.cdiv(data.shape[0], scheme.block[0]), tz.cdiv(data.shape[1], scheme.block[1])
    tz.require(scale.shape == wanted, f"the scale of {name} has shape {scale.shape}; it should be {wanted}")
    return Matrix(data, scale, scheme.block[0].bit_length() - 1)


@tz.program
def linear_program(
    x: tz.Tensor,
    x_scale: tz.Tensor | None,
    w: tz.Tensor,
    w_scale: tz.Tensor | None,
    bias: tz.Tensor | None,
    out: tz.Tensor,
    x_scheme: tz.Const[Scheme | None],
    w_scheme: tz.Const[Scheme | None],
    w_is_free_of_nan: tz.Const[bool],
    fast: tz.Const[bool],
) -> None:
    (tokens, depth), rows = x.shape, w.shape[0]
    tz.require(
        depth == w.shape[1],
        f"x has {depth} columns; it should have {w.shape[1]}, as w of shape {w.shape} has",
    )
    tz.require(out.shape == (tokens, rows), f"out has shape {out.shape}; it should be {(tokens, rows)}")
    if bias is not None:
        tz.require(
            bias.shape[0] == rows, f"bias has shape {bias.shape}; it should be {(rows,)}, for the rows of w"
        )
    activations, weights = _matrix("x", x, x_scale, x_scheme), _matrix("w", w, w_scale, w_scheme)
    if tokens == 0 or rows == 0:
        return
    if tokens <= cpu_stream.max_tokens():
        cpu_stream.multiply(activations, weights, bias, out, w_is_free_of_nan)
    else:
        cpu_panels.multiply(activations, weights, bias, out, w_is_free_of_nan, fast)
