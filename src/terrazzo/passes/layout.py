"""Tile layouts for CPUs and GPUs alike: `LinearLayout`, and the pass that gives every tile a layout.

Tiles joined by elementwise operations or by jumps form a group with one layout. A group takes the first of:
the layout that its author named, that of a dot's result, the machine's preferences in order, and the target's
default. Each choice spreads along the links between groups before the next is made. A conversion is
inserted wherever two layouts meet.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.values import Value
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, mode_of, offsets_of, tile_layout, weights_of
from terrazzo.layout import Layout
from terrazzo.passes.rewriting import atomic_inputs, cloned, count_conversion, tiles_of

# Maps the weight of each bit in one tile to its weight in another. A missing bit maps to 0.
BitMap = Mapping[int, int]
# As a key of a BitMap: a bit that counts as set in every element, so that the map can add a constant.
CONSTANT = 1 << 62
VIEWS = ("broadcast", "transpose", "reshape", "slice")
# A layout does not spread to a tile of which each thread would then hold more than this many elements anew.
_MAX_SPREAD_VALUES = 256


class Lossless(dict[int, int]):
    """A BitMap along which a layout spreads only if every thread bit has a place."""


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

        first = sum(to for weight, to in bits.items() if (self.first | CONSTANT) & weight)
        loops = tuple((counter, translate(weights)) for counter, weights in self.loops)
        return LinearLayout(translate(self.threads), translate(self.values), first, loops)

    def covering(self, size: int) -> LinearLayout:
        """Locate a whole tile of this size, by making value bits of the bits that are missing."""
        missing = [bit for bit in bits_of(size) if bit not in self.threads + self.values]
        return LinearLayout(self.threads, (*self.values, *missing))

    def nearest_first(self, bits: Sequence[int]) -> LinearLayout:
        """Reorder some bits among their places: the first ones into values, then lanes, then waves."""
        moves = dict(zip([bit for bit in self.values + self.threads if bit in bits], bits, strict=True))
        return self.mapped({bit: bit for bit in self.values + self.threads} | moves)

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


def bitwise_onto(tile: Var, other: Var, axes: Sequence[int] | None = None) -> dict[int, int]:
    """Map each axis of a tile onto the same axis of another, or onto `axes`, as far as that axis has bits."""
    shape, bits = tile.type.shape, dict[int, int]()
    for axis, other_axis in enumerate(axes or range(len(shape))):
        bits.update(zip(axis_bits(shape, axis), axis_bits(other.type.shape, other_axis), strict=False))
    return bits


def onto_source(view: Op) -> BitMap:
    """Map the result of one of the `VIEWS` onto its operand."""
    (source,), result = view.operands, view.result
    if view.name == "reshape":
        return {bit: bit for bit in bits_of(result.type.size)}
    bits = bitwise_onto(result, source, view.attrs.get("axes"))
    if view.name == "slice":
        axis = view.attrs["axis"]
        bits |= {bit: bits[bit] * view.attrs["step"] for bit in axis_bits(result.type.shape, axis)}
        bits[CONSTANT] = view.attrs["start"] * prod(source.type.shape[axis + 1 :])
    return bits


def onto_atom_operand(op: Op, number: int) -> BitMap:
    """Map the result of a `map_atom` onto the first element that each call takes of an operand."""
    lanes = op.attrs["call"].lanes
    return {bit * lanes[-1]: bit * lanes[number] for bit in bits_of(op.result.type.size // lanes[-1])}


def call_atom_at(op: Op, position: LinearLayout, read: Callable[[Var, LinearLayout], Any]) -> Value:
    """Trace the call of a `map_atom` that gives the elements at `position`."""
    call, copies = op.attrs["call"], {}
    for number, (param, tile) in enumerate(zip(call.block.params, op.operands, strict=True)):
        first = position.mapped(onto_atom_operand(op, number))
        copies[param] = read(tile, first._replace(values=tuple(bits_of(param.type.size)))).var
    *ops, end = (cloned(each, copies) for each in call.block.ops)
    current().block.ops += ops
    return Value(end.operands[0])


def _followed(layout: LinearLayout, bits: BitMap, size: int) -> Layout | None:
    """Return the layout that a link gives its follower, if that is one worth having."""
    mapped = layout.mapped(bits).distinct()
    whole = mapped.covering(size)
    is_lossy = isinstance(bits, Lossless) and mapped.threads.count(0) > layout.threads.count(0)
    is_crowded = whole.values != mapped.values and 1 << len(whole.values) > _MAX_SPREAD_VALUES
    return None if is_lossy or is_crowded else whole.layout


def partners(op: Op) -> Iterator[tuple[int, Var]]:
    """Yield the number of each operand that must share a layout with another tile, and that tile."""
    if op.name == "atomic_tile":
        return ((number, op.result) for number in atomic_inputs(op))
    keeps_layout = SPECS[op.name].is_elementwise or op.name in ("scan", "sort")
    others = [op.result] * len(op.operands) if keeps_layout else op.receivers
    return ((number, partner) for number, partner in enumerate(others) if partner.type.is_tile)


class _Groups:
    """Union-find over tiles, in which a group has at most one layout."""

    def __init__(self, tiles: list[Var]) -> None:
        self.parents = {tile: tile for tile in tiles}
        self.layouts = {tile: tile.type.layout for tile in tiles}

    def root(self, tile: Var) -> Var:
        while self.parents[tile] is not tile:
            self.parents[tile] = self.parents[self.parents[tile]]
            tile = self.parents[tile]
        return tile

    def layout(self, tile: Var) -> Layout | None:
        return self.layouts[self.root(tile)]

    def suggest(self, tile: Var, layout: Layout | None) -> None:
        root = self.root(tile)
        if self.layouts[root] is None:
            self.layouts[root] = layout

    def join(self, a: Var, b: Var) -> None:
        a, b = self.root(a), self.root(b)
        if len({self.layouts[a], self.layouts[b]} - {None}) < 2:
            self.suggest(a, self.layouts[b])
            self.parents[b] = a


class LayoutAssignment(ABC):
    """The algorithm for one function. A subclass gives the preferences and demands of a kind of machine."""

    # Whether a tile is converted once, where it is defined, or just before each use.
    hoists_conversions = False

    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target = function, target
        self.ops = list(function.body.walk())
        self.dots = [op for op in self.ops if op.name == "dot"]
        self.rematerialized = self.find_rematerialized()
        self.tiles = [tile for tile in tiles_of(self.ops) if tile not in self.rematerialized]
        self.groups = _Groups(self.tiles)
        self._followers: defaultdict[Var, list[tuple[Var, BitMap]]] = defaultdict(list)
        # By the tile that they follow, or by the operation that they precede.
        self._conversions: defaultdict[Var | Op, list[Op]] = defaultdict(list)

    @abstractmethod
    def result_layout(self, dot: Op) -> Layout:
        """Return the layout in which a dot's atoms leave its result."""

    @abstractmethod
    def preferences(self) -> Iterator[tuple[Var, Layout]]:
        """Yield tiles with layouts that suit them, strongest first. Each takes effect as it is yielded."""

    @abstractmethod
    def demands(self, op: Op) -> dict[int, Layout]:
        """Return the layouts in which an operation needs its operands, by their numbers."""

    def links(self) -> Iterator[tuple[Var, Var, BitMap]]:
        """Yield (tile, follower, map between them) wherever one tile's layout implies another's."""
        return iter(())

    def find_rematerialized(self) -> set[Var]:
        """Return the tiles that get no layout, because each reader computes the elements that it needs."""
        return set()

    def run(self) -> None:
        """Rewrite the function in place, and report the number of conversions inserted."""
        for dot in self.dots:
            self.groups.suggest(dot.result, self.result_layout(dot))
        for op in self.ops:
            for number, partner in partners(op):
                if op.operands[number] not in self.rematerialized:
                    self.groups.join(partner, op.operands[number])
        for source, follower, bits in self.links():
            if self.rematerialized.isdisjoint((source, follower)):
                self._followers[self.groups.root(source)].append((follower, bits))
        for tile in self.tiles:
            self._spread(tile)
        for tile, layout in self.preferences():
            self._suggest(tile, layout)
        for tile in sorted(self.tiles, key=lambda tile: -tile.type.size):
            self._suggest(tile, self.target.tile_layout(tile.type.shape))
        for tile in self.tiles:
            tile.type = tile.type.with_layout(self.groups.layout(tile))

        for op in self.ops:
            for number, partner in partners(op):
                if partner.type.layout is not None and op.operands[number] not in self.rematerialized:
                    self._convert(op, number, partner.type.layout)
            for number, layout in self.demands(op).items():
                self._convert(op, number, layout)
        self._insert_conversions(self.function.body)
        if not self.target.is_gpu:  # there the expander counts those that cross threads
            for op in (each for planned in self._conversions.values() for each in planned):
                count_conversion(self.function, op.result, op.location, "reordered")

    def _suggest(self, tile: Var, layout: Layout) -> None:
        if tile not in self.rematerialized and self.groups.layout(tile) is None:
            self.groups.suggest(tile, layout)
            self._spread(tile)

    def _spread(self, tile: Var) -> None:
        pending = [tile] if self.groups.layout(tile) is not None else []
        while pending:
            source = pending.pop()
            for follower, bits in self._followers[self.groups.root(source)]:
                if self.groups.layout(follower) is None:
                    layout = _followed(LinearLayout.of(self.groups.layout(source)), bits, follower.type.size)
                    if layout is not None:
                        self.groups.suggest(follower, layout)
                        pending.append(follower)

    def _convert(self, op: Op, number: int, layout: Layout) -> None:
        tile = op.operands[number]
        if tile.type.layout == layout:
            return
        planned = self._conversions[tile if self.hoists_conversions else op]
        reusable = planned if self.hoists_conversions else ()
        conversion = next((each for each in reusable if each.result.type.layout == layout), None)
        if conversion is None:
            conversion = Op("convert", [tile], [Var(tile.type.with_layout(layout))], location=op.location)
            planned.append(conversion)
        op.operands[number] = conversion.result

    def _insert_conversions(self, block: Block) -> None:
        def after(tiles: list[Var]) -> list[Op]:
            return [each for tile in tiles for each in self._conversions.get(tile, ())]

        ops, block.ops = block.ops, after(block.params)
        for op in ops:
            for hoisted in after(op.results):  # its user's line may be in a loop that it is not in
                hoisted.location = op.location
            block.ops += [*self._conversions.get(op, ()), op, *after(op.results)]
            for inner in op.blocks:
                self._insert_conversions(inner)
