"""Reports an LDS write that is still in flight at a barrier, unless a later barrier provably orders it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds, ranking
from terrazzo.verify.amd.checker.counters import is_finished, queues_of
from terrazzo.verify.amd.checker.findings import Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.lds.accesses import Access, overlap

__all__ = ["barrier_findings", "unsafe_writes", "writes_at_barriers"]

_RULE = Rule("lds-write-at-barrier", "LLVM, AMDGPUUsage: Memory Model, release at workgroup scope")
_MOST_PLACES = 200_000

# By an LDS instruction's index: all that it touches. One with any unknown address is absent.
_Footprints = Mapping[int, Iterable[Access]]


class _Write(NamedTuple):
    age: int
    at: int


class _Place(NamedTuple):
    at: int
    age: int | None  # None once the write is finished.
    barrier: int | None = None  # The first that it was in flight at, with its age there.
    age_at_barrier: int = 0


def writes_at_barriers(program: Program) -> dict[int, _Write]:
    """Maps each barrier's index to the newest LDS write that may be in flight there."""
    found = {}

    def run(block: range, newest: _Write | None) -> _Write | None:
        for index in block:
            if newest is not None:
                age = _age_after(program, index, newest.age)
                newest = None if age is None else _Write(age, newest.at)
            if program.effects[index].kind & kinds.WRITES_LDS:
                newest = _Write(0, index)
            elif newest is not None and program.effects[index].kind & kinds.ARRIVES:
                found[index], newest = newest, None  # As if the wait were there.
        return newest

    def newer(first: _Write | None, second: _Write | None) -> _Write | None:
        return min(first, second) if first and second else first or second

    nothing: _Write | None = None
    program.solve(nothing, run, newer)
    return found


def unsafe_writes(program: Program, footprints: _Footprints) -> dict[int, _Write] | None:
    """Like `writes_at_barriers`, less the writes that nothing touches before a later barrier.

    Returns None if the search would take too long.
    """
    found: dict[int, _Write] = {}
    places = 0
    for write in (index for index in program.reached if program.effects[index].kind & kinds.WRITES_LDS):
        for place, is_unsafe in _follow(program, write, footprints):
            if (places := places + 1) > _MOST_PLACES:
                return None
            if is_unsafe and place.barrier is not None:
                unsafe = _Write(place.age_at_barrier, write)
                found[place.barrier] = min(found.get(place.barrier, unsafe), unsafe)
    return found


def barrier_findings(program: Program, writes: Mapping[int, _Write]) -> Iterator[Finding]:
    (queue,) = queues_of(program.chip.name, kinds.DS, 0)
    for barrier, write in writes.items():
        message = "other waves may pass the barrier before this write lands"
        left = min(write.age, queue.capacity - 1)
        finding = program.missing_wait(_RULE, write.at, barrier, message, queue.counter, left)
        window = ranking.result_window(program.effects[write.at], program.chip.name)
        finding = ranking.ranked(program, finding, write.at, barrier, window, queue)
        yield finding.lowered("medium", "no access of its bytes is known to follow so soon")


def _age_after(program: Program, index: int, age: int) -> int | None:
    effects, (queue,) = program.effects[index], queues_of(program.chip.name, kinds.DS, 0)
    age = min(age + bool(effects.kind & queue.members), queue.capacity)
    lefts = (left for counter, left in effects.waits if counter == queue.counter)
    return None if is_finished(queue, age) or any(is_finished(queue, age, left) for left in lefts) else age


def _follow(program: Program, write: int, footprints: _Footprints) -> Iterator[tuple[_Place, bool]]:
    """Yields each program point that `write` reaches before it is visible, and whether it is unsafe there."""
    work, seen = [_Place(index, 0) for index in program.successors[write]], set()
    while work:
        if (place := work.pop()) in seen:
            continue
        seen.add(place)
        index, age, barrier, age_at_barrier = place
        arrives, following = program.effects[index].kind & kinds.ARRIVES, program.successors[index]
        age = None if age is None else _age_after(program, index, age)
        if barrier is None and age is not None and arrives:
            barrier, age_at_barrier = index, age
        if age is None and (barrier is None or arrives):
            continue
        is_abandoned = age is not None and not following
        is_unsafe = barrier is not None and (is_abandoned or _may_meet(program, write, index, footprints))
        yield _Place(index, age, barrier, age_at_barrier), is_unsafe
        work += (_Place(successor, age, barrier, age_at_barrier) for successor in following if not is_unsafe)


def _may_meet(program: Program, write: int, other: int, footprints: _Footprints) -> bool:
    if write not in footprints:
        return True
    if not program.effects[other].kind & (kinds.ACCESSES_LDS | kinds.FLAT):
        return False
    return other not in footprints or any(
        ours.start < theirs.end and theirs.start < ours.end and overlap(ours, theirs, None, same_wave=True)
        for ours in footprints[write]
        for theirs in footprints[other]
    )
