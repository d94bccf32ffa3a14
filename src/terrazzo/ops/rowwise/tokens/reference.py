"""What `gather_scale` and `scatter_add` compute, in float64. For tests and benchmarks only."""

import numpy as np

from terrazzo.ops.quantization.reference import Array


def gather_scale(x: Array, indices: Array, scores: Array) -> Array:
    """With one score for each index."""
    rows = x.astype(np.float64)[indices] * scores.astype(np.float64)[:, None]
    return np.where(indices[:, None] >= 0, rows, 0)


def scatter_add(out: Array, x: Array, indices: Array) -> Array:
    """The new value of `out`."""
    result = out.astype(np.float64)
    np.add.at(result, indices[indices >= 0], x.astype(np.float64)[indices >= 0])
    return result
