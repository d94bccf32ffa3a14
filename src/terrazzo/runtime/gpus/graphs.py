"""Graphs on a GPU. The recorded steps are queued a second time, while the driver captures them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from terrazzo.host.places import Place
from terrazzo.host.regions import Region
from terrazzo.host.scopes import current_scope
from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.runtime.gpus.driver import DriverError
from terrazzo.runtime.gpus.gpu import Gpu, GpuCall
from terrazzo.runtime.gpus.queues import GpuEvent, GpuQueue
from terrazzo.runtime.gpus.registry import gpu_at
from terrazzo.runtime.streams.plans import spans_streams
from terrazzo.runtime.streams.queues import Marker, Queue
from terrazzo.runtime.streams.work import Record, Run, Step


class _LoggedCall(GpuCall):
    """Keeps its launches, and for a graph its workspace."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self.launches: list[tuple[DeviceKernel, tuple[int, ...]]] = []
        self.workspaces: list[object] = []

    def allocate(self, size: int) -> tuple[int, object]:
        is_kept = current_scope.get().recorder is not None
        address, owner = self.gpu.allocate(size, is_kept)
        self.workspaces += [owner] * is_kept
        return address, owner

    def launch(
        self, kernel: DeviceKernel, slots: tuple[int, ...], memory: Callable[[], tuple[Region, ...]]
    ) -> None:
        super().launch(kernel, slots, memory)
        self.launches.append((kernel, slots))


class RepeatableCall:
    """Runs a program's host code the first time, on the current stream, and after that only its launches."""

    def __init__(self, place: Place, run: Callable[[GpuCall], None]) -> None:
        self._call, self._run, self._has_run = _LoggedCall(gpu_at(place)), run, False

    def __call__(self, stream: int) -> None:
        if not self._has_run:
            self._has_run = True
            self._run(self._call)
            return
        for kernel, slots in self._call.launches:
            self._call.gpu.launch(kernel, slots, stream)


class _Capture:
    """The origin stands for the thread that recorded: whatever is queued later comes after its steps."""

    def __init__(self, gpu: Gpu, has_branches: bool) -> None:
        self.gpu, self.has_branches, self.origin = gpu, has_branches, GpuQueue(gpu.place, "capture")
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
            self.branches[queue] = GpuQueue(self.gpu.place, "capture")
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
        driver = self.gpu.driver
        driver.begin_capture(self.origin.handle)
        try:
            for step in steps:
                self.add(step)
            for branch in self.branches.values():
                self.order(branch.handle, self.origin.handle)
        except BaseException:
            with suppress(DriverError):
                driver.destroy_graph(driver.end_capture(self.origin.handle))
            raise
        return driver.end_capture(self.origin.handle)


class GpuPlan:
    def __init__(self, place: Place, steps: Sequence[Step]) -> None:
        self._gpu = gpu = gpu_at(place)
        with gpu.building_graph():
            self._graph = _Capture(gpu, spans_streams(steps)).graph_of(steps)
        gpu.finalize(self, partial(gpu.driver.destroy_graph, self._graph))

    def launch(self, stream: int) -> None:
        self._gpu.raise_earlier_failures()
        self._gpu.driver.launch_graph(self._graph, stream)
