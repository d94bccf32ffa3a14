"""A checkpoint's tensors under the names that a model asks for, checked from the files' headers alone."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from terrazzo.checkpoints.names import Listed, check_shape, is_obsolete, is_set_aside, stacked, unused_parts
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.tensors import FLOATS
from terrazzo.checkpoints.values import Value
from terrazzo.checkpoints.weights import TransposedFp8, Weight
from terrazzo.models.model import Model

HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"
_LEAST_SCALE = 1e-20
# Where multimodal checkpoints keep their text model.
_TEXT_MODEL = {
    r"^(model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.",
}
_LISTED = re.compile(r"(.*)\.([0-9]{1,9})\.(gate|up|down)_proj\.(weight|bias)")
# For each projection of an expert, its stack, its place among the stack's rows, and the number of places.
_STACKS = {"gate": ("gate_up_proj", 0, 2), "up": ("gate_up_proj", 1, 2), "down": ("down_proj", 0, 1)}


class Catalog:
    """Finds each weight that a model asks for, by its full name.

    Attributes:
        sources: The weights found so far. One that is replaced here, as by its quantisation, stays so.
        matrices: The names of those that may be quantised.
    """

    def __init__(self, checkpoint: Checkpoint, architecture: type[Model]) -> None:
        self.checkpoint, self.architecture = checkpoint, architecture
        self.sources: dict[str, Weight] = {}
        self.matrices: list[str] = []
        self._values = _renamed(checkpoint.values, _TEXT_MODEL | dict(architecture.renames))
        self._listed = defaultdict[str, list[Listed]](list)
        for key, value in self._values.items():
            if match := _LISTED.fullmatch(key):
                stack, *places = _STACKS[match[3]]
                suffix = "_bias" if match[4] == "bias" else ""
                self._listed[f"{match[1]}.{stack}{suffix}"].append(Listed(value, int(match[2]), *places))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def find(
        self, key: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS, *, is_matrix: bool = False
    ) -> Weight:
        if key not in self.sources:
            self._add(key, self._single(key, shape), dtypes, is_matrix)
        check_shape(self.sources[key].first, shape)
        return self.sources[key]

    def stack(self, key: str, shape: tuple[int, ...], is_interleaved: bool, is_transposed: bool) -> Weight:
        """Find all the experts' matrices or biases. The flags describe a stack that is stored whole."""
        if key not in self.sources:
            is_listed = key in self._listed and key not in self
            weight = (
                stacked(self._listed[key], shape, self.checkpoint)
                if is_listed
                else self._whole_stack(key, shape, is_interleaved, is_transposed)
            )
            self._add(key, weight, FLOATS, len(shape) == 3)
        return self.sources[key]

    def cache_scale(self, prefix: str, names: Sequence[str]) -> float:
        """Read the first of these scales for a KV cache that there is. Of several heads', the largest."""
        value = next((self._values[prefix + name] for name in names if prefix + name in self), None)
        if value is None or value.tensor.dtype not in FLOATS:
            return 1.0
        scale = float(value.tensor.read_widened().max(initial=0))
        return scale if _LEAST_SCALE <= scale <= 1 / _LEAST_SCALE else 1.0  # or it was never calibrated

    def unused(self) -> list[str]:
        """Name the parts of the checkpoint that the model did not ask for, or raise if one may be needed."""
        used = {value.name for weight in self.sources.values() for value in weight.values}
        spare = {
            key: value
            for key, value in self._values.items()
            if value.name not in used and not is_obsolete(key) and not is_set_aside(value, self.checkpoint)
        }
        ignored = {key for key in spare if any(re.search(each, key) for each in self.architecture.unused)}
        keys = [key for key, value in self._values.items() if value.name in used]
        return unused_parts(keys, spare, ignored, model=self.architecture.__name__, attributes=["lm_head"])

    def _single(self, key: str, shape: tuple[int, ...]) -> Weight:
        if key not in self:
            raise ValueError(f"{self.checkpoint.weights_file} has no tensor {key}")
        check_shape(self._values[key], shape)
        return Weight(((self._values[key],),))

    def _whole_stack(
        self, key: str, shape: tuple[int, ...], is_interleaved: bool, is_transposed: bool
    ) -> Weight:
        encoding = self._values[key].encoding if key in self else None
        is_transposed = is_transposed and not (encoding and encoding.codes_suffix == "_blocks")
        weight = self._single(key, (shape[0], *shape[:0:-1]) if is_transposed else shape)
        if not (is_transposed and encoding):
            return replace(weight, is_interleaved=is_interleaved, is_transposed=is_transposed)
        if not TransposedFp8.can_read(weight):
            raise ValueError(f"{weight} is transposed, which is supported only for a stack of floats or FP8")
        return TransposedFp8(weight.members, is_interleaved=is_interleaved)

    def _add(self, key: str, weight: Weight, dtypes: tuple[str, ...], is_matrix: bool) -> None:
        if weight.encoding is None and weight.first.tensor.dtype not in dtypes:
            raise ValueError(
                f"{weight} has type {weight.first.tensor.dtype}; supported are {', '.join(dtypes)}"
            )
        if weight.encoding is not None and not is_matrix and key != TABLE:
            raise ValueError(
                f"{weight} is quantised, which only Linear layers, experts and embeddings may be"
            )
        self.sources[key] = weight
        self.matrices += [key] * is_matrix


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
