"""The loop that traces one workgroup: the emulator's steps, for branches and addresses alone.

It writes nothing to global memory, and reads zero outside the launch's buffers.
"""

from typing import NamedTuple

import terrazzo as tz
from terrazzo.verify.amd.emulator.native import interpreter, memory, ordering, state
from terrazzo.verify.amd.emulator.native.state import ROW
from terrazzo.verify.emulation.native import crosslane, rows
from terrazzo.verify.emulation.native import memory as transfers
from terrazzo.verify.emulation.native.rows import fail, fill, word
from terrazzo.verify.emulation.native.stepping import COMMON_STEPS, Step, argument_counts, take_step

# An instruction's columns.
FIRST_STEP, MODE, IS_BRANCH, IS_ACCESS, PLAN_WORDS = range(5)
# What is done with an instruction. SAMPLE is LOCATE for its first run, and SKIP from then on.
SKIP, SAMPLE, LOCATE, RUN = range(4)
# An access's columns: the bytes that its lanes could move, its requests, those that miss the L1 cache, those
# that are the workgroup's first for their line, its buffer, and its first line.
BYTES, REQUESTS, MISSES, FRESH, BUFFER, FIRST_LINE, ACCESS_WORDS = range(7)
# The rest of a wave's record.
EXECUTED, BRANCHES, ACCESSES, ARRIVALS, STATE, LAST_LOAD, IS_POLLING, WAVE_WORDS = range(4, 12)
RUNNING, WAITING, ENDED = range(3)
# The rest of the status.
SERIAL, FILLS, LDS_PARTS, MOVES_DATA, STATUS_WORDS = range(rows.OTHER_TAG + 1, rows.OTHER_TAG + 6)
START, END, USES, REGION_WORDS = range(4)  # A region's columns.
IS_READ, IS_WRITTEN, STEERS = 1, 2, 4  # Its uses. STEERS: the trace depends on its contents.
KEY, LAST_ACCESS, FILLED, LINE_WORDS = range(4)  # What is remembered of a cache line.

READ_BITS, WRITE_BITS = 7, 6  # A request reads a line of 128 bytes, or writes up to 64.
L1_LINES, REMEMBERED_BITS = 256, 13
ZERO_BYTES = 64  # Of `private`, before LDS and scratch.
_TURN, _HASH = 256, 0x1E3779B97F4A7C15


class Wave(NamedTuple):
    number: tz.Index
    lanes: tz.Index
    record: tz.Tensor
    file: tz.Tensor
    places: tz.Tensor
    tables: tz.Tensor
    regions: tz.Tensor
    memory: tz.Tensor  # All of the host's, as bytes from `origin`. Zeros, LDS and scratch come first.
    origin: tz.Index
    lds_bytes: tz.Index
    scratch_bytes: tz.Index
    private_bytes: tz.Index
    first_constant: tz.Index
    access: tz.Tensor  # That of the current instruction.
    lines: tz.Tensor
    lds_samples: tz.Tensor  # For each instruction and its two parts, each lane's address, then the size.
    status: tz.Tensor
    row: int = ROW


@tz.function
def _region_of(wave: Wave, address: tz.Index) -> tz.Index:
    region = wave.status[rows.LAST_REGION]
    if address < wave.regions[region, START] or address >= wave.regions[region, END]:
        for region in range(wave.regions.shape[0]):  # The last holds every address.
            if wave.regions[region, START] <= address < wave.regions[region, END]:
                break
        wave.status[rows.LAST_REGION] = region if region < wave.regions.shape[0] - 1 else 0
    return region


@tz.function
def _request(wave: Wave, line: tz.Index, writes: tz.Index) -> None:
    key, status = 2 * line + writes + 1, wave.status
    seen = wave.lines[(key * _HASH >> 64 - REMEMBERED_BITS) & (1 << REMEMBERED_BITS) - 1]
    is_fresh = seen[KEY] != key
    if is_fresh or seen[LAST_ACCESS] != status[SERIAL]:
        wave.access[REQUESTS] += 1
        wave.access[FRESH] += is_fresh
        if is_fresh or writes or status[FILLS] - seen[FILLED] > L1_LINES:
            wave.access[MISSES] += 1
            status[FILLS] += 1 - writes
            seen[FILLED] = status[FILLS]
        seen[KEY], seen[LAST_ACCESS] = key, status[SERIAL]


@tz.function
def _notice_polling(wave: Wave, address: tz.Index) -> None:
    """A wave that repeats a load, with no scalar register changed, waits for another workgroup."""
    signature = address * _HASH + wave.record[rows.PC]
    for row in range(state.SCALAR_ROWS):
        signature = signature * 31 + word(wave, row, 0)
    wave.record[IS_POLLING] = signature == wave.record[LAST_LOAD]
    wave.record[LAST_LOAD] = signature


@tz.function
def locate_global(wave: Wave, addresses: tz.Index, counts: tz.Index, writes: tz.Index) -> None:
    bits, previous, first = tz.where(writes, WRITE_BITS, READ_BITS), -1, 0
    widest: tz.Index = 0
    for lane in range(wave.lanes):
        count = word(wave, counts, lane)
        if count == 0:
            continue
        address = word(wave, addresses, lane) | word(wave, addresses + 1, lane) << 32
        # A GPU's allocator would start each buffer at a cache line, wherever the host's has put it.
        region = _region_of(wave, address)
        place = (region << 44) + address - wave.regions[region, START]
        if widest == 0:
            first, wave.access[BUFFER], wave.access[FIRST_LINE] = address, region, place >> READ_BITS
            wave.regions[region, USES] |= tz.where(writes, IS_WRITTEN, IS_READ)
        widest = tz.maximum(widest, count)
        if place >> (bits & 7) != previous:
            previous = place >> (bits & 7)
            _request(wave, previous, writes)
        if wave.status[MOVES_DATA]:
            is_known = region < wave.regions.shape[0] - 1
            # A scalar load may be widened past a buffer's end, but not into another page.
            is_known &= address + count <= (wave.regions[region, END] + 4095) & -4096
            wave.places[lane] = address - wave.origin if is_known else 0
            wave.regions[region, USES] |= STEERS
    wave.access[BYTES] += widest * wave.lanes
    if widest and wave.status[MOVES_DATA]:
        _notice_polling(wave, first)


@tz.function
def locate_lds(wave: Wave, addresses: tz.Index, counts: tz.Index) -> None:
    sample = wave.lds_samples[wave.record[rows.PC], wave.status[LDS_PARTS] & 1]
    wave.status[LDS_PARTS] += 1
    is_first = sample[ROW] == 0
    for lane in range(wave.lanes):
        address, count = word(wave, addresses, lane), word(wave, counts, lane)
        if count:
            wave.places[lane] = ZERO_BYTES + address if address + count <= wave.lds_bytes else 0
        if is_first:
            sample[lane], sample[ROW] = address if count else -1, max(sample[ROW], count)


@tz.function
def locate_scratch(wave: Wave, addresses: tz.Index, counts: tz.Index) -> None:
    total = 0
    for lane in range(wave.lanes):
        address, count = word(wave, addresses, lane), word(wave, counts, lane)
        if count:
            start = ZERO_BYTES + wave.lds_bytes + (wave.number * wave.lanes + lane) * wave.scratch_bytes
            wave.places[lane] = start + address if address + count <= wave.scratch_bytes else 0
            total += count
    wave.access[BYTES] += total
    wave.access[REQUESTS] += total >> READ_BITS
    wave.access[MISSES] += total >> READ_BITS


@tz.function
def load(wave: Wave, out: tz.Index, counts: tz.Index, words: tz.Scalar) -> None:
    if wave.status[MOVES_DATA]:
        transfers.load(wave, out, counts, words)


@tz.function
def store(wave: Wave, data: tz.Index, counts: tz.Index) -> None:
    for lane in range(wave.lanes if wave.status[MOVES_DATA] else 0):
        if ZERO_BYTES <= wave.places[lane] < wave.private_bytes:
            transfers.store_lane(wave, data, word(wave, counts, lane), lane)


@tz.function
def first_at_each_place(wave: Wave, out: tz.Index, counts: tz.Index) -> None:
    if wave.status[MOVES_DATA]:
        transfers.first_at_each_place(wave, out, counts)
    else:
        for lane in range(wave.lanes):
            wave.file[out * ROW + lane] = word(wave, counts, lane)


@tz.function
def jump(wave: Wave, condition: tz.Index, target: tz.Index) -> None:
    is_taken = word(wave, condition, 0) != 0
    if wave.record[IS_POLLING] and condition < wave.first_constant:  # What it waits for is taken to happen.
        is_taken, wave.record[IS_POLLING] = not is_taken, 0
    if is_taken:
        wave.record[rows.NEXT_PC] = word(wave, target, 0)


@tz.function
def signal(wave: Wave, is_first: tz.Index, barrier: tz.Index) -> None:
    fill(wave, is_first, -(wave.number == 0))
    wave.record[ARRIVALS] += barrier == state.WORKGROUP_BARRIER


@tz.function
def wait_at(wave: Wave) -> None:
    wave.record[STATE] = WAITING


@tz.function
def end(wave: Wave) -> None:
    wave.record[STATE] = ENDED


@tz.function
def _nothing(wave: Wave) -> None:
    pass


_REPLACED: dict[Step, Step] = {
    memory.locate_global: locate_global,
    memory.locate_lds: locate_lds,
    memory.locate_scratch: locate_scratch,
    transfers.load: load,
    transfers.store: store,
    transfers.first_at_each_place: first_at_each_place,
    interpreter.jump: jump,
    ordering.signal: signal,
    ordering.wait_at: wait_at,
    ordering.end: end,
}
_KEPT = {*COMMON_STEPS, crosslane.scatter}
STEPS = tuple(_REPLACED.get(step, step if step in _KEPT else _nothing) for step in interpreter.STEPS)
_ARGUMENT_COUNTS = argument_counts(STEPS)


@tz.function
def _take_turn(wave: Wave, plan: tz.Tensor, steps: tz.Tensor, path: tz.Tensor, accesses: tz.Tensor) -> None:
    record, status = wave.record, wave.status
    pc, count = record[rows.NEXT_PC], 0
    while count < _TURN and record[STATE] == RUNNING:
        mode, at, count = plan[pc, MODE], pc, count + 1
        pc += 1
        if mode == SKIP or (mode == SAMPLE and wave.lds_samples[at, 0, ROW]):
            record[ACCESSES] += plan[at, IS_ACCESS]
            continue
        record[rows.PC], record[rows.NEXT_PC], record[rows.NEXT_STEP] = at, pc, plan[at, FIRST_STEP]
        status[SERIAL], status[LDS_PARTS], status[MOVES_DATA] = status[SERIAL] + 1, 0, mode == RUN
        for column in tz.unrolled(ACCESS_WORDS):
            wave.access[column] = 0
        while record[rows.NEXT_STEP] < plan[at + 1, FIRST_STEP]:
            record[rows.NEXT_STEP] += 1
            take_step(wave, steps[record[rows.NEXT_STEP] - 1], STEPS, _ARGUMENT_COUNTS)
        pc = record[rows.NEXT_PC]
        if plan[at, IS_BRANCH]:
            if record[BRANCHES] < path.shape[0]:
                path[record[BRANCHES]] = pc
            record[BRANCHES] += 1
        if plan[at, IS_ACCESS]:
            if record[ACCESSES] < accesses.shape[0]:
                for column in tz.unrolled(ACCESS_WORDS):
                    accesses[record[ACCESSES], column] = wave.access[column]
            record[ACCESSES] += 1
    record[rows.NEXT_PC] = pc
    record[EXECUTED] += count
    status[rows.EXECUTED] += count


@tz.kernel
def run(
    plan: tz.Tensor,
    steps: tz.Tensor,
    tables: tz.Tensor,
    regions: tz.Tensor,
    status: tz.Tensor,
    records: tz.Tensor,
    files: tz.Tensor,
    places: tz.Tensor,
    access: tz.Tensor,
    lines: tz.Tensor,
    lds_samples: tz.Tensor,
    paths: tz.Tensor,
    accesses: tz.Tensor,
    private: tz.Tensor,
    private_address: int,
    lds_bytes: int,
    scratch_bytes: int,
    lanes: int,
    first_constant: int,
    most_accesses: int,
    max_instructions: int,
) -> None:
    """Runs each wave to its end, or past `most_accesses`. `paths` and `accesses` keep as much as fits."""
    while True:
        arrivals, is_live = max_instructions, False
        for number in range(records.shape[0]):
            if records[number, STATE] != ENDED:
                arrivals, is_live = min(arrivals, records[number, ARRIVALS]), True
        if not is_live:
            return
        for number in range(records.shape[0]):
            wave = Wave(
                number=number,
                lanes=lanes,
                record=records.unchecked()[number],
                file=files.unchecked()[number],
                places=places.unchecked(),
                tables=tables.unchecked(),
                regions=regions.unchecked(),
                memory=private.unchecked(),
                origin=private_address,
                lds_bytes=lds_bytes,
                scratch_bytes=scratch_bytes,
                private_bytes=private.shape[0],
                first_constant=first_constant,
                access=access.unchecked(),
                lines=lines.unchecked(),
                lds_samples=lds_samples.unchecked(),
                status=status.unchecked(),
            )
            if wave.record[STATE] == WAITING and wave.record[ARRIVALS] <= arrivals:
                wave.record[STATE] = RUNNING
            path, found = paths.unchecked()[number], accesses.unchecked()[number]
            _take_turn(wave, plan.unchecked(), steps.unchecked(), path, found)
            if wave.record[ACCESSES] >= most_accesses:
                wave.record[STATE] = ENDED
            if status[rows.EXECUTED] > max_instructions:
                fail(wave, rows.ENDLESS)
