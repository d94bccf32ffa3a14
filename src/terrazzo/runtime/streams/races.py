"""`tz.check_streams`: finds accesses that no wait orders, with vector clocks, so timing plays no part."""

from __future__ import annotations

import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

import numpy as np

from terrazzo.host.regions import Region
from terrazzo.host.scopes import observers
from terrazzo.interrupts import appended, safe_contextmanager
from terrazzo.runtime.streams.cpu import running_function
from terrazzo.runtime.streams.dispatch import synchronize
from terrazzo.runtime.streams.queues import Marker, Queue, Record, Run, Step, Work, call_site
from terrazzo.runtime.streams.torch_guard import watching_torch

# For each stream, how much of its work is known to have ended.
Clock = dict[Queue, int]

# By their owners' names: blocks that log the steps of streams that C drives, which are checked afterwards.
native_logs: dict[str, Callable[[], AbstractContextManager[Sequence[Step]]]] = {}


class RaceError(RuntimeError):
    """Two accesses to the same memory, one of them a write, that nothing orders."""


@dataclass(eq=False)
class _Access:
    """One read or write by queued work. It holds the work's tensors, so their addresses are not reused."""

    queue: Queue | None
    time: int
    work: Work
    region: Region
    site: str
    # Of host memory that is only read, to notice a write that no call makes.
    checksum: int | None = None

    def __str__(self) -> str:
        verb = {"free": "frees", "empty": "reuses"}.get(self.work.kind) or (
            "writes" if self.region.is_written else "reads"
        )
        where = self.queue.name if self.queue else "the host"
        return f"{self.work.name} {verb} {self.region.name} on {where}, at {self.site}"


class _AccessIndex:
    """Finds the accesses that meet a region, among thousands.

    An access lies in a cell of the grid whose step is the next power of two above its region's size.
    """

    def __init__(self) -> None:
        self._accesses: dict[_Access, None] = {}
        self._grids: defaultdict[int, dict[int, dict[_Access, None]]] = defaultdict(dict)

    def __iter__(self) -> Iterator[_Access]:
        return iter(self._accesses)

    def add(self, access: _Access) -> None:
        level = access.region.size.bit_length()
        self._accesses[access] = None
        self._grids[level].setdefault(access.region.address >> level, {})[access] = None

    def remove(self, access: _Access) -> None:
        level = access.region.size.bit_length()
        grid, cell = self._grids[level], access.region.address >> level
        del self._accesses[access], grid[cell][access]
        if not grid[cell]:
            del grid[cell]

    def meeting(self, region: Region) -> list[_Access]:
        found = []
        for level, grid in self._grids.items():
            # An access that starts in the cell before may reach into this one.
            cells = range((region.address >> level) - 1, (region.address + region.size >> level) + 1)
            for cell in cells if len(cells) < len(grid) else [each for each in grid if each in cells]:
                found += [access for access in grid.get(cell, ()) if access.region.meets(region)]
        return found


def _checksum(region: Region) -> int:
    return zlib.crc32(np.ascontiguousarray(region.as_unsigned()).data)


def _is_same(first: Region, second: Region) -> bool:
    return all(
        getattr(first, each) == getattr(second, each)
        for each in ("first_element", "dtype", "shape", "strides")
    )


def _race(earlier: _Access, later: _Access) -> RaceError:
    assert earlier.queue is not None
    if later.queue is None:
        remedy = f"synchronize {earlier.queue.name}, or an event on it, between the two"
    else:
        remedy = (
            f"{later.queue.name} should wait for {earlier.queue.name}, or an event on it, between the two"
        )
    return RaceError(f"nothing orders two accesses to the same memory:\n  {earlier}\n  {later}\n{remedy}")


class _Checker:
    """The observer that finds races. Python's threads count as one host, since their locks are unseen."""

    def __init__(self, inside: str | None = None) -> None:
        """`inside` names what recorded the steps, if they are not being taken now."""
        self.inside, self.lock = inside, threading.RLock()
        self.host: Clock = {}
        self.clocks: dict[Queue, Clock] = {}
        self.marked: weakref.WeakKeyDictionary[Marker, Clock] = weakref.WeakKeyDictionary()
        # The clocks of queued functions that the host does not yet come after.
        self.functions: dict[int | None, Clock] = {}
        self.accesses, self.freed = _AccessIndex(), _AccessIndex()
        self.sound_graphs: weakref.WeakSet[Work] = weakref.WeakSet()

    def clock_of(self, queue: Queue | None) -> Clock:
        """Return a queue's clock, advanced past the host and past the queued function that is running."""
        if queue is None:
            return self.host
        clock = _merge(self.clocks.setdefault(queue, {}), self.host)
        return _merge(clock, self.functions.get(running_function.get(), {}))

    def __call__(self, step: Step) -> None:
        with self.lock:
            clock = self.clock_of(step.queue)
            if isinstance(step, Run):
                self.run(step.queue, step.work, clock)
            elif isinstance(step, Record):
                self.marked[step.marker] = dict(clock)
            else:
                _merge(clock, self.marked.get(step.marker, {}))
                if step.queue is None:
                    self.retire()

    def run(self, queue: Queue | None, work: Work, clock: Clock) -> None:
        site = f"{work.site} (in {self.inside})" if self.inside else call_site()
        time = 0 if queue is None else clock.get(queue, 0) + 1
        if work.steps and work not in self.sound_graphs:
            _check_recorded(work.steps, "a graph")
            self.sound_graphs.add(work)
        new = [_Access(queue, time, work, region, site) for region in work.regions() if region.size]
        if work.kind == "empty":
            for gone in self.freed.meeting(new[0].region):
                self.freed.remove(gone)
        for access in new:
            self.check(access, clock)
        if queue is not None:
            clock[queue] = time
            for number, _ in work.functions():
                _merge(self.functions.setdefault(number, {}), clock)
            # Writes first, so that what this work also writes is not taken for steady.
            for access in sorted(new, key=lambda each: not each.region.is_written):
                self.keep(access)
        if work.kind == "free":
            self.freed.add(new[0])

    def check(self, access: _Access, clock: Clock) -> None:
        region = access.region
        if gone := self.freed.meeting(region):
            raise RaceError(f"a buffer is used after it was freed:\n  {gone[0]}\n  {access}")
        for earlier in sorted(self.accesses.meeting(region), key=lambda each: -each.time):
            if (region.is_written or earlier.region.is_written) and not _is_before(earlier, clock):
                raise _race(earlier, access)
            if region.is_written:
                self.verify(earlier)

    def keep(self, access: _Access) -> None:
        region, work = access.region, access.work
        is_read_on_host = region.device is None and (work.device is None or work.kind == "copy")
        is_steady = is_read_on_host and not (self.inside or region.is_written)
        for earlier in self.accesses.meeting(region):
            is_steady &= not earlier.region.is_written
            # Whatever races with the earlier access also races with this one.
            covers = region.is_written or (earlier.queue is access.queue and not earlier.region.is_written)
            if covers and _is_same(earlier.region, region):
                self.accesses.remove(earlier)
                access.checksum = self.verify(earlier)
        self.accesses.add(access)
        if is_steady and access.checksum is None:
            access.checksum = _checksum(region)

    def retire(self) -> None:
        for number, clock in list(self.functions.items()):
            if all(time <= self.host.get(queue, 0) for queue, time in clock.items()):
                del self.functions[number]
        ended = [each for each in self.accesses if _is_before(each, self.host)]
        for access in ended:
            self.accesses.remove(access)
        for access in ended:
            self.verify(access)

    @staticmethod
    def verify(access: _Access) -> int | None:
        """Raise if the host changed the memory that an access reads; else take and return its checksum."""
        checksum, access.checksum = access.checksum, None
        if checksum is not None and _checksum(access.region) != checksum:
            assert access.queue is not None
            raise RaceError(
                f"the host changed memory that queued work may not have read yet:\n  {access}\n"
                f"  it was changed between that line and {call_site()}\n"
                f"synchronize {access.queue.name}, or an event on it, before the change; "
                "if a queued function made it, name the tensor in its `writes`"
            )
        return checksum


def _is_before(access: _Access, clock: Clock) -> bool:
    return access.queue is None or access.time <= clock.get(access.queue, 0)


def _merge(clock: Clock, other: Clock) -> Clock:
    for queue, time in other.items():
        if time > clock.get(queue, 0):
            clock[queue] = time
    return clock


def _check_recorded(steps: Sequence[Step], inside: str) -> None:
    checker = _Checker(inside)
    for step in steps:
        checker(step)


@safe_contextmanager
def check_streams() -> Iterator[None]:
    """Raise `tz.RaceError` at a call whose tensors conflict with earlier work that nothing orders it after.

    The checker watches every thread, and waits for all streams when the block begins and when it ends.
    """
    synchronize()
    with appended(observers, _Checker()), ExitStack() as stack:
        logs = {owner: stack.enter_context(log()) for owner, log in native_logs.items()}
        with watching_torch():
            yield
        synchronize()
    for owner, steps in logs.items():
        _check_recorded(steps, owner)
