"""Tiny random models, each beside stock transformers on the same weights, dequantised."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from models.random_models import SIZES
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import terrazzo as tz
from terrazzo.integrations.transformers.adapter import accelerate
from terrazzo.integrations.transformers.adapter.forward import _Runner
from terrazzo.integrations.transformers.experts import Experts
from terrazzo.integrations.transformers.layers import FloatEmbedding, FloatLinear, QuantizedLinear

PROMPTS = torch.tensor([[3, 14, 15, 9, 26, 53, 58], [9, 7, 9, 32, 38, 46, 26]])


def _quantized(parameter, scheme):
    if scheme is None:
        return parameter.detach().clone()
    parameter.data[..., 128:] *= 0.3  # so that a misplaced scale shows
    weight = tz.quantize(parameter.detach(), scheme)
    parameter.data = weight.dequantize()
    return weight


def model_pair(model_type="llama", scheme="fp8-block128", **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | settings)
    stock = (
        AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval().requires_grad_(False)
    )
    for name, tensor in stock.state_dict().items():
        if tensor.ndim == 1 or name.endswith(("gate.weight", "router.weight", "_bias")):
            tensor += 0.1 * torch.randn_like(tensor)
    ours = copy.deepcopy(stock)
    twins = dict(ours.named_modules())
    for name, module in stock.named_modules():
        twin = twins[name]
        if type(module) is nn.Embedding:
            ours.set_submodule(name, FloatEmbedding(twin, torch.float32))
        elif type(module) is nn.Linear and (scheme is None or "proj" not in name):
            ours.set_submodule(name, FloatLinear(twin.weight, twin.bias, "exact"))
        elif type(module) is nn.Linear:
            ours.set_submodule(name, QuantizedLinear(_quantized(module.weight, scheme), twin.bias))
        elif Experts.obstacle(module) is None and not module.is_transposed:
            stacks = [_quantized(each, scheme) for each in (module.gate_up_proj, module.down_proj)]
            ours.set_submodule(name, Experts(twin, *stacks))
    accelerate(ours.eval())
    return ours, stock


def assert_close(actual, expected, limit=1e-4):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.double(), expected.double()
    assert ((actual - expected).norm(dim=-1) <= limit * expected.norm(dim=-1)).all()


def generated(model, prompts=PROMPTS, count=6, **options):
    torch.manual_seed(1)
    options.setdefault("attention_mask", torch.ones_like(prompts))
    return model.generate(
        prompts, max_new_tokens=count, return_dict_in_generate=True, output_logits=True, **options
    )


@contextmanager
def counting_replays():
    """Counts the steps that are one graph, be it recorded or replayed."""
    with mock.patch.object(_Runner, "_decode", autospec=True, side_effect=_Runner._decode) as replay:
        yield replay


def contents(cache, padding):
    """All that a cache holds, with zeros for the padding and for incomplete compressed rows."""
    layers = []
    for layer in getattr(cache, "layers", ()):
        length, own = int(layer.get_seq_length()), {}
        for name in ("keys", "values"):
            if (held := getattr(layer, name, None)) is not None:
                columns = torch.arange(held.shape[2]) + max(length - held.shape[2], 0)
                own[name] = held * (columns >= padding[:, None])[:, None, :, None]
        for name, held in getattr(layer, "compressed_states", {}).items():
            tail = layer.compression_tails.get(name)
            ratio = 1 if tail is None else tail.shape[1] * 2 * held.shape[2] // tail.shape[2]
            own[name] = held * (torch.arange(held.shape[1]) < (length - padding[:, None]) // ratio)[..., None]
        states = (
            getattr(layer, name, None) for name in ("compression_tails", "conv_states", "recurrent_states")
        )
        layers.append((length, own, *states))
    return layers


def replays_in_same_generation(ours, stock, *arguments, **options):
    """Requires the same tokens, logits and cache of both."""
    with counting_replays() as replay:
        actual = generated(ours, *arguments, **options)
    expected = generated(stock, *arguments, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    padding = (options.get("attention_mask", torch.ones(1, 1)).cumsum(1) == 0).sum(1)
    caches = [contents(each.cache, padding) for each in (actual, expected)]
    torch.testing.assert_close(*caches, rtol=1e-3, atol=1e-3)
    return replay.call_count
