"""Scales that LLVM knows, or that a whole wave shares, reach a scaled atom like any others."""

import ml_dtypes
import numpy as np
import pytest
from gpu_support import emulated

import terrazzo as tz


@tz.kernel
def multiply(a, scales, out):
    lines, depth = tz.span(0, 16), tz.span(0, 128)
    codes, least = a[lines, depth], tz.full((16, 4), 2.0**-127, tz.float8_e8m0fnu)
    for_all_rows = tz.broadcast_to(scales[tz.span(0, 4)][None, :], (16, 4))
    out[0, lines, lines] = tz.dot_mx(codes, least, codes.T, least)
    out[1, lines, lines] = tz.dot_mx(codes, for_all_rows, codes.T, for_all_rows)


@pytest.mark.parametrize("chip", ["gfx950", "gfx1250"])
def test_constant_and_uniform_scales(chip):
    a, scales = np.random.default_rng(0).integers(-4, 5, (16, 128)), np.array([1, 2, 4, 0.5])
    out = np.ones((2, 16, 16), np.float32)
    with emulated(chip):
        multiply[1](a.astype(ml_dtypes.float8_e4m3fn), scales.astype(ml_dtypes.float8_e8m0fnu), out)
    scaled = a * scales.repeat(32)
    np.testing.assert_array_equal(out, [np.zeros((16, 16)), scaled @ scaled.T])
