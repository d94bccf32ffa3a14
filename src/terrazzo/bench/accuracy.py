"""Errors against float64, on a sample of rows and columns."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from terrazzo.ops.gemm import reference

Array = NDArray[Any]
Indices = NDArray[np.intp]
Rows = Callable[[Indices], Array]  # the values in some rows of an operand

SAMPLED_ROWS = 16
SAMPLED_COLUMNS = 128

_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def sample(size: int, count: int) -> Indices:
    """The first and last indices, where edge cases lie, and a random few between."""
    between = np.random.default_rng(size).choice(size, min(size, count), replace=False)
    return np.unique(np.concatenate([[0, size - 1], between]))


def decode_e4m3(codes: Array) -> Array:
    return np.take(_E4M3_VALUES, codes.view(np.uint8))


def dequantized_rows(codes: Array, scale: Array, block: tuple[int, int], dtype: type = np.float64) -> Rows:
    """Decodes block-scaled FP8 with none of the code that is being checked."""

    def rows(indices: Indices) -> Array:
        scales: Array = np.repeat(scale[indices // block[0]].astype(dtype), block[1], axis=1)
        values: Array = decode_e4m3(codes[indices]) * scales[:, : codes.shape[1]]
        return values

    return rows


def product_error(result: Array, x: Rows, weight: Rows, shape: tuple[int, int]) -> float:
    """The error of `result` as `x @ weight.T`, which has the given shape."""
    if result.shape != shape:
        return float("inf")
    rows, columns = sample(shape[0], SAMPLED_ROWS), sample(shape[1], SAMPLED_COLUMNS)
    return reference.worst_row_error(result[np.ix_(rows, columns)], x(rows), weight(columns))
