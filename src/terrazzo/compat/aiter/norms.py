"""AITER's norms and gated activations, with their residuals and their quantising forms."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from terrazzo import ops
from terrazzo.compat.adapters import FP8, adapter, as_rows, check_axes, copy_out, fill, one_of, reshape_to
from terrazzo.compat.aiter.enums import QuantType, look_up
from terrazzo.compat.aiter.quantizers import by_column, fill_quantized, fused_quantize, quantize_matrix
from terrazzo.compat.operands import Quantized, format_of
from terrazzo.ops.rowwise.activations import gated_activation
from terrazzo.ops.rowwise.layer_norm import layer_norm
from terrazzo.ops.rowwise.norms import decoder_norm
from terrazzo.ops.rowwise.pointwise import multiply_add

# The least amax of `fused_rms_gated_fp8_group_quant`.
_GATED_MIN_AMAX = 1 / 512
_GROUPS = {QuantType.No: 0, QuantType.per_Token: 0, QuantType.per_1x32: 32}
_GROUPS |= dict.fromkeys([each for each in QuantType if each.name.endswith("x128")], 128)


def _norm(
    x: Tensor, weight: Any, eps: Any, residual: Tensor | None = None, is_gemma: bool = False
) -> tuple[Tensor, Any]:
    """RMSNorm, and the sum with the residual or None. Gemma's gains are `1 + weight`."""
    if is_gemma:
        results = decoder_norm(x, weight, eps, 1.0, residual)
    else:
        results = ops.rms_norm(x, weight, eps=eps, residual=residual)
    return (results, None) if residual is None else results


def _quantized_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    dtype: Any,
    group: int | None,
    **options: Any,
) -> tuple[Quantized, Any]:
    addend = None if residual is None else as_rows(residual, "the residual")
    norm = partial(ops.rms_norm, as_rows(x, "input"), weight, eps=eps, residual=addend)
    return fused_quantize(norm, dtype, group or None, **options)


@adapter(refuses="use_model_sensitive_rmsnorm")
def rms_norm(input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0) -> Tensor:
    return _norm(input, weight, epsilon)[0]


@adapter(refuses="use_model_sensitive_rmsnorm")
def rmsnorm2d_fwd(
    input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0
) -> Tensor:
    return _norm(input, weight, epsilon)[0]


@adapter(refuses="use_model_sensitive_rmsnorm", fills="out residual_out")
def rmsnorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    result, total = _norm(input, weight, epsilon, residual_in, gemma_norm)
    fill(out, "out", result)
    fill(residual_out, "residual_out", total)


@adapter(refuses="shuffle_scale gemma_norm", fills="out scale")
def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """A `group_size` of 0 gives each row one scale."""
    result, _ = _quantized_norm(
        input, weight, epsilon, None, out.dtype, group_size, is_mx=scale.itemsize == 1
    )
    fill_quantized(out, scale, "scale", result)


@adapter(refuses="shuffle_scale gemma_norm", fills="out residual_out scale")
def add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    given = input, weight, epsilon, residual_in, out.dtype, group_size
    result, total = _quantized_norm(*given, is_mx=scale.itemsize == 1)
    fill_quantized(out, scale, "scale", result)
    fill(residual_out, "residual_out", total)


@adapter(refuses="use_model_sensitive_rmsnorm shuffle_scale", fills="out yscale")
def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    rmsnorm_quant(out, input, yscale, weight, epsilon, group_size)


@adapter(refuses="use_model_sensitive_rmsnorm shuffle_scale", fills="out residual_out yscale")
def rmsnorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    add_rmsnorm_quant(out, input, residual_in, residual_out, yscale, weight, epsilon, group_size)


@adapter(refuses="x_bias")
def layernorm2d_fwd(
    input: Tensor, weight: Tensor, bias: Tensor, epsilon: float = 1e-5, x_bias: Tensor | None = None
) -> Tensor:
    result: Tensor = layer_norm(input, weight, bias, epsilon)
    return result


@adapter()
def fused_add_rmsnorm_pad(
    x: Tensor, weight: Tensor, epsilon: float, res: Tensor | None = None, x_pad_to_multiple: int = 0
) -> Tensor | tuple[Tensor, Tensor]:
    result, total = _norm(x, weight, epsilon, res)
    if x_pad_to_multiple > 0:
        result = pad(result, (0, -x.shape[-1] % x_pad_to_multiple))
    return result if res is None else (result, total)


@adapter(fills="residual_out")
def fused_rmsnorm_add_rmsnorm(
    x: Tensor,
    residual: Tensor,
    post_weight: Tensor,
    pre_weight: Tensor,
    post_eps: float,
    pre_eps: float,
    residual_out: Tensor,
) -> Tensor:
    """Gemma's norm of x, plus the residual, which goes to `residual_out`; and Gemma's norm of that."""
    result, total = _norm(_norm(x, post_weight, post_eps, None, True)[0], pre_weight, pre_eps, residual, True)
    fill(residual_out, "residual_out", total)
    return result


@adapter()
def fused_rms_fp8_group_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    group_size: int = 128,
    dtype_quant: torch.dtype = FP8[0],
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    transpose_scale: bool = False,
    is_x_scale_strided: bool = False,
) -> tuple[Quantized, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the first norm quantised, that norm in floats, the second norm, and `inp1 + res1`."""
    check_axes(inp1, "inp1", "M", "N")
    (codes, scales), total = _quantized_norm(inp1, inp1_weight, inp1_epsilon, res1, dtype_quant, group_size)
    first = _norm(inp1, inp1_weight, inp1_epsilon, res1)[0] if output_unquantized_inp1 else None
    second = None if inp2 is None else _norm(inp2, inp2_weight, inp2_epsilon)[0]
    return (codes, by_column(scales, is_x_scale_strided) if transpose_scale else scales), first, second, total


@adapter(refuses="rmsnorm_convert_to_inp1_type", allows={"dtype_quant": FP8})
def fused_rms_fp8_per_tensor_static_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp1_scale: Tensor,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    dtype_quant: torch.dtype = FP8[0],
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    rmsnorm_convert_to_inp1_type: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """As `fused_rms_fp8_group_quant`, but the first result is only the codes."""
    rows, _ = check_axes(inp1, "inp1", "M", "N")
    scale = reshape_to(inp1_scale, "inp1_scale", 1, 1).expand(rows, 1)
    (codes, _), total = _quantized_norm(inp1, inp1_weight, inp1_epsilon, res1, dtype_quant, None, scale=scale)
    first = _norm(inp1, inp1_weight, inp1_epsilon, res1)[0] if output_unquantized_inp1 else None
    return codes, first, None if inp2 is None else _norm(inp2, inp2_weight, inp2_epsilon)[0], total


@adapter(
    refuses="use_ue8m0 fp8_min fp8_max fp8_min_scaling_factor",
    allows={"activation": ("silu", "swish", "sigmoid"), "out_dtype": (None, *FP8)},
)
def fused_rms_gated_fp8_group_quant(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor,
    eps: float,
    *,
    norm_before_gate: bool = True,
    use_ue8m0: bool = False,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    fp8_min: float | None = None,
    fp8_max: float | None = None,
    fp8_min_scaling_factor: float | None = None,
    group_size: int | None = None,
) -> Quantized:
    """`rms_norm(x) + bias`, with the factor `activation(z)` after it or on x, quantised.

    Without groups the scales are [M]. As in AITER, this function's e4m3fnuz codes reach 224, not 240.
    """
    check_axes(x, "x", "M", "N")

    def gated(y: Tensor) -> Any:
        if activation == "sigmoid":
            return multiply_add(y.float(), gate=z)
        return ops.silu_mul(z, y, out_dtype=torch.float32)

    y = ops.rms_norm(x if norm_before_gate else gated(x), weight, eps=eps, out_dtype=torch.float32)
    if bias is not None:
        y = multiply_add(y, addend=reshape_to(bias, "bias", x.shape[1]).expand_as(y))
    y = gated(y) if norm_before_gate else y
    codes, scales = quantize_matrix(y, FP8[0], group_size, min_amax=_GATED_MIN_AMAX)
    if out_dtype == FP8[1]:  # e4m3fn's bits mean half as much there, and its -0 is NaN
        bits = codes.view(torch.uint8)
        codes, scales = bits.masked_fill_(bits == 0x80, 0).view(out_dtype), scales * 2
    return codes, scales if group_size else scales[:, 0]


@adapter(fills="q_out k_out")
def fused_qk_rmsnorm_into(
    q_out: Tensor | None,
    q: Tensor,
    q_weight: Tensor,
    q_eps: float,
    k_out: Tensor | None,
    k: Tensor,
    k_weight: Tensor,
    k_eps: float,
) -> tuple[Tensor, Tensor]:
    """AITER's `_fused_qk_rmsnorm`."""
    new_q, new_k = _norm(q, q_weight, q_eps)[0], _norm(k, k_weight, k_eps)[0]
    return copy_out(q_out, "q_out", new_q), copy_out(k_out, "k_out", new_k)


_QK_OUTPUTS = "q_out_quantized q_out_scale q_out_unquantized k_out q_res_out"


@adapter(refuses="gemma_norm", fills=_QK_OUTPUTS)
def fused_qk_rmsnorm_group_quant(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    group_size: int = 128,
    transpose_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """Normalise q and any k, into whichever outputs are given. A `group_size` of 0 spans a row."""
    if q is None or q_weight is None or (q_out_quantized is None) != (q_out_scale is None):
        raise ValueError("q and q_weight should be given, and q_out_quantized exactly if q_out_scale is")
    if (k is None) != (k_out is None) or (q_residual is None and q_res_out is not None):
        raise ValueError("k_out should be given exactly if k is, and q_res_out only with q_residual")
    codes = scales = plain = total = new_k = None
    if q_out_quantized is not None and q_out_scale is not None:
        given = q, q_weight, q_epsilon, q_residual, q_out_quantized.dtype, group_size
        (codes, scales), total = _quantized_norm(*given, is_mx=q_out_scale.itemsize == 1)
        if transpose_scale:
            scales = by_column(scales, is_strided=not q_out_scale.is_contiguous())
    if q_out_unquantized is not None or codes is None:
        plain, total = _norm(q, q_weight, q_epsilon, q_residual)
    if k is not None:
        new_k, _ = _norm(k, k_weight, q_epsilon if k_epsilon is None else k_epsilon)
    outputs = q_out_quantized, q_out_scale, q_out_unquantized, k_out, q_res_out
    for out, name, result in zip(
        outputs, _QK_OUTPUTS.split(), (codes, scales, plain, new_k, total), strict=True
    ):
        if out is not None and result is not None:
            fill(out, name, result)


@adapter(refuses="gemma_norm", fills=_QK_OUTPUTS)
def fused_qk_rmsnorm_per_token_quant(
    q_out_quantized: Tensor,
    q_out_scale: Tensor,
    q: Tensor,
    q_weight: Tensor,
    q_epsilon: float,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
) -> None:
    first = q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized
    fused_qk_rmsnorm_group_quant(*first, k_out, q_res_out, k, k_weight, k_epsilon, q_residual, 0)


@adapter(refuses="gemma_norm", fills=_QK_OUTPUTS)
def fused_qk_rmsnorm(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
    quant_type: QuantType = QuantType.No,
    group_size: int | None = None,
    transpose_scale: bool = False,
) -> None:
    """With `QuantType.No`, `q_out_quantized` takes floats."""
    group = look_up(_GROUPS, quant_type, "quant_type")
    if getattr(quant_type, "value", quant_type) == QuantType.No:
        unused = {
            "q_out_scale": q_out_scale,
            "q_out_unquantized": q_out_unquantized,
            "q_residual": q_residual,
        }
        for name, each in unused.items():
            one_of(each, f"{name}, with QuantType.No,", [None])
        q_out_quantized, q_out_unquantized = None, q_out_quantized
    first = q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized, k_out, q_res_out
    group = group and (group_size or group)
    fused_qk_rmsnorm_group_quant(*first, k, k_weight, k_epsilon, q_residual, group, transpose_scale)


def _halves(x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    half, rest = divmod(check_axes(x, name, "...", "2 * N")[-1], 2)
    if rest:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; its last size should be even")
    return x[..., :half], x[..., half:]


@adapter(fills="out")
def silu_and_mul(out: Tensor, input: Tensor, limit: float = 0.0) -> None:
    """A positive `limit` clamps the gate from above, and the other half from both sides."""
    bound = limit if limit > 0 else None
    fill(out, "out", gated_activation(*_halves(input, "input"), "silu", bound, out_dtype=out.dtype))


@adapter(fills="out")
def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    fill(out, "out", gated_activation(*_halves(input, "input"), "gelu_tanh"))


@adapter()
def fused_sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    result: Tensor = multiply_add(x, gate=gate)
    return result


@adapter(allows={"activation": ["silu"]})
def act_mul_and_fp8_group_quant(
    x: Tensor, activation: str, group_size: int, dtype_quant: torch.dtype = FP8[0]
) -> Quantized:
    check_axes(x, "x", "M", "2 * N")
    return fused_quantize(partial(ops.silu_mul, *_halves(x, "x")), dtype_quant, group_size)[0]


@adapter(
    refuses="activation weights shuffle_scale",
    allows={"scale_dtype_fmt": ("fp32", "ue8m0")},
    fills="out scale",
)
def fused_clamp_act_mul(
    inp: Tensor,
    out: Tensor | None = None,
    scale: Tensor | None = None,
    swiglu_limit: float = 0,
    activation: str = "silu",
    weights: Tensor | None = None,
    dtype_quant: torch.dtype | None = None,
    transpose_scale: bool = False,
    quant_block_size: int = 128,
    scale_dtype_fmt: str = "fp32",
    shuffle_scale: bool = False,
) -> Tensor | Quantized:
    """Returns floats, or with `dtype_quant` the codes and their scales."""
    check_axes(inp, "inp", "M", "2 * N")
    gated = partial(
        gated_activation, *_halves(inp, "inp"), "silu", swiglu_limit if swiglu_limit > 0 else None
    )
    if dtype_quant is None:
        return copy_out(out, "out", gated(out_dtype=inp.dtype if out is None else out.dtype))
    format_of(dtype_quant, "dtype_quant", FP8)
    is_mx = scale_dtype_fmt == "ue8m0"
    codes, scales = quantize_matrix(
        gated(out_dtype=torch.float32), dtype_quant, quant_block_size, is_mx=is_mx
    )
    shape, scales = scales.shape, scales.view(torch.uint8) if is_mx else scales
    stored = copy_out(scale, "scale", scales.T.contiguous() if transpose_scale else scales)
    return copy_out(out, "out", codes), stored.view(shape)
