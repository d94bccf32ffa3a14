import ml_dtypes
import numpy as np
import pytest
from tiers import slow

import terrazzo as tz
from terrazzo.ops.gemm import reference
from terrazzo.ops.gemm.fused_qkv import fused_qkv


@pytest.mark.parametrize(
    "scheme", ["fp8-block128", *(pytest.param(each, marks=slow) for each in (None, "int4-group32", "mxfp4"))]
)
def test_each_product_is_linears_for_any_number_of_tokens(scheme):
    rng = np.random.default_rng(0)
    floats = [rng.standard_normal((N, 160), np.float32).astype(ml_dtypes.bfloat16) for N in (333, 64, 7)]
    weights = [tz.quantize(each, scheme).packed() for each in floats] if scheme else floats
    for M in range(19):
        x = rng.standard_normal((M, 160), np.float32)
        for y, w in zip(fused_qkv(x, weights, [None] * 3), weights, strict=True):
            np.testing.assert_array_equal(y, tz.ops.linear(x, w))
            exact = reference.linear(x, w.dequantize() if scheme else w)
            np.testing.assert_allclose(y, exact, atol=1e-4)
