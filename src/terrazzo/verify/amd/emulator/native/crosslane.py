"""Steps that move values between lanes."""

from typing import Any

import terrazzo as tz
from terrazzo.verify.amd.emulator.native.state import CHUNK, ROW, Wave, fill, read, word, write


@tz.function
def _lane_bits() -> Any:
    return tz.vector([1 << lane for lane in range(CHUNK)], tz.uint32)


@tz.function
def ballot(wave: Wave, out: Any, mask: Any) -> None:
    """A bit for each lane, as 64 bits in every lane."""
    bits = 0
    for lane in range(0, wave.lanes, CHUNK):
        bits |= tz.sum(read(wave, mask, lane, tz.uint32) & _lane_bits()).to(tz.int64) << (lane & 63)
    for half in range(2):
        fill(wave, out + half, tz.where(half == 0, bits, bits >> 32))


@tz.function
def spread(wave: Wave, out: Any, bits: Any) -> None:
    """The inverse of `ballot`."""
    for lane in range(0, wave.lanes, CHUNK):
        chunk = wave.file[(bits + (lane >> 5)) * ROW] >> (lane & 31)
        write(wave, out, lane, (chunk & _lane_bits()) != 0)


@tz.function
def gather(wave: Wave, out: Any, first: Any, indices: Any) -> None:
    """An index counts words from the row `first`, so it may reach into the rows after it."""
    for lane in range(wave.lanes):
        wave.file[out * ROW + lane] = wave.file[first * ROW + word(wave, indices, lane)]


@tz.function
def scatter(wave: Wave, first: Any, indices: Any, values: Any, mask: Any) -> None:
    for lane in range(wave.lanes):
        if word(wave, mask, lane):
            wave.file[first * ROW + word(wave, indices, lane)] = wave.file[values * ROW + lane]


@tz.function
def look_up(wave: Wave, out: Any, table: Any, indices: Any) -> None:
    for lane in range(wave.lanes):
        wave.file[out * ROW + lane] = wave.tables[table + word(wave, indices, lane)]
