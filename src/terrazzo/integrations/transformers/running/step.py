"""What the whole-model decoder is built from: a step's inputs, checks of modules, and operator calls."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from terrazzo.integrations.torch.stored import Recordable
from terrazzo.integrations.transformers.layers import FloatLinear, QuantizedLinear
from terrazzo.integrations.transformers.running.fast_path import original_class
from terrazzo.integrations.transformers.running.layerwise import is_rms_norm
from terrazzo.integrations.transformers.stock import is_unpatched
from terrazzo.ops import gather_scale, linear, rms_norm
from terrazzo.ops.gemm.fused_qkv import fused_qkv

Indices = np.ndarray[Any, np.dtype[np.int64]]


class Step:
    """The inputs of one pass, in which B sequences each gain T tokens. Activations are [B * T, width].

    The inputs lie in tensors, so that one graph serves many steps. They are written through NumPy, which is
    quicker than torch and ignores inference mode.
    """

    def __init__(self, sequences: int, tokens: int, factors: Iterable[float]) -> None:
        self.shape, count = (sequences, tokens), sequences * tokens
        self.tokens = torch.zeros(count, dtype=torch.int64)
        # Cosines and sines, [P, pairs], and each token's row of them.
        self.angles: Any = None
        # The places that the cache has filled, without and with the new tokens; and how many are masked.
        self.past, self.lengths, self.padding = (
            torch.zeros(size, dtype=torch.int64) for size in (1, sequences, sequences)
        )
        self._arrays = [each.numpy() for each in (self.tokens, self.past, self.lengths, self.padding)]
        # These are made beforehand, since torch may compute nothing while a graph records.
        self.rows = torch.arange(count)
        self.factors = {each: torch.full((count,), each, dtype=torch.float32) for each in factors}
        self.latent: Any = None

    def write(self, tokens: Indices, past: int, padding: Indices | int) -> None:
        values = tokens.ravel(), past, past + self.shape[1], padding
        for array, value in zip(self._arrays, values, strict=True):
            array[:] = value

    def heads(self, x: torch.Tensor, width: int) -> torch.Tensor:
        return x.view(*self.shape, -1, width)

    def last(self, x: torch.Tensor, count: int) -> torch.Tensor:
        """Return the rows of x that belong to each sequence's last `count` tokens."""
        return x.view(*self.shape, -1)[:, -count:].flatten(0, 1).contiguous()

    def scaled(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        result: torch.Tensor = x if factor == 1 else gather_scale(x, self.rows, self.factors[factor])
        return result


class Unsupported(Exception):
    """The whole-model decoder cannot run this model or call; the message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def checked_stock(module: nn.Module, *names: str) -> Any:
    """Return the module, after requiring that its class is transformers' own and has one of `names`."""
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
    """Multiply x by several layers, which for one token is a single fused GEMV."""
    if len(x) > 1 or any(isinstance(each, Recordable) for each in layers):
        return [project(each, x) for each in layers]
    weights, biases = [each.weight for each in layers], [each.bias for each in layers]
    results: Sequence[torch.Tensor] = fused_qkv(x, weights, biases)
    return results


def normalize(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    return rms_norm(x, norm.weight, eps=norm.variance_epsilon, residual=residual)
