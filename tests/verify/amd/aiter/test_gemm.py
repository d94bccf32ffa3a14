"""AITER's bf16, FP8, int8 and FP4 GEMMs, launched as `terrazzo bench --estimates` launches them."""

import ml_dtypes
import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import BF16, checkout, fp8_of, run, shuffled, worst_row

from terrazzo.bench.estimates.launchers import gemm_launch

pytestmark = tiers.slow

M, N, K = 150, 256, 1024
TRUNCATED = 5e-3  # The 8-bit kernels cut their results to bf16, which doubles the error of rounding.
on_both_chips = pytest.mark.parametrize("chip", ["gfx942", "gfx950"])


def multiply(binary, tensors, dtype=BF16, **options):
    """The product, and the kinds of the faults on the way to it."""
    out = np.zeros((M + -M % 32, N), dtype)
    plan = gemm_launch(checkout(), f"hsa/{binary}", M, N, K, tensors={"out": out, **tensors}, **options)
    return out[:M], {each.kind for each in run(plan).faults}


@on_both_chips
@pytest.mark.parametrize(("name", "split"), [("32x64_pf3_splitk", 1), ("96x64_bshuffle_splitk_clean", 2)])
def test_bf16(chip, name, split):
    rng = np.random.default_rng(1)
    x, w = (rng.standard_normal((rows, K)).astype(BF16) for rows in (M, N))
    tensors = {"a": x, "b": shuffled(w) if "shuffle" in name else w, "semaphore": np.zeros(1024, np.uint32)}
    binary = f"{chip}/bf16gemm/bf16gemm_fp32bf16_tn_{name}.co"
    out, _ = multiply(binary, tensors, np.float32, split=split, out_dtype="float32")
    assert worst_row(out, x.astype(np.float64) @ w.T.astype(np.float64)) < 1e-5


@on_both_chips
@pytest.mark.parametrize("tile", ["32x128", "128x128"])
def test_fp8_in_blocks(chip, tile):
    rng = np.random.default_rng(3)
    x, w = (rng.standard_normal((rows, K)).astype(fp8_of(chip)) for rows in (M, N))
    x_scale, w_scale = (np.exp2(rng.uniform(-4, 2, (rows, K // 128))).astype(np.float32) for rows in (M, 2))
    tensors = {"a": x, "b": shuffled(w), "a_scale": x_scale.T.copy(), "b_scale": w_scale}
    out, _ = multiply(f"{chip}/fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_{tile}.co", tensors)
    a = x.astype(np.float64) * x_scale.repeat(128, 1)
    b = w.astype(np.float64) * w_scale.repeat(128, 0).repeat(128, 1)
    assert worst_row(out, a @ b.T) < TRUNCATED


@on_both_chips
@pytest.mark.parametrize("tile", ["48x128", "128x128", "160x128"])
def test_int8(chip, tile):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-128, 128, (rows, K), np.int8) for rows in (M, N))
    x_scale, w_scale = (np.exp2(rng.uniform(-9, -3, rows)).astype(np.float32) for rows in (M, N))
    bias = rng.standard_normal(N).astype(np.float32)
    tensors = {"a": x, "b": shuffled(w), "a_scale": x_scale, "b_scale": w_scale, "bias": bias}
    out, faults = multiply(f"{chip}/i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_{tile}.co", tensors)
    expected = (x.astype(np.float64) @ w.T.astype(np.float64)) * x_scale[:, None] * w_scale + bias
    assert worst_row(out, expected) < TRUNCATED
    assert not faults


def shuffled_scales(scales):
    padded = np.pad(scales, ((0, -len(scales) % 256), (0, 0)), constant_values=127)
    return np.ascontiguousarray(
        padded.reshape(-1, 2, 16, scales.shape[1] // 8, 2, 4).transpose(0, 3, 5, 2, 4, 1)
    )


@pytest.mark.parametrize("tile", ["128x128", "256x256"])
def test_fp4(tile):
    rng = np.random.default_rng(2)
    codes = [rng.integers(0, 16, (rows, K), np.uint8) for rows in (M, N)]
    scales = [rng.integers(124, 131, (rows, K // 32), np.uint8) for rows in (M, N)]
    x, w = (each[:, ::2] | each[:, 1::2] << 4 for each in codes)
    x_scale, w_scale = map(shuffled_scales, scales)
    tensors = {"a": x, "b": shuffled(w), "a_scale": x_scale, "b_scale": w_scale}
    out, faults = multiply(f"gfx950/f4gemm/f4gemm_bf16_per1x32Fp4_BpreShuffle_{tile}.co", tensors)
    a, b = (
        code.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * np.exp2(scale - 127.0).repeat(32, 1)
        for code, scale in zip(codes, scales, strict=True)
    )
    assert worst_row(out, a @ b.T) < 4e-3
    assert not faults
