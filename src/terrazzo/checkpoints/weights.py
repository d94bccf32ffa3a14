"""One of a model's tensors, put together from a checkpoint's, and taken apart again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from terrazzo.checkpoints.encodings import Encoding
from terrazzo.checkpoints.regrouping import block_numbers, coarsened, scheme_for
from terrazzo.checkpoints.shares import Share, as_slice, indices_of
from terrazzo.checkpoints.tensors import Array
from terrazzo.checkpoints.values import Scales, Value
from terrazzo.host.alignment import aligned_empty
from terrazzo.ops import QuantizedTensor


@dataclass(frozen=True)
class Weight:
    """Each of `members` is one expert, as values whose rows follow each other: the gate's, then the up's.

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
        """Of all its tensors in the checkpoint."""
        return [part.name for value in self.values for part in value.parts.values()]

    @property
    def is_rearranged(self) -> bool:
        return self.is_listed or self.is_interleaved or self.is_transposed

    @property
    def encoding(self) -> Encoding | None:
        return self.first.encoding

    @property
    def shape(self) -> tuple[int, ...]:
        """As operators take it."""
        shape = self.first.shape
        if self.is_listed:
            return (len(self.members), sum(value.shape[0] for value in self.members[0]), *shape[1:])
        return (*shape[:-2], *shape[:-3:-1]) if self.is_transposed else shape

    @property
    def is_stack(self) -> bool:
        return self.is_listed or self.is_interleaved or len(self.first.shape) == 3

    def holding(self, arrays: Mapping[str, Array]) -> "Weight":
        """With other content, by the names of its tensors."""
        members = tuple(tuple(value.holding(arrays) for value in member) for member in self.members)
        return Weight(members, self.is_listed, self.is_interleaved, self.is_transposed)

    def matrix(self, index: int) -> Sequence[Value]:
        """What makes up one expert, or the whole if this is no stack."""
        if self.is_listed or not self.is_stack:
            return self.members[index]
        value = self.first.member(index)
        if self.is_transposed:
            flipped = replace(value.tensor, shape=value.shape[::-1])
            return [Value.plain(flipped.holding(value.tensor.read().T))]
        return [value]

    def read(self, share: Share | None = None) -> Array | QuantizedTensor:
        """Beyond the result, it takes the memory of one matrix."""
        if self.encoding is None and not self.first.shape:
            return self.first.tensor.read()
        kept = indices_of(share, self.shape, self.first.name)
        experts, rows, *rest = kept if self.is_stack else [np.zeros(1, int), *kept]
        rows, leading = self._stored_rows()[rows], (len(experts),) * self.is_stack
        if self.encoding is not None:
            return self._read_quantized(self.encoding, experts, rows, rest[0])
        if share is None and not self.is_rearranged:
            return self.first.tensor.read()
        out = aligned_empty((len(experts), len(rows), *map(len, rest)), self.first.tensor.numpy_dtype)
        for place, expert in enumerate(experts):
            _copy_rows(self.matrix(expert), rows, rest, out[place])
        return out.reshape(*leading, *out.shape[1:])

    def _stored_rows(self) -> Array:
        """Where each row lies in its stored matrix."""
        rows = np.arange(self.shape[self.is_stack])
        return np.concatenate([rows[0::2], rows[1::2]]) if self.is_interleaved else rows

    def _heights(self) -> list[int]:
        return (
            [value.shape[0] for value in self.members[0]] if self.is_listed else [self.shape[self.is_stack]]
        )

    def _read_quantized(
        self, encoding: Encoding, experts: Array, rows: Array, columns: Array
    ) -> QuantizedTensor:
        down = block_numbers(self._heights(), encoding.block[0])[rows]
        across = block_numbers([self.shape[-1]], encoding.block[1])[columns]
        scheme = scheme_for(encoding, down, across, columns, str(self))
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
            scale[place] = scales.scale[as_slice(down)][:, as_slice(across)]
            if extra is not None and scales.extra is not None:
                extra[place] = scales.extra[as_slice(down)][:, as_slice(extra_columns)]

        if extra is not None and not encoding.has_zero_point and (extra == extra[:, :1]).all():
            extra = extra[:, :1].copy()
        scheme, scale = (scheme, scale) if has_extra else coarsened(scheme, scale)
        whole = slice(None) if self.is_stack else 0
        named = {} if extra is None else {str(scheme.extra): extra[whole]}
        return QuantizedTensor(codes[whole], scale[whole], scheme, **named)

    def stored(self, content: Array | QuantizedTensor) -> dict[str, Array]:
        """The inverse of reading it whole: the checkpoint's tensors, by name."""
        data = content.data if isinstance(content, QuantizedTensor) else content
        places = np.argsort(self._stored_rows())
        starts = np.cumsum([0, *self._heights()])
        arrays: dict[str, Array] = {}
        for expert, member in enumerate(self.members):
            lead: tuple[Any, ...] = (expert,) if self.is_listed else (slice(None),) * self.is_stack
            for value, start, stop in zip(member, starts, starts[1:], strict=False):
                rows = places[start:stop]
                piece = data[(*lead, as_slice(rows))]
                if isinstance(content, QuantizedTensor):
                    arrays |= value.encode(piece, _scales_for(value, content, lead, rows))
                else:
                    arrays[value.name] = np.ascontiguousarray(
                        piece.swapaxes(1, 2) if self.is_transposed else piece
                    )
        return arrays


def _runs(values: Sequence[Value], rows: Array) -> Iterator[tuple[Value, Array, Array]]:
    """For each value that has any of these rows: their places among the rows, and within the value."""
    top = 0
    for value in values:
        places = np.flatnonzero((rows >= top) & (rows < top + value.shape[0]))
        if len(places):
            yield value, places, rows[places] - top
        top += value.shape[0]


def _copy_rows(values: Sequence[Value], rows: Array, other_axes: Sequence[Array], out: Array) -> None:
    for value, places, wanted in _runs(values, rows):
        first = int(wanted.min())
        piece = value.read_rows(first, int(wanted.max()) + 1)
        for axis, kept in enumerate([wanted - first, *other_axes]):
            piece = piece[(*[slice(None)] * axis, as_slice(kept))]
        out[as_slice(places)] = piece


def _joined_scales(values: Sequence[Value]) -> Scales:
    """The scales of the fused matrix. Each value's global scale is repeated for each of its rows."""
    each = [value.read_scales() for value in values]
    extras = [
        np.broadcast_to(extra, (len(scale), extra.shape[1])) for scale, extra in each if extra is not None
    ]
    return Scales(np.concatenate([scale for scale, _ in each]), np.concatenate(extras) if extras else None)


def _scales_for(value: Value, content: QuantizedTensor, lead: tuple[Any, ...], rows: Array) -> Scales:
    """Those of the first value in each of the stored blocks."""
    assert value.encoding is not None
    (height, width), columns = content.scheme.block, np.arange(value.shape[-1])
    down = rows[:: value.encoding.block[0] or len(rows)] // (height or content.shape[-2])
    across = columns[:: value.encoding.block[1] or len(columns)] // (width or len(columns))

    def picked(grid: Array) -> Array:
        kept: Array = grid[lead][..., as_slice(down), :][..., as_slice(across)]
        return kept

    if content.tensor_scale is not None:
        by_row = np.broadcast_to(content.tensor_scale, (*content.shape[:-1], 1))[lead][..., rows, :]
        if (by_row != by_row[..., :1, :]).any():
            raise ValueError(f"{value.name} has several tensor scales, but its file format holds only one")
        return Scales(picked(content.scale), by_row[..., :1, :])
    return Scales(picked(content.scale), None if content.offset is None else picked(content.offset))
