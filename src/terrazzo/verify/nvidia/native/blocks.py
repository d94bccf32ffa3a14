"""Steps that move whole matrices in shared and tensor memory, in which each lane stands for a *block*.

A block is eight chunks of 16 bytes. Those of one step lie alike from each lane's address, before any swizzle.
"""

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import CHUNK, read, word, write
from terrazzo.verify.nvidia.native import memory
from terrazzo.verify.nvidia.native.state import (
    BLOCK_CHUNKS,
    GRANULE,
    LANES,
    LOCATED_BLOCKS,
    RANK_SHIFT,
    Warp,
)

BLOCK_WORDS = BLOCK_CHUNKS * GRANULE // 4


@tz.function
def locate_blocks(
    warp: Warp,
    addresses: tz.Index,
    is_present: tz.Index,
    offsets: tz.Index,
    swizzle: tz.Index,
    space: tz.Index,
) -> None:
    """Resolves the blocks of the first lanes, in one CTA. A row of the swizzle is so many chunks wide."""
    chunks, within = warp.machine.chunks, read(warp, offsets, 0, tz.int32)
    window, mask = (
        word(warp, addresses, 0) >> RANK_SHIFT << RANK_SHIFT,
        (word(warp, swizzle, 0) - 1).to(tz.int32),
    )
    lowest, highest, count = tz.splat(1 << RANK_SHIFT, CHUNK, tz.int32), tz.splat(0, CHUNK, tz.int32), 0
    while count < warp.lanes and word(warp, is_present, count):
        offset = (word(warp, addresses, count) - window).to(tz.int32) + within
        offset ^= (offset >> 7 & mask) << 4
        lowest, highest = tz.minimum(lowest, offset), tz.maximum(highest, offset)
        chunks[tz.lanes(count * BLOCK_CHUNKS, BLOCK_CHUNKS)] = offset >> 4
        count += 1
    warp.status[LOCATED_BLOCKS], base = count, 0
    for end in range(2):
        extreme = min(
            tz.where(end == 0, tz.min(lowest), tz.max(highest)).to(tz.int64), (1 << RANK_SHIFT) - GRANULE
        )
        granule = memory.resolve_shared(warp, window + extreme, GRANULE, space, 0)[1]
        base = granule - warp.facts.shared_granule - extreme // GRANULE
    for at in range(0, count * BLOCK_CHUNKS, CHUNK):
        chunks[tz.lanes(at, CHUNK)] += tz.splat(base, CHUNK).to(tz.int32)


@tz.function
def place_of(warp: Warp, block: tz.Index, chunk: tz.Index) -> tz.Index:
    """Where a chunk of a located block is in `memory`."""
    return warp.facts.shared_place + warp.machine.chunks[block * BLOCK_CHUNKS + chunk].to(tz.int64) * GRANULE


@tz.function
def copy_blocks(warp: Warp, starts: tz.Index, stores: tz.Index) -> None:
    """Loads each located block to `panels`, from its lane's start on, or stores it from there."""
    panels = warp.machine.panels
    for block in range(warp.status[LOCATED_BLOCKS]):
        start = word(warp, starts, block)
        for chunk in range(BLOCK_CHUNKS):
            there, here = tz.lanes(place_of(warp, block, chunk), GRANULE), tz.lanes(start + 4 * chunk, 4)
            if stores:
                warp.memory[there] = panels[here].bitcast(tz.uint8)
            else:
                panels[here] = warp.memory[there].bitcast(tz.int32)


@tz.function
def load_blocks(warp: Warp, out: tz.Index, offsets: tz.Index) -> None:
    """Loads a row from each located block. Each lane has the offset of its word from the first chunk."""
    for lane in range(0, warp.lanes, CHUNK):
        own = [word(warp, offsets, lane + each) for each in range(CHUNK)]
        for block in range(warp.status[LOCATED_BLOCKS]):
            first = place_of(warp, block, 0)
            words = [warp.memory[tz.lanes(first + offset, 4)].bitcast(tz.uint32)[0] for offset in own]
            write(warp, out + block, lane, tz.vector(words))


@tz.function
def load_quads(warp: Warp, out: tz.Index, rows: tz.Index) -> None:
    """Gives each quad of some rows the chunk that the next lane has located, as `ldmatrix` does."""
    for first in range(0, rows * BLOCK_CHUNKS, BLOCK_CHUNKS):
        for quad in tz.unrolled(BLOCK_CHUNKS):
            chunk = warp.memory[tz.lanes(warp.places[first + quad], GRANULE)]
            warp.file[tz.lanes(out * LANES + 4 * (first + quad), 4)] = chunk.bitcast(tz.uint32)
