"""The architectures on grouped-query attention, in their publishers' layouts, beside stock transformers."""

import json

import pytest
import tiers
import torch
from models.random_models import PROJECTIONS, SIZES, load_stock, publish, random_model, stock_logits
from models.stepping import assert_same_logits, logits_in_steps, random_sequences, worst_row
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import terrazzo as tz
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.models.config import Unsupported
from terrazzo.models.loading import load_model, outline_model

SEQUENCES = random_sequences(70, 45, 23, 18)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 136}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
GEMMA = {"sliding_window": 21, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GPT_OSS = EXPERTS | {"sliding_window": 21, "intermediate_size": 96, "max_position_embeddings": 131_072}
# The keys of each config.json, as publishers write them. What is left out takes transformers' default.
CASES = {
    "llama": {"rope_theta": 5e5, "rope_scaling": LLAMA3},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 21},
    "mistral-unwindowed": {"sliding_window": None, "rope_theta": 1e9},
    "ministral": {"sliding_window": 21, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    },
    "mixtral": EXPERTS,
    "mixtral-window": EXPERTS | {"sliding_window": 21},
    "qwen2": {"use_sliding_window": False, "sliding_window": 21, "max_window_layers": 1},
    "qwen2-window": QWEN_WINDOW | {"rope_scaling": YARN},
    "qwen2_moe": QWEN_EXPERTS | QWEN_WINDOW | {"shared_expert_intermediate_size": 136},
    "qwen3": QWEN_WINDOW | {"attention_bias": True},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0], "sliding_window": None},
    "qwen3_moe-window": QWEN_EXPERTS | QWEN_WINDOW | {"decoder_sparse_step": 2},
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    "gpt_oss": GPT_OSS | {"swiglu_limit": 1.5},
    "gemma3_text": GEMMA
    | {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "final_logit_softcapping": 3.0},
    "glm4_moe": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 136,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "minimax_m2": EXPERTS | {"rotary_dim": 16, "qk_norm_type": "per_layer", "shared_intermediate_size": 0},
}
QUICK = {"llama", "mistral", "ministral3", "qwen2_moe", "qwen3_moe", "gemma3_text", "minimax_m2"}
# Stacks of experts are published in floats, or in MXFP4.
IN_FLOATS = {"granitemoe", "gpt_oss"}


def write_config(folder, model_type, settings):
    """Replace the config that transformers wrote, which spells out every default, by these keys alone."""
    saved = json.loads((folder / "config.json").read_text())
    kept = {key: saved[key] for key in ("architectures", "quantization_config") if key in saved}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | SIZES | settings | kept))


def published(case, folder):
    model_type = case.split("-")[0]
    model = random_model(model_type, **json.loads(json.dumps(CASES[case])))
    return model_type, publish(model, folder, None if case in IN_FLOATS else PROJECTIONS)


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=() if each in QUICK else tiers.slow) for each in CASES]
)
def test_logits_are_those_of_transformers(case, tmp_path):
    model_type, stock = published(case, tmp_path)
    expected = stock_logits(stock, SEQUENCES)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, expected)
    write_config(tmp_path, model_type, CASES[case])
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, expected)


@tiers.slow
def test_gpt_oss_with_mxfp4_experts(tmp_path):
    model = random_model("gpt_oss", **GPT_OSS).to(torch.bfloat16)
    model.save_pretrained(tmp_path)
    stored = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    values, generator = dict(stored), torch.Generator().manual_seed(0)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [each for each in stored if each.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        E, K, N = stored.pop(name).shape
        codes = torch.randint(16, (E, N, K // 32, 32), generator=generator)
        scales = torch.randint(120, 124, (E, N, K // 32), generator=generator)
        stored[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        stored[f"{name}_scales"] = scales.to(torch.uint8)
        decoded = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** (scales[..., None] - 127)
        values[name] = decoded.reshape(E, N, K).transpose(1, 2).contiguous()
    save_file(values, tmp_path / "model.safetensors", {"format": "pt"})
    expected = stock_logits(load_stock(tmp_path), SEQUENCES)
    (tmp_path / "model.safetensors").unlink()
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    method = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    write_config(tmp_path, "gpt_oss", GPT_OSS | {"quantization_config": method})
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, expected)


@tiers.slow
@pytest.mark.parametrize(
    ("model_type", "text", "vision"),
    [
        # As in Gemma 3 4B's config, the heads and the pattern of layers are left to the defaults.
        (
            "gemma3",
            GEMMA | {"vocab_size": 67, "hidden_size": 160, "intermediate_size": 136, "num_hidden_layers": 6},
            {"image_size": 16, "patch_size": 4},
        ),
        ("mistral3", SIZES | CASES["ministral3"] | {"model_type": "ministral3"}, {"head_dim": 8}),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(model_type, text, vision, tmp_path):
    vision |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    written = json.dumps({"model_type": model_type, "text_config": text, "vision_config": vision})
    (tmp_path / "config.json").write_text(written)
    torch.manual_seed(0)
    stock = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path))
    for parameter in stock.eval().requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    stock.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(written)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, stock_logits(stock, SEQUENCES))


@tiers.slow
@pytest.mark.parametrize("dtype", [tz.bfloat16, tz.float16])
def test_activations_of_16_bits(dtype, tmp_path):
    _, stock = published("gemma3_text", tmp_path)
    actual = logits_in_steps(load_model(Checkpoint(tmp_path), dtype=dtype), SEQUENCES[:2], [19, 1])
    for logits, expected in zip(actual, stock_logits(stock, SEQUENCES[:2]), strict=True):
        assert worst_row(logits, expected) < (5e-2 if dtype == tz.bfloat16 else 6e-3)


@pytest.mark.parametrize(
    ("case", "key", "value", "error"),
    [
        ("llama", "hidden_act", "relu", Unsupported),
        ("llama", "partial_rotary_factor", 0.5, Unsupported),
        ("llama", "is_causal", False, Unsupported),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}, Unsupported),
        ("llama", "num_key_value_heads", 3, ValueError),
        ("mistral", "layer_types", ["chunked_attention"] * 2, Unsupported),
        ("mistral", "sliding_window", 0, ValueError),
        ("mixtral", "hidden_act", "gelu", Unsupported),
        ("mixtral", "num_experts_per_tok", 5, ValueError),
        ("qwen2", "layer_types", ["sliding_attention"] * 2, ValueError),
        ("gpt_oss", "swiglu_alpha", 1.0, Unsupported),
        ("gemma3_text", "use_bidirectional_attention", True, Unsupported),
        ("gemma3_text", "attn_logit_softcapping", 50.0, Unsupported),
        ("glm4_moe", "scoring_func", "softmax", Unsupported),
        ("glm4_moe", "num_experts_per_tok", 5, ValueError),
        ("minimax_m2", "use_routing_bias", False, Unsupported),
        ("minimax_m2", "qk_norm_type", "per_head", Unsupported),
    ],
)
def test_a_setting_is_refused_by_name(case, key, value, error, tmp_path):
    random_model(case, **json.loads(json.dumps(CASES[case]))).save_pretrained(tmp_path)
    write_config(tmp_path, case, CASES[case] | {key: value})
    with pytest.raises(ValueError, match=key) as raised:
        outline_model(Checkpoint(tmp_path))
    assert raised.type is error


@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
def test_any_key_may_count_the_experts(key, tmp_path):
    random_model("glm4_moe", **CASES["glm4_moe"]).save_pretrained(tmp_path)
    write_config(tmp_path, "glm4_moe", CASES["glm4_moe"] | {"n_routed_experts": None, key: 4})
    assert outline_model(Checkpoint(tmp_path)).layers[1].feed_forward.experts.w1.shape[0] == 4


def test_yarn_lengthens_the_context_of_qwen(tmp_path):
    random_model("qwen2").save_pretrained(tmp_path)
    write_config(tmp_path, "qwen2", {"rope_scaling": YARN | {"original_max_position_embeddings": 512}})
    assert outline_model(Checkpoint(tmp_path)).max_length == 32 * 512
