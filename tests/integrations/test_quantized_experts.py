"""Recent architectures are quantised, loaded and saved with their experts kept quantised."""

import copy

import pytest
import torch
from integrations import published
from integrations import tiny_models as tiny
from integrations.adapter.families import DEEPSEEK, EXPERTS, GROUPED_EXPERTS, LOCAL_EXPERTS, SETTINGS
from models.random_deepseek_v4 import publish_v4
from models.random_models import PROJECTIONS, load_stock, publish, random_model
from tiers import slow
from transformers import AutoModelForCausalLM

from terrazzo.integrations.transformers import disable, enable, load_model
from terrazzo.integrations.transformers.experts import Experts
from terrazzo.integrations.transformers.quantize import quantize_checkpoint
from terrazzo.ops import QuantizedTensor

MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 4}
GEMMA4 = {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "sliding_window": 5}
MODELS = {
    "nemotron_h": MAMBA
    | GROUPED_EXPERTS
    | {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": 3}
    | {"moe_shared_expert_intermediate_size": 136},
    "gemma4_text": GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 3},
    "kimi_linear": {key: value for key, value in DEEPSEEK.items() if key not in GROUPED_EXPERTS}
    | EXPERTS
    | {"linear_head_dim": 16, "linear_num_heads": 2, "q_lora_rank": None}
    | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"]},
    "llama4_text": LOCAL_EXPERTS | {"intermediate_size_mlp": 136},
    **{name: SETTINGS[name] for name in ("deepseek_v32", "glm_moe_dsa", "glm4_moe", "minimax_m2")},
    **{name: SETTINGS[name] for name in ("qwen3_next", "qwen3_5_moe_text")},
}


def cases(*names, quick=()):
    return [pytest.param(each, marks=[slow] * (each not in quick)) for each in names]


def new_model(model_type):
    return random_model(model_type, **copy.deepcopy(MODELS[model_type]))


def assert_quantized_as(ours, stock):
    experts = [each for each in ours.modules() if isinstance(each, Experts)]
    assert experts and all(isinstance(w, QuantizedTensor) for each in experts for w in (each.w1, each.w2))
    assert tiny.logit_error(ours, stock) < 1e-4


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name].float(), each.float()) for name, each in expected.items())


def from_pretrained(folder):
    enable()
    try:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    finally:
        disable()


def dequantized(stock, ours):
    """Give stock the values of our quantised matrices, and check that each is near its own."""
    for path, module in ours.named_modules():
        for ours_name, names in {
            "weight": ["weight"],
            "w1": ["gate_up_proj", "up_proj"],
            "w2": ["down_proj"],
        }.items():
            if isinstance(weight := getattr(module, ours_name, None), QuantizedTensor):
                theirs = stock.get_submodule(path)
                target = next(getattr(theirs, name) for name in names if hasattr(theirs, name))
                target = target.mT if type(theirs).__name__ == "Llama4TextExperts" else target
                assert (weight.dequantize() - target).norm() < 0.05 * target.norm()
                target.copy_(weight.dequantize())
    return stock


@pytest.mark.parametrize(
    "model_type", cases("nemotron_h", "kimi_linear", "qwen3_next", quick=["nemotron_h", "kimi_linear"])
)
def test_published_fp8(tmp_path, model_type):
    stock = publish(new_model(model_type), tmp_path, PROJECTIONS)
    assert_quantized_as(ours := load_model(tmp_path), stock)
    ours.load_state_dict(ours.state_dict())
    assert_same_tensors(ours.state_dict(), tiny.stored_tensors(tmp_path))
    assert tiny.logit_error(from_pretrained(tmp_path), ours) == 0


@pytest.mark.parametrize("scheme", cases("fp8-block128", "fp8-row", quick=["fp8-block128"]))
@pytest.mark.parametrize("model_type", cases(*MODELS, quick=["gemma4_text"]))
def test_quantised_while_loading_and_on_disk(tmp_path, model_type, scheme):
    stock = publish(new_model(model_type), source := tmp_path / "source", None)
    ours = load_model(source, scheme)
    assert_quantized_as(ours, dequantized(stock, ours))
    if (model_type, scheme) == ("llama4_text", "fp8-block128"):
        with pytest.raises(ValueError, match="only from compressed-tensors"):
            quantize_checkpoint(source, tmp_path / "output", scheme)
        ours.save_pretrained(tmp_path / "output")
    else:
        quantize_checkpoint(source, tmp_path / "output", scheme)
    assert tiny.logit_error(load_model(tmp_path / "output"), ours) == 0


@pytest.mark.parametrize("model_type", cases("nemotron_h", "kimi_linear"))
def test_floats_are_saved_as_transformers_reads_them(tmp_path, model_type):
    stock = publish(new_model(model_type), tmp_path / "source", None)
    load_model(tmp_path / "source").save_pretrained(tmp_path / "saved")
    assert tiny.logit_error(load_stock(tmp_path / "saved"), stock) == 0


@slow
@pytest.mark.parametrize("model_type", ["nemotron_h", "gemma4_text", "deepseek_v4"])
def test_gradients_pass_through_the_experts(tmp_path, model_type):
    stock = (
        publish_v4(tmp_path, num_hash_layers=0)
        if model_type == "deepseek_v4"
        else publish(new_model(model_type), tmp_path)
    )
    x = torch.randn(1, 5, 160, requires_grad=True)
    options = {"use_cache": False, "inputs_embeds": x}
    gradients = [
        torch.autograd.grad(each(**options).logits.sum(), x) for each in (load_model(tmp_path), stock)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_deepseek_v4_keeps_its_own_names_and_formats(tmp_path):
    stock = publish_v4(tmp_path)
    assert_quantized_as(ours := from_pretrained(tmp_path), stock)
    layer = ours.model.layers[1]
    assert (layer.mlp.experts.w1.scheme, layer.self_attn.o_a_proj.weight.scheme) == ("mxfp4", "fp8-block128")
    stored = {
        name: each for name, each in tiny.stored_tensors(tmp_path).items() if not name.startswith("mtp.")
    }
    assert_same_tensors(ours.state_dict(), stored)


@slow
def test_deepseek_v4_from_floats(tmp_path):
    publish_v4(tmp_path).bfloat16().save_pretrained(source := tmp_path / "source")
    stock = load_stock(source)
    assert tiny.logit_error(load_model(source), stock) < 1e-4
    quantize_checkpoint(source, tmp_path / "output", "fp8-block128")
    ours = load_model(tmp_path / "output")
    assert_quantized_as(ours, dequantized(stock, ours))
    assert tiny.logit_error(load_model(source, "fp8-block128"), ours) == 0


@slow
def test_kimi_k2_through_from_pretrained_and_quantize(tmp_path):
    publish(random_model("deepseek_v3", **DEEPSEEK), source := tmp_path / "source", None)
    tiny.edit_config(source, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.Config"})
    quantize_checkpoint(source, output := tmp_path / "output", "fp8-block128")
    assert tiny.stored_config(output)["model_type"] == "kimi_k2"
    tiny.edit_config(output, model_type="deepseek_v3")
    stock = published.stock_model(output, tiny.dequantized_tensors(output))
    tiny.edit_config(output, model_type="kimi_k2")
    assert_quantized_as(from_pretrained(output), stock)
