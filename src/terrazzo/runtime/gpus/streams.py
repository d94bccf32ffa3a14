"""Streams, copies and graphs on a GPU, on top of the driver's own. `GpuStreams` is their entry point."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from terrazzo.diagnostics import warn_once
from terrazzo.formats.dtypes import uint8
from terrazzo.host.dlpack import is_row_major, row_major_strides
from terrazzo.host.regions import Region
from terrazzo.host.runtime import address_of, immortal
from terrazzo.host.scopes import PRIVATE, current_scope, use_scope
from terrazzo.host.tensors import as_dtype, torch_library
from terrazzo.interrupts import assigned, safe_contextmanager
from terrazzo.runtime.gpus.arrays import GPU_ARRAYS
from terrazzo.runtime.gpus.driver import DriverError, host_function
from terrazzo.runtime.gpus.gpu import Gpu
from terrazzo.runtime.streams import profiles
from terrazzo.runtime.streams.buffers import KEPT_BYTES, Block, is_torch_dtype
from terrazzo.runtime.streams.cpu import copy_slots, run_here
from terrazzo.runtime.streams.queues import Marker, Queue, Record, Run, Step, Work, raise_first, spans_streams

BOUNCE_BYTES = 16 << 20
_SMALLEST_PINNED_BYTES = 512
_LONGEST_POLL_SECONDS = 2e-4

# Streams and events are recycled, never destroyed: PyTorch's allocator remembers streams, and a finaliser
# may run where no call to the driver is allowed.
_spares: defaultdict[tuple[Gpu, object], list[int]] = defaultdict(list)
# For each GPU, the stream that was current before this thread entered any of ours.
_outer_streams: ContextVar[dict[Gpu, int] | None] = ContextVar("outer streams", default=None)
_host_failures: defaultdict[Gpu, list[BaseException]] = defaultdict(list)


def _lease(owner: object, gpu: Gpu, *creation: Any) -> int:
    """Lend `owner` a spare stream or event, or else a new one from `gpu.fetch(*creation)`."""
    spares = _spares[gpu, creation]
    try:
        handle = spares.pop()
    except IndexError:
        handle = gpu.fetch(*creation)
    weakref.finalize(owner, spares.append, handle).atexit = False
    return handle


class GpuEvent:
    """A driver's event, recorded once. A waiting stream keeps the event until the wait has passed."""

    def __init__(self, gpu: Gpu, stream: int, is_timed: bool = False) -> None:
        self.gpu, self._has_happened = gpu, False
        self.handle = _lease(self, gpu, "create_event", is_timed)
        gpu.call("record_event", self.handle, stream)

    def has_happened(self) -> bool:
        if not self._has_happened:
            try:
                self._has_happened = bool(self.gpu.fetch("query_event", self.handle, kind=ctypes.c_int))
            except DriverError as error:  # the context is broken, and nothing more will run
                self._has_happened = True
                _host_failures[self.gpu][:] = _host_failures[self.gpu] or [error]
        return self._has_happened

    def synchronize(self) -> None:
        """Wait for the event by polling, since the driver's own wait would not notice Ctrl-C."""
        start = time.monotonic()
        while not self.has_happened():
            time.sleep(min((time.monotonic() - start) / 16, _LONGEST_POLL_SECONDS))

    def hold_up(self, stream: int) -> None:
        """Make a stream's later work wait for this event."""
        self.gpu.call("wait_for_event", self.handle, stream)

    def milliseconds_until(self, later: GpuEvent) -> float:
        """Return the time between two timed events that have happened."""
        return float(self.gpu.fetch("elapsed_time", self.handle, later.handle, kind=ctypes.c_float))


class _PinnedPool:
    """Caches pinned host memory, which is slow to allocate. A block is reused once no work holds it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._sizes: dict[int, int] = {}  # of every allocation, by address
        self._idle: defaultdict[int, list[int]] = defaultdict(list)

    def allocate(self, size: int) -> Block:
        step = max(_SMALLEST_PINNED_BYTES, 1 << max(0, size.bit_length() - 3))
        rounded = max(_SMALLEST_PINNED_BYTES, -(-size // step) * step)
        try:
            address = self._idle[rounded].pop()
        except IndexError:
            self._trim()
            address = self._gpu.fetch("allocate_pinned", rounded)
            self._sizes[address] = rounded
        block = Block(address, size)
        weakref.finalize(block, self._idle[rounded].append, address).atexit = False
        return block

    def _trim(self) -> None:
        bins = list(self._idle.items())
        if sum(size * len(addresses) for size, addresses in bins) > KEPT_BYTES:
            for _, addresses in bins:
                with suppress(IndexError):
                    while True:
                        address = addresses.pop()
                        del self._sizes[address]
                        self._gpu.call("free_pinned", address)

    def holds(self, region: Region) -> bool:
        return any(
            0 <= region.address - start <= size - region.size for start, size in list(self._sizes.items())
        )


_pinned_pool = cache(_PinnedPool)


def _call_python(function: Callable[[], None]) -> None:
    host_function.is_running = True
    try:
        function()
    finally:
        host_function.is_running = False


_callback = immortal(ctypes.CFUNCTYPE(None, ctypes.py_object)(_call_python))
_PYTHON_CALLBACK = ctypes.cast(_callback, ctypes.c_void_p).value or 0


class GpuQueue(Queue):
    """The queue behind a `tz.Stream` on a GPU. A position in the queue is a `GpuEvent`."""

    def __init__(self, gpu: Gpu, name: str | None = None) -> None:
        self.device, self.gpu = gpu.device, gpu
        self._handle = _lease(self, gpu, "create_stream")
        # The bounce buffer for pageable memory. Only this stream uses it, so its copies take turns.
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
        position.synchronize()

    def take_failures(self, position: GpuEvent) -> list[BaseException]:
        """Take the failures of all the GPU's streams, since an error record does not name its stream."""
        return [
            *(self.gpu.wait() if self.gpu.has_failed_kernel() or self.gpu.has_printed() else ()),
            *_host_failures.pop(self.gpu, ()),
        ]

    def has_failure(self) -> bool:
        return bool(_host_failures.get(self.gpu))

    @safe_contextmanager
    def entered(self) -> Iterator[None]:
        """Order this stream after the work outside streams, and make it PyTorch's current stream too."""
        gpu = self.gpu
        gpu.refuse_in_capture(f"using {self.name}")
        outer = {gpu: gpu.library_stream(), **(_outer_streams.get() or {})}
        event = GpuEvent(gpu, outer[gpu])
        self._keeping(event, event.hold_up, self.handle)
        with assigned(_outer_streams, outer), gpu.making_current(self.handle):
            yield

    def from_host(self, work: Work) -> Work:
        gpu = self.gpu

        def run() -> None:
            try:
                run_here(work)
            except BaseException as error:
                _host_failures[gpu][:] = _host_failures[gpu] or [error]

        issue = partial(gpu.call, "call_on_host", _PYTHON_CALLBACK, id(run))
        return replace(
            work, owners=(*work.owners, run), device=self.device, issue=issue, uses_host_memory=True
        )

    def allocate_staging(self, size: int) -> Block:
        return _pinned_pool(self.gpu).allocate(size)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        library = torch_library() if is_torch_dtype(dtype) else GPU_ARRAYS
        if library is not GPU_ARRAYS and not self.gpu.torch():
            library.empty((0,), as_dtype(dtype, "dtype"), self.device)  # starts PyTorch on this GPU
        with self.entered():
            buffer = library.empty(shape or (1,), as_dtype(dtype, "dtype"), self.device)
        return library.reshape(buffer, shape, "buffer")


def _times(start: GpuEvent, end: GpuEvent, clocks: dict[Any, Any]) -> tuple[int, int]:
    """Return two events' times in the host's monotonic nanoseconds. `clocks` caches a reference event."""
    gpu = start.gpu
    end.synchronize()
    if gpu not in clocks:
        (event := GpuEvent(gpu, gpu.library_stream(), True)).synchronize()
        clocks[gpu] = event, time.clock_gettime_ns(time.CLOCK_MONOTONIC)
    reference, now = clocks[gpu]
    ago, length = start.milliseconds_until(reference), start.milliseconds_until(end)
    return now - round(ago * 1e6), now - round((ago - length) * 1e6)


class _PlainCallQueue(GpuQueue):
    """The queue of calls outside any `tz.Stream`, which keeps their copies' and graphs' memory alive."""

    @property
    def handle(self) -> int:
        return self.gpu.library_stream()


def _is_dense(region: Region) -> bool:
    return is_row_major(region.shape, region.strides)


def _piece(region: Region, start: int, size: int) -> Region:
    return Region(region.name, region.address + start, uint8, (size,), (1,), region.is_written)


class _Transfer:
    """The driver calls that make one copy, and the memory that they need.

    A driver may read pageable memory when a copy is queued, or block until it has run. So such memory goes
    through a pinned bounce buffer, which a native host function fills or empties in the stream's order.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.calls: list[Callable[[int], None]] = []
        self.kept: list[object] = []

    def __call__(self, stream: int) -> None:
        for call in self.calls:
            call(stream)

    def by_host(self, to: Region, source: Region) -> None:
        self.kept.append(slots := ctypes.create_string_buffer(copy_slots(to, source)))
        function = address_of("copy_callback")
        self.calls.append(partial(self.gpu.call, "call_on_host", function, ctypes.addressof(slots)))

    def by_gpu(self, to: Region, source: Region) -> None:
        self.calls.append(partial(self.gpu.call, "copy", to.address, source.address, to.element_bytes))

    def staged(self, host: Region, device: Region) -> None:
        total, pieces = host.element_bytes, [(host, device)]
        if _is_dense(host):
            spans = [(start, min(BOUNCE_BYTES, total - start)) for start in range(0, total, BOUNCE_BYTES)]
            pieces = [(_piece(host, *span), _piece(device, *span)) for span in spans]
        self.kept.append(block := self._bounce(pieces[0][0].element_bytes))
        for ours, theirs in pieces:
            pinned = replace(ours, first_element=block.address, strides=row_major_strides(ours.shape))
            if host.is_written:
                self.by_gpu(pinned, theirs)
                self.by_host(ours, pinned)
            else:
                self.by_host(pinned, ours)
                self.by_gpu(theirs, pinned)

    def _bounce(self, size: int) -> Block:
        """Return the stream's bounce buffer. A graph gets its own, as it may replay during another copy."""
        queue, recorder, *_ = current_scope.get()
        if not isinstance(queue, GpuQueue) or recorder is not None or size > BOUNCE_BYTES:
            return _pinned_pool(self.gpu).allocate(size)
        block = queue.bounce
        if block is None or block.size < size:
            block = queue.bounce = _pinned_pool(self.gpu).allocate(size)
        return block


class _Capture:
    """Builds a driver's graph by queueing recorded steps a second time, under stream capture.

    The origin stream stands for the thread that recorded: whatever is queued later comes after its steps.
    """

    def __init__(self, gpu: Gpu, has_branches: bool) -> None:
        self.gpu, self.has_branches, self.origin = gpu, has_branches, GpuQueue(gpu, "capture")
        self.branches: dict[Queue, GpuQueue] = {}
        self.up_to_date: set[Queue] = set()
        self.marked: dict[Marker, GpuEvent] = {}
        self.events: list[GpuEvent] = []  # none is recycled before the capture has ended

    def order(self, first: int, second: int) -> None:
        self.events.append(event := GpuEvent(self.gpu, first))
        event.hold_up(second)

    def stream_for(self, queue: Queue | None) -> int:
        if queue is None or not self.has_branches:
            self.up_to_date.clear()
            return self.origin.handle
        if queue not in self.branches:
            self.branches[queue] = GpuQueue(self.gpu, "capture")
        if queue not in self.up_to_date:
            self.order(self.origin.handle, self.branches[queue].handle)
            self.up_to_date.add(queue)
        return self.branches[queue].handle

    def add(self, step: Step) -> None:
        stream = self.stream_for(step.queue)
        if isinstance(step, Run):
            if step.work.kind == "graph":
                raise RuntimeError("on a GPU, a graph cannot hold the replay of another; record its calls")
            assert step.work.issue is not None
            step.work.issue(stream)
        elif self.has_branches and isinstance(step, Record):
            self.marked[step.marker] = GpuEvent(self.gpu, stream)
        elif self.has_branches:
            self.marked[step.marker].hold_up(stream)

    def graph_of(self, steps: Sequence[Step]) -> int:
        gpu, origin = self.gpu, self.origin.handle
        gpu.call("begin_capture", origin)
        try:
            for step in steps:
                self.add(step)
            for branch in self.branches.values():
                self.order(branch.handle, origin)
        except BaseException:
            with suppress(DriverError):
                gpu.call("destroy_graph", gpu.fetch("end_capture", origin))
            raise
        return int(gpu.fetch("end_capture", origin))


class GpuStreams:
    """The `StreamDevice` of one GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def new_queue(self, name: str | None) -> Queue:
        return GpuQueue(self.gpu, name)

    @cached_property
    def _plain_calls(self) -> GpuQueue:
        return _PlainCallQueue(self.gpu, str(self.gpu.device))

    def run(self, work: Work) -> None:
        """Queue work outside any `tz.Stream`. Work on host memory has ended on return, like a plain call."""
        assert work.issue is not None
        gpu = self.gpu
        if work.kind == "graph" or work.uses_host_memory:
            gpu.refuse_in_capture("replaying a tz.Graph" if work.kind == "graph" else "a copy of host memory")
        elif gpu.is_captured_by_torch():  # nothing runs yet, and an event could never be queried
            if profiles.active:
                warn_once(
                    f"tz.profile leaves out the calls that torch.{gpu.device.torch_type}.graph captures"
                )
            work.issue(gpu.library_stream())
            return
        queue = self._plain_calls
        queue.enqueue(work)
        if work.uses_host_memory:
            (event := queue.position()).synchronize()
            queue.release_finished()
            raise_first(queue.take_failures(event))

    def prepare_copy(self, work: Work) -> None:
        to, source = work.regions()
        on_gpu = [region for region in (to, source) if region.device]
        for region in on_gpu:
            if not _is_dense(region):
                raise ValueError(
                    f"{region.name} has strides {region.strides}; on a GPU it should be contiguous"
                )
        transfer = _Transfer(self.gpu)
        if not on_gpu:
            transfer.by_host(to, source)
        elif to.size:
            host, device, owner = (source, to, work.owners[1]) if to.device else (to, source, work.owners[0])
            if len(on_gpu) == 2 or (_is_dense(host) and self._is_pinned(host, owner)):
                transfer.by_gpu(to, source)
            else:
                transfer.staged(host, device)
        work.issue, work.uses_host_memory = transfer, len(on_gpu) < 2

    def _is_pinned(self, region: Region, owner: object) -> bool:
        with use_scope(PRIVATE):  # PyTorch asks through operators, which are no part of the user's work
            is_ours = _pinned_pool(self.gpu).holds(region)
            return is_ours or bool(self.gpu.torch() and getattr(owner, "is_pinned", bool)())

    def prepare_graph(self, work: Work) -> None:
        gpu = self.gpu
        with gpu.building_graph():
            graph = _Capture(gpu, spans_streams(work.steps)).graph_of(work.steps)

        def launch(stream: int) -> None:
            gpu.raise_earlier_failures()
            gpu.call("launch_graph", graph, stream)

        gpu.finalize(launch, partial(gpu.call, "destroy_graph", graph))
        work.issue = launch


streams_of = cache(GpuStreams)
