"""The GEMMs' programs. Each checks its sizes, since C may call it, and launches the target's schedule.

A float matrix is passed as a `QuantizedOperand` with no scheme.
"""

import terrazzo as tz
from terrazzo.host.binder import flat_signature
from terrazzo.ops.gemm.cpu import dispatch as cpu
from terrazzo.ops.gemm.cpu import transposed as cpu_transposed
from terrazzo.ops.gemm.gpu import kernel as gpu
from terrazzo.ops.gemm.gpu import transposed as gpu_transposed
from terrazzo.ops.gemm.gpu.configs import Config, GpuOverride
from terrazzo.ops.gemm.gpu.stacked import stacked_gemm
from terrazzo.ops.gemm.operands import Epilogue, Matrix, require_shape
from terrazzo.ops.quantized_tensor import QuantizedOperand


@tz.function
def as_matrix(operand: QuantizedOperand, rows: tz.Index, K: tz.Index) -> Matrix:
    """An operand of [rows, K] values, in the form that the GEMM's kernels take."""
    return Matrix(operand.data, operand.scale, operand.scheme, operand.packing, rows, K, operand.extra)


@tz.program
@flat_signature("""
    x=x.data, x_scale=x.scale, w=w.data, w_scale=w.scale, rows: int = w.rows, depth: int = w.columns,
    bias, out, x_scheme: constant = x.scheme, w_scheme: constant = w.scheme, w_packing: constant = w.packing,
    fast, configs, x_extra=x.extra, w_extra=w.extra
""")
def linear_program(
    x: QuantizedOperand,
    w: QuantizedOperand,
    bias: tz.Tensor | None,
    out: tz.Tensor,
    fast: tz.Const[bool | str] = False,
    configs: tz.Const[tuple[Config, ...] | GpuOverride | cpu.CpuOverride | None] = None,
) -> None:
    """`out = x @ w.T + bias`. `configs` replaces a GPU's own configurations, or is a tuning candidate.

    `fast` is the precision, in the spelling that released bundles' variants have: False, True or "int8".
    """
    M, N, K = x.data.shape[0], w.rows, w.columns
    columns = x.data.shape[1] * (1 if x.scheme is None else x.scheme.codes_per_byte)
    tz.require(columns == K, f"x has {columns} columns; it should have {K}, as w of shape {(N, K)} has")
    require_shape("bias", bias, (N,))
    require_shape("out", out, (M, N))
    a, b = as_matrix(x, M, K).checked("x"), as_matrix(w, N, K).checked("w")
    if M == 0 or N == 0:
        return
    epilogue, precision = Epilogue(out, bias), fast if isinstance(fast, str) else "fast" if fast else "exact"
    if tz.target().is_gpu:
        gpu.gemm(a, b, epilogue, precision, None if isinstance(configs, cpu.CpuOverride) else configs)
    else:
        cpu.gemm(a, b, epilogue, precision, configs if isinstance(configs, cpu.CpuOverride) else None)


@tz.program
@flat_signature("""
    x=x.data, x_scale=x.scale, x_extra=x.extra, w=w.data, w_scale=w.scale, w_extra=w.extra,
    rows: int = w.rows, depth: int = w.columns, group_sizes, bias, out,
    x_scheme: constant = x.scheme, w_scheme: constant = w.scheme, w_packing: constant = w.packing
""")
def stacked_linear_program(
    x: QuantizedOperand,
    w: QuantizedOperand,
    group_sizes: tz.Tensor | None,
    bias: tz.Tensor | None,
    out: tz.Tensor,
) -> None:
    """A grouped GEMM over the stack w; or, without `group_sizes`, a batched one, with x and out as stacks."""
    count, M, N, K = w.data.shape[0], x.data.shape[-2], w.rows, w.columns
    batch = (count,) if group_sizes is None else ()
    a, b = as_matrix(x, M, K).checked("x", *batch), as_matrix(w, N, K).checked("w", count)
    require_shape("group_sizes", group_sizes, (count,))
    require_shape("bias", bias, (N,) if bias is None or bias.ndim == 1 else (count, N))
    require_shape("out", out, (*batch, M, N))
    if N == 0 or (group_sizes is None and count * M == 0):
        return
    (stacked_gemm if tz.target().is_gpu else cpu.grouped_gemm)(a, b, Epilogue(out, bias), group_sizes)


@tz.program
def transposed_program(x: tz.Tensor, w: QuantizedOperand, out: tz.Tensor) -> None:
    """`out = x @ w`, perhaps for a batch. The sum runs along w's rows, so w is scaled as it is decoded."""
    (*batch, M, N), K = x.shape, out.shape[-1]
    b = as_matrix(w, N, K).checked("w", *batch)
    require_shape("out", out, (*batch, M, K))
    if M == 0 or K == 0:
        return
    (gpu_transposed if tz.target().is_gpu else cpu_transposed).gemm_nn(x, b, out)
