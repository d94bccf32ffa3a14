"""Steps that move values between lanes."""

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import CHUNK, Wave, fill, read, word, write


@tz.function
def lane_bits() -> tz.Vector:
    return tz.vector([1 << lane for lane in range(CHUNK)], tz.uint32)


@tz.function
def bits_of_mask(wave: Wave, mask: tz.Index) -> tz.Index:
    bits = 0
    for lane in range(0, wave.lanes, CHUNK):
        bits |= tz.sum(read(wave, mask, lane, tz.uint32) & lane_bits()).to(tz.int64) << (lane & 63)
    return bits


@tz.function
def ballot(wave: Wave, out: tz.Index, mask: tz.Index) -> None:
    """Packs one bit for each lane of `mask` into 64 bits, which every lane gets."""
    bits = bits_of_mask(wave, mask)
    for half in range(2):
        fill(wave, out + half, tz.where(half == 0, bits, bits >> 32))


@tz.function
def spread(wave: Wave, out: tz.Index, bits: tz.Index) -> None:
    """Unpacks 64 bits into a mask for each lane: the inverse of `ballot`."""
    for lane in range(0, wave.lanes, CHUNK):
        chunk = wave.file[(bits + (lane >> 5)) * wave.row] >> (lane & 31)
        write(wave, out, lane, (chunk & lane_bits()) != 0)


@tz.function
def gather(wave: Wave, out: tz.Index, first: tz.Index, indices: tz.Index) -> None:
    """Reads a register word for each lane. An index counts from row `first`, and may reach later rows."""
    for lane in range(wave.lanes):
        wave.file[out * wave.row + lane] = wave.file[first * wave.row + word(wave, indices, lane)]


@tz.function
def scatter(wave: Wave, first: tz.Index, indices: tz.Index, values: tz.Index, mask: tz.Index) -> None:
    for lane in range(wave.lanes):
        if word(wave, mask, lane):
            wave.file[first * wave.row + word(wave, indices, lane)] = wave.file[values * wave.row + lane]


@tz.function
def look_up(wave: Wave, out: tz.Index, table: tz.Index, indices: tz.Index) -> None:
    for lane in range(wave.lanes):
        wave.file[out * wave.row + lane] = wave.tables[table + word(wave, indices, lane)]
