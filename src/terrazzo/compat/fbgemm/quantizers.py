"""FBGEMM's and MSLK's FP8 quantisers. Each gives the codes and their scales."""

from typing import Any

import torch
from torch import Tensor

from terrazzo.compat.adapters import FP8, adapter, as_rows, refusal
from terrazzo.compat.operands import Quantized, format_of, quantize_blocks

# The floor on amax in FBGEMM's C++ quantisers, and in its Python ones.
CPP_MIN_AMAX, PYTHON_MIN_AMAX = 1 / 512, 1e-12


def _quantize(
    x: Tensor,
    block: tuple[int | None, int | None],
    min_amax: float,
    max_amax: Tensor | None,
    device: Any = None,
) -> Quantized:
    codes, scales = quantize_blocks(x, block, min_amax=min_amax, max_amax=max_amax, code_dtype=FP8[0])
    return (codes, scales) if device is None else (codes.to(device), scales.to(device))


def _size(value: int, name: str) -> int:
    if not isinstance(value, int) or not 1 <= value <= 1024:
        raise refusal(name, value, "from 1 to 1024")
    return value


@adapter(refuses="stochastic_rounding", scheduling="bs")
def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> Quantized:
    options = format_of(output_dtype or FP8[0], "output_dtype", FP8)
    codes, scales = quantize_blocks(input, (1, None), min_amax=CPP_MIN_AMAX, max_amax=scale_ub, **options)
    return codes, scales.view(-1)


@adapter(refuses="stochastic_rounding")
def quantize_fp8_per_tensor(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None, stochastic_rounding: bool = False
) -> Quantized:
    """Only the first `bs` slices decide the scale."""
    if bs is not None and (bs.numel() != 1 or bs < 0):
        raise ValueError("bs should have one element, which is not negative")
    codes, scale = _quantize(input if bs is None else input[: int(bs)], (None, None), CPP_MIN_AMAX, scale_ub)
    if bs is not None:
        codes, _ = quantize_blocks(input, (None, None), scale=scale, code_dtype=FP8[0])
    return codes, scale.view(())


@adapter(scheduling="bs")
def quantize_fp8_per_col(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None
) -> Quantized:
    codes, scales = _quantize(as_rows(input, "input").T, (1, None), CPP_MIN_AMAX, scale_ub)
    return codes.T.contiguous().view(input.shape), scales.view(-1)


@adapter(refuses="zero_start_index_M align_rows_to")
def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
    eps_opt: float = CPP_MIN_AMAX,
) -> Quantized:
    """`eps_opt` is the floor on amax. Without `use_triton` it is 1e-12, as in MSLK's torch form."""
    codes, scales = _quantize(
        a, (1, None), eps_opt if use_triton else PYTHON_MIN_AMAX, scale_ub, output_device
    )
    return codes, scales.view(a.shape[:-1])


@adapter(scheduling="use_triton")
def quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    k_major: bool = True,
) -> Quantized:
    block = _size(block_m, "block_m"), _size(block_k, "block_k")
    codes, scales = _quantize(x, block, PYTHON_MIN_AMAX, scale_ub, output_device)
    return codes, scales if k_major else scales.T.contiguous()


@adapter(refuses="m_sizes", scheduling="use_triton")
def quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
    use_triton: bool = True,
    output_device: torch.device | None = None,
) -> Quantized:
    size = _size(group_size, "group_size")
    return quantize_fp8_block(x, 1, size, scale_ub, output_device=output_device, k_major=k_major)


@adapter(scheduling="use_triton")
def quantize_fp8_tensor(a: Tensor, use_triton: bool = True) -> Quantized:
    codes, scale = _quantize(a, (None, None), PYTHON_MIN_AMAX, None)
    return codes, scale.view(())
