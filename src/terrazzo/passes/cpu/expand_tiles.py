"""The CPU's tile expander: it turns tile operations into loops over vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

from terrazzo.formats.dtypes import int32, int64
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.combiners import Fields
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import MAX_LANES
from terrazzo.lang.core.values import Value
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.memory import atomic
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.lang.ops.vectors import vector
from terrazzo.lang.ops.views import Access, Tensor
from terrazzo.layout import Layout
from terrazzo.passes.cpu.axes import AxisLoops, sort_runs
from terrazzo.passes.cpu.dot import expand_dot
from terrazzo.passes.cpu.prefetch import Prefetcher
from terrazzo.passes.cpu.storage import (
    Buffer,
    TileStorage,
    for_each_vector,
    leading_bits,
    value_weights,
)
from terrazzo.passes.layout import (
    LinearLayout,
    bitwise_onto,
    call_atom_at,
    onto_axis,
    without_axis,
)
from terrazzo.passes.rewriting import AccessOperands, TileExpander, atomic_attrs, atomic_inputs, tiles_of

# A load goes straight into a layout that keeps this many elements together.
_LEAST_RUN = 8


def _write_all(buffers: Sequence[Buffer], position: LinearLayout, fields: Fields) -> None:
    for buffer, values in zip(buffers, fields, strict=True):
        buffer.write(position, values)


class CpuExpander(TileExpander):
    """Turns tile operations into loops over vectors."""

    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function, target)
        self.storage, self.prefetcher = TileStorage(function, target), Prefetcher(function)
        self.constants = {op.result: op.attrs["value"] for op in function.body.walk() if op.name == "const"}

    def compute(self, op: Op) -> None:
        if op.result not in self.storage.fused:
            self.storage.store(op)

    def control(self, op: Op) -> None:
        """Copy the tiles that cross a jump into the buffers of the variables that receive them."""
        storage = self.storage
        for tile in tiles_of([op]):
            storage.buffers[tile], self.received[tile] = Buffer(tile.type), []
        pairs = zip(op.receivers, op.operands, strict=False)
        copies = {storage.buffers[to]: tile for to, tile in pairs if to.type.is_tile}
        copies = {buffer: tile for buffer, tile in copies.items() if storage.buffers.get(tile) is not buffer}
        readers = {}
        for buffer, tile in copies.items():
            readers[buffer] = partial(storage.read, tile)
            sources = [(storage.buffers[each], flag) for each, flag in storage.sources(tile).items()]
            if any(each in copies and not (each is buffer and is_in_place) for each, is_in_place in sources):
                # It would see a half-made update.
                readers[buffer] = partial(storage.fill(Buffer(tile.type), readers[buffer]).read)
        for buffer, read in readers.items():
            storage.fill(buffer, read)
        if op.receivers:
            op.operands = [var for var in op.operands if not var.type.is_tile]

    def row_major(self, tile: Var) -> Buffer:
        return Buffer(tile.type, bits_of(tile.type.size))

    def expand_print(self, op: Op) -> None:
        for number, tile in enumerate(op.operands):
            if tile.type.is_tile:
                copy = self.storage.fill(self.row_major(tile), partial(self.storage.read, tile))
                op.operands[number] = copy.memory.pointer.var
        self.keep(op)

    def expand_load_tile(self, op: Op) -> None:
        has_runs = leading_bits(value_weights(op.result.type)) >= len(bits_of(_LEAST_RUN))
        buffer, fill = (
            Buffer(op.result.type) if has_runs else self.row_major(op.result),
            Value(op.operands[1]),
        )
        self.prefetcher.note(op)
        self.access(op, lambda row, index, position: buffer.write(position, row.load(index, fill)))
        if buffer.weights != value_weights(op.result.type):
            buffer = self.storage.fill(Buffer(op.result.type), buffer.read)
        self.storage.buffers[op.result] = buffer

    def expand_store_tile(self, op: Op) -> None:
        def store(row: Tensor, index: Any, position: LinearLayout) -> None:
            row[index] = self.storage.read(op.operands[1], position)

        self.access(op, store)

    def expand_atomic_tile(self, op: Op) -> None:
        old = self.storage.buffers[op.result] = Buffer(op.result.type)

        def update(row: Tensor, index: Any, position: LinearLayout) -> None:
            values = [self.storage.read(op.operands[number], position) for number in atomic_inputs(op)]
            old.write(position, atomic(row, index, values, **atomic_attrs(op)))

        self.access(op, update, most_lanes=1)

    def value(self, var: Var) -> Any:
        """Return a scalar as a constant if it is one, or else as a traced value. A tile stays a `Var`."""
        return var if var.type.is_tile else self.constants.get(var, Value(var))

    def access(
        self, op: Op, transfer: Callable[[Tensor, Any, LinearLayout], None], most_lanes: int = MAX_LANES
    ) -> None:
        """Call `transfer(row, index, position)` for each vector. A tile inside its view needs no masks."""
        tile, *axes, first = AccessOperands.of(op)
        shape, pointer, origin = tile.type.shape, Value(op.operands[0]), self.value(first)
        indices, extents, strides = (list(map(self.value, each)) for each in axes)
        last = len(shape) - 1

        def index_at(axis: int, position: LinearLayout) -> Any:
            along = position.mapped(onto_axis(shape, axis))
            if isinstance(indices[axis], Var):
                picked = self.storage.read(
                    indices[axis], along if axis == last else LinearLayout(loops=along.loops)
                )
                return picked if axis == last else picked[0]
            start = indices[axis] + along.loop_offset()
            return lanes(start, 1 << len(position.values)) if axis == last else start

        def visit(masked: bool, position: LinearLayout) -> None:
            offset, extent = origin, extents[last]
            for axis in range(last):
                index = index_at(axis, position)
                offset += index * strides[axis]
                if masked:
                    extent = where((index >= 0) & (index < extents[axis]), extent, 0)
            row = Tensor(pointer, Layout((extent,), (strides[last],)), 0, Access(op.attrs["swizzle"], masked))
            transfer(row.shifted(offset), index_at(last, position), position)

        def run(masked: bool) -> None:
            lane_bits = min(self.storage.lane_bits, len(bits_of(min(shape[last], most_lanes))))
            for_each_vector(bits_of(tile.type.size), lane_bits, partial(visit, masked))

        if not op.attrs["checked"] or any(isinstance(index, Var) for index in indices):
            run(op.attrs["checked"])
        else:
            spans = zip(indices, extents, shape, strict=True)
            inside = reduce(and_, [(start >= 0) & (start <= extent - size) for start, extent, size in spans])
            branch(inside, partial(run, False), partial(run, True))

    def axis_loops(self, op: Op, weights: Sequence[int]) -> AxisLoops:
        def read(position: LinearLayout) -> Fields:
            return tuple(self.storage.read(tile, position) for tile in op.operands)

        return AxisLoops(op, weights, self.storage.lane_bits, read)

    def expand_reduce(self, op: Op) -> None:
        first = op.operands[0].type
        commutes = isinstance(op.attrs["combine"], str)
        loops = self.axis_loops(op, value_weights(first) if commutes else bits_of(first.size))

        def reduced(op: Op) -> list[Buffer]:
            buffers = [Buffer(op.result.type.with_dtype(tile.type.dtype)) for tile in op.operands]
            to_result = without_axis(first.shape, op.attrs["axis"])
            loops.reduce(lambda position, fields: _write_all(buffers, position.mapped(to_result), fields))
            return buffers

        if op.result.type.is_tile:
            self.storage.buffers[op.result] = self.jointly(op, reduced)
        else:
            self.replace(op, self.jointly(op, lambda op: loops.total(loops.vector))[0])

    def expand_scan(self, op: Op) -> None:
        def scanned(op: Op) -> list[Buffer]:
            buffers = [self.row_major(tile) for tile in op.operands]
            self.axis_loops(op, buffers[0].weights).scan(partial(_write_all, buffers))
            return buffers

        self.storage.buffers[op.result] = self.jointly(op, scanned)

    def expand_sort(self, op: Op) -> None:
        storage, type, axis = self.storage, op.result.type, op.attrs["axis"]
        weights = list(dict.fromkeys(axis_bits(type.shape, axis) + bits_of(type.size)))

        def sorted_copies(op: Op) -> list[Buffer]:
            copies = [
                storage.fill(Buffer(var.type, weights), partial(storage.read, var)) for var in op.operands
            ]
            width = min(type.size, 2 * self.target.vector_bytes // op.operands[0].type.dtype.itemsize)
            sort_runs([each.memory for each in copies], type.size, type.shape[axis], width)
            return copies

        storage.buffers[op.result] = self.jointly(op, sorted_copies)

    def expand_take(self, op: Op) -> None:
        (tile, indices), storage = op.operands, self.storage
        source = storage.buffers.get(tile)
        if source is None or source.weights != bits_of(tile.type.size):
            source = storage.fill(self.row_major(tile), partial(storage.read, tile))
        along = axis_bits(tile.type.shape, op.attrs["axis"])
        across = {bit: to for bit, to in bitwise_onto(op.result, tile).items() if to not in along}

        def read(position: LinearLayout) -> Any:
            start, place = position.mapped(across), position.mapped(bitwise_onto(op.result, indices))
            if not any(place.values):
                return source.read(start, storage.read(indices, place.distinct())[0].to(int64) * along[0])
            offsets = storage.read(indices, place) * along[0] + vector(start.offsets, int32)
            return source.memory.shifted(start.loop_offset())[offsets]

        storage.buffers[op.result] = storage.fill(Buffer(op.result.type), read)

    def expand_map_atom(self, op: Op) -> None:
        buffer = self.storage.buffers[op.result] = self.row_major(op.result)
        for_each_vector(
            buffer.weights,
            len(bits_of(op.attrs["call"].lanes[-1])),
            lambda position: buffer.write(position, call_atom_at(op, position, self.storage.read)),
        )

    def expand_dot(self, op: Op) -> None:
        expand_dot(op, self.storage, self.prefetcher.take())
