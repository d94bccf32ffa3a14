"""The check, before each token, that a model is still the one that its decoder was built from."""

import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from terrazzo.integrations.transformers.running.fast_path import original_class


def is_static(module: nn.Module) -> bool:
    """Whether a module's state is fixed. Dynamic kinds of RoPE change their frequencies with the length."""
    return vars(module).get("rope_type", "default") in ("default", "linear", "llama3", "yarn")


class Guard:
    """Detects a changed attribute, child, weight, hook or setting, but not changes to a tensor's contents.

    A guard holds no reference to its model, which can therefore hold the guard without a cycle.
    """

    def __init__(self, model: Any) -> None:
        self._config = model.config
        self._modules: list[nn.Module] = list(model.modules())[1:]
        self._kinds = list(map(type, self._modules))
        self._tables: list[Any] = [
            model._modules,
            vars(model.config),
            vars(sys.modules[type(model).__module__]),
            every_module._global_forward_hooks,
            every_module._global_forward_pre_hooks,
            *map(vars, {original_class(each) for each in (model, *self._modules)}),
        ]
        for each in self._modules:
            self._tables += each._forward_hooks, each._forward_pre_hooks
        for each in filter(is_static, self._modules):
            tables = vars(each), each._modules, each._parameters, each._buffers, vars(each).get("options")
            self._tables += [table for table in tables if isinstance(table, dict) and table]
        self._copies = [dict(each) for each in self._tables]
        self.parameters = list(model.parameters())
        self._tensors = [*self.parameters, *model.buffers()]
        # Holding the memory keeps its address from coming round again.
        self._memory = [each.detach() for each in self._tensors]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))

    def holds(self, model: Any) -> bool:
        try:
            return (
                model.config is self._config
                and self._tables == self._copies
                and list(map(type, self._modules)) == self._kinds
                and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses
            )
        except (RuntimeError, ValueError):  # two tensors were compared, so one has replaced the other
            return False
