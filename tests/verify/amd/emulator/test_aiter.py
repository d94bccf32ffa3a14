"""AITER's hand-written GEMMs. TERRAZZO_TEST_AITER names the folder of the unpacked amd-aiter wheel."""

import os
from pathlib import Path

import amd_assembly  # noqa: F401  (skips without the gpu extra)
import ml_dtypes
import numpy as np
import pytest

import terrazzo as tz

BF16 = ml_dtypes.bfloat16


def binary(name):
    path = Path(os.environ.get("TERRAZZO_TEST_AITER", "."), "aiter_meta/hsa", name)
    if not path.exists():
        pytest.skip("set TERRAZZO_TEST_AITER to the unpacked amd-aiter wheel")
    return path


def shuffled(weight, rows):
    n, k = weight.shape
    return np.ascontiguousarray(weight.reshape(n // rows, rows, k // 16, 16).swapaxes(1, 2))


def shuffled_scales(scales):
    padded = np.pad(scales, ((0, -len(scales) % 256), (0, 0)), constant_values=127)
    return np.ascontiguousarray(
        padded.reshape(-1, 2, 16, scales.shape[1] // 8, 2, 4).transpose(0, 3, 5, 2, 4, 1)
    )


def worst_row(got, expected):
    return np.max(
        np.linalg.norm(got.astype(np.float64) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    )


def sizes(*numbers):
    return [np.uint32(number) for number in numbers]


@pytest.mark.parametrize(
    ("name", "tile_m"),
    [
        ("gemm_a8w8_m128_noSplitK.co", 128),
        ("i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_128x128.co", 128),
        ("i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_192x128.co", 192),
    ],
)
def test_int8(name, tile_m):
    rng, (m, n, k) = np.random.default_rng(0), (256, 256, 1024)
    x, w = (rng.integers(-128, 128, (rows, k), np.int8) for rows in (m, n))
    x_scale, w_scale = (np.exp2(rng.uniform(-9, -3, rows)).astype(np.float32) for rows in (m, n))
    bias, out = rng.standard_normal(n).astype(np.float32), np.zeros((m, n), BF16)
    args = [out, x, shuffled(w, 32), x_scale, w_scale, bias, *sizes(m, n, k, k, k, 2 * n, 1)]
    launch = binary(f"gfx942/{name}"), None, (n // 128, -(-m // tile_m)), 256, args
    tz.verify.run_code_object(*launch, races=False)
    expected = (x.astype(np.float64) @ w.T.astype(np.float64)) * x_scale[:, None] * w_scale + bias
    assert worst_row(out, expected) < 4e-3
    # These lack barriers: before the epilogue reuses LDS, or before a stage that other waves load is read.
    with pytest.raises(tz.verify.EmulationError, match="LDS race"):
        tz.verify.run_code_object(*launch)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_bf16(chip):
    rng, (m, n, k) = np.random.default_rng(1), (64, 128, 1024)
    x, w = (rng.standard_normal((rows, k)).astype(BF16) for rows in (m, n))
    out, factors = np.zeros((m, n), np.float32), (np.float32(1), np.float32(0))
    args = [out, None, x, w, *factors, *sizes(0, 0, 4 * n, 0, 2 * k, 0, 2 * k, 0, m, n, k, 1)]
    path = binary(f"{chip}/bf16gemm/bf16gemm_outf32_tn_32x64_pf3.co")
    tz.verify.run_code_object(path, None, (n // 64, m // 32), 256, args)
    assert worst_row(out, x.astype(np.float64) @ w.T.astype(np.float64)) < 1e-5


@pytest.mark.parametrize(("tile_m", "tile_n"), [(128, 128), (256, 256)])
def test_fp4(tile_m, tile_n):
    rng, (m, n, k) = np.random.default_rng(2), (256, 256, 1024)
    codes = [rng.integers(0, 16, (rows, k), np.uint8) for rows in (m, n)]
    scales = [rng.integers(124, 131, (rows, k // 32), np.uint8) for rows in (m, n)]
    x, w = (each[:, ::2] | each[:, 1::2] << 4 for each in codes)
    out, factors = np.zeros((m, n), BF16), (np.float32(1), np.float32(0))
    args = [out, None, x, shuffled(w, 16), *factors, *sizes(0, 0, n, 0, k, 0, k, 0, m, n, k)]
    args += [*map(shuffled_scales, scales), *sizes(k // 32, 0, k // 32, 0, 0)]
    path = binary(f"gfx950/f4gemm/f4gemm_bf16_per1x32Fp4_BpreShuffle_{tile_m}x{tile_n}.co")
    tz.verify.run_code_object(path, None, (n // tile_n, m // tile_m), 256, args)
    a, b = (
        code.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * np.exp2(scale - 127.0).repeat(32, 1)
        for code, scale in zip(codes, scales, strict=True)
    )
    assert worst_row(out, a @ b.T) < 4e-3
