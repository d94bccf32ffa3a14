"""The bytes of LDS that an instruction touches, for each wave."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from terrazzo.verify.amd.checker import kinds, registers
from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.lds.values import ALL_ONES, UNKNOWN, Values, Word
from terrazzo.verify.amd.isa.instructions import EXEC, M0, destination_count

__all__ = ["Access", "Overlap", "accesses_of", "address_registers", "overlap"]


_TRANSFER = re.compile(r"ds_(read|load|write|store)(2|_2addr)?(st64|_stride64)?_(?:tr\d+_)?[biu](\d+)")
_ATOMIC = re.compile(r"ds_(add|sub|inc|dec|min|max|and|or|xor|pk_add)_(\w+_)?b?[biuf](\d+)")
_COPY_BYTES = {"dwordx3": (12, 16), "dwordx4": (16, 16)}  # Each lane's bytes and stride; otherwise a dword.
_M0_ADDRESS_BITS = 0x3FFFF


@dataclass(frozen=True, eq=False)
class _Shape:
    """Each wave's bytes as a bit set, from the lowest byte touched. Equal shapes are interned."""

    by_wave: tuple[int, ...]
    size: int


class Access(NamedTuple):
    shape: _Shape
    start: int
    end: int
    writes: bool
    by_copy: bool


_shapes: WeakValueDictionary[tuple[int, ...], _Shape] = WeakValueDictionary()


class Overlap(NamedTuple):
    first_wave: int
    second_wave: int
    address: int


def accesses_of(effects: Effects, values: Values, waves: int, lds_bytes: int) -> tuple[list[Access], bool]:
    """An instruction's LDS accesses at known addresses, and whether all its addresses are known."""
    addresses, offsets, size, writes = _addressing(effects, values)
    active = 1 if effects.kind & kinds.TENSOR else values.lane_mask(EXEC)
    if any(type(value) is int and value < 0 for value in (addresses, active)):
        return [], False
    has_unknown_lane = np.any((active < 0) | (active > 0) & (addresses < 0))
    is_all = bool(offsets) and not effects.kind & kinds.TENSOR and not has_unknown_lane
    addresses = np.where(active > 0, addresses, np.full((waves, values.wave_size), UNKNOWN))
    found = (_shape(addresses.tobytes(), waves, offset, size, lds_bytes) for offset in offsets)
    by_copy = not effects.kind & kinds.DS
    accesses = [Access(shape, at, at + shape.size, writes, by_copy) for shape, at in filter(None, found)]
    return accesses, is_all


def address_registers(effects: Effects) -> int:
    if effects.kind & kinds.COPIES_TO_LDS and effects.kind & kinds.LOAD:
        return registers.M0 | registers.EXEC
    copies_from_lds = effects.kind & (kinds.ASYNC | kinds.COPIES_TO_LDS) == kinds.ASYNC
    at = 1 if copies_from_lds else destination_count(effects.instruction)
    return registers.EXEC | sum(effects.operands[at : at + 1])


def _addressing(effects: Effects, values: Values) -> tuple[Word, tuple[int, ...], int, bool]:
    """Decodes an LDS access: each lane's address, its offsets, the bytes at each, and whether it writes."""
    instruction = effects.instruction
    opcode, operands = instruction.opcode, instruction.operands
    offset, first, second = (
        value if isinstance(value := instruction.modifiers.get(name, 0), int) else 0
        for name in ("offset", "offset0", "offset1")
    )
    writes = bool(effects.kind & (kinds.WRITES_LDS | kinds.COPIES_TO_LDS))
    if effects.kind & kinds.TENSOR:
        # Its size is mixed with the inputs in the descriptor, but its first byte stands for the tile.
        enabled, address = values.of(operands[0]), values.of(operands[0], 1)
        return np.where(enabled == 0, UNKNOWN, address), (0,), 1, writes
    if effects.kind & kinds.ASYNC:
        size = int(opcode.rpartition("_b")[2]) // 8
        return values.of(operands[0 if writes else 1]), (offset,), size, writes
    if effects.kind & kinds.COPIES_TO_LDS:
        size, stride = _COPY_BYTES.get(opcode.rpartition("_")[2], (4, 4))
        base = values.known.get(M0, UNKNOWN)
        address = np.where(base < 0, UNKNOWN, (base & _M0_ADDRESS_BITS) + stride * values.lanes)
        return address, (offset,), size, True
    address = values.of(operands[at]) if (at := destination_count(instruction)) < len(operands) else UNKNOWN
    if match := _TRANSFER.match(opcode):
        size = int(match[4]) // 8
        unit = size * (64 if match[3] else 1)
        return address, (first * unit, second * unit) if match[2] else (offset,), size, writes
    if match := _ATOMIC.match(opcode):
        return address, (offset,), max(4, int(match[3]) // 8), True
    return UNKNOWN, (), 0, False


@functools.lru_cache(maxsize=4096)
def _shape(packed: bytes, waves: int, offset: int, size: int, lds_bytes: int) -> tuple[_Shape, int] | None:
    addresses = np.frombuffer(packed, np.int64).reshape(waves, -1)
    moved = addresses + offset & ALL_ONES
    valid = (addresses >= 0) & (moved < lds_bytes)  # Code masks a lane off with an address that no LDS has.
    if not valid.any():
        return None
    start = int(moved[valid].min())
    return _relative_shape(np.where(valid, moved - start, UNKNOWN).tobytes(), waves, size), start


@functools.lru_cache(maxsize=1024)
def _relative_shape(packed: bytes, waves: int, size: int) -> _Shape:
    addresses = np.frombuffer(packed, np.int64).reshape(waves, -1)
    wave, lane = np.nonzero(addresses >= 0)
    touched = np.zeros((waves, int(addresses.max()) + size), bool)
    touched[wave[:, None], addresses[wave, lane][:, None] + np.arange(size)] = True
    rows = np.packbits(touched, axis=1, bitorder="little")
    by_wave = tuple(int.from_bytes(row.tobytes(), "little") for row in rows)
    return _shapes.setdefault(by_wave, _Shape(by_wave, touched.shape[1]))


def overlap(first: Access, second: Access, waves: tuple[int, ...] | None, same_wave: bool) -> Overlap | None:
    """Finds a byte that the two accesses share in different waves or, with `same_wave`, in any."""
    waves = waves or tuple(range(len(first.shape.by_wave)))
    found = _relative_overlap(first.shape, second.shape, second.start - first.start, waves, same_wave)
    return found and found._replace(address=found.address + min(first.start, second.start))


@functools.lru_cache(maxsize=1 << 14)
def _relative_overlap(
    first: _Shape, second: _Shape, shift: int, waves: tuple[int, ...], same_wave: bool
) -> Overlap | None:
    theirs = [(wave, second.by_wave[wave] << max(0, shift)) for wave in waves]
    for first_wave in waves:
        ours = first.by_wave[first_wave] << max(0, -shift)
        for second_wave, touched in theirs:
            if (same_wave or first_wave != second_wave) and (common := ours & touched):
                return Overlap(first_wave, second_wave, (common & -common).bit_length() - 1)
    return None
