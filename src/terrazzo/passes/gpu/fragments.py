"""A thread's part of each tile, and how to get a vector of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from terrazzo.formats.dtypes import int64
from terrazzo.ir.nodes import Block, Op, Var
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.ops.vectors import concat, permute, vector
from terrazzo.passes.gpu.positions import VIEWS, Position, onto_source, thread_offset

Reader = Callable[[Position], Any]


class Registers:
    """Vectors that are already computed, all for one arrangement of threads."""

    def __init__(self, pieces: Iterable[tuple[Position, Any]]) -> None:
        self.pieces = list(pieces)
        self.threads = self.pieces[0][0].threads
        self.places = {
            offset: (number, lane)
            for number, (position, _) in enumerate(self.pieces)
            for lane, offset in enumerate(position.offsets)
        }

    def __call__(self, position: Position) -> Any:
        assert position.threads == self.threads
        places = [self.places[offset] for offset in position.offsets]
        used = {number: order for order, number in enumerate(dict.fromkeys(number for number, _ in places))}
        lanes = len(self.pieces[0][1])
        joined = concat(*(self.pieces[number][1] for number in used))
        return permute(joined, [used[number] * lanes + lane for number, lane in places])


class Fragments:
    """A reader for each tile. Those of views and of computed tiles do their work when they are called."""

    def __init__(self) -> None:
        self.readers: dict[Var, Reader] = {}
        self.known: dict[tuple[Block, Var, Position], Any] = {}

    def read(self, tile: Var, position: Position) -> Any:
        key, distinct = (current().block, tile, position), position.distinct()
        if key not in self.known:
            read = (
                self.readers[tile]
                if distinct == position
                else Registers([(distinct, self.read(tile, distinct))])
            )
            self.known[key] = read(position)
        return self.known[key]

    def compute(self, op: Op, position: Position) -> Any:
        """A vector of the result of an elementwise operation, a view, a constant or an iota."""
        type = vector_type(op.result.type.dtype, 1 << len(position.values))
        if op.name == "iota":
            return vector(position.offsets, int64) + thread_offset(position.threads)
        if op.name in VIEWS:
            (source,) = op.operands
            if not source.type.is_tile:
                return coerce(Value(source), type)
            return self.read(source, position.mapped(onto_source(op)))
        return emit(op.name, [self.read(var, position) for var in op.operands], type, **op.attrs)
