"""The queue behind a stream on any device, and the steps that queues take and graphs record."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple, Protocol, cast

from terrazzo.host.devices import Device
from terrazzo.host.regions import Region
from terrazzo.host.scopes import current_scope, observers
from terrazzo.runtime.streams.buffers import Block

# A caller that is further ahead waits, so that the tensors that are kept alive cannot pile up.
MAX_PENDING = 1024
_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"

_numbers = itertools.count(1)
# Queues with work in flight or a failure to raise. They outlive their streams.
unsettled: dict[Queue, None] = {}
# The queues of users' streams.
all_queues: weakref.WeakSet[Queue] = weakref.WeakSet()
# Once Python has begun to exit, nothing is left in a queue.
is_exiting = False
is_queueing_at_exit = False


@dataclass(eq=False)
class Work:
    """One call, copy or graph replay, in the form that its device runs."""

    name: str
    kind: Literal["program", "copy", "call", "graph", "free", "empty", "torch"]
    regions: Callable[[], Sequence[Region]]
    # What has to live until the work has run.
    owners: Sequence[object]
    # For the CPU: a native program, and its slots.
    program: int = 0
    slots: bytes = b""
    # For a GPU: a function that hands the work to one of the driver's streams.
    device: Device | None = None
    issue: Callable[[int], None] | None = None
    uses_host_memory: bool = False
    site: str | None = None  # where a graph recorded the work
    # The PyTorch tensors that the work writes. A graph moves their version counters on each replay.
    written: Sequence[object] = ()
    function_number: int | None = None  # of a queued Python function
    steps: Sequence[Step] = ()  # of a graph

    def functions(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the name of each Python function that this work runs."""
        if self.function_number is not None:
            yield self.function_number, self.name
        for step in self.steps:
            if isinstance(step, Run):
                yield from step.work.functions()


@dataclass(eq=False)
class Marker:
    """A point in a queue, and how far that queue had waited for others. It never changes once recorded."""

    queue: Queue
    position: Any
    awaited: Mapping[Queue, Any]


# In each step, None stands for the calling thread.
class Run(NamedTuple):
    queue: Queue | None
    work: Work


class Record(NamedTuple):
    queue: Queue
    marker: Marker


class Wait(NamedTuple):
    queue: Queue | None
    marker: Marker


Step = Run | Record | Wait


class StreamDevice(Protocol):
    """The device interface of streams, copies and graphs: the CPU, or one GPU."""

    def new_queue(self, name: str | None) -> Queue:
        """Return the queue for a new stream."""

    def run(self, work: Work) -> None:
        """Run work that was submitted outside any stream, as a plain call would."""

    def prepare_copy(self, work: Work) -> None:
        """Make runnable a copy whose regions are its destination and its source."""

    def prepare_graph(self, work: Work) -> None:
        """Make runnable the replay of `work.steps`."""


def current_queue() -> Queue | None:
    """Return the queue of the innermost `with stream:` block."""
    return cast("Queue | None", current_scope.get().queue)


def spans_streams(steps: Sequence[Step]) -> bool:
    """Return whether steps run on several streams. If not, a replay has only to keep their order."""
    return len({step.queue for step in steps if isinstance(step, Run)}) > 1


def call_site() -> str:
    """Return the user's line that made a call: the innermost outside Terrazzo, PyTorch and contextlib."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not frame.f_code.co_filename.startswith(_PACKAGE) and package not in ("torch", "contextlib"):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def announce(step: Step) -> None:
    """Show a step to the observers before it is taken, so that they may refuse it."""
    if observers and not current_scope.get().is_private:
        for observer in tuple(observers):
            observer(step)


def remember(step: Step) -> None:
    """Add a step that has been taken to the graph that is being recorded, if there is one."""
    if (recorder := current_scope.get().recorder) is not None:
        recorder(step)


def raise_first(failures: Sequence[BaseException]) -> None:
    """Raise the first failure, if there is one, with the others as its notes."""
    if failures:
        first, *others = failures
        for other in others:
            first.add_note(
                "\n".join([f"Also {type(other).__name__}: {other}", *getattr(other, "__notes__", ())])
            )
        raise first


def refuse_in_queued_function(what: str) -> None:
    if current_scope.get().is_queued:
        raise RuntimeError(f"a function that a stream runs cannot {what}, which might wait for it in turn")


class Queue:
    """Orders work on one device, and keeps its tensors alive. A subclass defines what a position is."""

    device: Device | None = None

    def __init__(self, name: str | None) -> None:
        self.name = name or f"stream {next(_numbers)}"
        # Pairs of a position, and what has to live until the queue has reached it.
        self._pending: deque[list[Any]] = deque()
        self._lock = threading.RLock()
        # How far it has waited for each other queue that may have a failure to raise. Markers share it,
        # so it is replaced and never changed.
        self._awaited: Mapping[Queue, Any] = {}

    def _issue(self, work: Work) -> None:
        raise NotImplementedError

    def _issue_wait(self, marker: Marker) -> None:
        raise NotImplementedError

    def position(self) -> Any:
        """Return the position after all that has been queued so far."""
        raise NotImplementedError

    def has_reached(self, position: Any) -> bool:
        raise NotImplementedError

    def block_until(self, position: Any) -> None:
        """Wait until the queue has reached a position. Ctrl-C interrupts the wait."""
        raise NotImplementedError

    def take_failures(self, position: Any) -> list[BaseException]:
        """Remove and return the failures of the work up to a position."""
        raise NotImplementedError

    def has_failure(self) -> bool:
        """Return whether this queue holds a failure that no other can report."""
        return False

    def entered(self) -> AbstractContextManager[None]:
        """Return a context that is entered for as long as this queue's stream is the current one."""
        return nullcontext()

    def from_host(self, work: Work) -> Work:
        """Return CPU work in the form that this queue runs."""
        return work

    def allocate_staging(self, size: int) -> Block:
        """Return host memory that the device copies directly."""
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a new tensor on the queue's device."""
        raise NotImplementedError

    def _keeping(self, owner: object, action: Any, argument: Any, step: Step | None = None) -> None:
        """Queue something by calling `action(argument)`, and keep `owner` alive until that has run."""
        global is_queueing_at_exit
        may_wait = not current_scope.get().is_queued
        self.release_finished()
        if len(self._pending) >= MAX_PENDING and may_wait:
            with self._lock:
                oldest = self._pending[len(self._pending) // 8][0] if self._pending else None
            self.block_until(oldest or self.position())
        with self._lock:
            if step is not None:  # under the lock, so that observers hear of steps in the queue's order
                announce(step)
            # Held first: an interrupt between two of these lines must not free memory that is in use.
            self._pending.append(entry := [None, owner])
            unsettled[self] = None
            if action:
                action(argument)
            entry[0] = self.position()
            if not self._pending or self._pending[-1] is not entry:  # the action itself used the queue
                self._pending.append(entry)
                unsettled[self] = None
        if is_exiting and may_wait:
            self.block_until(entry[0])
        elif is_exiting:
            is_queueing_at_exit = True

    def keep(self, owner: object) -> None:
        """Keep `owner` alive until all that has been queued so far has run."""
        self._keeping(owner, None, None)

    def release_finished(self) -> None:
        """Drop what was kept alive for work that has ended."""
        finished = []  # dropped outside the lock, since that may run any finaliser
        with self._lock:
            while self._pending:
                entry = self._pending[0]
                if entry[0] is None:
                    entry[0] = self.position()
                if not self.has_reached(entry[0]):
                    return
                finished.append(self._pending.popleft())
            if self._awaited:
                self._awaited = in_doubt(self._awaited)
            if not self.has_failure():
                unsettled.pop(self, None)

    def enqueue(self, work: Work) -> None:
        """Queue work that observers and graphs have been told of already."""
        self._keeping(work, self._issue, work)

    def run(self, work: Work) -> None:
        self._keeping(work, self._issue, work, step := Run(self, work))
        remember(step)

    def record(self) -> Marker:
        with self._lock:
            announce(step := Record(self, Marker(self, self.position(), self._awaited)))
        remember(step)
        return step.marker

    def wait(self, marker: Marker) -> None:
        remember(step := Wait(self, marker))
        self._keeping(marker.position, self._issue_wait, marker, step)

    def synchronize(self) -> None:
        raise_first(wait_on_host(self.record()))


def in_doubt(positions: Mapping[Queue, Any]) -> dict[Queue, Any]:
    """Return the positions before which a failure may yet have to be raised."""
    return {queue: at for queue, at in positions.items() if not queue.has_reached(at) or queue.has_failure()}


def covered_by(marker: Marker) -> list[tuple[Queue, Any]]:
    """Return each queue and position that a marker comes after, with causes before their effects."""
    return [*marker.awaited.items(), (marker.queue, marker.position)]


def wait_on_host(marker: Marker) -> list[BaseException]:
    """Block this thread until a marker is reached, and return the failures before the marker."""
    refuse_in_queued_function("wait for a stream")
    remember(step := Wait(None, marker))
    marker.queue.block_until(marker.position)
    announce(step)
    failures = [failure for queue, at in covered_by(marker) for failure in queue.take_failures(at)]
    release_all_finished()
    return failures


def release_all_finished() -> None:
    for queue in list(unsettled):
        queue.release_finished()


def _reset_after_fork() -> None:
    for queue in [*all_queues, *unsettled]:
        queue._lock = threading.RLock()
        if queue.device is not None:  # a GPU's context does not survive a fork
            unsettled.pop(queue, None)
            all_queues.discard(queue)


os.register_at_fork(after_in_child=_reset_after_fork)
