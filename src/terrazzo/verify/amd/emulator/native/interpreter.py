"""The loop that runs clusters of workgroups, wave by wave and step by step, and the steps that steer it."""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native import matrix, memory, ordering, products, state
from terrazzo.verify.amd.emulator.native.state import ROW, Wave
from terrazzo.verify.emulation.native import crosslane, rows
from terrazzo.verify.emulation.native.rows import CHUNK, POISON, fail, fill, word
from terrazzo.verify.emulation.native.stepping import COMMON_STEPS, argument_counts, take_step

FIRST_STEP, FIRST_USE = range(2)  # An instruction's columns.


@tz.function
def jump(wave: Wave, condition: tz.Index, target: tz.Index) -> None:
    if word(wave, condition, 0):
        wave.record[rows.NEXT_PC] = word(wave, target, 0)


@tz.function
def give_way(wave: Wave) -> None:
    wave.record[rows.FUEL] = 0


STEPS = (
    *COMMON_STEPS,
    *(crosslane.scatter, jump, give_way),
    *(memory.locate_global, memory.locate_lds, memory.locate_scratch),
    *(ordering.issue, ordering.retire, ordering.undo_load, ordering.signal, ordering.wait_at, ordering.end),
    *(matrix.unpack, products.scale, products.multiply, matrix.multiply_sparse, matrix.pack),
)
_ARGUMENT_COUNTS = argument_counts(STEPS)


@tz.function
def _stops(wave: Wave) -> tz.Scalar | bool:
    """Counts a visit to the breakpoint, if this wave is one that it names. True at the last visit."""
    place = word(wave, state.CLUSTER_NUMBER, 0), wave.number // wave.group_waves, wave.member
    for at in tz.unrolled(3):
        wanted = wave.stop[state.STOP_CLUSTER + at]
        if wanted >= 0 and wanted != place[at]:
            return False
    wave.stop[state.STOP_VISITS] -= 1
    return wave.stop[state.STOP_VISITS] == 0


@tz.function
def _take_turn(
    wave: Wave, instructions: tz.Tensor, steps: tz.Tensor, uses: tz.Tensor, turn: tz.Index
) -> tz.Index:
    """Runs a wave until it stops or its time slice ends. Returns the number of instructions run."""
    record, count = wave.record, 0
    record[rows.FUEL] = turn
    while count < record[rows.FUEL]:
        pc = record[rows.PC] = record[rows.NEXT_PC]
        if pc == wave.stop[state.STOP_PC] and _stops(wave):
            break
        record[rows.NEXT_PC], record[rows.NEXT_STEP] = pc + 1, instructions[pc, FIRST_STEP]
        for at in range(instructions[pc, FIRST_USE], instructions[pc + 1, FIRST_USE]):
            ordering.check_use(wave, uses[at].to(tz.int64))
        end = instructions[pc + 1, FIRST_STEP]
        while record[rows.NEXT_STEP] < end:
            record[rows.NEXT_STEP] += 1
            take_step(wave, steps[record[rows.NEXT_STEP] - 1], STEPS, _ARGUMENT_COUNTS)
        count += 1
    return count


@tz.function
def _start(wave: Wave, cluster: tz.Index, records: tz.Tensor, vector_rows: tz.Index) -> None:
    """Readies a wave for a new cluster. Its first instruction sets the registers that the chip would."""
    for first, count in ((0, state.SCALAR_ROWS), (state.VECTOR_ROW, vector_rows)):
        for at in range(first * ROW, (first + count) * ROW, CHUNK):
            wave.file[tz.lanes(at, CHUNK)] = POISON
    fill(wave, state.CLUSTER_NUMBER, cluster)
    fill(wave, state.WAVE_NUMBER, wave.number)
    for field in range(state.ISSUED):
        wave.record[field] = tz.where(field == state.STATE, state.RUNNING, 0)
    # Operations keep their numbers from one cluster to the next, so old tags need no clearing.
    for stream in range(wave.group_waves * state.QUEUES):
        member, queue = divmod(stream, state.QUEUES)
        wave.clock[stream] = records[wave.number - wave.member + member, state.ISSUED + queue]
    if wave.member == 0:
        for at in range(wave.lds.shape[0]):
            wave.lds[at] = tz.where(at & 1, POISON >> 8 & 0xFF, POISON & 0xFF)
        for barrier in tz.unrolled(2):
            wave.barriers[barrier, state.SIGNALS] = 0
        wave.barriers[state.WORKGROUP_BARRIER, state.MEMBERS] = wave.group_waves
        wave.cluster_barriers[0, state.MEMBERS] = wave.cluster_barriers.shape[0]


@tz.kernel
def run(
    instructions: tz.Tensor,
    steps: tz.Tensor,
    uses: tz.Tensor,
    tables: tz.Tensor,
    regions: tz.Tensor,
    clusters: tz.Tensor,
    status: tz.Tensor,
    records: tz.Tensor,
    files: tz.Tensor,
    pending: tz.Tensor,
    clocks: tz.Tensor,
    barriers: tz.Tensor,
    lds: tz.Tensor,
    shadow: tz.Tensor,
    scratch: tz.Tensor,
    places: tz.Tensor,
    matrices: tz.Tensor,
    notes: tz.Tensor,
    stop: tz.Tensor,
    host: tz.Tensor,
    host_address: int,
    lds_address: int,
    scratch_address: int,
    strays_address: int,
    lanes: int,
    vector_rows: int,
    group_waves: int,
    checks_races: bool,
    collects: bool,
    turn: int,
    max_instructions: int,
    fuel: int,
) -> None:
    """Runs about `fuel` instructions. When a cluster ends, it takes another from `clusters` (next, end)."""
    status, records, barriers = status.unchecked(), records.unchecked(), barriers.unchecked()
    while fuel > 0:
        starts, cluster, is_stuck = status[rows.LIVE_WAVES] == 0, clusters[0], True
        if starts:
            if cluster == clusters[1]:
                return
            clusters[0], status[rows.LIVE_WAVES], status[rows.AGE] = cluster + 1, records.shape[0], 0
        for number in range(records.shape[0]):
            group, member = divmod(number, group_waves)
            wave = Wave(
                number=number,
                member=member,
                group_waves=group_waves,
                lanes=lanes,
                record=records[number],
                file=files.unchecked()[number],
                pending=pending.unchecked()[number],
                clock=clocks.unchecked()[number],
                barriers=barriers[group],
                cluster_barriers=barriers[:, state.CLUSTER_BARRIER],
                lds=lds.unchecked()[group],
                shadow=shadow.unchecked()[group],
                scratch=scratch.unchecked()[number],
                places=places.unchecked(),
                matrices=matrices.unchecked(),
                tables=tables.unchecked(),
                regions=regions.unchecked(),
                memory=host.unchecked(),
                origin=host_address,
                lds_place=lds_address - host_address + group * lds.shape[1],
                scratch_place=scratch_address - host_address + number * lanes * scratch.shape[2],
                checks_races=checks_races,
                collects=collects,
                notes=notes.unchecked(),
                stop=stop.unchecked(),
                records=records,
                clocks=clocks.unchecked(),
                strays_place=strays_address - host_address,
                status=status,
            )
            if starts:
                _start(wave, cluster, records, vector_rows)
            elif ordering.resumes(wave):
                count = _take_turn(wave, instructions.unchecked(), steps.unchecked(), uses.unchecked(), turn)
                fuel, is_stuck = fuel - count, False
                status[rows.AGE] += count
                status[rows.EXECUTED] += count
                if wave.stop[state.STOP_VISITS] == 0:
                    fail(wave, state.STOPPED)
                if status[rows.AGE] > max_instructions:
                    fail(wave, rows.ENDLESS)
                ordering.release_barriers(wave, barriers, records)
            if is_stuck and not starts and number == records.shape[0] - 1:
                fail(wave, rows.DEADLOCK)
