"""The weights of a transformers model's modules, as NumPy views of their memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

import terrazzo as tz
from terrazzo.formats.dtypes import DType
from terrazzo.integrations.torch.parts import unpacked_parts
from terrazzo.integrations.torch.stored import Recordable
from terrazzo.integrations.transformers import experts, layers
from terrazzo.integrations.transformers.adapter.guard import is_dynamic, require
from terrazzo.integrations.transformers.saving import to_numpy, to_torch
from terrazzo.models.batch import Batch, Indices, Need
from terrazzo.models.rope import Rope
from terrazzo.models.weights import Embedding, Experts, Linear, Matrix, Tensor, Weights
from terrazzo.ops import QuantizedTensor

_GROUPED = (layers.GroupedFloatLinear, layers.GroupedQuantizedLinear)


def _forward(module: nn.Module, *arrays: Tensor) -> Tensor:
    return to_numpy(module.forward(*map(to_torch, arrays)))


class _RecordedLinear(Linear):
    """A linear layer that is split over ranks, and so runs through its module."""

    def __init__(self, module: Any) -> None:
        self._module = module

    @property
    def out_features(self) -> int:
        return int(getattr(self._module, "out_features", None) or self._module.local.out_features)

    def __call__(self, x: Tensor, out_dtype: DType | None = None) -> Tensor:
        return _forward(self._module, x)


class _RecordedEmbedding(Embedding):
    """An embedding that is split over ranks."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __call__(self, tokens: Tensor) -> Tensor:
        return _forward(self._module, tokens)


class _RecordedExperts(Experts):
    """Experts that are split over ranks."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return _forward(self._module, x, topk_ids, topk_weights)


class ModuleWeights(Weights):
    """The weights of a model's decoder and output layer. Whatever does not fit raises `Unsupported`."""

    def __init__(self, model: Any) -> None:
        self._root = nn.ModuleDict({"model": model.get_decoder(), "lm_head": model.get_output_embeddings()})
        self._is_split = any(isinstance(each, Recordable) for each in model.modules())
        table = model.get_input_embeddings()
        kind = getattr(table, "activation_type", getattr(table, "weight", None))
        self.dtype = getattr(tz, self._view(kind, "the embedding").dtype.name)

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def _find(self, name: str) -> Any:
        found: Any = self._root
        for key in (self.prefix + name).split("."):
            found = getattr(found, key, None)
        return found

    def _view(self, value: Any, name: str, shape: Sequence[int] | None = None) -> Any:
        """View a tensor through NumPy. Operators take a `QuantizedTensor` of either library as it is."""
        is_quantized = isinstance(value, QuantizedTensor)
        require(is_quantized or type(value) in (torch.Tensor, nn.Parameter), f"{name} is no plain tensor")
        require(getattr(value, "device", torch.device("cpu")).type == "cpu", f"{name} is not on the CPU")
        require(self._is_split or shape in (None, tuple(value.shape)), f"{name} has another shape")
        if is_quantized:
            return value
        require(value.dtype in (*layers.FLOATS, torch.int32, torch.int64), f"{name} is in {value.dtype}")
        return to_numpy(value)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._view(self._find(name), self.prefix + name, shape)

    def matrix(self, name: str, N: int, K: int) -> Matrix:
        require(not isinstance(self._find(name), Recordable), f"{self.prefix}{name} is split by rows")
        require(f"{name}.bias" not in self, f"{self.prefix}{name} has a bias")
        require(f"{name}.order" not in self, f"{self.prefix}{name} has reordered columns")
        if not isinstance(weight := self.tensor(f"{name}.weight", N, K), QuantizedTensor):
            return weight
        data, scale, extra = unpacked_parts(weight)
        named = {} if extra is None else {str(weight.scheme.extra): to_numpy(extra)}
        return QuantizedTensor(to_numpy(data), to_numpy(scale), weight.scheme, **named)

    def place(self, matrix: Matrix) -> Matrix:
        return matrix.packed() if isinstance(matrix, QuantizedTensor) else matrix

    def linear(self, name: str, N: int, K: int, *, bias: bool = False) -> Linear:
        if isinstance(module := self._find(name), Recordable):
            return _RecordedLinear(module)
        require(not isinstance(module, _GROUPED), f"{self.prefix}{name} is a {type(module).__name__}")
        has_bias = module.bias is not None if isinstance(module, nn.Linear) else bias
        weight = self.tensor(f"{name}.weight", N, K)
        precision = module.precision if isinstance(module, layers.QuantizedLinear) else "exact"
        order = self.tensor(f"{name}.order", K) if isinstance(module, layers.ReorderedLinear) else None
        return Linear(weight, self.tensor(f"{name}.bias", N) if has_bias else None, precision, order=order)

    def embedding(self, name: str, V: int, D: int) -> Embedding:
        if isinstance(module := self._find(name), Recordable):
            require(self._find(f"{name}.local.scale") == 1, "its embedding is both scaled and split")
            return _RecordedEmbedding(module)
        require(module.max_norm is None, "its embedding has a max_norm")
        return Embedding(self.tensor(f"{name}.weight", V, D), self.dtype)

    def lm_head(self, name: str, V: int, D: int, *, tied_to: Embedding | None) -> Linear:
        return self.linear(name, V, D)

    def experts(
        self, name: str, E: int, D: int, width: int, *, bias: bool = False, **options: Any
    ) -> Experts:
        if isinstance(module := self._find(name), Recordable):
            return _RecordedExperts(module)
        require(type(module) is experts.Experts, f"the experts are a {type(module).__name__}")
        inner = self / name
        shapes = {"bias1": (E, 2 * width), "bias2": (E, D)}
        biases = {key: inner.tensor(key, *shape) for key, shape in shapes.items() if key in inner}
        w1, w2 = inner.tensor("w1", E, 2 * width, D), inner.tensor("w2", E, D, width)
        return Experts(w1, w2, module.options | biases)


class Frequencies:
    """Keeps a batch's RoPE angles true to the model's rotary modules, whose buffers may change in place."""

    def __init__(self, decoder: nn.Module, needs: Sequence[Need]) -> None:
        self._ropes = [each for each in needs if isinstance(each, Rope)]
        self._sources = [
            (module, name)
            for module in decoder.modules()
            for name in module._buffers
            if name.endswith("inv_freq") and "original" not in name
        ]
        self._is_single = len(self._sources) == 1
        self._is_dynamic = any(is_dynamic(module) for module, _ in self._sources)
        require(self._is_single or not self._is_dynamic, "it has several RoPEs, and a dynamic one")
        self._views = [to_numpy(getattr(module, name)) for module, name in self._sources]
        shapes = {each.shape for each in self._views}
        require(all((each.pairs,) in shapes for each in self._ropes), "RoPE covers another part of a head")
        self._checked: list[bytes] = []

    def check(self) -> None:
        """With several buffers, require that they are unchanged, and hold the frequencies of the config."""
        if self._is_single or (contents := [each.tobytes() for each in self._views]) == self._checked:
            return
        for module, name in self._sources:
            original = getattr(module, name.replace("inv_freq", "original_inv_freq"))
            require(original.equal(getattr(module, name)), f"{name} has been changed")
        for rope in self._ropes:
            wanted = np.frombuffer(rope.frequencies, np.float32)
            alike = (each for each in self._views if each.shape == wanted.shape)
            # `.to(dtype)` rounds the buffers.
            limits = (1e-5, 0) if self._views[0].itemsize == 4 else (2**-7, 2**-24)
            require(
                any(np.allclose(each.astype(np.float32), wanted, *limits) for each in alike),
                "RoPE's frequencies have been changed",
            )
        self._checked = contents

    def follow(self, batch: Batch, positions: Indices) -> None:
        """With a single buffer, write the batch's angles again if its frequencies are not the config's."""
        if not self._is_single:
            return
        (view,), ((module, name),) = self._views, self._sources
        if self._is_dynamic:
            module.forward(torch.empty(0, device="cpu"), torch.from_numpy(positions[None]))
            view = to_numpy(getattr(module, name))
        frequencies = view.astype(np.float32).tobytes()
        for rope in self._ropes:
            if rope.frequencies != frequencies:
                replace(rope, frequencies=frequencies).fill(positions, *batch.angles(rope))
