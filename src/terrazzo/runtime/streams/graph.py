"""`tz.Graph`: records calls, copies and waits, and replays them with no Python in between."""

from __future__ import annotations

from collections.abc import Iterator
from operator import call
from typing import Any

from terrazzo.host import threads
from terrazzo.host.devices import Device
from terrazzo.host.regions import Region
from terrazzo.host.scopes import current_scope, use_scope
from terrazzo.host.tensors import count_changes
from terrazzo.interrupts import safe_contextmanager
from terrazzo.runtime.streams.dispatch import device_at, submit
from terrazzo.runtime.streams.queues import (
    Marker,
    Queue,
    Record,
    Run,
    Step,
    Work,
    call_site,
    current_queue,
    raise_first,
    spans_streams,
    wait_on_host,
)
from terrazzo.runtime.streams.torch_guard import watching_torch


class _Recorder:
    """The observer that collects a graph's steps."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.works: list[Work] = []
        self.queues: dict[Queue, None] = {}
        self._markers: set[Marker] = set()

    def __call__(self, step: Step) -> None:
        if isinstance(step, Run):
            step.work.site = call_site()
            self.works.append(step.work)
            if step.queue is not None:
                self.queues[step.queue] = None
        elif isinstance(step, Record):
            self._markers.add(step.marker)
        elif step.marker not in self._markers:
            raise RuntimeError(
                "a graph can wait only for an event that was recorded in it; wait for this one before the "
                "recording, and before each replay"
            )
        self.steps.append(step)

    def device(self) -> Device | None:
        devices = {work.device for work in self.works}
        if len(devices) > 1:
            names = " and ".join(sorted(str(device or "the CPU") for device in devices))
            raise ValueError(f"the graph has work on {names}; it should all be on one device")
        return devices.pop() if devices else None

    def join(self) -> None:
        """Order whatever follows the recording after all of its streams, as after a replay."""
        current, failures = current_queue(), []
        for queue in self.queues:
            if current is None or current.device != queue.device:
                failures += wait_on_host(queue.record())
            elif queue is not current:
                current.wait(queue.record())
        raise_first(failures)


class Graph:
    """Calls that are recorded once, and replayed with no Python between them.

    Addresses, shapes and scalars stay as they were recorded; the contents of tensors may change.
    The graph keeps all of its tensors alive, results included, and each replay writes the same ones.
    """

    def __init__(self) -> None:
        self._work: Work | None = None
        self._is_recording = self._has_branches = False
        self._launches = 0
        # PyTorch can move a tensor's memory.
        self._address_getters: list[Any] = []
        self._addresses: list[int] = []

    @safe_contextmanager
    def record(self) -> Iterator[Graph]:
        """Record this thread's calls, copies and waits inside the block, which also run as usual."""
        scope = current_scope.get()
        if self._work is not None or self._is_recording:
            raise RuntimeError("this graph has been recorded already; make a new one")
        if scope.recorder is not None or scope.is_private:
            raise RuntimeError("a graph cannot be recorded inside another recording, or inside queued work")
        recorder = _Recorder()
        try:
            self._is_recording = True
            with use_scope(scope._replace(recorder=recorder)), watching_torch():
                yield self
            recorder.join()
            self._finish(recorder)
        finally:
            self._is_recording = False

    def _finish(self, recorder: _Recorder) -> None:
        works, device = recorder.works, recorder.device()
        steps = [
            step for step in recorder.steps if isinstance(step, Run) or step.marker.queue.device == device
        ]

        def regions() -> list[Region]:
            return [region for work in works for region in work.regions()]

        owners = list({id(owner): owner for work in works for owner in work.owners}.values())
        self._address_getters = [owner.data_ptr for owner in owners if hasattr(owner, "data_ptr")]
        self._addresses = list(map(call, self._address_getters))
        work = Work("graph", "graph", regions, owners, device=device, steps=steps)
        work.written = list({id(tensor): tensor for each in works for tensor in each.written}.values())
        work.uses_host_memory = any(each.uses_host_memory for each in works)
        device_at(device).prepare_graph(work)
        self._has_branches = device is None and spans_streams(steps)
        self._work, self._launches = work, len(works)

    def replay(self) -> None:
        """Run the recorded work again: on the current stream, or else as a plain call does."""
        if self._work is None:
            raise RuntimeError("this graph holds no finished recording; use `with graph.record():` first")
        if list(map(call, self._address_getters)) != self._addresses:
            raise RuntimeError(
                "a tensor of this graph has moved, as in resize_() or share_memory_(); record a new graph"
            )
        if self._has_branches:
            threads.refresh_stream_pool()
        count_changes(self._work.written)
        submit(self._work)

    def __len__(self) -> int:
        """Return the number of recorded calls and copies."""
        return self._launches

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        raise TypeError("a graph holds addresses, so it cannot be copied or pickled; record another")
