"""A matrix cut into one for each head, which stay quantised."""

from math import gcd
from typing import Any

import numpy as np

from terrazzo.formats.schemes import GROUP_WIDTHS
from terrazzo.models.weights import Matrix, Tensor, Weights
from terrazzo.ops.gemm.headwise import headwise_linear
from terrazzo.ops.quantized_tensor import QuantizedTensor


class HeadwiseLinear:
    """`x[:, h] @ w[h].T` for x [T, heads, K], or with `transposed`, `x[:, h] @ w[h]`.

    Args:
        weights: What places the matrices on the device.
        matrix: [heads * height, K], from `Weights.matrix`.
        heads: The number of heads.
        rows: Which of head h's `height` rows are `w[h]`; by default all.
        transposed: Whether the sum runs along those rows.
    """

    def __init__(
        self,
        weights: Weights,
        matrix: Matrix,
        heads: int,
        rows: slice = slice(None),
        *,
        transposed: bool = False,
    ) -> None:
        numbers = np.arange(matrix.shape[0]).reshape(heads, -1)[:, rows]
        self.transposed = False
        if not isinstance(matrix, QuantizedTensor):
            stack = _by_head(matrix, heads, rows)
            stack = stack.swapaxes(1, 2) if transposed else stack
        elif transposed and _shared_run(matrix, numbers) >= GROUP_WIDTHS[-1]:
            stack = _transposed_stack(matrix, _by_head(matrix.data, heads, rows), numbers)
        else:  # scales that change from row to row have no transposed form
            stack = _stack(matrix, _by_head(matrix.data, heads, rows), numbers)
            self.transposed = transposed
        self.stack = weights.place(stack)

    def __call__(self, x: Tensor) -> Tensor:
        return headwise_linear(x, self.stack, self.transposed)


def _by_head(matrix: Any, heads: int, rows: slice) -> Any:
    return matrix.reshape(heads, -1, matrix.shape[1])[:, rows]


def _shared_run(matrix: QuantizedTensor, numbers: Any) -> int:
    """The longest runs, up to a whole block, in which each head's rows share their scales."""
    height = matrix.scheme.block[0]
    return GROUP_WIDTHS[0] if height is None else gcd(height, *numbers[:, 0].tolist())


def _stack(matrix: QuantizedTensor, codes: Any, numbers: Any) -> QuantizedTensor:
    """Give the codes [heads, n, K] of the rows `numbers` their scales."""
    scheme, (height, width) = matrix.scheme, matrix.scheme.block
    if height is None:
        return QuantizedTensor(codes, matrix.scale[None].repeat(len(codes), 0), scheme)
    if _shared_run(matrix, numbers) < height:  # blocks straddle heads, so each row gets a copy of its scales
        return QuantizedTensor(codes, matrix.scale[numbers // height], f"fp8-group{width}")
    extras = {}
    if matrix.offset is not None:
        extras["offset"] = matrix.offset[numbers]
    if (whole := matrix.tensor_scale) is not None:
        extras["tensor_scale"] = whole[numbers] if len(whole) > 1 else whole[None].repeat(len(codes), 0)
    return QuantizedTensor(codes, matrix.scale[numbers[:, ::height] // height], scheme, **extras)


def _transposed_stack(matrix: QuantizedTensor, codes: Any, numbers: Any) -> QuantizedTensor:
    """As `_stack`, but [heads, K, n]. The runs of rows that share a scale become groups of columns."""
    run, (height, width) = _shared_run(matrix, numbers), matrix.scheme.block
    if height is None or width is None:
        return _stack(matrix, codes.swapaxes(1, 2), numbers)
    scale, scheme = matrix.scale[numbers[:, ::run] // height].swapaxes(1, 2), str(matrix.scheme)
    if run < height:
        scale, scheme = scale[:, np.arange(matrix.shape[1]) // width], f"fp8-group{run}"
    return QuantizedTensor(codes.swapaxes(1, 2), np.ascontiguousarray(scale), scheme)
