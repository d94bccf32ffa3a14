"""`LinearLayout`: which elements of a tile each thread's vector holds, and maps between related tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from terrazzo.ir.nodes import Op
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, mode_of, offsets_of, tile_layout, weights_of
from terrazzo.layout import Layout

# Maps the weight of each bit in one tile to its weight in another. A missing bit maps to 0.
BitMap = Mapping[int, int]
VIEWS = ("broadcast", "transpose", "reshape")


class LinearLayout(NamedTuple):
    """A vector of a tile's elements in each thread, as a linear map from index bits to row-major offsets.

    A bit's *weight* is what it adds to the offset when it is set, so a weight of 0 replicates elements.
    A GPU spreads a tile over thread bits; a CPU walks over it with loop counters instead.
    """

    threads: tuple[int, ...] = ()  # the weight of each bit of the thread index
    values: tuple[int, ...] = ()  # the weight of each bit of the index into the vector
    first: int = 0  # a constant offset
    loops: tuple[tuple[Any, tuple[int, ...]], ...] = ()  # each loop's counter, and the weights of its bits

    @classmethod
    def of(cls, layout: Layout | None) -> LinearLayout:
        """Convert the (thread, value) layout of a whole tile."""
        assert layout is not None
        return cls(tuple(weights_of(layout[0])), tuple(weights_of(layout[1])))

    @property
    def layout(self) -> Layout:
        return tile_layout([weight for weight in self.values if weight], self.threads)

    @property
    def offsets(self) -> list[int]:
        """The offsets of thread 0's elements, with every loop counter at 0."""
        return [self.first + offset for offset in offsets_of(self.values)]

    @property
    def key(self) -> object:
        """The weights without the loop counters, which are traced values and cannot be compared."""
        return *self[:3], tuple(weights for _, weights in self.loops)

    def loop_offset(self) -> Any:
        """Trace the offset that the loop counters add."""
        return sum(mode_of(weights)(counter) for counter, weights in self.loops if any(weights))

    def within(self, counter: Any, weights: Sequence[int]) -> LinearLayout:
        """Add a loop whose counter's bits have these weights."""
        return self._replace(loops=(*self.loops, (counter, tuple(weights))))

    def mapped(self, bits: BitMap) -> LinearLayout:
        """Locate the same elements in a related tile."""

        def translate(weights: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([bits.get(weight, 0) for weight in weights])

        first = sum(to for weight, to in bits.items() if self.first & weight)
        loops = tuple((counter, translate(weights)) for counter, weights in self.loops)
        return LinearLayout(translate(self.threads), translate(self.values), first, loops)

    def distinct(self) -> LinearLayout:
        """Drop the value bits that only replicate elements."""
        return self._replace(values=tuple(weight for weight in self.values if weight))

    def split(self, inner: Sequence[int]) -> list[LinearLayout]:
        """Split the vector into shorter ones, whose value bits are `inner`."""
        outer = [weight for weight in self.values if weight not in inner]
        firsts = (self.first + offset for offset in offsets_of(outer))
        return [LinearLayout(self.threads, tuple(inner), first, self.loops) for first in firsts]


def onto_axis(shape: Sequence[int], axis: int) -> BitMap:
    """Map a tile onto the 1-D tile along one of its axes."""
    return dict(zip(axis_bits(shape, axis), bits_of(shape[axis]), strict=True))


def without_axis(shape: Sequence[int], axis: int) -> BitMap:
    """Map a tile onto the result of reducing one of its axes."""
    kept = [bit for bit in bits_of(prod(shape)) if bit not in axis_bits(shape, axis)]
    return {bit: 1 << number for number, bit in enumerate(kept)}


def onto_source(view: Op) -> BitMap:
    """Map the result of a broadcast, transpose or reshape onto its operand."""
    source, result = view.operands[0].type.shape, view.result.type.shape
    if view.name == "reshape":
        return {bit: bit for bit in bits_of(prod(result))}
    bits: dict[int, int] = {}
    for axis, source_axis in enumerate(view.attrs.get("axes", range(len(result)))):
        bits.update(zip(axis_bits(result, axis), axis_bits(source, source_axis), strict=False))
    return bits
