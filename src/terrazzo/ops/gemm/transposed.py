"""`x @ w`, which is the input gradient of `linear`: its program, and the function that calls it.

The sum runs along the rows of w, where scales change, so weights are scaled as they are decoded.
"""

from typing import Any

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.host.tensors import as_dtype
from terrazzo.ops.arguments import FLOATS, check_float
from terrazzo.ops.gemm.cpu import transposed as transposed_cpu
from terrazzo.ops.gemm.gpu import transposed as transposed_gpu
from terrazzo.ops.gemm.operands import Matrix, require_shape
from terrazzo.ops.inputs import Input, refuse_gradient
from terrazzo.ops.packing import Packing, check_target
from terrazzo.ops.quantized_tensor import read_operand


@tz.program
def transposed_program(
    x: tz.Tensor,
    w: tz.Tensor,
    w_scale: tz.Tensor | None,
    w_extra: tz.Tensor | None,
    out: tz.Tensor,
    scheme: tz.Const[Scheme | None],
    packing: tz.Const[Packing | None],
) -> None:
    weights = Matrix(w, w_scale, scheme, packing, x.shape[1], out.shape[1], w_extra).checked("w")
    require_shape("out", out, (x.shape[0], weights.depth))
    if x.shape[0] == 0 or weights.depth == 0:
        return
    if tz.target().wave_size == 1:
        transposed_cpu.multiply(x, weights, out)
    else:
        transposed_gpu.multiply(x, weights, out)


def linear_transposed(x: Any, w: Any, out_dtype: Any = None) -> Any:
    """`x @ w`, for floats x of shape [..., N], and w of shape [N, K] in any form that `linear` takes."""
    refuse_gradient(w, "w")
    values, weights = Input(x, "x").with_axes(1).without_gradient(), read_operand(w, "w")
    form = weights.form
    if len(weights.shape) != 2 or weights.shape[0] != values.shape[-1]:
        raise ValueError(f"w has shape {weights.shape}; it should be [{values.shape[-1]}, K]")
    if form.scheme is None:
        check_float(form.data.dtype, "the dtype of w")
    if form.packing is not None:
        check_target(form.packing, form.data.place)
    dtype = values.dtype if out_dtype is None else as_dtype(out_dtype, "out_dtype", FLOATS)
    out = values.empty((*values.shape[:-1], weights.shape[1]), check_float(dtype, "out_dtype"))
    parts = [*(tensor for tensor, _ in weights.memory), None, None][:3]
    transposed_program(values.merged(), *parts, values.merged(1, out), form.scheme, form.packing)
    return values.result(out)
