"""What the row-wise operators compute, in float64. For tests and benchmarks only."""

import numpy as np

from terrazzo.ops.gemm.reference import Array


def silu_mul(gate: Array, up: Array) -> Array:
    gate = gate.astype(np.float64)
    result: Array = gate * np.exp(-np.logaddexp(0, -gate)) * up.astype(np.float64)
    return result


def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Array:
    x = x.astype(np.float64)
    result: Array = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + eps)
    return result if weight is None else result * weight.astype(np.float64)


def residual_sum(x: Array, residual: Array) -> Array:
    """`x + residual`, rounded as `rms_norm` rounds it."""
    return (x.astype(np.float32) + residual.astype(np.float32)).astype(residual.dtype)


def rope(x: Array, cos: Array, sin: Array, positions: Array, *, interleaved: bool = False) -> Array:
    result, pairs = x.astype(np.float64), cos.shape[1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turns = (cos.astype(np.float64) + 1j * sin.astype(np.float64))[positions][..., None, :]
    turned = (result[..., real] + 1j * result[..., imaginary]) * turns
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def gather_scale(x: Array, indices: Array, scores: Array) -> Array:
    """The gathered rows, given one score for each index."""
    rows = x.astype(np.float64)[indices] * scores.astype(np.float64)[:, None]
    return np.where(indices[:, None] >= 0, rows, 0)


def scatter_add(out: Array, x: Array, indices: Array) -> Array:
    """The new value of `out`."""
    result = out.astype(np.float64)
    np.add.at(result, indices[indices >= 0], x.astype(np.float64)[indices >= 0])
    return result
