"""The scale search, against a far finer one in float64."""

import numpy as np
import pytest
from gemm_support import BF16
from gpu_support import running
from rows_support import GFX942, SM_90
from tiers import slow

import terrazzo as tz
from terrazzo.formats import SCHEMES
from terrazzo.ops.quantization.search import quantize_weight

INT4 = SCHEMES["int4-group32"]
FOUR_BIT = ["int4-group32", "mxfp4", *(pytest.param(each, marks=slow) for each in ("int4-group128", "nvfp4"))]


def heavy_tailed(N, K, seed=0):
    """Rows of very different sizes."""
    rng = np.random.default_rng(seed)
    return (rng.standard_t(5, (N, K)) * 10.0 ** rng.integers(-3, 3, (N, 1))).astype(BF16)


def shares(weight, width):
    """How much each value's error counts: its size beside its group's largest, plus a tenth."""
    sizes = abs(weight.astype(np.float64))
    amax = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[1], width), axis=1)
    return sizes / np.maximum(amax, 1e-300).repeat(width, axis=1)[:, : sizes.shape[1]] + 0.1


def row_errors(result, weight, importance=1):
    errors = (result.dequantize() - weight.astype(np.float64)) ** 2
    return (errors * importance * shares(weight, result.scheme.block[1])).sum(axis=1)


def least_row_errors(weight, importance):
    groups = weight.astype(np.float64).reshape(len(weight), -1, 32)
    amax, least = abs(groups).max(axis=-1, keepdims=True), np.inf
    weights = (importance * shares(weight, 32)).reshape(groups.shape)
    for top in np.r_[-14:-4:0.02, 4:14:0.02]:
        errors = (np.clip(np.rint(groups / amax * top), -8, 7) * amax / top - groups) ** 2
        least = np.minimum(least, (errors * weights).sum(axis=-1))
    return least.sum(axis=1)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_int4_errors_are_close_to_the_least(is_weighted):
    weight = heavy_tailed(19, 256)
    importance = np.random.default_rng(1).uniform(0.1 if is_weighted else 1, 1, 256).astype(np.float32)
    result = quantize_weight(weight, INT4, importance if is_weighted else None)
    ratios = row_errors(result, weight, importance) / least_row_errors(weight, importance)
    assert ratios.mean() < 1.02 and ratios.max() < 1.1


def test_int4_takes_four_and_a_half_bits_and_all_codes():
    weight = (np.tile(np.arange(-8, 8), (16, 8)) * np.arange(-8, 8)[:, None] / 64).astype(BF16)
    result = quantize_weight(weight, INT4)
    assert np.array_equal(result.dequantize(), weight.astype(np.float32))
    assert result.offset is None and result.nbytes * 8 == 4.5 * weight.size


@pytest.mark.parametrize("scheme", FOUR_BIT)
def test_no_row_is_worse_than_by_plain_rounding(scheme):
    for seed, (N, K) in enumerate([(1, 512), (37, 1002), (16, 640)]):
        weight = heavy_tailed(N, K, seed)
        weight[2:3] = weight[:, 128:256] = 0
        searched, plain = quantize_weight(weight, SCHEMES[scheme]), tz.quantize(weight, scheme)
        ours, theirs = row_errors(searched, weight), row_errors(plain, weight)
        assert (ours <= theirs * 1.0001).all() and ours.sum() < theirs.sum()


@pytest.mark.parametrize("scheme", FOUR_BIT)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_what_is_not_finite_makes_its_scale_nan(scheme, bad):
    weight = np.ones((3, 64), BF16)
    weight[1, 40] = bad
    assert np.isnan(quantize_weight(weight, SCHEMES[scheme]).dequantize()[1, 32:48]).all()


@slow
@pytest.mark.parametrize("way", [GFX942, SM_90])
def test_gpus(way):
    weight = heavy_tailed(5, 64)
    with running(way):
        errors = row_errors(quantize_weight(weight, INT4), weight)
    np.testing.assert_allclose(errors, row_errors(quantize_weight(weight, INT4), weight), rtol=1e-3)
