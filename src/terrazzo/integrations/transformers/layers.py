"""Layers that keep their matrix in its stored format, whatever dtype the activations have."""

from typing import Any

import torch
from torch import nn

from terrazzo.host.operands import wants_gradient
from terrazzo.host.tensors import as_dtype
from terrazzo.integrations.torch.modules import Precision, QuantizedLinear
from terrazzo.integrations.torch.parts import unpacked_parts
from terrazzo.integrations.torch.stored import StoredWeights
from terrazzo.ops import QuantizedTensor, linear
from terrazzo.ops.rowwise.lookups import gather_columns, gather_dequantized

__all__ = ["FloatEmbedding", "FloatLinear", "Precision", "QuantizedLinear"]

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class FloatLinear(StoredWeights, nn.Linear):
    """A linear layer on `tz.ops.linear` whose float weight keeps its stored dtype, even under `.to(dtype)`.

    Args:
        weight: The matrix, [out_features, in_features].
        bias: One value for each output feature, or None.
        precision: Kept for symmetry with `QuantizedLinear`; float weights always multiply exactly.
    """

    def __init__(self, weight: torch.Tensor, bias: nn.Parameter | None, precision: Precision) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = weight
        self.register_parameter("bias", bias)
        self.precision = precision

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = linear(input, self.weight, self.bias)  # floats have no "fast" schedule
        return result


class CastLinear(FloatLinear):
    """A linear layer whose weight has the activations' dtype, for models whose code reads the weight."""

    stored = ()


class CastQuantizedLinear(QuantizedLinear):
    """A quantised layer whose weight reports the activations' dtype, for models whose code reads that."""

    activation_type: torch.Tensor

    def __init__(
        self, weight: Any, bias: nn.Parameter | None, precision: Precision, dtype: torch.dtype
    ) -> None:
        super().__init__(weight, bias, precision)
        self.register_buffer("activation_type", torch.empty(0, dtype=dtype), persistent=False)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "weight":  # Set on each access, since loading and copying replace the weight.
            vars(value)["dtype"] = self.activation_type.dtype
        return value


class ReorderedLinear(QuantizedLinear):
    """A quantised layer whose weight has the checkpoint's columns `order`, which sorts them by group."""

    order: torch.Tensor

    def __init__(
        self, weight: Any, bias: nn.Parameter | None, precision: Precision, order: torch.Tensor
    ) -> None:
        super().__init__(weight, bias, precision)
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Only PyTorch's gather can be traced or differentiated, and only ours recorded in a `tz.Graph`.
        is_traced = torch.compiler.is_compiling() or x.is_meta or wants_gradient(x)
        return super().forward(x.index_select(-1, self.order) if is_traced else gather_columns(x, self.order))


class _Grouped(nn.Linear):
    """A block-diagonal layer, which multiplies group g of x [..., G, K] by run g of its weight's rows."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Every group meets every run, since packed codes cannot be sliced without a copy.
        products = torch.unflatten(super().forward(x), -1, (x.shape[-2], -1))
        return products.diagonal(dim1=-3, dim2=-2).mT.contiguous()


class GroupedFloatLinear(_Grouped, FloatLinear):
    """DeepSeek-V4's grouped output projection, in floats."""


class GroupedQuantizedLinear(_Grouped, QuantizedLinear):
    """DeepSeek-V4's grouped output projection, quantised."""


class FloatEmbedding(StoredWeights, nn.Embedding):
    """An embedding whose table keeps its stored dtype; only the rows that are looked up are converted.

    Args:
        original: The embedding to replace, whose table is shared.
        dtype: The dtype of the results. It follows the model's `.to(dtype)`.
    """

    def __init__(self, original: nn.Embedding, dtype: torch.dtype) -> None:
        super().__init__(original.num_embeddings, original.embedding_dim, original.padding_idx, device="meta")
        # An empty parameter follows `.to(dtype)`. It comes first, where `model.dtype` looks.
        del self.weight
        self.activation_type = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        self.weight = original.weight
        self.scale = float(getattr(original, "embed_scale", 1))

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        """Whether a module is a plain `nn.Embedding`, or one of transformers' scaled embeddings."""
        # transformers has a copy of one scaled embedding for each model that uses it, Gemma among them.
        return type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self._rows(input)
        return rows if self.scale == 1 else rows * rows.new_tensor(self.scale)

    def _rows(self, tokens: torch.Tensor) -> torch.Tensor:
        return super().forward(tokens).to(self.activation_type.dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight if keep_vars else self.weight.detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(
            state_dict | {f"{prefix}activation_type": self.activation_type}, prefix, *rest
        )


class QuantizedEmbedding(FloatEmbedding):
    """An embedding whose table stays quantised, and is never packed, so that its rows can be looked up."""

    def __init__(self, original: nn.Embedding, dtype: torch.dtype, table: QuantizedTensor) -> None:
        super().__init__(original, dtype)
        del self.weight
        self.weight: Any = table

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, QuantizedTensor) and value.is_packed:  # as loading and moving leave it
            data, scale, extra = unpacked_parts(value)
            named = {} if extra is None else {str(value.scheme.extra): extra}
            value = QuantizedTensor(data, scale, value.scheme, **named)
        super().__setattr__(name, value)

    # The lookup is no PyTorch op, so Dynamo would trace its compiler.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _rows(self, tokens: torch.Tensor) -> torch.Tensor:
        if len(unknown := tokens[(tokens < 0) | (tokens >= self.num_embeddings)]):
            raise IndexError(
                f"a token is {int(unknown[0])}; it should be from 0 to {self.num_embeddings - 1}"
            )
        dtype = as_dtype(self.activation_type.dtype, "dtype")
        rows: torch.Tensor = gather_dequantized(self.weight, tokens.flatten(), dtype)
        return rows.view(*tokens.shape, self.embedding_dim)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        StoredWeights._save_to_state_dict(self, destination, prefix, keep_vars)
        del destination[f"{prefix}activation_type"]
