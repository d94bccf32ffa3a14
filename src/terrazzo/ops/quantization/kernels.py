"""One pair of kernels for every target and scheme."""

from typing import Any

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.ops.stacks import launch_on_matrices

# Enough elements for a workgroup to be worth handing to another thread.
_WORKGROUP_ELEMENTS = 1 << 14


@tz.function
def largest_magnitude(values: Any) -> Any:
    """Of float32 values. Their bits order as they do, NaN above all, and integers compare faster."""
    return tz.max(abs(values).bitcast(tz.int32)).bitcast(tz.float32)


@tz.function
def _blocks_of_workgroup(matrix: tz.Tensor, scheme: Scheme) -> Any:
    """The range of block numbers, counted along rows, for this workgroup; and the blocks in a row."""
    across = tz.cdiv(matrix.shape[1], scheme.block[1])
    total, share = tz.cdiv(matrix.shape[0], scheme.block[0]) * across, _blocks_in_workgroup(scheme)
    return tz.program_id(0) * share, min((tz.program_id(0) + 1) * share, total), across


@tz.function
def _blocks_in_workgroup(scheme: Scheme) -> int:
    return max(1, _WORKGROUP_ELEMENTS // (scheme.block[0] * scheme.block[1]))


@tz.function
def _block_indices(down: Any, across: Any, scheme: Scheme) -> Any:
    height, width = scheme.block
    return tz.span(down * height, height), tz.span(across * width, width)


@tz.kernel
def _quantize_blocks(x: tz.Tensor, codes: tz.Tensor, scales: tz.Tensor, scheme: tz.Const[Scheme]) -> None:
    first, last, blocks_across = _blocks_of_workgroup(x, scheme)
    for number in range(first, last):
        down, across = divmod(number, blocks_across)
        block = _block_indices(down, across, scheme)
        values = x[block].to(tz.float32)
        largest = largest_magnitude(values)
        # A subnormal scale would be too coarse, and an infinite one would turn finite values into zeros.
        scale = tz.maximum(largest / scheme.element.max, 2.0**-126) + largest * 0.0
        scale = tz.where(largest == 0, 1.0, scale)
        scales[down, across] = scale
        codes[block] = values / scale


@tz.kernel
def _dequantize_blocks(out: tz.Tensor, codes: tz.Tensor, scales: tz.Tensor, scheme: tz.Const[Scheme]) -> None:
    first, last, blocks_across = _blocks_of_workgroup(out, scheme)
    for number in range(first, last):
        down, across = divmod(number, blocks_across)
        block = _block_indices(down, across, scheme)
        out[block] = codes[block] * scales[down, across]


@tz.program
def convert_blocks(
    floats: tz.Tensor, codes: tz.Tensor, scales: tz.Tensor, scheme: tz.Const[Scheme], to_codes: tz.Const[bool]
) -> None:
    """Quantises or dequantises matrices, or stacks of them."""
    blocks = tz.cdiv(floats.shape[-2], scheme.block[0]) * tz.cdiv(floats.shape[-1], scheme.block[1])
    kernel = _quantize_blocks if to_codes else _dequantize_blocks
    launch_on_matrices(kernel, tz.cdiv(blocks, _blocks_in_workgroup(scheme)), (floats, codes, scales), scheme)
