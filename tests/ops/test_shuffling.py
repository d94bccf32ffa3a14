"""Weights as GPU users hold them: shuffled, in gfx942's FP8, or with E8M0 scales."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from gemm_support import FP8, random_quantized, worst_row
from vectors_support import with_vectors

import terrazzo as tz


def stored(weights):
    return np.asarray(weights._codes.tensor).view(np.uint8)


def shuffled(codes):
    *leading, rows, depth = codes.shape
    padded = np.pad(codes.view(np.uint8), [(0, 0)] * len(leading) + [(0, -rows % 16), (0, -depth % 16)])
    squares = padded.reshape(*leading, padded.shape[-2] // 16, 16, padded.shape[-1] // 16, 16)
    return squares.swapaxes(-3, -2).reshape(*squares.shape[:-3], 16 * padded.shape[-1])


@with_vectors
def test_the_shuffle_is_aiters(vectors):
    given = {name: each.view(torch.uint8).numpy() for name, each in vectors("shuffle_weight").items()}
    plain, theirs, scale = given["x"], given["expected"], np.ones((1, 2), np.float32)
    with tz.simulate("gfx950"):
        ours = tz.QuantizedTensor(plain.view(FP8), scale, "fp8-block128").packed()
    assert np.array_equal(stored(ours).ravel(), theirs.ravel())
    wrapped = tz.QuantizedTensor.from_shuffled(theirs.view(FP8), scale, "fp8-block128")
    assert np.shares_memory(stored(wrapped), theirs) and wrapped.shape == plain.shape and wrapped.is_packed
    assert np.array_equal(wrapped.data.view(np.uint8), plain)


@pytest.mark.parametrize("chip", ["gfx942", "sm_90"])
def test_ragged_stacks_are_padded_with_zeros_and_come_back(chip):
    rng = np.random.default_rng(0)
    for shape in [(2, 1, 1), (2, 17, 300), (1, 33, 15), (1, 0, 20), (2, 5, 0)]:
        weights = random_quantized(rng, shape)
        with tz.simulate(chip):
            packed = weights.packed()
            assert packed.packed() is packed and packed.data.tobytes() == weights.data.tobytes()
        assert np.array_equal(stored(packed), shuffled(weights.data))


def test_weights_packed_for_another_target_are_refused_but_can_be_read_and_packed_again():
    rng = np.random.default_rng(1)
    x, w = rng.standard_normal((3, 200), np.float32), random_quantized(rng, (20, 200))
    for_cpu = w.packed()
    with tz.simulate("gfx942"):
        with pytest.raises(ValueError, match=r"packed for \S+, not for gfx942; call .packed\(\)"):
            tz.ops.linear(x, for_cpu)
        for_gpu = for_cpu.packed()
    assert np.array_equal(stored(for_gpu), shuffled(w.data))
    with pytest.raises(ValueError, match="packed for GPUs, not for"):
        tz.ops.linear(x, for_gpu)
    for usable in (for_gpu.packed(), pickle.loads(pickle.dumps(for_gpu))):
        assert worst_row(tz.ops.linear(x, usable), x, w) < 1e-5


@pytest.mark.parametrize(
    ("data", "reason"),
    [(np.zeros((16, 24), FP8), "multiples of 16"), (np.zeros((32, 16), FP8).T, "it should be contiguous")],
)
def test_what_cannot_have_been_shuffled(data, reason):
    with pytest.raises(ValueError, match=reason):
        tz.QuantizedTensor.from_shuffled(data, np.ones((1, 1), np.float32), "fp8-block128")


@pytest.mark.parametrize("packs", [False, True])
def test_the_cpu_multiplies_fnuz_codes_with_e8m0_scales(packs):
    rng = np.random.default_rng(2)
    codes = rng.choice([code for code in range(256) if code != 0x80], (20, 300)).astype(np.uint8)
    codes[7, 299] = 0x80
    scale = rng.integers(115, 130, (20, 3), np.uint8).view(ml_dtypes.float8_e8m0fnu)
    codes = codes.view(ml_dtypes.float8_e4m3fnuz)
    exact = codes.astype(np.float64) * scale.astype(np.float64).repeat(128, 1)[:, :300]
    w = tz.QuantizedTensor(codes, scale, "fp8-group128")
    w = w.packed() if packs else w
    assert w.data.tobytes() == codes.tobytes() and w.data.dtype == codes.dtype
    np.testing.assert_array_equal(w.dequantize(), exact)
    for tokens, precision in ((1, "exact"), (40, "fast")):
        x = rng.standard_normal((tokens, 300), np.float32)
        out = tz.ops.linear(x, w, precision=precision)
        assert np.isnan(out[:, 7]).all()
        assert worst_row(np.delete(out, 7, 1), x, np.delete(exact, 7, 0)) < 1e-5


def test_torchs_e8m0_scales_survive_pickling():
    scale = torch.tensor([[0.25]]).to(torch.float8_e8m0fnu)
    w = tz.QuantizedTensor(torch.full((2, 3), -3.0).to(torch.float8_e4m3fn), scale, "fp8-block128")
    assert pickle.loads(pickle.dumps(w)).dequantize().eq(-0.75).all()
