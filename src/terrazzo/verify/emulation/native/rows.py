"""What every step sees of a wave: its registers, which are *rows* with a word for each lane, and its status.

A constant is a row too, with its value in every lane. 64-bit values take two rows.
"""

from typing import Any, Protocol

import terrazzo as tz

CHUNK = 8  # Lanes that a step handles at once.
STEP_WORDS = 8  # A step's code, then its arguments.
# A NaN in every float format, so that a result made from an unset register or shared byte stands out.
POISON = 0x7FBF7FBF

PC, NEXT_PC, NEXT_STEP, FUEL = range(4)  # How a wave's record starts.
# How a machine's status starts.
LIVE_WAVES, AGE, EXECUTED, LAST_REGION, FAULT, FAULT_WAVE, DETAIL, OTHER_TAG = range(8)
# Faults. An emulator numbers its own after these, and a translation its checks from CHECK_FAILED on.
DEADLOCK, ENDLESS, EARLY_USE, RACE, WILD_GLOBAL, READ_ONLY = range(1, 7)
CHECK_FAILED = 64


class Wave(Protocol):
    """The fields that both emulators' waves have."""

    @property
    def number(self) -> tz.Index: ...
    @property
    def lanes(self) -> tz.Index: ...
    @property
    def row(self) -> int: ...
    @property
    def record(self) -> tz.Tensor: ...
    @property
    def file(self) -> tz.Tensor: ...
    @property
    def places(self) -> tz.Tensor: ...
    @property
    def tables(self) -> tz.Tensor: ...
    @property
    def regions(self) -> tz.Tensor: ...
    @property
    def memory(self) -> tz.Tensor: ...
    @property
    def status(self) -> tz.Tensor: ...


@tz.function
def fail(wave: Wave, fault: tz.Index, detail: tz.Index = 0, other_tag: tz.Index = 0) -> None:
    wave.status[FAULT], wave.status[FAULT_WAVE] = fault, wave.number
    wave.status[DETAIL], wave.status[OTHER_TAG] = detail, other_tag
    raise AssertionError("the emulated kernel faulted")


@tz.function
def word(wave: Wave, row: tz.Index, lane: tz.Index) -> tz.Scalar:
    """Reads one lane of a register row, unsigned."""
    return wave.file[row * wave.row + lane].to(tz.int64)


@tz.function
def read(wave: Wave, row: tz.Index, lane: tz.Index, dtype: tz.DType) -> tz.Vector:
    low = wave.file[tz.lanes(row * wave.row + lane, CHUNK)]
    if dtype.bits == 32:
        return low.bitcast(dtype)
    high = wave.file[tz.lanes((row + 1) * wave.row + lane, CHUNK)]
    return tz.permute(low, [half * CHUNK + at for at in range(CHUNK) for half in (0, 1)], high).bitcast(dtype)


@tz.function
def write(wave: Wave, row: tz.Index, lane: tz.Index, values: tz.Vector) -> None:
    """Writes a chunk of lanes to a register. Booleans become masks of all ones or all zeros."""
    if values.dtype is tz.bool_:
        values = -values.to(tz.int32)
    words, count = values.bitcast(tz.uint32), values.dtype.bits // 32
    for half in tz.unrolled(count):
        wave.file[tz.lanes((row + half) * wave.row + lane, CHUNK)] = words[half::count]


@tz.function
def transposed(quads: list[tz.Vector]) -> list[tz.Vector]:
    """Turns four words for each lane of a chunk into four chunks."""
    pairs = [tz.permute(quads[at], list(range(CHUNK)), quads[at + 4]) for at in range(4)]
    picks = [[at, at + 8, at + 1, at + 9, at + 4, at + 12, at + 5, at + 13] for at in (0, 2)]
    mixed = [[tz.permute(pairs[at], pick, pairs[at + 1]) for at in (0, 2)] for pick in picks]
    picks = [[at, at + 1, at + 8, at + 9, at + 4, at + 5, at + 12, at + 13] for at in (0, 2)]
    return [tz.permute(low, pick, high) for low, high in mixed for pick in picks]


@tz.function
def fill(wave: Wave, row: tz.Index, value: Any) -> None:
    for lane in range(0, wave.lanes, CHUNK):
        write(wave, row, lane, tz.splat(value.to(tz.uint32), CHUNK))


@tz.function
def any_lane(wave: Wave, row: tz.Index) -> tz.Scalar | bool:
    seen = tz.splat(0, CHUNK, tz.uint32)
    for lane in range(0, wave.lanes, CHUNK):
        seen |= read(wave, row, lane, tz.uint32)
    return tz.any(seen)
