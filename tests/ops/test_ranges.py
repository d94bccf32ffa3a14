"""Operators at the edges of float32's range, and scalar arguments outside it."""

import numpy as np
import pytest
from gemm_support import exact_values, worst_row
from mla_support import BF16, assert_close, paged_problem, paged_reference, plain
from moe_support import random_choices
from rows_support import GFX942, SM_90, run
from tiers import slow

import terrazzo as tz
from terrazzo.formats import SCHEMES
from terrazzo.ops.fused_moe.reference import moe as reference_moe
from terrazzo.ops.gemm.reference import relative_row_error

# The documented range, as powers of two of the activations and the weights. Gaussian values reach 2**2.
EDGES = (88, -88), (-88, 88), (88, -8), (-44, -44)
WAYS = ["natively", pytest.param(GFX942, marks=slow), pytest.param(SM_90, marks=slow)]
ONES = np.ones((2, 32), np.float32)


def gaussian(shape, exponent):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) * np.float32(2.0**exponent)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "scheme", [each if each == "nvfp4" else pytest.param(each, marks=slow) for each in SCHEMES]
)
def test_linear_is_right_within_its_range_and_never_wrong_above_it(way, scheme):
    for exponents in (*EDGES, (116, -100)):
        x, w = gaussian((20, 256), exponents[0]), tz.quantize(gaussian((24, 256), exponents[1]), scheme)
        for rows in (x[:1], x):
            with run(way):
                result = tz.ops.linear(rows, w.packed())
            if exponents not in EDGES:
                result = np.where(np.isfinite(result), result, exact_values(rows) @ exact_values(w).T)
            assert worst_row(result, rows, w) < 1e-5, exponents


@slow
@pytest.mark.parametrize("scheme", ["nvfp4", "int8-row", "fp8-block128"])
def test_stacked_gemms_and_experts_have_the_same_range(scheme):
    x, w1 = gaussian((2, 12, 128), 88), tz.quantize(gaussian((2, 64, 128), -88), scheme)
    expected = exact_values(x) @ exact_values(w1).swapaxes(1, 2)
    assert relative_row_error(tz.ops.batched_linear(x, w1), expected) < 1e-5
    w2, choices = (
        tz.quantize(gaussian((2, 128, 32), -80), scheme),
        random_choices(np.random.default_rng(0), 12, 2, 2),
    )
    expected = reference_moe(*map(exact_values, (x[0], w1, w2)), *choices)
    assert relative_row_error(tz.ops.moe(x[0], w1, w2, *choices), expected) < 1e-5


@pytest.mark.parametrize("way", WAYS)
def test_latent_attention_never_meets_a_row_that_it_hides(way):
    rng = np.random.default_rng(0)
    q, problem = plain(rng, (3, 16, 512)), paged_problem(rng, plain(rng, (4, 4, 512), BF16), [7], [3])
    expected = [each[:2] for each in paged_reference(q, problem)]
    problem["kv"][problem["indices"][1], 2] = np.inf
    with run(way):
        out, lse = tz.ops.paged_mla(q, **problem, return_lse=True)
    assert_close((out[:2], lse[:2]), expected)


@pytest.mark.parametrize("bound", [-1, 0, np.nan])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_max_amax_is_positive(bound, is_tensor):
    options = {"scheme": "fp8-row", "max_amax": np.float32([bound]) if is_tensor else bound}
    with pytest.raises(ValueError, match=f"max_amax is {bound}"):
        tz.quantize(ONES, **options)
    with pytest.raises(ValueError, match=f"max_amax is {bound}"):
        tz.ops.silu_mul(ONES, ONES, **options)


def test_a_huge_max_amax_bounds_nothing():
    for bound in (np.float32([np.inf]), 1e39):
        assert np.array_equal(tz.quantize(-448 * ONES, "fp8-row", max_amax=bound).dequantize(), -448 * ONES)


def _moe(**options):
    w, choices = np.ones((1, 32, 32), np.float32), (ONES[:, :1], np.zeros((2, 1), np.int32))
    return tz.ops.moe(ONES, w, w, *choices, activation="situv2", **options)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e39, -1e39])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("eps", lambda value: tz.ops.rms_norm(ONES, eps=value)),
        ("min_amax", lambda value: tz.quantize(ONES, "fp8-row", min_amax=value)),
        ("scale", lambda value: tz.ops.attention(*[ONES[None, None]] * 3, scale=value)),
        ("scale", lambda value: tz.ops.moe_route(ONES, 1, scale=value)),
        ("softcaps", lambda value: _moe(softcaps=(value, 1))),
        ("softcaps", lambda value: _moe(softcaps=(1, 1e-10 / value))),
        (
            "kv_scale",
            lambda value: tz.ops.sparse_mla(
                *[np.ones((1, 1, 512), BF16)] * 2, np.zeros((1, 1), np.int32), kv_scale=value
            ),
        ),
    ],
)
def test_scalars_that_float32_cannot_hold_are_refused(name, call, value):
    with pytest.raises(ValueError, match=f"^{name}.* is "):
        call(value)
