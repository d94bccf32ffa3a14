"""Operands that expose mistakes, and a float64 judge that shares no code with the operators."""

import ml_dtypes
import numpy as np

import terrazzo as tz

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
    rows, columns = (np.arange(size) for size in operand.shape[-2:])
    scale = operand.scale[..., rows[:, None] // BLOCK_HEIGHTS[operand.scheme], columns // 128]
    return operand.data.astype(np.float64) * scale.astype(np.float64)


def worst_row(result, x, w, bias=None):
    x, w = exact_values(x), exact_values(w)
    expected = x @ w.T + (0 if bias is None else exact_values(bias))
    assert result.shape == expected.shape
    floor = np.linalg.norm(np.sqrt(x**2 @ (w**2).T), axis=-1)
    norm = np.maximum(np.linalg.norm(expected, axis=-1), floor)
    error = np.linalg.norm(result.astype(np.float64) - expected, axis=-1)
    return np.max(error / np.maximum(norm, 1e-300), initial=0)
