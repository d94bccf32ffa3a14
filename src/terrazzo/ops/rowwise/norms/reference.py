"""What `rms_norm` computes, in float64. For tests and benchmarks only."""

import numpy as np

from terrazzo.ops.quantization.reference import Array


def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Array:
    x = x.astype(np.float64)
    result: Array = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + eps)
    return result if weight is None else result * weight.astype(np.float64)


def residual_sum(x: Array, residual: Array) -> Array:
    """Rounded as the operator rounds it."""
    return (x.astype(np.float32) + residual.astype(np.float32)).astype(residual.dtype)
