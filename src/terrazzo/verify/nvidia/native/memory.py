"""Resolves addresses of every state space to places in the host's memory, within bounds."""

import terrazzo as tz
from terrazzo.verify.emulation.native.memory import find_region
from terrazzo.verify.emulation.native.rows import PC, fail, word
from terrazzo.verify.nvidia.native import ordering, state
from terrazzo.verify.nvidia.native.state import GRANULE, RANK_SHIFT, UNTRACKED, Warp


@tz.function
def resolve_shared(
    warp: Warp, address: tz.Index, count: tz.Index, space: tz.Index, lane: tz.Index
) -> tuple[tz.Index, tz.Index]:
    """Returns a shared address's place and granule. Only CLUSTER_SHARED reaches other CTAs."""
    rank, offset = address >> RANK_SHIFT, address & ((1 << RANK_SHIFT) - 1)
    ctas, size = warp.machine.shared.shape
    is_reached = (rank == warp.rank) | ((space == state.CLUSTER_SHARED) & (rank < ctas))
    if space == state.TENSOR:  # The instruction has checked that its columns are allocated.
        offset += size - state.TENSOR_BYTES
    elif not (is_reached & (offset >= state.FIRST_SHARED) & (offset + count <= warp.facts.shared_end)):
        fail(warp, state.WILD_SHARED, address, count << 8 | lane)
    if rank != warp.rank:
        if warp.machine.ctas[rank, state.EXITED_WARPS] == warp.facts.cta_warps:
            fail(warp, state.EXITED_CTA, rank)
        warp.machine.visits[rank, warp.number] = ordering.time_of(warp, state.THREAD) << 32 | warp.record[PC]
    offset += rank * size
    return warp.facts.shared_place + offset, warp.facts.shared_granule + offset // GRANULE


@tz.function
def resolve_global(
    warp: Warp, address: tz.Index, count: tz.Index, writes: tz.Index, slack: tz.Index, lane: tz.Index
) -> tuple[tz.Index, tz.Index]:
    """Returns a global address's place and granule. Memory that nothing may write is UNTRACKED."""
    region = warp.regions[find_region(warp, address, count, writes, slack, lane)]
    granule = tz.where(
        region[state.IS_TRACKED] != 0, region[state.FIRST_GRANULE] + address // GRANULE, UNTRACKED
    )
    return address - warp.facts.origin, granule


@tz.function
def locate(
    warp: Warp,
    addresses: tz.Index,
    counts: tz.Index,
    alignment: tz.Index,
    space: tz.Index,
    writes: tz.Index,
    slack: tz.Index,
) -> None:
    """Resolves each lane's access. Shared and local addresses take one row, and the others two."""
    for lane in range(warp.lanes):
        count = word(warp, counts, lane)
        if count == 0:
            continue
        low, high, found = word(warp, addresses, lane), word(warp, addresses + 1, lane), space
        if space == state.GENERIC:
            found = tz.where(high == state.LOCAL_WINDOW, state.LOCAL, state.GLOBAL)
            found = tz.where(high == state.SHARED_WINDOW, state.CLUSTER_SHARED, found)
        if found == state.GLOBAL:
            low |= high << 32
            place, granule = resolve_global(warp, low, count, writes, slack, lane)
        elif found == state.LOCAL:
            size = warp.machine.local.shape[1]
            if low + count > size:
                fail(warp, state.WILD_LOCAL, low, count << 8 | lane)
            place, granule = (
                warp.facts.local_place + (warp.number * warp.lanes + lane) * size + low,
                UNTRACKED,
            )
        else:
            place, granule = resolve_shared(warp, low, count, found, lane)
        if low & (alignment - 1):
            fail(warp, state.MISALIGNED, low, alignment << 8 | lane)
        warp.places[lane], warp.machine.granules[lane] = place, granule
