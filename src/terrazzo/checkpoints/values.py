"""How a quantised matrix is stored, and the checked values that join its codes with their scales."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from terrazzo.checkpoints.tensors import DTYPE_NAMES, FLOATS, Array, StoredTensor, stored_dtype
from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import int4

Block: TypeAlias = tuple[int | None, int | None]
Role: TypeAlias = Literal["codes", "scale", "zero_point", "global_scale", "shape", "groups"]

WORD_BITS = 32
# compressed-tensors divides by its tensor scale. Under any other name, one multiplies.
_DIVISOR = "_global_scale"
_MX_GROUP_BYTES = 16
_INDICES = ("I32", "I64")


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
    A tensor with `groups_suffix` gives each column's group. Unless groups are runs of columns, `order` holds
    the int32 indices that sort them so, and the matrix is read with its columns in that order.
    """

    family: str
    block: Block
    codes_dtype: str
    scale_dtype: str
    scale_suffix: str
    codes_suffix: str = ""
    has_zero_point: bool = False
    global_suffix: str = _DIVISOR
    groups_suffix: str | None = None
    order: bytes | None = field(default=None, repr=False)

    @property
    def scheme(self) -> Scheme:
        return get_scheme(self.family)

    @property
    def is_in_words(self) -> bool:
        return self.codes_dtype == "I32"

    def weight_name(self, codes: str) -> str:
        return codes.removesuffix(self.codes_suffix)

    def shape_of(
        self, name: str, codes: StoredTensor, tensors: Mapping[str, StoredTensor]
    ) -> tuple[int, ...]:
        """Return the shape of the values that `codes` stand for."""
        stored = codes.shape
        if self.codes_suffix == "_blocks" and len(stored) > 2:
            stored = (*stored[:-2], stored[-2] * stored[-1])
        if len(stored) not in (2, 3) or 0 in stored:
            raise ValueError(
                f"{codes} has shape {list(codes.shape)}; only matrices and stacks can be quantised"
            )
        if not self.is_in_words:
            return (*stored[:-1], stored[-1] * self.scheme.codes_per_byte)
        sizes = _required(f"{name}_shape", codes, tensors)
        if sizes.dtype not in _INDICES or sizes.shape != (len(stored),):
            raise ValueError(
                f"{sizes} should be {len(stored)} integers, not {sizes.dtype} {list(sizes.shape)}"
            )
        shape = tuple(sizes.read().tolist())
        if shape[-1] % self.scheme.codes_per_byte:
            raise ValueError(f"{sizes} is {list(shape)}; rows of 4-bit codes should have an even length")
        return shape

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
            stored = (*leading, rows, -(-columns * bits // WORD_BITS))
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
            words = (*leading, -(-grid[-2] * bits // WORD_BITS), grid[-1])
            parts["zero_point"] = Part(f"{name}_zero_point", "I32", words)
        if self.scheme.extra == "tensor_scale":
            parts["global_scale"] = Part(name + self.global_suffix, "F32", (*leading, 1))
        if self.groups_suffix:
            parts["groups"] = Part(scale_name(name, self.groups_suffix), "I32", (columns,))
        return parts

    def groups(self, columns: int) -> Array:
        """Return the group of each stored column."""
        runs = np.arange(columns) // (self.block[1] or columns)
        return runs if self.order is None else runs[np.argsort(np.frombuffer(self.order, np.int32))]

    def with_order_of(self, groups: StoredTensor) -> "Encoding":
        """Return this encoding with the order of columns that a `g_idx` tensor implies."""
        if groups.dtype not in _INDICES or len(groups.shape) != 1:
            raise ValueError(
                f"{groups} should be a list of integers, not {groups.dtype} {list(groups.shape)}"
            )
        numbers = groups.read()
        if np.array_equal(numbers, runs := self.groups(len(numbers))):
            return self
        order = np.argsort(numbers, kind="stable")
        if not np.array_equal(numbers[order], runs):
            raise ValueError(f"{groups} should put {self.block[1] or 'all'} columns in each group")
        return replace(self, order=order.astype(np.int32).tobytes())

    def read_rows(self, codes: StoredTensor, start: int, stop: int) -> Array:
        """Read a range of rows, for `decode_codes`."""
        return codes.rows(start, stop).read()

    def upright(self, scale: Array) -> Array:
        """Turn stored scales so that their rows are the matrix's, or back."""
        return scale

    def decode_zero_points(self, part: StoredTensor) -> Array:
        """Read zero points as signed codes, with any padding after the last row."""
        return unpack_fields(part.read().T, self.scheme.element.bits).T - self.midpoint

    def encode_zero_points(self, points: Array) -> Array:
        return pack_fields(points.swapaxes(-1, -2) + self.midpoint, self.scheme.element.bits).swapaxes(-1, -2)

    @property
    def midpoint(self) -> int:
        """The unsigned code that stands for zero."""
        return 1 << self.scheme.element.bits - 1

    def decode_codes(self, stored: Array, columns: int) -> Array:
        """Convert stored rows, in place, to the codes that a `QuantizedTensor` holds."""
        codes = stored.reshape(len(stored), -1).view(np.uint8)
        if self.is_in_words:
            codes ^= self._sign_bits
        codes = codes[:, : columns // self.scheme.codes_per_byte]
        if self.order is not None:
            codes = self._gathered(codes, np.frombuffer(self.order, np.int32))
        return codes.view(self.held_codes_dtype)

    def _gathered(self, codes: Array, columns: Array) -> Array:
        """Return the given columns of codes, as bytes."""
        picked = codes.view(np.uint8).take(columns // self.scheme.codes_per_byte, axis=-1)
        if self.scheme.codes_per_byte == 1:
            return picked
        picked >>= (columns % 2 * 4).astype(np.uint8)
        return picked[..., 0::2] & 15 | picked[..., 1::2] << 4

    def encode_codes(self, codes: Array, part: Part) -> Array:
        if self.order is not None:
            codes = self._gathered(codes, np.argsort(np.frombuffer(self.order, np.int32)))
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


def unpack_fields(words: Array, bits: int) -> Array:
    """Split the int32 words along the last axis into unsigned fields, the lowest first."""
    fields: Array = words[..., None] >> np.arange(0, WORD_BITS, bits, dtype=np.int32) & (1 << bits) - 1
    return fields.reshape(*words.shape[:-1], -1)


def pack_fields(fields: Array, bits: int) -> Array:
    """The inverse of `unpack_fields`. Fields wrap around, and the last word is padded with zeros."""
    shifts = np.arange(0, WORD_BITS, bits, dtype=np.int32)
    padding = [(0, 0)] * (fields.ndim - 1) + [(0, -fields.shape[-1] % len(shifts))]
    padded = np.pad(fields.astype(np.int32) & (1 << bits) - 1, padding)
    words: Array = np.bitwise_or.reduce(padded.reshape(*fields.shape[:-1], -1, len(shifts)) << shifts, -1)
    return words


def _zero_points_from(offsets: Array | None, scale: Array) -> Array:
    """Recover zero points, as signed codes, from offsets, which are `-zero_point * scale`."""
    steps = np.zeros(scale.shape, np.float32)
    if offsets is not None:
        np.divide(offsets, scale.astype(np.float32), out=steps, where=scale != 0)
    points: Array = -np.rint(steps).astype(np.int32)
    return points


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
        if self.encoding is None:
            return self.tensor.rows(start, stop).read()
        groups = self.parts.get("groups")
        if groups and not np.array_equal(groups.read(), self.encoding.groups(self.shape[-1])):
            loaded = "config.json has no desc_act, or the model was loaded with another order"
            raise ValueError(f"{groups} reorders the columns, but {loaded}")
        return self.encoding.decode_codes(self.encoding.read_rows(self.tensor, start, stop), self.shape[-1])

    def read_scales(self) -> Scales:
        """Read and check the scales of a single matrix."""
        assert self.encoding is not None
        stored = self.encoding.upright(self.parts["scale"].read())
        scale = stored.view(self.encoding.held_scale_dtype).reshape(self.encoding.grid(self.shape))
        if not np.isfinite(scale).all():
            raise ValueError(f"{self.parts['scale']} holds NaN or infinity")
        if "zero_point" in self.parts:
            points = self.encoding.decode_zero_points(self.parts["zero_point"])[: len(scale)]
            if self.encoding.has_zero_point:
                return Scales(scale, -points.astype(np.float32) * scale.astype(np.float32))
            if points.any():
                raise ValueError(
                    f"{self.parts['zero_point']} has zero points other than {self.encoding.midpoint}, "
                    "but config.json says that the weights are symmetric"
                )
        if "global_scale" not in self.parts:
            return Scales(scale, None)
        whole = self.parts["global_scale"].read().reshape(1, 1)
        if not 0 < whole.item() < np.inf:
            raise ValueError(f"{self.parts['global_scale']} is {whole.item()}; it should be positive")
        return Scales(scale, 1 / whole if self.encoding.global_suffix == _DIVISOR else whole)

    def encode(self, codes: Array, scales: Scales) -> dict[str, Array]:
        """Return the tensors, by name, that store these codes and scales. It is the inverse of reading."""
        assert self.encoding is not None
        scale, extra = scales
        layout = self.encoding.parts(self.name, self.shape)
        arrays = {
            "codes": self.encoding.encode_codes(codes, layout["codes"]),
            "scale": np.ascontiguousarray(self.encoding.upright(scale)).view(self.parts["scale"].numpy_dtype),
            "shape": np.array(self.shape),
        }
        if "zero_point" in layout:
            arrays["zero_point"] = self.encoding.encode_zero_points(_zero_points_from(extra, scale))
        elif extra is not None:
            arrays["global_scale"] = 1 / extra if self.encoding.global_suffix == _DIVISOR else extra
        if "groups" in layout:
            arrays["groups"] = self.encoding.groups(self.shape[-1])
        return {
            part.name: arrays[role].astype(part.numpy_dtype, order="C", copy=False).reshape(part.shape)
            for role, part in self.parts.items()
        }


def encoded_value(name: str, encoding: Encoding, tensors: Mapping[str, StoredTensor]) -> Value:
    """Gather a quantised matrix or stack, and check that its tensors exist and agree with each other."""
    codes = tensors[scale_name(name, encoding.codes_suffix)]
    shape = encoding.shape_of(name, codes, tensors)
    parts = {}
    for role, wanted in encoding.parts(name, shape).items():
        parts[role] = part = _required(wanted.name, codes, tensors)
        if part.dtype not in (_INDICES if role in ("shape", "groups") else (wanted.dtype,)):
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
    if len(wanted) == 2 and actual == (wanted[0], 1, wanted[1], 1):  # as ModelOpt stores a grid
        return True
    return wanted[leading:] == (1,) and actual == (*wanted, 1)


def _required(name: str, codes: StoredTensor, tensors: Mapping[str, StoredTensor]) -> StoredTensor:
    if name not in tensors:
        raise ValueError(f"{codes} is quantised, but {name} is missing")
    return tensors[name]
