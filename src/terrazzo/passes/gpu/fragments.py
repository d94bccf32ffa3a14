"""Fragments, the parts of a tile in each GPU thread's registers, and their exchange between threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from operator import or_, xor
from typing import Any

from terrazzo.formats.dtypes import DType, int32, int64
from terrazzo.ir.nodes import Block, Op, Var
from terrazzo.ir.types import INDEX, pointer_type, vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import coerce, is_constant
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.hardware.banks import WORD_BYTES
from terrazzo.lang.ops.grid import barrier, thread_id, wave_shuffle
from terrazzo.lang.ops.tile_layouts import bits_of, mode_of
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


# Exchange between a workgroup's threads: layout conversions and shuffles

# A larger tile goes through shared memory in rounds, where its layouts allow.
_ROUND_BYTES = 16 << 10


def scratch(size: int, dtype: DType) -> Value:
    """Allocate shared memory that all exchanges reuse. Call `synchronize` before writing to it."""
    return emit("alloc", (), pointer_type(dtype, "shared"), size=size, transient=True)


def synchronize() -> None:
    barrier(memory="shared")


class Placement:
    """A tile in shared memory: bit `order[n]` is bit n of the offset, and `swizzle` XORs others in."""

    def __init__(self, pointer: Value, order: Sequence[int], swizzle: dict[int, int] | None = None) -> None:
        self.pointer, self.order = pointer, list(order)
        self.places = {bit: 1 << number for number, bit in enumerate(order)}
        self.swizzle = {bit: self.places[other] for bit, other in (swizzle or {}).items()}

    def _runs(self, position: LinearLayout) -> list[LinearLayout]:
        most = len(bits_of(current().target.vector_bytes // self.pointer.dtype.itemsize))
        count = 0
        while count < min(most, len(self.order)) and self.order[count] in position.values:
            if 1 << count in self.swizzle.values():
                break
            count += 1
        return position.split(self.order[:count])

    def _address(self, run: LinearLayout) -> Value:
        plain, flipped = run.mapped(self.places), run.mapped(self.swizzle)
        varying = reduce(
            xor, [thread_offset(each.threads) for each in (plain, flipped) if any(each.threads)] or [0]
        )
        varying_bits = reduce(or_, plain.threads + flipped.threads)
        return xor_address(self.pointer, varying, varying_bits, plain.first ^ flipped.first)

    def write(self, position: LinearLayout, read: Reader) -> None:
        branch(is_first_copy(position.threads), partial(self.write_all, position, read))

    def write_all(self, position: LinearLayout, read: Reader) -> None:
        """Write without a branch: threads that hold the same elements all store them."""
        for run in self._runs(position):
            values = read(run)
            perform("store", self._address(run), values, align=len(values) * values.dtype.itemsize)

    def read(self, position: LinearLayout) -> list[tuple[LinearLayout, Any]]:
        runs, dtype = self._runs(position), self.pointer.dtype
        type = vector_type(dtype, 1 << len(runs[0].values))
        return [
            (run, emit("load", (self._address(run),), type, align=type.size * dtype.itemsize)) for run in runs
        ]


def _arrange(
    bits: list[int], writer: LinearLayout, reader: LinearLayout, dtype: DType
) -> tuple[list[int], dict[int, int]]:
    """Choose a bit order and an XOR swizzle that give both sides wide, conflict-free accesses."""
    target = current().target
    assert target.banks is not None
    in_both = [bit for bit in bits if bit in writer.values and bit in reader.values]
    in_reader = [bit for bit in bits if bit in reader.values and bit not in in_both]
    # Narrow elements are read a whole word at a time, even if they then have to be written one by one.
    count = max(len(in_both), len(bits_of(max(1, WORD_BYTES // dtype.itemsize))))
    run = (in_both + in_reader)[: min(count, len(bits_of(target.vector_bytes // dtype.itemsize)))]
    bank_bits = len(bits_of(target.banks.count * WORD_BYTES // dtype.itemsize)) - len(run)
    writing, reading = (
        [bit for bit in side.threads if bit and bit not in run][:bank_bits] for side in (writer, reader)
    )
    order = list(dict.fromkeys(run + writing + reading + bits))
    in_banks = order[len(run) : len(run) + bank_bits]
    outside = [bit for bit in reading if bit not in in_banks]
    unused = [bit for bit in in_banks if bit not in reading]
    return order, dict(zip(outside, unused, strict=False))


def relayout(read: Reader, source: LinearLayout, wanted: LinearLayout, dtype: DType) -> Registers:
    """Convert a tile from the layout `source` to `wanted`, through shared memory."""
    bits = sorted(bit for bit in source.threads + source.values if bit)
    in_both, rounds = [bit for bit in bits if bit in source.values and bit in wanted.values], list[int]()
    while in_both and dtype.itemsize << (len(bits) - len(rounds)) > _ROUND_BYTES:
        rounds.append(in_both.pop())
    bits = [bit for bit in bits if bit not in rounds]
    writers, readers = (
        sorted(side.split([bit for bit in side.values if bit not in rounds]), key=lambda each: each.first)
        for side in (source, wanted)
    )
    placement = Placement(scratch(1 << len(bits), dtype), *_arrange(bits, writers[0], readers[0], dtype))
    pieces = []
    for writer, reader in zip(writers, readers, strict=True):
        synchronize()
        placement.write(writer, read)
        synchronize()
        pieces += placement.read(reader)
    return Registers(pieces)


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
