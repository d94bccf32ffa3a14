"""Where a model gets its weights: the `Weights` interface, and the layers of matrices that it gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from terrazzo.formats.dtypes import DType
from terrazzo.ops.fused_moe.operator import moe
from terrazzo.ops.gemm.fused_qkv import fused_qkv
from terrazzo.ops.gemm.operator import linear
from terrazzo.ops.quantized_tensor import QuantizedTensor
from terrazzo.ops.rowwise.lookups import gather_columns, gather_dequantized
from terrazzo.ops.rowwise.tokens import gather_scale

# An array on the model's device. Models pass it to operators and take views of it, by basic indexing,
# `swapaxes` and `view` below. Any other use would be left out of a graph, and fail on a GPU.
Tensor: TypeAlias = Any
# A `Tensor` of floats, or a `QuantizedTensor`.
Matrix: TypeAlias = Any


def view(x: Tensor, *shape: int) -> Tensor:
    """Reshape without a copy, or raise: a graph would not repeat the copy."""
    return x.reshape(shape, copy=False)


@dataclass
class Linear:
    """`x @ weight.T + bias`, for a weight [N, K]. With an `order`, x is `x[:, order]`."""

    weight: Matrix
    bias: Tensor | None = None
    precision: str = "exact"
    order: Tensor | None = field(default=None, kw_only=True)

    @property
    def out_features(self) -> int:
        """N. Under tensor parallelism it is this rank's share, so layers count their heads from it."""
        return int(self.weight.shape[0])

    def __call__(self, x: Tensor, out_dtype: DType | None = None) -> Tensor:
        return linear(self.ordered(x), self.weight, self.bias, out_dtype=out_dtype, precision=self.precision)

    def ordered(self, x: Tensor) -> Tensor:
        return x if self.order is None else gather_columns(x, self.order)


def project(layers: Sequence[Linear], x: Tensor) -> Sequence[Tensor]:
    """Multiply x by each layer. For a few tokens, that is a single fused launch."""
    order, precision = layers[0].order, layers[0].precision
    if any(
        type(each) is not Linear or each.order is not order or each.precision != precision for each in layers
    ):
        return [each(x) for each in layers]
    weights, biases = [each.weight for each in layers], [each.bias for each in layers]
    results: Sequence[Tensor] = fused_qkv(layers[0].ordered(x), weights, biases, precision)
    return results


@dataclass
class Embedding:
    """A table [V, D] as it is stored, whose rows are converted to `dtype` as they are looked up."""

    table: Matrix
    dtype: DType

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.rows(tokens, self.dtype)

    def rows(self, indices: Tensor, dtype: DType) -> Tensor:
        """Look up rows. A negative index gives zeros."""
        if isinstance(self.table, QuantizedTensor):
            return gather_dequantized(self.table, indices, dtype)
        return gather_scale(self.table, indices, out_dtype=dtype)


@dataclass
class Experts:
    """A layer's routed experts, as `tz.ops.moe` takes them. `options` are its keyword arguments."""

    w1: Matrix
    w2: Matrix
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return moe(x, self.w1, self.w2, topk_weights, topk_ids, **self.options)


@dataclass(frozen=True)
class Heads:
    """How tensor parallelism may cut a block: into `count` heads, or features of an MLP.

    Attributes:
        rows: For each weight that is cut along its first axis, by name, the rows of one head. A tuple
            is for a weight of consecutive sections, such as q, k and v, that each have `count` heads.
        columns: The columns of one head, for weights that are cut along K, whose results the ranks sum.
        kv_count: The number of KV heads, each of which serves a run of heads.
        kv_rows: As `rows`, for the weights that have rows for each KV head.
    """

    count: int
    rows: Mapping[str, int | tuple[int, ...]]
    columns: Mapping[str, int]
    kv_count: int = 0
    kv_rows: Mapping[str, int] = field(default_factory=dict)


class Weights(ABC):
    """The weights under one prefix, by the names that transformers gives them in memory.

    Each method takes the whole shape that the config implies, and raises ValueError for any other.

    Attributes:
        dtype: The dtype of the activations.
        prefix: What names are relative to. It is empty, or ends in a dot.
    """

    dtype: DType
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Self:
        inner = copy(self)
        inner.prefix = f"{self.prefix}{name}."
        return inner

    def split(self, heads: Heads) -> "Weights":
        """Return weights that give this rank's heads of the named tensors. A single process has them all."""
        return self

    def kv_scales(self) -> tuple[float, float]:
        """Return what this attention layer's keys and values are divided by, if its cache is in FP8."""
        return 1.0, 1.0

    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether there is a tensor of this name."""

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor:
        """Return a small tensor, such as a norm's gains: floats of any dtype, or a table of integers."""

    @abstractmethod
    def matrix(self, name: str, N: int, K: int) -> Matrix:
        """Return `name.weight` on the host and not packed, for a layer to cut up and then `place`."""

    @abstractmethod
    def place(self, matrix: Matrix) -> Matrix:
        """Move a NumPy array or a `QuantizedTensor` to the model's device, packed if that is faster."""

    @abstractmethod
    def linear(self, name: str, N: int, K: int, *, bias: bool = False) -> Linear:
        """Return the layer of `name.weight` and, with `bias`, `name.bias`."""

    @abstractmethod
    def embedding(self, name: str, V: int, D: int) -> Embedding:
        """Return the lookup in `name.weight`."""

    @abstractmethod
    def lm_head(self, name: str, V: int, D: int, *, tied_to: Embedding | None) -> Linear:
        """Return the output layer: `name.weight`, or the table that the config ties it to."""

    @abstractmethod
    def experts(
        self, name: str, E: int, D: int, width: int, *, bias: bool = False, **options: Any
    ) -> Experts:
        """Return E gated experts of an inner `width`, however they are stored. `options` are `moe`'s."""
