"""Which elements of a tile each thread holds, and how that carries over to related tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import int32
from terrazzo.ir.nodes import Op
from terrazzo.lang.ops.grid import thread_id
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, mode_of, offsets_of, tile_layout, weights_of
from terrazzo.layout import Layout

# From the weight of each bit in one tile to its weight in another. A bit that it lacks is dropped.
BitMap = Mapping[int, int]
VIEWS = ("broadcast", "transpose", "reshape")


class Position(NamedTuple):
    """A vector in each thread: the weights of the thread's bits and of the lane's, and a first offset."""

    threads: tuple[int, ...]
    values: tuple[int, ...]
    first: int = 0

    @classmethod
    def of(cls, layout: Layout | None) -> Position:
        assert layout is not None
        return cls(tuple(weights_of(layout[0])), tuple(weights_of(layout[1])))

    @property
    def layout(self) -> Layout:
        return tile_layout([weight for weight in self.values if weight], self.threads)

    @property
    def offsets(self) -> list[int]:
        """Of thread 0's elements."""
        return [self.first + offset for offset in offsets_of(self.values)]

    def mapped(self, bits: BitMap) -> Position:
        threads, values = (tuple(bits.get(weight, 0) for weight in mode) for mode in self[:2])
        return Position(threads, values, sum(to for weight, to in bits.items() if self.first & weight))

    def distinct(self) -> Position:
        """Without the lanes that repeat others."""
        return self._replace(values=tuple(weight for weight in self.values if weight))

    def split(self, inner: Sequence[int]) -> list[Position]:
        """The shorter vectors that have only these of its lanes' bits."""
        outer = [weight for weight in self.values if weight not in inner]
        return [Position(self.threads, tuple(inner), self.first + offset) for offset in offsets_of(outer)]


def thread_offset(weights: Sequence[int]) -> Any:
    """What this thread's bits add up to, as an int32, or the constant 0."""
    return mode_of(weights)(thread_id().to(int32)) if any(weights) else 0


def is_first_copy(weights: Sequence[int]) -> Any:
    """Of the threads that hold the same elements, whether this is the first."""
    repeats = sum(1 << bit for bit, weight in enumerate(weights) if not weight)
    return thread_id() & repeats == 0 if repeats else True


def onto_axis(shape: Sequence[int], axis: int) -> BitMap:
    """From a tile to the 1-D tile along one of its axes."""
    return dict(zip(axis_bits(shape, axis), bits_of(shape[axis]), strict=True))


def without_axis(shape: Sequence[int], axis: int) -> BitMap:
    kept = [bit for bit in bits_of(prod(shape)) if bit not in axis_bits(shape, axis)]
    return {bit: 1 << number for number, bit in enumerate(kept)}


def onto_source(view: Op) -> BitMap:
    """From the result of a broadcast, transpose or reshape to its operand."""
    source, result = view.operands[0].type.shape, view.result.type.shape
    if view.name == "reshape":
        return {bit: bit for bit in bits_of(prod(result))}
    bits: dict[int, int] = {}
    for axis, source_axis in enumerate(view.attrs.get("axes", range(len(result)))):
        bits.update(zip(axis_bits(result, axis), axis_bits(source, source_axis), strict=False))
    return bits
