"""Models that read each matrix when a step reaches it, and so hold one at a time, whatever their size."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.weight_cache import Wanted
from terrazzo.formats.dtypes import DType
from terrazzo.models.loading import load_model
from terrazzo.models.model import Model
from terrazzo.models.stored import StoredWeights
from terrazzo.models.weights import Embedding, Experts, Linear, Matrix, Tensor


class Unread(NamedTuple):
    """What a layer holds in place of a matrix."""

    wanted: Wanted

    @property
    def shape(self) -> tuple[int, ...]:
        return self.wanted.weight.shape


def read(matrix: Any) -> Matrix:
    """Read a matrix if it is `Unread`; return anything else as it is."""
    return matrix.wanted.packed() if isinstance(matrix, Unread) else matrix


class StreamedWeights(StoredWeights):
    """Weights that stay in their checkpoint. Every product goes through `run_linear` or `run_experts`."""

    def load(self) -> None:
        requests = (self._wanted(key, shard) for key, shard in self._requests)
        self._loaded |= {name: Unread(wanted) for name, wanted in requests}

    def linear(self, name: str, N: int, K: int, *, bias: bool = False) -> Linear:
        return _Linear(**vars(super().linear(name, N, K, bias=bias)), source=self)

    def embedding(self, name: str, V: int, D: int) -> Embedding:
        return _Embedding(**vars(super().embedding(name, V, D)))

    def experts(self, name: str, E: int, D: int, width: int, **options: Any) -> Experts:
        return _Experts(**vars(super().experts(name, E, D, width, **options)), source=self)

    def run_linear(self, layer: Linear, x: Tensor, out_dtype: DType | None) -> Tensor:
        return Linear.__call__(replace(layer, weight=read(layer.weight)), x, out_dtype)

    def run_experts(self, layer: Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        options = {name: read(value) for name, value in layer.options.items()}
        return Experts(read(layer.w1), read(layer.w2), options)(x, topk_weights, topk_ids)


@dataclass
class _Linear(Linear):
    source: StreamedWeights = field(kw_only=True)

    def __call__(self, x: Tensor, out_dtype: DType | None = None) -> Tensor:
        return self.source.run_linear(self, x, out_dtype)


class _Embedding(Embedding):
    def rows(self, indices: Tensor, dtype: DType) -> Tensor:
        return Embedding(read(self.table), self.dtype).rows(indices, dtype)


@dataclass
class _Experts(Experts):
    source: StreamedWeights = field(kw_only=True)

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return self.source.run_experts(self, x, topk_weights, topk_ids)


def streamed_model(checkpoint: Checkpoint) -> Model:
    """Return a checkpoint's model, for the CPU. Each step reads all its weights, so steps should be long."""
    return load_model(checkpoint, weights=StreamedWeights)
