"""Which memory operations are known to have finished: wait counters, barriers, and the races that remain.

An operation takes effect when it is issued, and leaves a tag on the registers or LDS bytes that it touches. A
wait moves the wave's own clock past it, and barriers carry clocks between waves. Meeting a tag that the clock
has not passed is a fault, whatever order the waves happened to run in.
"""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.native.notes import report, stream_of
from terrazzo.verify.amd.emulator.native.state import (
    BARRIER_WORDS,
    INSTRUCTION_BITS,
    ISSUED,
    MEMBERS,
    QUEUES,
    SIGNALS,
    STREAM_BITS,
    Wave,
)
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.emulation.native.rows import any_lane, fill, word


@tz.function
def _next_tag(wave: Wave, queue: tz.Index) -> tz.Index:
    number, stream = wave.record[ISSUED + queue] + 1, wave.member * QUEUES + queue
    return (number << STREAM_BITS | stream) << INSTRUCTION_BITS | wave.record[rows.PC]


@tz.function
def _is_in_flight(wave: Wave, tag: tz.Index) -> tz.Scalar | bool:
    return tag >> (INSTRUCTION_BITS + STREAM_BITS) > wave.clock[stream_of(tag)]


@tz.function
def retire(wave: Wave, queue: tz.Index, outstanding: tz.Index) -> None:
    stream = wave.member * QUEUES + queue
    wave.clock[stream] = max(wave.clock[stream], wave.record[ISSUED + queue] - outstanding)


@tz.function
def issue(
    wave: Wave,
    queue: tz.Index,
    capacity: tz.Index,
    counted: tz.Index,
    loading: tz.Index,
    first: tz.Index,
    halves: tz.Index,
) -> None:
    """Counts an operation, if any lane of `counted` is set, and tags the half registers that it loads."""
    if any_lane(wave, loading):
        tag = _next_tag(wave, queue)
        for half in range(first, first + halves):
            wave.pending[half] = tag
    if any_lane(wave, counted):
        wave.record[ISSUED + queue] += 1
        retire(wave, queue, capacity)  # The chip stalls until a full counter has room.


@tz.function
def check_use(wave: Wave, use: tz.Index) -> None:
    """Faults if a half register has a load in flight. `use` also names a queue whose loads are exempt."""
    half, queue = divmod(use, QUEUES)
    tag = wave.pending[half]
    if _is_in_flight(wave, tag) and stream_of(tag) % QUEUES != queue:
        report(wave, rows.EARLY_USE, half, tag)


@tz.function
def undo_load(wave: Wave, row: tz.Index, old: tz.Index, load: tz.Index) -> None:
    """Puts a register's `old` value back, if the instruction `load` is in flight to it."""
    tag = wave.pending[2 * row]
    if tag & ((1 << INSTRUCTION_BITS) - 1) == load and _is_in_flight(wave, tag):
        for lane in range(0, wave.lanes, rows.CHUNK):
            rows.write(wave, row, lane, rows.read(wave, old, lane, tz.uint32))


@tz.function
def _check_plane(
    wave: Wave,
    plane: tz.Index,
    start: tz.Index,
    count: tz.Index,
    access: tz.Index,
    queue: tz.Index,
    data: tuple[tz.Index, tz.Index],
) -> None:
    harmless, (row, lane), repeated = 0, data, 1 + state.REPEATED * wave.group_waves
    for at in range(count):
        tag = wave.shadow[plane, start + at]
        if tag == harmless:
            continue
        member, earlier_queue = divmod(stream_of(tag), QUEUES)
        # A wave's queue keeps its order, and a copy from memory cannot overtake its earlier LDS instructions.
        follows = (earlier_queue == queue) | ((earlier_queue == state.LDS) & (access == state.WRITE))
        if (member == wave.member and follows) or not _is_in_flight(wave, tag):
            harmless = tag
            continue
        # Replicated layouts have several waves store the same value, in any order.
        rewrites = access == state.WRITE and (plane == 0 or plane >= repeated)
        if not rewrites or (word(wave, row + (at >> 2), lane) >> (at & 3) * 8) & 0xFF != wave.lds[start + at]:
            report(wave, rows.RACE, start + at, tag)
            return
        wave.shadow[repeated + member, start + at] = tag  # It may yet land on another value.
        wave.status[state.ACCESS_KINDS] |= 1 << state.REPEATED


@tz.function
def track(
    wave: Wave,
    start: tz.Index,
    count: tz.Index,
    access: tz.Index,
    queue: tz.Index,
    data: tuple[tz.Index, tz.Index],
) -> None:
    """Checks one lane's LDS access against earlier ones, and records it. `data` is where its bytes are."""
    kinds = wave.status[state.ACCESS_KINDS] = wave.status[state.ACCESS_KINDS] | 1 << (access & 7)
    readers = 1 << state.READ | 1 << state.ASYNC_READ
    allowed = tz.where(access == state.ATOMIC, 1 << state.ATOMIC, tz.where(access == state.WRITE, 0, readers))
    conflicting = (kinds & ~allowed) | 1 << state.WRITE
    for kind in range(state.WRITE + 1):
        if (conflicting >> (kind & 7)) & 1:
            first = 0 if kind == state.WRITE else 1 + kind * wave.group_waves
            for plane in range(first, first + (1 if kind == state.WRITE else wave.group_waves)):
                _check_plane(wave, plane, start, count, access, queue, data)
    own = 0 if access == state.WRITE else 1 + access * wave.group_waves + wave.member
    tag = _next_tag(wave, queue)
    for at in range(start, start + count):
        wave.shadow[own, at] = tag


@tz.function
def _publish(wave: Wave, barrier: tz.Index) -> None:
    for stream in range(wave.group_waves * QUEUES):
        at = BARRIER_WORDS + 2 * stream
        wave.barriers[barrier, at] = max(wave.barriers[barrier, at], wave.clock[stream])


@tz.function
def signal(wave: Wave, is_first: tz.Index, barrier: tz.Index) -> None:
    _publish(wave, barrier)
    counts = wave.barriers[barrier] if barrier == state.WORKGROUP_BARRIER else wave.cluster_barriers[0]
    fill(wave, is_first, -(counts[SIGNALS] == 0))
    counts[SIGNALS] += 1
    if barrier == state.WORKGROUP_BARRIER:
        wave.record[state.SIGNALLED] = 1


@tz.function
def wait_at(wave: Wave, barrier: tz.Index) -> None:
    wave.record[state.STATE], wave.record[rows.FUEL] = barrier, 0


@tz.function
def end(wave: Wave) -> None:
    """Ends a wave: retires its operations, and takes it out of its barriers."""
    for queue in range(QUEUES):
        retire(wave, queue, 0)
    _publish(wave, state.WORKGROUP_BARRIER)
    counts = wave.barriers[state.WORKGROUP_BARRIER]
    counts[SIGNALS] -= wave.record[state.SIGNALLED]
    counts[MEMBERS] -= 1
    wave.cluster_barriers[0, MEMBERS] -= counts[MEMBERS] == 0
    wave.status[rows.LIVE_WAVES] -= 1
    wait_at(wave, state.ENDED)


@tz.function
def release_barriers(wave: Wave, barriers: tz.Tensor, records: tz.Tensor) -> None:
    """Releases each of the wave's barriers that every member has signalled."""
    for barrier in range(2):
        first = wave.number // tz.maximum(wave.group_waves, 1) if barrier == state.WORKGROUP_BARRIER else 0
        last = first + 1 if barrier == state.WORKGROUP_BARRIER else barriers.shape[0]
        if barriers[first, barrier, SIGNALS] < max(barriers[first, barrier, MEMBERS], 1):
            continue
        barriers[first, barrier, SIGNALS] = 0
        for group in range(first, last):
            for at in range(BARRIER_WORDS, barriers.shape[2], 2):
                barriers[group, barrier, at + 1] = barriers[group, barrier, at]
        for number in range(first * wave.group_waves, last * wave.group_waves):
            records[number, state.RELEASED + barrier] = 1
            records[number, state.SIGNALLED] &= barrier != state.WORKGROUP_BARRIER


@tz.function
def resumes(wave: Wave) -> tz.Scalar | bool:
    """Whether the wave can run. It is woken first if its barrier has been released."""
    barrier = wave.record[state.STATE]
    if barrier < state.RUNNING and wave.record[state.RELEASED + barrier]:
        wave.record[state.RELEASED + barrier], wave.record[state.STATE] = 0, state.RUNNING
        for stream in range(wave.group_waves * QUEUES):
            published = wave.barriers[barrier, BARRIER_WORDS + 2 * stream + 1]
            wave.clock[stream] = max(wave.clock[stream], published)
    return wave.record[state.STATE] == state.RUNNING
