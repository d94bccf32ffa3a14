"""The GEMM's program: it checks sizes, and hands over to the schedule for the target."""

from typing import Any

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.ops.gemm import cpu, gpu
from terrazzo.ops.gemm.gpu_configs import Config
from terrazzo.ops.gemm.operands import Matrix, Output
from terrazzo.ops.packing import PADDING, Packing, band_rows
from terrazzo.ops.shuffling import SQUARE


@tz.function
def _require_shape(name: str, tensor: Any, wanted: tuple[Any, ...]) -> None:
    if tensor is not None:
        tz.require(tensor.shape == wanted, f"{name} has shape {tensor.shape}; it should be {wanted}")


@tz.function
def _check(name: str, matrix: Matrix) -> Matrix:
    shape = matrix.rows, matrix.depth
    if matrix.scheme is not None:
        _require_shape(f"the scale of {name}", matrix.scale, matrix.scheme.scale_shape(shape))
    if matrix.packing is not None and tz.target().wave_size > 1:
        shape = tz.cdiv(matrix.rows, SQUARE), tz.cdiv(matrix.depth, SQUARE) * SQUARE**2
    elif matrix.packing is not None:
        shape = tz.cdiv(matrix.rows, band_rows()), tz.cdiv(matrix.depth, PADDING) * PADDING * band_rows()
    _require_shape(name, matrix.data, shape)
    return matrix


@tz.program
def linear_program(
    x: tz.Tensor,
    x_scale: tz.Tensor | None,
    w: tz.Tensor,
    w_scale: tz.Tensor | None,
    rows: int,
    depth: int,
    bias: tz.Tensor | None,
    out: tz.Tensor,
    x_scheme: tz.Const[Scheme | None],
    w_scheme: tz.Const[Scheme | None],
    w_packing: tz.Const[Packing | None],
    fast: tz.Const[bool],
    configs: tz.Const[tuple[Config, ...] | None] = None,
) -> None:
    """`rows` and `depth` are the shape of w, which packed weights do not show.

    `configs` stands in for the GPU's own. Its last has no limit on the tokens.
    """
    count, columns = x.shape
    tz.require(
        columns == depth,
        f"x has {columns} columns; it should have {depth}, as w of shape {(rows, depth)} has",
    )
    _require_shape("bias", bias, (rows,))
    _require_shape("out", out, (count, rows))
    tokens = _check("x", Matrix(x, x_scale, x_scheme, None, count, depth))
    weights = _check("w", Matrix(w, w_scale, w_scheme, w_packing, rows, depth))
    if count == 0 or rows == 0:
        return
    if tz.target().wave_size > 1:
        gpu.multiply(tokens, weights, Output(out, bias), configs)
    else:
        cpu.multiply(tokens, weights, Output(out, bias), fast)
