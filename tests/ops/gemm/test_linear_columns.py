"""Float weights that are stored as [K, N]."""

import ml_dtypes
import numpy as np
import pytest
from tiers import slow

import terrazzo as tz
from terrazzo.ops.gemm.program import linear_program


@tz.program
def product(x: tz.Tensor, w: tz.Tensor, bias: tz.Tensor, out: tz.Tensor) -> None:
    linear_program(
        tz.QuantizedOperand(x), tz.QuantizedOperand(w.T, rows=w.shape[1], columns=w.shape[0]), bias, out
    )


def check_sizes(dtype):
    rng = np.random.default_rng(0)
    for m in (1, 2, 3, 8, 9, 37):
        for n, k in ((1, 1), (5, 0), (16, 8), (33, 131), (1100, 77), (9000, 9), (130, 300)):
            x, w, bias = (rng.standard_normal(shape).astype(dtype) for shape in ((m, k), (k, n), n))
            if k:
                w[-1, -1] = np.inf  # padding must not turn it into NaN
            out = np.full((m, n), np.nan, np.float32)
            product(x, w, bias, out)
            expected = np.einsum("mk,kn->mn", x.astype(float), w.astype(float)) + bias.astype(float)
            np.testing.assert_allclose(out, expected, rtol=0, atol=1e-5 * (1 + k**0.5), equal_nan=False)


def test_on_the_host():
    check_sizes(ml_dtypes.bfloat16)


@slow
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float16])
def test_on_each_path(cpu_path, dtype):
    check_sizes(dtype)
