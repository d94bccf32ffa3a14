"""Operators as `nn.Module`s."""

from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias

import torch
from torch import Tensor, nn

from terrazzo.formats import Scheme, get_scheme
from terrazzo.integrations.torch.operators import traced
from terrazzo.integrations.torch.parts import empty_parts
from terrazzo.integrations.torch.stored import StoredWeights, frozen, ready
from terrazzo.ops import QuantizedTensor, linear, moe, quantize, rms_norm

Precision: TypeAlias = Literal["exact", "fast", "int8"]


def call(function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call a function of `tz.ops`, or for tensors without memory its PyTorch op, which is slower to reach."""
    is_abstract = torch.compiler.is_compiling() or getattr(x, "is_meta", False)
    # Dynamo substitutes the operator by itself, and before torch 2.13 may not read the substitute's name.
    if is_abstract and not torch.compiler.is_dynamo_compiling():
        return traced(function.__name__, x, *args, **kwargs)
    return function(x, *args, **kwargs)


class QuantizedLinear(StoredWeights, nn.Linear):
    """`x @ weight.T + bias`. The weight is packed and frozen; gradients reach `x` and the bias.

    It is an `nn.Linear`, since that is how libraries of adapters find the layers to wrap.
    """

    def __init__(
        self, weight: QuantizedTensor, bias: Tensor | None = None, precision: Precision = "exact"
    ) -> None:
        nn.Module.__init__(self)
        if not isinstance(weight, QuantizedTensor):
            raise TypeError(f"weight is a {type(weight).__name__}; it should be a QuantizedTensor")
        self.weight: Any = ready(weight, "weight", 2)
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", frozen(bias))
        self.precision = precision

    @classmethod
    def from_float(cls, layer: nn.Linear, scheme: str | Scheme, precision: Precision = "exact") -> Self:
        """Quantise a layer, sharing its bias. A layer on the meta device gives one there, to load into."""
        if not isinstance(getattr(layer, "weight", None), Tensor):
            raise TypeError(f"layer is a {type(layer).__name__}; it should be an nn.Linear of floats")
        if not layer.weight.is_meta:
            return cls(quantize(layer.weight.detach(), scheme), layer.bias, precision)
        has_extra = get_scheme(scheme).extra == "tensor_scale"
        return cls(empty_parts(tuple(layer.weight.shape), scheme, "meta", has_extra), layer.bias, precision)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = call(linear, x, self.weight, self.bias, precision=self.precision)
        return result

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.weight.scheme.name}, {self.precision}"


class Experts(StoredWeights):
    """`tz.ops.moe`, with its weights and options. Each of w1 and w2 is quantised, or a float tensor."""

    stored = ("w1", "w2")

    def __init__(
        self,
        w1: QuantizedTensor | Tensor,
        w2: QuantizedTensor | Tensor,
        bias1: Tensor | None = None,
        bias2: Tensor | None = None,
        *,
        activation: str = "silu",
        limit: float | None = None,
        softcaps: tuple[float, float] | None = None,
        quantize_activations: str | Scheme | None = None,
        weigh_first: bool = False,
        precision: Literal["exact", "int8"] = "exact",
    ) -> None:
        super().__init__()
        self.w1: Any = ready(frozen(w1) if isinstance(w1, Tensor) else w1, "w1", 3)
        self.w2: Any = ready(frozen(w2) if isinstance(w2, Tensor) else w2, "w2", 3)
        self.bias1: nn.Parameter | None
        self.bias2: nn.Parameter | None
        self.register_parameter("bias1", frozen(bias1))
        self.register_parameter("bias2", frozen(bias2))
        self.num_experts = w2.shape[0]
        self.options: dict[str, Any] = {
            "activation": activation,
            "limit": limit,
            "softcaps": softcaps,
            "quantize_activations": quantize_activations,
            "weigh_first": weigh_first,
            "precision": precision,
        }

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        result: Tensor = call(
            moe,
            x,
            self.w1,
            self.w2,
            topk_weights,
            topk_ids,
            bias1=self.bias1,
            bias2=self.bias2,
            **self.options,
        )
        return result

    def extra_repr(self) -> str:
        experts, depth, width = self.w2.shape
        kind = self.w2.dtype if isinstance(self.w2, Tensor) else self.w2.scheme
        return f"{experts} x ({depth} -> {width} -> {depth}), {kind}, {self.options['activation']}"


class RMSNorm(nn.Module):
    """`tz.ops.rms_norm` along the last axis. Its state dict is that of `nn.RMSNorm`; its weight is frozen."""

    def __init__(
        self, size: int, eps: float = 1e-6, *, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype), requires_grad=False)
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return call(rms_norm, x, self.weight, eps=self.eps, residual=residual)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
