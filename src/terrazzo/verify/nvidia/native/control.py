"""Divergence and reconvergence. Each lane has a program counter, and the lanes at the lowest one run.

Lanes that cannot go on, or that are polling, wait for the warp's next turn, so the others make progress.
"""

import terrazzo as tz
from terrazzo.verify.emulation.native.crosslane import bits_of_mask, lane_bits
from terrazzo.verify.emulation.native.rows import CHUNK, NEXT_PC, NEXT_STEP, PC, fail, read, word, write
from terrazzo.verify.nvidia.native import ordering, state
from terrazzo.verify.nvidia.native.state import GROUP, LIVE, MASK, PCS, WAITING, Warp

_NOWHERE = 1 << 30


@tz.function
def chunk_of(lanes: tz.Index, first: tz.Index) -> tz.Vector:
    """Whether each lane of a chunk is in the set `lanes`."""
    return (tz.splat(lanes >> (first & 31), CHUNK).to(tz.uint32) & lane_bits()) != 0


@tz.function
def _set(warp: Warp, row: tz.Index, lanes: tz.Index, value: tz.Index) -> None:
    for lane in range(0, warp.lanes, CHUNK):
        old = read(warp, row, lane, tz.uint32)
        write(warp, row, lane, tz.where(chunk_of(lanes, lane), tz.splat(value, CHUNK).to(tz.uint32), old))


@tz.function
def _lanes_with(warp: Warp, row: tz.Index, value: tz.Index) -> tz.Index:
    lanes = 0
    for lane in range(0, warp.lanes, CHUNK):
        found = tz.where(
            read(warp, row, lane, tz.uint32) == tz.splat(value, CHUNK).to(tz.uint32), lane_bits(), 0
        )
        lanes |= tz.sum(found).to(tz.int64) << (lane & 31)
    return lanes


@tz.function
def _leave(warp: Warp, lanes: tz.Index, pc: tz.Index) -> None:
    """Takes lanes out of the running group, to go on at `pc`."""
    _set(warp, PCS, lanes, pc)
    warp.record[GROUP] &= ~lanes


@tz.function
def regroup(warp: Warp) -> tz.Scalar | bool:
    """Picks the lanes that run next. Returns whether any can."""
    record = warp.record
    _leave(warp, record[GROUP], record[NEXT_PC])
    lowest = tz.splat(_NOWHERE, CHUNK, tz.uint32)
    for lane in range(0, warp.lanes, CHUNK):
        is_ready = chunk_of(record[LIVE] & ~record[WAITING], lane)
        lowest = tz.where(is_ready, tz.minimum(lowest, read(warp, PCS, lane, tz.uint32)), lowest)
    pc = record[NEXT_PC] = tz.min(lowest).to(tz.int64)
    record[GROUP] = _lanes_with(warp, PCS, pc) & record[LIVE]
    record[WAITING] &= ~record[GROUP]
    return pc != _NOWHERE


@tz.function
def branch(warp: Warp, target: tz.Index) -> None:
    record = warp.record
    rests = (target <= record[PC]) & (record[state.POLLS] != 0)
    if record[MASK] == record[GROUP] and not rests:
        record[NEXT_PC] = target
    else:
        _leave(warp, record[MASK], target)
        if rests:
            record[WAITING] |= record[MASK]
            record[state.POLLS] = 0


@tz.function
def branch_each(warp: Warp, targets: tz.Index) -> None:
    for lane in range(warp.lanes):
        if word(warp, state.ACTIVE, lane):
            warp.file[PCS * warp.row + lane] = warp.file[targets * warp.row + lane]
    warp.record[GROUP] &= ~warp.record[MASK]


@tz.function
def poll(warp: Warp) -> None:
    """Notes that the lanes may be waiting for others, so that they give way when their loop repeats."""
    warp.record[state.POLLS] = 1


@tz.function
def retry(warp: Warp) -> None:
    """Abandons the instruction's later steps. Its lanes run it again when others join them, or next turn."""
    _leave(warp, warp.record[MASK], warp.record[PC])
    warp.record[WAITING] |= warp.record[MASK]
    warp.record[NEXT_STEP], warp.record[state.RETRIES] = _NOWHERE, 1


@tz.function
def _absent(warp: Warp, members: tz.Index) -> tz.Index:
    """The live lanes that the active ones name in their `members`, and that are not with them."""
    named = 0
    if warp.record[MASK] != warp.record[LIVE]:
        for lane in range(warp.lanes):
            named |= word(warp, members, lane) & word(warp, state.ACTIVE, lane)
    return named & warp.record[LIVE] & ~warp.record[MASK]


@tz.function
def converge(warp: Warp, members: tz.Index) -> None:
    """Waits until all the members execute this instruction together."""
    if _absent(warp, members):
        retry(warp)
    else:
        ordering.tick(warp)


@tz.function
def converge_warp(warp: Warp, fault: tz.Index) -> None:
    """Waits until all 32 lanes execute this instruction together. The fault names one that never can."""
    lanes = warp.record[MASK]
    if lanes != warp.record[LIVE]:
        retry(warp)
    elif lanes == state.ALL_LANES:
        ordering.tick(warp)
    else:
        missing = 0
        while lanes >> (missing & 31) & 1:
            missing += 1
        fail(warp, fault, missing)


@tz.function
def meet(warp: Warp, members: tz.Index, meeting: tz.Index) -> None:
    """Waits until each member is at some instruction with this `meeting`. The last to come go through it."""
    absent = _absent(warp, members)
    if absent & ~_lanes_with(warp, state.MEETINGS, meeting):
        _set(warp, state.MEETINGS, warp.record[MASK], meeting)
        retry(warp)
        return
    _set(warp, state.MEETINGS, warp.record[MASK] | absent, 0)
    for lane in range(0, warp.lanes, CHUNK):
        write(warp, PCS, lane, read(warp, PCS, lane, tz.uint32) + chunk_of(absent, lane).to(tz.uint32))
    warp.record[WAITING] &= ~absent
    ordering.tick(warp)


@tz.function
def guarded_lanes(warp: Warp, guard: tz.Index) -> tz.Index:
    """The lanes of the running group that a GUARD lets execute."""
    lanes = warp.record[GROUP]
    if guard != 0:
        holds = bits_of_mask(warp, abs(guard))
        lanes &= tz.where(guard < 0, ~holds, holds)
    return lanes
