"""Steps for matrix instructions. Operands are unpacked to float64, so a result is rounded just once.

A *layout* is a table with an offset into the matrix for each run of 16 lanes of each element.
"""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native.state import CHUNK, ROW, Wave, read, word, write

RUN = 16
FLOAT32, FLOAT64, INT32, SATURATED_INT32 = -1, -2, -3, -4  # In place of a table of what each code is worth.

# Where each matrix starts. A is held as [k][m], and B as [k][n], like their scales.
A, B, ACCUMULATOR, SCALES, UNUSED = range(0, 5 * 4096, 4096)
MATRIX_WORDS = UNUSED + 4096


@tz.function
def unpack(
    wave: Wave,
    matrix: tz.Index,
    first: tz.Index,
    elements: tz.Index,
    bits: tz.Index,
    values: tz.Index,
    layout: tz.Index,
) -> None:
    """Decodes a matrix operand from registers. With `bits` 0, every element is the whole first row."""
    runs = wave.lanes // RUN
    for element in range(elements):
        row, shift = divmod(element * bits, 32)
        for lane in range(0, wave.lanes, CHUNK):
            to = matrix + wave.tables[layout + element * runs + lane // RUN].to(tz.int64) + lane % RUN
            if values == FLOAT32:
                wave.matrices[tz.lanes(to, CHUNK)] = read(wave, first + row, lane, tz.float32)
            elif values == FLOAT64:
                wave.matrices[tz.lanes(to, CHUNK)] = read(wave, first + row, lane, tz.float64)
            elif values == INT32:
                wave.matrices[tz.lanes(to, CHUNK)] = read(wave, first + row, lane, tz.int32).to(tz.float64)
            else:
                for at in tz.unrolled(CHUNK):
                    pair = word(wave, first + row, lane + at) | word(wave, first + row + 1, lane + at) << 32
                    code = (pair >> shift) & ((1 << (bits & 31)) - 1)
                    wave.matrices[to + at] = wave.tables[values + code].bitcast(tz.float32)


@tz.function
def scale(wave: Wave, matrix: tz.Index, width: tz.Index, blocks: tz.Index, depth: tz.Index) -> None:
    for block in range(blocks):
        for k in range(block * depth, (block + 1) * depth):
            for at in range(0, width, CHUNK):
                factors = wave.matrices[tz.lanes(SCALES + block * width + at, CHUNK)]
                wave.matrices[tz.lanes(matrix + k * width + at, CHUNK)] *= factors


@tz.function
def multiply(wave: Wave, m: tz.Index, n: tz.Index, depth: tz.Index) -> None:
    """Adds A times B to the accumulator, four rows of a chunk at a time."""
    for top in range(0, m, 4):
        for left in range(0, n, CHUNK):
            places = [tz.lanes(ACCUMULATOR + (top + row) * n + left, CHUNK) for row in range(4)]
            totals = [wave.matrices[place] for place in places]
            for k in range(depth):
                b = wave.matrices[tz.lanes(B + k * n + left, CHUNK)]
                totals = [tz.fma(wave.matrices[A + k * m + top + row], b, totals[row]) for row in range(4)]
            for row in tz.unrolled(4):
                wave.matrices[places[row]] = totals[row]


@tz.function
def pack(wave: Wave, out: tz.Index, elements: tz.Index, values: tz.Index, layout: tz.Index) -> None:
    """Writes the accumulator back to registers."""
    runs = wave.lanes // RUN
    for element in range(elements):
        for lane in range(0, wave.lanes, CHUNK):
            at = wave.tables[layout + element * runs + lane // RUN].to(tz.int64) + lane % RUN
            totals = wave.matrices[tz.lanes(ACCUMULATOR + at, CHUNK)]
            if values == FLOAT32:
                write(wave, out + element, lane, totals.to(tz.float32))
            elif values == FLOAT64:
                write(wave, out + 2 * element, lane, totals)
            else:
                if values == SATURATED_INT32:
                    totals = tz.clamp(totals, -(2.0**31), 2.0**31 - 1)
                # Adding this leaves an integer's low bits at the bottom of the float.
                words = (totals + 1.5 * 2.0**52).bitcast(tz.uint32)[::2]
                wave.file[tz.lanes((out + element) * ROW + lane, CHUNK)] = words
