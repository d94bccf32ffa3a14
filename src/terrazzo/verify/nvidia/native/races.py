"""Finds races, in shared and global memory. Each granule lists the accesses that a later one may race with.

An access drops the bytes of the earlier ones that it makes redundant, so a list stays about as long as the
number of warps that share the granule. A list never changes, so granules with the same past share one, and an
instruction's access to them all is checked once. For that, a cell names a lane only if it has to: which lane
touched a byte is noted beside the byte, and matters only until that warp's next `.sync`.
"""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.verify.emulation.native.memory import store_lane
from terrazzo.verify.emulation.native.rows import CHUNK, PC, RACE, fail, word
from terrazzo.verify.nvidia.native import ordering, state
from terrazzo.verify.nvidia.native.state import (
    ASKED,
    BYTES,
    CELL_CLUSTER,
    CELL_COUNT,
    CELL_WORDS,
    GRANULE,
    KEY,
    KIND,
    LANE,
    NEW,
    NOTED,
    NOTES,
    OLD,
    OWNERS,
    SEVERAL_LANES,
    STREAM,
    STRONG,
    TIME,
    USES,
    WRITES,
    Warp,
)

_ALL_BYTES = (1 << GRANULE) - 1
_UNIQUE = -1  # In place of the bytes ASKED about: the outcome depends on the data, or on the lane's number.
_GOLDEN = 0x9E3779B1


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
def _offset(warp: Warp, access: Access) -> tz.Index:
    return (access.place + warp.facts.origin) & (GRANULE - 1)


@tz.function
def _is_ordered(warp: Warp, cell: tz.Tensor, access: Access) -> tz.Scalar | bool:
    """Whether a cell's access is over for every lane of the warp."""
    stream = cell[STREAM].to(tz.int64)
    if cell[CELL_CLUSTER] == warp.status[state.RUNNING_CLUSTER]:
        is_in_order = (stream == ordering.stream_of(warp, state.MATRIX)) & (stream == access.stream)
        return is_in_order | (cell[TIME] <= warp.clock[stream])
    published = ordering.published_by(warp, cell[CELL_CLUSTER].to(tz.int64))
    # The atomic that carries a release comes after it, and is observed by the one that acquires.
    is_released = (cell[TIME] <= published[stream]) | (cell[KIND] & STRONG != 0)
    return is_released & (warp.clock[state.ACQUIRED] == state.WIDE_SCOPE)


@tz.function
def _needs_notes(warp: Warp, cell: tz.Tensor) -> tz.Scalar | bool:
    """Whether a cell's warp may yet ask which of its lanes are noted. Another cluster's always may."""
    if cell[LANE] != NOTED or cell[CELL_CLUSTER] != warp.status[state.RUNNING_CLUSTER]:
        return cell[LANE] == NOTED
    stream = cell[STREAM].to(tz.int64)
    return cell[TIME] > warp.machine.clocks[(stream - state.FIRST_STREAM) // state.QUEUES, stream]


@tz.function
def _in_each_byte(number: tz.Index) -> tz.Vector:
    return tz.splat(number, GRANULE).to(tz.uint8)


@tz.function
def _noted_bytes(warp: Warp, access: Access) -> tz.Index:
    """A bit for each byte of the granule for which the access's lane is noted."""
    noted = warp.machine.noted_lanes[tz.lanes(access.granule * GRANULE, GRANULE)]
    bits = tz.vector([1 << at % 8 for at in range(GRANULE)], tz.uint8)
    halves = tz.where(noted == _in_each_byte(access.lane), bits, 0).bitcast(tz.uint64)
    low, high = [(half * 0x0101010101010101 >> 56).to(tz.int64) for half in halves]  # Adds the bytes.
    return low | high << 8


@tz.function
def _note_lane(warp: Warp, access: Access) -> None:
    at, noted = tz.lanes(access.granule * GRANULE, GRANULE), warp.machine.noted_lanes
    offsets = tz.vector(list(range(GRANULE)), tz.uint8) - _in_each_byte(_offset(warp, access))
    noted[at] = tz.where(offsets < _in_each_byte(access.size), _in_each_byte(access.lane), noted[at])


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
    cells[history, state.SIZE_CLASS], cells[history, OWNERS] = size_class, 0
    return history


@tz.function
def _free(machine: state.Machine, history: tz.Index) -> None:
    free_list = state.FREE_BLOCKS + machine.cells[history, state.SIZE_CLASS].to(tz.int64)
    machine.cells[history, state.NEXT_FREE], machine.pool[free_list] = machine.pool[free_list], history


@tz.function
def _disown(machine: state.Machine, history: tz.Index, count: tz.Index) -> None:
    machine.cells[history, OWNERS] -= count
    if history and not machine.cells[history, OWNERS]:
        _free(machine, history)
        if machine.pool[state.LAST_OVERWRITE] == history:
            machine.pool[state.LAST_OVERWRITE] = 0


@tz.function
def _cell(machine: state.Machine, number: tz.Index) -> tz.Vector:
    return machine.cells[number][tz.lanes(0, CELL_WORDS)]


@tz.function
def _put_first(machine: state.Machine, history: tz.Index, cell: tz.Vector) -> None:
    """Fills a history's first cell. It absorbs the second, if that differs only in its bytes."""
    cells, count = machine.cells, machine.cells[history, CELL_COUNT].to(tz.int64)
    is_bytes = tz.vector(list(range(CELL_WORDS)), tz.int32) == BYTES
    if count > 1 and tz.all((_cell(machine, history + 2) == cell) | is_bytes):
        cell |= _cell(machine, history + 2)
        cells[history, CELL_COUNT] = count - 1
        for number in range(history + 2, history + count):
            cells[number][tz.lanes(0, CELL_WORDS)] = _cell(machine, number + 1)
    cells[history + 1][tz.lanes(0, CELL_WORDS)] = cell


@tz.function
def _extended(warp: Warp, access: Access, old: tz.Index, noted: tz.Index) -> tuple[tz.Index, tz.Index]:
    """Checks an access against a history. Returns the next one, and the bits of `noted` that had a say."""
    cells, count = warp.machine.cells, warp.machine.cells[old, CELL_COUNT].to(tz.int64)
    touched = ((1 << (access.size & 31)) - 1) << _offset(warp, access)
    cluster, own = warp.status[state.RUNNING_CLUSTER], ordering.stream_of(warp, state.THREAD)
    lane = tz.where((access.stream == own) & (access.lane != SEVERAL_LANES), NOTED, SEVERAL_LANES)
    new, kept, foreigners, asked, claimed = _allocate(warp, count + 1), 1, 0, 0, 0
    for number in range(old + 1, old + 1 + count):
        cell = cells[number]
        left, kind = cell[BYTES].to(tz.int64), cell[KIND]
        if left & touched:
            is_foreign, unordered = cell[CELL_CLUSTER] != cluster, left & touched
            if not (access.kind & state.NONCOHERENT and kind & WRITES):
                if _is_ordered(warp, cell, access):
                    unordered = 0
                elif cell[STREAM] == own and not is_foreign and cell[LANE] == NOTED:
                    asked, unordered = asked | unordered, unordered & ~noted
                elif cell[STREAM] == own and not is_foreign and cell[LANE] != SEVERAL_LANES:
                    asked, unordered = _UNIQUE, tz.where(cell[LANE] == access.lane, 0, unordered)
            if left & touched != unordered:
                if access.kind & ~kind & state.ASYNC and not is_foreign:
                    _check_fence(warp, access, number)
                if (kind & ~access.kind & WRITES) | (access.kind & ~kind & STRONG) == 0:
                    left &= ~touched | unordered
            if unordered:
                reaches = not is_foreign or (kind | access.kind) & state.NARROW == 0
                if (kind | access.kind) & WRITES and not (kind & access.kind & STRONG and reaches):
                    _check(warp, access, number, unordered)
                    asked = _UNIQUE
                if kind == access.kind and is_foreign:  # One such access stands for all other clusters'.
                    left, foreigners = left & ~(unordered & foreigners), foreigners | unordered
                elif kind == access.kind and cell[STREAM] == access.stream and unordered == touched:
                    left, lane = left & ~touched, SEVERAL_LANES
            if lane == NOTED and left & touched and _needs_notes(warp, cell):
                claimed |= left & touched
        if left:
            kept += 1
            cells[new + kept][tz.lanes(0, CELL_WORDS)] = cell[tz.lanes(0, CELL_WORDS)]
            cells[new + kept, BYTES] = left
    if lane == NOTED and claimed & ~noted:
        lane, asked = access.lane, _UNIQUE
    cells[new, CELL_COUNT] = kept
    fields = access.stream, access.time, access.kind, touched, lane, warp.record[PC], cluster, 0
    _put_first(warp.machine, new, tz.vector(fields, tz.int64).to(tz.int32))
    return new, asked | claimed


@tz.function
def _joined(machine: state.Machine, old: tz.Index, new: tz.Index) -> tz.Index:
    """A history that can stand for `new`, so that granules whose pasts differed share one again."""
    cells, first, last = machine.cells, _cell(machine, new + 1), machine.pool[state.LAST_OVERWRITE]
    is_overwrite = (cells[new, CELL_COUNT] == 1) & (cells[new + 1, BYTES] == _ALL_BYTES)
    twin = tz.where(is_overwrite, last, old)  # The access may repeat the latest of either.
    if twin and tz.all(_cell(machine, twin + 1) == first):
        _free(machine, new)
        return twin
    if is_overwrite:
        machine.pool[state.LAST_OVERWRITE] = new
    return new


@tz.function
def _key(warp: Warp, access: Access) -> tz.Index:
    return warp.machine.heads[access.granule].to(tz.int64) << 9 | access.size << 4 | _offset(warp, access)


@tz.function
def _transition(warp: Warp, access: Access, made: tz.Index) -> tuple[tz.Index, tz.Index]:
    """Finds an access's transition among the `made` ones of its step, or adds it. Gives the new count too."""
    machine, key = warp.machine, _key(warp, access)
    old = machine.heads[access.granule].to(tz.int64)
    slot = key * _GOLDEN >> 32 - state.TRANSITION_BITS & (1 << state.TRANSITION_BITS) - 1
    number = machine.recent[slot]
    known = machine.transitions[number]
    if (
        number >= made
        or known[KEY] != key
        or (known[ASKED] and _noted_bytes(warp, access) & known[ASKED] != known[state.ANSWER])
    ):
        noted = _noted_bytes(warp, access) if old and access.lane != SEVERAL_LANES else 0
        new, asked = _extended(warp, access, old, noted)
        key, notes = tz.where(asked == _UNIQUE, -1, key), (machine.cells[new + 1, LANE] == NOTED).to(tz.int64)
        for at, value in enumerate((key, old, _joined(machine, old, new), 0, asked, noted & asked, notes)):
            machine.transitions[made, at] = value
        number = machine.recent[slot] = made
        made += 1
    return number, made


@tz.function
def _settle(machine: state.Machine, made: tz.Index) -> None:
    """Counts the owners that a step's transitions have moved. Until now, no history could be freed."""
    for number in range(made):
        machine.cells[machine.transitions[number, NEW], OWNERS] += machine.transitions[number, USES]
    for number in range(made):
        _disown(machine, machine.transitions[number, OLD], machine.transitions[number, USES])


@tz.function
def _stamp(warp: Warp, queue: tz.Index) -> tuple[tz.Index, tz.Index]:
    """The stream and the time of an access in a queue."""
    is_landing = queue == state.LANDING
    stream = tz.where(is_landing, warp.record[state.LANDING_STREAM], ordering.stream_of(warp, queue))
    return stream, ordering.time_of(warp, queue)


@tz.function
def track_lanes(warp: Warp, counts: tz.Index, kind: tz.Index, queue: tz.Index, data: tz.Index) -> None:
    """Tracks each lane's located access, of at most a granule. With a row of `data`, it stores them too."""
    machine, (stream, time) = warp.machine, _stamp(warp, queue)
    granules = machine.granules[tz.lanes(0, state.LANES)]
    is_tracked = warp.facts.checks_races and tz.any(granules != state.UNTRACKED)
    # Neighbours that share a granule take turns far apart, so that runs of lanes have the same transition.
    stride = 1 if word(warp, counts, 0) == GRANULE else 2 if word(warp, counts, 0) == GRANULE // 2 else 4
    made: tz.Index = 0
    number: tz.Index = 0
    last_key, new, notes, uses = -1, 0, 0, 0
    for turn in range(0, stride * warp.lanes if data or is_tracked else 0, stride):
        lane = turn % state.LANES + turn // state.LANES
        count, granule = word(warp, counts, lane), machine.granules[lane]
        if is_tracked and granule != state.UNTRACKED and count != 0:
            access = Access(granule, warp.places[lane], count, kind, stream, time, lane, data)
            if _key(warp, access) != last_key:
                machine.transitions[number, USES] += uses
                number, made = _transition(warp, access, made)
                known, uses = machine.transitions[number], 0
                last_key, new, notes = tz.where(known[ASKED] != 0, -1, known[KEY]), known[NEW], known[NOTES]
            machine.heads[granule], uses = new, uses + 1
            if notes:
                _note_lane(warp, access)
        if data:
            store_lane(warp, data, count, lane)
    machine.transitions[number, USES] += uses
    _settle(machine, made)


@tz.function
def track_blocks(warp: Warp, kind: tz.Index, queue: tz.Index) -> None:
    """Tracks an access of the whole warp to the located blocks, a run of equal histories at a time."""
    machine, (stream, time), at = warp.machine, _stamp(warp, queue), 0
    made: tz.Index = 0
    end = warp.status[state.LOCATED_BLOCKS] * state.BLOCK_CHUNKS * warp.facts.checks_races
    heads = machine.heads[warp.facts.shared_granule :]
    while at < end:
        first, chunk = at, machine.chunks[at].to(tz.int64)
        granule, place = warp.facts.shared_granule + chunk, warp.facts.shared_place + chunk * GRANULE
        access = Access(granule, place, GRANULE, kind, stream, time, SEVERAL_LANES, 0)
        number, made = _transition(warp, access, made)
        transition = machine.transitions[number]
        old, new = transition[OLD].to(tz.int32), transition[NEW].to(tz.int32)
        while at < end and heads[machine.chunks[at]] == old:
            heads[machine.chunks[at]] = new
            at += 1
        transition[USES] += at - first
    _settle(machine, made)


@tz.function
def forget(machine: state.Machine, first: tz.Index, count: tz.Index) -> None:
    """Empties the histories of some granules."""
    for start in range(first, first + count, CHUNK):
        if tz.any(machine.heads[tz.lanes(start, CHUNK)]):
            for granule in range(start, start + CHUNK):
                _disown(machine, machine.heads[granule].to(tz.int64), 1)
            machine.heads[tz.lanes(start, CHUNK)] = 0
