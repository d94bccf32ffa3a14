"""Where the matrix instructions' elements are, as tables. test_cute.py checks each against CuTe's layouts.

A fragment gives, for each thread and value, an index into its column-major matrix.
"""

import numpy as np

TILE_ROWS, TILE_BYTES = 256, 128  # Of a tile in shared memory, along M or N, and along K.
SWIZZLES = (16, 32, 64, 128)


def factor_fragment(rows, bits):
    """A, with 16 or 64 rows, or B, with 8."""
    run, halves = 32 // bits, min(rows // 8, 2)
    thread, value = np.ogrid[: 2 * max(rows, 16), : 2 * halves * run]
    row = thread // 32 * 16 + thread % 32 // 4 + value // run % halves * 8
    return row + rows * (thread % 4 * run + value % run + value // (run * halves) * 4 * run)


def accumulator_fragment(m, n):
    thread, value = np.ogrid[: 2 * m, : n // 2]
    row = thread // 32 * 16 + thread % 32 // 4 + value // 2 % 2 * 8
    return row + m * (thread % 4 * 2 + value % 2 + value // 4 * 8)


def scale_rows(rows):
    """The row whose scales each lane gives to `mma`."""
    lane = np.arange(32)
    return lane // 4 + lane % 2 * 8 * (rows == 16)


def shared_tile(major, swizzle, size):
    """The byte offset of each (row, k) of a tile of `size`-byte elements."""
    row, k = np.ogrid[:TILE_ROWS, : TILE_BYTES // size]
    if major == "K":
        at = row * swizzle + k * size % swizzle + k * size // swizzle * TILE_ROWS * swizzle
    else:
        at = (
            row * size % swizzle
            + (k % 8 + row * size // swizzle * 8) * swizzle
            + k // 8 * TILE_ROWS * size * 8
        )
    return at ^ (at // 128 % (swizzle // 16) * 16)


def descriptor(major, swizzle, size, is_tcgen05):
    """That of `shared_tile`, at address 0."""
    if major == "K":
        leading, stride = TILE_ROWS * 16 if swizzle == 16 else 16, 8 * swizzle
    else:
        leading, stride = (8 * swizzle, TILE_ROWS * size * 8)[:: -1 if swizzle == 16 else 1]
    return (
        leading // 16 << 16 | stride // 16 << 32 | is_tcgen05 << 46 | (16, 128, 64, 32).index(swizzle) << 62
    )


def tensor_lanes(m):
    """The lane of tensor memory that has each row of A or D."""
    row = np.arange(m)
    return row if m == 128 else row // 16 * 32 + row % 16


def tensor_scales():
    """For 128 rows, 4 copies and 4 blocks: 4 * lane << 16, plus the byte in that lane."""
    row, copy, block = np.ogrid[:128, :4, :4]
    return ((row % 32 + 32 * copy) << 18) + row // 32 * 4 + block


def tensor_fragment(shape):
    """For each thread and register of `tcgen05.ld.x2`: lane << 16 | column. Halves are 2 columns apart."""
    thread, at = np.ogrid[:32, : {"16x128b": 4, "16x256b": 8}.get(shape, 2)]
    lane, column = {
        "32x32b": (thread, at),
        "16x32bx2": (thread % 16, thread // 16 * 2 + at),
        "16x64b": (thread // 4 + thread % 2 * 8, thread // 2 % 2 + at * 2),
        "16x128b": (thread // 4 + at % 2 * 8, thread % 4 + at // 2 * 4),
        "16x256b": (thread // 4 + at // 2 % 2 * 8, thread % 4 * 2 + at % 2 + at // 4 * 8),
    }[shape]
    return lane << 16 | column


def instruction_descriptor(m, n, d, a, b, majors="KK", negates=False, scale=None):
    """With a `scale`, FP4 is of the kinds that take nothing else if `d` is None."""
    codes = {"f16": 0, "bf16": 1, "tf32": 2, "u8": 0, "s8": 1, "e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4}
    codes["e2m1"] = 5 if d else 1
    bits = codes[a] << 7 | codes[b] << 10 | negates << 13 | n // 8 << 17 | m // 16 << 24
    bits |= (majors[0] != "K") << 15 | (majors[1] != "K") << 16
    return bits | ((scale == "ue8m0") << 23 if scale else ("f16", "f32", "s32").index(d) << 4)
