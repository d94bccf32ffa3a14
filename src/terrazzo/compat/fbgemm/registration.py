"""Opt-in aliases under `torch.ops`, for code that calls FBGEMM's operators there."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from terrazzo.compat.adapters import one_of
from terrazzo.compat.fbgemm import gemms, moe, quantizers

# Upstream these are Python functions, not operators.
_PYTHON_ONLY = ("ck_preshuffle", *(f"quantize_fp8_{each}" for each in ("row", "block", "group", "tensor")))

# A registration lasts as long as its library does.
_libraries: dict[str, Any] = {}


def _operators() -> dict[str, Callable[..., Any]]:
    return {
        name: function
        for module in (gemms, moe, quantizers)
        for name, function in vars(module).items()
        if hasattr(function, "refuses") and name not in _PYTHON_ONLY
    }


def register_torch_ops(namespace: str = "fbgemm") -> None:
    """Defines `torch.ops.fbgemm.*`, or `torch.ops.mslk.*`, for CPU tensors, unless they exist already."""
    if one_of(namespace, "namespace", ("fbgemm", "mslk")) in _libraries:
        return
    operators = _operators()
    if taken := [name for name in operators if hasattr(getattr(torch.ops, namespace), name)]:
        raise RuntimeError(
            f"torch.ops.{namespace}.{taken[0]} is already defined; call terrazzo.compat.fbgemm's functions"
        )
    library: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
    _libraries[namespace] = library
    for name, function in operators.items():
        written = vars(function)["writes"]
        library.define(name + torch.library.infer_schema(inspect.unwrap(function), mutates_args=written))
        library.impl(name, function, "CPU")
