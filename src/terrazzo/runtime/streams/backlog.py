"""Holds back a block's calls on the CPU, and then runs them with almost no Python in between."""

from collections.abc import Iterator

from terrazzo.host.devices import Device
from terrazzo.host.memory import Recycler, recycling
from terrazzo.host.runtime import last_error
from terrazzo.host.scopes import HeldCall, Scope, use_scope
from terrazzo.interrupts import safe_contextmanager
from terrazzo.runtime.streams.cpu import run_here
from terrazzo.runtime.streams.queues import Run, Work, announce


class _Backlog:
    """A queue with no thread: its work runs in whoever waits for it."""

    name = "a deferred block"
    device: Device | None = None

    def __init__(self) -> None:
        self.calls: list[HeldCall] = []
        self._done = 0  # calls stay in the list, since later ones may read what they keep alive

    def run(self, work: Work) -> None:
        announce(Run(None, work))
        self.calls.append((run_here, (work,)))

    def synchronize(self) -> None:
        pending, self._done = self.calls[self._done :], len(self.calls)
        for call, arguments in pending:
            if status := call(*arguments):
                raise last_error(status)


@safe_contextmanager
def deferring(recycler: Recycler) -> Iterator[None]:
    """Run the block's calls and copies at its end, or not at all if it raises. It may not use streams.

    A large kernel evicts the interpreter from the CPU's caches, so the Python of the next call takes several
    times as long as it does when all the calls are prepared together.

    Replayed operators keep no tensor alive. Their arguments have to outlive the block, or be NumPy arrays
    that it has computed, whose memory is the recycler's.
    """
    backlog = _Backlog()
    with recycling(recycler), use_scope(Scope(backlog, backlog=backlog.calls)):
        yield
    backlog.synchronize()
