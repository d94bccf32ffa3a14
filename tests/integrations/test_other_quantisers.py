"""Whole models from ModelOpt, Quark, FBGEMM, AWQ and GPTQ, in the engine and in `load_model`."""

import json

import numpy as np
import pytest
import torch
from checkpoints.random_layers import FORMATS, quark
from integrations import published
from integrations import tiny_models as tiny
from integrations.adapter.model_pairs import replays_in_same_generation
from integrations.published import slow_case
from models.random_models import stock_logits
from models.stepping import assert_same_logits, random_sequences
from tiers import slow
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

import terrazzo as tz
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.integrations.transformers import disable, enable, load_model
from terrazzo.models import loading

ATTENTION = "model.layers.0.self_attn."
SEQUENCES = random_sequences(23, 9)


def saved(folder, name, model_type="llama", only=r"_proj\.weight$", **settings):
    """Returns stock transformers on the same values."""
    published.save_aligned(folder, model_type, **settings)
    return published.stock_model(folder, published.to_format(folder, name, only))


def assert_saves_what_it_read(model, folder):
    model.load_state_dict(stored := tiny.stored_tensors(folder))
    model.save_pretrained(folder / "saved")
    saved = tiny.stored_tensors(folder / "saved")
    assert saved.keys() == stored.keys()
    for name, tensor in stored.items():
        assert torch.equal(saved[name].float(), tensor.float()), name
    settings = [Checkpoint(each).config["quantization_config"] for each in (folder, folder / "saved")]
    assert settings[0] == settings[1]


def assert_both_paths_match(folder, stock):
    expected = stock_logits(stock, SEQUENCES)
    for place in (None, None, np.copy):  # cold, mapped, and as for a GPU
        assert_same_logits(loading.load_model(Checkpoint(folder), place=place), SEQUENCES, expected)
    model = load_model(folder)
    assert replays_in_same_generation(model, stock)
    assert_saves_what_it_read(model, folder)
    model.model.layers[0].register_forward_hook(lambda *_: None)  # so that the modules themselves run
    assert tiny.logit_error(model, stock) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        name if name == "awq" else slow_case(name)
        for name in FORMATS
        if not name.endswith(("reordered", "mixed"))
    ],
)
def test_layers_and_experts_keep_their_values_and_their_format(tmp_path, name):
    stock = saved(tmp_path, name, "qwen3_moe")
    model = load_model(tmp_path)
    assert published.assert_same_matrices(model, stock) == 6
    assert_saves_what_it_read(model, tmp_path)
    experts = loading.load_model(Checkpoint(tmp_path)).layers[0].feed_forward.experts
    assert np.array_equal(experts.w1.dequantize(), stock.model.layers[0].mlp.experts.gate_up_proj)


@slow
@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("modelopt-mixed", "llama"),
        ("quark-mxfp4", "qwen3_moe"),
        ("awq", "qwen3_moe"),
        ("gptq-8-asymmetric", "qwen3_moe"),
    ],
)
def test_logits(tmp_path, name, model_type):
    assert_both_paths_match(tmp_path, saved(tmp_path, name, model_type))


@slow
@pytest.mark.parametrize("name", ["gptq-reordered", "compressed-reordered"])
def test_reordered_columns(tmp_path, name):
    stock = saved(tmp_path, name, only=r"(_proj|lm_head)\.weight$", vocab_size=72)
    assert_both_paths_match(tmp_path, stock)
    model, state = load_model(tmp_path), tiny.stored_tensors(tmp_path)
    embeddings = torch.randn(1, 5, 256, requires_grad=True)
    gradients = [
        torch.autograd.grad(each(inputs_embeds=embeddings).logits.sum(), embeddings)
        for each in (model, stock)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    key = next(key for key in state if key.endswith("g_idx"))
    with pytest.raises(RuntimeError, match="loaded with another order"):
        model.load_state_dict(state | {key: state[key].flip(0)})


@pytest.mark.parametrize(
    ("model_type", "only", "place"),
    [("qwen3_moe", r"_proj\.weight$", "experts"), ("llama", "embed_tokens", ".*[Ee]mbedding")],
)
def test_where_columns_cannot_be_reordered(tmp_path, model_type, only, place):
    published.save_aligned(tmp_path, model_type)
    published.to_format(tmp_path, "compressed-reordered", only)
    for load in (load_model, tz.Engine):
        with pytest.raises(
            ValueError, match=f"g_idx reorders the columns, which is not supported in {place}"
        ):
            load(tmp_path)


@slow
def test_a_reordered_latent_projection_runs_only_as_a_module(tmp_path):
    stock = saved(tmp_path, "compressed-reordered", "deepseek_v3", "kv_b_proj")
    assert tiny.logit_error(load_model(tmp_path), stock) < 1e-4
    with pytest.raises(ValueError, match=r"kv_b_proj\.weight_g_idx reorders .* cut up by head"):
        tz.Engine(tmp_path)


@slow
@pytest.mark.parametrize(
    ("name", "model_type", "is_tied"),
    [("awq", "llama", False), ("modelopt-nvfp4", "llama", True), ("modelopt-fp8", "gemma3_text", True)],
)
def test_quantised_embeddings(tmp_path, name, model_type, is_tied):
    tiny.save_model(
        tmp_path, model_type, **published.ALIGNED, vocab_size=72, head_dim=64, tie_word_embeddings=is_tied
    )
    stock = published.stock_model(tmp_path, published.to_format(tmp_path, name, "embed_tokens"))
    assert_both_paths_match(tmp_path, stock)
    table = (model := load_model(tmp_path).bfloat16()).get_input_embeddings()
    assert table.weight.nbytes < 1.1 * 72 * 256 and table(tiny.TOKENS).dtype == model.dtype == torch.bfloat16
    with pytest.raises(IndexError, match="a token is -1"):
        table(torch.tensor([-1]))


def test_a_spare_bias_of_gptq_has_to_be_zero(tmp_path):
    published.to_format(published.save_aligned(tmp_path), "gptq-asymmetric")
    tiny.edit_tensors(tmp_path, {f"{ATTENTION}q_proj.bias": torch.zeros(256).half()})
    assert loading.outline_model(Checkpoint(tmp_path)).layers[0].mixer.qkv[0].bias is None
    assert_saves_what_it_read(load_model(tmp_path), tmp_path)
    tiny.edit_tensors(tmp_path, {f"{ATTENTION}q_proj.bias": torch.ones(256).half()})
    for load in (load_model, tz.Engine):
        with pytest.raises(ValueError, match=r"q_proj\.bias has no place"):
            load(tmp_path)


@slow
def test_enable_takes_modelopt_and_leaves_transformers_its_own_methods(tmp_path):
    stock, config = saved(tmp_path, "modelopt-nvfp4"), tiny.stored_config(tmp_path)
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    theirs = {name: AUTO_QUANTIZER_MAPPING[name] for name in ("awq", "gptq", "quark", "fbgemm_fp8")}
    enable()
    try:
        assert theirs.items() <= AUTO_QUANTIZER_MAPPING.items()
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    finally:
        disable()
    assert published.assert_same_matrices(model, stock) == 7
    assert_saves_what_it_read(model, tmp_path)


FP8_CACHE = {"kv_cache_scheme": {"type": "float", "num_bits": 8}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "dense"}
QUARK = quark("bfloat16", None) | {"kv_cache_quant_config": {"*": {"output_tensors": {"dtype": "fp8_e4m3"}}}}
OUTPUTS = {"k_proj.output_scale": 2.0, "v_proj.output_scale": 3.0}


@pytest.mark.parametrize(
    ("settings", "tensors", "expected"),
    [
        ({"quant_method": "fp8"}, {"kv_scale": 2.0}, (2, 2)),
        ({"quant_method": "fp8"}, {"k_scale": 0.0, "v_scale": 3.0}, (1, 3)),
        (COMPRESSED | FP8_CACHE, {"k_scale": [[[0.5]], [[2.0]]], "v_scale": [3.0]}, (2, 3)),
        (COMPRESSED | {"kv_cache_scheme": {"type": "int", "num_bits": 8}}, {"k_scale": 2.0}, (1, 1)),
        ({"quant_method": "modelopt"} | FP8_CACHE, {"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0}, (2, 3)),
        (QUARK, OUTPUTS, (1, 3)),
        (QUARK | {"kv_cache_post_rope": True}, OUTPUTS, (2, 3)),
    ],
)
def test_the_names_of_kv_scales(tmp_path, settings, tensors, expected):
    published.save_aligned(tmp_path)
    tiny.edit_tensors(tmp_path, {ATTENTION + name: torch.tensor(each) for name, each in tensors.items()})
    tiny.edit_config(tmp_path, quantization_config=settings)
    assert loading.outline_model(Checkpoint(tmp_path)).layers[0].mixer.kv_scales == expected


@slow
def test_kv_scales_keep_an_fp8_cache_in_range_and_leave_a_float_one_alone(tmp_path):
    def logprobs(dtype):
        (done,) = tz.Engine(tmp_path, kv_cache_dtype=dtype).generate(SEQUENCES[:1], 1, prompt_logprobs=True)
        return np.array(done.prompt_logprobs[1:])

    tensors = tiny.stored_tensors(published.save_aligned(tmp_path))
    plain, rounded = logprobs(None), logprobs("fp8")
    # The same model, with keys far above FP8's range and values far below it.
    gains = {"q_proj": 2.0**-14, "k_proj": 2.0**14, "v_proj": 2.0**-14, "o_proj": 2.0**14}
    tiny.edit_tensors(
        tmp_path, {(key := f"{ATTENTION}{name}.weight"): tensors[key] * gain for name, gain in gains.items()}
    )
    assert abs(logprobs("fp8") - plain).max() > 5 * abs(rounded - plain).max() > 0
    scales = {f"{ATTENTION}{x}_proj.{x}_scale": torch.tensor(gains[f"{x}_proj"]) for x in "kv"}
    tiny.edit_tensors(tmp_path, scales)
    tiny.edit_config(tmp_path, quantization_config={"quant_method": "modelopt"} | FP8_CACHE)
    np.testing.assert_allclose(logprobs("fp8"), rounded, atol=1e-5)
    np.testing.assert_allclose(logprobs(None), plain, atol=1e-5)
