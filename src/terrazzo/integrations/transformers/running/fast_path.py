"""Attaches fast paths to modules.

A fast path takes a module and the arguments of its `forward`, and returns the same result sooner. If it
returns None, or a compiler is tracing, the module's own `forward` runs instead.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeAlias, cast

import torch
from torch import nn

from terrazzo.diagnostics import warn_once

FastPath: TypeAlias = Callable[..., Any]
# The name of our attention, among transformers' implementations.
ATTENTION = "terrazzo"
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def add_fast_path(module: nn.Module, fast_path: FastPath) -> None:
    """Give a module a fast path, through a subclass, so that transformers and adapters still find it."""
    kind: Any = original_class(module)
    module.__class__ = _with_fast_path(kind, fast_path)


def original_class(module: nn.Module) -> type[nn.Module]:
    original: type[nn.Module] = vars(type(module)).get("_original_class", type(module))
    return original


def is_off(flag: Any) -> bool:
    """Whether an option of `forward` is unset. 0 counts as set: it picks the first hidden state."""
    return flag is None or flag is False


def are_plain(*tensors: Any) -> bool:
    """Whether all the tensors are floats on the CPU that need no gradient."""
    wants_gradients = torch.is_grad_enabled()
    return all(
        type(each) in (torch.Tensor, nn.Parameter)
        and each.is_cpu
        and each.dtype in FLOATS
        and not (wants_gradients and each.requires_grad)
        for each in tensors
    )


def is_intercepted() -> bool:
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
def _with_fast_path(original: Any, fast_path: FastPath) -> type[nn.Module]:
    known = original.forward

    @wraps(known)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_intercepted():
            result = None
        elif original.forward is not known:
            warn_once(
                "%s is left to PyTorch, which is slower: its forward has been patched", original.__name__
            )
            result = None
        else:
            result = fast_path(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (original, fast_path), self.__getstate__()

    # transformers looks a class up by its module and name, and writes the name into config.json.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_original_class": original}
    if hasattr(original, "init_continuous_batching"):
        members["init_continuous_batching"] = _init_continuous_batching
    return type(original.__name__, (original,), names | members)


def _init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Start transformers' continuous batching, which takes only its own attention, on "sdpa"."""
    start = cast(Any, original_class(model)).init_continuous_batching
    if model.config._attn_implementation != ATTENTION:
        return start(model, *args, **kwargs)
    model.set_attn_implementation("sdpa")
    try:
        manager = start(model, *args, **kwargs)
    except BaseException:
        model.set_attn_implementation(ATTENTION)
        raise
    manager._original_attn_impl = ATTENTION  # what it restores
    return manager


def _new_instance(original: Any, fast_path: FastPath) -> nn.Module:
    """Make the empty module that unpickling or copying then fills."""
    return object.__new__(_with_fast_path(original, fast_path))
