"""AITER's 8-bit flash attention (`fmha_v4_fwd`)."""

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import BF16, fp8_of, grouped_attention, launch, quantized, strides_of, worst_row

pytestmark = tiers.slow

SPARSE = "gfx950/fmha_v4_fwd/fwd_hd128_fp8.co"


def error(binary, constant_v=False):
    rng, fp8, queries, keys, scale = np.random.default_rng(0), fp8_of(binary[:6]), 256, 512, 128**-0.5
    q, k, v = (rng.standard_normal((1, length, 1, 128)) for length in (queries, keys, keys))
    operands = [quantized(each, np.int8 if "i8" in binary else fp8) for each in (q, k)]
    operands.append(quantized(np.ones_like(v) if constant_v else v, fp8))
    (q, k, v), descales = zip(*operands, strict=True)
    out = np.zeros(q.shape, BF16)
    fields = [out, q, k, v, None, scale, queries, 128, 256 * 128, *strides_of(q, "hb"), 1]
    fields += [*strides_of(k, "shb"), 5, 0, keys, 128, 128, 1, *strides_of(v, "shb"), *strides_of(out, "shb")]
    launch(binary, 1, 512, [*fields, *[0] * 5, *descales, *[0] * 6])
    expected, _ = grouped_attention(*((codes.astype(np.float64) * by)[0] for codes, by in operands), scale)
    return worst_row(out[0], expected)


@pytest.mark.parametrize(
    "binary", [SPARSE, "gfx950/fmha_v4_fwd/fwd_hd128_i8fp8.co", "gfx942/fmha_v4_fwd/MI300/fwd_hd128_i8fp8.co"]
)
def test_forward(binary):
    # The probabilities are rounded to FP8, and SPARSE takes many from a piecewise linear exponential.
    assert error(binary) < (0.1 if binary == SPARSE else 5e-2)


def test_a_sparse_mfma_sums_each_row_exactly():
    """The kernel divides by the sum of the rounded probabilities, so a constant V comes out as it is."""
    assert error(SPARSE, constant_v=True) < 1e-6
