"""Resolves addresses of every state space to places in the host's memory, within bounds."""

import terrazzo as tz
from terrazzo.verify.emulation.native.memory import END, START, find_region, search_regions
from terrazzo.verify.emulation.native.rows import CHUNK, PC, fail, read, word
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
def _locate_own(
    warp: Warp, addresses: tz.Index, counts: tz.Index, alignment: tz.Scalar, space: tz.Index
) -> tz.Scalar | bool:
    """Resolves all lanes at once to the CTA's own shared or tensor memory. Returns whether all lie there."""
    size, is_tensor = warp.machine.shared.shape[1], space == state.TENSOR
    first = tz.where(is_tensor, 0, state.FIRST_SHARED).to(tz.int32)
    end = tz.where(is_tensor, state.TENSOR_BYTES, warp.facts.shared_end).to(tz.int32)
    base = warp.rank * size + tz.where(is_tensor, size - state.TENSOR_BYTES, 0)
    for lane in range(0, warp.lanes, CHUNK):
        offset = read(warp, addresses, lane, tz.int32) ^ read(warp, state.RANK, lane, tz.int32) << RANK_SHIFT
        count = read(warp, counts, lane, tz.int32)
        is_wrong = (offset < first) | (offset > end - count) | (offset & (alignment - 1).to(tz.int32) != 0)
        if tz.any(is_wrong & (count != 0)):
            return False
        place = base + offset.to(tz.int64)
        warp.places[tz.lanes(lane, CHUNK)] = warp.facts.shared_place + place
        warp.machine.granules[tz.lanes(lane, CHUNK)] = warp.facts.shared_granule + place // GRANULE
    return True


@tz.function
def _locate_in_one_region(
    warp: Warp, addresses: tz.Index, counts: tz.Index, alignment: tz.Scalar, writes: tz.Index
) -> tz.Scalar | bool:
    """Resolves all lanes at once to the first one's global region. Returns whether all lie there."""
    first = 0
    while first < warp.lanes - 1 and word(warp, counts, first) == 0:
        first += 1
    found = search_regions(
        warp, word(warp, addresses, first) | word(warp, addresses + 1, first) << 32, 1, writes, 0
    )
    if found < 0:
        return False
    region = warp.regions[found]
    start, end, granule, is_tracked = (
        region[START],
        region[END],
        region[state.FIRST_GRANULE],
        region[state.IS_TRACKED],
    )
    for lane in range(0, warp.lanes, CHUNK):
        address, count = (
            read(warp, addresses, lane, tz.int64),
            read(warp, counts, lane, tz.int32).to(tz.int64),
        )
        is_wrong = (address < start) | (address > end - count) | (address & alignment - 1 != 0)
        if tz.any(is_wrong & (count != 0)):
            return False
        warp.places[tz.lanes(lane, CHUNK)] = address - warp.facts.origin
        granules = granule + (address.bitcast(tz.uint64) // GRANULE).bitcast(tz.int64)
        warp.machine.granules[tz.lanes(lane, CHUNK)] = tz.where(is_tracked != 0, granules, UNTRACKED)
    return True


@tz.function
def locate(
    warp: Warp,
    addresses: tz.Index,
    counts: tz.Index,
    alignment: tz.Scalar,
    space: tz.Index,
    writes: tz.Index,
    slack: tz.Index,
) -> None:
    """Resolves each lane's access. Shared and local addresses take one row, and the others two."""
    is_shared = (space == state.SHARED) | (space == state.CLUSTER_SHARED) | (space == state.TENSOR)
    if is_shared and _locate_own(warp, addresses, counts, alignment, space):
        return
    is_global = (space == state.GLOBAL) | (space == state.GENERIC)
    if is_global and _locate_in_one_region(warp, addresses, counts, alignment, writes):
        return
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
