"""The `Weights` of a checkpoint. A model is built twice: on a `Survey`, and then on `StoredWeights`."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from terrazzo.checkpoints.names import Listed, check_shape, is_calibration, is_obsolete, stacked, unused_parts
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import FLOATS, Array
from terrazzo.checkpoints.values import Value
from terrazzo.checkpoints.weights import Shard, TransposedFp8, Weight
from terrazzo.formats.dtypes import DType
from terrazzo.models.model import Model
from terrazzo.models.weights import Embedding, Experts, Linear, Matrix, Tensor, Weights
from terrazzo.ops.quantized_tensor import QuantizedTensor

# Copies a NumPy array to a GPU.
Place: TypeAlias = Callable[[Array], Tensor]

HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"
# Where multimodal checkpoints keep their text model.
_TEXT_MODEL = {
    r"^(model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.",
}
_LISTED = re.compile(r"(.*)\.([0-9]{1,9})\.(gate|up|down)_proj\.(weight|bias)")
# For each projection of an expert, its stack, its place among the stack's rows, and the number of places.
_STACKS = {"gate": ("gate_up_proj", 0, 2), "up": ("gate_up_proj", 1, 2), "down": ("down_proj", 0, 1)}
_INTEGERS = ("I32", "I64")


class Survey(Weights):
    """Checks each weight that a model asks for against the checkpoint's headers, and reads no matrix.

    Attributes:
        sources: The source of each weight that was asked for, by its full name.
        matrices: The names of those that layers multiply by, the output matrix apart.
    """

    def __init__(self, checkpoint: Checkpoint, architecture: type[Model], dtype: DType) -> None:
        self.checkpoint, self.architecture, self.dtype = checkpoint, architecture, dtype
        self.sources: dict[str, Weight] = {}
        self.matrices: list[str] = []
        self._values = _renamed(checkpoint.values, _TEXT_MODEL | dict(architecture.renames))
        self._listed = defaultdict[str, list[Listed]](list)
        for key, value in self._values.items():
            if match := _LISTED.fullmatch(key):
                stack, *places = _STACKS[match[3]]
                suffix = "_bias" if match[4] == "bias" else ""
                self._listed[f"{match[1]}.{stack}{suffix}"].append(Listed(value, int(match[2]), *places))

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._values

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._find(name, shape, (*FLOATS, *_INTEGERS)).read()

    def matrix(self, name: str, N: int, K: int) -> Matrix:
        self.matrices.append(f"{self.prefix}{name}.weight")
        return _blank(self._find(f"{name}.weight", (N, K), is_matrix=True))

    def place(self, matrix: Matrix) -> Matrix:
        return matrix

    def linear(self, name: str, N: int, K: int, *, bias: bool = False) -> Linear:
        return Linear(self.matrix(name, N, K), _blank(self._find(f"{name}.bias", (N,))) if bias else None)

    def embedding(self, name: str, V: int, D: int) -> Embedding:
        return Embedding(_blank(self._find(f"{name}.weight", (V, D))), self.dtype)

    def lm_head(self, name: str, V: int, D: int, *, tied_to: Embedding | None) -> Linear:
        # As in transformers, an output matrix that the checkpoint holds wins over the tie.
        if tied_to is None or f"{name}.weight" in self:
            return Linear(_blank(self._find(f"{name}.weight", (V, D), is_matrix=True)))
        self.sources[HEAD] = self.sources[TABLE]
        return Linear(tied_to.table)

    def experts(
        self, name: str, E: int, D: int, width: int, *, bias: bool = False, **options: Any
    ) -> Experts:
        # The activation is gpt-oss's own, and so is the layout: [E, K, N], with gate and up in turn.
        is_gpt_oss, stacks = options.get("activation") == "swiglu", []
        for stack, shape in (("gate_up_proj", (E, 2 * width, D)), ("down_proj", (E, D, width))):
            is_interleaved = is_gpt_oss and stack == "gate_up_proj"
            stacks.append(_blank(self._stack(f"{name}.{stack}", shape, is_interleaved, is_gpt_oss)))
            self.matrices.append(f"{self.prefix}{name}.{stack}")
            if bias:
                self._stack(f"{name}.{stack}_bias", shape[:2], is_interleaved, False)
        return Experts(*stacks, options)

    def unused(self) -> list[str]:
        """Name the parts of the checkpoint that the model did not ask for, or raise if one may be needed."""
        used = {value.name for weight in self.sources.values() for value in weight.values}
        spare = {
            key: value
            for key, value in self._values.items()
            if value.name not in used
            and not is_obsolete(key)
            and not (self.checkpoint.is_quantized and is_calibration(key))
        }
        ignored = {key for key in spare if any(re.search(each, key) for each in self.architecture.unused)}
        keys = [key for key, value in self._values.items() if value.name in used]
        return unused_parts(keys, spare, ignored, model=self.architecture.__name__, attributes=["lm_head"])

    def _find(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS, *, is_matrix: bool = False
    ) -> Weight:
        if (key := self.prefix + name) not in self._values:
            raise ValueError(f"{self.checkpoint.weights_file} has no tensor {key}")
        check_shape(self._values[key], shape)
        return self._record(key, Weight(((self._values[key],),)), dtypes, is_matrix)

    def _record(self, key: str, weight: Weight, dtypes: tuple[str, ...], is_matrix: bool) -> Weight:
        if weight.encoding is None and weight.first.tensor.dtype not in dtypes:
            raise ValueError(
                f"{weight} has type {weight.first.tensor.dtype}; supported are {', '.join(dtypes)}"
            )
        if weight.encoding is not None and not is_matrix:
            raise ValueError(f"{weight} is quantised, which is supported only in Linear layers and experts")
        self.sources[key] = weight
        return weight

    def _stack(self, name: str, shape: tuple[int, ...], is_interleaved: bool, is_transposed: bool) -> Weight:
        key, is_matrix = self.prefix + name, len(shape) == 3
        if key in self._listed and name not in self:
            return self._record(key, stacked(self._listed[key], shape, self.checkpoint), FLOATS, is_matrix)
        encoding = self._values[key].encoding if name in self else None
        is_transposed = is_transposed and not (encoding and encoding.codes_suffix == "_blocks")
        weight = self._find(name, (shape[0], *shape[:0:-1]) if is_transposed else shape, is_matrix=is_matrix)
        if not (is_transposed and encoding):
            self.sources[key] = replace(weight, is_interleaved=is_interleaved, is_transposed=is_transposed)
        elif TransposedFp8.can_read(weight):
            self.sources[key] = TransposedFp8(weight.members, is_interleaved=is_interleaved)
        else:
            raise ValueError(f"{weight} is transposed, which is supported only for a stack of floats or FP8")
        return self.sources[key]


def _blank(weight: Weight) -> Array:
    """Zeros of a weight's shape, in no memory."""
    return np.broadcast_to(np.float32(0), weight.shape)


def _renamed(values: Mapping[str, Value], renames: Mapping[str, str]) -> dict[str, Value]:
    patterns = [(re.compile(pattern), replacement) for pattern, replacement in renames.items()]
    renamed: dict[str, Value] = {}
    for key, value in values.items():
        for pattern, replacement in patterns:
            key = pattern.sub(replacement, key)
        if renamed.setdefault(key, value) is not value:
            raise ValueError(f"{value} is {key}, which another tensor of the checkpoint is too")
    if "embed_tokens.weight" in renamed and TABLE not in renamed:  # saved from the model without its head
        return {key if key == HEAD else f"model.{key}": value for key, value in renamed.items()}
    return renamed


class StoredWeights(Weights):
    """Reads the weights that a `Survey` has found. A subclass picks a rank's part of each with `shard`."""

    def __init__(self, survey: Survey, precision: str, place: Place | None) -> None:
        self.dtype, self.sources, self.precision = survey.dtype, survey.sources, precision
        self._survey, self._place = survey, place

    def shard(self, name: str) -> Shard | None:
        """Return the part to read of the tensor `name` under this prefix, or None for all of it."""
        return None

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._survey

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._load(name)

    def matrix(self, name: str, N: int, K: int) -> Matrix:
        return self.sources[f"{self.prefix}{name}.weight"].read(self.shard(f"{name}.weight"))

    def place(self, matrix: Matrix) -> Matrix:
        if not isinstance(matrix, QuantizedTensor):
            return matrix if self._place is None else self._place(matrix)
        if self._place is not None:
            extras = {"offset": matrix.offset, "tensor_scale": matrix.tensor_scale}
            named = {name: self._place(extra) for name, extra in extras.items() if extra is not None}
            matrix = QuantizedTensor(
                self._place(matrix.data), self._place(matrix.scale), matrix.scheme, **named
            )
        return matrix.packed()

    def linear(self, name: str, N: int, K: int, *, bias: bool = False) -> Linear:
        return Linear(
            self._load(f"{name}.weight"), self._load(f"{name}.bias") if bias else None, self.precision
        )

    def embedding(self, name: str, V: int, D: int) -> Embedding:
        return Embedding(self._load(f"{name}.weight"), self.dtype)

    def lm_head(self, name: str, V: int, D: int, *, tied_to: Embedding | None) -> Linear:
        if tied_to is not None and self.sources[HEAD] is self.sources[TABLE]:
            return Linear(tied_to.table, None, self.precision)
        return self.linear(name, V, D)

    def experts(
        self, name: str, E: int, D: int, width: int, *, bias: bool = False, **options: Any
    ) -> Experts:
        stacks = f"{name}.gate_up_proj", f"{name}.down_proj"
        if bias:
            options |= {"bias1": self._load(f"{stacks[0]}_bias"), "bias2": self._load(f"{stacks[1]}_bias")}
        return Experts(self._load(stacks[0]), self._load(stacks[1]), options)

    def _load(self, name: str) -> Matrix:
        return self.place(self.sources[self.prefix + name].read(self.shard(name)))
