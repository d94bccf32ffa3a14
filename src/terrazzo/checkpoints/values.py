"""How a quantised matrix is stored, and the checked values that join its codes with their scales."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from terrazzo.checkpoints.tensors import DTYPE_NAMES, FLOATS, Array, StoredTensor, stored_dtype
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
            return np.ascontiguousarray(codes).view(stored_dtype(part.dtype)).reshape(part.shape)
        words = np.zeros(part.shape, np.int32)
        words.view(np.uint8)[..., : codes.shape[-1]] = codes.view(np.uint8) ^ self._sign_bits
        return words

    @property
    def held_codes_dtype(self) -> np.dtype[Any]:
        return stored_dtype(DTYPE_NAMES[self.scheme.storage.name])

    @property
    def held_scale_dtype(self) -> np.dtype[Any]:
        return stored_dtype("F8_E8M0" if self.scale_dtype == "U8" else self.scale_dtype)

    @property
    def _sign_bits(self) -> np.uint8:
        return np.uint8(0x88 if self.scheme.element is int4 else 0x80)


def scale_name(weight: str, suffix: str) -> str:
    ending = suffix.lstrip(".")
    dots = len(suffix) - len(ending)
    return f"{weight.rsplit('.', dots)[0]}.{ending}" if dots else weight + suffix


def _offsets_from(words: Array, scale: Array) -> Array:
    """Convert int4 zero points, packed eight rows to a word, to offsets: `-zero_point * scale`."""
    shifts = np.arange(0, _WORD_BITS, 4, dtype=np.int32)[:, None]
    points = (words[:, None, :] >> shifts & 15).reshape(-1, words.shape[-1])[: len(scale)] - 8
    offsets: Array = -points.astype(np.float32) * scale.astype(np.float32)
    return offsets


def _zero_points_from(offsets: Array, scale: Array, part: Part) -> Array:
    *leading, words, groups = part.shape
    steps = np.divide(offsets, scale.astype(np.float32), out=np.zeros_like(offsets), where=scale != 0)
    points = np.zeros((*leading, words * 8, groups), np.int32)
    points[..., : scale.shape[-2], :] = 8 - np.rint(steps)
    shifts = np.arange(0, _WORD_BITS, 4, dtype=np.int32)[:, None]
    packed: Array = np.bitwise_or.reduce(points.reshape(*leading, words, 8, groups) << shifts, axis=-2)
    return packed


class Scales(NamedTuple):
    """A matrix's block scales, and the scheme's `extra`: an offset for each block, or a tensor scale."""

    scale: Array
    extra: Array | None


@dataclass(frozen=True)
class Value:
    """One logical tensor of a checkpoint: plain floats in `parts["codes"]`, or codes with their scales.

    `shape` counts values, not bytes. Its `str` names file and tensor, for messages.
    """

    name: str
    shape: tuple[int, ...]
    encoding: Encoding | None
    parts: Mapping[Role, StoredTensor]

    @classmethod
    def plain(cls, tensor: StoredTensor) -> "Value":
        return cls(tensor.name, tensor.shape, None, {"codes": tensor})

    def __str__(self) -> str:
        return str(self.tensor)

    @property
    def tensor(self) -> StoredTensor:
        return self.parts["codes"]

    def member(self, index: int) -> "Value":
        """Return one matrix of a stack."""
        parts: dict[Role, StoredTensor] = {
            role: part.member(index) for role, part in self.parts.items() if role != "shape"
        }
        return replace(self, shape=self.shape[1:], parts=parts)

    def with_data(self, arrays: Mapping[str, Array]) -> "Value":
        """Return this value with other content, given by the names of its tensors."""
        if self.encoding is None and (dtype := DTYPE_NAMES.get(arrays[self.name].dtype.name)) in FLOATS:
            return Value.plain(replace(self.tensor, dtype=dtype).with_data(arrays[self.name]))
        parts = {role: part.with_data(arrays[part.name]) for role, part in self.parts.items()}
        return replace(self, parts=parts)

    def read_rows(self, start: int, stop: int) -> Array:
        """Read a range of rows: floats, or codes as a `QuantizedTensor` holds them."""
        stored = self.tensor.rows(start, stop).read()
        return stored if self.encoding is None else self.encoding.decode_codes(stored, self.shape[-1])

    def read_scales(self) -> Scales:
        """Read and check the scales of a single matrix."""
        assert self.encoding is not None
        stored = self.parts["scale"].read()
        scale = stored.view(self.encoding.held_scale_dtype).reshape(self.encoding.grid(self.shape))
        if not np.isfinite(scale).all():
            raise ValueError(f"{self.parts['scale']} holds NaN or infinity")
        if "zero_point" in self.parts:
            return Scales(scale, _offsets_from(self.parts["zero_point"].read(), scale))
        if "global_scale" not in self.parts:
            return Scales(scale, None)
        divisor = self.parts["global_scale"].read().reshape(1, 1)
        if not 0 < divisor.item() < np.inf:
            raise ValueError(f"{self.parts['global_scale']} is {divisor.item()}; it should be positive")
        return Scales(scale, 1 / divisor)

    def encode(self, codes: Array, scales: Scales) -> dict[str, Array]:
        """Return the tensors, by name, that store these codes and scales. It is the inverse of reading."""
        assert self.encoding is not None
        scale, extra = scales
        layout = self.encoding.parts(self.name, self.shape)
        arrays = {
            "codes": self.encoding.encode_codes(codes, layout["codes"]),
            "scale": np.ascontiguousarray(scale).view(self.parts["scale"].numpy_dtype),
            "shape": np.array(self.shape),
        }
        if extra is not None and "zero_point" in layout:
            arrays["zero_point"] = _zero_points_from(extra, scale, layout["zero_point"])
        elif extra is not None:
            arrays["global_scale"] = 1 / extra
        return {
            part.name: arrays[role].astype(part.numpy_dtype, copy=False).reshape(part.shape)
            for role, part in self.parts.items()
        }


def encoded_value(name: str, encoding: Encoding, tensors: Mapping[str, StoredTensor]) -> Value:
    """Gather a quantised matrix or stack, and check that its tensors exist and agree with each other."""
    codes = tensors[name + encoding.codes_suffix]
    shape = _shape_of(name, codes, encoding, tensors)
    parts = {}
    for role, wanted in encoding.parts(name, shape).items():
        parts[role] = part = _required(wanted.name, codes, tensors)
        if role != "shape" and part.dtype != wanted.dtype:
            raise ValueError(f"{part} has type {part.dtype}; it should be {wanted.dtype}")
        if not _fits(part.shape, wanted.shape, len(shape) - 2):
            block = [size or whole for size, whole in zip(encoding.block, shape[-2:], strict=True)]
            raise ValueError(
                f"{part} has shape {list(part.shape)}, but a {list(shape)} weight "
                f"in blocks of {block} needs {list(wanted.shape)}"
            )
    return Value(name, shape, encoding, parts)


def _fits(actual: tuple[int, ...], wanted: tuple[int, ...], leading: int) -> bool:
    """Compare shapes, allowing for axes of one: a tensor scale may be (), (1,) or (1, 1), row scales (N,)."""
    if actual == wanted or (actual == wanted[:-1] and wanted[-1] == 1):
        return True
    return wanted[leading:] == (1,) and actual == (*wanted, 1)


def _required(name: str, codes: StoredTensor, tensors: Mapping[str, StoredTensor]) -> StoredTensor:
    if name not in tensors:
        raise ValueError(f"{codes} is quantised, but {name} is missing")
    return tensors[name]


def _shape_of(
    name: str, codes: StoredTensor, encoding: Encoding, tensors: Mapping[str, StoredTensor]
) -> tuple[int, ...]:
    stored = codes.shape
    if encoding.codes_suffix == "_blocks" and len(stored) > 2:
        stored = (*stored[:-2], stored[-2] * stored[-1])
    if len(stored) not in (2, 3) or 0 in stored:
        raise ValueError(f"{codes} has shape {list(codes.shape)}; only matrices and stacks can be quantised")
    if not encoding.is_in_words:
        return (*stored[:-1], stored[-1] * encoding.scheme.codes_per_byte)
    sizes = _required(f"{name}_shape", codes, tensors)
    if sizes.dtype not in ("I32", "I64") or sizes.shape != (len(stored),):
        raise ValueError(f"{sizes} should be {len(stored)} integers, not {sizes.dtype} {list(sizes.shape)}")
    shape = tuple(sizes.read().tolist())
    if shape[-1] % encoding.scheme.codes_per_byte:
        raise ValueError(f"{sizes} is {list(shape)}; rows of 4-bit codes should have an even length")
    return shape
