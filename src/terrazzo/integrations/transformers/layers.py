"""Layers that keep their matrix as it was stored, whatever type the activations have."""

from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias

import torch
from torch import nn

from terrazzo.checkpoints.fp8 import SCALE_SUFFIX
from terrazzo.ops import QuantizedTensor, linear

Precision: TypeAlias = Literal["exact", "fast"]


class _StoredWeight(nn.Module):
    """Makes `.to(dtype)` and its kin pass over `weight`."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, device="cpu")).device
        if device.type != "cpu":
            raise ValueError(f"this model runs on the CPU only, and cannot move to {device}")
        super()._apply(lambda tensor: tensor if tensor is self.weight else fn(tensor), recurse)  # type: ignore[no-untyped-call]
        return self


class QuantizedLinear(_StoredWeight):
    """`weight` is no torch tensor, so code that would take the codes without their scales fails."""

    def __init__(self, weight: QuantizedTensor, bias: nn.Parameter | None, precision: Precision) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight: Any = weight.packed()
        self.bias: nn.Parameter | None
        self.register_parameter("bias", bias)
        self.precision = precision

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = linear(x, self.weight, self.bias, precision=self.precision)
        return result

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.weight.scheme.name}, {self.precision}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight.data.contiguous()
        destination[f"{prefix}weight{SCALE_SUFFIX}"] = self.weight.scale.contiguous()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = (f"{prefix}weight", f"{prefix}weight{SCALE_SUFFIX}")
        data, scale = (state_dict.pop(key, None) for key in keys)
        if data is None and scale is None:
            missing_keys.extend(keys)
        elif data is None or scale is None:
            error_msgs.append(f"{keys[0]} and {keys[1]} can only be loaded together")
        elif tuple(data.shape) != tuple(self.weight.shape):
            error_msgs.append(f"{keys[0]} has shape {list(data.shape)}, not {list(self.weight.shape)}")
        else:
            try:
                self.weight = QuantizedTensor(data, scale, self.weight.scheme.name).packed()
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{keys[0]}: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


class FloatLinear(_StoredWeight, nn.Linear):
    def __init__(self, weight: torch.Tensor, bias: nn.Parameter | None, precision: Precision) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = weight
        self.register_parameter("bias", bias)
        self.precision = precision

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = linear(input, self.weight, self.bias, precision=self.precision)
        return result


class FloatEmbedding(_StoredWeight, nn.Embedding):
    """Converts the rows that are looked up, not the table."""

    def __init__(self, original: nn.Embedding, dtype: torch.dtype) -> None:
        super().__init__(original.num_embeddings, original.embedding_dim, original.padding_idx, device="meta")
        # An empty parameter follows `.to(dtype)`. It comes first, where `model.dtype` looks.
        del self.weight
        self.activation_type = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        self.weight = original.weight
        self.scale = float(getattr(original, "embed_scale", 1))

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        # transformers has a copy of one scaled embedding for each model that uses it, Gemma among them.
        return type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = super().forward(input).to(self.activation_type.dtype)
        return rows if self.scale == 1 else rows * rows.new_tensor(self.scale)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight if keep_vars else self.weight.detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(
            state_dict | {f"{prefix}activation_type": self.activation_type}, prefix, *rest
        )
