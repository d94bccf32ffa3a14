"""What the quantisers compute, in NumPy. For tests and benchmarks only."""

import numpy as np

from terrazzo.formats import Scheme
from terrazzo.host.tensors import numpy_dtype
from terrazzo.ops.gemm.reference import Array

_SMALLEST_E4M3 = 2.0**-9


def _spread(scale: Array, shape: tuple[int, ...], scheme: Scheme) -> Array:
    for axis, size in zip((-2, -1), scheme.block, strict=True):
        scale = scale.repeat(size or shape[axis], axis=axis)
    return scale[..., : shape[-2], : shape[-1]]


def _scale_for(largest: Array, limit: float) -> Array:
    return np.where(
        largest == 0, np.float32(1), np.maximum(largest / np.float32(limit), np.float32(2.0**-126))
    )


def pack_codes(codes: Array, scheme: Scheme) -> Array:
    """Codes of the scheme's element type, as they are stored."""
    if scheme.codes_per_byte == 1:
        return codes
    nibbles = codes.view(np.uint8) & 15
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack_codes(data: Array, scheme: Scheme) -> Array:
    if scheme.codes_per_byte == 1:
        return data
    nibbles = np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    return nibbles.view(numpy_dtype(scheme.element))


def tensor_scale(values: Array, scheme: Scheme) -> Array | None:
    """For a scheme that has one: it brings the largest block scale to the top of that format."""
    if scheme.extra != "tensor_scale":
        return None
    largest = np.abs(values.astype(np.float32)).max(axis=(-2, -1), keepdims=True, initial=0)
    return _scale_for(largest, scheme.element.max * scheme.scale.max)


def quantize(values: Array, scheme: Scheme) -> tuple[Array, Array]:
    """The stored codes and the scales, for finite values. There is no offset."""
    values = values.astype(np.float32)
    largest, limit, outer = np.abs(values), scheme.element.max, tensor_scale(values, scheme)
    for axis, size in zip((-2, -1), scheme.block, strict=True):
        if size is None:
            largest = largest.max(axis=axis, keepdims=True, initial=0)
        else:
            largest = np.maximum.reduceat(largest, np.arange(0, values.shape[axis], size), axis=axis)
    scale = _scale_for(largest, limit)
    if scheme.scale.is_power_of_two:
        scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64))))
    if outer is not None:
        scale = np.clip(largest / np.float32(limit) / outer, _SMALLEST_E4M3, scheme.scale.max)
    scale = scale.astype(numpy_dtype(scheme.scale))
    divisor = scale.astype(np.float32) if outer is None else scale.astype(np.float32) * outer
    scaled = np.clip(values / _spread(divisor, values.shape, scheme), -limit, limit)
    codes = scaled if scheme.element.is_float else np.rint(scaled).astype(np.int8)
    return pack_codes(codes.astype(numpy_dtype(scheme.element)), scheme), scale


def dequantize(data: Array, scale: Array, scheme: Scheme, extra: Array | None = None) -> Array:
    """The exact values, in float64. `extra` is the offset or the tensor scale."""
    codes = unpack_codes(data, scheme)
    values: Array = codes.astype(np.float64) * _spread(scale.astype(np.float64), codes.shape, scheme)
    if extra is not None and scheme.extra == "offset":
        values += _spread(extra.astype(np.float64), codes.shape, scheme)
    elif extra is not None:
        values *= extra.astype(np.float64)
    return values
