"""A CTA's named barriers, and the exit of threads, which those no longer wait for."""

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import FUEL, LIVE_WAVES, fail, fill, word
from terrazzo.verify.nvidia.native import control, ordering, resources, state
from terrazzo.verify.nvidia.native.state import ARRIVED, BARRIER, EXPECTS, LANES, LIVE, MASK, Warp

ARRIVES, WAITS, REDUCES = range(3)


@tz.function
def open_barrier(warp: Warp, number: tz.Index) -> None:
    """Wakes the warps that wait at a barrier, if all that it expects have arrived."""
    machine, first = warp.machine, warp.rank * warp.facts.cta_warps
    barrier, clock = machine.barriers[warp.rank, number], machine.barrier_clocks[warp.rank, number]
    live = 0
    for other in range(first, first + warp.facts.cta_warps):
        live += tz.where(machine.records[other, LIVE] != 0, LANES, 0)
    if barrier[ARRIVED] < tz.where(barrier[EXPECTS] != 0, barrier[EXPECTS], live):
        return
    for other in range(first, first + warp.facts.cta_warps):
        record = machine.records[other]
        if record[BARRIER] == number + 1:
            record[BARRIER] = 0
            record[state.VOTES], record[state.VOTERS] = barrier[state.YES_VOTES], barrier[state.ALL_VOTES]
            ordering.join(machine.clocks[other], clock)
    ordering.clear(clock)
    for field in tz.unrolled(state.BARRIER_WORDS):
        barrier[field] = 0


@tz.function
def arrive(warp: Warp, numbers: tz.Index, counts: tz.Index, mode: tz.Index, votes: tz.Index) -> None:
    """A warp's arrival. One that REDUCES runs the instruction again when it wakes, to read the votes."""
    record = warp.record
    if record[state.RESUMES]:
        record[state.RESUMES] = 0
        return
    yes, voters, last = 0, 0, 0
    for lane in range(warp.lanes):
        if word(warp, state.ACTIVE, lane):
            yes, voters, last = yes + (word(warp, votes, lane) != 0), voters + 1, lane
    number, expected = word(warp, numbers, last), word(warp, counts, last)
    barrier = warp.machine.barriers[warp.rank, number]
    whole = warp.facts.cta_warps * LANES
    if barrier[ARRIVED] != 0 and (barrier[EXPECTS] or whole) != (expected or whole):
        fail(warp, state.BARRIER_MISMATCH, expected or whole, barrier[EXPECTS] or whole)
    barrier[EXPECTS] = expected
    barrier[ARRIVED] += LANES
    barrier[state.YES_VOTES] += yes
    barrier[state.ALL_VOTES] += voters
    ordering.release(warp, warp.machine.barrier_clocks[warp.rank, number])
    if mode != ARRIVES:
        record[BARRIER], record[FUEL] = number + 1, 0
    if mode == REDUCES:
        record[state.RESUMES] = 1
        control.retry(warp)
        record[state.RETRIES] = 0  # The arrival is progress.
    open_barrier(warp, number)


@tz.function
def count_votes(warp: Warp, out: tz.Index) -> None:
    """Gives the number of true predicates at the last barrier, and in the next row the number of all."""
    for at in range(2):
        fill(warp, out + at, warp.record[state.VOTES + at])


@tz.function
def exit_lanes(warp: Warp) -> None:
    record = warp.record
    record[LIVE] &= ~record[MASK]
    record[state.GROUP] &= ~record[MASK]
    if record[LIVE] == 0:
        warp.status[LIVE_WAVES] -= 1
        record[FUEL] = 0
        ordering.release(warp, warp.machine.barrier_clocks[warp.rank, 0])
        resources.leave(warp)
        for number in range(state.BARRIERS):
            if warp.machine.barriers[warp.rank, number, ARRIVED]:
                open_barrier(warp, number)
