"""NVFP4 matrices that were fused, so that their rows have different tensor scales."""

import pickle

import numpy as np
import pytest
from gemm_support import exact_values, random_quantized, worst_row
from moe_support import random_choices
from rows_support import GFX942, SM_90, assert_same_quantized, run, signed
from tiers import slow

import terrazzo as tz
from terrazzo.ops.fused_moe import reference
from terrazzo.ops.gemm.operator import linear_transposed
from terrazzo.ops.gemm.reference import relative_row_error

WAYS = ["natively", pytest.param(GFX942, marks=slow), pytest.param(SM_90, marks=slow)]


def fused(*shape):
    rng = np.random.default_rng(0)
    plain, by_row = random_quantized(rng, shape, "nvfp4"), 2.0 ** rng.uniform(-7, -2, (*shape[:-1], 1))
    return tz.QuantizedTensor(plain.data, plain.scale, "nvfp4", tensor_scale=by_row.astype(np.float32))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_packed", [True, pytest.param(False, marks=slow)])
def test_linear(way, is_packed):
    x, w = signed((20, 176), np.float32), fused(37, 176)
    for rows in (x[:1], x[:3], x):
        with run(way):
            assert worst_row(tz.ops.linear(rows, w.packed() if is_packed else w), rows, w) < 1e-5


@slow
def test_packed_weights_and_activations_on_each_path(cpu_path):
    w = fused(37, 176)
    for x in (fused(2, 176), fused(20, 176)):
        assert worst_row(tz.ops.linear(x, w.packed(), out_dtype="float32"), x, w) < 1e-5


@pytest.mark.parametrize("way", WAYS)
def test_the_input_gradient(way):
    x, w = signed((5, 37), np.float32), fused(37, 176)
    with run(way):
        assert relative_row_error(linear_transposed(x, w.packed()), x @ exact_values(w)) < 1e-5


@slow
@pytest.mark.parametrize("way", WAYS)
def test_experts(way):
    w1, w2 = fused(3, 96, 64), fused(3, 64, 48)
    for tokens in (2, 40):
        x, choices = signed((tokens, 64), np.float32), random_choices(np.random.default_rng(1), tokens, 2, 3)
        with run(way):
            result = tz.ops.moe(x, w1.packed(), w2.packed(), *choices)
        assert relative_row_error(result, reference.moe(*map(exact_values, (x, w1, w2)), *choices)) < 1e-5


def test_values_survive_packing_and_pickling():
    w = fused(2, 37, 176)
    np.testing.assert_allclose(w.dequantize(), exact_values(w), rtol=1e-7)
    assert_same_quantized(pickle.loads(pickle.dumps(w.packed())), w)


def test_other_shapes_are_refused():
    w = fused(4, 32)
    with pytest.raises(ValueError, match=r"tensor_scale has shape \(2, 1\); .* should be \(4, 1\)"):
        tz.QuantizedTensor(w.data, w.scale, "nvfp4", tensor_scale=w.tensor_scale[:2])
    stack = np.ones((1, 32, 32), np.float32)
    with pytest.raises(ValueError, match="x has a tensor scale for each row"):
        tz.ops.moe(w, stack, stack, np.ones((4, 1), np.float32), np.zeros((4, 1), np.int32))
