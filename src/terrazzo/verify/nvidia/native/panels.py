"""Steps that bring the operands of matrix instructions into `panels`, and the result back to registers.

A *panel* has eight rows of A, or columns of B, as float32: a vector for each k, and then one for each scale.
The accumulator is held row by row, as its words, both before the product and after it.
"""

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import CHUNK, read, transposed, word, write
from terrazzo.verify.nvidia.native import blocks
from terrazzo.verify.nvidia.native.state import BLOCK_CHUNKS, GRANULE, LANES, LOCATED_BLOCKS, Warp

TF32, BFLOAT16, FLOAT16, E5M2, E4M3 = range(-5, 0)  # In place of a table of the codes' values.
MAX_K, MAX_SCALES, MAX_PANELS = 64, 4, 256 // CHUNK
# A panel's parts. The last is for `accumulate`.
SCALES, PREPARED, PANEL = MAX_K * CHUNK, (MAX_K + MAX_SCALES) * CHUNK, (2 * MAX_K + MAX_SCALES) * CHUNK
A, B, SPARE = 0, MAX_PANELS * PANEL, 2 * MAX_PANELS * PANEL
ADDEND = SPARE + PANEL
RESULT = ADDEND + 128 * 256
WORDS = RESULT + 128 * 256


@tz.function
def from_half(words: tz.Vector) -> tz.Vector:
    return words.to(tz.uint16).bitcast(tz.float16).to(tz.float32)


@tz.function
def _from_e4m3(codes: tz.Vector) -> tz.Vector:
    half = (codes << 8).to(tz.uint16).bitcast(tz.int16) >> 1 & ~0x407F  # Its value over 256, as a float16.
    return from_half(tz.where(half & 0x3F80 == 0x3F80, -1, half)) * 256.0


@tz.function
def _bits_from(words: list[tz.Vector], first: int) -> tz.Vector:
    at, shift = divmod(first, 32)
    return words[at] >> shift | words[at + 1] << 32 - shift if shift else words[at]


@tz.function
def _decode(
    warp: Warp, to: tz.Index, quads: list[tz.Vector], count: tz.Index, bits: tz.Index, values: tz.Index
) -> None:
    """Decodes the first `count` elements in each of eight chunks, to as many vectors."""
    words, each = transposed(quads), count >> 2
    for span in 16, 24:  # Padded chunks: gives each word a quarter of the elements.
        if each * bits == span:
            words = [_bits_from(words, at * span) for at in range(4)]
    for at in range(each):
        codes = [one >> (tz.splat(at * bits, CHUNK).to(tz.uint32) & 31) for one in words]
        if values == FLOAT16:
            decoded = [from_half(code) for code in codes]
        elif values == E4M3:
            decoded = [_from_e4m3(code) for code in codes]
        elif values == E5M2:
            decoded = [from_half(code << 8) for code in codes]
        elif values < 0:
            decoded = [
                tz.where(values == TF32, code >> 13 << 13, code << 16).bitcast(tz.float32) for code in codes
            ]
        else:
            mask = (1 << (bits & 31)) - 1
            decoded = [
                tz.vector([warp.tables[values + (one.to(tz.int64) & mask)] for one in code]).bitcast(
                    tz.float32
                )
                for code in codes
            ]
        for quarter, vector in enumerate(decoded):
            warp.machine.panels[tz.lanes(to + (quarter * each + at) * CHUNK, CHUNK)] = vector.bitcast(
                tz.int32
            )


@tz.function
def unpack_registers(
    warp: Warp,
    to: tz.Index,
    rows: tz.Index,
    down: tz.Index,
    along: tz.Index,
    count: tz.Index,
    bits: tz.Index,
    values: tz.Index,
) -> None:
    """Decodes a table of registers, in which each quad has a chunk. They go down the panels, then along k."""
    for step in range(along):
        for panel in range(down):
            first = warp.tables[rows + step * down + panel].to(tz.int64) * LANES
            quads = [warp.file[tz.lanes(first + 4 * quad, 4)] for quad in range(CHUNK)]
            _decode(
                warp, word(warp, to, 0) + panel * PANEL + step * count * CHUNK, quads, count, bits, values
            )


@tz.function
def unpack_blocks(
    warp: Warp,
    to: tz.Index,
    rows: tz.Index,
    depths: tz.Index,
    is_mn_major: tz.Index,
    count: tz.Index,
    bits: tz.Index,
    values: tz.Index,
) -> None:
    """Decodes the located blocks, from each lane's row and k on. A chunk lies along k, or along the rows."""
    panels = warp.machine.panels
    for block in range(warp.status[LOCATED_BLOCKS]):
        places = [blocks.place_of(warp, block, chunk) for chunk in range(BLOCK_CHUNKS)]
        quads = [warp.memory[tz.lanes(place, GRANULE)].bitcast(tz.uint32) for place in places]
        row, first = word(warp, rows, block), to + word(warp, depths, block) * CHUNK
        _decode(
            warp, tz.where(is_mn_major != 0, SPARE, first + row // CHUNK * PANEL), quads, count, bits, values
        )
        for at in range(0, count * is_mn_major, 4):
            start = first + (row + at) // CHUNK * PANEL + (row + at) % CHUNK
            halves = [
                panels[tz.lanes(SPARE + (at + each % 4) * CHUNK + each // 4 * 4, 4)] for each in range(CHUNK)
            ]
            for k, pair in enumerate(transposed(halves)):
                panels[tz.lanes(start + k * CHUNK, 4)] = pair[:4]
                panels[tz.lanes(start + (k + 4) * CHUNK, 4)] = pair[4:]


@tz.function
def put(warp: Warp, places: tz.Index, words: tz.Index) -> None:
    """Writes each lane's word to its place in `panels`."""
    for lane in range(warp.lanes):
        warp.machine.panels[word(warp, places, lane)] = word(warp, words, lane)


@tz.function
def unpack_addend(warp: Warp, rows: tz.Index, m: tz.Index, n: tz.Index) -> None:
    """Takes a table of registers. Each two have a row for each quad, and go down the matrix, then across."""
    for left in range(0, n, CHUNK):
        for top in range(0, m, CHUNK):
            even, odd = [
                warp.tables[rows + (left * m // CHUNK + top) // 4 + at].to(tz.int64) for at in (0, 1)
            ]
            for pair in tz.unrolled(4):
                evens, odds = [read(warp, row, pair * CHUNK, tz.int32) for row in (even, odd)]
                for half in tz.unrolled(2):
                    order = [4 * half + at // 2 + at % 2 * CHUNK for at in range(CHUNK)]
                    place = ADDEND + (top + 2 * pair + half) * n + left
                    warp.machine.panels[tz.lanes(place, CHUNK)] = tz.permute(evens, order, odds)


@tz.function
def pack_result(warp: Warp, out: tz.Index, m: tz.Index, n: tz.Index) -> None:
    """The inverse of `unpack_addend`, into consecutive rows."""
    for left in range(0, n, CHUNK):
        for top in range(0, m, CHUNK):
            for pair in tz.unrolled(4):
                places = [RESULT + (top + 2 * pair + half) * n + left for half in (0, 1)]
                upper, lower = [warp.machine.panels[tz.lanes(place, CHUNK)] for place in places]
                for odd in tz.unrolled(2):
                    write(
                        warp,
                        out + odd,
                        pair * CHUNK,
                        tz.permute(upper, list(range(odd, 2 * CHUNK, 2)), lower),
                    )
            out += 2
