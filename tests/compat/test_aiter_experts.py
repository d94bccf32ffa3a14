import pytest
import torch
from compat.support import FP8, assert_rows_close, fp8, integers, mxfp4_values, randn, scales
from tiers import slow
from torch.nn.functional import gelu, silu, softplus
from vectors_support import with_vectors

import terrazzo as tz
from terrazzo.compat import aiter, shuffles
from terrazzo.compat.aiter import ActivationType, QuantType

X, WEIGHTS = randn(5, 128).bfloat16(), scales(5, 2)
IDS = torch.tensor([[0, 2], [1, -1], [2, 1], [0, 1], [2, 0]], dtype=torch.int32)


def moe(w1, w2, activate, ids=IDS, bias1=None, bias2=None, weigh_first=False):
    out = torch.zeros(X.shape, dtype=torch.float64)
    for token, slot in (ids >= 0).nonzero():
        expert, weight = ids[token, slot], WEIGHTS[token, slot]
        z = w1[expert].double() @ X[token].double() * (weight if weigh_first else 1)
        y = w2[expert].double() @ activate(*(z if bias1 is None else z + bias1[expert]).chunk(2))
        out[token] += (y if bias2 is None else y + bias2[expert]) * (1 if weigh_first else weight)
    return out


@with_vectors
def test_block_scales_against_aiters_and_unshuffled_once(monkeypatch, vectors):
    given = vectors("fused_moe_blockscale")
    wanted, _ = given.pop("expected"), given.pop("expected_unquantised_activations")
    given |= {name: aiter.shuffle_weight(given[name]) for name in ("w1", "w2")}
    found = aiter.fused_moe(**given, quant_type=QuantType.per_1x128)
    assert found.dtype == torch.bfloat16
    assert_rows_close(found, wanted, 1e-2)

    monkeypatch.delattr(shuffles.Shuffle, "undo")
    given["w1"] = torch.nn.Parameter(given["w1"], requires_grad=False)
    assert torch.equal(aiter.fused_moe(**given, quant_type=QuantType.per_128x128), found)


def test_floats_with_a_mask_and_early_weights():
    w1, w2 = (randn(2, 64, 128) / 8).bfloat16(), randn(2, 128, 32).bfloat16()
    wanted = moe(w1, w2, lambda g, u: gelu(g) * u, torch.tensor([0, -1, 1, -1])[IDS], weigh_first=True)
    rest = WEIGHTS, IDS, torch.tensor([1, 0, 1], dtype=torch.int32), ActivationType.Gelu, QuantType.No, True
    shuffled = [aiter.shuffle_weight(each) for each in (w1, w2)]
    assert_rows_close(found := aiter.fused_moe(X, *shuffled, *rest), wanted, 1e-2)
    with pytest.warns(UserWarning, match="does not say whether it is shuffled") as caught:
        assert torch.equal(aiter.fused_moe(X, *(each.clone() for each in shuffled), *rest), found)
    assert caught[0].filename == __file__
    w1.is_shuffled = w2.is_shuffled = False
    assert torch.equal(aiter.fused_moe(X, w1, w2, *rest), found)


@pytest.mark.parametrize("interleaves", [False, True])
def test_fp4_as_gpt_oss_has_it(interleaves):
    w1, w2 = integers(0, 256, 3, 128, 64), integers(0, 256, 3, 128, 32)
    s1, s2 = integers(120, 126, 3, 128, 4), integers(120, 126, 3, 128, 2)
    biases = {"bias1": randn(3, 128), "bias2": randn(3, 128, seed=1)}

    def swiglu(g, u):
        return g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1)

    layout = {"is_guinterleave": interleaves, "gate_up": interleaves}
    arguments = X, aiter.shuffle_weight(w1, **layout), aiter.shuffle_weight(w2), WEIGHTS, IDS
    options = {"activation": ActivationType.Swiglu, "quant_type": QuantType.per_1x32, **biases}
    options |= {"w1_scale": aiter.shuffle_scale(s1.flatten(0, 1), 3, **layout)}
    options |= {"w2_scale": aiter.shuffle_scale(s2.flatten(0, 1))}
    right, wrong = ("interleave", "separated") if interleaves else ("separated", "interleave")
    wanted = moe(mxfp4_values(w1, s1), mxfp4_values(w2, s2), swiglu, **biases)
    assert_rows_close(aiter.fused_moe(*arguments, gate_mode=right, **options), wanted, 1e-2)
    with pytest.raises(ValueError, match="gate_mode contradicts"):
        aiter.fused_moe(*arguments, gate_mode=wrong, **options)
    other = aiter.shuffle_scale(s1.flatten(0, 1), 3, not interleaves, not interleaves)
    with pytest.raises(ValueError, match="w1_scale was shuffled with gate_up"):
        aiter.fused_moe(*arguments, gate_mode=right, **options | {"w1_scale": other})
    with pytest.raises(ValueError, match="w2 was shuffled in an order"):
        aiter.fused_moe(
            *arguments[:2], aiter.shuffle_weight(w2, (32, 16)), WEIGHTS, IDS, gate_mode=right, **options
        )
    with pytest.raises(ValueError, match=r"set w1\.is_shuffled"):
        aiter.fused_moe(X, w1, w2, WEIGHTS, IDS, **options)


def test_rows_of_fp8_with_quantised_tokens():
    (w1, w2), (s1, s2) = (fp8(3, 64, 128), fp8(3, 128, 32)), (scales(3, 64, 1) / 4, scales(3, 128, 1))
    codes, scale = aiter.pertoken_quant(X, quant_dtype=FP8)
    arguments = codes, aiter.shuffle_weight(w1), aiter.shuffle_weight(w2), WEIGHTS, IDS
    found = aiter.fused_moe(*arguments, quant_type=2, w1_scale=s1[..., 0], w2_scale=s2, a1_scale=scale)
    wanted = moe(w1.double() * s1, w2.double() * s2, lambda g, u: silu(g) * u)
    assert_rows_close(found, wanted, 0.15)  # this reference quantises neither the tokens nor h


@pytest.mark.parametrize(
    ("dtype", "options", "wanted"),
    [
        (FP8, {"quant_type": 1, "w1_scale": (3,), "a1_scale": (1,)}, {"quantize_activations": "fp8-tensor"}),
        (torch.int8, {"quant_type": 2, "w1_scale": (3, 64)}, {"quantize_activations": "int8-row"}),
        (torch.half, {"activation": 3, "beta": 2.0}, {"activation": "situv2", "softcaps": (2.0, 25.0)}),
        (torch.half, {"swiglu_limit": 5.0, "dtype": torch.half}, {"limit": 5.0, "out_dtype": torch.half}),
        (torch.half, {"num_local_tokens": (1,)}, {"live_tokens": 1}),
    ],
)
def test_options_reach_the_operator(dtype, options, wanted, monkeypatch):
    monkeypatch.setattr(tz.ops, "moe", lambda *args, **kwargs: kwargs)
    w = torch.zeros(3, 64, 128, dtype=dtype)
    w.is_shuffled = False
    options = {name: torch.ones(each) if type(each) is tuple else each for name, each in options.items()}
    passed = aiter.fused_moe(X, w, w, WEIGHTS, IDS, w2_scale=options.get("w1_scale"), **options)
    assert {name: passed[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    "options",
    [
        {"activation": ActivationType.No},
        {"quant_type": QuantType.per_256x128},
        {"w1_scale": torch.ones(1)},
        {"a1_scale": torch.ones(1)},
        {"beta": 1.0},
        {"gate_mode": "interleave"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_honoured_is_named(options):
    w = aiter.shuffle_weight(torch.zeros(3, 128, 128))
    with pytest.raises(ValueError, match=f"^{next(iter(options))}.* does not support"):
        aiter.fused_moe(X, w, w, WEIGHTS, IDS, **options)


@with_vectors
def test_sorting_against_aiters(vectors):
    given = vectors("moe_sorting")
    *found, totals, buffer = aiter.moe_sorting(
        given["topk_ids"], given["topk_weights"], 8, 256, torch.bfloat16
    )
    assert torch.equal(totals, given["expected_num_valid_ids"])
    for ours, name, unit in zip(found, ("ids", "weights", "expert_ids"), (1, 1, 32), strict=True):
        theirs = given[f"expected_sorted_{name}"]
        assert ours.shape == theirs.shape and torch.equal(
            ours[: totals[0] // unit], theirs[: totals[0] // unit]
        )
    assert torch.equal(buffer, torch.zeros(53, 256, dtype=torch.bfloat16))


def test_routers():
    logits, bias = randn(7, 8), randn(8) - 2
    weights, ids, places = torch.empty(7, 3), *torch.empty(2, 7, 3, dtype=torch.int32)

    def check(scores, keys, gain, renormalize=True):
        chosen = keys.topk(3).indices
        wanted = scores.gather(1, chosen)
        assert torch.equal(ids.long(), chosen)
        torch.testing.assert_close(
            weights, gain * wanted / (wanted.sum(1, keepdim=True) if renormalize else 1)
        )

    def in_best_group(keys, best):
        goodness = keys.view(7, 2, 4).topk(best).values.sum(-1)
        return keys.masked_fill(
            (goodness < goodness.amax(1, keepdim=True)).repeat_interleave(4, 1), -torch.inf
        )

    aiter.topk_softmax(weights, ids, places, logits, False)
    check(logits.softmax(1), logits, 1, False)
    assert places[2].tolist() == [2, 9, 16]
    assert aiter.fused_topk(randn(7, 1), logits, 3, True, ids, weights) == (weights, ids)
    check(logits.softmax(1), logits, 1)
    aiter.grouped_topk(logits, weights, ids, 2, 1, True, False, 2.5)
    check(logits.sigmoid(), in_best_group(logits, 1), 2.5)
    aiter.biased_grouped_topk(logits, bias, weights, ids, 2, 1, True, 2.5)
    check(logits.sigmoid(), in_best_group(logits.sigmoid() + bias, 2), 2.5)
    aiter.topk_gating(weights, ids, logits, bias, routed_scaling_factor=1.5)
    check(softplus(logits).sqrt(), softplus(logits).sqrt() + bias, 1.5)


def test_shared_experts_leave_a_sentinel_column_alone():
    """With expert parallelism, vLLM's weights have one more column, and its ids are a view."""
    logits, weights, ids = randn(3, 10), torch.full((3, 5), 7.0), torch.full((3, 5), 9, dtype=torch.int32)
    aiter.topk_softmax(weights, ids[:, :2], torch.empty_like(IDS[:3]), logits, False, 2, "sigmoid")
    best = logits[:, :8].softmax(1).topk(2)
    torch.testing.assert_close(weights[:, :4], torch.cat([best.values, logits[:, 8:].sigmoid()], 1))
    assert torch.equal(ids[:, :2], best.indices.int()) and (weights[:, 4] == 7).all()


@slow
def test_relu2_has_no_gate():
    x, w1, w2 = randn(2, 32), randn(1, 64, 32), randn(1, 32, 64)
    routes, shuffled = (
        (torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.int32)),
        map(aiter.shuffle_weight, (w1, w2)),
    )
    found = aiter.fused_moe(x, *shuffled, *routes, activation=aiter.ActivationType.Relu2)
    assert_rows_close(found, (x.double() @ w1[0].double().T).relu().square() @ w2[0].double().T, 1e-5)


@slow
def test_an_expert_map_names_only_the_local_experts():
    data, gather, _ = aiter.routing(randn(5, 4), 2)
    w, powers = integers(0, 256, 2, 32, 64).mT, integers(122, 127, 2, 32, 4).mT
    options = {"routing_data": data, "gather_indx": gather, "expert_map": torch.tensor([0, -1, 2, 1])}
    with pytest.raises(RuntimeError, match="expert_map should name only w's 2 experts"):
        aiter.moe_gemm_a16w4(X, w, None, powers, **options)
