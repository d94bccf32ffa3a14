import numpy as np
import pytest
from moe_support import (
    BF16,
    check,
    check_outside_vector,
    expected,
    random_choices,
    random_values,
    random_weights,
)
from tiers import slow
from vectors_support import with_vectors

import terrazzo as tz
from terrazzo.bench.packages import thread_count
from terrazzo.ops.fused_moe import cpu
from terrazzo.ops.gemm.reference import relative_row_error

SCHEME = "fp8-block128"


def layer(seed, tokens, k=2, experts=4, depth=160, width=136, scheme=SCHEME, dtype=np.float32, halves=2):
    rng = np.random.default_rng(seed)
    w1, w2 = random_weights(rng, experts, depth, width, scheme, halves)
    return random_values(rng, (tokens, depth), dtype), w1, w2, *random_choices(rng, tokens, k, experts)


def packed(x, w1, w2, *choices):
    return x, w1.packed(), w2.packed(), *choices


@with_vectors
def test_outside_vector(vectors):
    check_outside_vector(vectors)


@with_vectors
def test_outside_vector_without_quantized_activations(vectors):
    given = vectors("fused_moe_blockscale")
    w1, w2 = (tz.QuantizedTensor(given[name], given[f"{name}_scale"], SCHEME) for name in ("w1", "w2"))
    result = tz.ops.moe(
        *packed(given["hidden_states"].float(), w1, w2, given["topk_weight"], given["topk_ids"])
    )
    assert relative_row_error(result.numpy(), given["expected_unquantised_activations"].numpy()) < 1e-5


def test_random_empty_and_ragged_sizes():
    rng = np.random.default_rng(0)
    for seed in range(30):
        sizes = (0, 1, 2, 7, 40, 330), (0, 1, 2, 5), (1, 3, 9), (0, 24, 131, 300), (9, 131, 192, 260)
        check(*packed(*layer(seed, *(int(rng.choice(each)) for each in sizes))))


def test_amx_in_the_simulator():
    arguments = layer(1, 22, k=1, experts=3, depth=40, width=24, dtype=BF16)
    with tz.simulate("amx"):
        result = tz.ops.moe(*packed(*arguments))
    assert relative_row_error(result, expected(*arguments)) < 4e-3


@pytest.mark.parametrize(
    ("scheme", "is_packed", "options"),
    [
        (BF16, False, {"activation": "gelu", "weigh_first": True}),
        ("fp8-row", True, {"activation": "swiglu", "limit": 1.5, "quantize_activations": "fp8-tensor"}),
        ("int8-row", True, {"quantize_activations": "int8-row", "limit": 1.0}),
        ("mxfp4", True, {"activation": "situv2", "softcaps": (1.5, 2.0), "quantize_activations": "mxfp4"}),
        pytest.param(BF16, False, {"activation": "gelu_tanh"}, marks=slow),
        pytest.param(BF16, False, {"activation": "relu2"}, marks=slow),
    ],
)
def test_schemes_and_options_with_a_mask_biases_and_dead_tokens(scheme, is_packed, options):
    rng, arguments = np.random.default_rng(2), layer(2, 40, scheme=scheme)
    x, w1, w2, weights, _ = packed(*arguments) if is_packed else arguments
    ids = random_choices(rng, 40, 2, 6)[1].astype(np.int64)
    x[37:], weights[37:], ids[37:] = np.nan, np.nan, 99
    options = {
        "expert_mask": np.array([1, 0, 1, 1, 0, 1], bool),
        "live_tokens": np.array(37),
        "bias1": random_values(rng, (4, 272)),
        "bias2": random_values(rng, (4, 160), BF16),
        **options,
    }
    check(x, w1, w2, weights, ids, **options)
    options["expert_mask"][1] = True
    with pytest.raises(ValueError, match="expert_mask sums to 5; it should be 4"):
        tz.ops.moe(x, w1, w2, weights, ids, **options)


def test_quantized_tokens_strided_operands_and_no_gate():
    x, w1, w2, weights, ids = layer(3, 20, scheme=np.float16, dtype="fp8-group128", halves=1)
    check(
        x, w1, np.asfortranarray(w2), np.asfortranarray(weights), np.asfortranarray(ids), out_dtype=np.float16
    )


def test_more_tokens_than_are_taken_at_once():
    x, w1, w2, weights, ids = packed(*layer(4, cpu.MAX_CHUNK_PAIRS + 1, depth=24, width=40))
    check(x, w1, w2, abs(weights), ids)  # among so many, an expert that is taken twice would cancel


def test_more_runs_than_are_staged_at_once():
    for depth, width in (2056, 32), (32, 2056):
        x, w1, w2, weights, ids = packed(*layer(9, 400, depth=depth, width=width))
        with thread_count(1):
            check(x, w1, w2, abs(weights), ids)


def test_results_repeat_on_any_number_of_threads():
    arguments, results = packed(*layer(5, 150, k=4, experts=9, depth=1032, width=200)), set()
    for count in (1, 2, 7):
        with thread_count(count):
            results.add(tz.ops.moe(*arguments).tobytes())
    assert len(results) == 1


def test_a_negative_id_is_skipped_whatever_its_weight():
    x, w1, w2, *_ = packed(*layer(6, 1))
    alone = check(x, w1, w2, np.float32([[0.5]]), np.int32([[0]]))
    for skipped in (-1, -(2**31)):
        result = tz.ops.moe(x, w1, w2, np.float32([[0.5, np.nan]]), np.int32([[0, skipped]]))
        np.testing.assert_array_equal(result, alone)


def test_nan_reaches_only_the_tokens_that_depend_on_it():
    x, w1, w2, weights, ids = layer(7, 30)
    x[0, 5], ids[0], w1.scale[3, 0, 0] = np.nan, 0, np.nan
    result = tz.ops.moe(*packed(x, w1, w2, weights, ids))
    is_spoilt = (ids == 3).any(1) | (np.arange(30) == 0)
    assert (np.isnan(result) == is_spoilt[:, None]).all()


def test_an_id_past_the_experts_is_an_error():
    x, w1, w2, weights, ids = packed(*layer(8, 3))
    check(x, w1, w2, weights, ids)
    ids[2, 1] = 4
    with pytest.raises(ValueError, match="topk_ids holds 4; with 4 experts"):
        tz.ops.moe(x, w1, w2, weights, ids)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": zeros(1, 3, 8)}, ValueError, r"x has shape \(1, 3, 8\)"),
        ({"x": zeros(3, 8, dtype=np.float64)}, TypeError, "the dtype of x is float64"),
        ({"w1": zeros(2, 8, 8, dtype=np.int8)}, TypeError, "w1 should be a QuantizedTensor"),
        ({"w1": zeros(2, 6, 8)}, ValueError, r"it should be \(2, 8, 8\), or \(2, 4, 8\) without a gate"),
        ({"w2": zeros(2, 4, 8)}, ValueError, r"w2 has shape \(2, 4, 8\); it should be \[E, 8, I\]"),
        ({"topk_ids": zeros(2, 2, dtype=np.int32)}, ValueError, r"topk_ids has shape \(2, 2\)"),
        ({"bias1": zeros(2, 4)}, ValueError, r"bias1 has shape \(2, 4\); it should be \[2, 8\]"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"limit": 0}, ValueError, "limit is 0; it should be positive"),
        ({"softcaps": (1, 2)}, ValueError, "it should be None unless"),
        ({"quantize_activations": SCHEME}, ValueError, "its blocks should lie within a token"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is int8"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    good = {"x": zeros(3, 8), "w1": zeros(2, 8, 8), "w2": zeros(2, 8, 4), "topk_weights": zeros(3, 2)}
    with pytest.raises(error, match=message):
        tz.ops.moe(**good | {"topk_ids": zeros(3, 2, dtype=np.int32)} | options)


def by_int8_linears(x, w1, w2, weights, ids):
    """The layer from `linear`, whose own tests bound its rounding."""

    def project(rows, stack, e):
        offset = {} if stack.offset is None else {"offset": stack.offset[e]}
        w = tz.QuantizedTensor(stack.data[e], stack.scale[e], stack.scheme, **offset).packed()
        return tz.ops.linear(rows.astype(np.float32), w, precision="int8").astype(np.float64)

    result = np.zeros(x.shape)
    for expert in np.unique(ids[ids >= 0]):
        tokens, slots = np.nonzero(ids == expert)
        gate, up = np.split(project(x[tokens], w1, expert), 2, axis=1)
        hidden = gate * (1 + np.tanh(gate / 2)) / 2 * up
        np.add.at(result, tokens, project(hidden, w2, expert) * weights[tokens, slots, None])
    return result


@pytest.mark.parametrize("scheme", ["int4-group32", pytest.param(SCHEME, marks=slow)])
def test_int8_precision(scheme):
    for tokens in (0, 1, 7, 90):
        arguments = layer(tokens, tokens, scheme=scheme)
        result = tz.ops.moe(*packed(*arguments), precision="int8")
        assert relative_row_error(result, expected(*arguments)) < 0.1
        assert relative_row_error(result, by_int8_linears(*arguments)) < 2e-3
    with pytest.raises(ValueError, match="precision is 'int4'"):
        tz.ops.moe(*packed(*arguments), precision="int4")
