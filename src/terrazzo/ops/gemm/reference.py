"""What `linear` computes, and how its error is judged, in float64. For tests and benchmarks only."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def linear(x: Array, w: Array, bias: Array | None = None) -> Array:
    product: Array = x.astype(np.float64) @ w.astype(np.float64).T
    return product if bias is None else product + bias.astype(np.float64)


def worst_row_error(result: Array, x: Array, w: Array, bias: Array | None = None) -> float:
    """The largest relative L2 error of a row. A row's norm is floored, so that cancellation is no failure."""
    expected = linear(x, w, bias)
    floor = np.sqrt(linear(x.astype(np.float64) ** 2, w.astype(np.float64) ** 2))
    norms = np.maximum(np.linalg.norm(expected, axis=-1), np.linalg.norm(floor, axis=-1))
    errors = np.linalg.norm(result.astype(np.float64) - expected, axis=-1)
    return float(np.max(errors / np.maximum(norms, np.finfo(np.float64).tiny), initial=0.0))
