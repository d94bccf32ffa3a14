"""The loop that runs clusters of CTAs, warp by warp and step by step."""

import terrazzo as tz
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.emulation.native.lanewise import conversion, lanewise_steps
from terrazzo.verify.emulation.native.rows import CHUNK, FUEL, NEXT_PC, NEXT_STEP, PC, POISON, fail, fill
from terrazzo.verify.emulation.native.stepping import COMMON_STEPS, argument_counts, take_step
from terrazzo.verify.nvidia.native import (
    barriers,
    blocks,
    control,
    matrix,
    mbarriers,
    memory,
    ordering,
    panels,
    races,
    resources,
    state,
)
from terrazzo.verify.nvidia.native.state import GROUP, LANES, LIVE, MASK, Facts, Machine, Warp

TURN = 4096  # Instructions after which a warp gives way, in case it is waiting for another.
# Of the busiest tables. As constants, they spare each access a multiplication.
_WIDTHS = {"steps": rows.STEP_WORDS, "cells": state.CELL_WORDS, "transitions": state.TRANSITION_WORDS}


@tz.function
def _quotient(a: tz.Vector, b: tz.Vector) -> tz.Vector:
    return a // tz.maximum(b, 1)


@tz.function
def copy_rows(warp: Warp, pairs: tz.Index, count: tz.Index) -> None:
    """Takes a table with each row to write, followed by the row to read."""
    for at in range(pairs, pairs + 2 * count, 2):
        to, source = [tz.lanes(warp.tables[at + each].to(tz.int64) * LANES, LANES) for each in (0, 1)]
        warp.file[to] = warp.file[source]


STEPS = (
    *COMMON_STEPS,
    *lanewise_steps(
        ("canonical", matrix.canonical, "f32", "T T"),
        ("divide", _quotient, "u64", "T T T"),
        ("to_i64", conversion(tz.int64), "f64", "T i64"),
        ("to_u64", conversion(tz.uint64), "f64", "T u64"),
    ),
    *(control.branch, control.branch_each, control.poll, control.converge, control.meet),
    *(control.converge_warp, copy_rows),
    *(barriers.arrive, barriers.count_votes, barriers.exit_lanes),
    *(ordering.commit, ordering.retire, ordering.mark_pending),
    *(ordering.acquire_memory, ordering.release_memory),
    *(memory.locate, races.track_lanes),
    *(blocks.locate_blocks, races.track_blocks, blocks.copy_blocks, blocks.load_blocks, blocks.load_quads),
    *(panels.unpack_registers, panels.unpack_blocks, panels.put),
    *(panels.unpack_addend, matrix.accumulate, panels.pack_result, matrix.add_doubles),
    *(ordering.tick, ordering.fence_proxy),
    *(mbarriers.initialize, mbarriers.update, mbarriers.land_on, mbarriers.test),
    *(resources.arrive_at_cluster, resources.wait_for_cluster, resources.set_registers),
    *(resources.allocate, resources.toggle_allocated, resources.note_wgmma),
)
_ARGUMENT_COUNTS = argument_counts(STEPS)


@tz.function
def _keep_inactive(warp: Warp, pc: tz.Index, restores: bool) -> None:
    """Saves the registers that an instruction writes, or restores them in the lanes that skip it."""
    machine = warp.machine
    first = machine.instructions[pc, state.FIRST_OUTPUT]
    for at in range(first, machine.instructions[pc + 1, state.FIRST_OUTPUT]):
        row = machine.outputs[at].to(tz.int64)
        for lane in range(0, warp.lanes, CHUNK):
            kept, value = tz.lanes((at - first) * LANES + lane, CHUNK), rows.read(warp, row, lane, tz.uint32)
            if restores:
                is_active = rows.read(warp, state.ACTIVE, lane, tz.uint32) != 0
                rows.write(warp, row, lane, tz.where(is_active, value, machine.saved[kept]))
            else:
                machine.saved[kept] = value


@tz.function
def _execute(warp: Warp, pc: tz.Index, lanes: tz.Index) -> None:
    machine, record = warp.machine, warp.record
    if lanes != record[MASK]:
        record[MASK] = lanes
        for lane in range(0, warp.lanes, CHUNK):
            rows.write(warp, state.ACTIVE, lane, control.chunk_of(lanes, lane))
    for at in range(machine.instructions[pc, state.FIRST_USE], machine.instructions[pc + 1, state.FIRST_USE]):
        ordering.check_use(warp, machine.uses[at].to(tz.int64))
    if lanes != state.ALL_LANES:
        _keep_inactive(warp, pc, restores=False)
    record[NEXT_STEP], end = (
        machine.instructions[pc, state.FIRST_STEP],
        machine.instructions[pc + 1, state.FIRST_STEP],
    )
    while record[NEXT_STEP] < end:
        record[NEXT_STEP] += 1
        take_step(warp, machine.steps[record[NEXT_STEP] - 1], STEPS, _ARGUMENT_COUNTS)
    if lanes != state.ALL_LANES:
        _keep_inactive(warp, pc, restores=True)


@tz.function
def _take_turn(warp: Warp) -> tz.Index:
    """Runs a warp until all its lanes wait, or its time slice ends. Returns the instructions finished."""
    record, count = warp.record, 0
    record[FUEL], record[state.WAITING], record[state.RESTING] = TURN, record[state.RESTING], 0
    while count < record[FUEL]:
        if record[GROUP] != record[LIVE] and not control.regroup(warp):
            if count != 0 or record[FUEL] != TURN:
                break
            record[FUEL], record[state.WAITING] = TURN - 1, 0  # Only the resting lanes can run.
            continue
        pc = record[PC] = record[NEXT_PC]
        record[NEXT_PC], record[state.RETRIES] = pc + 1, 0
        lanes = control.guarded_lanes(warp, warp.machine.instructions[pc, state.GUARD])
        if lanes:
            _execute(warp, pc, lanes)
        count += 1 - record[state.RETRIES]
    if count >= TURN - 1 and record[GROUP] != record[LIVE]:
        record[state.RESTING] = record[GROUP]
    return count


@tz.function
def _start(warp: Warp, cluster: tz.Index) -> None:
    """Readies a warp for a new cluster. The first readies what they share."""
    machine, facts = warp.machine, warp.facts
    first, member = warp.file.shape[0] - machine.initial.shape[0], warp.number - warp.rank * facts.cta_warps
    for at in range(0, machine.initial.shape[0], CHUNK):
        warp.file[tz.lanes(first + at, CHUNK)] = machine.initial[tz.lanes(at, CHUNK)]
    for row, value in (state.CLUSTER_NUMBER, cluster), (state.RANK, warp.rank), (state.WARP_IN_CTA, member):
        fill(warp, row, value)
    for field in range(state.WARP_WORDS):
        warp.record[field] = 0
    warp.record[LIVE] = warp.record[GROUP] = (1 << (min(facts.threads - member * LANES, LANES) & 63)) - 1
    for row in range(machine.pending.shape[1]):
        machine.pending[warp.number, row] = 0
    ordering.clear(warp.clock)
    if member == 0:
        shared = machine.shared[warp.rank]
        for at in range(0, shared.shape[0], state.GRANULE):
            shared[tz.lanes(at, state.GRANULE)] = tz.splat(POISON, 4, tz.uint32).bitcast(tz.uint8)
        for number in range(state.BARRIERS):
            ordering.clear(machine.barrier_clocks[warp.rank, number])
            for field in tz.unrolled(state.BARRIER_WORDS):
                machine.barriers[warp.rank, number, field] = 0
        for field in range(state.CTA_WORDS):
            machine.ctas[warp.rank, field] = 0
        for other in range(machine.visits.shape[1]):
            machine.visits[warp.rank, other] = 0
    if warp.number == 0:
        for slot in range(machine.mbarriers.shape[0]):
            machine.mbarriers[slot, state.ADDRESS] = 0
        for phase in range(2):
            ordering.clear(machine.cluster_clocks[phase])
        ordering.clear(machine.released)
        races.forget(
            machine, facts.shared_granule, machine.shared.shape[0] * machine.shared.shape[1] // state.GRANULE
        )


@tz.function
def _view(name: str, array: tz.Tensor) -> tz.Tensor:
    return (array.reshape(array.shape[0], _WIDTHS[name]) if name in _WIDTHS else array).unchecked()


@tz.kernel
def run(arrays: Machine, facts: Facts, fuel: int) -> None:
    """Runs about `fuel` instructions. When a cluster ends, it takes the launch's next."""
    machine = Machine(*[_view(name, array) for name, array in zip(Machine._fields, arrays, strict=True)])
    status, clusters, warps = machine.status, machine.clusters, machine.records.shape[0]
    while fuel > 0:
        starts, cluster, is_stuck = status[rows.LIVE_WAVES] == 0, clusters[0], True
        if starts:
            if cluster == clusters[1]:
                return
            clusters[0], status[state.RUNNING_CLUSTER] = cluster + 1, cluster
            status[rows.LIVE_WAVES], status[rows.AGE] = warps, 0
        for number in range(warps):
            warp = Warp(
                machine=machine,
                facts=facts,
                number=number,
                rank=number // facts.cta_warps,
                record=machine.records[number],
                file=machine.files[number],
                clock=machine.clocks[number],
                lanes=facts.lanes,
                places=machine.places,
                tables=machine.tables,
                regions=machine.regions,
                memory=machine.memory,
                status=status,
            )
            if starts:
                _start(warp, cluster)
            elif warp.record[LIVE] != 0 and warp.record[state.BARRIER] == 0:
                count = _take_turn(warp)
                fuel, is_stuck = fuel - count, is_stuck & (count == 0)
                status[rows.AGE] += count
                status[rows.EXECUTED] += count
                if status[rows.AGE] > facts.max_instructions:
                    fail(warp, rows.ENDLESS)
            if is_stuck and not starts and number == warps - 1:
                fail(warp, rows.DEADLOCK)
