"""Float64 references for the GEMMs, and their error metric, for tests and benchmarks only."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def linear(x: Array, w: Array, bias: Array | None = None) -> Array:
    product: Array = x.astype(np.float64) @ w.astype(np.float64).T
    return product if bias is None else product + bias.astype(np.float64)


def batched_linear(x: Array, w: Array, bias: Array | None = None) -> Array:
    product: Array = x.astype(np.float64) @ w.astype(np.float64).swapaxes(1, 2)
    return product if bias is None else product + bias.astype(np.float64)[..., None, :]


def grouped_linear(x: Array, w: Array, group_sizes: Array, bias: Array | None = None) -> Array:
    result = np.zeros((len(x), w.shape[1]))
    for group, end in enumerate(np.cumsum(group_sizes)):
        rows = slice(end - group_sizes[group], end)
        result[rows] = linear(x[rows], w[group], bias if bias is None or bias.ndim == 1 else bias[group])
    return result


def relative_row_error(result: Array, expected: Array, floor: Array | float = 0.0) -> float:
    """The largest relative L2 error of a row; NaN if the result holds one."""
    norms = np.maximum(np.linalg.norm(expected, axis=-1), floor)
    errors = np.linalg.norm(result.astype(np.float64) - expected, axis=-1)
    return float(np.max(errors / np.maximum(norms, np.finfo(np.float64).tiny), initial=0.0))


def worst_row_error(result: Array, x: Array, w: Array, bias: Array | None = None) -> float:
    """The worst row's error of `linear`, with norms floored so that cancellation does not count as error."""
    floor = np.sqrt(linear(x.astype(np.float64) ** 2, w.astype(np.float64) ** 2).sum(axis=-1))
    return relative_row_error(result, linear(x, w, bias), floor)
