"""Assembles a model's tensor, or a shard of it, from a checkpoint's tensors, and takes it apart again.

Stored blocks of any size are regrouped to a scheme that operators take, by repeating scales over smaller
blocks until those fit. No code changes, so nothing is lost.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from terrazzo.checkpoints.tensors import Array
from terrazzo.checkpoints.values import Encoding, Scales, Value
from terrazzo.formats import SCHEMES, Scheme
from terrazzo.formats.dtypes import float32
from terrazzo.formats.schemes import GROUP_WIDTHS, REGROUPED
from terrazzo.host.memory import aligned_empty
from terrazzo.ops import QuantizedTensor

# The part of a tensor that one rank reads: for each axis, the ranges to keep, in order, or None for all.
Shard: TypeAlias = tuple[Sequence[range] | None, ...]


@dataclass(frozen=True)
class Weight:
    """One tensor of a model, and the checkpoint's values that make it up.

    Each of `members` is one expert, as values whose rows follow each other: the gate's, then the up's.
    Unless `is_listed`, there is one member, which may be a stack of experts by itself. In a stack that
    `is_interleaved`, gate and up rows alternate. `is_transposed` floats are stored as [E, K, N].
    """

    members: tuple[tuple[Value, ...], ...]
    is_listed: bool = False
    is_interleaved: bool = False
    is_transposed: bool = False

    def __str__(self) -> str:
        return str(self.first)

    @property
    def first(self) -> Value:
        return self.members[0][0]

    @property
    def values(self) -> list[Value]:
        return [value for member in self.members for value in member]

    @property
    def names(self) -> list[str]:
        """The names of all the checkpoint's tensors that store the weight."""
        return [part.name for value in self.values for part in value.parts.values()]

    @property
    def is_rearranged(self) -> bool:
        return self.is_listed or self.is_interleaved or self.is_transposed

    @property
    def encoding(self) -> Encoding | None:
        return self.first.encoding

    @property
    def order(self) -> Array | None:
        """The stored column of each column that `read` gives, if they differ. Activations have to follow."""
        order = self.first.encoding and self.first.encoding.order
        return np.frombuffer(order, np.int32).copy() if order else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape as operators take it, with experts as [E, N, K]."""
        shape = self.first.shape
        if self.is_listed:
            return (len(self.members), sum(value.shape[0] for value in self.members[0]), *shape[1:])
        return (*shape[:-2], *shape[:-3:-1]) if self.is_transposed else shape

    def shape_of(self, shard: Shard | None) -> tuple[int, ...]:
        return (
            self.shape if shard is None else tuple(map(len, _indices_of(shard, self.shape, self.first.name)))
        )

    def cut(self, whole: Array, shard: Shard | None) -> Array:
        """Return a shard of this weight's floats, which have been read already."""
        return whole if shard is None else whole[np.ix_(*_indices_of(shard, self.shape, self.first.name))]

    @property
    def is_stack(self) -> bool:
        return self.is_listed or self.is_interleaved or len(self.first.shape) == 3

    def with_data(self, arrays: Mapping[str, Array]) -> "Weight":
        """Return this weight with other content, given by the names of its tensors."""
        members = tuple(tuple(value.with_data(arrays) for value in member) for member in self.members)
        return Weight(members, self.is_listed, self.is_interleaved, self.is_transposed)

    def matrix(self, index: int) -> Sequence[Value]:
        """Return the values that make up one expert, or the whole weight if it is no stack."""
        if self.is_listed or not self.is_stack:
            return self.members[index]
        value = self.first.member(index)
        if self.is_transposed:
            flipped = replace(value.tensor, shape=value.shape[::-1])
            return [Value.plain(flipped.with_data(value.tensor.read().T))]
        return [value]

    def read(self, shard: Shard | None = None) -> Array | QuantizedTensor:
        """Read the weight, or a shard of it, in the memory of the result and one more matrix."""
        if self.encoding is None and not self.first.shape:
            return self.first.tensor.read()
        kept = _indices_of(shard, self.shape, self.first.name)
        experts, rows, *rest = kept if self.is_stack else [np.zeros(1, int), *kept]
        rows, leading = self._stored_rows()[rows], (len(experts),) * self.is_stack
        if self.encoding is not None:
            return self._read_quantized(self.encoding, experts, rows, rest[0])
        if shard is None and not self.is_rearranged:
            return self.first.tensor.read()
        out: Array = aligned_empty((len(experts), len(rows), *map(len, rest)), self.first.tensor.numpy_dtype)
        for place, expert in enumerate(experts):
            _copy_rows(self.matrix(expert), rows, rest, out[place])
        return out.reshape(*leading, *out.shape[1:])

    def _stored_rows(self) -> Array:
        """Return each row's index in its stored matrix."""
        rows = np.arange(self.shape[self.is_stack])
        return np.concatenate([rows[0::2], rows[1::2]]) if self.is_interleaved else rows

    def _heights(self) -> list[int]:
        return (
            [value.shape[0] for value in self.members[0]] if self.is_listed else [self.shape[self.is_stack]]
        )

    def _read_quantized(
        self, encoding: Encoding, experts: Array, rows: Array, columns: Array
    ) -> QuantizedTensor:
        if encoding.order is not None and len(columns) < self.shape[-1]:
            raise ValueError(f"{self.first.parts['groups']} reorders the columns, so they cannot be split")
        down = _block_numbers(self._heights(), encoding.block[0])[rows]
        across = _block_numbers([self.shape[-1]], encoding.block[1])[columns]
        scheme = _scheme_for(encoding, down, across, columns, str(self))
        height, width = (size or len(kept) for size, kept in zip(scheme.block, (rows, columns), strict=True))
        down, across, per_byte = down[::height], across[::width], scheme.codes_per_byte

        shape = (len(experts), len(rows), len(columns))
        codes = np.empty(scheme.data_shape(shape), encoding.held_codes_dtype)
        scale = np.empty(scheme.scale_shape(shape), encoding.held_scale_dtype)
        has_extra = encoding.has_zero_point or scheme.extra == "tensor_scale"
        extra_columns = across if encoding.has_zero_point else np.zeros(1, int)
        extra = np.empty((len(experts), len(down), len(extra_columns)), np.float32) if has_extra else None
        for place, expert in enumerate(experts):
            values = self.matrix(expert)
            _copy_rows(values, rows, [columns[::per_byte] // per_byte], codes[place])
            scales = _joined_scales(values)
            scale[place] = scales.scale[_as_slice(down)][:, _as_slice(across)]
            if extra is not None and scales.extra is not None:
                extra[place] = scales.extra[_as_slice(down)][:, _as_slice(extra_columns)]

        if extra is not None and not encoding.has_zero_point and (extra == extra[:, :1]).all():
            extra = extra[:, :1].copy()
        scheme, scale = (scheme, scale) if has_extra else _coarsened(scheme, scale)
        whole = slice(None) if self.is_stack else 0
        named = {} if extra is None else {str(scheme.extra): extra[whole]}
        return QuantizedTensor(codes[whole], scale[whole], scheme, **named)

    def stored(self, content: Array | QuantizedTensor) -> dict[str, Array]:
        """Return the checkpoint's tensors, by name, for the whole weight. It is the inverse of `read`."""
        data = content.data if isinstance(content, QuantizedTensor) else content
        places = np.argsort(self._stored_rows())
        starts = np.cumsum([0, *self._heights()])
        arrays: dict[str, Array] = {}
        for expert, member in enumerate(self.members):
            lead: tuple[Any, ...] = (expert,) if self.is_listed else (slice(None),) * self.is_stack
            for value, start, stop in zip(member, starts, starts[1:], strict=False):
                rows = places[start:stop]
                piece = data[(*lead, _as_slice(rows))]
                if isinstance(content, QuantizedTensor):
                    arrays |= value.encode(piece, _scales_for(value, content, lead, rows))
                else:
                    arrays[value.name] = np.ascontiguousarray(
                        piece.swapaxes(1, 2) if self.is_transposed else piece
                    )
        return arrays


@dataclass(frozen=True)
class TransposedFp8(Weight):
    """A stack whose codes and block scales are stored as [E, K, N], as Qwen3-VL publishes them."""

    is_transposed: bool = True

    @staticmethod
    def can_read(weight: Weight) -> bool:
        parts = weight.first.parts.values()
        return weight.first.tensor.dtype == "F8_E4M3" and all(len(part.shape) == 3 for part in parts)

    @property
    def encoding(self) -> Encoding | None:
        return self._upright().encoding

    def with_data(self, arrays: Mapping[str, Array]) -> Weight:
        return replace(self, members=((self.first.with_data(arrays),),))

    def matrix(self, index: int) -> Sequence[Value]:
        arrays = {part.name: part.read().T for part in self.first.member(index).parts.values()}
        return [self._upright().member(index).with_data(arrays)]

    def stored(self, content: Array | QuantizedTensor) -> dict[str, Array]:
        arrays = Weight(((self._upright(),),), is_interleaved=self.is_interleaved).stored(content)
        return {name: np.ascontiguousarray(array.swapaxes(1, 2)) for name, array in arrays.items()}

    def _upright(self) -> Value:
        """Describe the stack as [E, N, K]. The result's tensors give only a layout, and cannot be read."""
        value = self.first
        assert value.encoding is not None
        parts = {role: replace(part, shape=_swapped(part.shape)) for role, part in value.parts.items()}
        encoding = replace(value.encoding, block=value.encoding.block[::-1])
        return Value(value.name, _swapped(value.shape), encoding, parts)


@dataclass(frozen=True, kw_only=True)
class SplitStack(Weight):
    """A stack of floats, seen as a Linear layer for each projection of each expert."""

    stack: Weight

    @classmethod
    def of(cls, stack: Weight) -> "SplitStack":
        """Split `gate_up_proj` into `0.gate_proj.weight`, `0.up_proj.weight`, `1.gate_proj.weight`..."""
        path, _, name = stack.first.name.rpartition(".")
        names = name.removesuffix("_proj").split("_")
        experts, rows, columns = stack.shape
        shape, tensor = (rows // len(names), columns), stack.first.tensor
        piece = replace(tensor, shape=shape, nbytes=tensor.nbytes // (experts * len(names)))
        members = tuple(
            tuple(
                Value(f"{path}.{expert}.{each}_proj.weight", shape, None, {"codes": piece}) for each in names
            )
            for expert in range(experts)
        )
        return cls(members, is_listed=True, stack=stack)

    def matrix(self, index: int) -> Sequence[Value]:
        (whole,), rows = self.stack.matrix(index), self.first.shape[0]
        return [
            replace(value, parts={"codes": whole.tensor.rows(place * rows, (place + 1) * rows)})
            for place, value in enumerate(self.members[index])
        ]


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], shape[2], shape[1]


def _copy_rows(values: Sequence[Value], rows: Array, other_axes: Sequence[Array], out: Array) -> None:
    """Read `rows` of the values' concatenation into `out`, keeping the given indices of the other axes."""
    top = 0
    for value in values:
        places = np.flatnonzero((rows >= top) & (rows < top + value.shape[0]))
        if len(places):
            wanted = rows[places] - top
            first = int(wanted.min())
            piece = value.read_rows(first, int(wanted.max()) + 1)
            for axis, kept in enumerate([wanted - first, *other_axes]):
                piece = piece[(*[slice(None)] * axis, _as_slice(kept))]
            out[_as_slice(places)] = piece
        top += value.shape[0]


def _joined_scales(values: Sequence[Value]) -> Scales:
    """Concatenate the values' scales, repeating each value's global scale for each of its rows."""
    each = [value.read_scales() for value in values]
    extras = [
        np.broadcast_to(extra, (len(scale), extra.shape[1])) for scale, extra in each if extra is not None
    ]
    return Scales(np.concatenate([scale for scale, _ in each]), np.concatenate(extras) if extras else None)


def _scales_for(value: Value, content: QuantizedTensor, lead: tuple[Any, ...], rows: Array) -> Scales:
    """Pick the scales to store for a value: those of the first element in each of its stored blocks."""
    assert value.encoding is not None
    (height, width), columns = content.scheme.block, np.arange(value.shape[-1])
    down = rows[:: value.encoding.block[0] or len(rows)] // (height or content.shape[-2])
    across = columns[:: value.encoding.block[1] or len(columns)] // (width or len(columns))

    def picked(grid: Array) -> Array:
        kept: Array = grid[lead][..., _as_slice(down), :][..., _as_slice(across)]
        return kept

    if content.tensor_scale is not None:
        by_row = np.broadcast_to(content.tensor_scale, (*content.shape[:-1], 1))[lead][..., rows, :]
        if (by_row != by_row[..., :1, :]).any():
            raise ValueError(f"{value.name} has several tensor scales, but its file format holds only one")
        return Scales(picked(content.scale), by_row[..., :1, :])
    return Scales(picked(content.scale), None if content.offset is None else picked(content.offset))


def _indices_of(shard: Shard | None, shape: tuple[int, ...], name: str) -> list[Array]:
    """Return, for each axis, the indices that a shard keeps."""
    shard = (None,) * len(shape) if shard is None else shard
    if len(shard) != len(shape):
        raise ValueError(f"the shard of {name} has {len(shard)} axes, but its shape is {list(shape)}")
    indices = []
    for runs, size in zip(shard, shape, strict=True):
        kept = np.arange(size) if runs is None else np.array([index for run in runs for index in run], int)
        if runs is not None and not (len(kept) and kept.min() >= 0 and kept.max() < size):
            raise ValueError(f"the shard {shard} of {name} is empty, or not within its shape {list(shape)}")
        indices.append(kept)
    return indices


def _as_slice(indices: Array) -> slice | Array:
    """Turn evenly spaced indices into a slice, so that indexing copies nothing."""
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if len(indices) and step > 0 and (np.diff(indices) == step).all():
        return slice(int(indices[0]), int(indices[-1]) + 1, step)
    return indices


def _block_numbers(lengths: Sequence[int], block: int | None) -> Array:
    """Number the block of each position along an axis that consists of pieces of these lengths."""
    numbers, count = [], 0
    for length in lengths:
        numbers.append(count + np.arange(length) // (block or length))
        count = numbers[-1][-1] + 1
    return np.concatenate(numbers)


def _scheme_for(encoding: Encoding, down: Array, across: Array, columns: Array, subject: str) -> Scheme:
    """Choose the coarsest scheme whose blocks straddle no stored ones, which `down` and `across` number."""
    per_byte = encoding.scheme.codes_per_byte
    if len(columns) % per_byte == 0 and _is_even(columns // per_byte, per_byte):
        for scheme in _candidates(encoding):
            if _is_even(down, scheme.block[0]) and _is_even(across, scheme.block[1]):
                return scheme
    raise ValueError(
        f"{subject} has blocks of width {encoding.block[1]}, or is cut within them; "
        f"they should begin at multiples of {_candidates(encoding)[-1].block[1]} columns"
    )


def _candidates(encoding: Encoding) -> list[Scheme]:
    family, (height, width) = encoding.scheme, encoding.block
    if family.scale is not float32:
        return [family]
    if encoding.block == (1, 32) and encoding.held_scale_dtype.itemsize == 1:
        return [SCHEMES["mxfp8"], REGROUPED["fp8-group16"]]
    schemes = [
        scheme
        for scheme in (SCHEMES | REGROUPED).values()
        if (scheme.element, scheme.scale) == (family.element, float32)
        and (scheme.extra == "offset" or not encoding.has_zero_point)
        # A small matrix fits any block, but should share the kernels of the model's larger ones.
        and (scheme.block[0] or np.inf) <= (height or np.inf)
        and (scheme.block[1] or np.inf) <= max(width or np.inf, GROUP_WIDTHS[-1])
    ]
    return sorted(schemes, key=lambda scheme: [-(size or np.inf) for size in scheme.block[::-1]])


def _is_even(numbers: Array, block: int | None) -> bool:
    """Whether `numbers` is constant within each block."""
    block = block or len(numbers)
    return bool((numbers == numbers[::block].repeat(block)[: len(numbers)]).all())


def _coarsened(scheme: Scheme, scale: Array) -> tuple[Scheme, Array]:
    """Join groups whose scales only repeat, as they do in files whose groups have to divide the rows."""
    while scheme.scale is float32 and scale.shape[-1] > 1 and scheme.block[1] not in (None, GROUP_WIDTHS[0]):
        if not (scale[..., 1::2] == scale[..., :-1:2]).all():
            break
        wider = f"{scheme.name.partition('group')[0]}group{2 * (scheme.block[1] or 0)}"
        scheme, scale = (SCHEMES | REGROUPED)[wider], np.ascontiguousarray(scale[..., ::2])
    return scheme, scale
