"""Text models inside multimodal checkpoints, in their publishers' layouts."""

import pytest
import torch
from integrations import published
from integrations import tiny_models as tiny
from integrations.adapter.model_pairs import counting_replays
from integrations.published import slow_case
from tiers import RUNS_SLOW, slow
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint
from terrazzo.models.registry import MULTIMODAL

TEXT = published.ALIGNED | {
    "vocab_size": tiny.VOCABULARY,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 256}
QWEN_MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "head_dim": 128}
LLAMA4_VISION = {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
MODELS = {
    "mistral3": ({"model_type": "ministral3", "head_dim": 32}, VISION),
    "gemma3": ({"head_dim": 32}, VISION),
    "kimi_k25": (published.MODELS["deepseek_v3"], VISION),
    "llama4": (
        {"head_dim": 32, "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size_mlp": 128},
        VISION | LLAMA4_VISION,
    ),
    "qwen3_vl": ({"head_dim": 128}, QWEN_VISION),
    "qwen3_vl_moe": (QWEN_MOE | {"moe_intermediate_size": 384}, QWEN_VISION),
    "qwen3_5_moe": (QWEN_MOE | {"layer_types": ["full_attention"], "head_dim": 256}, QWEN_VISION),
}


def save(folder, model_type):
    text, vision = MODELS[model_type]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=TEXT | text, vision_config=dict(vision))
    model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if "experts" in name or "router" in name:
            parameter.data.normal_(std=0.08)  # So that the experts dominate the logits.
    model.bfloat16().save_pretrained(folder)
    return folder


def check(folder, values, runs=RUNS_SLOW):
    """Kernels take seconds to compile, so most models run only in slow runs."""
    model, stock = load_model(folder), published.stock_model(folder, values, AutoModelForImageTextToText)
    published.assert_same_matrices(model.get_decoder(), stock.get_decoder().get_decoder())
    if runs:
        assert tiny.logit_error(model, stock) < 1e-4
        options = {"max_new_tokens": 3, "attention_mask": torch.ones_like(tiny.TOKENS)}
        with counting_replays() as replays:
            assert torch.equal(model.generate(tiny.TOKENS, **options), stock.generate(tiny.TOKENS, **options))
        assert replays.call_count == 2 * (model.config.model_type in MULTIMODAL)
        assert type(model(tiny.TOKENS)) is type(stock(tiny.TOKENS)) or not replays.call_count

    model.load_state_dict(model.state_dict())
    model.save_pretrained(folder / "saved")
    assert_same_state(load_model(folder / "saved"), model)
    return model


def assert_same_state(*models):
    states = ({name: tensor.float() for name, tensor in model.state_dict().items()} for model in models)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_ministral_with_one_scale_a_matrix(tmp_path, caplog):
    values = published.to_fp8(save(tmp_path, "mistral3"), None, torch.bfloat16, only="language_model")
    model = check(tmp_path, values, runs=True)
    assert "skipped multi_modal_projector, vision_tower, which the text model does not use" in caplog.text
    with pytest.raises(ValueError, match="vision_tower is not loaded"):
        model(tiny.TOKENS, pixel_values=torch.zeros(1, 3, 28, 28))


def test_gemma3_whose_config_has_no_use_cache(tmp_path):
    check(tmp_path, tiny.dequantized_tensors(save(tmp_path, "gemma3")), runs=True)


def test_kimi_with_int4_experts(tmp_path):
    values = published.to_compressed(save(tmp_path, "kimi_k25"), "W4A16", only=".experts.", group_size=32)
    config = tiny.stored_config(tmp_path)
    text = config["text_config"] | {
        "model_type": "kimi_k2",
        "quantization_config": config["quantization_config"],
    }
    tiny.edit_config(tmp_path, text_config=text, quantization_config=None)
    assert "vision_tower.encoder.blocks.0.wqkv.weight" in values
    assert check(tmp_path, values).get_decoder().layers[1].mlp.experts.w1.scheme.element.bits == 4


@pytest.mark.parametrize("model_type", ["llama4", slow_case("qwen3_vl"), slow_case("qwen3_vl_moe")])
def test_floats(tmp_path, model_type):
    check(tmp_path, tiny.dequantized_tensors(save(tmp_path, model_type)), runs=True)


def test_llama4_with_a_linear_layer_for_each_expert(tmp_path):
    tensors, path = (
        tiny.stored_tensors(save(tmp_path, "llama4")),
        "language_model.model.layers.0.feed_forward.experts",
    )
    stacks = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
    for stack, names in stacks.items():
        layers = {
            f"{path}.{expert}.{name}_proj.weight": piece.contiguous()
            for expert, matrix in enumerate(tensors[f"{path}.{stack}"])
            for name, piece in zip(names, matrix.T.chunk(len(names)), strict=True)
        }
        tiny.edit_tensors(tmp_path, layers | {f"{path}.{stack}": None})
    values = published.to_compressed(tmp_path, "FP8_DYNAMIC", only=".experts.")
    for stack, names in stacks.items():
        matrices = [
            torch.cat([values.pop(f"{path}.{n}.{name}_proj.weight") for name in names]) for n in range(3)
        ]
        values[f"{path}.{stack}"] = torch.stack(matrices).mT.contiguous()
    check(tmp_path, values)


@slow
def test_gradients_pass_through_the_experts_of_llama4(tmp_path):
    model, x = load_model(save(tmp_path, "llama4")), torch.randn(1, 5, 256, requires_grad=True)
    stock = published.stock_model(tmp_path, tiny.dequantized_tensors(tmp_path), AutoModelForImageTextToText)
    outputs = (each.model.layers[0].feed_forward(x)[0] for each in (model, stock.language_model))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("block", [[128, 128], slow_case([128, 32])])
def test_qwen3_vl_with_transposed_fp8_experts(tmp_path, block):
    values, changes = tiny.dequantized_tensors(save(tmp_path, "qwen3_vl_moe")), {}
    for name in [name for name in values if ".experts." in name]:
        shape = (3, 256, 768) if "gate_up" in name else (3, 384, 256)
        codes = torch.randn(shape).to(torch.float8_e4m3fn)
        scale = 0.01 + 0.1 * torch.rand(3, shape[1] // block[0], shape[2] // block[1])
        values[name] = codes.float() * scale.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
        changes |= {name: codes, f"{name}_scale_inv": scale}
    tiny.edit_tensors(tmp_path, changes)
    tiny.edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    saved = check(tmp_path, values).state_dict()
    assert all(torch.equal(saved[name].float(), tensor.float()) for name, tensor in changes.items())


@pytest.mark.parametrize("model_type", ["llama4", "mistral3"])
def test_a_wrong_depth_is_refused(tmp_path, model_type):
    tensors = tiny.stored_tensors(save(tmp_path, model_type))
    tiny.edit_tensors(
        tmp_path, {name.replace("model.layers.0", "model.layers.1"): t for name, t in tensors.items()}
    )
    with pytest.raises(ValueError, match=r"language_model\.model\.layers\.1\..* has no place"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("mistral3", "fp8-row"), ("qwen3_5_moe", "fp8-block128"), ("llama4", "int8-row")]
    + [
        slow_case(model_type, scheme)
        for model_type in ("gemma3", "kimi_k25", "qwen3_vl", "qwen3_5_moe")
        for scheme in ("fp8-group128", "fp8-row")
    ]
    + [slow_case("qwen3_vl_moe", "fp8-block128")],
)
def test_transformers_finds_every_tensor_of_what_is_written(tmp_path, monkeypatch, model_type, scheme):
    """It keeps the weights quantised, as on a GPU, so that it relies on the skip list."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    source, output = save(tmp_path / "source", model_type), tmp_path / "output"
    quantize_checkpoint(source, output, scheme)
    stock, problems = AutoModelForImageTextToText.from_pretrained(
        output, dtype=torch.float32, output_loading_info=True, use_kernels=False
    )
    assert not any(problems.values()), problems
    model = load_model(output)
    assert_same_state(model, load_model(source, scheme))
    if RUNS_SLOW and "128" not in scheme:  # The FP8 format's kernels need a GPU.
        with torch.no_grad():
            assert tiny.logit_error(model, stock) < 1e-4


@pytest.mark.parametrize("model_type", ["llama4", "qwen3_vl_moe"])
def test_stacks_are_split_for_compressed_tensors(tmp_path, model_type):
    source = save(tmp_path / "source", model_type)
    quantize_checkpoint(source, tmp_path / "int8", "int8-row")
    assert sum(".experts.2.up_proj." in name for name in tiny.stored_tensors(tmp_path / "int8")) == 3
    stock = published.stock_model(source, tiny.dequantized_tensors(source), AutoModelForImageTextToText)
    ours, theirs = (
        next(module for path, module in model.named_modules() if path.endswith(".experts"))
        for model in (load_model(tmp_path / "int8"), stock)
    )
    for actual, expected in ((ours.w1, theirs.gate_up_proj), (ours.w2, theirs.down_proj)):
        expected = expected.mT if model_type == "llama4" else expected
        torch.testing.assert_close(actual.dequantize(), expected, rtol=0, atol=0.002)
