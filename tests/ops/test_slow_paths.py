"""A slow path says so once, and ordinary calls say nothing."""

import numpy as np
import pytest
import torch
from compat.support import fp8, integers, scales
from gemm_support import random_quantized, worst_row
from rows_support import signed
from tiers import slow

import terrazzo as tz
from terrazzo import diagnostics
from terrazzo.compat import aiter, fbgemm
from terrazzo.compat.weights import converted
from terrazzo.host.operator import to_operands
from terrazzo.ops.gemm import operator as gemm
from terrazzo.ops.gemm.reference import batched_linear, relative_row_error

X, FLOATS = signed((2, 128), np.float32), signed((32, 128), np.float32)


@pytest.fixture
def warnings(caplog, monkeypatch):
    """Gives what has been logged, as though nothing had been before."""
    monkeypatch.setattr(diagnostics, "_warned", set())
    return lambda: [each.getMessage() for each in caplog.records if each.name == "terrazzo"]


def quantized(scheme="fp8-block128", shape=(32, 128)):
    return random_quantized(np.random.default_rng(0), shape, scheme)


def operand(w, name="w"):
    return gemm.check_weights(to_operands(w, name))


def by_columns(w):
    return tz.QuantizedTensor(np.asfortranarray(w.data), w.scale, w.scheme)


def with_nan(w):
    w.data[0, 0] = np.nan
    return w.packed()


def test_linear_warns_once_and_is_still_right(warnings):
    w = by_columns(quantized())
    assert worst_row(tz.ops.linear(X, w.packed()), X, w) < 1e-5 and not warnings()
    for rows in (X, X, X[:1]):
        assert worst_row(tz.ops.linear(rows, w), rows, w) < 1e-5
    assert warnings() == [
        "w is read an element at a time, since K is not its contiguous axis; call .packed() on it"
    ]


@pytest.mark.parametrize(
    ("make", "on_cpu", "on_gpu"),
    [
        (lambda: FLOATS, None, None),
        (lambda: FLOATS.T, None, "copied on every call"),
        (lambda: FLOATS[:, ::2], "an element at a time", "copied on every call"),
        (lambda: FLOATS[:, :127], None, "copied on every call"),
        (lambda: quantized(shape=(5, 77)).packed(), None, None),
        (lambda: quantized("nvfp4").packed(), None, None),
        (lambda: with_nan(quantized()), "slower decoder", None),
        (lambda: quantized("fp8-group8"), "too narrow", "too narrow"),
    ],
)
def test_which_weights_are_slow(warnings, make, on_cpu, on_gpu):
    gemm.warn_of_slow_weights(operand(make(), "w"), takes_columns=True)
    with tz.simulate("gfx950"):
        gemm.warn_of_slow_weights(operand(make(), "w2"), takes_columns=True)
    wanted = [each for each in (on_cpu, on_gpu) if each]
    assert all(text in found for text, found in zip(wanted, warnings(), strict=True))


@pytest.mark.parametrize("tokens", [1, 20])
def test_stacks_of_transposed_floats_have_a_schedule_of_their_own(warnings, tokens):
    x, w = signed((2, tokens, 150), np.float32), signed((2, 150, 37), np.float32).swapaxes(1, 2)
    assert relative_row_error(tz.ops.batched_linear(x, w), batched_linear(x, w)) < 1e-5 and not warnings()


def test_fast_precision_says_where_it_is_ignored(warnings, cpu_path):
    gemm.precision_for(operand(quantized()), "fast")
    is_served = cpu_path.name not in ("generic", "neon")
    assert len(warnings()) == (not is_served) and all(
        f"ignored on {cpu_path.name}" in each for each in warnings()
    )


def test_fast_precision_says_for_which_weights_it_is_ignored(warnings):
    assert np.array_equal(tz.ops.linear(X, FLOATS, precision="fast"), tz.ops.linear(X, FLOATS))
    gemm.precision_for(operand(quantized("mxfp8")), "fast")
    first, second = warnings()
    assert "ignored for float32 weights" in first and "ignored for mxfp8" in second


def test_packed_activations(warnings):
    gemm.check_activations(to_operands(quantized().packed(), "x"))
    assert warnings() == ["x is packed, so it is unpacked on every call; pack only weights"]


@slow
def test_a_transposed_cache(warnings):
    q, k = signed((1, 1, 1, 32), np.float32), signed((1, 9, 1, 32), np.float32)
    expected = tz.ops.attention(q, k, k)
    assert not warnings()
    np.testing.assert_array_equal(tz.ops.attention(q, np.asfortranarray(k), k), expected)
    assert warnings() == ["k is read an element at a time, since its last axis is not contiguous"]


def test_shuffled_weights_that_change_on_every_call(warnings):
    x, w, x_scale, w_scale = fp8(2, 128), aiter.shuffle_weight(fp8(32, 128)), scales(2, 1), scales(32, 1)
    for factor in (1, 1, 2, 2, 3, 3):  # reloads
        aiter.gemm_a8w8_bpreshuffle(x, w, x_scale, w_scale * factor)
    assert not warnings()
    for factor in range(4, 9):
        aiter.gemm_a8w8_bpreshuffle(x, w, x_scale, w_scale * factor)
    assert ["converted again on every call" in each for each in warnings()] == [True]


@slow
def test_scales_that_are_copied_on_every_call(warnings):
    fbgemm.bf16i4bf16_rowwise(torch.ones(1, 256).bfloat16(), integers(0, 256, 8, 128), *[scales(1, 8)] * 2)
    assert ["expanded on every call" in each for each in warnings()] == [True]


def test_weights_that_a_gpu_cannot_read_in_place(warnings):
    class OffTheCpu(torch.Tensor):
        is_cpu = False

    codes = integers(0, 256, 32, 128).as_subclass(OffTheCpu)
    assert torch.equal(converted(torch.flatten, codes), codes.flatten())
    assert not warnings()
    assert torch.equal(converted(torch.flip, codes, [1]), codes.flip(1))
    assert ["weights are copied on every call" in each for each in warnings()] == [True]


def test_fp4_scales_that_are_unshuffled_on_every_call(warnings):
    codes, scale = integers(0, 256, 256, 128), integers(123, 131, 256, 8)
    shuffled = aiter.shuffle_scale(scale)
    aiter.gemm_a4w4(codes, codes, scale, scale, bpreshuffle=False)
    fbgemm.f4f4bf16(codes, codes, scale, scale)
    assert not warnings()
    aiter.gemm_a4w4(codes, codes, shuffled, shuffled, bpreshuffle=False)
    fbgemm.f4f4bf16(codes, codes, scale, scale.flatten())
    first, second = warnings()
    assert "gemm_a4w4 unshuffles B_scale" in first and "f4f4bf16 unshuffles w_scale" in second
