"""AITER's quantisers. Each gives the codes and their scales."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import FP8, adapter, as_rows, check_axes, copy_out, fill, one_of, reshape_to
from terrazzo.compat.aiter.enums import MxScaleRoundMode, QuantType, look_up
from terrazzo.compat.aiter.layouts import shuffle_scale
from terrazzo.compat.operands import E8M0, FP4_PAIRS, Quantized, divided, format_of, quantize_blocks, scale_of

_HIP_MIN_AMAX = 1e-10
_ROUNDINGS = dict(zip(MxScaleRoundMode, ("floor", "up", "even", "ceil"), strict=True))


def _format(quant_dtype: torch.dtype, largest: float | None = None) -> dict[str, Any]:
    options = format_of(quant_dtype, "quant_dtype")
    one_of(largest, "dtypeMax", [None, (torch.finfo if quant_dtype in FP8 else torch.iinfo)(quant_dtype).max])
    return options


def _check_groups(x: Tensor, size: int) -> int:
    groups, rest = divmod(check_axes(x, "x", "...", "K")[-1], size)
    if rest:
        raise ValueError(f"x has shape {tuple(x.shape)}; its last size should be a multiple of {size}")
    return groups


@adapter(refuses="x_scale")
def pertoken_quant(
    x: Tensor,
    scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> Quantized:
    given = None if scale is None else scale_of(as_rows(x, "x"), scale, "fp8-row", "scale")
    codes, found = quantize_blocks(x, (1, None), scale=given, **_format(quant_dtype, dtypeMax))
    return codes, (found.view(*x.shape[:-1], 1) if scale is None else scale).to(scale_dtype)


@adapter()
def per_tensor_quant(
    x: Tensor,
    scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> Quantized:
    given = None if scale is None else reshape_to(scale, "scale", 1, 1)
    codes, found = quantize_blocks(x, (None, None), scale=given, **_format(quant_dtype, dtypeMax))
    return codes, found.view(-1).to(scale_dtype)


@adapter(refuses="scale", scheduling="num_rows num_rows_factor")
def per_token_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> Quantized:
    return pertoken_quant(x, quant_dtype=quant_dtype)


@adapter(refuses="scale", scheduling="num_rows_factor")
def per_group_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype = torch.float32,
) -> Quantized:
    """With `transpose_scale` the scales keep their shape, but are stored column by column."""
    groups = _check_groups(x, one_of(group_size, "group_size", (32, 64, 128)))
    rounding = "up" if one_of(scale_type, "scale_type", (torch.float32, E8M0)) == E8M0 else None
    if transpose_scale:  # in these cases AITER's scales have other layouts
        one_of(num_rows, "num_rows, with transpose_scale,", [None])
        one_of(
            group_size, "group_size, with transposed E8M0 scales,", (64, 128) if rounding else [group_size]
        )
    options = {"min_amax": _HIP_MIN_AMAX, "scale_rounding": rounding, **_format(quant_dtype)}
    codes, scales = quantize_blocks(x, (1, group_size), **options)
    scales = scales.T.contiguous() if transpose_scale else scales
    return codes, scales.view(*x.shape[:-1], groups).to(scale_type)


def _quantize_mx(x: Tensor, scheme: str, shuffle: bool, **options: Any) -> Quantized:
    groups = _check_groups(x, 32)
    result = ops.quantize(as_rows(x, "x"), scheme, **options)
    codes, scales = result.data, result.scale
    if "min_amax" not in options:  # a block of zeros has the least scale, where ours has 1
        scales.view(torch.uint8).masked_fill_(~x.reshape(len(scales), groups, 32).any(-1), 0)
    codes = codes.view(*x.shape[:-1], codes.shape[1])
    stored: Any = shuffle_scale(scales) if shuffle else scales
    return codes.view(FP4_PAIRS) if scheme == "mxfp4" else codes, stored


@adapter(refuses="scale quant_dtype")
def per_1x32_f4_quant(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = FP4_PAIRS,
    shuffle: bool = False,
    pack_dim: int = -1,
    round_mode: int = MxScaleRoundMode.RoundUp,
) -> Quantized:
    rounding = look_up(_ROUNDINGS, round_mode, "round_mode")
    if one_of(pack_dim, "pack_dim", (-1, 0)):
        return _quantize_mx(x, "mxfp4", shuffle, scale_rounding=rounding)
    check_axes(x, "x, with pack_dim=0,", "K", "N")
    codes, scales = (
        each.view(torch.uint8).T.contiguous().view(each.dtype)
        for each in _quantize_mx(x.T, "mxfp4", shuffle, scale_rounding=rounding)
    )
    return codes, scales


@adapter(refuses="scale quant_dtype")
def per_1x32_f4_quant_triton(
    x: Tensor, scale: Tensor | None = None, quant_dtype: torch.dtype = FP4_PAIRS, shuffle: bool = False
) -> Quantized:
    return _quantize_mx(x, "mxfp4", shuffle, scale_rounding="even")


@adapter(refuses="scale", scheduling="num_rows num_rows_factor")
def per_1x32_mx_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = FP4_PAIRS,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype | None = None,
) -> Quantized:
    if one_of(quant_dtype, "quant_dtype", (FP4_PAIRS, *FP8)) == FP4_PAIRS:
        one_of(scale_type, "scale_type, for FP4,", (None, E8M0))
        return _quantize_mx(x, "mxfp4", shuffle, min_amax=_HIP_MIN_AMAX)
    if one_of(scale_type, "scale_type", (None, torch.float32, E8M0)) == E8M0:
        return _quantize_mx(x, "mxfp8", shuffle, min_amax=_HIP_MIN_AMAX, code_dtype=quant_dtype)
    one_of(shuffle, "shuffle, with float32 scales,", [False])
    return per_group_quant_hip(x, quant_dtype=quant_dtype, group_size=32)


@cache
def _hadamard(device: torch.device) -> Tensor:
    """Sylvester's orthonormal matrix for blocks of 32."""
    entries = [[(-1) ** (i & j).bit_count() / 32**0.5 for j in range(32)] for i in range(32)]
    return torch.tensor(entries, dtype=torch.float32, device=device)


@adapter(refuses="scale quant_dtype", scheduling="num_rows num_rows_factor")
def per_1x32_f4_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = FP4_PAIRS,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    hadamard_rotate: bool = False,
) -> Quantized:
    """With `hadamard_rotate`, each block is first multiplied by a Hadamard matrix, in x's dtype."""
    if hadamard_rotate:
        _check_groups(x, 32)
        x = ops.linear(x.reshape(-1, 32), _hadamard(x.device)).view(x.shape)
    return per_1x32_mx_quant_hip(x, shuffle=shuffle)


@adapter(refuses="scaling_mode")
def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even", shuffle: bool = False) -> Quantized:
    return per_1x32_f4_quant_triton(x, shuffle=shuffle)


@adapter(refuses="scaling_mode")
def triton_dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even") -> Quantized:
    """`dynamic_mxfp4_quant`, with both results as bytes."""
    codes, scales = per_1x32_f4_quant_triton(x)
    return codes.view(torch.uint8), scales.view(torch.uint8)


@adapter(scheduling="block_size_m block_size_n")
def mxfp4_quant(x: Tensor, block_size_m: int = 16, block_size_n: int = 256) -> Quantized:
    return triton_dynamic_mxfp4_quant(x)


@adapter(allows={"quant_dtype": FP8[:1]}, scheduling="backend", fills="scale")
def dynamic_mxfp8_quant(
    x: Tensor, scale: Tensor | None = None, quant_dtype: torch.dtype = FP8[0], backend: str | None = None
) -> Quantized:
    """The scales are bytes. `scale` is where to write them."""
    codes, scales = _quantize_mx(x, "mxfp8", False, code_dtype=quant_dtype)
    return codes, copy_out(scale, "scale", scales.view(torch.uint8)).view(*x.shape[:-1], scales.shape[1])


@adapter()
def downcast_to_static_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return divided(x, scale, "scale", FP8[0])


@adapter(fills="out")
def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    fill(out, "out", per_tensor_quant(input, scale, quant_dtype=out.dtype)[0])


def fill_quantized(out: Tensor, scale: Tensor, name: str, result: Quantized) -> None:
    """Copy codes into `out`, and their scales into the argument called `name`."""
    fill(out, "the quantised output", result[0])
    fill(scale, name, result[1])


@adapter(fills="out scale")
def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    fill_quantized(out, scale, "scale", per_tensor_quant(input, quant_dtype=out.dtype))


@adapter(refuses="scale_ub shuffle_scale", scheduling="num_rows num_rows_factor", fills="out scales")
def dynamic_per_token_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    scale_ub: Tensor | None = None,
    shuffle_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    fill_quantized(out, scales, "scales", pertoken_quant(input, quant_dtype=out.dtype))


@adapter(scheduling="num_rows_factor", fills="out scales")
def dynamic_per_group_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int = 32,
    shuffle_scale: bool = True,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """The dtypes of `out` and `scales` choose the formats. Only MX scales are swizzled; others transpose."""
    if group_size == 32 and scales.itemsize == 1:
        dtype = FP4_PAIRS if out.dtype == torch.uint8 else out.dtype
        result = per_1x32_mx_quant_hip(input, None, dtype, shuffle_scale, scale_type=E8M0)
    else:
        options = group_size, shuffle_scale, num_rows, 1, E8M0 if scales.itemsize == 1 else scales.dtype
        result = per_group_quant_hip(input, None, out.dtype, *options)
    fill_quantized(out, scales, "scales", result)


def fused_quantize(
    operator: Callable[..., Any], dtype: torch.dtype, group: int | None, is_mx: bool = False, **options: Any
) -> tuple[Quantized, Any]:
    """Quantise a row-wise operator's matrix by groups, or by rows, in its own pass if a scheme has them.

    Returns the codes with their scales, and the operator's second result if it has one.
    """
    if is_mx or dtype == FP4_PAIRS:
        one_of(group, "the group size, with E8M0 scales,", [32])
        scheme = "mxfp4" if dtype == FP4_PAIRS else "mxfp8"
    else:
        scheme = {None: "fp8-row", 128: "fp8-group128"}.get(group, "") if dtype in FP8 else ""
    if dtype != FP4_PAIRS:
        options |= format_of(dtype, "the dtype of the quantised result")
    if group is not None:
        options.setdefault("min_amax", _HIP_MIN_AMAX)
    results = operator(scheme=scheme, **options) if scheme else operator(out_dtype=torch.float32)
    first, second = results if isinstance(results, tuple) else (results, None)
    if scheme:
        return (first.data.view(dtype), first.scale), second
    return quantize_blocks(first, (1, group), **options), second


def quantize_matrix(x: Tensor, dtype: torch.dtype, group: int | None, **options: Any) -> Quantized:
    """`fused_quantize` for a matrix that is already in memory."""

    def operator(scheme: str = "", out_dtype: Any = None, **given: Any) -> Any:
        return ops.quantize(x, scheme, **given) if scheme else x

    return fused_quantize(operator, dtype, group, **options)[0]


def by_column(scales: Tensor, is_strided: bool = False) -> Tensor:
    """Store a matrix of scales column by column. Unless `is_strided`, its strides hide that."""
    stored = scales.T.contiguous()
    return stored.T if is_strided else stored.view(scales.shape)


@adapter()
def fused_flatten_fp8_group_quant(
    x: Tensor, group_size: int, dtype_quant: torch.dtype = FP8[0], transpose_scale: bool = False
) -> Quantized:
    check_axes(x, "x", "M", "N1", "N2")
    _check_groups(x, group_size)
    codes, scales = quantize_matrix(x.flatten(1), dtype_quant, group_size)
    return codes, by_column(scales, is_strided=True) if transpose_scale else scales


def _unquantized(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return x, None


@adapter(refuses="scale")
def _per_1x128_quant(
    x: Tensor, scale: Tensor | None = None, quant_dtype: torch.dtype = torch.int8
) -> Quantized:
    _check_groups(x, 128)
    return quantize_blocks(x, (1, 128), **_format(quant_dtype))


@adapter(refuses="num_rows", scheduling="num_rows_factor")
def _per_tensor_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> Quantized:
    return per_tensor_quant(x, scale, quant_dtype=quant_dtype)


def _quantizer(qType: QuantType, *by_type: Callable[..., Any]) -> Callable[..., Any]:
    """Pick a quantiser from `by_type`, which is in the enum's order, from per_Tensor to per_1x128."""
    found: Callable[..., Any] = look_up(
        dict(zip(QuantType, (_unquantized, *by_type), strict=False)), qType, "qType"
    )
    return found


@adapter()
def get_torch_quant(qType: QuantType) -> Callable[..., Any]:
    return _quantizer(qType, per_tensor_quant, pertoken_quant, per_1x32_f4_quant, _per_1x128_quant)


@adapter()
def get_hip_quant(qType: QuantType) -> Callable[..., Any]:
    by_groups = partial(per_group_quant_hip, group_size=128)
    return _quantizer(qType, _per_tensor_quant_hip, per_token_quant_hip, per_1x32_mx_quant_hip, by_groups)


@adapter()
def get_triton_quant(qType: QuantType) -> Callable[..., Any]:
    return _quantizer(
        qType, _per_tensor_quant_hip, per_token_quant_hip, per_1x32_f4_quant_triton, _per_1x128_quant
    )
