"""Seeded random operands, and the error of a result against float64 on a sample of its rows and columns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from terrazzo.ops.gemm import reference

Array = NDArray[Any]
Indices = NDArray[np.intp]
Rows = Callable[[Indices], Array]  # the values in some rows of an operand

BLOCK = 128
E4M3_MAX = 448.0
SAMPLED_ROWS = 16
SAMPLED_COLUMNS = 128

_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def sample(size: int, count: int) -> Indices:
    """Pick the first and last indices, where edge cases lie, and a random few between."""
    between = np.random.default_rng(size).choice(size, min(size, count), replace=False)
    return np.unique(np.concatenate([[0, size - 1], between]))


def decode_e4m3(codes: Array) -> Array:
    return np.take(_E4M3_VALUES, codes.view(np.uint8))


def dequantized_rows(codes: Array, scale: Array, block: tuple[int, int], dtype: type = np.float64) -> Rows:
    """Decode rows of block-scaled FP8, with none of the code that is being checked."""

    def rows(indices: Indices) -> Array:
        scales: Array = np.repeat(scale[indices // block[0]].astype(dtype), block[1], axis=1)
        values: Array = decode_e4m3(codes[indices]) * scales[:, : codes.shape[1]]
        return values

    return rows


@dataclass(frozen=True)
class Fp8Experts:
    """A stack of block-scaled FP8 matrices. Indexing decodes one expert."""

    codes: Array
    scale: Array
    dtype: type = np.float64

    def __getitem__(self, expert: int) -> Array:
        rows = dequantized_rows(self.codes[expert], self.scale[expert], (BLOCK, BLOCK), self.dtype)
        return rows(np.arange(self.codes.shape[1]))


def product_error(result: Array, x: Rows, weight: Rows, shape: tuple[int, int]) -> float:
    """Return the worst sampled row's error of `result` as `x @ weight.T`, which has the given shape."""
    if result.shape != shape:
        return float("inf")
    rows, columns = sample(shape[0], SAMPLED_ROWS), sample(shape[1], SAMPLED_COLUMNS)
    return reference.worst_row_error(result[np.ix_(rows, columns)], x(rows), weight(columns))


def activations(rows: int, columns: int) -> Array:
    values = np.random.default_rng(rows).standard_normal((rows, columns), np.float32)
    return values.astype(ml_dtypes.bfloat16)


def weights(rows: int, columns: int) -> Array:
    """Return Gaussian bf16 weights whose magnitude varies by block, so that a misplaced scale shows."""
    generator = np.random.default_rng(0)
    values = generator.standard_normal((rows, columns), np.float32)
    for start in range(0, rows, BLOCK):
        sizes = np.exp2(generator.uniform(-8, -4, count_blocks(columns))).astype(np.float32)
        values[start : start + BLOCK] *= np.repeat(sizes, BLOCK)[:columns]
    return values.astype(ml_dtypes.bfloat16)


def count_blocks(size: int, block: int = BLOCK) -> int:
    return -(-size // block)
