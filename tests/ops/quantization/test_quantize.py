import copy
import pickle

import numpy as np
import pytest
import torch
from gemm_support import BF16, BLOCK_HEIGHTS, FP8, exact_values, random_quantized

import terrazzo as tz
from terrazzo.ops.quantization import reference


def quantize_block_by_block(values, scheme):
    """With torch's own conversion, so that neither the kernel nor the library's reference is involved."""
    matrix, height = torch.from_numpy(values.astype(np.float32)), BLOCK_HEIGHTS[scheme]
    codes = torch.empty(matrix.shape, dtype=torch.uint8)
    scales = torch.empty(-(-len(matrix) // height), -(-matrix.shape[1] // 128))
    for down, across in np.ndindex(*scales.shape):
        block = slice(down * height, (down + 1) * height), slice(across * 128, (across + 1) * 128)
        scales[down, across] = float(np.float32(matrix[block].abs().max()) / np.float32(448)) or 1
        scaled = matrix[block] / scales[down, across].expand_as(matrix[block]).clone()
        codes[block] = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.numpy(), scales.numpy()


def assert_quantizes_rightly(shape, scheme, dtype):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(shape) * 2.0 ** rng.uniform(-10, 6, shape)).astype(dtype)
    values[:128, 128:256] = 0
    result = tz.quantize(values, scheme)
    codes, scales = quantize_block_by_block(values, scheme)
    assert (result.shape, result.scheme, result.data.dtype) == (shape, scheme, FP8)
    assert np.array_equal(result.scale, scales)
    assert np.array_equal(result.data.view(np.uint8), codes)
    if values.size:
        assert all(
            map(np.array_equal, reference.quantize(values, result.scheme), (result.data, result.scale))
        )
    assert np.array_equal(result.dequantize(), exact_values(result).astype(np.float32))


@pytest.mark.parametrize("scheme", BLOCK_HEIGHTS)
@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
def test_codes_and_scales_match_bit_for_bit(scheme, dtype):
    for shape in ((1, 1), (3, 131), (192, 576), (256, 128), (0, 5), (5, 0)):
        assert_quantizes_rightly(shape, scheme, dtype)


def test_every_path(cpu_path):
    assert_quantizes_rightly((130, 300), "fp8-block128", BF16)


def test_stacks_and_transposes():
    values = torch.randn(2, 3, 150, 140, generator=torch.Generator().manual_seed(0)).transpose(2, 3)
    stacked = tz.quantize(values, "fp8-block128")
    single = tz.quantize(values[1, 2].contiguous(), "fp8-block128")
    assert stacked.scale.shape == (2, 3, 2, 2)
    assert torch.equal(stacked.dequantize()[1, 2], single.dequantize())
    assert torch.equal(stacked.packed().dequantize(), stacked.dequantize())


def test_a_block_that_is_not_finite_becomes_nan():
    values = np.ones((4, 256), np.float32)
    values[1, 3], values[2, 200], values[3, 0] = np.nan, np.inf, -np.inf
    is_nan = np.isnan(tz.quantize(values, "fp8-group128").dequantize())
    assert np.array_equal(is_nan, np.repeat([[0, 0], [1, 0], [0, 1], [1, 0]], 128, axis=1))


@pytest.mark.parametrize("size", [3e38, 1e-36, 1e-38])
def test_extreme_magnitudes(size):
    values = np.linspace(0.5, 1, 128, dtype=np.float32)[None] * np.float32(size)
    restored = tz.quantize(values, "fp8-group128").dequantize()
    np.testing.assert_allclose(restored, values, rtol=2**-4)


def test_a_quantized_tensor_shares_its_memory():
    data, scale = torch.zeros(2, 3).to(torch.float8_e4m3fn), torch.ones(1, 1)
    w = tz.QuantizedTensor(data, scale, "fp8-block128")
    packed = w.packed()
    assert w.data is data
    assert w.scale is scale
    data.share_memory_().view(torch.uint8).fill_(0x38)
    scale.fill_(2)
    assert torch.equal(tz.ops.linear(torch.ones(1, 3), w), torch.full((1, 2), 6.0))
    assert torch.equal(packed.dequantize(), torch.zeros(2, 3))


def test_packing_is_lossless_and_survives_copies():
    w = random_quantized(np.random.default_rng(0), (1100, 2000))
    w.data.view(np.uint8)[5, 5] = 0xFF
    packed = w.packed()
    for each in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert (each.is_packed, each.shape) == (True, w.shape)
        assert each.nbytes < 1.05 * w.nbytes
        assert np.array_equal(each.data.view(np.uint8), w.data.view(np.uint8))
        assert np.array_equal(each.scale, w.scale)


def test_rebinding_a_part_leaves_the_whole_consistent():
    w = tz.quantize(torch.randn(130, 140, generator=torch.Generator().manual_seed(0)), "fp8-block128")
    before = w.dequantize()
    w.scale.data = w.scale * 2
    w.data.resize_(2, 140)
    assert w.data.shape == w.shape
    for each in (w, pickle.loads(pickle.dumps(w)), pickle.loads(pickle.dumps(w.packed()))):
        assert torch.equal(each.dequantize(), before)
        assert torch.equal(tz.ops.linear(torch.eye(140), each), before.T)


def test_bfloat16_scales():
    w = random_quantized(np.random.default_rng(0), (130, 200))
    w = tz.QuantizedTensor(w.data, w.scale.astype(BF16), w.scheme)
    x = np.eye(200, dtype=np.float32)
    for tokens in (x, x[:2]):
        assert np.array_equal(tz.ops.linear(tokens, w), exact_values(w).T[: len(tokens)])


CODES = np.zeros((192, 576), FP8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            (CODES, np.ones((2, 6), np.float32), "fp8-block128"),
            ValueError,
            r"scale has shape \(2, 6\).*\(2, 5\)",
        ),
        ((CODES, np.ones((5, 2), np.float32), "fp8-block128"), ValueError, r"scale has shape \(5, 2\)"),
        ((CODES, np.ones((2, 5), np.float32), "fp8-group128"), ValueError, r"should be \(192, 5\)"),
        ((CODES, np.ones((2, 5), np.uint8), "fp8-block128"), TypeError, "dtype of scale is uint8"),
        ((CODES, 1.0, "fp8-block128"), TypeError, "scale is a float"),
        ((CODES.view(np.uint8), np.ones((2, 5), np.float32), "fp8-block128"), TypeError, "data is uint8"),
        ((CODES[0], np.ones(5, np.float32), "fp8-block128"), ValueError, r"data has shape \(576,\)"),
        ((CODES, np.ones((2, 5), np.float32), "fp8"), ValueError, "scheme is 'fp8'.*fp8-block128"),
        ((CODES, np.ones((2, 5), np.float32), None), TypeError, "scheme is None"),
    ],
)
def test_inconsistent_parts_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tz.QuantizedTensor(*arguments)


def test_bad_weights_are_named():
    with pytest.raises(TypeError, match="dtype of weight is int32"):
        tz.quantize(np.ones((2, 2), np.int32), "fp8-block128")
    with pytest.raises(ValueError, match=r"weight has shape \(2,\)"):
        tz.quantize(np.ones(2, np.float32), "fp8-block128")
