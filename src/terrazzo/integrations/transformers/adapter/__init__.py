"""Runs a transformers model on its architecture in `terrazzo.models`. No module moves, and none is renamed.

The model gets a subclass, whose `forward` tries the fast path first. Pickles name `_new_instance`, and older
ones `_no_fast_path`.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from terrazzo.diagnostics import warn_once
from terrazzo.integrations.transformers.adapter.forward import whole_forward
from terrazzo.integrations.transformers.adapter.guard import original_class

__all__ = ["accelerate"]


def accelerate(model: PreTrainedModel, *, keep_attention: bool = False) -> None:
    """Give a transformers model the fast path. `load_model` has done this already.

    A call that the fast path cannot serve runs the model's own `forward`.

    Args:
        model: A causal language model on the CPU, which is changed in place.
        keep_attention: Keep running the model's attention implementation, which the fast path would replace.
    """
    original: Any = original_class(model)
    model.__class__ = _with_fast_path(original)
    if not keep_attention and (attention := model.config._attn_implementation) in ("sdpa", "eager"):
        vars(model)["_terrazzo_replaces"] = attention


def _is_intercepted() -> bool:
    """Whether a compiler, a tracer or autocast needs to see each of torch's operations."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    if torch.is_autocast_enabled("cpu"):
        warn_once(
            "under autocast a model runs layer by layer, which is slower: choose a dtype when loading it"
        )
        return True
    return False


@cache
def _with_fast_path(original: Any) -> Any:
    @wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = None if _is_intercepted() else whole_forward(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (original, whole_forward), self.__getstate__()

    def restore(self: Any, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        if self.config._attn_implementation == "terrazzo":  # as older pickles have it
            self.config._attn_implementation = self._terrazzo_replaces = "sdpa"

    # transformers looks a class up by its module and name, and writes the name into config.json.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce, "__setstate__": restore}
    return type(original.__name__, (original,), names | members | {"_original_class": original})


def _no_fast_path() -> None:
    """Stand for the fast paths that older pickles give to norms, MLPs and routers."""


def _new_instance(original: Any, fast_path: Callable[..., Any]) -> nn.Module:
    """Make the empty module that unpickling or copying then fills."""
    module: nn.Module = object.__new__(_with_fast_path(original) if fast_path is whole_forward else original)
    return module
