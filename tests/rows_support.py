"""What the tests of the operators on rows share."""

from contextlib import nullcontext

import numpy as np
from gemm_support import BF16
from gpu_support import running

from terrazzo.ops.gemm.reference import relative_row_error

# Each compile is costly, so the tests share these out.
GFX942, GFX950, GFX1250, SM_90 = "emulated gfx942", "emulated gfx950", "emulated gfx1250", "emulated sm_90"
LIMITS = {np.dtype(np.float32): 1e-6, np.dtype(np.float16): 6e-4, np.dtype(BF16): 4e-3}


def run(way):
    return nullcontext() if way == "natively" else running(way)


def signed(shape, dtype=BF16, seed=0):
    """Sizes differ strongly between rows, and between runs of 16 within a row."""
    rng = np.random.default_rng(seed)
    sizes = 2.0 ** rng.uniform(-6, 3, (*shape[:-1], -(-shape[-1] // 16)))
    return (rng.standard_normal(shape) * sizes.repeat(16, axis=-1)[..., : shape[-1]]).astype(dtype)


def assert_close(result, expected, limit=None):
    assert result.shape == expected.shape
    assert relative_row_error(result, expected) <= (limit or LIMITS[result.dtype])


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def assert_same_quantized(a, b):
    assert a.scheme == b.scheme
    assert_same_bits(a.scale, b.scale)
    assert_same_bits(a.data, b.data)
    assert np.array_equal(a.tensor_scale, b.tensor_scale)
