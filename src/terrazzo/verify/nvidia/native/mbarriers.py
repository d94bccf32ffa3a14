"""Steps for mbarriers. Each has a *slot* of the machine, and a spare stream, whose time is its phase.

An asynchronous copy is stamped with the phase that counts its bytes, so only a wait for that phase orders it.
A parity names a phase only while no warp is two phases away. That is checked on the clocks, for any timing.
"""

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import PC, fail, word
from terrazzo.verify.nvidia.native import control, ordering, state
from terrazzo.verify.nvidia.native.state import (
    ADDRESS,
    BYTES_DUE,
    EXPECTED,
    FIRST_PHASE,
    LANES,
    PENDING,
    PHASE,
    SPARE_STREAMS,
    THREAD,
    Warp,
)

GATHERED, COMPLETED = range(2)  # A slot's clocks: of the arrivals so far, and of those up to the last phase.
MAX_COUNT = (1 << 20) - 1
_PATIENCE = 64  # Waits that fail while no mbarrier changes, after which the next blocks.

# The steps take the fault of the first of these.
PROBLEMS = (
    ("unsupported", f"a CTA has over {SPARE_STREAMS} mbarriers"),
    ("shared race", "nothing orders this after the mbarrier's init; they need a barrier"),
    ("mbarrier", "this takes the pending arrivals or bytes out of range, to {}"),
    (
        "phase overrun",
        "it may count towards phase {} or the one before, since nothing orders it after that one",
    ),
    ("phase overrun", "this completes a phase while warp {} may still be waiting for the one before"),
    (
        "phase overrun",
        "the wait for phase {} may pass two phases early, since nothing orders it after the last",
    ),
)
_FULL, _UNORDERED, _OUT_OF_RANGE, _ARRIVES_EARLY, _OVERTAKES, _WAITS_EARLY = range(len(PROBLEMS))


@tz.function
def _stream(warp: Warp, slot: tz.Index) -> tz.Index:
    return ordering.stream_of(warp, 0) + (warp.machine.records.shape[0] - warp.number) * state.QUEUES + slot


@tz.function
def _check_order(warp: Warp, slot: tz.Index, phase: tz.Index, fault: tz.Index, problem: int) -> None:
    """Faults unless the warp knows of the barrier's init, and that the phases before `phase` are over."""
    barrier = warp.machine.mbarriers[slot]
    if warp.facts.checks_races:
        stream = barrier[state.INIT_STREAM]
        if stream != ordering.stream_of(warp, THREAD) and barrier[state.INIT_TIME] > warp.clock[stream]:
            fail(warp, fault + _UNORDERED, 0, barrier[state.INIT_PC])
        if phase > barrier[FIRST_PHASE] and phase > warp.clock[_stream(warp, slot)]:
            fail(warp, fault + problem, phase - barrier[FIRST_PHASE])


@tz.function
def initialize(warp: Warp, out: tz.Index, addresses: tz.Index, counts: tz.Index, fault: tz.Index) -> None:
    """Gives each active lane's barrier a slot: the one that its address had before, if any."""
    machine = warp.machine
    for lane in range(warp.lanes):
        if word(warp, state.ACTIVE, lane):
            slot, address = warp.rank * SPARE_STREAMS, word(warp, addresses, lane)
            while machine.mbarriers[slot, ADDRESS] not in (0, address):
                slot += 1
                if slot % SPARE_STREAMS == 0:
                    fail(warp, fault + _FULL)
            barrier, warp.file[out * LANES + lane] = machine.mbarriers[slot], slot
            barrier[ADDRESS], barrier[BYTES_DUE] = address, 0
            barrier[EXPECTED] = barrier[PENDING] = word(warp, counts, lane)
            barrier[FIRST_PHASE] = barrier[PHASE] = barrier[PHASE] + 1
            barrier[state.INIT_STREAM] = ordering.stream_of(warp, THREAD)
            barrier[state.INIT_TIME], barrier[state.INIT_PC] = ordering.time_of(warp, THREAD), warp.record[PC]
            for clock in range(2):
                ordering.clear(machine.mbarrier_clocks[slot, clock])
            for other in range(machine.records.shape[0]):
                machine.waits[slot, other, state.WAIT_TIME] = 0


@tz.function
def _complete(warp: Warp, slot: tz.Index, fault: tz.Index) -> None:
    barrier, clocks = warp.machine.mbarriers[slot], warp.machine.mbarrier_clocks[slot]
    for other in range(warp.machine.records.shape[0] * warp.facts.checks_races):
        wait = warp.machine.waits[slot, other]
        known = clocks[GATHERED, state.FIRST_STREAM + other * state.QUEUES + THREAD]
        if wait[state.WAIT_PHASE] == barrier[PHASE] - 1 and wait[state.WAIT_TIME] > known:
            fail(warp, fault + _OVERTAKES, other % warp.facts.cta_warps, wait[state.WAIT_PC])
    barrier[PHASE] += 1
    barrier[PENDING] = barrier[EXPECTED]
    ordering.join(clocks[COMPLETED], clocks[GATHERED])
    clocks[COMPLETED, _stream(warp, slot)] = barrier[PHASE].to(tz.int32)


@tz.function
def update(
    warp: Warp, out: tz.Index, slots: tz.Index, changes: tz.Index, queue: tz.Index, fault: tz.Index
) -> None:
    """Updates the barriers of some lanes, and gives each the phase that it found.

    The rows at `changes` are those lanes' mask, their arrivals, how many of those are the last, and the bytes
    that they expect, which are negative when they land. The arrival follows the warp's accesses in `queue`.
    """
    ordering.tick(warp)
    if queue != THREAD:
        ordering.commit(warp, queue)
    warp.status[state.MBARRIER_CHANGES] += 1
    for lane in range(warp.lanes):
        if word(warp, changes, lane):
            slot = word(warp, slots, lane)
            barrier, gathered = warp.machine.mbarriers[slot], warp.machine.mbarrier_clocks[slot, GATHERED]
            _check_order(warp, slot, barrier[PHASE], fault, _ARRIVES_EARLY)
            warp.file[out * LANES + lane] = (barrier[PHASE] - barrier[FIRST_PHASE]).to(tz.uint32)
            barrier[PENDING] -= word(warp, changes + 1, lane)
            barrier[EXPECTED] -= word(warp, changes + 2, lane)
            barrier[BYTES_DUE] += word(warp, changes + 3, lane).to(tz.int32)
            if barrier[PENDING] < 0 or abs(barrier[BYTES_DUE]) > MAX_COUNT:
                fail(warp, fault + _OUT_OF_RANGE, barrier[tz.where(barrier[PENDING] < 0, PENDING, BYTES_DUE)])
            ordering.join(gathered, warp.clock)
            gathered[ordering.stream_of(warp, queue)] = warp.record[state.ISSUED + queue].to(tz.int32)
            if barrier[PENDING] == 0 and barrier[BYTES_DUE] == 0:
                _complete(warp, slot, fault)


@tz.function
def land_on(warp: Warp, slots: tz.Index) -> None:
    """Makes the accesses of the queue LANDING part of the present phase of the first lane's barrier."""
    slot = word(warp, slots, 0)
    warp.record[state.LANDING_STREAM] = _stream(warp, slot)
    warp.record[state.ISSUED + state.LANDING] = warp.machine.mbarriers[slot, PHASE]


@tz.function
def test(warp: Warp, out: tz.Index, slots: tz.Index, parities: tz.Index, fault: tz.Index) -> None:
    """Gives each active lane whether the phase of its parity is over. A warp that keeps failing blocks."""
    record = warp.record
    acquired: tz.Index = -1
    failed: tz.Index = -1
    last, is_over = -1, 0
    for lane in range(warp.lanes):
        slot, parity = word(warp, slots, lane), word(warp, parities, lane) & 1
        if word(warp, state.ACTIVE, lane) and 2 * slot + parity != last:
            last = 2 * slot + parity
            barrier, wait = warp.machine.mbarriers[slot], warp.machine.waits[slot, warp.number]
            is_over = (barrier[PHASE] - barrier[FIRST_PHASE] ^ parity) & 1
            wait[state.WAIT_PHASE], wait[state.WAIT_PC] = barrier[PHASE] - is_over, record[PC]
            wait[state.WAIT_TIME] = ordering.time_of(warp, THREAD)
            _check_order(warp, slot, (barrier[PHASE] - 1) * is_over, fault, _WAITS_EARLY)
            if not is_over:
                failed = slot
            elif slot != acquired:
                acquired = slot
                ordering.acquire(warp, warp.machine.mbarrier_clocks[slot, COMPLETED])
        warp.file[out * LANES + lane] = tz.where(is_over != 0, state.ALL_LANES, 0)
    record[state.AWAITED] = failed + 1
    if failed >= 0:
        changes = warp.status[state.MBARRIER_CHANGES]
        record[state.FAILED_WAITS] = tz.where(
            record[state.SEEN_CHANGES] == changes, record[state.FAILED_WAITS] + 1, 0
        )
        record[state.SEEN_CHANGES] = changes
        control.poll(warp)
        if record[state.FAILED_WAITS] > _PATIENCE:
            control.retry(warp)
