"""Finds races, in shared and global memory. Each granule lists the accesses that a later one may race with.

An access drops the bytes of the earlier ones that it makes redundant, so a list stays about as long as the
number of warps that share the granule.
"""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.verify.emulation.native.memory import store_lane
from terrazzo.verify.emulation.native.rows import PC, RACE, fail, word
from terrazzo.verify.nvidia.native import ordering, state
from terrazzo.verify.nvidia.native.state import (
    BYTES,
    CELL_CLUSTER,
    FREE_CELL,
    GRANULE,
    KIND,
    LANE,
    NEXT,
    SEVERAL_LANES,
    STREAM,
    STRONG,
    TIME,
    WRITES,
    Warp,
)


class Access(NamedTuple):
    """An access within one granule."""

    granule: tz.Index
    place: tz.Index
    size: tz.Index
    kind: tz.Index
    stream: tz.Index
    time: tz.Index
    lane: tz.Index
    data: tz.Index  # The row of the bytes that a write is about to store, or 0 if they are not at hand.


@tz.function
def _is_ordered(warp: Warp, cell: tz.Tensor, access: Access) -> tz.Scalar | bool:
    stream = cell[STREAM].to(tz.int64)
    if cell[CELL_CLUSTER] == warp.status[state.RUNNING_CLUSTER]:
        is_own = (stream == ordering.stream_of(warp, state.THREAD)) & (cell[LANE] == access.lane)
        is_own |= (stream == ordering.stream_of(warp, state.MATRIX)) & (stream == access.stream)
        return is_own | (cell[TIME] <= warp.clock[stream])
    published = ordering.published_by(warp, cell[CELL_CLUSTER].to(tz.int64))
    # The atomic that carries a release comes after it, and is observed by the one that acquires.
    is_released = (cell[TIME] <= published[stream]) | (cell[KIND] & STRONG != 0)
    return is_released & (warp.clock[state.ACQUIRED] == state.WIDE_SCOPE)


@tz.function
def _check(warp: Warp, access: Access, number: tz.Index, overlap: tz.Index) -> None:
    """Faults on an unordered access, unless both store the same values, as replicated layouts do."""
    may_repeat = (access.kind & warp.machine.cells[number, KIND] & WRITES != 0) & (access.data != 0)
    for at in range(access.size):
        place = access.place + at
        if (overlap >> ((place + warp.facts.origin) & (GRANULE - 1))) & 1:
            new = (word(warp, access.data + (at >> 2), access.lane & 31) >> (at & 3) * 8) & 0xFF
            if not may_repeat or new != warp.memory[place]:
                warp.status[state.ACCESS_KIND] = access.kind << 8 | access.lane
                fail(warp, RACE, place + warp.facts.origin, number)


@tz.function
def _check_fence(warp: Warp, access: Access, number: tz.Index) -> None:
    """Faults unless a proxy fence lies between an ordinary access and this one of the async proxy."""
    cell, is_shared = warp.machine.cells[number], access.granule >= warp.facts.shared_granule
    # Triton lets TMA overwrite the one word in which a whole warp has read its tensor memory's address.
    is_exempt = not is_shared or (cell[LANE] == SEVERAL_LANES and cell[BYTES] == 0xF)
    conflicts = (cell[KIND] | tz.where(is_exempt, 0, access.kind)) & WRITES != 0
    view = tz.where(is_shared, state.SHARED_VIEW, state.GLOBAL_VIEW)
    if conflicts and cell[TIME] > warp.clock[view * (warp.clock.shape[0] // state.VIEWS) + cell[STREAM]]:
        fail(warp, state.UNFENCED, access.place + warp.facts.origin, number)


@tz.function
def _new_cell(warp: Warp) -> tz.Index:
    pool = warp.machine.pool
    number = pool[FREE_CELL]
    if number:
        pool[FREE_CELL] = warp.machine.cells[number, NEXT]
    else:
        number = pool[state.USED_CELLS] = pool[state.USED_CELLS] + 1
        if number == warp.machine.cells.shape[0]:
            fail(warp, state.OUT_OF_CELLS, number)
    return number


@tz.function
def track(warp: Warp, access: Access) -> None:
    """Checks an access against the earlier ones, and records it."""
    heads, cells, pool = warp.machine.heads, warp.machine.cells, warp.machine.pool
    touched = ((1 << (access.size & 31)) - 1) << ((access.place + warp.facts.origin) & (GRANULE - 1))
    cluster, lane, foreigners = warp.status[state.RUNNING_CLUSTER], access.lane, 0
    previous, number = 0, heads[access.granule].to(tz.int64)
    while number:
        cell = cells[number]
        following, overlap, kind = cell[NEXT].to(tz.int64), cell[BYTES] & touched, cell[KIND]
        is_redundant = False
        if overlap:
            is_foreign = cell[CELL_CLUSTER] != cluster
            if _is_ordered(warp, cell, access) and not (access.kind & state.NONCOHERENT and kind & WRITES):
                if access.kind & ~kind & state.ASYNC and not is_foreign:
                    _check_fence(warp, access, number)
                is_redundant = (kind & ~access.kind & WRITES) | (access.kind & ~kind & STRONG) == 0
            else:
                reaches = not is_foreign or (kind | access.kind) & state.NARROW == 0
                if (kind | access.kind) & WRITES and not (kind & access.kind & STRONG and reaches):
                    _check(warp, access, number, overlap)
                if kind == access.kind and is_foreign:  # One such access stands for all other clusters'.
                    is_redundant, foreigners = overlap & ~foreigners == 0, foreigners | overlap
                elif kind == access.kind and cell[STREAM] == access.stream and overlap == touched:
                    is_redundant, lane = True, tz.where(cell[LANE] == lane, lane, SEVERAL_LANES)
        if is_redundant:
            cell[BYTES] &= ~overlap.to(tz.int32)
        if cell[BYTES]:
            previous = number
        else:
            if previous:
                cells[previous, NEXT] = cell[NEXT]
            else:
                heads[access.granule] = cell[NEXT]
            cell[NEXT], pool[FREE_CELL] = pool[FREE_CELL], number
        number = following
    number = _new_cell(warp)
    fields = heads[access.granule], access.stream, access.time, access.kind, touched, lane
    for at, value in enumerate((*fields, warp.record[PC], cluster)):
        cells[number, at] = value
    heads[access.granule] = number


@tz.function
def track_lanes(warp: Warp, counts: tz.Index, kind: tz.Index, queue: tz.Index, data: tz.Index) -> None:
    """Tracks each lane's located access, of at most a granule. With a row of `data`, it stores them too."""
    stream, time = ordering.stream_of(warp, queue), ordering.time_of(warp, queue)
    if queue == state.LANDING:
        stream = warp.record[state.LANDING_STREAM]
    for lane in range(warp.lanes):
        count, granule = word(warp, counts, lane), warp.machine.granules[lane]
        if warp.facts.checks_races and count != 0 and granule != state.UNTRACKED:
            track(warp, Access(granule, warp.places[lane], count, kind, stream, time, lane, data))
        if data:
            store_lane(warp, data, count, lane)


@tz.function
def forget(machine: state.Machine, first: tz.Index, count: tz.Index) -> None:
    """Frees the cells of some granules."""
    for granule in range(first, first + count):
        while machine.heads[granule]:
            number = machine.heads[granule].to(tz.int64)
            machine.heads[granule] = machine.cells[number, NEXT]
            machine.cells[number, NEXT], machine.pool[FREE_CELL] = machine.pool[FREE_CELL], number
