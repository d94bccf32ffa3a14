"""Operands that expose mistakes, and the float64 references that judge the operators."""

import ml_dtypes
import numpy as np

import terrazzo as tz
from terrazzo.ops.gemm.reference import worst_row_error
from terrazzo.ops.quantization.reference import dequantize

FP8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
BLOCK_HEIGHTS = {"fp8-block128": 128, "fp8-group128": 1}
NAN_CODES = (0x7F, 0xFF)


def random_quantized(rng, shape, scheme="fp8-block128"):
    """Every finite code is as likely as any other, and neighbouring scales differ by up to 2**12."""
    codes = rng.choice([code for code in range(256) if code not in NAN_CODES], shape).astype(np.uint8)
    grid = (*shape[:-2], -(-shape[-2] // BLOCK_HEIGHTS[scheme]), -(-shape[-1] // 128))
    scale = (2.0 ** rng.uniform(-14, -2, grid)).astype(np.float32)
    return tz.QuantizedTensor(codes.view(FP8), scale, scheme)


def exact_values(operand):
    if not isinstance(operand, tz.QuantizedTensor):
        return np.asarray(operand).astype(np.float64)
    return dequantize(operand.data, operand.scale, operand.scheme)


def worst_row(result, x, w, bias=None):
    assert result.shape == (*x.shape[:-1], w.shape[0])
    return worst_row_error(result, exact_values(x), exact_values(w), bias)
