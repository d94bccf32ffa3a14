"""The state of one launch, and of each batch: the workgroups that are simulated together."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from terrazzo.formats.dtypes import bool_
from terrazzo.host.abi import TensorMapSlots
from terrazzo.host.programs import still_hold
from terrazzo.host.regions import Region
from terrazzo.ir.effects import ATOMICS, written_parameters
from terrazzo.ir.nodes import Op
from terrazzo.ir.types import Type
from terrazzo.lang.hardware.atoms import Atom, CopyAtom
from terrazzo.lang.warps.roles import MAX_ROLES
from terrazzo.passes import lower_atom
from terrazzo.passes.plan_memory import SHARED_ALIGNMENT
from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.runtime.devices import Launch
from terrazzo.runtime.jit.dependencies import Dependencies
from terrazzo.verify.simulator.arithmetic import Array, carrier
from terrazzo.verify.simulator.banks import BankCounter
from terrazzo.verify.simulator.code import Code
from terrazzo.verify.simulator.findings import Findings, Site
from terrazzo.verify.simulator.memory import Allocation, Storage, array_name, global_allocations, region_of
from terrazzo.verify.simulator.ordering import Ordering
from terrazzo.verify.simulator.races import History
from terrazzo.verify.simulator.threads import Grid

# The threads that run at once. Few fit in the host's caches; but workgroups that poll may need each other.
BATCH_THREADS = 1 << 13
POLLING_BATCH_THREADS = 1 << 17
BATCH_SCRATCH_BYTES = 1 << 27

_prepared: WeakKeyDictionary[DeviceKernel, tuple[Code, list[int]]] = WeakKeyDictionary()
# By atom, target and workgroup size: the body, and the guards of what it captures.
_bodies: dict[tuple[Atom | CopyAtom, str, int], tuple[Code, Any]] = {}


class LaunchState:
    def __init__(
        self,
        launch: Launch,
        initialised: MutableMapping[Region, Array],
        banks: BankCounter | None,
        step_limit: int,
    ) -> None:
        kernel = self.kernel = launch.kernel
        self.target, self.banks, self.step_limit = kernel.target, banks, step_limit
        self.grid, self.findings = Grid(kernel, launch.grid), Findings(kernel.name)
        if kernel not in _prepared:
            _prepared[kernel] = Code(kernel.function, kernel.target), written_parameters(kernel.function)
        self.code, written = _prepared[kernel]
        has_atomics = any(step.name in ATOMICS for step in self.code.steps)
        ops = [step.op for step in self.code.steps]
        mbarriers = sum(op.attrs["count"] for op in ops if op.name == "mbarrier_init")
        mbarriers += min(sum(op.name == "tensor_product" for op in ops), MAX_ROLES + 1)  # as channels
        self.has_teams = mbarriers > 0 or any("role" in op.attrs for op in ops)
        self.ordering = Ordering(
            self.grid,
            keeps_log=has_atomics or self.grid.cluster_size > 1,
            mbarriers=mbarriers if self.has_teams else None,
        )
        maps = [
            TensorMapSlots.split(each, kernel.tensor_maps)[1] for each in (self.code.params, launch.arguments)
        ]
        self.tensor_maps = {params[0]: TensorMapSlots.of(slots) for params, slots in zip(*maps, strict=True)}
        self._regions = global_allocations(launch.memory[:-1], initialised)
        self._bodies: dict[int, Code] = {}
        self.allocations: list[Allocation] = []
        has_tables = any(step.name == "rebase" for step in self.code.steps)
        # A table's tensors are no arguments, so every region gets an allocation beforehand.
        self._numbers = {each: self._add(each, each.is_written) for each in self._regions if has_tables}
        self.arguments = [
            self._argument(param.type, slot, number in written)
            for number, (param, slot) in enumerate(zip(self.code.params, launch.arguments, strict=True))
        ]

    def _argument(self, type: Type, slot: int, is_written: bool) -> Array:
        if not type.is_pointer:
            word = np.array([[slot & 1 if type.dtype is bool_ else slot]], np.uint64)
            return word.view(carrier(type.dtype))[:, :1]
        return self._pointer(slot, self._add(region_of(slot, list(self._regions)), is_written))

    def table_entry(self, address: int) -> Array:
        return self._pointer(address, self._numbers[region_of(address, list(self._regions))])

    def _add(self, region: Region, is_written: bool) -> int:
        allocation = self._regions[region]
        storage = allocation.storage
        if is_written and storage.history is None and self.grid.threads > 1:
            storage.history = History(len(storage.data), "global", self.ordering)
        self.allocations.append(allocation)
        return len(self.allocations) - 1

    def _pointer(self, address: int, number: int) -> Array:
        offset = (address - self.allocations[number].address) % (1 << 64)
        return np.array([[offset, number]], np.uint64).view(np.int64)

    def body_of(self, atom: Atom | CopyAtom) -> Code:
        if id(atom) not in self._bodies:
            key = atom, self.target.name, self.target.threads
            if key not in _bodies or not still_hold(_bodies[key][1]):
                guards = Dependencies((atom,)).guards
                _bodies[key] = Code(lower_atom(atom, self.target), self.target), guards
            self._bodies[id(atom)] = _bodies[key][0]
        return self._bodies[id(atom)]

    def batches(self) -> list[range]:
        """Splits the grid into batches of whole clusters."""
        grid, steps = self.grid, self.code.steps
        polls = any(step.name == "latch" and step.observes for step in steps)
        scratch = sum(
            step.op.attrs["size"]
            * type.dtype.itemsize
            * (grid.workgroup_size if type.space == "private" else 1)
            for step in steps
            if step.name == "alloc" and (type := step.op.result.type)
        )
        threads = POLLING_BATCH_THREADS if polls else BATCH_THREADS
        most = min(threads // grid.workgroup_size, BATCH_SCRATCH_BYTES // max(scratch, 1))
        size = max(1, most // grid.cluster_size) * grid.cluster_size
        return [range(first, min(first + size, grid.workgroups)) for first in range(0, grid.workgroups, size)]


class Batch:
    """Workgroups that run together. Threads count from 0; stamps and `Grid` add `first_thread`."""

    def __init__(self, launch: LaunchState, workgroups: range) -> None:
        self.launch, self.workgroups, self.grid = launch, workgroups, launch.grid
        self.findings, self.ordering = launch.findings, launch.ordering
        self.size = len(workgroups) * self.grid.workgroup_size
        self.first_thread = workgroups.start * self.grid.workgroup_size
        self.threads = np.arange(self.size)
        self.workgroup_of, self.thread_ids = divmod(self.threads, self.grid.workgroup_size)
        self.is_real = self.thread_ids < launch.kernel.threads
        self.program_ids = self.grid.program_ids(self.workgroup_of + workgroups.start)
        self.allocations = list(launch.allocations)
        self._pointers: dict[Op, Array] = {}
        self._shared_stride = -(-launch.kernel.shared_bytes // SHARED_ALIGNMENT) * SHARED_ALIGNMENT
        self._shared = Storage.fresh(len(workgroups) * self._shared_stride)
        self._shared.history = History(len(self._shared.data), "shared", self.ordering)
        self.ordering.start(workgroups)

    def site(self, action: str, thread: Any, op: Op) -> Site:
        return self.grid.site(action, self.first_thread + thread, op)

    def team_of(self, op: Op) -> Array:
        """Which threads an operation takes for its workgroup: all of them, or those of its role."""
        if (team := op.attrs.get("role")) is None:
            return self.is_real
        members: Array = (self.thread_ids >= team.first) & (self.thread_ids < team.first + team.threads)
        return members

    def allocate(self, op: Op) -> Array:
        """The pointer that an `alloc` gives, which is the same each time."""
        if op not in self._pointers:
            self._pointers[op] = np.array([[0, len(self.allocations)]], np.int64)
            self.allocations.append(self._allocation(op))
        return self._pointers[op]

    def pointer_to(self, addresses: Array) -> Array:
        """The pointers that a `rebase` gives."""
        distinct, places = np.unique(addresses[:, 0], return_inverse=True)
        return np.concatenate([self.launch.table_entry(int(each)) for each in distinct])[places]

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
