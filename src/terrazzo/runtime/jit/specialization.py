"""One program, compiled for one set of argument types and constants."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from terrazzo.host import cache
from terrazzo.host.abi import ENTRY_SYMBOL, Entry
from terrazzo.host.devices import Device
from terrazzo.host.programs import Code, CpuCode, Repeat, patched, still_hold
from terrazzo.host.provider import chosen_target
from terrazzo.host.runtime import default_float_mode, run_on_cpu
from terrazzo.host.scopes import current_scope, is_diverted
from terrazzo.host.tensors import owners_of, plain_tensors, versioned
from terrazzo.ir.effects import global_accesses, written_parameters
from terrazzo.ir.nodes import Function
from terrazzo.passes import lower_kernel, lower_program, lower_to_threads
from terrazzo.runtime.device_kernels import AnyTarget, DeviceKernel, Outline
from terrazzo.runtime.devices import DeviceCall, OnDevice, chosen_device, planned_launches
from terrazzo.runtime.gpus.gpu import Gpu, GpuProgram, gpu_at
from terrazzo.runtime.jit import loader
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.runtime.jit.dependencies import Dependencies, summarized
from terrazzo.runtime.streams.cpu import python_work
from terrazzo.runtime.streams.dispatch import submit
from terrazzo.runtime.streams.queues import Work
from terrazzo.targets.cpu.host import check_runnable, host_target
from terrazzo.targets.cpu.lowering import emit_module, emit_offloaded
from terrazzo.targets.cpu.paths import CpuTarget
from terrazzo.targets.llvm import codegen


def specialize(request: CompileKey) -> Specialization:
    """Compile for the GPU that the tensors are on, or else for the chosen executor or CPU path."""
    chosen, device = chosen_target.get(), request.place()
    if isinstance(chosen, OnDevice):
        if device is not None:
            raise ValueError(
                f"the tensors are on {device}; to simulate or emulate {chosen.target.name}, "
                "they should be on the CPU"
            )
        return DeviceSpecialization(request, chosen.target)
    if device is not None:
        gpu = gpu_at(device)
        return DeviceSpecialization(request, gpu.target, gpu)
    target = chosen or host_target()
    check_runnable(target)
    return Specialization(request, target, target)


class Specialization(CpuCode):
    """A program that the JIT compiled or found in its cache. It is valid while its `guards` hold."""

    device: Device | None = None
    is_indexed = True  # whether the cache may stand in for tracing

    @default_float_mode()
    def __init__(self, request: CompileKey, target: AnyTarget, host: CpuTarget) -> None:
        self.request, self.target, self.host = request, target, host
        dependencies = Dependencies(
            (request.function, *map(summarized, (target, host)), *request.kinds.items())
        )
        self.guards = dependencies.guards
        self._index_key = cache.key_of(
            type(self).__name__, dependencies.fingerprint, cache.package_key(), loader.TOOLCHAIN
        )
        entry = json.loads((self.is_indexed and cache.read("index", self._index_key)) or "null")
        addresses = entry and loader.load(entry["object"], [ENTRY_SYMBOL])
        if not addresses:
            codegen.start()
            program = request.trace(target)
            entry = {"written": written_parameters(program)}
            text = self._emit(program, entry)
            entry["object"], addresses = loader.build(text, host.machine, [ENTRY_SYMBOL])
            if self.is_indexed and still_hold(
                self.guards
            ):  # else another thread changed what was being traced
                cache.write("index", self._index_key, json.dumps(entry).encode())
        slots = request.slots()
        written = {slots[number][0] for number in entry["written"]}
        super().__init__(request.function.python.__name__, request.kinds, written, addresses[0])
        self._indexed = entry

    def _emit(self, program: Function, entry: dict[str, Any]) -> str:
        """Lower the program to an LLVM module, and add to the cache's `entry` what a later process needs."""
        lower_to_threads(program, self.host)
        return emit_module(program, self.host)

    def run(self, *slots: Any, tensors: object = None) -> None:
        """Run or queue the program. Streams and graphs keep `tensors`, which the slots point into, alive."""
        if is_diverted():
            self._divert(slots, tensors)
        else:
            self._run_now(slots)

    def _run_now(self, slots: Sequence[Any]) -> None:
        run_on_cpu(self.address, self.pack(slots))

    def _divert(self, slots: Sequence[Any], tensors: object) -> None:
        scope = current_scope.get()
        if tensors is None and (scope.queue or scope.recorder):
            raise RuntimeError(f"{self.name} was not given its tensors, so no stream or graph can keep them")
        work = self._work(slots, owners_of(tensors))
        if scope.recorder:
            addresses = {each.first_element for each in work.regions() if each.is_written}
            work.written = [
                each for each in versioned(plain_tensors(tensors)) if each.data_ptr() in addresses
            ]
        submit(work)

    def _work(self, slots: Sequence[Any], owners: Sequence[object]) -> Work:
        regions = partial(self.regions, slots)
        return Work(self.name, "program", regions, owners, self.address, self.pack(slots))

    def with_other_addresses(
        self, slots: Sequence[Any], order: Sequence[int] | None = None
    ) -> Callable[..., int]:
        """Return `call(context, *addresses) -> status`, which runs at once with other tensors' addresses.

        `context` is the address of a context, as host/abi.py describes it. `order` gives the number of each
        address's tensor; by default the tensors come in turn.
        """
        in_turn = list(self.address_slots.values())
        at = in_turn if order is None else [in_turn[number] for number in order]
        return lambda context, *addresses: self._run_in(context, patched(slots, at, addresses))

    def _run_in(self, context: int, slots: Sequence[Any]) -> int:
        return int(Entry(self.address)(context, self.pack(slots)))


class DeviceSpecialization(Specialization):
    """A native program, and the kernels that it hands to a GPU, or else to the chosen executor."""

    def __init__(self, request: CompileKey, target: AnyTarget, gpu: Gpu | None = None) -> None:
        self._functions: list[Function] = []
        super().__init__(request.without_places(), target, host_target())
        self.kinds = request.kinds  # with their device
        index_key = self._index_key if still_hold(self.guards) else None
        self.kernels = [
            DeviceKernel(
                Outline(*outline), target, partial(self._kernel, n), index_key and f"{index_key}.{n}"
            )
            for n, outline in enumerate(self._indexed["kernels"])
        ]
        self.device = gpu.device if gpu else None
        self._on_gpu = gpu and GpuProgram(gpu, self.address, self.kernels)
        self._alignments = [
            (name, at, kind.dtype.itemsize)
            for name, kind, at in self.tensor_slots()
            if target.is_gpu and kind.dtype.itemsize > 1
        ]

    def _emit(self, program: Function, entry: dict[str, Any]) -> str:
        lower_program(program, self.target, self.host)
        self._functions = program.with_kernels()
        entry["kernels"] = [Outline.of(kernel) for kernel in self._functions[:-1]]
        entry["host_writes"] = bool(global_accesses(program, only_writes=True))
        return emit_offloaded(program, self.host)

    def _kernel(self, number: int) -> Function:
        """A kernel's thread IR. If the program came from the cache, this traces it after all."""
        if not self._functions:
            program = self.request.trace(self.target)
            if not still_hold(self.guards):
                raise RuntimeError(f"what {program.name} captures was changed while it ran")
            lower_program(program, self.target, self.host)
            self._functions = program.with_kernels()
        return lower_kernel(self._functions[number], self.target)

    def kernels_for(self, slots: Sequence[Any]) -> list[DeviceKernel]:
        """The kernels that a call with these slots may launch."""
        if not self.target.is_gpu:  # its host code may read tensors
            return self.kernels
        return planned_launches(self.address, self.pack(slots), self.kernels, self._workers())

    def _workers(self) -> int:
        executor = chosen_device.get()
        return self._on_gpu.gpu.units if self._on_gpu else executor.workers() if executor else 1

    def _check_alignments(self, slots: Sequence[Any]) -> None:
        for name, at, itemsize in self._alignments:
            if slots[at] % itemsize:
                raise ValueError(
                    f"{name} is at address {slots[at]:#x}; on {self.target.name} it should be at a multiple "
                    f"of its element size, {itemsize}"
                )

    def _on_executor(self, slots: Sequence[Any]) -> Callable[[], None]:
        executor, regions = chosen_device.get(), partial(self.regions, slots)
        assert executor is not None
        kernels, host_writes, packed = self.kernels, self._indexed["host_writes"], self.pack(slots)
        return lambda: DeviceCall(executor, kernels, regions, host_writes).run(self.address, packed)

    def _run_now(self, slots: Sequence[Any]) -> None:
        self._check_alignments(slots)
        if self._on_gpu:
            self._on_gpu.run(self.pack(slots))
        else:
            self._on_executor(slots)()

    def _run_in(self, context: int, slots: Sequence[Any]) -> int:
        """Ignore the caller's context, since a device has its own. A failure is raised."""
        self._run_now(slots)
        return 0

    def _work(self, slots: Sequence[Any], owners: Sequence[object]) -> Work:
        self._check_alignments(slots)
        regions = partial(self.regions, slots)
        if not self._on_gpu:
            return python_work(self.name, self._on_executor(slots), regions, owners)
        issue = self._on_gpu.issuer(self.pack(slots))
        return Work(self.name, "program", regions, owners, device=self.device, issue=issue)

    def repeater(self, slots: Sequence[Any], address_slots: Sequence[int]) -> Repeat:
        through_run = Code.repeater(self, slots, address_slots)
        if not self._on_gpu:
            return through_run
        masks = {at: itemsize - 1 for _, at, itemsize in self._alignments}
        in_order = [masks.get(at, 0) for at in range(len(slots))]
        return self._on_gpu.repeater(self.pack(slots), address_slots, in_order, through_run)
