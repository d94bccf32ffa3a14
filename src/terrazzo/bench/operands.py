"""Seeded random operands, and the error of a result against float64 on a sample of its rows and columns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from terrazzo.formats import SCHEMES, Scheme
from terrazzo.ops import QuantizedTensor
from terrazzo.ops.gemm import reference
from terrazzo.ops.quantization.reference import dequantize

Array = NDArray[Any]
Indices = NDArray[np.intp]
Rows = Callable[[Indices], Array]  # the values in some rows of an operand

BLOCK = 128
E4M3_MAX = 448.0
SAMPLED_ROWS = 16
SAMPLED_COLUMNS = 128
FP8_BLOCK, FP8_GROUP = SCHEMES["fp8-block128"], SCHEMES["fp8-group128"]


def sample(size: int, count: int) -> Indices:
    """Pick the first and last indices, where edge cases lie, and a random few between."""
    between = np.random.default_rng(size).choice(size, min(size, count), replace=False)
    return np.unique(np.concatenate([[0, size - 1], between]))


def dequantized_rows(codes: Array, scale: Array, scheme: Scheme) -> Rows:
    """Decode rows of a quantised matrix to float64, with none of the code that is being checked."""
    height, by_row = scheme.block[0] or len(codes), replace(scheme, block=(1, scheme.block[1]))
    return lambda indices: dequantize(codes[indices], scale[indices // height], by_row)


def rows_of(matrix: Array | QuantizedTensor) -> Rows:
    if isinstance(matrix, QuantizedTensor):
        return dequantized_rows(matrix.data, matrix.scale, matrix.scheme)
    return matrix.__getitem__


@dataclass(frozen=True)
class Fp8Experts:
    """A stack of block-scaled FP8 matrices. Indexing decodes one expert to float64."""

    codes: Array
    scale: Array

    def __getitem__(self, expert: int) -> Array:
        return dequantize(self.codes[expert], self.scale[expert], FP8_BLOCK)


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
