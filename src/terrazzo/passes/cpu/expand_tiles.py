"""Turns tile operations into loops over vectors, for workgroups of one thread."""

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
from terrazzo.passes.cpu.expand_dot import expand_dot
from terrazzo.passes.cpu.fragments import UNROLL, Buffer, Fragments, Position, for_each_vector, value_weights
from terrazzo.passes.cpu.fusion import fused_tiles
from terrazzo.passes.rewriting import Rewriter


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
        self.fragments = Fragments(fused_tiles(function), target.vector_bytes.bit_length() - 1)
        self.constants = {op.result: op.attrs["value"] for op in function.body.walk() if op.name == "const"}

    def handle(self, op: Op) -> None:
        fragments = self.fragments
        if op.blocks or op.target is not None:
            self.control(op)
        elif not any(var.type.is_tile for var in (*op.operands, *op.results)):
            self.rewriter.keep(op, self.handle)
        elif op.name in ("load_tile", "store_tile", "reduce", "print"):
            getattr(self, op.name)(op)
        elif op.name == "dot":
            fragments.buffers[op.result] = expand_dot(op, fragments)
        elif op.result not in fragments.fused:
            fragments.buffers[op.result] = fragments.fill(
                Buffer(op.result.type), partial(fragments.compute, op)
            )

    def control(self, op: Op) -> None:
        """Tiles that cross a jump are copied into the buffers of the variables that receive them."""
        fragments = self.fragments
        if op.blocks:
            for var in (*op.results, *op.receivers):
                if var.type.is_tile:
                    fragments.buffers[var] = Buffer(var.type)
        pairs = zip(op.receivers, op.operands, strict=False)
        copies = {fragments.buffers[to]: tile for to, tile in pairs if to.type.is_tile and to is not tile}
        readers = {}
        for buffer, tile in copies.items():
            readers[buffer] = partial(fragments.read, tile)
            if not fragments.stored_in(tile).isdisjoint(copies):  # it would see a half-made update
                readers[buffer] = partial(fragments.fill(Buffer(tile.type), readers[buffer]).read)
        for buffer, read in readers.items():
            fragments.fill(buffer, read)
        if op.receivers:
            op.operands = _without_tiles(op.operands)
        self.rewriter.keep(op, self.handle)

    def row_major(self, tile: Var) -> Buffer:
        return Buffer(tile.type, bits_of(tile.type.size))

    def print(self, op: Op) -> None:
        for position, tile in enumerate(op.operands):
            if tile.type.is_tile:
                copy = self.fragments.fill(self.row_major(tile), partial(self.fragments.read, tile))
                op.operands[position] = copy.memory.pointer.var
        self.rewriter.keep(op, self.handle)

    def load_tile(self, op: Op) -> None:
        buffer, fill = self.row_major(op.result), Value(op.operands[1])
        self.access(op, op.result, lambda row, index, position: buffer.write(position, row.load(index, fill)))
        if buffer.weights != value_weights(op.result.type):
            buffer = self.fragments.fill(Buffer(op.result.type), buffer.read)
        self.fragments.buffers[op.result] = buffer

    def store_tile(self, op: Op) -> None:
        def store(row: Tensor, index: Any, position: Position) -> None:
            row[index] = self.fragments.read(op.operands[1], position)

        self.access(op, op.operands[1], store)

    def access(self, op: Op, tile: Var, transfer: Any) -> None:
        """Calls `transfer(row, index, position)` for each vector. A tile inside its view needs no masks."""
        shape, pointer = tile.type.shape, Value(op.operands[0])
        *flat, origin = (
            self.constants.get(var, Value(var)) if not var.type.is_tile else var for var in op.operands[2:]
        )
        indices, extents, strides = (list[Any](flat[first::3]) for first in range(3))
        last = len(shape) - 1

        def index_at(axis: int, position: Position) -> Any:
            along = position.mapped(dict(zip(axis_bits(shape, axis), bits_of(shape[axis]), strict=True)))
            if isinstance(indices[axis], Var):
                picked = self.fragments.read(
                    indices[axis], along if axis == last else Position((), along.loops)
                )
                return picked if axis == last else picked[0]
            start = indices[axis] + along.first_offset()
            return lanes(start, 1 << len(position.lanes)) if axis == last else start

        def visit(masked: bool, position: Position) -> None:
            offset, extent = origin, extents[last]
            for axis in range(last):
                index = index_at(axis, position)
                offset += index * strides[axis]
                if masked:
                    extent = where((index >= 0) & (index < extents[axis]), extent, 0)
            row = Tensor(pointer, Layout((extent,), (strides[last],)), 0, Access(op.attrs["swizzle"], masked))
            transfer(row.shifted(offset), index_at(last, position), position)

        def run(masked: bool) -> None:
            lane_bits = min(self.fragments.lane_bits, len(bits_of(shape[last])))
            for_each_vector(bits_of(tile.type.size), lane_bits, partial(visit, masked))

        if not op.attrs["checked"] or any(isinstance(index, Var) for index in indices):
            run(op.attrs["checked"])
        else:
            axes = zip(indices, extents, shape, strict=True)
            inside = reduce(and_, [(start >= 0) & (start <= extent - size) for start, extent, size in axes])
            branch(inside, partial(run, False), partial(run, True))

    def reduce(self, op: Op) -> None:
        """Adds whole vectors along the axis first, and folds the lanes that lie along it last."""
        (tile,), name, result = op.operands, op.attrs["combine"], op.result
        reduced, order = axis_bits(tile.type.shape, op.attrs["axis"]), value_weights(tile.type)
        lane_weights, rest = tuple(order[: self.fragments.lane_bits]), order[self.fragments.lane_bits :]
        inner, outer = ([bit for bit in rest if (bit in reduced) == wanted] for wanted in (True, False))
        kept = [bit for bit in bits_of(tile.type.size) if bit not in reduced]
        to_result = dict(zip(kept, bits_of(result.type.size), strict=True))

        def fold(position: Position) -> Any:
            def step(counter: Any, total: Any) -> Any:
                return combine(name, total, self.fragments.read(tile, position.within(counter, inner)))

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
            self.rewriter.replace(op, fold(Position(lane_weights))[0])
            return
        buffer = self.fragments.buffers[result] = Buffer(result.type)
        kept_lanes = Position(tuple(bit for bit in lane_weights if bit not in reduced))

        def reduce_rows(counter: Any, _: None) -> None:
            total = fold(Position(lane_weights).within(counter, outer))
            buffer.write(kept_lanes.within(counter, outer).mapped(to_result), total)

        count_up(1 << len(outer), reduce_rows)
