"""Steps that reach memory. An access first locates each lane's bytes, within bounds, then loads or stores.

`counts` is a row with the number of bytes for each lane: 0 where it is inactive or out of a buffer's range.
"""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.native.ordering import track
from terrazzo.verify.amd.emulator.native.state import ROW, Wave, fail, word

START, END, WRITABLE = range(3)  # A region's columns.


@tz.function
def _holds(
    wave: Wave, region: tz.Index, address: tz.Index, count: tz.Index, writes: tz.Index, slack: tz.Index
) -> tz.Scalar | bool:
    start, end = wave.regions[region, START], wave.regions[region, END]
    first = start & ~(slack * writes)
    inside = (address >= first) & (address < end) & (address + count <= ((end + slack) & ~slack))
    return inside & (wave.regions[region, WRITABLE] >= writes)


@tz.function
def locate_global(
    wave: Wave, addresses: tz.Index, counts: tz.Index, writes: tz.Index, slack: tz.Index
) -> None:
    """Bounds-checks each lane's global access, which may overrun a region to a multiple of `slack + 1`.

    A write may do so at either end.
    """
    region = wave.status[state.LAST_REGION]
    for lane in range(wave.lanes):
        count = word(wave, counts, lane)
        if count == 0:
            continue
        address = word(wave, addresses, lane) | word(wave, addresses + 1, lane) << 32
        if not _holds(wave, region, address, count, writes, slack):
            fault = state.WILD_GLOBAL
            for region in range(wave.regions.shape[0]):
                if _holds(wave, region, address, count, writes, slack):
                    break
                if _holds(wave, region, address, count, 0, slack):
                    fault = state.READ_ONLY
            else:
                fail(wave, fault, address, count << 8 | lane)
        wave.places[lane] = address - wave.origin
    wave.status[state.LAST_REGION] = region


@tz.function
def locate_lds(
    wave: Wave, addresses: tz.Index, counts: tz.Index, access: tz.Index, queue: tz.Index, data: tz.Index
) -> None:
    for lane in range(wave.lanes):
        address, count = word(wave, addresses, lane), word(wave, counts, lane)
        if count == 0:
            continue
        if address + count > wave.lds.shape[0]:
            fail(wave, state.WILD_LDS, address, count << 8 | lane)
        if wave.checks_races:
            track(wave, address, count, access, queue, (data, lane))
        wave.places[lane] = wave.lds_place + address


@tz.function
def locate_scratch(wave: Wave, addresses: tz.Index, counts: tz.Index) -> None:
    size = wave.scratch.shape[1]
    for lane in range(wave.lanes):
        address, count = word(wave, addresses, lane), word(wave, counts, lane)
        if count == 0:
            continue
        if address + count > size:
            fail(wave, state.WILD_SCRATCH, address, count << 8 | lane)
        wave.places[lane] = wave.scratch_place + lane * size + address


@tz.function
def load(wave: Wave, out: tz.Index, counts: tz.Index, rows: tz.Index) -> None:
    """Loads each lane's located bytes. Bytes past a lane's count read as zero."""
    for row in range(rows):
        for lane in range(wave.lanes):
            place, left = wave.places[lane] + 4 * row, word(wave, counts, lane) - 4 * row
            value = 0
            if left >= 4:
                value = wave.memory[tz.lanes(place, 4)].bitcast(tz.uint32)[0]
            elif left > 0:
                for at in tz.unrolled(3):
                    if at < left:
                        value |= wave.memory[place + at].to(tz.uint32) << 8 * at
            wave.file[(out + row) * ROW + lane] = value


@tz.function
def store(wave: Wave, data: tz.Index, counts: tz.Index) -> None:
    for lane in range(wave.lanes):
        count = word(wave, counts, lane)
        for start in range(0, count, 4):
            place = wave.places[lane] + start
            value = wave.file[tz.lanes((data + (start >> 2)) * ROW + lane, 1)].bitcast(tz.uint8)
            if count - start >= 4:
                wave.memory[tz.lanes(place, 4)] = value
            else:
                for at in tz.unrolled(3):
                    if at < count - start:
                        wave.memory[place + at] = value[at]


@tz.function
def first_at_each_place(wave: Wave, out: tz.Index, counts: tz.Index) -> None:
    """Keeps the byte count of each lane that is the first at its address, and zeroes the others."""
    for lane in range(wave.lanes):
        count = word(wave, counts, lane)
        for earlier in range(lane if count else 0):
            if wave.places[earlier] == wave.places[lane] and word(wave, counts, earlier):
                count = 0
                break
        wave.file[out * ROW + lane] = count
