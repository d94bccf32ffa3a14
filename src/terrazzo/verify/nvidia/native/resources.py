"""Steps for what else warps share: the cluster's barrier, and a CTA's registers and tensor memory."""

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import PC, fail, fill, word
from terrazzo.verify.nvidia.native import control, ordering, state
from terrazzo.verify.nvidia.native.state import (
    ALLOCATED,
    CLUSTER_ARRIVALS,
    LIVE,
    TENSOR_UNITS,
    WGMMA_HASH,
    Warp,
)


@tz.function
def arrive_at_cluster(warp: Warp, releases: tz.Index, fault: tz.Index) -> None:
    """A relaxed arrival releases only after a fence."""
    record = warp.record
    if record[state.CLUSTER_WAITS] != record[CLUSTER_ARRIVALS]:
        fail(warp, fault)
    record[CLUSTER_ARRIVALS] += 1
    if releases or warp.clock[state.FENCED]:
        ordering.release(warp, warp.machine.cluster_clocks[record[CLUSTER_ARRIVALS] & 1])


@tz.function
def wait_for_cluster(warp: Warp) -> None:
    records, phase = warp.machine.records, warp.record[state.CLUSTER_WAITS] + 1
    for other in range(records.shape[0]):
        if records[other, LIVE] != 0 and records[other, CLUSTER_ARRIVALS] < phase:
            control.retry(warp)
            return
    warp.record[state.CLUSTER_WAITS] = phase
    ordering.acquire(warp, warp.machine.cluster_clocks[phase & 1])


@tz.function
def set_registers(warp: Warp, gained: tz.Index, direction: tz.Index, fault: tz.Index) -> None:
    """Waits until the warp can have `gained` more registers than at first. Warps four apart share a pool."""
    change, pools = gained - warp.record[state.GAINED_REGISTERS], warp.machine.ctas[warp.rank]
    pool = state.FREE_REGISTERS + word(warp, state.WARP_IN_CTA, 0) % 4
    if change * direction < 0:
        fail(warp, fault, abs(change))
    if change > pools[pool]:
        control.retry(warp)
    else:
        pools[pool] -= change
        warp.record[state.GAINED_REGISTERS] = gained


@tz.function
def allocate(warp: Warp, out: tz.Index, counts: tz.Index) -> None:
    """Waits for free units of tensor memory. It takes the last, so that nothing can count on getting 0."""
    cta, count = warp.machine.ctas[warp.rank], word(warp, counts, 0)
    first = TENSOR_UNITS - count
    while first >= 0:
        units = ((1 << (count & 31)) - 1) << (first & 31)
        if cta[ALLOCATED] & units == 0:
            cta[ALLOCATED] |= units
            fill(warp, out, first)
            return
        first -= count
    control.retry(warp)


@tz.function
def toggle_allocated(warp: Warp, out: tz.Index, ranks: tz.Index, bits: tz.Index) -> None:
    """Gives a CTA's word ALLOCATED, and then flips some of its bits."""
    cta = warp.machine.ctas[word(warp, ranks, 0)]
    fill(warp, out, cta[ALLOCATED])
    cta[ALLOCATED] ^= word(warp, bits, 0)


@tz.function
def note_wgmma(warp: Warp) -> None:
    """Warps run their parts apart, so each keeps a hash of the instructions, to compare at the end."""
    warp.record[WGMMA_HASH] = warp.record[WGMMA_HASH] * 1_000_003 + warp.record[PC]


@tz.function
def leave(warp: Warp) -> None:
    """Notes that a warp has exited. After the CTA's last, nothing may be allocated or on its way to it."""
    cta = warp.machine.ctas[warp.rank]
    cta[state.EXITED_WARPS] += 1
    if cta[state.EXITED_WARPS] == warp.facts.cta_warps:
        if cta[ALLOCATED] & ~state.RELINQUISHED:
            fail(warp, state.LEAKED_TENSOR_MEMORY)
        records = warp.machine.records[warp.rank * warp.facts.cta_warps :]
        for member in range(warp.facts.cta_warps):
            if records[member, WGMMA_HASH] != records[member & ~3, WGMMA_HASH]:
                fail(warp, state.SPLIT_WARPGROUP, member)
        for other in range(warp.machine.records.shape[0] * warp.facts.checks_races):
            time, pc = divmod(warp.machine.visits[warp.rank, other], 1 << 32)
            stream = state.FIRST_STREAM + other * state.QUEUES + state.THREAD
            if time > warp.machine.barrier_clocks[warp.rank, 0, stream]:
                fail(warp, state.EXITED_CTA, warp.rank, pc)
