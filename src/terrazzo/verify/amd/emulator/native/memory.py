"""Steps that locate each lane's bytes, within bounds, for a load or a store.

`counts` is a row with the number of bytes for each lane: 0 where it is inactive or out of a buffer's range.
"""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.native.notes import report
from terrazzo.verify.amd.emulator.native.ordering import track
from terrazzo.verify.amd.emulator.native.state import Wave
from terrazzo.verify.emulation.native.memory import END, START, search_regions
from terrazzo.verify.emulation.native.rows import WILD_GLOBAL, fail, word


@tz.function
def _locate_zeros(wave: Wave, count: tz.Index, lane: tz.Index) -> None:
    """Points a lane's stray read at zeros."""
    place = wave.places[lane] = wave.strays_place + lane * state.MAX_ACCESS_BYTES
    for at in range(count):
        wave.memory[place + at] = 0


@tz.function
def _keep_bytes(wave: Wave, lane: tz.Index, place: tz.Index, first: tz.Index, end: tz.Index) -> None:
    """Gives a stray read at `place` those of its bytes, from `first` to `end`, that do exist."""
    for at in range(first, end):
        wave.memory[wave.places[lane] + at] = wave.memory[place + at]


@tz.function
def locate_global(
    wave: Wave, addresses: tz.Index, counts: tz.Index, writes: tz.Index, slack: tz.Index
) -> None:
    for lane in range(wave.lanes):
        count = word(wave, counts, lane)
        if count == 0:
            continue
        address = word(wave, addresses, lane) | word(wave, addresses + 1, lane) << 32
        place = wave.places[lane] = address - wave.origin
        found = search_regions(wave, address, count, writes, slack)
        if found >= 0:
            continue
        if writes:
            fail(wave, -found, address, count << 8 | lane)
        report(wave, WILD_GLOBAL, address, count << 8 | lane)
        _locate_zeros(wave, count, lane)
        for region in range(wave.regions.shape[0]):
            start, end = wave.regions[region, START], wave.regions[region, END]
            if start - count < address < end:
                _keep_bytes(wave, lane, place, max(start - address, 0), min(end - address, count))


@tz.function
def locate_lds(
    wave: Wave, addresses: tz.Index, counts: tz.Index, access: tz.Index, queue: tz.Index, data: tz.Index
) -> None:
    for lane in range(wave.lanes):
        address, count = word(wave, addresses, lane), word(wave, counts, lane)
        if count == 0:
            continue
        if address + count > wave.lds.shape[0]:
            if access == state.WRITE or access == state.ATOMIC:
                fail(wave, state.WILD_LDS, address, count << 8 | lane)
            report(wave, state.WILD_LDS, address, count << 8 | lane)
            _locate_zeros(wave, count, lane)
            _keep_bytes(wave, lane, wave.lds_place + address, 0, wave.lds.shape[0] - address)
            continue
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
