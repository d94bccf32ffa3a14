"""Where a call goes if it does not simply run: onto a stream, into a graph, or past an observer."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from terrazzo.host.devices import Device
from terrazzo.interrupts import Block, assigned, safe_contextmanager

# It is called with each step: a run, a recorded event or a wait. runtime/streams/queues.py defines steps.
Observer = Callable[[Any], None]
# A function that returns a program's status or nothing, and its arguments.
HeldCall = tuple[Callable[..., int | None], tuple[Any, ...]]


class StreamQueue(Protocol):
    """What the host needs of the queue behind a stream."""

    device: Device | None

    def synchronize(self) -> None: ...


class Scope(NamedTuple):
    """The stream that this thread's calls are queued on, and the graph that records them."""

    queue: StreamQueue | None = None
    recorder: Observer | None = None
    # Calls are part of other work, so they run at once and no one is told.
    is_private: bool = False
    # Calls come from a function that a stream runs, where waiting for a stream could never end.
    is_queued: bool = False
    # If the queue only holds its calls back, their list, to which a replay adds its own directly.
    backlog: list[HeldCall] | None = None


PLAIN = Scope()
PRIVATE = Scope(is_private=True)

current_scope: ContextVar[Scope] = ContextVar("scope", default=PLAIN)
# Checkers and profiles. They see the calls of every thread.
observers: list[Observer] = []


def is_diverted() -> bool:
    """Return whether a call made now goes to a stream, a graph or an observer."""
    scope = current_scope.get()
    return bool(observers or scope is not PLAIN) and not scope.is_private


def use_scope(scope: Scope) -> Block[None]:
    """Make `scope` the current one inside a `with` block."""
    return assigned(current_scope, scope)


def prepare_host_work(what: str) -> None:
    """Wait for the current stream, or refuse in a graph, before the host touches what calls have written."""
    scope = current_scope.get()
    if scope.recorder is not None:
        raise RuntimeError(
            f"{what} cannot be recorded in a graph, so a replay would leave it out; "
            "do it before or after the recording, in a kernel, or with tz.copy"
        )
    if scope.queue is not None and scope.queue.device is None:
        scope.queue.synchronize()


@safe_contextmanager
def on_host(what: str) -> Iterator[None]:
    """Let an operator work on the contents of host tensors: calls inside the block are synchronous."""
    prepare_host_work(what)
    with use_scope(current_scope.get() if current_scope.get().is_private else PLAIN):
        yield


@safe_contextmanager
def in_private() -> Iterator[None]:
    """Run trial calls that leave no trace: after the stream's work, unobserved, and outside any graph."""
    scope = current_scope.get()
    with use_scope(scope if scope.is_private else PRIVATE):
        if scope.queue is not None:
            scope.queue.synchronize()
        yield
