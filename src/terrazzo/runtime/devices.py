"""Devices: what runs a program's kernels in place of the host's threads.

The program itself is always native code for the host. Its launches, its workspace and `tz.num_workers` reach
the device through its context.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Protocol, TypeVar

import numpy as np

from terrazzo.formats.dtypes import uint8
from terrazzo.host.failures import raise_first
from terrazzo.host.places import Place
from terrazzo.host.regions import Region
from terrazzo.host.scopes import PRIVATE, current_scope, use_scope
from terrazzo.host.threads import get_num_threads
from terrazzo.interrupts import Block, assigned, safe_contextmanager
from terrazzo.runtime.device_kernels import AnyTarget, DeviceKernel
from terrazzo.targets.cpu.host import host_target
from terrazzo.targets.cpu.paths import PATHS, CpuTarget
from terrazzo.targets.gpu.emitter import ERROR_RECORD_WORDS
from terrazzo.targets.gpu.target import GpuTarget

WORKSPACE_ALIGNMENT = 256


class Device(Protocol):
    """What any of these raises reaches the program's caller as it is."""

    @property
    def target(self) -> AnyTarget: ...

    def workers(self) -> int:
        """How many workgroups can run at once."""

    def allocate(self, size: int) -> tuple[int, object]:
        """The address of new workspace, and an owner that is dropped when the program has returned."""

    def launch(
        self, kernel: DeviceKernel, slots: tuple[int, ...], memory: Callable[[], tuple[Region, ...]]
    ) -> None:
        """Runs or queues a kernel. The slots hold a valid grid that is not empty, then the arguments."""


@dataclass(frozen=True)
class Launch:
    """One run of a kernel on host memory."""

    kernel: DeviceKernel
    # Unsigned, and zero above each value: the grid's sizes, the arguments, and the error record's address.
    slots: tuple[int, ...]
    # All that the kernel may touch, with the error record last. Tensors may overlap each other.
    memory: tuple[Region, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        return self.slots[:3]

    @property
    def arguments(self) -> tuple[int, ...]:
        """A slot for each parameter of `kernel.function`."""
        return self.slots[3:-1]


class HostDevice:
    """A device that works on host memory, and has ended a launch when `run` returns."""

    def __init__(self, target: AnyTarget) -> None:
        self.target = target
        self._one_launch = threading.RLock()  # streams share the device

    def run(self, launch: Launch) -> None:
        """Runs the grid. A failure of the kernel is either raised, or left in the error record."""
        raise NotImplementedError

    def workers(self) -> int:
        return self.target.units if isinstance(self.target, GpuTarget) else get_num_threads()

    def allocate(self, size: int) -> tuple[int, object]:
        """The slack keeps workspaces apart, so that an overrun of one is not an access to the next."""
        memory = np.empty(size + 2 * WORKSPACE_ALIGNMENT, np.uint8)
        return memory.ctypes.data + -memory.ctypes.data % WORKSPACE_ALIGNMENT, memory

    def launch(
        self, kernel: DeviceKernel, slots: tuple[int, ...], memory: Callable[[], tuple[Region, ...]]
    ) -> None:
        record = np.zeros(ERROR_RECORD_WORDS, np.uint64)
        errors = Region("the error record", record.ctypes.data, uint8, (record.nbytes,), (1,), True)
        with self._one_launch, use_target(None), use_scope(PRIVATE):  # the device may call kernels of its own
            self.run(Launch(kernel, (*slots, errors.address), (*memory(), errors)))
        if record[0]:
            raise kernel.error(record.tolist())


@dataclass(frozen=True, eq=False)
class OnDevice:
    """A target whose kernels a device runs. There is one for each, so devices share compiled code."""

    target: AnyTarget


_on_device = cache(OnDevice)
_Device = TypeVar("_Device", bound=Device)

# None stands for the host's own path. It is part of every key that finds a specialisation.
chosen_target: ContextVar[CpuTarget | OnDevice | None] = ContextVar("target", default=None)
chosen_device: ContextVar[Device | None] = ContextVar("device", default=None)


def current_target(place: Place | None = None) -> AnyTarget:
    """What kernels are compiled for, when their tensors are in this place."""
    if place is not None:
        from terrazzo.runtime.gpus.registry import gpu_at

        return gpu_at(place).target
    chosen = chosen_target.get()
    return chosen.target if isinstance(chosen, OnDevice) else chosen or host_target()


def target_named(name: str) -> AnyTarget:
    from terrazzo.targets.gpu.chips import CHIPS  # their atoms take a while to build

    targets: dict[str, AnyTarget] = {**PATHS, **CHIPS}
    if not isinstance(name, str) or name not in targets:
        raise ValueError(f"target is {name!r}; it should be one of {', '.join(targets)}")
    return targets[name]


def synchronize() -> None:
    """Waits for every stream, and every GPU that Terrazzo has used. Raises any failure of their work."""
    failures = []
    # A private trial waits only for its own launches, and must not take a stream's failure for its own.
    if current_scope.get() is not PRIVATE and (
        streams := sys.modules.get("terrazzo.runtime.streams.dispatch")
    ):
        failures += streams.wait_for_streams()
    if registry := sys.modules.get("terrazzo.runtime.gpus.registry"):
        failures += registry.wait_for_all()
    raise_first(failures)


def use_target(target: CpuTarget | OnDevice | None) -> Block[None]:
    """Runs programs with this target's schedules. Its machine has to be one that the host can run."""
    return assigned(chosen_target, target)


@safe_contextmanager
def use_device(device: _Device) -> Iterator[_Device]:
    """Sends the launches of this thread's calls on host tensors to the device."""
    with assigned(chosen_device, device), use_target(_on_device(device.target)):
        yield device
