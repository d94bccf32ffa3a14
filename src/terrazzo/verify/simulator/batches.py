"""A batch: the workgroups that are simulated together, with their shared and private memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.passes.plan_memory import SHARED_ALIGNMENT
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.findings import Site
from terrazzo.verify.simulator.launches import LaunchState
from terrazzo.verify.simulator.memory import Allocation, Storage, array_name
from terrazzo.verify.simulator.races import History


class Batch:
    """Workgroups that run together. Threads count from 0; stamps and `Grid` add `first_thread`."""

    def __init__(self, launch: LaunchState, workgroups: range) -> None:
        self.launch, self.workgroups, self.grid = launch, workgroups, launch.grid
        self.findings, self.ordering = launch.findings, launch.ordering
        self.size = len(workgroups) * self.grid.workgroup_size
        self.first_thread = workgroups.start * self.grid.workgroup_size
        self.threads = np.arange(self.size)
        self.workgroup_of, self.thread_ids = divmod(self.threads, self.grid.workgroup_size)
        self.program_ids = self.grid.program_ids(self.workgroup_of + workgroups.start)
        self.allocations = list(launch.allocations)
        self._pointers: dict[Op, Array] = {}
        self._shared_stride = -(-launch.kernel.shared_bytes // SHARED_ALIGNMENT) * SHARED_ALIGNMENT
        self._shared = Storage.fresh(len(workgroups) * self._shared_stride)
        self._shared.history = History(len(self._shared.data), "shared", self.ordering)
        self.ordering.start(workgroups)

    def site(self, action: str, thread: Any, op: Op) -> Site:
        return self.grid.site(action, self.first_thread + thread, op)

    def allocate(self, op: Op) -> Array:
        """The pointer that an `alloc` gives, which is the same each time."""
        if op not in self._pointers:
            self._pointers[op] = np.array([[0, len(self.allocations)]], np.int64)
            self.allocations.append(self._allocation(op))
        return self._pointers[op]

    def address(self, pointer: Array) -> Array:
        bases = np.array([allocation.address for allocation in self.allocations])
        addresses: Array = pointer[:, :1] + bases.take(pointer[:, 1:], mode="clip")
        return addresses

    def _allocation(self, op: Op) -> Allocation:
        size, name = op.attrs["size"] * op.result.type.dtype.itemsize, array_name(op)
        if op.result.type.space == "shared" and self.grid.wave_size > 1:
            offset, copies = op.attrs["offset"], self.workgroup_of * self._shared_stride
            return Allocation(name, "shared", size, self._shared, offset, offset, copies)
        return Allocation(name, "private", size, Storage.fresh(self.size * size), 0, 0, self.threads * size)
