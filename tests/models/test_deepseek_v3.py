"""The architectures on latent attention, in their publishers' layouts, beside stock transformers."""

import json
from functools import partial

import numpy as np
import pytest
import tiers
import torch
from gpu_support import running
from models.random_models import PROJECTIONS, SIZES, load_stock, publish, random_model, stock_logits
from models.stepping import assert_same_logits, logits_in_steps, random_sequences, worst_row
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.deepseek_v32 import modeling_deepseek_v32

import terrazzo as tz
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.models.config import Unsupported
from terrazzo.models.loading import load_model, outline_model

SEQUENCES = random_sequences(70, 45, 23, 18)
# The indexer's weights of heads stay in floats.
QUANTIZED = rf"(?!.*weights_proj)({PROJECTIONS}|.*\.(wq_b|wk)\.weight)"
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 32, "mscale": 1.0}
V3 = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 136,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 136,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_theta": 10_000,
    "rope_scaling": YARN | {"mscale_all_dim": 1.0},
}
# With few heads, many keys would score exactly 0, and torch's top-k has no rule for ties.
V32 = V3 | {"index_n_heads": 24, "index_head_dim": 24, "index_topk": 12}
GLM = V32 | {"n_group": 1, "rope_scaling": None, "rope_interleave": True, "indexer_rope_interleave": True}
# The keys of each config.json, as publishers write them.
CASES = {
    "deepseek_v3": V3,
    "deepseek_v3-plain": V3
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "rope_scaling": YARN},
    "kimi_k2": V3 | {"n_group": 1, "rope_scaling": YARN | {"mscale_all_dim": 0.7, "beta_fast": 1.0}},
    "deepseek_v32": V32,
    "deepseek_v32-listed": V32 | {"mlp_layer_types": ["sparse", "dense"], "attention_bias": True},
    "glm_moe_dsa": GLM | {"num_hidden_layers": 5, "index_topk_pattern": "FSSFS"},
    "glm_moe_dsa-periodic": GLM | {"num_hidden_layers": 4, "index_topk_freq": 2},
    "glm_moe_dsa-unshared": GLM | {"qk_nope_head_dim": 192, "v_head_dim": 256},
}
QUICK = {"deepseek_v3", "deepseek_v32", "glm_moe_dsa"}


def build(case, **changes):
    settings = json.loads(json.dumps(CASES[case] | changes))
    return random_model(case.split("-")[0].replace("kimi_k2", "deepseek_v3"), **settings)


def write_config(folder, case, **changes):
    """Replace the config that transformers wrote by the publisher's keys alone."""
    saved = json.loads((folder / "config.json").read_text())
    settings = {"model_type": case.split("-")[0]} | SIZES | CASES[case] | changes
    settings |= {key: saved[key] for key in ("architectures", "quantization_config") if key in saved}
    (folder / "config.json").write_text(json.dumps(settings))


def add_mtp_layer(folder, layers):
    file, last, mtp = folder / "model.safetensors", f"layers.{layers - 1}.", f"layers.{layers}."
    stored = {name: each.clone() for name, each in load_file(file).items()}
    stored |= {name.replace(last, mtp): each.clone() for name, each in stored.items() if last in name}
    stored[f"model.{mtp}eh_proj.weight"] = torch.ones(160, 320)
    file.unlink()
    save_file(stored, file, {"format": "pt"})


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=() if each in QUICK else tiers.slow) for each in CASES]
)
def test_logits_are_those_of_transformers(case, tmp_path):
    stock = publish(build(case), tmp_path, QUANTIZED, ue8m0=case == "deepseek_v32")
    expected = stock_logits(stock, SEQUENCES)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, expected)
    write_config(tmp_path, case)
    add_mtp_layer(tmp_path, stock.config.num_hidden_layers)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, expected)


@tiers.slow
def test_a_layer_at_published_attention_widths(tmp_path):
    widths = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    widths |= dict.fromkeys(["qk_nope_head_dim", "v_head_dim", "index_head_dim"], 128)
    widths |= {"num_attention_heads": 128, "num_key_value_heads": 128, "index_n_heads": 64}
    model = build("deepseek_v32", **widths, num_hidden_layers=1, initializer_range=0.02)
    stock = publish(model, tmp_path, QUANTIZED, ue8m0=True)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, stock_logits(stock, SEQUENCES))


@tiers.slow
def test_of_keys_that_tie_the_earliest_are_picked(tmp_path, monkeypatch):
    """With two heads, a quarter of the keys score 0. transformers has this rule too, but leaves it off."""
    stock = publish(build("deepseek_v32", index_n_heads=2), tmp_path, QUANTIZED)
    stable = partial(modeling_deepseek_v32.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_deepseek_v32, "select_topk_indices", stable)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, stock_logits(stock, SEQUENCES))


@tiers.slow
def test_the_text_model_of_kimi_k25(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SIZES | CASES["kimi_k2"] | {"model_type": "kimi_k2"}
    outer = {"model_type": "kimi_k25", "tie_word_embeddings": False, "projection_hidden_size": 16}
    written = json.dumps(outer | {"text_config": text, "vision_config": vision})
    (tmp_path / "config.json").write_text(written)
    torch.manual_seed(0)
    stock = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path))
    stock.eval().requires_grad_(False).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(written)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, stock_logits(stock, SEQUENCES))


@tiers.slow
def test_layers_may_share_though_the_checkpoint_has_their_indexers(tmp_path):
    publish(build("glm_moe_dsa", index_topk_pattern="FFFFF"), tmp_path, None)
    write_config(tmp_path, "glm_moe_dsa")
    expected = stock_logits(load_stock(tmp_path), SEQUENCES)
    assert_same_logits(load_model(Checkpoint(tmp_path)), SEQUENCES, expected)


@tiers.slow
@pytest.mark.parametrize(("dtype", "has_fp8_cache"), [(tz.bfloat16, False), (tz.float32, True)])
def test_narrow_activations_and_caches(dtype, has_fp8_cache, tmp_path):
    """Rounding changes which keys a token picks now and then, so only the typical token is held."""
    stock = publish(build("deepseek_v32", index_topk=60, first_k_dense_replace=2), tmp_path, QUANTIZED)
    model = load_model(Checkpoint(tmp_path), dtype=dtype)
    for need in model.needs:
        if has_fp8_cache and getattr(need, "may_be_fp8", False):
            need.dtype = tz.float8_e4m3fn
    (actual,), (expected,) = logits_in_steps(model, SEQUENCES[:1], [19]), stock_logits(stock, SEQUENCES[:1])
    errors = [worst_row(*pair) for pair in zip(actual, expected, strict=True)]
    assert 1e-3 < np.median(errors) < 0.1 and max(errors) < 0.5


@tiers.slow
@pytest.mark.parametrize(("device", "way"), [("cpu", None), ("cuda", "emulated gfx950")])
def test_the_engine_replays_steps_of_layers_that_share_indices(device, way, tmp_path):
    sizes = {"q_lora_rank": 128, "intermediate_size": 128, "first_k_dense_replace": 2, "index_topk": 4}
    model = build("glm_moe_dsa", **sizes, num_hidden_layers=2, index_topk_pattern="FS")
    stock, prompts = publish(model, tmp_path, QUANTIZED), random_sequences(7, 2)
    with running(way):
        engine = tz.Engine(tmp_path, device=device, dtype="float32", kv_cache_bytes=1 << 18)
        results = engine.generate(prompts, max_new_tokens=5, logprobs=True)
    for prompt, result in zip(prompts, results, strict=True):
        (logits,) = stock_logits(stock, [prompt + result.token_ids[:-1]])
        best = torch.tensor(logits[len(prompt) - 1 :]).log_softmax(-1).max(-1)
        assert result.token_ids == best.indices.tolist()
        np.testing.assert_allclose(result.logprobs, best.values, atol=1e-3)


@pytest.mark.parametrize(
    ("case", "key", "value", "error"),
    [
        ("deepseek_v3", "scoring_func", "softmax", Unsupported),
        ("deepseek_v3", "topk_method", "greedy", Unsupported),
        ("deepseek_v3", "moe_layer_freq", 2, Unsupported),
        ("deepseek_v3", "num_experts_per_tok", 5, ValueError),
        ("deepseek_v3", "kv_lora_rank", 1024, Unsupported),
        ("deepseek_v32", "rope_interleave", False, Unsupported),
        ("deepseek_v32", "indexer_rope_interleave", True, Unsupported),
        ("deepseek_v32", "layer_types", ["full_attention"] * 2, Unsupported),
        ("deepseek_v32", "index_head_dim", 8, ValueError),
        ("deepseek_v32", "q_lora_rank", None, ValueError),
        ("glm_moe_dsa", "indexer_types", ["shared"] * 5, ValueError),
        ("glm_moe_dsa", "index_topk_pattern", "FS", ValueError),
    ],
)
def test_a_setting_is_refused_by_name(case, key, value, error, tmp_path):
    build(case).save_pretrained(tmp_path)
    write_config(tmp_path, case, **{key: value})
    with pytest.raises(ValueError, match=key) as raised:
        outline_model(Checkpoint(tmp_path))
    assert raised.type is error
