import ml_dtypes
import numpy as np
import pytest
import tiers
from gpu_support import BEST_WAYS, WAYS, running

import terrazzo as tz
from terrazzo.ops.fused_moe import reference
from terrazzo.ops.fused_moe.operator import hash_route

# Experts, k, whether there is a bias, and the options.
ROUTERS = {
    "softmax": (60, 4, False, {}),
    "grouped": (160, 6, False, {"groups": 8, "top_groups": 3, "scale": 16.0}),
    "biased grouped": (
        256,
        8,
        True,
        {"score": "sigmoid", "groups": 8, "top_groups": 4, "renormalize": True, "scale": 2.5},
    ),
    "V4": (384, 6, True, {"score": "sqrtsoftplus", "renormalize": True, "scale": 1.5}),
    "three groups": (15, 9, True, {"score": "softmax", "groups": 3, "top_groups": 2}),
}


def check(name, tokens):
    experts, k, has_bias, options = ROUTERS[name]
    rng = np.random.default_rng(experts)
    logits = 2 * rng.standard_normal((tokens, experts), np.float32)
    bias = rng.uniform(-1.5, -1, experts).astype(np.float32) if has_bias else None
    weights, ids = tz.ops.moe_route(logits, k, bias=bias, **options)
    expected_weights, expected_ids = reference.route(logits, k, bias=bias, **options)
    assert (weights.dtype, ids.dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(weights, expected_weights, rtol=3e-6)


@pytest.mark.parametrize("name", ROUTERS)
def test_routers_match_float64(name):
    for tokens in (0, 1, 70):
        check(name, tokens)


@pytest.mark.parametrize(("way", "name"), [*zip(BEST_WAYS, reversed(ROUTERS), strict=False)])
def test_routers_on_gpus(way, name):
    with running(way):
        check(name, 3)


def test_rejected_groups_lose_to_negative_scores():
    logits, bias = np.float32([[2, 1, -1, -2]]), np.full(4, -2, np.float32)
    _, ids = tz.ops.moe_route(logits, 2, score="sigmoid", bias=bias, groups=2, top_groups=1)
    assert ids.tolist() == [[0, 1]]


def test_ties_infinities_and_nan_give_distinct_experts():
    logits = np.zeros((4, 60), np.float32)
    logits[0, ::2], logits[1], logits[1, 7], logits[2, 9], logits[3, 5] = -0.0, -np.inf, 0, np.nan, 1e30
    weights, ids = tz.ops.moe_route(logits, 3)
    assert ids.tolist() == [[0, 1, 2], [7, 0, 1], [9, 0, 1], [5, 0, 1]]
    np.testing.assert_allclose(weights, [[1 / 60] * 3, [1, 0, 0], [np.nan] * 3, [1, 0, 0]], rtol=1e-6)


def test_softplus_keeps_its_tails():
    logits = np.float32([[-60, -17, -8, 0, 20, 200]])
    weights, _ = tz.ops.moe_route(logits, 6, score="sqrtsoftplus")
    np.testing.assert_allclose(weights, reference.route(logits, 6, score="sqrtsoftplus")[0], rtol=1e-6)


def test_strided_torch_logits():
    torch = pytest.importorskip("torch")
    values = np.random.default_rng(0).standard_normal((16, 9)).astype(ml_dtypes.bfloat16).astype(np.float32)
    weights, ids = tz.ops.moe_route(torch.from_numpy(values).bfloat16().T, 2, score="identity")
    expected_weights, expected_ids = reference.route(values.T, 2, score="identity")
    assert (weights.tolist(), ids.tolist()) == (expected_weights.tolist(), expected_ids.tolist())
    assert ids.dtype == torch.int32


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 9}, ValueError, "k is 9; it should be from 1 to 8"),
        ({"k": 2.0}, TypeError, "k is 2.0"),
        ({"k": 3, "groups": 4, "top_groups": 1}, ValueError, "k is 3; it should be from 1 to 2"),
        ({"groups": 3}, ValueError, "groups is 3; it should divide"),
        ({"groups": 2, "top_groups": 3}, ValueError, "top_groups is 3"),
        ({"score": "tanh"}, ValueError, "score is 'tanh'"),
        ({"scale": None}, TypeError, "scale is None"),
        ({"renormalize": "no"}, TypeError, "renormalize is 'no'"),
        ({"bias": np.zeros(7, np.float32)}, ValueError, r"bias has shape \(7,\); it should be \[8\]"),
        ({"logits": np.zeros((2, 8))}, TypeError, "the dtype of logits is float64"),
        ({"logits": np.zeros((1, 5000), np.float32)}, ValueError, "experts in logits is 5000"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tz.ops.moe_route(**{"logits": np.zeros((2, 8), np.float32), "k": 2, **options})


@pytest.mark.parametrize("way", [None, *(pytest.param(way, marks=tiers.slow) for way in WAYS)])
def test_a_table_routes_by_token_id(way):
    rng = np.random.default_rng(0)
    logits, table = 4 * rng.standard_normal((5, 7), np.float32), rng.integers(0, 7, (11, 3))
    tokens = np.array([10, 0, 3, 3, 7], np.int32)
    with running(way):
        weights, ids = hash_route(logits, table, tokens, score="sqrtsoftplus", scale=1.5)
    scores = np.take_along_axis(np.sqrt(np.logaddexp(0, logits.astype(np.float64))), table[tokens], 1)
    np.testing.assert_array_equal(ids, table[tokens])
    np.testing.assert_allclose(weights, 1.5 * scores / scores.sum(1, keepdims=True), rtol=2e-6)


@pytest.mark.parametrize("expert", [-1, 7, 2**32])
def test_a_table_names_only_experts_that_exist(expert):
    logits, tokens = np.zeros((1, 7), np.float32), np.zeros(1, np.int32)
    with pytest.raises(ValueError, match=f"the routing table holds {expert}; there are 7 experts"):
        hash_route(logits, np.array([[0, expert]]), tokens, score="sqrtsoftplus")
