"""Fragments, the parts of a tile in each GPU thread's registers, and their exchange between threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from terrazzo.formats.dtypes import DType, int32, int64
from terrazzo.ir.nodes import Block, Op, Var
from terrazzo.ir.types import INDEX, pointer_type, vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import coerce, is_constant
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.ops.grid import barrier, thread_id, wave_shuffle
from terrazzo.lang.ops.tile_layouts import mode_of
from terrazzo.lang.ops.vectors import concat, permute, vector
from terrazzo.passes.layout import VIEWS, LinearLayout, onto_source

Reader = Callable[[LinearLayout], Any]


def thread_offset(weights: Sequence[int]) -> Any:
    """Trace the offset that this thread's index adds: an int32, or the constant 0."""
    return mode_of(weights)(thread_id().to(int32)) if any(weights) else 0


def is_first_copy(weights: Sequence[int]) -> Any:
    """Trace whether this thread is the first of those that hold the same elements."""
    repeats = sum(1 << bit for bit, weight in enumerate(weights) if not weight)
    return thread_id() & repeats == 0 if repeats else True


def is_zero(offset: Any) -> bool:
    return is_constant(offset) and offset == 0


def moved(pointer: Value, offset: Any) -> Value:
    """Trace `pointer + offset`."""
    if is_zero(offset):
        return pointer
    return emit("offset", (pointer, coerce(offset, INDEX)), pointer.type)


def xor_address(pointer: Value, varying: Any, varying_bits: int, constant: int) -> Value:
    """Trace `pointer + (varying ^ constant)`, leaving most of the constant as an immediate offset."""
    overlap = constant & varying_bits
    return moved(moved(pointer, varying ^ overlap if overlap else varying), constant - overlap)


class Registers:
    """A reader over vectors that are already computed, and that share their thread weights."""

    def __init__(self, pieces: Iterable[tuple[LinearLayout, Any]]) -> None:
        self.pieces = list(pieces)
        self.threads = self.pieces[0][0].threads
        self.places = {
            offset: (number, lane)
            for number, (position, _) in enumerate(self.pieces)
            for lane, offset in enumerate(position.offsets)
        }

    def __call__(self, position: LinearLayout) -> Any:
        assert position.threads == self.threads
        places = [self.places[offset] for offset in position.offsets]
        used = {number: order for order, number in enumerate(dict.fromkeys(number for number, _ in places))}
        lanes = len(self.pieces[0][1])
        joined = concat(*(self.pieces[number][1] for number in used))
        return permute(joined, [used[number] * lanes + lane for number, lane in places])


class Fragments:
    """A reader for each tile. Views and rematerialized tiles are computed when they are read."""

    def __init__(self) -> None:
        self.readers: dict[Var, Reader] = {}
        self.known: dict[tuple[Block, Var, LinearLayout], Any] = {}

    def read(self, tile: Var, position: LinearLayout) -> Any:
        key, distinct = (current().block, tile, position), position.distinct()
        if key not in self.known:
            read = (
                self.readers[tile]
                if distinct == position
                else Registers([(distinct, self.read(tile, distinct))])
            )
            self.known[key] = read(position)
        return self.known[key]

    def compute(self, op: Op, position: LinearLayout) -> Any:
        """Compute a vector of the result of an elementwise operation, a view, a constant or an iota."""
        type = vector_type(op.result.type.dtype, 1 << len(position.values))
        if op.name == "iota":
            return vector(position.offsets, int64) + thread_offset(position.threads)
        if op.name in VIEWS:
            (source,) = op.operands
            if not source.type.is_tile:
                return coerce(Value(source), type)
            return self.read(source, position.mapped(onto_source(op)))
        return emit(op.name, [self.read(var, position) for var in op.operands], type, **op.attrs)


# Exchange between a workgroup's threads


def scratch(size: int, dtype: DType) -> Value:
    """Allocate shared memory that all exchanges reuse. Call `synchronize` before writing to it."""
    return emit("alloc", (), pointer_type(dtype, "shared"), size=size, transient=True)


def synchronize() -> None:
    barrier(memory="shared")


def shuffle(value: Value, thread: Value) -> Any:
    """Expand `tz.shuffle`, which reaches across the whole workgroup."""
    target = current().target
    if target.threads == target.wave_size:
        return wave_shuffle(value, thread)
    memory = scratch(target.threads * value.type.size, value.dtype)
    synchronize()
    perform("store", moved(memory, thread_id() * value.type.size), value)
    synchronize()
    return emit("load", (moved(memory, thread * value.type.size),), value.type)
