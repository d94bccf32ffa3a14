import ml_dtypes
import numpy as np
import pytest
import torch
from gemm_support import BF16, FP8
from gpu_support import running
from rows_support import GFX942, GFX950, GFX1250, SM_90, assert_same_bits, signed

import terrazzo as tz
from terrazzo.formats import SCHEMES
from terrazzo.ops.quantization import reference


def assert_matches_reference(values, scheme):
    result = tz.quantize(values, scheme)
    codes, scales = reference.quantize(values, result.scheme)
    outer = reference.tensor_scale(values, result.scheme)
    assert_same_bits(result.scale, scales)
    assert_same_bits(result.data, codes)
    assert np.array_equal(result.tensor_scale, outer)
    exact = reference.dequantize(codes, scales, result.scheme, outer)
    assert np.array_equal(result.dequantize(), exact.astype(np.float32))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_at_any_size(scheme):
    sizes = np.random.default_rng(0).integers(1, (140, 600), (4, 2)) * (1, 2)
    for seed, shape in enumerate([(1, 2), (257, 1024), *map(tuple, sizes)]):
        values = signed(shape, seed=seed)
        values[:128, 128:256] = values[2:3] = 0
        assert_matches_reference(values, scheme)
    for shape in ((0, 6), (6, 0)):
        result = tz.quantize(np.zeros(shape, BF16), scheme)
        assert result.dequantize().shape == shape
        assert (result.scale.astype(np.float32) == 1).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_what_is_not_finite_spoils_its_block(scheme):
    for bad in (np.nan, -np.inf):
        values = np.ones((130, 256), BF16)
        values[129, 200] = bad
        height, width = (None, None) if scheme == "nvfp4" else SCHEMES[scheme].block
        rows, columns = np.indices(values.shape)
        inside = (rows // (height or 999) == 129 // (height or 999)) & (
            columns // (width or 999) == 200 // (width or 999)
        )
        assert np.array_equal(np.isnan(tz.quantize(values, scheme).dequantize()), inside)


@pytest.mark.parametrize(
    ("scheme", "way"),
    [("fp8-block128", GFX942), ("nvfp4", GFX950), ("mxfp8", GFX1250), ("int4-group128", SM_90)],
)
def test_gpus(scheme, way):
    with running(way):
        assert_matches_reference(signed((3, 550)), scheme)


def test_stacks_have_scales_of_their_own():
    assert_matches_reference(signed((3, 5, 34), np.float32), "nvfp4")
    assert_matches_reference(signed((3, 34, 5), np.float16).swapaxes(1, 2), "fp8-tensor")


def test_fp4_ties_go_to_even():
    values = np.zeros((1, 32), np.float32)
    values[0, :8] = [0.25, 0.75, 1.25, 1.75, 2.5, -3.5, 5, 6]
    assert tz.quantize(values, "mxfp4").dequantize()[0, :8].tolist() == [0, 1, 1, 2, 2, -4, 4, 6]


@pytest.mark.parametrize(
    ("rule", "exponents"),
    [
        ("up", [0, 0, 0, 1, 1, 1, 1]),
        ("floor", [0, 0, 0, 0, 0, 0, 1]),
        ("even", [0, 0, 0, 0, 0, 1, 1]),
        ("ceil", [0, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_rules_for_powers_of_two(rule, exponents):
    amax = np.array([[4], [4.001], [6], [6.001], [6.999], [7], [8]], np.float32)
    result = tz.quantize(amax * np.array([-1, 0], np.float32), "mxfp4", scale_rounding=rule)
    assert np.log2(result.scale.astype(np.float64)).ravel().tolist() == exponents
    assert (result.dequantize()[:, 0] >= -6 * 2.0 ** np.array(exponents)).all()


def test_powers_of_two_held_in_float32():
    values = signed((4, 256))
    plain, rounded = (tz.quantize(values, "fp8-group128", scale_rounding=rule) for rule in (None, "up"))
    assert np.array_equal(rounded.scale, 2 ** np.ceil(np.log2(plain.scale)))
    assert_same_bits(rounded.data, (values.astype(np.float32) / rounded.scale.repeat(128, 1)).astype(FP8))


@pytest.mark.parametrize("ceiling", [2, torch.tensor(2.0)])
def test_bounds_on_amax(ceiling):
    values = np.array([[0, 0], [1, -0.5], [-900, 1], [np.inf, 1]], np.float32)
    result = tz.quantize(values, "fp8-row", min_amax=1 / 512, max_amax=ceiling)
    np.testing.assert_array_equal(result.scale[:, 0], np.float32([1 / 512, 1, 2, np.nan]) / np.float32(448))
    assert result.data[2].tolist() == [-448, 224]


def test_a_static_scale_is_used_and_saturates():
    values, scale = signed((5, 700), np.float32), np.full((1, 1), 0.013, np.float32)
    result = tz.quantize(values, "fp8-tensor", scale=scale)
    assert result.scale is scale
    assert_same_bits(result.data, np.clip(values / scale, -448, 448).astype(FP8))


def test_truncation_and_fnuz():
    values = np.array([[127, 0.9, -0.9, 1.6, 2.5]], np.float32)
    assert tz.quantize(values, "int8-row", code_rounding="toward-zero").data.tolist() == [[127, 0, 0, 1, 2]]
    result = tz.quantize(values, "fp8-row", code_dtype=torch.float8_e4m3fnuz)
    assert result.scale == np.float32(127) / np.float32(240)
    assert_same_bits(result.data, np.minimum(values / result.scale, 240).astype(ml_dtypes.float8_e4m3fnuz))


ONE = np.ones((1, 1), np.float32)


@pytest.mark.parametrize(
    ("scheme", "options", "error", "message"),
    [
        ("mxfp4", {}, ValueError, r"weight has shape \(2, 3\).*even"),
        ("fp8-row", {"scale": ONE}, ValueError, r"scale has shape \(1, 1\); it should be \[2, 1\]"),
        ("fp8-tensor", {"scale": ONE, "max_amax": 1}, ValueError, "max_amax is given, but so is scale"),
        ("fp8-row", {"max_amax": 0}, ValueError, "max_amax is 0"),
        ("fp8-row", {"max_amax": np.ones(2, np.float32)}, ValueError, "one element"),
        ("fp8-row", {"min_amax": "1"}, TypeError, "min_amax is '1'"),
        ("mxfp8", {"scale_rounding": 1}, ValueError, "scale_rounding is 1.*'floor'"),
        ("nvfp4", {"scale_rounding": "up"}, ValueError, "scales of nvfp4"),
        ("fp8-row", {"code_rounding": "toward-zero"}, ValueError, "code_rounding"),
        ("int8-row", {"code_dtype": FP8}, TypeError, "code_dtype is float8_e4m3fn"),
        ("fp8-row", {"scale_ub": 1}, TypeError, "scale_ub is not an option"),
    ],
)
def test_bad_options_are_named(scheme, options, error, message):
    with pytest.raises(error, match=message):
        tz.quantize(np.ones((2, 3), np.float32), scheme, **options)
