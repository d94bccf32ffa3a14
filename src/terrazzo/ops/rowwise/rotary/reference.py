"""What `rope` computes, in float64. For tests and benchmarks only."""

import numpy as np

from terrazzo.ops.quantization.reference import Array


def rope(x: Array, cos: Array, sin: Array, positions: Array, *, interleaved: bool = False) -> Array:
    result, pairs = x.astype(np.float64), cos.shape[1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turns = (cos.astype(np.float64) + 1j * sin.astype(np.float64))[positions][..., None, :]
    turned = (result[..., real] + 1j * result[..., imaginary]) * turns
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result
