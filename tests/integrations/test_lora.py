"""Adapters on whole models, beside the same adapters on stock transformers with dequantised weights."""

import copy

import pytest
import torch
from integrations import tiny_models as tiny
from tiers import slow
from torch import nn

import terrazzo as tz
from terrazzo.integrations.transformers.quantize import quantize_checkpoint

TARGETS = ["q_proj", "v_proj", "o_proj", "down_proj"]
SETTINGS = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 136},
}


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(base.in_features, 4) / 20)
        self.up = nn.Parameter(torch.randn(4, base.out_features) / 20)

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def adapted(model):
    torch.manual_seed(1)
    for name in sorted(name for name, _ in model.named_modules() if name.endswith(tuple(TARGETS))):
        model.set_submodule(name, Adapted(model.get_submodule(name)))
    return model


@pytest.fixture(scope="module", params=["llama", pytest.param("qwen3_moe", marks=slow)])
def folder(request, tmp_path_factory):
    source = tiny.save_model(tmp_path_factory.mktemp("source"), request.param, **SETTINGS[request.param])
    quantize_checkpoint(source, output := tmp_path_factory.mktemp("fp8"), "fp8-block128")
    return output


def gradients(model, run=None):
    (model if run is None else run)(tiny.TOKENS, labels=tiny.TOKENS, use_cache=False).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys() and actual
    for name, grad in expected.items():
        assert (actual[name] - grad).norm() < 1e-4 * grad.norm(), name


@pytest.mark.parametrize("recomputes", [False, pytest.param(True, marks=slow)])
def test_adapters_train_as_on_dequantised_weights(folder, recomputes):
    ours, stock = adapted(tz.load_model(folder)).train(), adapted(tiny.reference_model(folder)).train()
    if recomputes:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_gradients(gradients(ours), gradients(stock))
    for model in (ours, stock):
        torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1).step()
    with torch.no_grad():
        assert tiny.logit_error(ours.eval(), stock.eval()) < 1e-4
        assert tiny.logit_error(ours, tiny.reference_model(folder)) > 1e-2


def test_layers_show_what_libraries_of_adapters_read(folder):
    layer = tz.load_model(folder).model.layers[0].self_attn.q_proj
    for each in (layer, copy.deepcopy(layer)):
        assert isinstance(each, nn.Linear) and each.weight.is_packed
        assert (each.weight.device, each.weight.dtype) == (torch.device("cpu"), torch.float32)


def test_peft(folder):
    import peft

    def wrapped(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=TARGETS[:3], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    ours = wrapped(tz.load_model(folder))
    assert_same_gradients(gradients(ours), gradients(wrapped(tiny.reference_model(folder))))
    with pytest.raises((AttributeError, RuntimeError)):
        ours.merge_and_unload()


@slow
def test_a_whole_model_compiles_to_one_graph(folder):
    torch.compiler.reset()
    model = tz.load_model(folder)
    with torch.no_grad():
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert tiny.logit_error(compiled, tiny.reference_model(folder)) < 1e-4
    # A loop over the experts that were chosen gives their gradient, and breaks the graph.
    compiled = torch.compile(
        adapted(model), backend="aot_eager", fullgraph=model.config.model_type == "llama"
    )
    assert_same_gradients(gradients(model, compiled), gradients(adapted(tiny.reference_model(folder))))
