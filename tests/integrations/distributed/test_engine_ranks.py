"""`distributed.Engine`, beside the engine of one process."""

import copy
import json

import numpy as np
import pytest
import torch
from integrations import published
from integrations.adapter.families import DEEPSEEK, HYBRID, SETTINGS, SHARED_EXPERTS
from integrations.distributed import engine_programs as programs
from integrations.distributed.groups import on_ranks
from models.random_deepseek_v4 import publish_v4
from models.random_models import PROJECTIONS, publish, random_model
from tiers import slow

import terrazzo as tz

pytestmark = slow
CHUNKS = {"max_step_tokens": 48}
# As in SmolLM2, there are three KV heads, and only one place to cut them between blocks.
UNEVEN = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 64}
BIASES = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}


def saved(folder, family, quantized=None, **settings):
    folder.mkdir()
    if family == "deepseek_v4":
        publish_v4(folder, with_stock=False, num_attention_heads=8, moe_intermediate_size=256)
        return folder
    model = random_model(
        family.replace("kimi_k2", "deepseek_v3"), **copy.deepcopy(SETTINGS[family] | settings)
    )
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # the initial rates forget within a token, which would hide a lost state
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))
    publish(model, folder, quantized)
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(config | {"model_type": family}))
    return folder


def like_one_process(count, cases, limit=2e-4):
    """Run all the cases in one launch, and return rank 0's results."""
    first, *others = on_ranks(count, programs.on_engines, cases)
    for at, ((work, folder, options), result) in enumerate(zip(cases, first, strict=True)):
        expected = work(
            tz.Engine(folder, **{key: each for key, each in options.items() if key != "parallel"})
        )
        name = f"{folder.name} {options}"
        assert result["tokens"] == expected["tokens"], name
        np.testing.assert_allclose(result["logprobs"], expected["logprobs"], 0, limit, err_msg=name)
        assert result.get("cached") == expected.get("cached"), name
        assert all(each[at]["sums"] == result["sums"] for each in others), name
    return first


def test_every_architecture_with_both_kinds_of_parallelism(tmp_path):
    cases, sums = [], []
    for family in SETTINGS:
        folder = saved(tmp_path / family, family)
        config = json.loads((folder / "config.json").read_text())
        layers = config["num_hidden_layers"]
        is_sparse = any(config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
        dense = config.get("first_k_dense_replace", 0) + len(config.get("mlp_only_layers") or [])
        routed = (layers - dense) * is_sparse
        shared = routed * bool(
            config.get("n_shared_experts") or config.get("shared_expert_intermediate_size")
        )
        cases.append((programs.answers, folder, CHUNKS))
        sums.append(1 + layers * (family != "minimax_m2") + layers + shared)
        if is_sparse:
            cases.append((programs.answers, folder, CHUNKS | {"parallel": "expert"}))
            sums.append(routed)
    for (_, folder, _), count, result in zip(cases, sums, like_one_process(2, cases), strict=True):
        assert result["sums"] == count * result["steps"], folder.name  # so no part has stayed whole
        assert result["replays"] and min(result["cached"]) >= 64, folder.name


def test_quantised_shards_and_a_full_cache(tmp_path):
    llama = saved(tmp_path / "llama", "llama", **UNEVEN, **BIASES)
    latent = DEEPSEEK | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128}
    hybrid = HYBRID | SHARED_EXPERTS | {"linear_key_head_dim": 128, "linear_value_head_dim": 64}
    recurrent = saved(tmp_path / "hybrid", "qwen3_5_moe_text", r".*(_proj|_qkv|_z)\.weight", **hybrid)
    cases = [
        (programs.crowded, llama, {"scheme": "fp8-block128", "kv_cache_bytes": 400_000}),
        (programs.crowded, recurrent, {"kv_cache_bytes": 1_000_000}),
        (programs.answers, recurrent, CHUNKS),
        (programs.answers, llama, {"scheme": "mxfp4", "head_scheme": "int8-row"}),
        (programs.answers, saved(tmp_path / "latent", "deepseek_v3", PROJECTIONS, **latent), CHUNKS),
        (programs.answers, saved(tmp_path / "one kv head", "qwen2", num_key_value_heads=1), CHUNKS),
    ]
    assert like_one_process(2, cases)[0]["preemptions"]


def test_three_ranks(tmp_path):
    experts = saved(tmp_path / "experts", "gpt_oss", num_attention_heads=8, num_key_value_heads=4)
    cases = [(programs.answers, experts, {"parallel": each}) for each in ("tensor", "expert")]
    like_one_process(3, [*cases, (programs.answers, saved(tmp_path / "llama", "llama", **BIASES), {})])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("engine") / "llama", "llama")


def test_bfloat16_activations(llama):
    options = {"dtype": "bfloat16"}
    (result,), _ = on_ranks(2, programs.on_engines, [(programs.answers, llama, options)])
    scores = len(programs.PROMPTS[0]) - 1
    expected = programs.answers(tz.Engine(llama, **options))["logprobs"]
    np.testing.assert_allclose(result["logprobs"][:scores], expected[:scores], 0, 0.1)


def test_mistakes_and_ctrl_c_leave_the_ranks_in_step(llama, tmp_path):
    other = saved(tmp_path / "other", "qwen2")
    tokens, _ = on_ranks(2, programs.mistakes, llama, other, tmp_path / "absent")
    assert tokens == [each.token_ids for each in tz.Engine(llama).generate(programs.PROMPTS[1:], 6)]


@pytest.mark.parametrize(("culprit", "is_fatal"), [(0, False), (1, False), (0, True), (1, True)])
def test_a_failure_in_a_replayed_step_is_a_rank_error(llama, culprit, is_fatal):
    results = on_ranks(2, programs.with_a_failure, llama, culprit, is_fatal)
    assert f"rank {1 - culprit} of 2 lost another rank" in results[1 - culprit][1]
    if is_fatal:
        assert results[culprit] is None
    else:
        assert results[culprit][1] == f"rank {culprit} failed in a step: MemoryError: no room"
    if results[0]:
        assert results[0][0] == tz.Engine(llama).generate([programs.PROMPTS[1]], 5)[0].token_ids


def test_awq_reordered_columns_and_a_quantised_embedding(tmp_path):
    cases = []
    for name, only in [("awq", "_proj|embed_tokens|lm_head"), ("gptq-reordered", "_proj|lm_head")]:
        folder = published.save_aligned(tmp_path / name, vocab_size=72, max_position_embeddings=128)
        published.to_format(folder, name, only)
        cases.append((programs.answers, folder, CHUNKS))
    split, reordered = like_one_process(2, cases)
    assert split["sums"] == 3 * reordered["sums"]  # only the embedding, without attention and the MLP
