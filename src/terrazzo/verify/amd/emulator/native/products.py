"""Steps that multiply matrices, once `matrix.unpack` has decoded them to float64."""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native.state import Wave
from terrazzo.verify.emulation.native.rows import CHUNK

# Where each matrix starts. A is held as [k][m], and B as [k][n], like their scales.
# There is room for M = 128, N = 256 and K = 64.
A, B, ACCUMULATOR, SCALES, UNUSED = 0, 128 * 64, 384 * 64, 896 * 64, 960 * 64
MATRIX_WORDS = UNUSED + 4096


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
