"""The GEMM's program: it checks sizes, and hands over to the schedule for the target."""

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.ops.gemm.cpu import dispatch as cpu
from terrazzo.ops.gemm.gpu import kernel as gpu
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.operands import Matrix, Output, require_shape
from terrazzo.ops.gemm.variations import CpuVariation, GpuVariation
from terrazzo.ops.packing import Packing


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
    configs: tz.Const[tuple[Config, ...] | CpuVariation | GpuVariation | None] = None,
    x_extra: tz.Tensor | None = None,
    w_extra: tz.Tensor | None = None,
) -> None:
    """`rows` and `depth` are the shape of w, which packed weights do not show.

    `configs` stands in for the GPU's own. Its last has no limit on the tokens. Or it is a variation.
    """
    count, columns = x.shape[0], x.shape[1] * (1 if x_scheme is None else x_scheme.codes_per_byte)
    tz.require(
        columns == depth,
        f"x has {columns} columns; it should have {depth}, as w of shape {(rows, depth)} has",
    )
    require_shape("bias", bias, (rows,))
    require_shape("out", out, (count, rows))
    tokens = Matrix(x, x_scale, x_scheme, None, count, depth, x_extra).checked("x")
    weights = Matrix(w, w_scale, w_scheme, w_packing, rows, depth, w_extra).checked("w")
    if count == 0 or rows == 0:
        return
    if tz.target().wave_size > 1:
        given = configs.of(gpu.configs_for(tokens, weights)) if isinstance(configs, GpuVariation) else configs
        gpu.multiply(tokens, weights, Output(out, bias), None if isinstance(given, CpuVariation) else given)
    else:
        variation = configs if isinstance(configs, CpuVariation) else None
        cpu.multiply(tokens, weights, Output(out, bias), fast, variation)
