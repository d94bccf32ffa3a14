"""Steps for matrix instructions. Operands are unpacked to float64, so a result is rounded just once.

A *layout* is a table with an offset into the matrix for each run of 16 lanes of each element.
"""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native.products import ACCUMULATOR, SCALES, A, B
from terrazzo.verify.amd.emulator.native.state import ROW, Wave
from terrazzo.verify.emulation.native.rows import CHUNK, read, word, write

RUN = 16
FLOAT32, FLOAT64, INT32, SATURATED_INT32 = -1, -2, -3, -4  # In place of a table of what each code is worth.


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
def multiply_sparse(wave: Wave, size: tz.Index, depth: tz.Index) -> None:
    """Adds a 2:4 sparse A times B to the accumulator. SCALES has each element's position among its four k."""
    for row in range(size):
        for kept in range(depth // 2):
            at = kept * size + row
            k = (kept >> 1) * 4 + wave.matrices[SCALES + at].to(tz.int64)
            for left in range(0, size, CHUNK):
                b = wave.matrices[tz.lanes(B + k * size + left, CHUNK)]
                wave.matrices[tz.lanes(ACCUMULATOR + row * size + left, CHUNK)] += wave.matrices[A + at] * b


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
