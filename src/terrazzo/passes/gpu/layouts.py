"""Layout preferences on a GPU.

In order: a dot's accumulator and scales, a scan across rows, a coalesced load from global memory, a dot's
operands, a coalesced store. A pipelined load comes last, since only shared memory sees its layout.
Choices spread through broadcasts, transposes, reshapes and reductions. Cheap tiles that are computed
from indices and scalars alone are rematerialized by each reader.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import Type
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, coalesced_layout
from terrazzo.layout import Layout
from terrazzo.passes.gpu.analysis import KnownValues
from terrazzo.passes.gpu.atomics import is_packed
from terrazzo.passes.gpu.dataflow import (
    dot_operand_sources,
    operand_work,
    shared_itemsize,
    uses_matrix_unit,
    wants_whole_rows,
)
from terrazzo.passes.gpu.dot import A, C, DotPlan, use_larger_atoms
from terrazzo.passes.gpu.placement import Transfer
from terrazzo.passes.gpu.scans import depends_on_order, fit_to_scan
from terrazzo.passes.gpu.slices import forward_links, register_bits
from terrazzo.passes.gpu.staging import readers_of, transposing
from terrazzo.passes.gpu.tile_access import contiguous_axis
from terrazzo.passes.layout import (
    VIEWS,
    BitMap,
    LayoutAssignment,
    LinearLayout,
    bitwise_onto,
    onto_atom_operand,
    onto_axis,
    onto_source,
    without_axis,
)
from terrazzo.passes.rewriting import AccessOperands
from terrazzo.passes.warpgroups.dot import WarpgroupPlan
from terrazzo.passes.warps.tensor_memory import loaded_layout

# A tile that takes more operations than this to compute is kept in registers, not rematerialized.
_MAX_RECOMPUTED = 24
# Rows this long load as well in any order, so a scan across them may give each thread adjacent ones.
_SECTOR_BYTES = 64


class GpuLayouts(LayoutAssignment):
    hoists_conversions = True  # a conversion goes through shared memory, so it should stay out of loops

    def __init__(self, function: Function, target: Target, *, is_plain: bool) -> None:
        super().__init__(function, target)
        self.known = KnownValues(function)
        self.held = register_bits(self.ops, self.links(), self.rematerialized, target.threads)
        rows_first = wants_whole_rows(self.ops)
        if is_plain:
            use_larger_atoms(list(filter(uses_matrix_unit, self.dots)), target, rows_first=rows_first)
        for dot in self.dots:
            held, work = self.held[dot.result], operand_work(dot, self.ops) if is_plain else (1, 1)
            if "warpgroup" in dot.attrs:
                dot.attrs["plan"] = WarpgroupPlan.for_dot(dot, target, held)
                continue
            load = target.operand_load(shared_itemsize(dot, self.ops))
            run = load.adjacent_values if load else None
            dot.attrs["plan"] = DotPlan.of(dot, target, rows_first=rows_first, held=held, work=work, run=run)
        for op in self.ops:
            if op.name == "atomic_tile" and is_packed(op):  # worth a conversion: single halves need a loop
                self.groups.suggest(op.result, self._coalesced(op))
            elif op.name == "tensor_read":
                op.attrs["position"] = loaded_layout(op, target, self.held[op.result])
                self.groups.suggest(op.result, op.attrs["position"].layout)
        self.loads = [
            op for op in self.ops if op.name == "load_tile" and op.operands[0].type.space == "global"
        ]
        operands = dot_operand_sources(self.ops) if is_plain else set()
        # The loads that take the layout of a dot's operand, where that is not too wasteful.
        self.direct = [
            op
            for op in self.loads
            if op.result in operands
            and "buffer" not in op.attrs
            and not any(var.type.is_tile for var in op.operands)
        ]

    def run(self) -> None:
        super().run()
        blocks = {op: block for each in self.ops for block in each.blocks for op in block.ops}
        for load in self.direct:
            coalesced = load.result.type.with_layout(self._coalesced(load))
            if self._instructions(load, load.result.type) > 2 * self._instructions(load, coalesced) + 2:
                convert = Op("convert", [Var(coalesced)], load.results, location=load.location)
                load.results, ops = list(convert.operands), blocks.get(load, self.function.body).ops
                ops.insert(ops.index(load) + 1, convert)

    def _along(self, access: Op) -> list[int]:
        """Return the bits of an access's tile along which memory is contiguous."""
        axis = contiguous_axis(access, self.known)
        return [] if axis is None else axis_bits(AccessOperands.of(access).tile.type.shape, axis)

    def _instructions(self, load: Op, type: Type) -> int:
        position = LinearLayout.of(type.layout)
        run = Transfer.of(self.target, position, self._along(load), type.dtype, reads=False)
        return 1 << len(position.values) - len(run.held.values)

    def find_rematerialized(self) -> set[Var]:
        costs: dict[Var, int] = {}
        for op in self.ops:
            is_plain = op.name in ("const", "iota", *VIEWS) or SPECS[op.name].is_elementwise
            if is_plain and op.result.type.is_tile and op.result.type.layout is None:
                cost = 1 + sum(costs.get(var, _MAX_RECOMPUTED) for var in op.operands if var.type.is_tile)
                if cost <= _MAX_RECOMPUTED:
                    costs[op.result] = cost
        return {*costs, *(op.result for op in self.ops if op.name == "shared_matrix")}

    def result_layout(self, dot: Op) -> Layout:
        plan: DotPlan = dot.attrs["plan"]
        return plan.whole(C).layout

    def links(self) -> Iterator[tuple[Var, Var, BitMap]]:
        for op in self.ops:
            for number, tile, bits in _views(op):
                yield tile, op.operands[number], bits
                if tile.type.size == op.operands[number].type.size and (
                    op.name in VIEWS or len(tile.type.shape) == 1
                ):
                    yield op.operands[number], tile, {to: weight for weight, to in bits.items()}
            yield from forward_links(op)
            for tile in op.operands if op.name == "reduce" else ():
                same = {bit: bit for bit in bits_of(tile.type.size)}
                yield from ((tile, other, same) for other in op.operands if other is not tile)
                if op.result.type.is_tile:
                    yield tile, op.result, without_axis(tile.type.shape, op.attrs["axis"])

    def preferences(self) -> Iterator[tuple[Var, Layout]]:
        for dot in self.dots:
            yield from ((dot.operands[n], layout) for n, layout in _dot_layouts(dot).items() if n >= C)
        for op in filter(depends_on_order, self.ops):
            for tile in op.operands if op.name == "reduce" else [op.result]:
                shape, size = tile.type.shape, tile.type.dtype.itemsize
                if (along := axis_bits(shape, op.attrs["axis"])) and along[0] * size >= _SECTOR_BYTES:
                    lanes = self.target.vector_bytes // size
                    rows = coalesced_layout(shape, self.target.threads, lanes, held=self.held[tile])
                    yield tile, LinearLayout.of(rows).nearest_first(along).layout
        loads = [op for op in self.loads if op not in self.direct and "buffer" not in op.attrs]
        for op in sorted(loads, key=lambda op: -op.result.type.size):
            yield op.result, self._coalesced(op)
        for dot in self.dots:
            if dot.operands[A] not in self.rematerialized and (held := self.groups.layout(dot.operands[A])):
                dot.attrs["plan"] = dot.attrs["plan"].matching(LinearLayout.of(held))
            yield from ((dot.operands[n], layout) for n, layout in _dot_layouts(dot).items() if n < C)
        for op in self.ops:
            if op.name in ("store_tile", "atomic_tile"):
                yield AccessOperands.of(op).tile, self._coalesced(op)
        for tile in sorted(filter(self.held.get, self.tiles), key=lambda tile: -tile.type.size):
            lanes = self.target.vector_bytes // tile.type.dtype.itemsize
            yield tile, coalesced_layout(tile.type.shape, self.target.threads, lanes, held=self.held[tile])
        readers = readers_of(self.ops)
        for load in (each for each in self.loads if "buffer" in each.attrs):
            reads = [] if "atom" in load.attrs else readers[load.attrs["buffer"]]
            yield load.result, self._staged(load, reads).layout
        for op in (each for each in self.ops if each.name == "stage_write" and "arrangement" in each.attrs):
            type, first = op.operands[1].type, op.attrs["arrangement"].adjacent[0]
            axis = next(axis for axis in range(len(type.shape)) if first in axis_bits(type.shape, axis))
            lanes = self.target.vector_bytes // type.dtype.itemsize
            yield op.operands[1], coalesced_layout(type.shape, self.target.threads, lanes, axis)

    def _staged(self, load: Op, reads: list[Op]) -> LinearLayout:
        """Choose how threads hold a tile on its way to shared memory, to suit a read that cannot be wide."""
        layout, along, dtype = (
            LinearLayout.of(self._coalesced(load)),
            self._along(load),
            load.result.type.dtype,
        )
        for reader in map(LinearLayout.of, filter(None, (self.groups.layout(each.result) for each in reads))):
            if not Transfer.of(self.target, reader, along, dtype, reads=True).held.values:
                return transposing(layout, along, reader, dtype.itemsize)
        return layout

    def demands(self, op: Op) -> dict[int, Layout]:
        held = [var for var in op.operands if var not in self.rematerialized]
        if op.name in ("reduce", "scan") and held:
            common = LinearLayout.of(held[0].type.layout)
            common = fit_to_scan(common, op, self.target) if depends_on_order(op) else common
            return {n: common.layout for n, var in enumerate(op.operands) if var in held}
        # A rematerialized tile is given a layout only where the operation implies none.
        given = {}
        for number in _taken_in_any_layout(op):
            if (tile := op.operands[number]) in self.rematerialized:
                default = self.target.tile_layout(tile.type.shape)
                given[number] = self._stored(op) if op.name == "store_tile" else default
        implied = _dot_layouts(op) if op.name == "dot" else {}
        for number, tile, bits in _views(op):
            # The indices of a store follow its value, which is operand 1.
            if (layout := given.get(1, tile.type.layout)) is not None:
                implied[number] = (
                    LinearLayout.of(layout).mapped(bits).covering(op.operands[number].type.size).layout
                )
        return given | {n: each for n, each in implied.items() if op.operands[n] not in self.rematerialized}

    def _stored(self, store: Op) -> Layout:
        """Lay out a rematerialized tile for its store. That of a scatter follows its indices."""
        tile, (index, *_), *_ = AccessOperands.of(store)
        follows = index.type.shape == tile.type.shape and index not in self.rematerialized
        return index.type.layout if follows and index.type.layout is not None else self._coalesced(store)

    def _coalesced(self, access: Op) -> Layout:
        tile, axis = AccessOperands.of(access).tile, contiguous_axis(access, self.known)
        lanes = 1 if axis is None else self.target.vector_bytes // tile.type.dtype.itemsize
        if access.name == "atomic_tile":
            lanes = min(lanes, 2 if is_packed(access) else 1)
        axis = -1 if axis is None else axis
        return coalesced_layout(tile.type.shape, self.target.threads, lanes, axis, self.held[tile])


def _dot_layouts(dot: Op) -> dict[int, Layout]:
    return {number: each.layout for number, each in dot.attrs["plan"].demands(dot).items()}


def _views(op: Op) -> Iterator[tuple[int, Var, BitMap]]:
    """Yield each operand whose layout follows from another tile's: its number, that tile, and the map."""
    if op.name in VIEWS and op.operands[0].type.is_tile:
        yield 0, op.result, onto_source(op)
    elif op.name == "map_atom":
        yield from ((n, op.result, onto_atom_operand(op, n)) for n in range(len(op.operands)))
    elif op.name == "take":
        yield 1, op.result, bitwise_onto(op.result, op.operands[1])
    elif op.name.endswith("_tile"):
        tile, starts, *_ = AccessOperands.of(op)
        for axis, index in enumerate(starts):
            if index.type.is_tile:
                yield 2 + 3 * axis, tile, onto_axis(tile.type.shape, axis)


def _taken_in_any_layout(op: Op) -> Sequence[int]:
    """Return the numbers of the operands that need a layout, though any will do."""
    if op.name == "dot":
        return range(C) if op.attrs["atom"].threads == 1 else ()
    if op.name == "print":
        return range(len(op.operands))
    return {"store_tile": [1], "stage_write": [1], "reduce": [0], "take": [0]}.get(op.name, ())
