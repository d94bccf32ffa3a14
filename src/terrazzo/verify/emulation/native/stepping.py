"""The steps that both emulators have, and the dispatch from a step's code to its function."""

import inspect
from collections.abc import Callable

import terrazzo as tz
from terrazzo.verify.emulation.native import crosslane, memory
from terrazzo.verify.emulation.native.lanewise import LANEWISE, Lanewise, apply
from terrazzo.verify.emulation.native.rows import NEXT_STEP, Wave, any_lane, fail, word

Step = Lanewise | Callable[..., None]


@tz.function
def go_to_step(wave: Wave, mask: tz.Index, step: tz.Index) -> None:
    """A branch within one instruction, taken if any lane asks for it."""
    if any_lane(wave, mask):
        wave.record[NEXT_STEP] = step


@tz.function
def fail_if(wave: Wave, mask: tz.Index, fault: tz.Index, detail: tz.Index) -> None:
    for lane in range(wave.lanes):
        if word(wave, mask, lane):
            fail(wave, fault, word(wave, detail, lane))


# An emulator appends its own. A step's code is its place.
COMMON_STEPS: tuple[Step, ...] = (
    *LANEWISE,
    *(crosslane.ballot, crosslane.spread, crosslane.gather, crosslane.look_up),
    *(go_to_step, fail_if),
    *(memory.load, memory.store, memory.first_at_each_place),
)


def argument_counts(steps: tuple[Step, ...]) -> tuple[int, ...]:
    return tuple(
        len(step.operands) + 1 if isinstance(step, Lanewise) else len(inspect.signature(step).parameters) - 1
        for step in steps
    )


@tz.function
def take_step(wave: Wave, words: tz.Tensor, steps: tuple[Step, ...], counts: tuple[int, ...]) -> None:
    code = words[0]
    for number in tz.unrolled(len(steps)):
        if code == number:
            step = steps[number]
            arguments = [words[1 + at].to(tz.int64) for at in range(counts[number])]
            if isinstance(step, Lanewise):
                apply(wave, step, arguments[0], arguments[1:])
            else:
                step(wave, *arguments)
            return
