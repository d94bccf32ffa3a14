"""Finds races, in shared and global memory. Each granule lists the accesses that a later one may race with.

An access drops the bytes of the earlier ones that it makes redundant, so a list stays about as long as the
number of warps that share the granule. A list never changes, so the granules of a tile that only TMA and
the matrix units touch can share one, and an access to them all is checked once.
"""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.verify.emulation.native.memory import store_lane
from terrazzo.verify.emulation.native.rows import PC, RACE, fail, word
from terrazzo.verify.nvidia.native import ordering, state
from terrazzo.verify.nvidia.native.state import (
    BYTES,
    CELL_CLUSTER,
    CELL_COUNT,
    CELL_WORDS,
    GRANULE,
    KIND,
    LANE,
    LAST_STAMP,
    OWNERS,
    SEVERAL_LANES,
    STAMP,
    STREAM,
    STRONG,
    SUCCESSOR,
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
def _allocate(warp: Warp, count: tz.Index) -> tz.Index:
    """Returns a history with room for so many cells."""
    cells, pool, size_class = warp.machine.cells, warp.machine.pool, 1
    while count >> (size_class & 31):
        size_class += 1
    history = pool[state.FREE_BLOCKS + size_class]
    if history:
        pool[state.FREE_BLOCKS + size_class] = following = cells[history, state.NEXT_FREE]
        tz.prefetch(cells, (following, 0))
    else:
        history = pool[state.USED_CELLS] + 2
        pool[state.USED_CELLS] += 1 << (size_class & 31)
        if pool[state.USED_CELLS] + 2 > cells.shape[0]:
            fail(warp, state.OUT_OF_CELLS, cells.shape[0] // 2)
    cells[history, state.SIZE_CLASS], cells[history, OWNERS], cells[history, STAMP] = size_class, 0, 0
    return history


@tz.function
def _free(machine: state.Machine, history: tz.Index) -> None:
    free_list = state.FREE_BLOCKS + machine.cells[history, state.SIZE_CLASS].to(tz.int64)
    machine.cells[history, state.NEXT_FREE], machine.pool[free_list] = machine.pool[free_list], history


@tz.function
def _assign(machine: state.Machine, granule: tz.Index, history: tz.Index) -> None:
    old, machine.heads[granule] = machine.heads[granule].to(tz.int64), history
    machine.cells[history, OWNERS] += 1
    machine.cells[old, OWNERS] -= 1
    if old and not machine.cells[old, OWNERS]:
        _free(machine, old)


@tz.function
def _extended(warp: Warp, access: Access, old: tz.Index) -> tuple[tz.Index, tz.Scalar | bool]:
    """Checks an access against a history. Returns the next one, and whether the data had no part in that."""
    cells, count = warp.machine.cells, warp.machine.cells[old, CELL_COUNT].to(tz.int64)
    touched = ((1 << (access.size & 31)) - 1) << ((access.place + warp.facts.origin) & (GRANULE - 1))
    cluster, lane, foreigners = warp.status[state.RUNNING_CLUSTER], access.lane, 0
    new, kept, is_general = _allocate(warp, count + 1), 1, True
    for number in range(old + 1, old + 1 + count):
        cell = cells[number]
        overlap, kind = cell[BYTES] & touched, cell[KIND]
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
                    is_general = False
                if kind == access.kind and is_foreign:  # One such access stands for all other clusters'.
                    is_redundant, foreigners = overlap & ~foreigners == 0, foreigners | overlap
                elif kind == access.kind and cell[STREAM] == access.stream and overlap == touched:
                    is_redundant, lane = True, tz.where(cell[LANE] == lane, lane, SEVERAL_LANES)
        left = cell[BYTES] & ~tz.where(is_redundant, overlap, 0)
        if left:
            kept += 1
            cells[new + kept][tz.lanes(0, CELL_WORDS)] = cell[tz.lanes(0, CELL_WORDS)]
            cells[new + kept, BYTES] = left
    cells[new, CELL_COUNT] = kept
    fields = access.stream, access.time, access.kind, touched, lane, warp.record[PC], cluster
    for at, value in enumerate(fields):
        cells[new + 1, at] = value
    return new, is_general


@tz.function
def track(warp: Warp, access: Access, may_share: tz.Scalar | bool) -> None:
    """Checks and records an access. Those of one step that `may_share` differ only in their place."""
    machine, cells = warp.machine, warp.machine.cells
    old, stamp = machine.heads[access.granule].to(tz.int64), machine.pool[LAST_STAMP]
    if may_share and cells[old, STAMP] == stamp:
        new = cells[old, SUCCESSOR].to(tz.int64)
    else:
        if cells[old, STAMP] == -stamp:  # Another lane has been here, so a successor may be freed.
            stamp = machine.pool[LAST_STAMP] = stamp + 1
        new, is_general = _extended(warp, access, old)
        if may_share and is_general:
            if cells[new, CELL_COUNT] == 1:  # As if it had been empty, which joins histories that had parted.
                if cells[0, STAMP] == stamp:
                    _free(machine, new)
                    new = cells[0, SUCCESSOR].to(tz.int64)
                cells[0, STAMP], cells[0, SUCCESSOR] = stamp, new
            cells[old, STAMP], cells[old, SUCCESSOR], cells[new, STAMP] = stamp, new, -stamp
    _assign(machine, access.granule, new)


@tz.function
def track_lanes(warp: Warp, counts: tz.Index, kind: tz.Index, queue: tz.Index, data: tz.Index) -> None:
    """Tracks each lane's located access, of at most a granule. With a row of `data`, it stores them too."""
    stream, time = ordering.stream_of(warp, queue), ordering.time_of(warp, queue)
    if queue == state.LANDING:
        stream = warp.record[state.LANDING_STREAM]
    warp.machine.pool[LAST_STAMP] += 1
    # Beyond 31 bits, a stamp would not fit in a header.
    is_bulk = (queue > state.COPY) & (warp.machine.pool[LAST_STAMP] < (1 << 31) - state.LANES)
    for lane in range(warp.lanes * warp.facts.checks_races):  # So that the lanes' cache misses overlap.
        granule = warp.machine.granules[lane]
        if word(warp, counts, lane) != 0 and granule != state.UNTRACKED:
            for line in tz.unrolled(2):
                tz.prefetch(warp.machine.cells, (warp.machine.heads[granule] + 2 * line, 0))
    for lane in range(warp.lanes):
        count, granule = word(warp, counts, lane), warp.machine.granules[lane]
        if warp.facts.checks_races and count != 0 and granule != state.UNTRACKED:
            may_share = is_bulk & (count == GRANULE) & (granule >= warp.facts.shared_granule)
            track(warp, Access(granule, warp.places[lane], count, kind, stream, time, lane, data), may_share)
        if data:
            store_lane(warp, data, count, lane)


@tz.function
def forget(machine: state.Machine, first: tz.Index, count: tz.Index) -> None:
    """Empties the histories of some granules."""
    for granule in range(first, first + count):
        _assign(machine, granule, 0)
