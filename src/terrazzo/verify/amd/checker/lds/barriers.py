"""Reports an LDS write that is in flight at a barrier, unless it provably waits for a later one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.findings import Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.in_flight import is_finished, queues_of
from terrazzo.verify.amd.checker.lds.accesses import Access, overlap
from terrazzo.verify.amd.checker.waits import wait_text

__all__ = ["Footprints", "check_barriers"]

_RULE = Rule("lds-write-at-barrier", "LLVM, AMDGPUUsage: Memory Model, release at workgroup scope")

# By an LDS instruction's index: all that it touches. One with any unknown address is absent.
Footprints = Mapping[int, Iterable[Access]]


class _Place(NamedTuple):
    at: int
    age: int | None  # None once the write is finished.
    barrier: int | None = None  # The first that it was in flight at, with its age there.
    age_at_barrier: int = 0


def check_barriers(program: Program, footprints: Footprints) -> Iterator[Finding]:
    effects, newest = program.effects, dict[int, tuple[int, int]]()
    if not any(effects[index].kind & kinds.ARRIVES for index in program.reached):
        return
    for write in program.reached:
        if effects[write].kind & kinds.WRITES_LDS:
            for barrier, age in _unsafe_barriers(program, write, footprints):
                newest[barrier] = min(newest.get(barrier, (age, write)), (age, write))
    for barrier, (age, write) in newest.items():
        queue = queues_of(program.chip.name, effects[write].kind, 0)[0]
        message = "other waves may pass the barrier before this write lands"
        fix = f"insert `{wait_text(queue.counter, min(age, queue.capacity - 1))}` before the second"
        yield Finding(_RULE, program.instructions[write], program.instructions[barrier], message, fix)


def _unsafe_barriers(program: Program, write: int, footprints: Footprints) -> Iterator[tuple[int, int]]:
    chip = program.chip.name
    queue = queues_of(chip, program.effects[write].kind, 0)[0]
    work, seen = [_Place(index, 0) for index in program.successors[write]], set()
    while work:
        if (place := work.pop()) in seen:
            continue
        seen.add(place)
        index, age, barrier, age_at_barrier = place
        effects, following = program.effects[index], program.successors[index]
        if age is not None:
            age = min(age + (queue in queues_of(chip, effects.kind, 0)), queue.capacity)
            lefts = (left for counter, left in effects.waits if counter == queue.counter)
            if is_finished(queue, age) or any(is_finished(queue, age, left) for left in lefts):
                age = None
        if barrier is None and age is not None and effects.kind & kinds.ARRIVES:
            barrier, age_at_barrier = index, age
        if age is None and (barrier is None or effects.kind & kinds.ARRIVES):
            continue
        is_abandoned = age is not None and not following
        if barrier is not None and (is_abandoned or _may_meet(program, write, index, footprints)):
            yield barrier, age_at_barrier
        else:
            work += (_Place(successor, age, barrier, age_at_barrier) for successor in following)


def _may_meet(program: Program, write: int, other: int, footprints: Footprints) -> bool:
    if write not in footprints:
        return True
    if not program.effects[other].kind & (kinds.ACCESSES_LDS | kinds.FLAT):
        return False
    return other not in footprints or any(
        ours.start < theirs.end and theirs.start < ours.end and overlap(ours, theirs, None, same_wave=True)
        for ours in footprints[write]
        for theirs in footprints[other]
    )
