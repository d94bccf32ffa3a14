"""What runs a program's kernels in place of the CPU's threads: a GPU, or an executor such as the simulator.

The program itself is always native code for the host. On a GPU, the native runtime serves its launches, its
workspace and `tz.num_workers`. For an executor, callbacks in the program's context do.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from terrazzo.formats.dtypes import uint8
from terrazzo.host import abi
from terrazzo.host.provider import use_target
from terrazzo.host.regions import Region
from terrazzo.host.runtime import address_of
from terrazzo.host.scopes import PRIVATE, use_scope
from terrazzo.host.threads import get_num_threads
from terrazzo.interrupts import assigned, safe_contextmanager
from terrazzo.runtime.device_kernels import AnyTarget, DeviceKernel
from terrazzo.runtime.print_log import show_print_log
from terrazzo.targets.gpu.target import PRINT_LOG_BYTES, GpuTarget

WORKSPACE_ALIGNMENT = 256


class Executor(Protocol):
    """Runs a program's kernels from Python. What a method raises reaches the program's caller unchanged."""

    @property
    def target(self) -> AnyTarget: ...

    def workers(self) -> int:
        """Return how many workgroups can run at once."""

    def allocate(self, size: int) -> tuple[int, object]:
        """Return new workspace's address, and an owner that is dropped when the program has returned."""

    def launch(
        self, kernel: DeviceKernel, slots: tuple[int, ...], memory: Callable[[], tuple[Region, ...]]
    ) -> None:
        """Run or queue a kernel. The slots hold a valid grid that is not empty, then the arguments."""


@runtime_checkable
class EstimatingExecutor(Protocol):
    """An executor that can say how long a call would take on a GPU, so that tuning can rank by that."""

    @property
    def title(self) -> str:
        """The GPU's name."""

    def seconds_of(self, call: Callable[[], None]) -> float: ...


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


def aligned_workspace(size: int) -> tuple[int, object]:
    """Return new memory's address and owner. It has slack, so that an overrun is no access to the next."""
    memory = np.empty(size + 2 * WORKSPACE_ALIGNMENT, np.uint8)
    return memory.ctypes.data + -memory.ctypes.data % WORKSPACE_ALIGNMENT, memory


def _bytes_of(name: str, array: np.ndarray[Any, Any]) -> Region:
    return Region(name, array.ctypes.data, uint8, (array.nbytes,), (1,), True)


class HostDevice:
    """The base of executors that work on host memory. A subclass defines `run`, which ends a launch."""

    def __init__(self, target: AnyTarget) -> None:
        self.target = target
        self._one_launch = threading.RLock()  # streams share the device

    def run(self, launch: Launch) -> None:
        """Run the grid. A failure of the kernel is either raised, or left in the error record."""
        raise NotImplementedError

    def workers(self) -> int:
        return self.target.units if isinstance(self.target, GpuTarget) else get_num_threads()

    def allocate(self, size: int) -> tuple[int, object]:
        return aligned_workspace(size)

    def launch(
        self, kernel: DeviceKernel, slots: tuple[int, ...], memory: Callable[[], tuple[Region, ...]]
    ) -> None:
        record = np.zeros(abi.ERROR_RECORD_WORDS + kernel.prints, np.uint64)
        errors = _bytes_of("the error record", record)
        regions = (*memory(), errors)
        # The device may call kernels of its own.
        with self._one_launch, use_target(None), use_scope(PRIVATE), ExitStack() as afterwards:
            if kernel.prints:
                log = np.zeros(PRINT_LOG_BYTES // 8, np.uint64)
                record[-1], regions = (
                    log.ctypes.data,
                    (*regions[:-1], _bytes_of("the print log", log), errors),
                )
                afterwards.callback(show_print_log, log.ctypes.data, [kernel])
            self.run(Launch(kernel, (*slots, errors.address), regions))
        kernel.check_error_record(errors.address)


_SERVICES = {
    "launch": ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p),
    "workers": ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p),
    "allocate": ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_char_p),
}


class DeviceCall:
    """One call of a program, whose context sends the services of `_SERVICES` to an executor."""

    def __init__(
        self,
        device: Executor,
        kernels: Sequence[DeviceKernel],
        tensors: Callable[[], list[Region]],
        host_writes: bool,
    ) -> None:
        """`host_writes` says whether the program itself writes to memory, unseen by the device."""
        self._device, self._kernels, self._host_writes = device, kernels, host_writes
        self._tensors = cache(tensors)
        self._workspaces: list[Region] = []
        self._owners: list[object] = []
        self._raised: list[BaseException] = []

    def workers(self) -> int:
        return self._device.workers()

    def allocate(self, size: int, name: bytes) -> int:
        address, owner = self._device.allocate(size)
        self._owners.append(owner)
        region = Region(name.decode(), address, uint8, (size,), (1,), True, not self._host_writes)
        self._workspaces.append(region)
        return address

    def launch(self, number: int, address: int) -> int:
        kernel = self._kernels[number]
        slots = tuple((ctypes.c_uint64 * (3 + kernel.parameters)).from_address(address))
        if all(slots[:3]):
            kernel.check_grid(address)
            self._device.launch(kernel, slots, lambda: (*self._tensors(), *self._workspaces))
        return 0

    def _serve(self, service: str, context: int, *arguments: object) -> int:
        try:
            result: int = getattr(self, service)(*arguments)
        except BaseException as error:  # none can pass through native code
            self._raised.append(error)
            return 0
        abi.Context.from_address(context).status = 0
        return result

    def run(self, entry: int, slots: bytes, prints: bool = True) -> None:
        """Run the program whose entry is at this address, and raise its failure."""
        callbacks = {name: kind(partial(self._serve, name)) for name, kind in _SERVICES.items()}
        addresses = {name: ctypes.c_void_p.from_buffer(each).value for name, each in callbacks.items()}
        printer = address_of("print" if prints else "print_nothing")
        context = abi.Context(release=address_of("release_nothing"), print=printer, **addresses)
        status = abi.Entry(entry)(ctypes.addressof(context), slots)
        self._owners.clear()
        if status == abi.DEVICE_FAILED:
            # ctypes swallows an interrupt that arrives before a service has begun.
            raise self._raised.pop() if self._raised else KeyboardInterrupt()
        if status:
            raise abi.error_of(status, context.message)


def planned_launches(
    entry: int, slots: bytes, kernels: Sequence[DeviceKernel], workers: int
) -> list[DeviceKernel]:
    """Run a GPU program's host code alone, and list the kernels that it launches before any failure."""
    launched: list[DeviceKernel] = []
    nowhere: Any = SimpleNamespace(
        workers=lambda: workers,
        allocate=lambda size: (WORKSPACE_ALIGNMENT, None),
        launch=lambda kernel, slots, memory: launched.append(kernel),
    )
    with suppress(*abi.ERRORS):
        DeviceCall(nowhere, kernels, list, host_writes=False).run(entry, slots, prints=False)
    return launched


@dataclass(frozen=True, eq=False)
class OnDevice:
    """A target whose kernels an executor runs. There is one for each target, so executors share code."""

    target: AnyTarget


_on_device = cache(OnDevice)
_Executor = TypeVar("_Executor", bound=Executor)

chosen_device: ContextVar[Executor | None] = ContextVar("device", default=None)


@safe_contextmanager
def use_device(device: _Executor) -> Iterator[_Executor]:
    """Send the launches of this thread's calls on host tensors to `device`, such as a `HostDevice`."""
    with assigned(chosen_device, device), use_target(_on_device(device.target)):
        yield device
