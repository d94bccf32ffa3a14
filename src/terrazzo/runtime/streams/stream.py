"""`tz.Stream` and `tz.Event`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from math import prod
from typing import Any, Literal

from terrazzo.host.devices import device_named
from terrazzo.host.dlpack import is_row_major
from terrazzo.host.scopes import Scope, current_scope, use_scope
from terrazzo.host.tensors import (
    adopt,
    adopt_region,
    count_changes,
    is_writable,
    libraries,
    owners_of,
    plain_tensors,
    versioned,
)
from terrazzo.interrupts import Block, GuardedExit, safe_contextmanager
from terrazzo.runtime.streams import buffers
from terrazzo.runtime.streams.cpu import python_work
from terrazzo.runtime.streams.dispatch import copy, device_at, drain_at_exit
from terrazzo.runtime.streams.queues import (
    Marker,
    Run,
    Work,
    all_queues,
    announce,
    raise_first,
    release_all_finished,
    wait_on_host,
)
from terrazzo.runtime.streams.torch_guard import watching_torch

# One stream may be entered by several threads, and more than once.
_entered: ContextVar[tuple[Block[None], ...]] = ContextVar("entered", default=())
# For the `with` statement that is starting: the depth at which it enters its stream, once it has.
_starting: ContextVar[list[int] | None] = ContextVar("starting", default=None)


def _leave_streams(depth: int) -> None:
    """Leave the innermost `with stream:` blocks, until `depth` of them are left."""
    while len(entered := _entered.get()) > depth:
        entered[-1].abandon()
        _entered.set(entered[:-1])


class Event:
    """A point in a stream's work. One that was never recorded counts as reached."""

    def __init__(self) -> None:
        self._marker: Marker | None = None

    def query(self) -> bool:
        """Return whether the stream has reached this event. If so, raise failures as `synchronize` does."""
        marker = self._marker
        if current_scope.get().recorder is not None:
            raise RuntimeError("a query cannot be recorded in a graph; wait for the event instead")
        if marker is not None:
            if not marker.queue.has_reached(marker.position):
                return False
            if not current_scope.get().is_queued:
                raise_first(wait_on_host(marker))
        return True

    def synchronize(self) -> None:
        """Wait until the stream has reached this event, and raise any failure before that point."""
        if self._marker is not None:
            raise_first(wait_on_host(self._marker))

    def __reduce__(self) -> Any:
        raise TypeError("an event cannot be copied or pickled")


class Stream:
    """A queue of work on one device. Inside `with stream:`, calls are queued on it and return at once.

    A stream's work runs in order, and after all that this thread has done outside streams. Only a wait
    orders it with another stream's. The tensors of queued work are kept alive.
    """

    def __init__(self, device: Any = "cpu", *, name: str | None = None) -> None:
        """`device` is "cpu", "cuda:0", "rocm:0" or a torch.device. Reports and profiles show the name."""
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name is {name!r:.80}; it should be a string")
        release_all_finished()
        drain_at_exit()
        self._queue = device_at(device_named(device)).new_queue(name)
        all_queues.add(self._queue)
        self._freed = buffers.FreedBuffers()

    @property
    def name(self) -> str:
        return self._queue.name

    @property
    def device(self) -> str:
        return str(self._queue.device or "cpu")

    @safe_contextmanager
    def _current(self) -> Iterator[None]:
        guard = watching_torch() if self._queue.device is None else nullcontext()
        with self._queue.entered(), use_scope(self._scope()), guard:
            yield

    def _scope(self) -> Scope:
        outer = current_scope.get()
        return Scope(self._queue, outer.recorder, is_queued=outer.is_queued)

    def _as_current(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function with this stream current, in a copied context so that Ctrl-C cannot leave it so."""

        def run() -> Any:
            with self._queue.entered():
                current_scope.set(self._scope())
                return function(*arguments)

        return copy_context().run(run)

    def __enter__(self) -> Stream:
        outer, block = _entered.get(), self._current()
        try:
            if (depth := _starting.get()) == []:
                depth.append(len(outer))
            _entered.set((*outer, block))
            block.__enter__()
        except BaseException:
            _leave_streams(len(outer))
            raise
        return self

    def _leave(self, *exception: object) -> None:
        _leave_streams(len(_entered.get()) - 1)

    def _backstop(self) -> Callable[[], object]:
        """Return the cleanup for a skipped `__exit__`, which is harmless after a debugger's mere look-up."""
        _starting.set(depth := list[int]())
        return lambda: _leave_streams(depth[0]) if depth else None

    __exit__ = GuardedExit(_leave, _backstop)

    def copy(self, destination: Any, source: Any) -> None:
        """Queue `tz.copy(destination, source)` on this stream."""
        self._as_current(copy, destination, source)

    def call(self, function: Callable[[], object], *, reads: Any = (), writes: Any = ()) -> None:
        """Queue a Python function, which runs on another thread and may not wait for a stream.

        `reads` and `writes` tell `tz.check_streams` which tensors it touches. PyTorch's version counters of
        `writes` move.
        """
        if not callable(function):
            raise TypeError(f"function is {function!r:.80}; it should be callable")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise TypeError(
                f"function is {function!r:.80}, whose body a call does not run; it should be plain"
            )
        touched = [adopt_region(each, "reads", False) for each in plain_tensors(reads)]
        touched += [adopt_region(each, "writes", True) for each in plain_tensors(writes)]
        regions, owners = [region for _, region in touched], owners_of([tensor for tensor, _ in touched])
        work = python_work(getattr(function, "__name__", "a function"), function, regions.copy, owners)
        work.written = versioned(plain_tensors(writes))
        count_changes(work.written)
        self._as_current(self._queue.run, self._queue.from_host(work))

    def record(self, event: Event | None = None) -> Event:
        """Set an event, by default a new one, to the point after all that has been queued so far."""
        if event is not None and not isinstance(event, Event):
            raise TypeError(f"event is {event!r:.80}; it should be a tz.Event")
        event = event or Event()
        event._marker = self._queue.record()
        return event

    def wait(self, other: Event | Stream) -> None:
        """Make later work wait for an event as it is now, or for all that another stream has queued."""
        if not isinstance(other, Event | Stream):
            raise TypeError(f"other is {other!r:.80}; it should be a tz.Event or a tz.Stream")
        marker = (other.record() if isinstance(other, Stream) else other)._marker
        if marker is None:
            return
        if marker.queue.device != self._queue.device:
            raise ValueError(
                f"{marker.queue.name} is on {marker.queue.device or 'the CPU'}, but {self.name} is on "
                f"{self._queue.device or 'the CPU'}; across devices, call synchronize() instead"
            )
        self._queue.wait(marker)

    def query(self) -> bool:
        """Return whether all queued work has ended. If so, raise failures as `synchronize` does."""
        return self.record().query()

    def synchronize(self) -> None:
        """Wait for all that has been queued so far, and raise the first failure in that work."""
        self._freed.clear()
        self._queue.synchronize()

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Return an uninitialised buffer on the stream's device: a PyTorch tensor, for a PyTorch dtype.

        A buffer on a GPU, or one that was given to `free`, is ready only in this stream's order.
        """
        shape, ours = buffers.read_request(shape, dtype)
        if (buffer := self._freed.take((buffers.is_torch_dtype(dtype), ours, prod(shape)))) is None:
            release_all_finished()
            return self._as_current(self._queue.empty, shape, dtype)
        self._announce("empty", buffer)
        return adopt(buffer, "buffer")[1].reshape(buffer, shape, "buffer")

    def free(self, buffer: Any) -> None:
        """Let this stream's `empty` reuse a buffer at once. One that is just dropped is reused when idle."""
        if current_scope.get().recorder is not None:
            raise RuntimeError("a graph keeps its buffers, so none can be freed while it is recorded")
        buffer, region = adopt_region(buffer, "buffer", True)
        if region.device != self._queue.device:
            raise ValueError(f"buffer is on {region.device or 'cpu'}; it should be on {self.device}")
        if not is_row_major(region.shape, region.strides) or not is_writable(buffer):
            raise ValueError(f"buffer has strides {region.strides}; it should be contiguous and writable")
        if region.size and self._freed.overlaps(region.address, region.size):
            raise ValueError("buffer, or a part of it, has been freed already")
        if region.size:
            self._announce("free", buffer)
            key = hasattr(buffer, "untyped_storage"), region.dtype, prod(region.shape)
            self._freed.add(key, region.address, libraries[type(buffer)].alias(buffer))

    def _announce(self, kind: Literal["empty", "free"], buffer: Any) -> None:
        _, region = adopt_region(buffer, "buffer", True)
        work = Work(kind, kind, lambda: [region], owners_of(buffer), device=region.device)
        announce(Run(self._queue, work))

    def staging(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Return a host tensor, ready at once, that the device copies directly: for a GPU, a pinned one."""
        shape, _ = buffers.read_request(shape, dtype)
        return buffers.host_tensor(self._queue.allocate_staging, shape, dtype)

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be copied or pickled")

    def __repr__(self) -> str:
        return f"Stream({self.device!r}, name={self.name!r})"
