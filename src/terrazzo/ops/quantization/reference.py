"""What the quantisers compute, in NumPy. For tests and benchmarks only."""

from typing import Any

import numpy as np

from terrazzo.formats import Scheme
from terrazzo.runtime.tensors import numpy_dtype

Array = np.ndarray[Any, Any]


def _spread(scale: Array, shape: tuple[int, ...], scheme: Scheme) -> Array:
    repeated = scale.repeat(scheme.block[0], axis=-2).repeat(scheme.block[1], axis=-1)
    return repeated[..., : shape[-2], : shape[-1]]


def quantize(values: Array, scheme: Scheme) -> tuple[Array, Array]:
    """The codes and the scales, for finite values."""
    values = values.astype(np.float32)
    largest = np.abs(values)
    for axis, size in zip((-2, -1), scheme.block, strict=True):
        largest = np.maximum.reduceat(largest, np.arange(0, values.shape[axis], size), axis=axis)
    limit = np.float32(scheme.element.max)
    scale = np.where(largest == 0, np.float32(1), np.maximum(largest / limit, np.float32(2.0**-126)))
    scaled = np.clip(values / _spread(scale, values.shape, scheme), -limit, limit)
    return scaled.astype(numpy_dtype(scheme.element)), scale


def dequantize(codes: Array, scale: Array, scheme: Scheme) -> Array:
    """The exact values, in float64."""
    values: Array = codes.astype(np.float64) * _spread(scale.astype(np.float64), codes.shape, scheme)
    return values
