"""Streams on a GPU, which are the driver's own."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from terrazzo.diagnostics import warn_once
from terrazzo.host.failures import raise_first
from terrazzo.host.places import Place
from terrazzo.host.tensors import as_dtype, torch_library
from terrazzo.interrupts import assigned, safe_contextmanager
from terrazzo.runtime.gpus.arrays import GPU_ARRAYS
from terrazzo.runtime.gpus.driver import DriverError, host_function
from terrazzo.runtime.gpus.gpu import Gpu
from terrazzo.runtime.gpus.pinned import pinned_pool
from terrazzo.runtime.gpus.registry import gpu_at
from terrazzo.runtime.jit import loader
from terrazzo.runtime.streams import profiles
from terrazzo.runtime.streams.buffers import Block, is_torch_dtype
from terrazzo.runtime.streams.queues import Marker, Queue
from terrazzo.runtime.streams.work import Step, Work, run_here

_LONGEST_NAP = 2e-4

# Streams and events are recycled, never destroyed: PyTorch's allocator remembers streams, and a finaliser
# may run where no call to the driver is allowed.
_spare: defaultdict[tuple[Gpu, str], list[int]] = defaultdict(list)
# For each GPU, the stream that was current before this thread entered any of ours.
_outer_streams: ContextVar[dict[Gpu, int] | None] = ContextVar("outer streams", default=None)
_host_failures: defaultdict[Gpu, list[BaseException]] = defaultdict(list)


def _lease(owner: object, gpu: Gpu, kind: str, create: Callable[[], int]) -> int:
    try:
        handle = _spare[gpu, kind].pop()
    except IndexError:
        with gpu.current():
            handle = create()
    weakref.finalize(owner, _spare[gpu, kind].append, handle).atexit = False
    return handle


class GpuEvent:
    """Recorded once. Whoever waits for it keeps it until the wait has passed."""

    def __init__(self, gpu: Gpu, stream: int, is_timed: bool = False) -> None:
        self.gpu, self._has_happened = gpu, False
        kind = "timed event" if is_timed else "event"
        self.handle = _lease(self, gpu, kind, partial(gpu.driver.create_event, is_timed))
        with gpu.current():
            gpu.driver.record(self.handle, stream)

    def has_happened(self) -> bool:
        if not self._has_happened:
            try:
                # In the default capture mode, a query invalidates any thread's torch.cuda.graph.
                with self.gpu.current(), self.gpu.driver.outside_capture():
                    self._has_happened = self.gpu.driver.has_happened(self.handle)
            except DriverError as error:  # the context is broken, and nothing more will run
                self._has_happened = True
                _host_failures[self.gpu][:] = _host_failures[self.gpu] or [error]
        return self._has_happened

    def block(self) -> None:
        """The driver's own wait would not notice Ctrl-C."""
        start = time.monotonic()
        while not self.has_happened():
            time.sleep(min((time.monotonic() - start) / 16, _LONGEST_NAP))

    def hold_up(self, stream: int) -> None:
        with self.gpu.current():
            self.gpu.driver.wait_for_event(stream, self.handle)


def _call_python(function: Callable[[], None]) -> None:
    host_function.is_running = True
    try:
        function()
    finally:
        host_function.is_running = False


_callback = loader.immortal(ctypes.CFUNCTYPE(None, ctypes.py_object)(_call_python))
_PYTHON_CALLBACK = ctypes.cast(_callback, ctypes.c_void_p).value or 0


class GpuQueue(Queue):
    """Positions are events."""

    def __init__(self, place: Place, name: str | None = None) -> None:
        self.place, self.gpu = place, gpu_at(place)
        self._handle = _lease(self, self.gpu, "stream", self.gpu.driver.create_stream)
        # Pageable memory passes through this. Only this stream uses it, so its copies take turns.
        self.bounce: Block | None = None
        super().__init__(name)

    @property
    def handle(self) -> int:
        return self._handle

    def _keeping(self, owner: object, action: Any, argument: Any, step: Step | None = None) -> None:
        self.gpu.refuse_in_capture(f"queueing work on {self.name}")
        super()._keeping(owner, action, argument, step)

    def record(self) -> Marker:
        self.gpu.refuse_in_capture(f"recording an event on {self.name}, or waiting for it,")
        return super().record()

    def release_finished(self) -> None:
        # A host function may use the CPU's streams, which tidy every queue.
        if not host_function.is_running:
            super().release_finished()

    def _issue(self, work: Work) -> None:
        assert work.issue is not None
        stream = self.handle
        start = GpuEvent(self.gpu, stream, True) if profiles.active and work.kind != "call" else None
        with self.gpu.current():
            work.issue(stream)
        if start is not None:
            for profile in profiles.active:
                profile.add_gpu_span(self, work, partial(_times, start, GpuEvent(self.gpu, stream, True)))

    def _issue_wait(self, marker: Marker) -> None:
        marker.position.hold_up(self.handle)

    def position(self) -> GpuEvent:
        return GpuEvent(self.gpu, self.handle)

    def has_reached(self, position: GpuEvent) -> bool:
        return position.has_happened()

    def block_until(self, position: GpuEvent) -> None:
        position.block()

    def take_failures(self, position: GpuEvent) -> list[BaseException]:
        """Those of all the GPU's streams, since a kernel's record does not say where it was queued."""
        return [
            *(self.gpu.wait() if self.gpu.records.any_failed() else ()),
            *_host_failures.pop(self.gpu, ()),
        ]

    def has_failure(self) -> bool:
        return bool(_host_failures.get(self.gpu))

    @safe_contextmanager
    def entered(self) -> Iterator[None]:
        """It comes after the work outside streams, and PyTorch's operators and allocator follow it."""
        gpu, torch = self.gpu, self.gpu.torch()
        gpu.refuse_in_capture(f"using {self.name}")
        outer = {gpu: gpu.library_stream(), **(_outer_streams.get() or {})}
        event = GpuEvent(gpu, outer[gpu])
        self._keeping(event, event.hold_up, self.handle)
        theirs = torch and torch.cuda.ExternalStream(self.handle, device=gpu.place.ordinal)
        with assigned(_outer_streams, outer), torch.cuda.stream(theirs) if torch else nullcontext():
            yield

    def from_host(self, work: Work) -> Work:
        gpu = self.gpu

        def run() -> None:
            try:
                run_here(work)
            except BaseException as error:
                _host_failures[gpu][:] = _host_failures[gpu] or [error]

        issue = partial(gpu.driver.call_on_host, _PYTHON_CALLBACK, id(run))
        return replace(work, owners=(*work.owners, run), place=self.place, issue=issue, uses_host_memory=True)

    def allocate_staging(self, size: int) -> Block:
        return pinned_pool(self.gpu).allocate(size)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        library = torch_library() if is_torch_dtype(dtype) else GPU_ARRAYS
        if library is not GPU_ARRAYS and not self.gpu.torch():
            library.empty((0,), as_dtype(dtype, "dtype"), self.place)  # starts PyTorch on this GPU
        with self.entered():
            buffer = library.empty(shape or (1,), as_dtype(dtype, "dtype"), self.place)
        return library.reshape(buffer, shape, "buffer")


def _times(start: GpuEvent, end: GpuEvent, clocks: dict[Any, Any]) -> tuple[int, int]:
    """On the host's monotonic clock, in nanoseconds. `clocks` keeps a moment that is known on both."""
    gpu = start.gpu
    end.block()
    if gpu not in clocks:
        (event := GpuEvent(gpu, gpu.library_stream(), True)).block()
        clocks[gpu] = event, time.clock_gettime_ns(time.CLOCK_MONOTONIC)
    reference, now = clocks[gpu]
    with gpu.current(), gpu.driver.outside_capture():
        ago = gpu.driver.milliseconds_between(start.handle, reference.handle)
        length = gpu.driver.milliseconds_between(start.handle, end.handle)
    return now - round(ago * 1e6), now - round((ago - length) * 1e6)


class _Outside(GpuQueue):
    """Whichever stream plain calls go to. It keeps their copies' and graphs' memory alive."""

    @property
    def handle(self) -> int:
        return self.gpu.library_stream()


_outside: dict[Gpu, _Outside] = {}


def issue_outside_streams(work: Work) -> None:
    """Work on host memory has ended when this returns, as any plain call's has."""
    assert work.place is not None and work.issue is not None
    gpu = gpu_at(work.place)
    if work.kind == "graph" or work.uses_host_memory:
        gpu.refuse_in_capture("replaying a tz.Graph" if work.kind == "graph" else "a copy of host memory")
    elif gpu.is_captured_by_torch():  # nothing runs yet, and an event recorded here could never be queried
        if profiles.active:
            warn_once("tz.profile leaves out the calls that torch.cuda.graph captures")
        with gpu.current():
            work.issue(gpu.library_stream())
        return
    if gpu not in _outside:
        _outside[gpu] = _Outside(work.place, str(work.place))
    queue = _outside[gpu]
    queue.enqueue(work)
    if work.uses_host_memory:
        (event := queue.position()).block()
        queue.release_finished()
        raise_first(queue.take_failures(event))
