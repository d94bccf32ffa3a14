"""Each architecture loads from its publisher's layout, generates what transformers does, and replays."""

import copy
import random

import pytest
import torch
from integrations.adapter.families import (
    DEEPSEEK,
    EXPERTS,
    GRANITE,
    PUBLISHED_WIDTHS,
    SETTINGS,
    YARN,
    published_pair,
)
from integrations.adapter.model_pairs import (
    PROMPTS,
    assert_close,
    counting_replays,
    generated,
    model_pair,
    replays_in_same_generation,
)
from tiers import slow
from transformers import DynamicCache

import terrazzo as tz
from terrazzo.integrations.transformers.adapter import kv_buffer
from terrazzo.models.registry import ARCHITECTURES

LEFT_PADDED = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1] * 7])
# One for each kind of cache, and one with stacked experts.
QUICK = {"llama", "granitemoe", "gemma3_text", "deepseek_v32", "deepseek_v4", "qwen3_5_text"}


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[slow] * (each not in QUICK)) for each in ARCHITECTURES]
)
def test_a_family_generates_as_stock(family, tmp_path, caplog):
    ours, stock = published_pair(family, tmp_path)
    actual, expected = ours(PROMPTS), stock(PROMPTS)
    assert_close(actual.logits, expected.logits)
    assert type(actual) is type(expected)
    runner = ours._terrazzo_runner
    assert replays_in_same_generation(ours, stock, PROMPTS[:1]) == 5
    assert replays_in_same_generation(ours, stock, attention_mask=LEFT_PADDED) == 5
    assert "layer by layer" not in caplog.text and ours._terrazzo_runner is runner
    assert_close(ours(PROMPTS, output_hidden_states=True).logits, expected.logits)


@pytest.mark.parametrize("is_padded", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v32", "deepseek_v4", "qwen3_5_text"])
def test_a_cache_passes_between_both_paths_and_between_buffers(family, is_padded, tmp_path, monkeypatch):
    monkeypatch.setattr(kv_buffer, "_MIN_CAPACITY", 4)
    monkeypatch.setattr(kv_buffer, "_SPARE_ROWS", 1)

    def edit(layer):
        tables = [
            getattr(layer, name, {}) for name in ("compressed_states", "compression_tails", "conv_states")
        ]
        for tensor in (getattr(layer, "keys", None), *(each for table in tables for each in table.values())):
            if tensor is not None:
                tensor[0, -1].mul_(0.5)

    def steps(model):
        draw, cache, logits = random.Random(0), DynamicCache(config=model.config), []
        mask = LEFT_PADDED[:, :0]
        # They pass V4's first and second rows for 128 tokens.
        for step, count in enumerate([7, 1, 1, 3, 1, 1, 110, *[1] * 8, 120, *[1] * 9]):
            new = LEFT_PADDED if is_padded and not step else torch.ones(2, count, dtype=torch.int64)
            mask, tokens = (
                torch.cat([mask, new], 1),
                torch.tensor([draw.choices(range(1, 67), k=count) for _ in range(2)]),
            )
            options = {"logits_to_keep": 1, "output_hidden_states": step % 7 == 4}
            logits.append(model(tokens, attention_mask=mask, cache=cache, **options).logits)
            if step % 9 == 2:
                cache = copy.deepcopy(cache)
            elif step % 9 == 5:
                cache.reorder_cache(torch.tensor([1, 0]))
                mask = mask.flip(0)
            elif step % 9 == 7:
                list(map(edit, cache.layers))
        return torch.cat(logits, 1)

    with counting_replays() as replays:
        assert_close(*map(steps, published_pair(family, tmp_path)))
    assert replays.call_count == 18


def test_a_window_bounds_the_cache_and_lets_speculation_crop_it(tmp_path, monkeypatch):
    monkeypatch.setattr(kv_buffer, "_MIN_CAPACITY", 4)
    monkeypatch.setattr(kv_buffer, "_SPARE_ROWS", 1)
    ours, stock = pair = published_pair("mistral", tmp_path)
    assert replays_in_same_generation(ours, stock, count=70) == 69
    keys = generated(ours, PROMPTS.repeat(1, 30), 2).cache.layers[0].keys
    assert keys.untyped_storage().nbytes() == 2 * 32 * keys[:, :, 0].nbytes  # 32 columns in each layer
    for options in ({"prompt_lookup_num_tokens": 3}, {"num_beams": 2}):
        actual, expected = (generated(each, PROMPTS[:1].repeat(1, 3), 12, **options) for each in pair)
        assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    whole = [generated(each, cache=DynamicCache()).cache.layers[0].keys for each in pair]
    assert_close(*whole)


@pytest.mark.parametrize("name", ["sliding_attention_inv_freq", "full_attention_inv_freq"])
def test_a_change_to_one_of_several_ropes_takes_effect(name, tmp_path):
    pair = published_pair("gemma3_text", tmp_path)
    for model in pair:
        generated(model, count=2)
        getattr(model.model.rotary_emb, name).data.mul_(0.5)
    assert replays_in_same_generation(*pair) == 0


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


@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 4.0}, YARN])
def test_scaled_rope(rope):
    ours, stock = model_pair(rope_parameters={"rope_theta": 100.0, **rope}, max_position_embeddings=8)
    assert replays_in_same_generation(ours, stock) == 5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {"hidden_act": "gelu"}), ("olmo2", {}), ("olmoe", EXPERTS | {"hidden_size": 128})],
)
def test_others_run_layer_by_layer(model_type, settings):
    ours, stock = model_pair(model_type, **settings)
    assert replays_in_same_generation(ours, stock) == 0


@slow
@pytest.mark.parametrize("scheme", ["int4-group128", "mxfp4", "nvfp4", "int8-row", None])
def test_other_schemes(scheme):
    assert replays_in_same_generation(*model_pair("qwen3_moe", scheme, **SETTINGS["qwen3_moe"])) == 5


@slow
@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v32", "deepseek_v4", "qwen3_5_text"])
def test_both_paths_share_a_cache_in_bfloat16(family, tmp_path):
    _, stock = published_pair(family, tmp_path)
    ours, cache = tz.load_model(tmp_path, dtype=torch.bfloat16), DynamicCache(config=stock.config)
    with counting_replays() as replays:
        logits = [
            ours(PROMPTS[:, step, None], cache=cache, output_hidden_states=step == 3).logits
            for step in range(6)
        ]
    assert (replays.call_count, {each.dtype for each in logits}) == (5, {torch.bfloat16})
    expected = stock(PROMPTS[:, :6]).logits
    errors = (torch.cat(logits, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.05  # rounding may choose another expert for a few tokens


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_other_activations(dtype):
    ours, stock = model_pair("granite", **GRANITE)
    generated(ours)
    actual = generated(ours.to(dtype))
    assert actual.cache.layers[0].keys.dtype == dtype
    assert_close(torch.stack(actual.logits, 1), stock(actual.sequences).logits[:, 6:-1], 3e-2)
