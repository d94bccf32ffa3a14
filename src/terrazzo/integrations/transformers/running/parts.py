"""Reading the modules that the whole decoder computes for, without calling them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from terrazzo.integrations.torch.recordable import Recordable
from terrazzo.integrations.transformers.layers import FloatLinear, QuantizedLinear
from terrazzo.integrations.transformers.running.layerwise import is_rms_norm
from terrazzo.integrations.transformers.running.shortcuts import original_class
from terrazzo.integrations.transformers.stock import is_unpatched
from terrazzo.ops import linear, rms_norm
from terrazzo.ops.gemm.fused_qkv import sibling_linears


class Unsupported(Exception):
    """Why a model has to run layer by layer."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def checked_stock(module: nn.Module, *names: str) -> Any:
    """The module, if it is of one of transformers' own classes with these names."""
    kind = original_class(module)
    is_stock = kind.__module__.startswith("transformers.models.") and is_unpatched(kind.forward)
    require(is_stock and kind.__name__ in names, f"{kind.__name__} is not transformers' own {names[0]}")
    return module


def checked_linear(module: nn.Module) -> Any:
    is_known = type(module) in (QuantizedLinear, FloatLinear) or isinstance(module, Recordable)
    require(is_known, f"a linear layer is a {type(module).__name__}")
    return module


def checked_norm(module: Any, dtype: torch.dtype) -> Any:
    require(is_rms_norm(module), f"a norm is a {type(module).__name__}")
    require(module.weight.dtype == dtype, f"a norm is in {module.weight.dtype}, and activations in {dtype}")
    return module


def project(layer: Any, x: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = (
        linear(x, layer.weight, layer.bias, precision=layer.precision)
        if type(layer) is QuantizedLinear
        else layer.forward(x)
    )
    return result


def project_each(layers: Sequence[Any], x: torch.Tensor) -> Sequence[torch.Tensor]:
    if len(x) > 1 or any(isinstance(each, Recordable) for each in layers):
        return [project(each, x) for each in layers]
    return sibling_linears(x, [each.weight for each in layers], [each.bias for each in layers])


def normalize(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    return rms_norm(x, norm.weight, eps=norm.variance_epsilon, residual=residual)
