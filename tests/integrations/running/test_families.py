"""Each family generates what transformers' own code does, and its steps replay."""

import pytest
import torch
from integrations.running.model_pairs import (
    PROMPTS,
    assert_close,
    generated,
    model_pair,
    replays_in_same_generation,
)
from tiers import slow

from terrazzo.integrations.transformers.running.decoder import FAMILIES

GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.07,
    "logits_scaling": 6.0,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "kv_lora_rank": 40,
    "q_lora_rank": 48,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 48,
}
PUBLISHED_WIDTHS = {
    "head_dim": 64,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "kv_lora_rank": 512,
}
SETTINGS = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "mixtral": LOCAL_EXPERTS,
    "qwen2": {},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 40, "qkv_bias": False},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "granite": GRANITE,
    "granitemoe": GRANITE | LOCAL_EXPERTS,
    "deepseek_v3": DEEPSEEK,
}
LEFT_PADDED = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1] * 7])
COSTLY = {"qwen2", "qwen2_moe"}


@pytest.mark.parametrize("family", [pytest.param(each, marks=[slow] * (each in COSTLY)) for each in FAMILIES])
def test_a_family_generates_as_stock(family):
    ours, stock = model_pair(family, **SETTINGS[family])
    assert_close(ours(PROMPTS).logits, stock(PROMPTS).logits)
    assert type(ours(PROMPTS)) is type(stock(PROMPTS))
    assert replays_in_same_generation(ours, stock, PROMPTS[:1]) == 5
    assert replays_in_same_generation(ours, stock, attention_mask=LEFT_PADDED) == 5
    layerwise = ours(PROMPTS, output_hidden_states=True)
    assert_close(layerwise.logits, stock(PROMPTS).logits)


@slow
@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("fp8-block128", PUBLISHED_WIDTHS),
        ("fp8-row", PUBLISHED_WIDTHS | {"q_lora_rank": None}),
        *((scheme, {"kv_lora_rank": 64}) for scheme in ("fp8-tensor", "int4-group128", "nvfp4")),
        (None, {"rope_interleave": False, "norm_topk_prob": False, "attention_bias": True}),
    ],
)
def test_latent_attention(scheme, settings):
    ours, stock = model_pair("deepseek_v3", scheme, **DEEPSEEK | {"first_k_dense_replace": 2} | settings)
    assert replays_in_same_generation(ours, stock, PROMPTS[:1]) == 5
    assert replays_in_same_generation(ours, stock, attention_mask=LEFT_PADDED) == 5


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2},
    ],
)
def test_scaled_rope(rope):
    ours, stock = model_pair(rope_parameters={"rope_theta": 100.0, **rope}, max_position_embeddings=8)
    assert replays_in_same_generation(ours, stock) == 5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {"sliding_window": 4}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("llama", {"hidden_act": "gelu"}),
        ("olmo2", {}),
        ("gemma3_text", {"sliding_window": 9}),
        ("olmoe", EXPERTS | {"hidden_size": 128}),
    ],
)
def test_others_run_layer_by_layer(model_type, settings):
    ours, stock = model_pair(model_type, **settings)
    assert replays_in_same_generation(ours, stock) == 0


@slow
@pytest.mark.parametrize("scheme", ["int4-group128", "mxfp4", "nvfp4", "int8-row", None])
def test_other_schemes(scheme):
    assert replays_in_same_generation(*model_pair("qwen3_moe", scheme, **SETTINGS["qwen3_moe"])) == 5


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_other_activations(dtype):
    ours, stock = model_pair("granite", **GRANITE)
    generated(ours)
    actual = generated(ours.to(dtype))
    assert actual.cache.layers[0].keys.dtype == dtype
    assert_close(torch.stack(actual.logits, 1), stock(actual.sequences).logits[:, 6:-1], 3e-2)
