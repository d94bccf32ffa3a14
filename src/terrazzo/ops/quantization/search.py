"""The quantiser for weights, which searches each 4-bit block for the scale with the least error."""

from typing import Any

import numpy as np

import terrazzo as tz
from terrazzo.formats import Scheme
from terrazzo.formats.dtypes import int4
from terrazzo.host.tensors import numpy_dtype
from terrazzo.ops.quantization.blocks import Recipe, largest_magnitude, nearest, storable_scale
from terrazzo.ops.quantization.kernels import Blocks, quantize_program
from terrazzo.ops.quantization.operator import quantize
from terrazzo.ops.quantized_tensor import QuantizedTensor
from terrazzo.ops.rowwise.rows import THREADS, my_share, workgroups_for

Array = np.ndarray[Any, Any]

# The rows of a tile. They lie along the vector lanes, so that a block's sums need no shuffles.
BLOCK_N = 16
# The codes that trial scales map a block's peak to, as runs of (first, step, count). Integers reach further
# below zero than above it, so the peak usually does best there, if need be through a negative scale.
_INTEGER_TRIALS = (-6.75, -0.25, 14), (7.0, 0.375, 4)
_FLOAT_TRIALS = ((3.5, 0.25, 16),)
# A value's error counts by its size, as a share of the amax, plus this. Plain least squares clips the largest
# weights, which models depend on the most.
_LEAST_WEIGHT = 0.1


def stored_scale_dtype(scheme: Scheme) -> tz.DType:
    """The dtype of a weight's scales. Beside int4 codes, float32 would only add bytes to read."""
    return tz.float16 if scheme.element is int4 else scheme.scale


@tz.function
def _stored(scale: tz.Value, dtype: tz.DType) -> tz.Value:
    """Round scales as they will be stored. In float16 they keep 8 bits, for the sake of other readers.

    compressed-tensors multiplies by the codes in float16, and bfloat16 models convert them. Both are exact.
    """
    return storable_scale(storable_scale(scale, tz.bfloat16) if dtype is tz.float16 else scale, dtype)


@tz.function
def _best_scales(block: tz.Tile, importance: tz.Tile, scheme: Scheme, stored: tz.DType) -> tz.Tile:
    """For each column of `block`, the scale with the least weighted squared error."""
    amax, is_float = largest_magnitude(block, 0), scheme.element.is_float
    size = tz.where(amax == 0, 1.0, amax)
    peak = size if is_float else tz.where(tz.max(block, 0) == size, size, -size)
    # In units of the amax, no square overflows.
    values = block / size[None, :]
    weights = importance * (abs(values) + _LEAST_WEIGHT)
    weighted = values * weights
    best, most = tz.zeros(BLOCK_N), tz.zeros(BLOCK_N) - 1e30
    for first, step, count in _FLOAT_TRIALS if is_float else _INTEGER_TRIALS:
        for trial in range(count):
            tried = _stored(peak / (first + step * trial), stored)
            codes = nearest(values * (size / tried)[None, :], scheme.element)
            cross, square = tz.sum(codes * weighted, 0), tz.sum(codes * codes * weights, 0)
            # Fit a scale to these codes by least squares. `gain` is how much it takes off the error.
            fitted = _stored(tz.where(square > 0, cross / square * size, tried), stored)
            gain = fitted / size * (2 * cross - fitted / size * square)
            best, most = tz.where(gain > most, fitted, best), tz.where(gain > most, gain, most)
    return best + amax * 0.0


@tz.kernel
def _search(
    x: tz.Tensor, importance: tz.Tensor, scale: tz.Tensor, outer: tz.Tensor | None, scheme: tz.Const[Scheme]
) -> None:
    tz.set_workgroup(THREADS)
    (first, last), width = my_share(tz.cdiv(x.shape[0], BLOCK_N)), scheme.block[1]
    assert width is not None
    for band in range(first, last):
        n = tz.span(band * BLOCK_N, BLOCK_N)
        for group in range(scale.shape[1]):
            k = tz.span(group * width, width)
            block = x[n, k].to(tz.float32).T
            if outer is not None:
                block /= outer[0, 0]
            scale[n, group] = _best_scales(block, importance[k][:, None], scheme, scale.dtype)


@tz.program
def _search_program(
    x: tz.Tensor, importance: tz.Tensor, scale: tz.Tensor, outer: tz.Tensor | None, scheme: tz.Const[Scheme]
) -> None:
    N, K = x.shape
    _search[workgroups_for(tz.cdiv(N, BLOCK_N), N * K)](x, importance, scale, outer, scheme)


def quantize_weight(matrix: Array, scheme: Scheme, importance: Array | None = None) -> QuantizedTensor:
    """Quantise a matrix [N, K]. 8-bit schemes gain too little from a search, and are as in `tz.quantize`.

    `importance` [K] weighs each column's squared errors; it is float32, from 0 to 1.
    """
    if scheme.element.bits == 8:
        plain: QuantizedTensor = quantize(matrix, scheme)
        return plain
    outer = quantize(matrix, scheme).tensor_scale if scheme.extra == "tensor_scale" else None
    scale = np.empty(scheme.scale_shape(matrix.shape), numpy_dtype(stored_scale_dtype(scheme)))
    importance = np.ones(matrix.shape[1], np.float32) if importance is None else importance
    _search_program(matrix, importance, scale, outer, scheme)
    return with_scales(matrix, scheme, scale, outer)


def with_scales(matrix: Array, scheme: Scheme, scale: Array, tensor_scale: Array | None) -> QuantizedTensor:
    """Round a matrix to the nearest codes for these scales. Unlike in `tz.quantize`, all codes are used."""
    codes = np.empty(scheme.data_shape(matrix.shape), numpy_dtype(scheme.storage))
    quantize_program(matrix, Blocks(codes, scale, Recipe(scheme, scales="searched"), tensor_scale))
    return QuantizedTensor(codes, scale, scheme, tensor_scale=tensor_scale)
