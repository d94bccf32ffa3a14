"""AITER's MXFP8, MXFP4 and NVFP4 GEMMs for gfx1250. They are persistent, and run in clusters."""

import ml_dtypes
import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import (
    BF16,
    fp8_of,
    launch,
    worst_row,
)

pytestmark = tiers.slow

FP8, FP4 = fp8_of("gfx1250"), ml_dtypes.float4_e2m1fn


def tiled(matrix, rows, columns):
    return matrix.reshape(len(matrix) // rows, rows, -1, columns).swapaxes(1, 2).copy()


def operand(rng, rows, k, scheme):
    """The bytes of a matrix, its scales as the kernels take them, and its values."""
    block = 16 if scheme == "nvfp4" else 32
    if scheme == "mxfp8":
        values = rng.standard_normal((rows, k), np.float32).astype(FP8)
        data = values.view(np.uint8)
    else:
        codes = rng.integers(0, 16, (rows, k), np.uint8)
        data, values = codes[:, ::2] | codes[:, 1::2] << 4, codes.view(FP4)
    if scheme == "nvfp4":
        scales = rng.uniform(0.1, 4, (rows, k // block)).astype(FP8)
    else:
        scales = rng.integers(124, 131, (rows, k // block), np.uint8).view(ml_dtypes.float8_e8m0fnu)
    values = values.astype(np.float64) * scales.astype(np.float64).repeat(block, 1)
    return data, tiled(scales.view(np.uint8), 32, 128 // block), values


@pytest.mark.parametrize("weights", ["fp8", "fp4"])
@pytest.mark.parametrize(
    ("tile", "cluster", "m", "n"), [("64x512_4x1", (4, 1), 64, 2048), ("256x256_4x4", (4, 4), 1024, 1024)]
)
def test_mxfp8(tile, cluster, m, n, weights):
    rng, k = np.random.default_rng(0), 640
    (a, a_scales, x), (b, b_scales, w) = operand(rng, m, k, "mxfp8"), operand(rng, n, k, f"mx{weights}")
    out = np.zeros((m, n), BF16)
    fields = [out, tiled(a, 2, 128), tiled(b, 16, 16), a_scales, b_scales]
    fields += [2 * n, k, b.shape[1], k // 32, k // 32, m, n, k, 1]
    name = f"gfx1250/mxfp8fp4gemm/f8gemm_bf16_mxfp8{weights}_ABpreShuffle_{tile}_ps.co"
    assert not launch(name, (256 // cluster[1], cluster[1]), 128, fields, slot=4, cluster=cluster).faults
    assert worst_row(out, x @ w.T) < 4e-3


@pytest.mark.parametrize("result", ["bf16", "fp8"])
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_fp4(scheme, result):
    rng, (m, n, k) = np.random.default_rng(1), (1024, 1024, 1024)
    (a, a_scales, x), (b, b_scales, w) = operand(rng, m, k, scheme), operand(rng, n, k, scheme)
    out, out_scales = np.zeros((m, n), BF16 if result == "bf16" else FP8), np.zeros((m, n // 128), np.uint8)
    factors = [0.5, 3.0] if scheme == "nvfp4" else []
    fields = [out, tiled(a, 16, 16), tiled(b, 16, 16), a_scales, b_scales, out.strides[0], k // 2, k // 2]
    fields += [
        a_scales.size // m,
        b_scales.size // n,
        m,
        n,
        k,
        *factors,
        2,
        2,
        *[out_scales] * (result == "fp8"),
    ]
    name = f"gfx1250/f4gemm/f4gemm_{result}_{scheme}_ABpreShuffle_256x256_4x4_ps.co"
    assert not launch(name, (16, 16), 128, fields, slot=4, cluster=(4, 4)).faults
    got = out.astype(np.float64)
    if result == "fp8":
        exponents = out_scales.reshape(m // 64, -1, 16, 4).transpose(0, 3, 2, 1).reshape(m, -1)
        got *= np.exp2(exponents - 127.0).repeat(128, 1)
    assert worst_row(got, x @ w.T * np.prod(factors)) < (4e-3 if result == "bf16" else 4e-2)


def test_fp4_result_without_scales():
    rng, (m, n, k) = np.random.default_rng(2), (1024, 1024, 1024)
    # Few products are not zero, so that most sums stay within FP4's range.
    x, w = (rng.integers(0, 16, (m, k), np.uint8) * (rng.random((m, k)) < 0.02) for _ in "xw")
    a, b = (tiled(codes[:, ::2] | codes[:, 1::2] << 4, 16, 16) for codes in (x, w))
    out, scales = np.zeros((m, n // 2), np.uint8), np.zeros((m, k // 32), np.uint8)
    fields = [out, a, b, scales, scales, n // 2, k // 2, k // 2, k // 32, k // 32, m, n, k, 2, 2]
    name = "gfx1250/f4gemm/f4gemm_fp4_mxfp4_ABpreShuffle_256x256_4x4_ps_noscale.co"
    assert not launch(name, (16, 16), 128, fields, slot=4, cluster=(4, 4)).faults
    got = np.stack([out & 15, out >> 4], -1).reshape(m, n).view(FP4)
    expected = (x.view(FP4).astype(np.float64) @ w.view(FP4).astype(np.float64).T).clip(-6, 6).astype(FP4)
    np.testing.assert_array_equal(got.astype(np.float64), expected.astype(np.float64))
