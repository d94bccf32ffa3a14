"""Tiles on a CPU: their layouts, their storage, and their expansion into loops over vectors.

A tile lives in a buffer of private memory, or is fused into the one loop that consumes it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

from terrazzo.formats.dtypes import int32, int64
from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import Type, vector_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.control import branch, count_up
from terrazzo.lang.core.promotion import MAX_LANES, coerce
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.combiners import Fields
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.memory import atomic, private
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of, offsets_of, tile_layout, weights_of
from terrazzo.lang.ops.vectors import concat, permute, vector
from terrazzo.lang.ops.views import Access, Tensor
from terrazzo.layout import Layout
from terrazzo.passes.cpu_axes import AxisLoops, sort_runs
from terrazzo.passes.layout import (
    VIEWS,
    LayoutAssignment,
    LinearLayout,
    bitwise_onto,
    call_atom_at,
    onto_axis,
    onto_source,
    without_axis,
)
from terrazzo.passes.rewriting import (
    AccessOperands,
    TileExpander,
    atomic_attrs,
    atomic_inputs,
    tiles_of,
    whole_of,
)

# Loops of at most this many vectors are unrolled, which lets small tiles live in registers.
_UNROLL = 2
# These cost nothing to evaluate again, provided that their operand is stored or is one of them.
_FREE = {"const", "iota", "broadcast", "transpose", "slice"}
_M, _N, _K = range(3)
# Which of M, N and K are the rows and the columns of a, b and c.
_AXES = ((_M, _K), (_K, _N), (_M, _N))
# AMX accumulators stay in tile registers only through straight-line code.
_UNROLLED_STEPS = 8


def _atom_weights(atom: MatrixAtom, operand: int, shape: tuple[int, ...]) -> list[list[int]]:
    """Return the thread and value weights of one atom's operand, at the corner of a tile of this shape."""
    rows, columns, K = atom.shape
    height, width = ((rows, K), (K, columns), (rows, columns))[operand]
    in_tile = dict(
        zip(bits_of(height * width), bits_of(width) + axis_bits(shape, len(shape) - 2), strict=False)
    )
    return [[in_tile.get(weight, 0) for weight in weights_of(mode)] for mode in atom.layouts[operand]]


def _operand_layout(atom: MatrixAtom, operand: int, shape: tuple[int, ...]) -> Layout:
    """Repeat the atom's own layout over the tile in row-major order."""
    threads, values = _atom_weights(atom, operand, shape)
    repeats = [bit for bit in bits_of(math.prod(shape)) if bit not in threads + values]
    return tile_layout(values + repeats, threads)


class CpuLayouts(LayoutAssignment):
    """Prefers the best layout for loading a tile, and then that of an atom's operand."""

    def result_layout(self, dot: Op) -> Layout:
        return self.demands(dot)[2]

    def preferences(self) -> Iterator[tuple[Var, Layout]]:
        for op in self.ops:
            if op.name == "load_tile":
                yield op.result, self.target.tile_layout(op.result.type.shape)
        for dot in self.dots:
            yield from zip(dot.operands, self.demands(dot).values(), strict=True)

    def demands(self, op: Op) -> dict[int, Layout]:
        operands = op.operands if op.name == "dot" else ()
        return {n: _operand_layout(op.attrs["atom"], n, var.type.shape) for n, var in enumerate(operands)}


def _value_weights(type: Type) -> list[int]:
    assert type.layout is not None
    return weights_of(type.layout[1])


def _for_each_vector(weights: Sequence[int], lane_bits: int, body: Callable[[LinearLayout], None]) -> None:
    """Trace a loop that calls `body` on each vector of a tile, in the order of `weights`."""
    first, rest = LinearLayout(values=tuple(weights[:lane_bits])), weights[lane_bits:]
    count_up(1 << len(rest), lambda counter, _: body(first.within(counter, rest)), unroll=_UNROLL)


class Buffer:
    """Private memory that holds a tile's elements in the order of `weights`."""

    def __init__(self, type: Type, weights: Sequence[int] | None = None) -> None:
        self.weights = _value_weights(type) if weights is None else list(weights)
        self.places = {weight: 1 << bit for bit, weight in enumerate(self.weights)}
        self.memory: Tensor = private(type.size, type.dtype).unchecked()

    def read(self, position: LinearLayout, shift: Value | None = None) -> Any:
        """Load the runs of adjacent elements that the position touches, and permute them into place."""
        stored = position.mapped(self.places)
        counted, run = [weight for _, weights in stored.loops for weight in weights], 1
        # Every second element is worth a load of them all.
        while run in stored.values or (2 * run in stored.values and run not in counted and shift is None):
            run *= 2
        above = offsets_of(sorted(weight for weight in stored.values if weight > run))
        starts, first = (
            [(stored.first & -run) + each for each in above],
            stored.loop_offset() + (0 if shift is None else shift),
        )
        loaded = concat(*(self.memory[lanes(first + start, run)] for start in starts))
        placed = {start: number * run for number, start in enumerate(starts)}
        return permute(loaded, [placed[offset - offset % run] + offset % run for offset in stored.offsets])

    def write(self, position: LinearLayout, values: Any) -> None:
        stored = position.mapped(self.places)
        offsets, first = stored.offsets, stored.loop_offset()
        if offsets == list(range(len(offsets))):
            self.memory[lanes(first, len(offsets))] = values
        else:
            for lane, offset in enumerate(offsets):
                self.memory[first + offset] = values[lane]


def _write_all(buffers: Sequence[Buffer], position: LinearLayout, fields: Fields) -> None:
    for buffer, values in zip(buffers, fields, strict=True):
        buffer.write(position, values)


class TileStorage:
    """Every tile of a function, either stored in a buffer or fused into its reader."""

    def __init__(self, fused: dict[Var, Op], lane_bits: int) -> None:
        self.fused = fused
        self.order = {tile: number for number, tile in enumerate(reversed(fused), 1)}
        self.lane_bits = lane_bits
        self.buffers: dict[Var, Buffer] = {}

    def fill(self, buffer: Buffer, read: Callable[[LinearLayout], Any]) -> Buffer:
        _for_each_vector(
            buffer.weights, self.lane_bits, lambda position: buffer.write(position, read(position))
        )
        return buffer

    def stored_in(self, tile: Var) -> set[Buffer]:
        """Return the buffers that reading this tile touches."""
        return {
            self.buffers[each] for each, _ in self._inputs([tile], LinearLayout()) if each in self.buffers
        }

    def read(self, tile: Var, position: LinearLayout) -> Any:
        """Load or compute one vector of a tile."""
        op = self.fused.get(tile)
        return self.buffers[tile].read(position) if op is None else self.compute(op, position)

    def compute(self, root: Op, position: LinearLayout) -> Any:
        """Compute one vector of an operation's result."""
        values: dict[object, Any] = {}
        for tile, place in self._inputs(root.operands, _operand_position(root, position)):
            op = self.fused.get(tile)
            values[tile, place.key] = (
                self.buffers[tile].read(place) if op is None else _apply(op, place, values)
            )
        return _apply(root, position, values)

    def _inputs(self, roots: list[Var], position: LinearLayout) -> list[tuple[Var, LinearLayout]]:
        """List the roots and all that is fused into them, operands first. Chains are too long to recurse."""
        found: dict[object, tuple[Var, LinearLayout]] = {}
        pending = [(root, position) for root in roots]
        while pending:
            tile, place = pending.pop()
            if tile.type.is_tile and (tile, place.key) not in found:
                found[tile, place.key] = tile, place
                if op := self.fused.get(tile):
                    pending += [(var, _operand_position(op, place)) for var in op.operands]
        return sorted(found.values(), key=lambda item: self.order.get(item[0], 0))


def _operand_position(op: Op, position: LinearLayout) -> LinearLayout:
    is_view = op.name in VIEWS and op.operands[0].type.is_tile
    return position.mapped(onto_source(op)) if is_view else position


def _apply(op: Op, position: LinearLayout, values: dict[object, Any]) -> Any:
    type = vector_type(op.result.type.dtype, 1 << len(position.values))
    key = _operand_position(op, position).key
    operands = [values[var, key] if var.type.is_tile else Value(var) for var in op.operands]
    if op.name == "iota":
        return vector(position.offsets, int64) + position.loop_offset()
    if op.name in (*VIEWS, "convert"):
        return coerce(operands[0], type)
    return emit(op.name, operands, type, **op.attrs)


def _fused_tiles(function: Function) -> dict[Var, Op]:
    """Find the tiles that need no buffer, since one loop reads each element once, the last first."""
    fused: dict[Var, Op] = {}
    # The loops that read each tile, with the block of each; None stands for reading it many times.
    readers: defaultdict[Var, set[tuple[Block, object] | None]] = defaultdict(set)

    def visit(block: Block) -> None:
        for op in reversed(block.ops):
            for inner in op.blocks:
                visit(inner)
            reader: tuple[Block, object] | None = (block, whole_of(op) if "part" in op.attrs else op)
            if len(op.results) == 1 and op.result.type.is_tile and not op.blocks:
                ours = readers[op.result]
                only = next(iter(ours)) if len(ours) == 1 else None
                if op.name in _FREE or op.name == "reshape":
                    fused[op.result] = op
                    reader = only if op.name == "reshape" else None
                elif SPECS[op.name].is_elementwise and only is not None and only[0] is block:
                    fused[op.result] = op
                    reader = only
            for number, var in enumerate(op.operands):
                if op.receivers:
                    readers[var].add((block, (op, number)))
                else:
                    rereads = number < 2 if op.name == "dot" else op.name.endswith("_tile") and number > 1
                    readers[var].add(None if rereads else reader)

    visit(function.body)
    return fused


class CpuExpander(TileExpander):
    """Turns tile operations into loops over vectors."""

    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function, target)
        # As many lanes as a register has bytes: whole registers of FP8, and four of float32 in flight.
        self.storage = TileStorage(_fused_tiles(function), target.vector_bytes.bit_length() - 1)
        self.constants = {op.result: op.attrs["value"] for op in function.body.walk() if op.name == "const"}

    def compute(self, op: Op) -> None:
        if op.result not in self.storage.fused:
            buffer = self.storage.buffers[op.result] = Buffer(op.result.type)
            self.storage.fill(buffer, partial(self.storage.compute, op))

    def control(self, op: Op) -> None:
        """Copy the tiles that cross a jump into the buffers of the variables that receive them."""
        storage = self.storage
        for tile in tiles_of([op]):
            storage.buffers[tile], self.received[tile] = Buffer(tile.type), []
        pairs = zip(op.receivers, op.operands, strict=False)
        copies = {storage.buffers[to]: tile for to, tile in pairs if to.type.is_tile and to is not tile}
        readers = {}
        for buffer, tile in copies.items():
            readers[buffer] = partial(storage.read, tile)
            if not storage.stored_in(tile).isdisjoint(copies):  # it would see a half-made update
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
        buffer, fill = self.row_major(op.result), Value(op.operands[1])
        self.access(op, lambda row, index, position: buffer.write(position, row.load(index, fill)))
        if buffer.weights != _value_weights(op.result.type):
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
            _for_each_vector(bits_of(tile.type.size), lane_bits, partial(visit, masked))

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
        loops = self.axis_loops(op, _value_weights(first) if commutes else bits_of(first.size))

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
        _for_each_vector(
            buffer.weights,
            len(bits_of(op.attrs["call"].lanes[-1])),
            lambda position: buffer.write(position, call_atom_at(op, position, self.storage.read)),
        )

    def expand_dot(self, op: Op) -> None:
        self.storage.buffers[op.result] = _expand_dot(op, self.storage)


def _expand_dot(op: Op, storage: TileStorage) -> Buffer:
    """Trace a dot as three loops around a register block of atoms."""
    atom, shapes = op.attrs["atom"], [var.type.shape for var in op.operands]
    atoms = [size // step for size, step in zip((*shapes[2], shapes[0][1]), atom.shape, strict=True)]
    batch = axis_bits(shapes[1], 0) if len(shapes[1]) > 2 else []
    block = [min(atom.block[_M], atoms[_M] >> len(batch)), min(atom.block[_N], atoms[_N]), 1]
    result = Buffer(op.result.type)

    def position(operand: int, blocks: tuple[Any, ...], atoms_in_block: tuple[int, int, int]) -> LinearLayout:
        place = LinearLayout(values=tuple(_atom_weights(atom, operand, shapes[operand])[1]))
        if operand == 1 and batch:  # the top bits of M choose the matrix
            place = place.within(blocks[_M], [0] * len(bits_of(atoms[_M] // block[_M] >> len(batch))) + batch)
        for axis, direction in enumerate(_AXES[operand], len(shapes[operand]) - 2):
            bits = axis_bits(shapes[operand], axis)[len(bits_of(atom.shape[direction])) :]
            split = len(bits_of(block[direction]))
            place = place.within(atoms_in_block[direction], bits[:split]).within(
                blocks[direction], bits[split:]
            )
        return place

    def read(operand: int, blocks: tuple[Any, ...], row: int, column: int) -> Any:
        return storage.read(op.operands[operand], position(operand, blocks, (row, column, 0)))

    def multiply_block(m: Any, n: Any) -> None:
        rows, columns = range(block[_M]), range(block[_N])

        def step(k: Any, totals: list[list[Any]]) -> list[list[Any]]:
            b = [read(1, (m, n, k), 0, column) for column in columns]
            a = (read(0, (m, n, k), row, 0) for row in rows)
            return [
                [atom(a_row, b[column], totals[row][column]) for column in columns]
                for row, a_row in enumerate(a)
            ]

        totals = [[read(2, (m, n), row, column) for column in columns] for row in rows]
        totals = count_up(atoms[_K], step, totals, unroll=_UNROLLED_STEPS)
        for row in rows:
            for column in columns:
                result.write(position(2, (m, n), (row, column, 0)), totals[row][column])

    count_up(
        atoms[_N] // block[_N],
        lambda n, _: count_up(atoms[_M] // block[_M], lambda m, _: multiply_block(m, n)),
    )
    return result
