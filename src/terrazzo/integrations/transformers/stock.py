"""Recognises what one of transformers' modules computes, by its code, since a name proves nothing."""

import inspect
from importlib import import_module
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module
from transformers.activations import GELUActivation, SiLUActivation

# Where it is installed, transformers has `kernels` wrap some of its functions.
_LIBRARIES = ("transformers", "torch", "kernels")


def modeling(model_type: str) -> Any:
    return import_module(f"transformers.models.{model_type}.modeling_{model_type}")


def _code(function: Any) -> CodeType | None:
    """Return a function's code, or None if it was patched or wrapped from outside the libraries."""

    def is_foreign(layer: Any) -> bool:
        home = getattr(layer, "__globals__", {}).get("__name__", "")  # a wrapper copies `__module__`
        return home.partition(".")[0] not in _LIBRARIES

    innermost = inspect.unwrap(function, stop=is_foreign)
    return None if is_foreign(innermost) else innermost.__code__


def is_unpatched(function: Any) -> bool:
    return _code(function) is not None


def same_code(first: Any, second: Any) -> bool:
    """Whether two unpatched functions have equal bytecode, as transformers' copies of one layer do."""
    codes = _code(first), _code(second)
    contents = [each and (each.co_code, each.co_names, repr(each.co_consts)) for each in codes]
    return None not in codes and contents[0] == contents[1]


def activation_name(activation: Any) -> str | None:
    """Return an activation module's name in `tz.ops.moe`, or None if it has none."""
    if type(activation) in (SiLUActivation, nn.SiLU):
        return "silu"
    return "gelu" if type(activation) is GELUActivation else None


def is_hooked(module: nn.Module) -> bool:
    """Whether calling a module would do more than its class's `forward`.

    transformers leaves hooks behind once it has recorded hidden states. They do nothing until asked again.
    """
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return (
        any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)
        or "forward" in vars(module)
        or bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
    )
