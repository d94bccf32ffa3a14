"""`Problem`: an operator's inputs, reference and contenders, for checking and timing on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch

from terrazzo.bench.operands import BLOCK, E4M3_MAX, SAMPLED_ROWS, Array, Indices, sample
from terrazzo.bench.packages import load
from terrazzo.ops.gemm.reference import relative_row_error

Call = Callable[[], Any]
# Takes the operands, lays them out outside the timing, and returns the call to time.
Prepare = Callable[..., Call]
# Takes a call's results as NumPy arrays, and returns their error.
Judge = Callable[..., float]


@dataclass(frozen=True)
class Problem:
    operands: Sequence[torch.Tensor]
    # Takes the operands as NumPy arrays, and computes a float64 reference for a sample of the result.
    judge: Callable[..., Judge]
    contenders: Mapping[str, Prepare]
    nbytes: int  # the memory traffic that a call cannot avoid
    flops: int = 0
    tolerance: float = 4e-3  # of Terrazzo's worst row
    goal: float | None = None  # the least that torch's time over Terrazzo's should be, on an H100
    flops_goal: float | None = None  # the least that Terrazzo should do in a second there


def direct(function: Callable[..., Any], **options: Any) -> Prepare:
    """Make a contender of a function that takes the operands as they are."""
    return lambda *operands: partial(function, *operands, **options)


def lineup(ours: Prepare, torch_peer: Prepare, triton_peer: str | None, **options: Any) -> dict[str, Prepare]:
    """Name the contenders. `triton_peer` is a function of `triton_peers`, which is imported on first use."""

    def in_triton(*operands: Any) -> Call:
        load("triton")
        peers = import_module("terrazzo.bench.hardware.triton_peers")
        return partial(getattr(peers, str(triton_peer)), *operands, **options)

    return {"terrazzo": ours, "torch": torch_peer} | ({"triton": in_triton} if triton_peer else {})


def sampled_rows(count: int, reference: Callable[[Indices], Array]) -> Judge:
    """Judge a sample of a result's `count` rows against `reference` of their indices."""
    rows = sample(count, SAMPLED_ROWS)
    expected = reference(rows)
    return lambda result: relative_row_error(result[rows], expected)


def bytes_of(*tensors: torch.Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def random_fp8(*shape: int, block_rows: int = BLOCK) -> tuple[torch.Tensor, torch.Tensor]:
    """Return Gaussian E4M3 codes, and block scales that differ so much that a misplaced one shows."""
    codes = torch.randn(shape).mul_(64).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    blocks = (*shape[:-2], shape[-2] // block_rows, shape[-1] // BLOCK)
    return codes, torch.exp2(torch.rand(blocks) * 3 - 14)


def dequantized(codes: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Expand FP8 weights with 128x128 block scales, for a peer that has no kernel for them."""
    return (codes.float() * scale.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)).to(dtype)
