"""The CPU's tile expander: it turns tile operations into loops over vectors."""

from __future__ import annotations

import math
from functools import partial, reduce
from operator import and_
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.control import branch, count_up
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.reductions import combine
from terrazzo.lang.ops.tile_layouts import axis_bits, bits_of
from terrazzo.lang.ops.vectors import permute
from terrazzo.lang.ops.views import Access, Tensor
from terrazzo.layout import Layout
from terrazzo.passes.cpu.buffers import (
    UNROLL,
    Buffer,
    TileStorage,
    for_each_vector,
    fused_tiles,
    value_weights,
)
from terrazzo.passes.cpu.layouts import atom_weights
from terrazzo.passes.layout.linear import LinearLayout, onto_axis, without_axis
from terrazzo.passes.rewriting import Rewriter

_M, _N, _K = range(3)
# Which of M, N and K are the rows and the columns of a, b and c.
_AXES = ((_M, _K), (_K, _N), (_M, _N))
# AMX accumulators stay in tile registers only through straight-line code.
_UNROLLED_STEPS = 8


def expand_tiles(function: Function, target: Target) -> None:
    assert target.threads == 1
    expansion = _Expansion(function, target)
    expansion.rewriter.rewrite(function.body, expansion.handle)
    for op in function.body.walk():
        for block in op.blocks:
            op.results, block.params = _without_tiles(op.results), _without_tiles(block.params)


def _without_tiles(variables: list[Var]) -> list[Var]:
    return [var for var in variables if not var.type.is_tile]


def _identity(name: str, dtype: DType) -> float:
    if name in ("min", "max"):
        low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
        return high if name == "min" else low
    return -0.0 if dtype.is_float else name == "and"


class _Expansion:
    def __init__(self, function: Function, target: Target) -> None:
        self.rewriter = Rewriter(function, target)
        # As many lanes as a register has bytes: whole registers of FP8, and four of float32 in flight.
        self.storage = TileStorage(fused_tiles(function), target.vector_bytes.bit_length() - 1)
        self.constants = {op.result: op.attrs["value"] for op in function.body.walk() if op.name == "const"}

    def handle(self, op: Op) -> None:
        storage = self.storage
        if op.blocks or op.target is not None:
            self.control(op)
        elif not any(var.type.is_tile for var in (*op.operands, *op.results)):
            self.rewriter.keep(op, self.handle)
        elif op.name in ("load_tile", "store_tile", "reduce", "print"):
            getattr(self, op.name)(op)
        elif op.name == "dot":
            storage.buffers[op.result] = _expand_dot(op, storage)
        elif op.result not in storage.fused:
            storage.buffers[op.result] = storage.fill(Buffer(op.result.type), partial(storage.compute, op))

    def control(self, op: Op) -> None:
        """Copy the tiles that cross a jump into the buffers of the variables that receive them."""
        storage = self.storage
        if op.blocks:
            for var in (*op.results, *op.receivers):
                if var.type.is_tile:
                    storage.buffers[var] = Buffer(var.type)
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
            op.operands = _without_tiles(op.operands)
        self.rewriter.keep(op, self.handle)

    def row_major(self, tile: Var) -> Buffer:
        return Buffer(tile.type, bits_of(tile.type.size))

    def print(self, op: Op) -> None:
        for number, tile in enumerate(op.operands):
            if tile.type.is_tile:
                copy = self.storage.fill(self.row_major(tile), partial(self.storage.read, tile))
                op.operands[number] = copy.memory.pointer.var
        self.rewriter.keep(op, self.handle)

    def load_tile(self, op: Op) -> None:
        buffer, fill = self.row_major(op.result), Value(op.operands[1])
        self.access(op, op.result, lambda row, index, position: buffer.write(position, row.load(index, fill)))
        if buffer.weights != value_weights(op.result.type):
            buffer = self.storage.fill(Buffer(op.result.type), buffer.read)
        self.storage.buffers[op.result] = buffer

    def store_tile(self, op: Op) -> None:
        def store(row: Tensor, index: Any, position: LinearLayout) -> None:
            row[index] = self.storage.read(op.operands[1], position)

        self.access(op, op.operands[1], store)

    def access(self, op: Op, tile: Var, transfer: Any) -> None:
        """Call `transfer(row, index, position)` for each vector. A tile inside its view needs no masks."""
        shape, pointer = tile.type.shape, Value(op.operands[0])
        *flat, origin = (
            self.constants.get(var, Value(var)) if not var.type.is_tile else var for var in op.operands[2:]
        )
        indices, extents, strides = (list[Any](flat[first::3]) for first in range(3))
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
            lane_bits = min(self.storage.lane_bits, len(bits_of(shape[last])))
            for_each_vector(bits_of(tile.type.size), lane_bits, partial(visit, masked))

        if not op.attrs["checked"] or any(isinstance(index, Var) for index in indices):
            run(op.attrs["checked"])
        else:
            axes = zip(indices, extents, shape, strict=True)
            inside = reduce(and_, [(start >= 0) & (start <= extent - size) for start, extent, size in axes])
            branch(inside, partial(run, False), partial(run, True))

    def reduce(self, op: Op) -> None:
        """Combine whole vectors along the axis first, and fold the lanes that lie along it last."""
        (tile,), name, result = op.operands, op.attrs["combine"], op.result
        reduced, order = axis_bits(tile.type.shape, op.attrs["axis"]), value_weights(tile.type)
        lane_weights, rest = tuple(order[: self.storage.lane_bits]), order[self.storage.lane_bits :]
        inner, outer = ([bit for bit in rest if (bit in reduced) == wanted] for wanted in (True, False))
        to_result = without_axis(tile.type.shape, op.attrs["axis"])

        def fold(position: LinearLayout) -> Any:
            def step(counter: Any, total: Any) -> Any:
                return combine(name, total, self.storage.read(tile, position.within(counter, inner)))

            start = coerce(
                _identity(name, tile.type.dtype), vector_type(tile.type.dtype, 1 << len(lane_weights))
            )
            total = count_up(1 << len(inner), step, start, unroll=UNROLL)
            for bit in reversed(range(len(lane_weights))):
                if lane_weights[bit] in reduced:
                    halves = (
                        [lane for lane in range(len(total)) if lane >> bit & 1 == side] for side in (0, 1)
                    )
                    total = combine(name, *[permute(total, half) for half in halves])
            return total

        if not result.type.is_tile:
            self.rewriter.replace(op, fold(LinearLayout(values=lane_weights))[0])
            return
        buffer = self.storage.buffers[result] = Buffer(result.type)
        kept_lanes = LinearLayout(values=tuple(bit for bit in lane_weights if bit not in reduced))

        def reduce_rows(counter: Any, _: None) -> None:
            total = fold(LinearLayout(values=lane_weights).within(counter, outer))
            buffer.write(kept_lanes.within(counter, outer).mapped(to_result), total)

        count_up(1 << len(outer), reduce_rows)


def _expand_dot(op: Op, storage: TileStorage) -> Buffer:
    """Trace a dot as three loops around a register block of atoms."""
    atom, shapes = op.attrs["atom"], [var.type.shape for var in op.operands]
    atoms = [size // step for size, step in zip((*shapes[2], shapes[0][1]), atom.shape, strict=True)]
    block = [min(atom.block[_M], atoms[_M]), min(atom.block[_N], atoms[_N]), 1]
    result = Buffer(op.result.type)

    def position(operand: int, blocks: tuple[Any, ...], atoms_in_block: tuple[int, int, int]) -> LinearLayout:
        place = LinearLayout(values=tuple(atom_weights(atom, operand, shapes[operand])[1]))
        for axis, direction in enumerate(_AXES[operand]):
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
