"""Seeded random operands."""

import ml_dtypes
import numpy as np

from terrazzo.bench.accuracy import Array

BLOCK = 128


def activations(rows: int, columns: int) -> Array:
    values = np.random.default_rng(rows).standard_normal((rows, columns), np.float32)
    return values.astype(ml_dtypes.bfloat16)


def weights(rows: int, columns: int) -> Array:
    """Gaussian bf16, with sizes that differ from block to block so that a misplaced scale shows."""
    generator = np.random.default_rng(0)
    values = generator.standard_normal((rows, columns), np.float32)
    for start in range(0, rows, BLOCK):
        sizes = np.exp2(generator.uniform(-8, -4, count_blocks(columns))).astype(np.float32)
        values[start : start + BLOCK] *= np.repeat(sizes, BLOCK)[:columns]
    return values.astype(ml_dtypes.bfloat16)


def count_blocks(size: int, block: int = BLOCK) -> int:
    return -(-size // block)
