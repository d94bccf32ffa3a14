"""Where a call goes if it does not simply run: onto a stream, into a graph, or past an observer."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.interrupts import Block, assigned, safe_contextmanager

if TYPE_CHECKING:
    from terrazzo.runtime.streams.queues import Queue
    from terrazzo.runtime.streams.work import Observer


class Scope(NamedTuple):
    queue: Queue | None = None
    recorder: Observer | None = None
    # Its calls are part of other work, so they run at once and no one is told.
    is_private: bool = False
    # It is inside a function that a stream runs, where waiting for a stream could never end.
    is_queued: bool = False


PLAIN = Scope()
PRIVATE = Scope(is_private=True)

current_scope: ContextVar[Scope] = ContextVar("scope", default=PLAIN)
# Checkers and profiles. They see the calls of every thread.
observers: list[Observer] = []


def is_diverted() -> bool:
    scope = current_scope.get()
    return bool(observers or scope is not PLAIN) and not scope.is_private


def use_scope(scope: Scope) -> Block[None]:
    return assigned(current_scope, scope)


def prepare_host_work(what: str) -> None:
    """Before the host touches what calls may have written: waits for the stream, or refuses for a graph."""
    scope = current_scope.get()
    if scope.recorder is not None:
        raise RuntimeError(
            f"{what} cannot be recorded in a graph, so a replay would leave it out; "
            "do it before or after the recording, in a kernel, or with tz.copy"
        )
    if scope.queue is not None and scope.queue.place is None:
        scope.queue.synchronize()


@safe_contextmanager
def on_host(what: str) -> Iterator[None]:
    """For an operator's work on the contents of host tensors. Calls inside have ended when they return."""
    prepare_host_work(what)
    with use_scope(current_scope.get() if current_scope.get().is_private else PLAIN):
        yield


@safe_contextmanager
def in_private() -> Iterator[None]:
    """For trials that leave no trace. They come after the stream's work, and are no part of a graph."""
    scope = current_scope.get()
    with use_scope(scope if scope.is_private else PRIVATE):
        if scope.queue is not None:
            scope.queue.synchronize()
        yield
