"""Tracks the LDS accesses that no wait and barrier has ordered yet."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from terrazzo.verify.amd.checker.counters import Queue
from terrazzo.verify.amd.checker.in_flight import is_finished
from terrazzo.verify.amd.checker.lds.accesses import Access

__all__ = ["Issue", "Unordered"]

_REMEMBERED = 512  # Of each stage. Forgetting the oldest can only hide a race.


class Issue(NamedTuple):
    at: int  # The instruction's index.
    queue: Queue
    clock: int
    crossed: int | None = None  # The address of the first barrier that it was in flight at.


_Stage = dict[Access, Issue]


@dataclass
class Unordered:
    """The unordered LDS accesses. Each is in flight, then retired, then signalled, until a barrier ends."""

    in_flight: _Stage = field(default_factory=dict)
    finished: _Stage = field(default_factory=dict)
    signalled: _Stage = field(default_factory=dict)
    clocks: dict[Queue, int] = field(default_factory=dict)

    def copy(self) -> "Unordered":
        return Unordered(dict(self.in_flight), dict(self.finished), dict(self.signalled), dict(self.clocks))

    def common(self, other: "Unordered") -> "Unordered":
        """The accesses that both states have, each at the later of its two stages.

        Branches on the inputs often go together, so a race counts only if it is there on both paths.
        """
        both = Unordered(clocks=other.clocks | self.clocks)
        for access, issue in self.in_flight.items():
            if theirs := other.in_flight.get(access):
                clock = both.clocks[issue.queue] - max(self.age(issue), other.age(theirs))
                both.in_flight[access] = issue if clock == issue.clock else issue._replace(clock=clock)
        for first, second in ((self, other), (other, self)):
            both.finished |= _among(first.finished, second.in_flight, second.finished)
            both.signalled |= _among(first.signalled, *second._stages())
        return both

    def age(self, issue: Issue) -> int:
        return self.clocks[issue.queue] - issue.clock

    def count(self, queue: Queue) -> None:
        self.clocks[queue] = self.clocks.get(queue, 0) + 1

    def add(self, access: Access, index: int, queue: Queue) -> None:
        for stage in self._stages():
            stage.pop(access, None)
        _remember(self.in_flight, access, Issue(index, queue, self.clocks[queue]))

    def wait(self, counter: str, left: int) -> None:
        for access, issue in list(self.in_flight.items()):
            if issue.queue.counter == counter and is_finished(issue.queue, self.age(issue), left):
                _remember(self.finished, access, self.in_flight.pop(access))

    def arrive(self, barrier: int) -> None:
        self.signalled, self.finished = self.signalled | self.finished, {}
        for access, issue in self.in_flight.items():
            if issue.crossed is None:
                self.in_flight[access] = issue._replace(crossed=barrier)

    def depart(self) -> None:
        self.signalled = {}

    def opposing(self, access: Access) -> Iterator[tuple[Access, Issue, bool]]:
        """Yields the writes that may overlap a read, or the reverse, and whether each is in flight."""
        _, start, end, writes, _ = access
        for stage in self._stages():
            for other in [a for a in stage if a.writes is not writes and a.start < end and start < a.end]:
                yield other, stage[other], stage is self.in_flight

    def forget(self, writes: bool) -> None:
        for stage in self._stages():
            for access in [access for access in stage if access.writes == writes]:
                del stage[access]

    def _stages(self) -> tuple[_Stage, _Stage, _Stage]:
        return self.in_flight, self.finished, self.signalled


def _remember(stage: _Stage, access: Access, issue: Issue) -> None:
    stage[access] = issue
    if len(stage) > _REMEMBERED:
        del stage[next(iter(stage))]


def _among(stage: _Stage, *others: _Stage) -> _Stage:
    shared = set[Access]().union(*(stage.keys() & other.keys() for other in others))
    return {access: issue for access, issue in stage.items() if access in shared}
