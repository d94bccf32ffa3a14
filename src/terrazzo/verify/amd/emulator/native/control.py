"""Steps for control flow and faults."""

import terrazzo as tz
from terrazzo.verify.amd.emulator.native.state import FUEL, NEXT_PC, NEXT_STEP, Wave, any_lane, fail, word


@tz.function
def jump(wave: Wave, condition: tz.Index, target: tz.Index) -> None:
    if word(wave, condition, 0):
        wave.record[NEXT_PC] = word(wave, target, 0)


@tz.function
def go_to_step(wave: Wave, mask: tz.Index, step: tz.Index) -> None:
    """A branch within one instruction, taken if any lane asks for it."""
    if any_lane(wave, mask):
        wave.record[NEXT_STEP] = step


@tz.function
def give_way(wave: Wave) -> None:
    wave.record[FUEL] = 0


@tz.function
def fail_if(wave: Wave, mask: tz.Index, fault: tz.Index, detail: tz.Index) -> None:
    for lane in range(wave.lanes):
        if word(wave, mask, lane):
            fail(wave, fault, word(wave, detail, lane))
