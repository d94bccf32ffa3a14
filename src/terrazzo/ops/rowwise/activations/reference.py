"""What `silu_mul` computes, in float64. For tests and benchmarks only."""

import numpy as np

from terrazzo.ops.quantization.reference import Array


def silu_mul(gate: Array, up: Array) -> Array:
    gate = gate.astype(np.float64)
    result: Array = gate * np.exp(-np.logaddexp(0, -gate)) * up.astype(np.float64)
    return result
