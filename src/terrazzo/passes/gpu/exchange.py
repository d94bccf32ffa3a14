"""Moves values between the threads of a workgroup, through shared memory that each use takes in turn."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_, xor
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.ir.types import pointer_type, vector_type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.hardware.banks import WORD_BYTES
from terrazzo.lang.ops.grid import barrier, thread_id, wave_shuffle
from terrazzo.lang.ops.tile_layouts import bits_of
from terrazzo.passes.gpu.fragments import Reader, Registers
from terrazzo.passes.gpu.positions import Position, is_first_copy, thread_offset
from terrazzo.passes.gpu.tile_access import moved, xor_address

# A larger tile goes through in rounds, where its layouts allow.
_ROUND_BYTES = 16 << 10


def scratch(size: int, dtype: DType) -> Value:
    """Call `synchronize` before writing to it: other threads may still be reading its last contents."""
    return emit("alloc", (), pointer_type(dtype, "shared"), size=size, transient=True)


def synchronize() -> None:
    barrier(memory="shared")


class Placement:
    """A tile in shared memory: bit `order[n]` is bit n of the offset, and `flips` XORs others in."""

    def __init__(self, pointer: Value, order: Sequence[int], flips: dict[int, int] | None = None) -> None:
        self.pointer, self.order = pointer, list(order)
        self.places = {bit: 1 << number for number, bit in enumerate(order)}
        self.flips = {bit: self.places[other] for bit, other in (flips or {}).items()}

    def _runs(self, position: Position) -> list[Position]:
        most = len(bits_of(current().target.vector_bytes // self.pointer.dtype.itemsize))
        count = 0
        while count < min(most, len(self.order)) and self.order[count] in position.values:
            if 1 << count in self.flips.values():
                break
            count += 1
        return position.split(self.order[:count])

    def _address(self, run: Position) -> Value:
        plain, flipped = run.mapped(self.places), run.mapped(self.flips)
        varying = reduce(
            xor, [thread_offset(each.threads) for each in (plain, flipped) if any(each.threads)] or [0]
        )
        varying_bits = reduce(or_, plain.threads + flipped.threads)
        return xor_address(self.pointer, varying, varying_bits, plain.first ^ flipped.first)

    def write(self, position: Position, read: Reader) -> None:
        def store() -> None:
            for run in self._runs(position):
                values = read(run)
                perform("store", self._address(run), values, align=len(values) * values.dtype.itemsize)

        branch(is_first_copy(position.threads), store)

    def read(self, position: Position) -> list[tuple[Position, Any]]:
        runs, dtype = self._runs(position), self.pointer.dtype
        type = vector_type(dtype, 1 << len(runs[0].values))
        return [
            (run, emit("load", (self._address(run),), type, align=type.size * dtype.itemsize)) for run in runs
        ]


def _arrange(
    bits: list[int], writer: Position, reader: Position, dtype: DType
) -> tuple[list[int], dict[int, int]]:
    """An order of bits, and flips, that give both sides wide accesses and spread each over the banks."""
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
    outside, unused = (
        [bit for bit in reading if bit not in in_banks],
        [bit for bit in in_banks if bit not in reading],
    )
    return order, dict(zip(outside, unused, strict=False))


def relayout(read: Reader, source: Position, wanted: Position, dtype: DType) -> Registers:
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
    """`tz.shuffle`, which reaches across the whole workgroup."""
    target = current().target
    if target.threads == target.wave_size:
        return wave_shuffle(value, thread)
    memory = scratch(target.threads * value.type.size, value.dtype)
    synchronize()
    perform("store", moved(memory, thread_id() * value.type.size), value)
    synchronize()
    return emit("load", (moved(memory, thread * value.type.size),), value.type)
