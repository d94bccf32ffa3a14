"""Steps that load and store each lane's bytes, once an emulator's own step has located them.

`counts` is a row with the number of bytes for each lane: 0 where it takes no part.
"""

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import (
    CHUNK,
    LAST_REGION,
    READ_ONLY,
    WILD_GLOBAL,
    Wave,
    fail,
    read,
    transposed,
    word,
    write,
)

START, END, WRITABLE = range(3)  # A region's first columns.


@tz.function
def _holds(
    wave: Wave, region: tz.Index, address: tz.Index, count: tz.Index, writes: tz.Index, slack: tz.Index
) -> tz.Scalar | bool:
    start, end = wave.regions[region, START], wave.regions[region, END]
    first = start & ~(slack * writes)
    inside = (address >= first) & (address < end) & (address + count <= ((end + slack) & ~slack))
    return inside & (wave.regions[region, WRITABLE] >= writes)


@tz.function
def search_regions(
    wave: Wave, address: tz.Index, count: tz.Index, writes: tz.Index, slack: tz.Index
) -> tz.Index:
    """Returns the region of a global access, or else its fault, negated.

    The access may overrun the region to a multiple of `slack + 1`. A write may overrun either end.
    """
    region = wave.status[LAST_REGION]
    if not _holds(wave, region, address, count, writes, slack):
        fault = WILD_GLOBAL
        for region in range(wave.regions.shape[0]):
            if _holds(wave, region, address, count, writes, slack):
                break
            if _holds(wave, region, address, count, 0, slack):
                fault = READ_ONLY
        else:
            return -fault
        wave.status[LAST_REGION] = region
    return region


@tz.function
def find_region(
    wave: Wave, address: tz.Index, count: tz.Index, writes: tz.Index, slack: tz.Index, lane: tz.Index
) -> tz.Index:
    """Returns the region of one lane's global access, or faults."""
    region = search_regions(wave, address, count, writes, slack)
    if region < 0:
        fail(wave, -region, address, count << 8 | lane)
    return region


@tz.function
def load(wave: Wave, out: tz.Index, counts: tz.Index, rows: tz.Scalar) -> None:
    """Loads each lane's located bytes. Bytes past a lane's count read as zero."""
    for first in range(0, wave.lanes, CHUNK):
        if tz.all(read(wave, counts, first, tz.int32) >= 4 * rows.to(tz.int32)):
            places = [wave.places[first + each] for each in range(CHUNK)]
            if rows == 4:
                quads = [wave.memory[tz.lanes(place, 16)].bitcast(tz.uint32) for place in places]
                for at, chunk in enumerate(transposed(quads)):
                    write(wave, out + at, first, chunk)
                continue
            for row in range(rows):
                words = [wave.memory[tz.lanes(place + 4 * row, 4)].bitcast(tz.uint32)[0] for place in places]
                write(wave, out + row, first, tz.vector(words))
            continue
        for row in range(rows):
            for lane in range(first, first + CHUNK):
                place, left = wave.places[lane] + 4 * row, word(wave, counts, lane) - 4 * row
                value = 0
                if left >= 4:
                    value = wave.memory[tz.lanes(place, 4)].bitcast(tz.uint32)[0]
                elif left > 0:
                    for at in tz.unrolled(3):
                        if at < left:
                            value |= wave.memory[place + at].to(tz.uint32) << 8 * at
                wave.file[(out + row) * wave.row + lane] = value


@tz.function
def store_lane(wave: Wave, data: tz.Index, count: tz.Index, lane: tz.Index) -> None:
    if count == 16:
        words = tz.vector([wave.file[(data + at) * wave.row + lane] for at in range(4)])
        wave.memory[tz.lanes(wave.places[lane], 16)] = words.bitcast(tz.uint8)
        return
    for start in range(0, count, 4):
        place = wave.places[lane] + start
        value = wave.file[tz.lanes((data + (start >> 2)) * wave.row + lane, 1)].bitcast(tz.uint8)
        if count - start >= 4:
            wave.memory[tz.lanes(place, 4)] = value
        else:
            for at in tz.unrolled(3):
                if at < count - start:
                    wave.memory[place + at] = value[at]


@tz.function
def store(wave: Wave, data: tz.Index, counts: tz.Index) -> None:
    for lane in range(wave.lanes):
        store_lane(wave, data, word(wave, counts, lane), lane)


@tz.function
def first_at_each_place(wave: Wave, out: tz.Index, counts: tz.Index) -> None:
    """Keeps the byte count of each lane that is the first at its address, and zeroes the others."""
    for lane in range(wave.lanes):
        count = word(wave, counts, lane)
        for earlier in range(lane if count else 0):
            if wave.places[earlier] == wave.places[lane] and word(wave, counts, earlier):
                count = 0
                break
        wave.file[out * wave.row + lane] = count
