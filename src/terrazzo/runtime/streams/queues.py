"""What is behind a stream on any device, and its form on the CPU."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from terrazzo.host import threads
from terrazzo.host.failures import raise_first
from terrazzo.host.places import Place
from terrazzo.host.scopes import current_scope, observers
from terrazzo.runtime.streams.buffers import Block, host_block, host_tensor
from terrazzo.runtime.streams.native import NOT_QUEUED, NativeStream, message_buffer, native
from terrazzo.runtime.streams.work import Record, Run, Step, Wait, Work, error_of

# A caller that is further ahead waits, so that the tensors that are kept alive cannot pile up.
MOST_PENDING = 1024

_numbers = itertools.count(1)
# Those with work in flight or a failure to raise. They outlive their streams.
unsettled: dict[Queue, None] = {}
# Those of users' streams.
all_queues: weakref.WeakSet[Queue] = weakref.WeakSet()
# Of CPU streams, by address, for profiles.
stream_names: dict[int, str] = {}
# Once Python has begun to exit, nothing is left in a queue.
is_exiting = not threading.main_thread().is_alive()
is_queueing_at_exit = False


@dataclass(eq=False)
class Marker:
    """A point in a queue. It never changes, so a wait cannot lose it."""

    queue: Queue
    position: Any
    awaited: Mapping[Queue, Any]


def announce(step: Step) -> None:
    """Observers may refuse a step, so they hear of it first."""
    if observers and not current_scope.get().is_private:
        for observer in tuple(observers):
            observer(step)


def remember(step: Step) -> None:
    """A graph holds only the steps that were taken."""
    if (recorder := current_scope.get().recorder) is not None:
        recorder(step)


def refuse_in_queued_function(what: str) -> None:
    if current_scope.get().is_queued:
        raise RuntimeError(f"a function that a stream runs cannot {what}, which might wait for it in turn")


class Queue:
    place: Place | None = None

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
        """Stands for all that has been queued so far."""
        raise NotImplementedError

    def has_reached(self, position: Any) -> bool:
        raise NotImplementedError

    def block_until(self, position: Any) -> None:
        """Ctrl-C interrupts it."""
        raise NotImplementedError

    def take_failures(self, position: Any) -> list[BaseException]:
        raise NotImplementedError

    def has_failure(self) -> bool:
        """Whether it has one that only it can report."""
        return False

    def entered(self) -> AbstractContextManager[None]:
        """While it is the current stream."""
        return nullcontext()

    def from_host(self, work: Work) -> Work:
        """Work for the CPU, in the form that this queue runs."""
        return work

    def allocate_staging(self, size: int) -> Block:
        return host_block(size)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return host_tensor(host_block, shape, dtype)

    def _keeping(self, owner: object, action: Any, argument: Any, step: Step | None = None) -> None:
        global is_queueing_at_exit
        may_wait = not current_scope.get().is_queued
        self.release_finished()
        if len(self._pending) >= MOST_PENDING and may_wait:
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
        """Keeps something alive until all that has been queued so far has run."""
        self._keeping(owner, None, None)

    def release_finished(self) -> None:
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
                self._awaited = _in_doubt(self._awaited)
            if not self.has_failure():
                unsettled.pop(self, None)

    def enqueue(self, work: Work) -> None:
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


def _in_doubt(positions: Mapping[Queue, Any]) -> dict[Queue, Any]:
    return {queue: at for queue, at in positions.items() if not queue.has_reached(at) or queue.has_failure()}


def _covered(marker: Marker) -> list[tuple[Queue, Any]]:
    """Causes come before their effects."""
    return [*marker.awaited.items(), (marker.queue, marker.position)]


def wait_on_host(marker: Marker) -> list[BaseException]:
    """Gives the failures before the marker."""
    refuse_in_queued_function("wait for a stream")
    remember(step := Wait(None, marker))
    marker.queue.block_until(marker.position)
    announce(step)
    failures = [failure for queue, at in _covered(marker) for failure in queue.take_failures(at)]
    release_all_finished()
    return failures


def release_all_finished() -> None:
    for queue in list(unsettled):
        queue.release_finished()


class CpuQueue(Queue):
    """Positions are the native stream's tickets."""

    def __init__(self, name: str | None = None) -> None:
        self.native = native()
        threads.refresh_stream_pool()
        self.address = self.native.stream_create()
        if not self.address:
            raise error_of(NOT_QUEUED, b"")
        self.state = NativeStream.from_address(self.address)
        super().__init__(name)
        stream_names[self.address] = self.name
        # It is idle by then: with work in flight, it is among the unsettled.
        weakref.finalize(self, self.native.stream_destroy, self.address).atexit = False

    def _issue(self, work: Work) -> None:
        if self.native.enqueue(self.address, work.program, work.slots, len(work.slots)):
            raise error_of(NOT_QUEUED, b"")

    def _issue_wait(self, marker: Marker) -> None:
        assert isinstance(marker.queue, CpuQueue)
        awaited = dict(self._awaited)
        for queue, position in _covered(marker):
            if queue is not self:
                awaited[queue] = max(position, awaited.get(queue, 0))
        self._awaited = _in_doubt(awaited)
        if self.native.wait_for_ticket(self.address, marker.queue.address, marker.position):
            raise error_of(NOT_QUEUED, b"")

    def position(self) -> int:
        return int(self.state.submitted)

    def has_reached(self, position: int) -> bool:
        # Only the native load orders the stream's writes before ours.
        return self.state.completed >= position and bool(self.native.has_reached(self.address, position))

    def block_until(self, position: int) -> None:
        while not self.native.wait_briefly(self.address, position):
            pass

    def take_failures(self, position: int) -> list[BaseException]:
        failures = []
        while self.state.failure_count:
            message = message_buffer()
            if not (status := self.native.take_error(self.address, position, message)):
                break
            failures.append(error_of(status, message.value))
            failures[-1].add_note(f"This comes from earlier work on {self.name}.")
        return failures

    def has_failure(self) -> bool:
        return bool(self.state.failure_count)

    def entered(self) -> AbstractContextManager[None]:
        threads.refresh_stream_pool()
        return nullcontext()


def _reset_after_fork() -> None:
    for queue in [*all_queues, *unsettled]:
        queue._lock = threading.RLock()
        if queue.place is not None:  # a GPU's context does not survive a fork
            unsettled.pop(queue, None)
            all_queues.discard(queue)


os.register_at_fork(after_in_child=_reset_after_fork)
