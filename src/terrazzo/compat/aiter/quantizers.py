"""AITER's quantisers. Each gives the codes and their scales."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import FP8, adapter, as_rows, check_axes, one_of, reshape_to
from terrazzo.compat.aiter.enums import MxScaleRoundMode, QuantType, look_up
from terrazzo.compat.aiter.layouts import shuffle_scale
from terrazzo.compat.operands import E8M0, FP4_PAIRS, Quantized, format_of, quantize_blocks, scale_of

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
