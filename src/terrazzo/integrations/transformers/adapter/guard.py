"""Checks that a model still computes what its config describes, and notices when that may have changed."""

import sys
from copy import deepcopy
from inspect import isfunction
from math import isclose
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module
from transformers import PreTrainedConfig

from terrazzo.integrations.torch.stored import Recordable, StoredWeights
from terrazzo.integrations.transformers.architectures import NotLoaded, error_context
from terrazzo.integrations.transformers.layers import FloatEmbedding
from terrazzo.integrations.transformers.stock import is_unpatched
from terrazzo.models.config import Unsupported

RECORDED_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
# Attributes that may differ from their configs without changing a result in eval mode.
_INERT = {"training", "gradient_checkpointing", "name_or_path", "padding_idx"}
# Only dynamic RoPE reads these, and the fast path takes its frequencies from the module.
_INERT |= {"max_seq_len_cached", "original_max_seq_len"}
_SCALARS = (bool, int, float, str, type(None))


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def is_off(flag: Any) -> bool:
    """Whether an option of `forward` is unset. 0 counts as set: it picks the first hidden state."""
    return flag is None or flag is False


def original_class(module: nn.Module) -> type[nn.Module]:
    """Return a module's class, or for a model with the fast path the class that it had before."""
    original: type[nn.Module] = vars(type(module)).get("_original_class", type(module))
    return original


def is_dynamic(module: nn.Module) -> bool:
    """Whether a module is of the kind of RoPE that changes its own frequencies as the context grows."""
    rope_type = vars(module).get("rope_type")
    kinds = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return "dynamic" in kinds or "longrope" in kinds


def check_stock(model: Any) -> None:
    """Raise `Unsupported` unless the model is as its config builds it, but for its weights and our layers."""
    decoder, replaced = model.get_decoder(), vars(model).get("_terrazzo_replaces")
    for config in model.config, decoder.config:
        attention = config._attn_implementation
        require(attention == replaced, f"attention is {attention!r}")
        require(all(is_off(getattr(config, name, None)) for name in RECORDED_OUTPUTS), "outputs are recorded")
        require(getattr(config, "is_causal", True), "attention is not causal")
    config = decoder.config
    is_own = model.config.get_text_config() == config and config.model_type == decoder.config_class.model_type
    require(is_own, "its decoder has another config")
    for path, module in model.named_modules():
        require(not module.training, "it is in training mode")
        require(module is model or not _is_hooked(module), f"{path} has a hook")
    kinds = (original_class(each) for each in model.modules() if not isinstance(each, Recordable | NotLoaded))
    for kind in dict.fromkeys(kinds):
        _check_code(kind)
    with torch.device("meta"), error_context("its config describes no valid model"):
        twins = type(decoder)(deepcopy(config)), nn.Linear(config.hidden_size, config.vocab_size)
    _compare(decoder, twins[0], "model")
    _compare(model.get_output_embeddings(), twins[1], "lm_head")


def _is_hooked(module: nn.Module) -> bool:
    """Whether calling a module would do more than its class's code.

    transformers leaves hooks behind once it has recorded hidden states. They do nothing until asked again.
    """
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return (
        any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)
        or any(name == "forward" or isfunction(vars(type(module)).get(name)) for name in vars(module))
        or bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
    )


def _check_code(kind: type[nn.Module]) -> None:
    """Refuse a class from elsewhere, or a patch of its methods or of the functions in its file."""
    home, name = kind.__module__, kind.__name__
    require(home.startswith(("transformers.", "torch.nn.", "terrazzo.")), f"{name} is not transformers' own")
    functions = {f"{name}.forward": kind.forward}
    if home.startswith("transformers.models."):
        functions |= {f"{name}.{key}": each for key, each in vars(kind).items() if isfunction(each)}
        functions |= {
            key: each
            for key, each in vars(sys.modules[home]).items()
            # transformers turns some functions into modules, whose classes it puts in the same file.
            if callable(each)
            and not (isinstance(each, type) or type(each).__module__ == home or _is_standard(each))
        }
    for key, function in functions.items():
        require(is_unpatched(function), f"{key} has been patched")


def _is_standard(value: Any) -> bool:
    """Whether a value is one of the standard library's own names, such as `Optional` or `wraps`."""
    home = str(getattr(value, "__module__", ""))
    return home in sys.stdlib_module_names and any(value is each for each in vars(sys.modules[home]).values())


def _compare(module: nn.Module, twin: nn.Module, path: str) -> None:
    """Require the classes and plain attributes of a freshly built `twin`. `ModuleWeights` checks the rest."""
    kind = type(module)
    if isinstance(table := getattr(module, "local", module), FloatEmbedding):
        scale = getattr(twin, "scalar_embed_scale", 1)  # the module's may be rounded to bfloat16
        require(isclose(table.scale, scale, rel_tol=2**-8), f"{path}.scale has been changed")
    is_replaceable = isinstance(twin, nn.Linear | nn.Embedding) or "down_proj" in twin._parameters
    is_ours = isinstance(module, StoredWeights) and kind.__module__.startswith("terrazzo.")
    if is_replaceable and (is_ours or isinstance(module, Recordable)):
        return
    require(kind is type(twin), f"{path} is a {kind.__name__}")
    is_split = isinstance(getattr(module, "o_proj", None), Recordable)
    for name, value in vars(twin).items():
        is_inert = name.startswith("_") or name in _INERT or (is_split and name == "num_key_value_groups")
        if isinstance(value, _SCALARS) and not is_inert:
            actual = getattr(module, name, None)
            require(isinstance(actual, _SCALARS) and actual == value, f"{path}.{name} has been changed")
    for name, child in twin.named_children():
        require(module._modules.get(name) is not None, f"{path}.{name} is missing")
        _compare(module.get_submodule(name), child, f"{path}.{name}")
    if isinstance(twin, nn.ModuleList | nn.Sequential):
        require(len(module._modules) == len(twin), f"{path} has more layers than the config")


class Guard:
    """Detects a changed attribute, child, weight, hook or setting, but not changes to a tensor's contents.

    A guard holds no reference to its model, which can therefore hold the guard without a cycle.
    """

    def __init__(self, model: Any) -> None:
        self._config, self._replaced = model.config, vars(model).get("_terrazzo_replaces")
        self._modules: list[nn.Module] = list(model.modules())[1:]
        self._kinds = list(map(type, self._modules))
        kinds = {original_class(each) for each in (model, *self._modules)}
        files = {kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models.")}
        configs = [model.config, *(each for each in vars(model.config).values() if _is_config(each))]
        self._tables: list[Any] = [
            model._modules,
            every_module._global_forward_hooks,
            every_module._global_forward_pre_hooks,
            *map(vars, (*configs, *kinds, *(sys.modules[each] for each in files))),
            *(each for config in configs for each in vars(config).values() if isinstance(each, list | dict)),
        ]
        for each in self._modules:
            self._tables += each._forward_hooks, each._forward_pre_hooks
            if not is_dynamic(each):
                tables = vars(each), each._modules, each._parameters, each._buffers, vars(each).get("options")
                self._tables += [table for table in tables if isinstance(table, dict) and table]
        self._copies = [list(each) if isinstance(each, list) else dict(each) for each in self._tables]
        self.parameters = list(model.parameters())
        self._tensors = [*self.parameters, *model.buffers()]
        # Holding the memory keeps its address from coming round again.
        self._memory = [each.detach() for each in self._tensors]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))

    def holds(self, model: Any) -> bool:
        try:
            return (
                model.config is self._config
                and vars(model).get("_terrazzo_replaces") == self._replaced
                and self._tables == self._copies
                and list(map(type, self._modules)) == self._kinds
                and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses
            )
        except (RuntimeError, ValueError):  # two tensors were compared, so one has replaced the other
            return False


def _is_config(value: Any) -> bool:
    return isinstance(value, PreTrainedConfig)
