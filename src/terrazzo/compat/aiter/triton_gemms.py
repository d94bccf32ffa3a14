"""The GEMMs of `aiter.ops.triton`. Each is `x @ w.T`, and may fill a `y`, whose dtype then prevails.

None returns the partial sums of split-K, so `skip_reduce` gives the whole product, as AITER's one split does.
"""

from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import FP8, adapter, check_axes, copy_out, one_of, reshape_to
from terrazzo.compat.aiter.gemms import gemm_a8w8, gemm_a8w8_blockscale, mxfp8_weights, shuffled_fp8
from terrazzo.compat.aiter.quantizers import per_1x32_f4_quant_triton, quantize_matrix
from terrazzo.compat.operands import divided, linear, operand, plain_weights
from terrazzo.compat.shuffles import GFX950_SCALES, as_bytes
from terrazzo.compat.weights import check_order, converted, from_shuffled, unshuffled
from terrazzo.ops import QuantizedTensor

_BF16 = torch.bfloat16
# From this many rows on, `gemm_afp4wfp4_preshuffle` takes swizzled scales for x.
_SWIZZLED_ROWS = 32


def _dtype(y: Tensor | None, dtype: Any) -> Any:
    return dtype if y is None else y.dtype


@adapter(refuses="activation", scheduling="config skip_reduce kernel_type backend", fills="y")
def gemm_a16w16(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
    activation: str | None = None,
    skip_reduce: bool = False,
    kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:
    return copy_out(y, "y", ops.linear(x, unshuffled(w, "w"), bias, _dtype(y, dtype)))


@adapter(scheduling="config skip_reduce backend", fills="y")
def triton_gemm_a8w8(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
    skip_reduce: bool = False,
    backend: str | None = None,
) -> Tensor:
    return copy_out(y, "y", gemm_a8w8(x, w, x_scale, w_scale, bias, _dtype(y, dtype)))


@adapter(scheduling="config skip_reduce kernel_type backend", fills="y")
def triton_gemm_a8w8_blockscale(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
    skip_reduce: bool = False,
    kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:
    return copy_out(y, "y", gemm_a8w8_blockscale(x, w, x_scale, w_scale, _dtype(y, dtype)))


def _panels_as_rows(w: Tensor, name: str) -> Tensor:
    """View shuffled weights [N / 16, K * 16] as [N, K]."""
    panels, width = check_axes(w, name, "N / 16", "K * 16")
    return reshape_to(w.flatten(), name, panels * 16, width // 16)


@adapter(scheduling="config skip_reduce kernel_type backend", fills="y")
def gemm_a8w8_blockscale_preshuffle(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
    skip_reduce: bool = False,
    is_x_scale_tranposed: bool = True,
    kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:
    """w is [N / 16, K * 16]. A transposed `x_scale` is as for `gemm_a8w8_blockscale_bpreshuffle`."""
    rows, dtype = _panels_as_rows(w, "w"), _dtype(y, dtype)
    if is_x_scale_tranposed:
        return copy_out(y, "y", gemm_a8w8_blockscale(x, rows, x_scale, w_scale, dtype, True))
    weights = converted(shuffled_fp8, rows, w_scale, "fp8-block128")
    return copy_out(y, "y", linear(x, x_scale, "fp8-group128", weights, None, dtype))


def _as_fp8(codes: Tensor) -> Tensor:
    return codes.view(FP8[0]) if codes.dtype == torch.uint8 else codes


@adapter(
    allows={"x_scale_group_size": (32, 128), "w_scale_group_size": ((128, 128), (32, 32), (1, 32))},
    scheduling="config skip_reduce",
    fills="y",
)
def gemm_afp8wfp8(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
    skip_reduce: bool = False,
    x_scale_group_size: int = 32,
    w_scale_group_size: tuple[int, int] = (128, 128),
) -> Tensor:
    """Both scales are E8M0."""
    one_of(w_scales.itemsize, "the size of an element of w_scales", [1])
    if w_scale_group_size == (128, 128):
        weights = plain_weights(_as_fp8(w), w_scales, "fp8-block128")
    else:
        weights = mxfp8_weights(_as_fp8(w), w_scales, w_scale_group_size[0], False)
    scheme = "mxfp8" if x_scale_group_size == 32 else "fp8-group128"
    return copy_out(y, "y", linear(_as_fp8(x), x_scales, scheme, weights, None, _dtype(y, dtype)))


@adapter(scheduling="config skip_reduce", fills="y")
def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
    skip_reduce: bool = False,
) -> Tensor:
    weights = plain_weights(w, unshuffled(w_scales, "w_scales"), "mxfp4")
    scales = unshuffled(x_scales, "x_scales")
    return copy_out(y, "y", linear(x, scales, "mxfp4", weights, None, _dtype(y, dtype)))


@adapter(scheduling="config", fills="y")
def gemm_afp4wfp4_pre_quant(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
) -> Tensor:
    """x is floats, which are quantised as by `dynamic_mxfp4_quant`."""
    codes, scales = per_1x32_f4_quant_triton(x)
    return gemm_afp4wfp4(codes, w, scales, w_scales, dtype, y)


def _unswizzled(codes: Tensor, scale: Tensor, name: str) -> Tensor:
    """Undo `shuffle_scale` for FP4 codes, where the scales are viewed as [rows / 32, -1]."""
    check_order(scale, name, False)
    rows, groups = len(codes), -(-codes.shape[1] // 16)
    stripes, width = check_axes(scale, name, "rows / 32", "K")
    one_of(width * scale.itemsize, f"the bytes in a row of {name}", [32 * (groups + -groups % 8)])
    return GFX950_SCALES.undo(as_bytes(scale).view(stripes * 32, -1), name)[:rows, :groups]


def _shuffled_fp4(w: Tensor, scale: Tensor) -> QuantizedTensor:
    return from_shuffled(w, _unswizzled(w, scale, "w_scales"), "mxfp4", "w_preshuf")


@adapter(scheduling="config skip_reduce", fills="y")
def gemm_afp4wfp4_preshuffle(
    x_fp4: Tensor,
    w_preshuf: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
    skip_reduce: bool = False,
) -> Tensor:
    """The weights are [N / 16, -1] and their scales [N / 32, -1]. So are x's scales, from 32 rows on."""
    weights = converted(_shuffled_fp4, _panels_as_rows(w_preshuf, "w_preshuf"), w_scales)
    is_swizzled = check_axes(x_fp4, "x_fp4", "M", "K / 2")[0] >= _SWIZZLED_ROWS
    scales = _unswizzled(x_fp4, x_scales, "x_scales") if is_swizzled else unshuffled(x_scales, "x_scales")
    return copy_out(y, "y", linear(x_fp4, scales, "mxfp4", weights, None, _dtype(y, dtype)))


@adapter(scheduling="dtype config", fills="y")
def gemm_a8wfp4(
    x: Tensor,
    w: Tensor,
    y: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    config: Any = None,
) -> Tensor:
    weights = plain_weights(w, unshuffled(w_scales, "w_scales"), "mxfp4")
    return copy_out(y, "y", linear(x, x_scales, "fp8-row", weights, None, y.dtype))


def _batched(x: Any, w: Any, bias: Tensor | None, dtype: Any, is_token_major: bool) -> Tensor:
    offsets = None if bias is None else reshape_to(bias, "bias", *w.shape[:2])
    result: Tensor = ops.batched_linear(x, w, offsets, dtype)
    return result.transpose(0, 1).contiguous() if is_token_major else result


@adapter(scheduling="splitK config kernel_type backend", fills="YQ")
def triton_batched_gemm_bf16(
    XQ: Tensor,
    WQ: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = _BF16,
    splitK: int | None = None,
    YQ: Tensor | None = None,
    config: Any = None,
    kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:
    return copy_out(YQ, "YQ", _batched(XQ, unshuffled(WQ, "WQ"), bias, _dtype(YQ, dtype), False))


@adapter(allows={"prequant": [True]}, scheduling="config", fills="y")
def batched_gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
    transpose_bm: bool = False,
    prequant: bool = True,
    y_scale: Tensor | None = None,
) -> Tensor:
    """x is [B, M, K] floats, which are quantised to MXFP4. The result is divided by any `y_scale`."""
    check_axes(x, "x", "B", "M", "K")
    given = operand(*per_1x32_f4_quant_triton(x), "mxfp4", "x"), plain_weights(w, w_scales, "mxfp4", "B")
    result = _batched(*given, None, _dtype(y, dtype) if y_scale is None else torch.float32, transpose_bm)
    return copy_out(
        y, "y", result if y_scale is None else divided(result, y_scale, "y_scale", _dtype(y, dtype))
    )


@adapter(allows={"group_size": (32, 64, 128)}, scheduling="splitK config", fills="YQ")
def batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant(
    X: Tensor,
    WQ: Tensor,
    w_scale: Tensor,
    group_size: int = 128,
    bias: Tensor | None = None,
    dtype: torch.dtype = _BF16,
    splitK: int | None = None,
    YQ: Tensor | None = None,
    transpose_bm: bool = False,
    transpose_bm_in: bool = False,
    config: Any = None,
) -> Tensor:
    """X is floats, which are quantised by groups. All of WQ has one scale."""
    check_axes(X, "X", "B", "M", "K")
    x, kind = X.transpose(0, 1) if transpose_bm_in else X, one_of(WQ.dtype, "the dtype of WQ", FP8)
    codes, scales = quantize_matrix(x.flatten(0, 1), kind, group_size)
    rows = operand(codes.view(x.shape), scales, f"fp8-group{group_size}", "X")
    weights = plain_weights(
        WQ, reshape_to(w_scale, "w_scale", 1, 1, 1).expand(len(WQ), 1, 1), "fp8-tensor", "B"
    )
    return copy_out(YQ, "YQ", _batched(rows, weights, bias, _dtype(YQ, dtype), transpose_bm))
