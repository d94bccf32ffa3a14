"""The context in which Python calls a program whose kernels a device runs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from terrazzo.formats.dtypes import uint8
from terrazzo.host.context import HostContext
from terrazzo.host.regions import Region
from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.runtime.devices import Device
from terrazzo.targets.cpu.abi import DEVICE_FAILED

_WORD = ctypes.c_int64
_Slots = ctypes.c_char * (1 << 30)  # of any length: only as many are read as the kernel has
_SERVICES = {
    "launch": ctypes.CFUNCTYPE(_WORD, ctypes.c_void_p, _WORD, ctypes.c_void_p),
    "workers": ctypes.CFUNCTYPE(_WORD, ctypes.c_void_p),
    "allocate": ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, _WORD, ctypes.c_char_p),
}


class DeviceCall:
    """One call of a program. Its methods are the context's services."""

    def __init__(
        self,
        device: Device,
        kernels: Sequence[DeviceKernel],
        tensors: Callable[[], list[Region]],
        host_writes: bool,
    ) -> None:
        """`host_writes` says whether the program itself writes to memory, unseen by the device."""
        self.device, self.kernels, self.tensors, self.host_writes = device, kernels, tensors, host_writes
        self.workspaces: list[tuple[bytes, int, int, object]] = []
        self.regions: list[Region] | None = None
        self.described_workspaces = 0
        self.raised: BaseException | None = None

    def workers(self) -> int:
        return self.device.workers()

    def allocate(self, size: int, name: bytes) -> int:
        address, owner = self.device.allocate(size)
        self.workspaces.append((name, address, size, owner))
        return address

    def launch(self, number: int, data: int) -> int:
        kernel = self.kernels[number]
        slots = kernel.unpack_slots(_Slots.from_address(data))
        if slots[0] and slots[1] and slots[2]:
            kernel.check_grid(slots[:3])
            self.device.launch(kernel, slots, self.memory)
        return 0

    def memory(self) -> tuple[Region, ...]:
        if self.regions is None:
            self.regions = self.tensors()
        for name, address, size, _ in self.workspaces[self.described_workspaces :]:
            self.regions.append(
                Region(name.decode(), address, uint8, (size,), (1,), True, not self.host_writes)
            )
        self.described_workspaces = len(self.workspaces)
        return tuple(self.regions)

    def run(self, program: Callable[..., int], arguments: bytes) -> None:
        try:
            context = _idle_contexts.pop()
        except IndexError:
            context = _DeviceContext()
        context.call = self
        try:
            status = program(context.address, arguments)
            if status == DEVICE_FAILED:
                # ctypes swallows an interrupt that arrives before a service has begun.
                raise self.raised or KeyboardInterrupt()
            if status:
                raise context.error(status)
        finally:
            self.raised = context.call = None
            self.workspaces.clear()
            _idle_contexts.append(context)


class _DeviceContext(HostContext):
    def __init__(self) -> None:
        super().__init__()
        self.call: DeviceCall | None = None
        self.callbacks = {name: kind(self._guarded(name)) for name, kind in _SERVICES.items()}
        for name, callback in self.callbacks.items():
            setattr(self.public, name, ctypes.cast(callback, ctypes.c_void_p))

    def _guarded(self, name: str) -> Callable[..., int]:
        """No exception can pass through native code, so it waits in the call."""
        service, public = getattr(DeviceCall, name), self.public

        def callback(context: int, *arguments: Any) -> int:
            assert self.call is not None
            try:
                result: int = service(self.call, *arguments)
            except BaseException as error:
                self.call.raised = error
                return 0
            public.status = 0
            return result

        return callback


_idle_contexts: list[_DeviceContext] = []
