"""How a quantised matrix is stored: which tensors it takes, and what their bits mean."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from terrazzo.checkpoints.tensors import DTYPES, Array
from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import int4

Block: TypeAlias = tuple[int | None, int | None]
Role: TypeAlias = Literal["codes", "scale", "zero_point", "global_scale", "shape"]

_WORD_BITS = 32
_MX_GROUP_BYTES = 16


class Part(NamedTuple):
    """One of the tensors that store a quantised matrix."""

    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Encoding:
    """The storage format of a quantised matrix.

    `family` names a scheme with the same codes and kinds of scale, whose block may differ.
    A suffix is added to the weight's name; each dot that it starts with first removes the name's last word.
    Integer codes in I32 words are unsigned, with half their range added. `_blocks` have an axis a group.
    """

    family: str
    block: Block
    codes_dtype: str
    scale_dtype: str
    scale_suffix: str
    codes_suffix: str = ""
    has_zero_point: bool = False

    @property
    def scheme(self) -> Scheme:
        return get_scheme(self.family)

    @property
    def is_in_words(self) -> bool:
        return self.codes_dtype == "I32"

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of a matrix's grid of blocks, counting the shorter ones at its edges."""
        axes = zip(shape[-2:], self.block, strict=True)
        return (*shape[:-2], *(1 if block is None else -(-size // block) for size, block in axes))

    def parts(self, name: str, shape: tuple[int, ...]) -> dict[Role, Part]:
        """Describe the tensors that store a matrix of this name and shape."""
        *leading, rows, columns = shape
        grid, bits = self.grid(shape), self.scheme.element.bits
        stored = self.scheme.data_shape(shape)
        if self.is_in_words:
            stored = (*leading, rows, -(-columns * bits // _WORD_BITS))
        elif self.codes_suffix == "_blocks":
            stored = (*grid, _MX_GROUP_BYTES)
        scale_shape = (*leading, 1) if self.block == (None, None) else grid
        parts: dict[Role, Part] = {
            "codes": Part(name + self.codes_suffix, self.codes_dtype, stored),
            "scale": Part(scale_name(name, self.scale_suffix), self.scale_dtype, scale_shape),
        }
        if self.is_in_words:
            parts["shape"] = Part(f"{name}_shape", "I64", (len(shape),))
        if self.has_zero_point:
            words = (*leading, -(-grid[-2] * bits // _WORD_BITS), grid[-1])
            parts["zero_point"] = Part(f"{name}_zero_point", "I32", words)
        if self.scheme.extra == "tensor_scale":
            parts["global_scale"] = Part(f"{name}_global_scale", "F32", (*leading, 1))
        return parts

    def decode_codes(self, stored: Array, columns: int) -> Array:
        """Convert stored rows, in place, to the codes that a `QuantizedTensor` holds."""
        codes = stored.reshape(len(stored), -1).view(np.uint8)
        if self.is_in_words:
            codes ^= self._sign_bits
        return codes[:, : columns // self.scheme.codes_per_byte].view(self.held_codes_dtype)

    def encode_codes(self, codes: Array, part: Part) -> Array:
        if not self.is_in_words:
            return np.ascontiguousarray(codes).view(DTYPES[part.dtype]).reshape(part.shape)
        words = np.zeros(part.shape, np.int32)
        words.view(np.uint8)[..., : codes.shape[-1]] = codes.view(np.uint8) ^ self._sign_bits
        return words

    @property
    def held_codes_dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.scheme.storage.name)

    @property
    def held_scale_dtype(self) -> np.dtype[np.generic]:
        return DTYPES["F8_E8M0" if self.scale_dtype == "U8" else self.scale_dtype]

    @property
    def _sign_bits(self) -> np.uint8:
        return np.uint8(0x88 if self.scheme.element is int4 else 0x80)


def scale_name(weight: str, suffix: str) -> str:
    ending = suffix.lstrip(".")
    dots = len(suffix) - len(ending)
    return f"{weight.rsplit('.', dots)[0]}.{ending}" if dots else weight + suffix


def offsets_from(words: Array, scale: Array) -> Array:
    """Convert int4 zero points, packed eight rows to a word, to offsets: `-zero_point * scale`."""
    shifts = np.arange(0, _WORD_BITS, 4, dtype=np.int32)[:, None]
    points = (words[:, None, :] >> shifts & 15).reshape(-1, words.shape[-1])[: len(scale)] - 8
    offsets: Array = -points.astype(np.float32) * scale.astype(np.float32)
    return offsets


def zero_points_from(offsets: Array, scale: Array, part: Part) -> Array:
    *leading, words, groups = part.shape
    steps = np.divide(offsets, scale.astype(np.float32), out=np.zeros_like(offsets), where=scale != 0)
    points = np.zeros((*leading, words * 8, groups), np.int32)
    points[..., : scale.shape[-2], :] = 8 - np.rint(steps)
    shifts = np.arange(0, _WORD_BITS, 4, dtype=np.int32)[:, None]
    packed: Array = np.bitwise_or.reduce(points.reshape(*leading, words, 8, groups) << shifts, axis=-2)
    return packed
