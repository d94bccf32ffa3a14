import json

import pytest
import torch
from models.random_models import PROJECTIONS, SIZES, publish, random_model, stock_logits
from models.stepping import assert_same_logits, logits_in_steps, random_sequences, worst_row
from safetensors.torch import load_file, save_file
from tiers import slow
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache

import terrazzo as tz
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.models.batch import Batch
from terrazzo.models.config import Unsupported
from terrazzo.models.loading import load_model

HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
HYBRID |= {"linear_value_head_dim": 24, "num_hidden_layers": 3, "full_attention_interval": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 136}
EXPERTS |= {"shared_expert_intermediate_size": 136}
M_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
M_ROPE |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 160}
VISION |= {"patch_size": 2, "num_position_embeddings": 4}
# As published: the gates' projections stay in bfloat16.
QUANTIZED = rf"{PROJECTIONS}|.*in_proj_(qkvz|qkv|z)\.weight"
SEQUENCES = random_sequences(70, 45, 23, 18)


def hybrid(model_type, **settings):
    """Initial rates forget within a token or two, which would hide a lost state."""
    model = random_model(model_type, **HYBRID | settings)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))
    return model


def edit_config(folder, without=(), **settings):
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps({key: each for key, each in config.items() if key not in without} | settings))


def add_draft_head(folder):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors |= {"mtp.fc.weight": torch.ones(160, 320), "mtp.layers.0.input_layernorm.weight": torch.ones(160)}
    (folder / "model.safetensors").unlink()  # stock may still map it
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_same_as(stock, folder):
    assert_same_logits(load_model(Checkpoint(folder)), SEQUENCES, stock_logits(stock, SEQUENCES))


def test_qwen3_next_in_fp8_with_its_published_config(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e7}
    model = hybrid("qwen3_next", **EXPERTS, rope_parameters=rope, mlp_only_layers=[1])
    stock = publish(model, tmp_path, QUANTIZED)
    published = {"rope_theta": 10_000_000, "rope_scaling": None, "full_attention_interval": 2}
    edit_config(tmp_path, ("rope_parameters", "layer_types", "partial_rotary_factor"), **published)
    add_draft_head(tmp_path)
    assert_same_as(stock, tmp_path)


def test_qwen35_in_fp8(tmp_path):
    types = ["linear_attention", "linear_attention", "full_attention"]
    model = hybrid("qwen3_5_text", rope_parameters=dict(M_ROPE), layer_types=types, tie_word_embeddings=True)
    assert_same_as(publish(model, tmp_path, QUANTIZED), tmp_path)


@slow
def test_qwen35_moe_in_fp8_with_listed_experts(tmp_path):
    model = hybrid("qwen3_5_moe_text", **EXPERTS, rope_parameters=dict(M_ROPE), norm_topk_prob=False)
    stock = publish(model, tmp_path, QUANTIZED)
    assert any(name.endswith("experts.3.up_proj.weight") for name in Checkpoint(tmp_path).values)
    assert_same_as(stock, tmp_path)


@slow
@pytest.mark.parametrize(("model_type", "is_tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_the_text_model_of_a_multimodal_checkpoint_with_stacked_experts(tmp_path, model_type, is_tied):
    settings = {"rope_parameters": dict(M_ROPE), "attn_output_gate": True, "mtp_num_hidden_layers": 1}
    settings |= EXPERTS if model_type == "qwen3_5_moe" else {"linear_num_value_heads": 2}
    text = hybrid(f"{model_type}_text", **settings)
    config = AutoConfig.for_model(
        model_type, text_config=SIZES | HYBRID | settings, vision_config=VISION, tie_word_embeddings=is_tied
    )
    stock = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    stock.model.language_model.load_state_dict(text.model.state_dict())
    # The rates and the gated norm are published in float32.
    tensors = {
        name: each if name.endswith(("A_log", "attn.norm.weight")) else each.copy_(each.bfloat16()).bfloat16()
        for name, each in stock.state_dict().items()
        if not (is_tied and name == "lm_head.weight")
    }
    config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    add_draft_head(tmp_path)
    assert_same_as(stock, tmp_path)


def test_the_states_are_those_of_transformers_cache(tmp_path):
    stock = publish(hybrid("qwen3_5_text", num_hidden_layers=1), tmp_path, QUANTIZED)
    model, tokens = load_model(Checkpoint(tmp_path)), SEQUENCES[0]
    pools = {each: torch.empty(1, *each.shape).numpy() for each in model.needs}
    batch = Batch(model.needs, pools, sequences=1, tokens=70, outputs=1, max_length=70)
    batch.write(tokens, [70], [70], {})
    model(batch)
    mixer, cache = stock.model.layers[0], DynamicCache(config=stock.config)
    mixer.linear_attn(mixer.input_layernorm(stock.model.embed_tokens(torch.tensor([tokens]))), cache)
    (conv, recurrent), layer = pools.values(), cache.layers[0]
    assert worst_row(conv, layer.conv_states[0].mT.numpy()) < 1e-5
    assert worst_row(recurrent, layer.recurrent_states[0].numpy()) < 1e-4


@slow
def test_a_hybrid_with_bfloat16_activations(tmp_path):
    stock = publish(hybrid("qwen3_5_text"), tmp_path, QUANTIZED)
    (logits,) = logits_in_steps(load_model(Checkpoint(tmp_path), dtype=tz.bfloat16), SEQUENCES[:1], [23])
    assert worst_row(logits, stock_logits(stock, SEQUENCES[:1])[0]) < 0.1


def test_settings_that_are_not_implemented_are_refused(tmp_path):
    hybrid("qwen3_5_text").save_pretrained(tmp_path)
    original = (tmp_path / "config.json").read_text()
    for key, value, error in [
        ("hidden_act", "gelu", Unsupported),
        ("output_gate_type", "sigmoid", Unsupported),
        ("layer_types", ["sliding_attention"] * 3, Unsupported),
        ("linear_key_head_dim", 512, Unsupported),
        ("linear_conv_kernel_dim", 9, Unsupported),
        ("linear_num_key_heads", 3, ValueError),
    ]:
        (tmp_path / "config.json").write_text(original)
        edit_config(tmp_path, **{key: value})
        with pytest.raises(error, match=key):
            load_model(Checkpoint(tmp_path))


def assert_greedy(stock, completion):
    """Each token is stock's first choice, and has its log probability."""
    prompt, tokens = list(completion.prompt_token_ids), list(completion.token_ids)
    logits = torch.from_numpy(stock_logits(stock, [prompt + tokens])[0][len(prompt) - 1 : -1])
    best = logits.log_softmax(1).max(1)
    assert tokens == best.indices.tolist()
    assert completion.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


@slow
def test_the_engine_resumes_a_conversation_from_its_states(tmp_path):
    stock = publish(hybrid("qwen3_next", **EXPERTS), tmp_path, QUANTIZED)
    engine = tz.Engine(tmp_path, kv_cache_bytes=1 << 24, max_step_tokens=32)
    first = engine.generate(SEQUENCES, max_new_tokens=9, logprobs=True)
    (second,) = engine.generate([[*SEQUENCES[0], *first[0].token_ids, 5, 6]], max_new_tokens=9, logprobs=True)
    assert second.cached_tokens >= len(SEQUENCES[0])
    for completion in (*first, second):
        assert_greedy(stock, completion)
