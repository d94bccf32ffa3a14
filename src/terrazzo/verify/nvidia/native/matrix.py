"""Steps that move the fragments of matrices between registers and float64.

A *layout* is a table with an offset into the matrix for each lane of each element of one register.
"""

import terrazzo as tz
from terrazzo.verify.emulation.native.products import ACCUMULATOR
from terrazzo.verify.emulation.native.rows import word
from terrazzo.verify.nvidia.native.state import LANES, Warp

FLOAT32, FLOAT64, INT32 = -1, -2, -3  # In place of a table of what each code is worth.


@tz.function
def unpack(
    warp: Warp, matrix: tz.Index, row: tz.Index, bits: tz.Index, values: tz.Index, layout: tz.Index
) -> None:
    """Decodes one register of a fragment, whose elements are `bits` wide."""
    if values >= 0:
        for shift in range(0, 32, bits):
            for lane in range(warp.lanes):
                code = (word(warp, row, lane) >> (shift & 31)) & ((1 << (bits & 31)) - 1)
                value = warp.tables[values + code].bitcast(tz.float32)
                warp.matrices[matrix + warp.tables[layout + lane].to(tz.int64)] = value
            layout += LANES
        return
    for lane in range(warp.lanes):
        low = warp.file[row * LANES + lane]
        number = low.bitcast(tz.float32).to(tz.float64)
        if values == INT32:
            number = low.bitcast(tz.int32).to(tz.float64)
        elif values == FLOAT64:
            number = (word(warp, row, lane) | word(warp, row + 1, lane) << 32).bitcast(tz.float64)
        warp.matrices[matrix + warp.tables[layout + lane].to(tz.int64)] = number


@tz.function
def pack(warp: Warp, out: tz.Index, layout: tz.Index) -> None:
    """Reads one element of the accumulator for each lane, as a float64."""
    for lane in range(warp.lanes):
        bits = warp.matrices[ACCUMULATOR + warp.tables[layout + lane].to(tz.int64)].bitcast(tz.uint64)
        warp.file[out * LANES + lane] = bits.to(tz.uint32)
        warp.file[(out + 1) * LANES + lane] = (bits >> 32).to(tz.uint32)
