"""Blackwell's tensor memory: its allocation, loads, stores and copies.

An address has a lane above a column. The emulator holds each CTA's tensor memory column by column, after its
shared memory, so a chunk of 16 bytes is four lanes of one column.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from terrazzo.verify.emulation.arithmetic import pack
from terrazzo.verify.emulation.native.rows import POISON
from terrazzo.verify.emulation.steps import Lanes, Steps, Unsupported
from terrazzo.verify.nvidia.native import blocks, ordering, panels, resources, state
from terrazzo.verify.nvidia.native.state import GRANULE, LANES, MATRIX, READS, TENSOR_LANES, WRITES
from terrazzo.verify.nvidia.operands import Address, Operands
from terrazzo.verify.nvidia.semantics.asynchronous.clusters import check_ranks, in_cta
from terrazzo.verify.nvidia.semantics.asynchronous.descriptors import Descriptor
from terrazzo.verify.nvidia.semantics.asynchronous.loops import (
    each_bit,
    each_chunk,
    each_thread,
    from_thread,
)
from terrazzo.verify.nvidia.semantics.asynchronous.mbarriers import (
    barrier_address,
    shared_address,
    slots_at,
    update,
)
from terrazzo.verify.nvidia.semantics.memory import Blocks, store
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.semantics.tensor_cores import IN_QUAD, QUAD
from terrazzo.verify.nvidia.special_registers import cluster_size
from terrazzo.verify.nvidia.syntax import Group, Malformed, Operand

_UNIT = 32  # Columns are allocated in multiples of this.
_THREAD = np.arange(LANES)
# For each shape of `ld` and `st`: its registers, and for a register each thread's lane and column.
_SHAPES: dict[str, tuple[int, Callable[[int], tuple[np.ndarray, np.ndarray]]]] = {
    "32x32b": (1, lambda at: (_THREAD, 0 * _THREAD + at)),
    "16x32bx2": (1, lambda at: (_THREAD % 16, 0 * _THREAD + at)),
    "16x64b": (1, lambda at: (QUAD + 8 * (IN_QUAD % 2), IN_QUAD // 2 + 2 * at)),
    "16x128b": (2, lambda at: (QUAD + 8 * (at % 2), IN_QUAD + 4 * (at // 2))),
    "16x256b": (4, lambda at: (QUAD + 8 * (at // 2 % 2), 2 * IN_QUAD + at % 2 + 8 * (at // 4))),
}
# For each form of `cp`: the row that each lane gets.
_COPIES: dict[tuple[str, str], Callable[[Lanes], Lanes]] = {
    ("128x256b", ""): lambda lane: lane,
    ("128x128b", ""): lambda lane: lane,
    ("64x128b", "warpx2::02_13"): lambda lane: lane & 63,
    ("64x128b", "warpx2::01_23"): lambda lane: lane & 31 | lane >> 1 & 32,
    ("32x128b", "warpx4"): lambda lane: lane & 31,
}


def group_size(op: Operands) -> int:
    """Takes `.cta_group`. Each CTA of a pair allocates for itself, and neither waits for the other."""
    ctas = int(op.need("cta_group::1", "cta_group::2")[-1])
    if ctas == 2:
        op.steps.fail_if(cluster_size(op.steps) & 1, "tensor memory", "the cluster is not made of pairs")
    return ctas


def group_ranks(steps: Steps, ctas: int) -> Lanes:
    """A bit for this CTA, and in a pair for its peer."""
    return (1 << ctas) - 1 << (Lanes(steps, state.RANK) & -ctas)


def _allocated(steps: Steps, toggled: Lanes | int = 0, rank: Lanes | int = state.RANK) -> Lanes:
    return steps.make(resources.toggle_allocated, rank, steps.join(toggled))


class Place(NamedTuple):
    """An address in tensor memory."""

    rank: Lanes
    lane: Lanes
    column: Lanes

    @classmethod
    def of(cls, op: Operands, operand: Operand, thread: Lanes, rank: Lanes | None = None) -> "Place":
        if not isinstance(operand, Group) or operand.opener != "[" or len(operand.items) != 1:
            raise Malformed("an address should be in square brackets")
        address = op.bits(operand.items[0], "b32").from_lane(thread)
        rank = Lanes(op.steps, state.RANK) if rank is None else rank
        return cls(rank, address.field(16, 14), address.field(0, 16))

    def check(self, columns: Lanes | int, lanes: Lanes | int = 0) -> "Place":
        """Faults unless so many columns from this one are allocated, and it is at lane 0, or at `lanes`."""
        steps, last = self.lane.steps, self.column + columns - 1
        units = (2 << (last >> 5)) - (1 << (self.column >> 5))
        is_outside = (last >= _UNIT * state.TENSOR_UNITS) | units & ~_allocated(steps, 0, self.rank)
        message = "not all columns of tensor memory up to {} are allocated"
        steps.fail_if(is_outside, "wild address", message, last)
        message = "this access of this warp cannot start at lane {} of tensor memory"
        steps.fail_if(self.lane & ~lanes, "wild address", message, self.lane)
        return self

    def at(self, lane: Lanes, column: Lanes) -> Address:
        offset = ((self.column + column) * TENSOR_LANES + self.lane + lane) * 4
        return Address(offset | self.rank << state.RANK_SHIFT, state.TENSOR)


def _units(op: Operands, operand: Operand) -> Lanes:
    columns = op.read(operand, "u32")
    is_wrong = (columns < _UNIT) | (columns > _UNIT * state.TENSOR_UNITS) | columns & columns - 1
    op.steps.fail_if(is_wrong, "tensor memory", "{} columns are no power of two from 32 to 512", columns)
    return columns >> 5


@instruction("tcgen05.alloc")
def _allocate(op: Operands) -> None:
    group_size(op)
    op.whole_warp()
    op.type("b32")
    steps, (a, columns) = op.steps, op.operands(2)
    op.storage.has_tensor_memory = True
    message = "the CTA has relinquished its permit to allocate"
    steps.fail_if(_allocated(steps) & state.RELINQUISHED, "tensor memory", message)
    column = steps.make(resources.allocate, _units(op, columns)) * _UNIT
    address = shared_address(op, a, op.take("shared::cta"))
    store(address, (steps.lane == 0) & 4, 4, column, WRITES | state.ASYNC)  # Triton reuses it with no fence.
    steps.do(ordering.tick)


@instruction("tcgen05.dealloc")
def _deallocate(op: Operands) -> None:
    """It counts as a write, so it races with any access that is not over."""
    group_size(op)
    op.whole_warp()
    op.type("b32")
    steps, (a, columns) = op.steps, op.operands(2)
    units, place = _units(op, columns), Place.of(op, Group("[", (a,)), steps.zero)
    place.check(units * _UNIT)
    steps.do(panels.put, steps.lane + panels.SPARE, steps.constant(POISON))
    with each_chunk(units * (_UNIT * TENSOR_LANES // blocks.BLOCK_WORDS)) as (number, is_present):
        address = place.at(number * blocks.BLOCK_WORDS, steps.zero)
        Blocks(address, is_present, steps.lane * GRANULE).access(WRITES, state.THREAD)
        steps.do(blocks.copy_blocks, steps.constant(panels.SPARE), 1)
    steps.do(ordering.tick)
    _allocated(steps, (1 << units) - 1 << (place.column >> 5))


@instruction("tcgen05.relinquish_alloc_permit")
def _relinquish(op: Operands) -> None:
    group_size(op)
    op.whole_warp()
    _allocated(op.steps, ~_allocated(op.steps) & state.RELINQUISHED)


@instruction("tcgen05.fence::before_thread_sync tcgen05.fence::after_thread_sync")
def _fence(op: Operands) -> None:
    """These only keep ptxas from moving instructions, and Triton does without them."""


@instruction("tcgen05.wait::ld tcgen05.wait::st")
def _wait(op: Operands) -> None:
    op.whole_warp()
    queue = state.TENSOR_LOAD if op.name.endswith("ld") else state.TENSOR_STORE
    op.steps.do(ordering.commit, queue)
    op.steps.do(ordering.retire, queue, 0)


def _load(origin: Address, starts: list[int], offsets: np.ndarray) -> list[Lanes]:
    """Loads a word for each lane from each start. The lanes' `offsets` fill a block."""
    steps = origin.value.steps
    words: list[Lanes] = []
    chunks, own = (steps.per_lane(each.tolist()) for each in (offsets[offsets % GRANULE == 0], offsets))
    for first in range(0, len(starts), LANES):
        some = starts[first : first + LANES]
        address = origin._replace(value=origin.value + steps.per_lane(some))
        Blocks(address, steps.per_lane([-1] * len(some)), chunks).access(READS, state.TENSOR_LOAD)
        loaded = steps.make(blocks.load_blocks, own, rows=len(some))
        words += map(loaded.word, range(len(some)))
    return words


@instruction("tcgen05.ld tcgen05.st")
def _transfer(op: Operands) -> None:
    """A load's registers can be used at once, since the chip tracks those. Its wait is for the memory."""
    op.whole_warp()
    op.type("b32")
    steps, shape, is_load = op.steps, op.need(*_SHAPES), op.name.endswith("ld")
    count = _SHAPES[shape][0] * int(op.need(*(f"x{1 << power}" for power in range(8)))[1:])
    if count > 128:
        raise Malformed(f"{count} registers are over the limit of 128")
    halves = 2 if op.take("pack::16b" if is_load else "unpack::16b") else 1
    operands = op.operands(2 + shape.endswith("x2"))
    fragment, a, *split = operands if is_load else (operands[-1], *operands[:-1])
    apart = _THREAD // 16 * min(op.immediate(split[0]), 1 << 16) if split else 0
    place, first = Place.of(op, a, steps.zero), (Lanes(steps, state.WARP_IN_CTA) & 3) * LANES
    columns = int(np.max((_SHAPES[shape][1](count - 1)[1] + 1) * halves + apart))
    place._replace(lane=place.lane ^ first).check(columns, 0 if shape == "32x32b" else 16)
    origin, registers = place.at(steps.zero, steps.zero), op.vector(fragment, count)
    # Every register has the first one's pattern of lanes, from a start of its own, as has each half of it.
    lanes, column = _SHAPES[shape][1](0)
    offsets = 4 * ((column * halves + apart) * TENSOR_LANES + lanes)
    corners = (_SHAPES[shape][1](at) for at in range(count))
    starts = [
        4 * int((across[0] * halves + half) * TENSOR_LANES + down[0])
        for down, across in corners
        for half in range(halves)
    ]
    if is_load:
        words = _load(origin, starts, offsets)
        for at, register in enumerate(registers):
            op.write(register, "b32", pack(*words[2 * at :][:2]) if halves == 2 else words[at])
        return
    first, counts = origin.value + steps.per_lane(offsets.tolist()), steps.constant(4 // halves)
    for at, start in enumerate(starts):
        word = op.bits(registers[at // halves], "b32") >> 16 * (at % halves)
        store(origin._replace(value=first + start), counts, 4, word, WRITES, state.TENSOR_STORE)


@instruction("tcgen05.cp")
def _copy(op: Operands) -> None:
    ctas = group_size(op)
    form = op.need(*(shape for shape, _ in _COPIES)), op.take(*(spread for _, spread in _COPIES))
    if form not in _COPIES:
        raise Unsupported(f".{form[0]} does not go with this multicast")
    steps, (a, b), chunks = op.steps, op.operands(2), 2 if form[0].endswith("256b") else 1
    with each_thread(op) as thread, each_bit(group_ranks(steps, ctas)) as rank:
        place = Place.of(op, a, thread, rank).check(4 * chunks)
        source = Descriptor.of(from_thread(op.bits(b, "b64"), thread), rank, is_tcgen05=True)
        with each_chunk(steps.constant(chunks * TENSOR_LANES)) as (number, is_present):
            lane, chunk = number & TENSOR_LANES - 1, number >> 7
            data = source.load(source.k_major(_COPIES[form](lane), chunk), is_present)
            for at in range(4):
                store(place.at(lane, chunk * 4 + at), steps.constant(4), 4, data.word(at), WRITES, MATRIX)


@instruction("tcgen05.commit")
def _commit(op: Operands) -> None:
    group_size(op)
    op.need("mbarrier::arrive::one")
    steps, multicasts = op.steps, bool(op.take("multicast::cluster"))
    a, *mask = op.operands(1 + multicasts)
    barrier = barrier_address(op, a, may_be_remote=True)
    if not multicasts:
        update(slots_at(barrier, op.active), op.active, 1, queue=MATRIX)
        return
    with each_thread(op) as thread:
        ranks, is_issuer = op.read(mask[0], "u16").from_lane(thread), steps.lane == thread
        check_ranks(ranks)
        with each_bit(ranks) as rank:
            update(slots_at(in_cta(barrier, rank), is_issuer), is_issuer, 1, queue=MATRIX)
