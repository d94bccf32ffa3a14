"""Gives tiles their layouts, and converts between layouts where two meet.

A group of tiles takes the first of: the layout that its author named, that of a matrix product's result,
the best for loading it from global memory, that of a product's operand, the best for storing it, the default.
Each choice spreads through broadcasts, transposes, reshapes and reductions before the next is made.
Tiles that are computed from indices and scalars alone get no layout: each reader computes what it needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.tile_layouts import coalesced_layout
from terrazzo.layout import Layout
from terrazzo.passes.gpu.dot_plan import A, C, DotPlan
from terrazzo.passes.gpu.known_values import KnownValues
from terrazzo.passes.gpu.positions import VIEWS, BitMap, Position, onto_axis, onto_source, without_axis
from terrazzo.passes.gpu.tile_access import contiguous_axis
from terrazzo.passes.layout_groups import Groups, partners, tiles_of

# A tile that takes more operations than this to compute is kept, not computed again for each reader.
_MAX_RECOMPUTED = 24


def _computed_tiles(ops: list[Op]) -> set[Var]:
    costs: dict[Var, int] = {}
    for op in ops:
        is_plain = op.name in ("const", "iota", *VIEWS) or SPECS[op.name].is_elementwise
        if is_plain and op.result.type.is_tile and op.result.type.layout is None:
            cost = 1 + sum(costs.get(var, _MAX_RECOMPUTED) for var in op.operands if var.type.is_tile)
            if cost <= _MAX_RECOMPUTED:
                costs[op.result] = cost
    return set(costs)


def _wants_whole_rows(ops: list[Op]) -> bool:
    """Whether the result of a product is reduced, or is the first operand of another."""
    results: set[Var] = set()
    for op in ops:
        if op.name in ("dot", "reduce") and op.operands[0] in results:
            return True
        if op.name == "dot" or (SPECS[op.name].is_elementwise and not results.isdisjoint(op.operands)):
            results.add(op.result)
    return False


def _views(op: Op) -> Iterator[tuple[int, Var, BitMap]]:
    """For each operand whose layout follows from another tile's: its position, that tile, and how."""
    if op.name in VIEWS and op.operands[0].type.is_tile:
        yield 0, op.result, onto_source(op)
    elif op.name in ("load_tile", "store_tile"):
        tile = op.result if op.results else op.operands[1]
        for axis, index in enumerate(op.operands[2:-1:3]):
            if index.type.is_tile:
                yield 2 + 3 * axis, tile, onto_axis(tile.type.shape, axis)


def _taken_in_any_layout(op: Op) -> Sequence[int]:
    """The operands that need some layout, though the operation does not say which."""
    if op.name == "dot":
        return range(C) if op.attrs["atom"].threads == 1 else ()
    return {"store_tile": [1], "reduce": [0], "print": range(len(op.operands))}.get(op.name, ())


def _mapped(layout: Layout | None, bits: BitMap) -> Layout:
    return Position.of(layout).mapped(bits).layout


class _Assignment:
    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target, self.known = function, target, KnownValues(function)
        self.ops = list(function.body.walk())
        self.computed = _computed_tiles(self.ops)
        self.tiles = [tile for tile in tiles_of(self.ops) if tile not in self.computed]
        self.groups = Groups(self.tiles)
        self.links: defaultdict[Var, list[tuple[Var, BitMap]]] = defaultdict(list)
        self.converted: dict[tuple[Var, Layout], Var] = {}
        self.conversions: defaultdict[Var, list[Op]] = defaultdict(list)

    def choose(self) -> None:
        dots, rows_first = [op for op in self.ops if op.name == "dot"], _wants_whole_rows(self.ops)
        for dot in dots:
            dot.attrs["plan"] = DotPlan.of(dot, self.target, rows_first=rows_first)
            self.groups.suggest(dot.result, dot.attrs["plan"].whole(C).layout)
        for op in self.ops:
            for position, partner in partners(op):
                if op.operands[position] not in self.computed:
                    self.groups.join(partner, op.operands[position])
        self.link()
        for tile in self.tiles:
            self.spread(tile)
        for dot in dots:
            self.demand(dot, range(C, len(dot.operands)))
        loads = [op for op in self.ops if op.name == "load_tile" and op.operands[0].type.space == "global"]
        for op in sorted(loads, key=lambda op: -op.result.type.size):
            self.suggest(op.result, self.coalesced(op, op.result))
        for dot in dots:
            if dot.operands[A] not in self.computed and (layout := self.groups.layout(dot.operands[A])):
                dot.attrs["plan"] = dot.attrs["plan"].matching(Position.of(layout))
            self.demand(dot, range(C))
        for op in self.ops:
            if op.name == "store_tile":
                self.suggest(op.operands[1], self.coalesced(op, op.operands[1]))
        for tile in sorted(self.tiles, key=lambda tile: -tile.type.size):
            self.suggest(tile, self.target.tile_layout(tile.type.shape))
        for tile in self.tiles:
            tile.type = tile.type.with_layout(self.groups.layout(tile))

    def coalesced(self, access: Op, tile: Var) -> Layout:
        axis, lanes = (
            contiguous_axis(access, self.known),
            self.target.vector_bytes // tile.type.dtype.itemsize,
        )
        return coalesced_layout(
            tile.type.shape, self.target.threads, 1 if axis is None else lanes, -1 if axis is None else axis
        )

    def demand(self, dot: Op, positions: range) -> None:
        for position, wanted in dot.attrs["plan"].demands(dot).items():
            if position in positions:
                self.suggest(dot.operands[position], wanted.layout)

    def link(self) -> None:
        def add(source: Var, follower: Var, bits: BitMap) -> None:
            if self.computed.isdisjoint((source, follower)):
                self.links[self.groups.root(source)].append((follower, bits))

        for op in self.ops:
            for position, tile, bits in _views(op):
                add(tile, op.operands[position], bits)
                if op.name in VIEWS and tile.type.size == op.operands[0].type.size:
                    add(op.operands[0], tile, {to: weight for weight, to in bits.items()})
            if op.name == "reduce" and op.result.type.is_tile:
                add(op.operands[0], op.result, without_axis(op.operands[0].type.shape, op.attrs["axis"]))

    def suggest(self, tile: Var, layout: Layout) -> None:
        if tile not in self.computed and self.groups.layout(tile) is None:
            self.groups.suggest(tile, layout)
            self.spread(tile)

    def spread(self, tile: Var) -> None:
        pending = [tile] if self.groups.layout(tile) is not None else []
        while pending:
            source = pending.pop()
            for follower, bits in self.links[self.groups.root(source)]:
                if self.groups.layout(follower) is None:
                    self.groups.suggest(follower, _mapped(self.groups.layout(source), bits))
                    pending.append(follower)

    def convert(self, op: Op, position: int, layout: Layout) -> None:
        """A tile is converted where it is made: once, however many loops lie between there and here."""
        tile = op.operands[position]
        if tile.type.layout == layout:
            return
        if (tile, layout) not in self.converted:
            result = self.converted[tile, layout] = Var(tile.type.with_layout(layout))
            self.conversions[tile].append(Op("convert", [tile], [result], location=op.location))
        op.operands[position] = self.converted[tile, layout]

    def add_conversions(self) -> None:
        for op in self.ops:
            for position in _taken_in_any_layout(op):
                if (tile := op.operands[position]) in self.computed:
                    is_store = op.name == "store_tile"
                    layout = (
                        self.coalesced(op, tile) if is_store else self.target.tile_layout(tile.type.shape)
                    )
                    self.convert(op, position, layout)
            wanted = {position: partner.type.layout for position, partner in partners(op)}
            if op.name == "dot":
                wanted = {n: each.layout for n, each in op.attrs["plan"].demands(op).items()}
            for position, tile, bits in _views(op):
                if tile not in self.computed:
                    wanted[position] = _mapped(tile.type.layout, bits)
            for position, needed in wanted.items():
                if needed is not None and op.operands[position] not in self.computed:
                    self.convert(op, position, needed)
        self.place(self.function.body)

    def place(self, block: Block) -> None:
        ops, block.ops = block.ops, [each for var in block.params for each in self.conversions[var]]
        for op in ops:
            block.ops += [op, *(each for var in op.results for each in self.conversions[var])]
            for inner in op.blocks:
                self.place(inner)


def assign_layouts(function: Function, target: Target) -> None:
    assignment = _Assignment(function, target)
    assignment.choose()
    assignment.add_conversions()
