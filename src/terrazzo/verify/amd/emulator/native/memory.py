"""Steps that locate each lane's bytes, within bounds, for a load or a store.

`counts` is a row with the number of bytes for each lane: 0 where it is inactive or out of a buffer's range.
"""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.native.ordering import track
from terrazzo.verify.amd.emulator.native.state import Wave
from terrazzo.verify.emulation.native.memory import find_region
from terrazzo.verify.emulation.native.rows import fail, word


@tz.function
def locate_global(
    wave: Wave, addresses: tz.Index, counts: tz.Index, writes: tz.Index, slack: tz.Index
) -> None:
    for lane in range(wave.lanes):
        count = word(wave, counts, lane)
        if count == 0:
            continue
        address = word(wave, addresses, lane) | word(wave, addresses + 1, lane) << 32
        find_region(wave, address, count, writes, slack, lane)
        wave.places[lane] = address - wave.origin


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
