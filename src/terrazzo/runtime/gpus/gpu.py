"""The GPUs that this process uses: their memory, their failures, and the programs that launch on them."""

from __future__ import annotations

import atexit
import ctypes
import os
import struct
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import partial
from typing import Any, cast

from terrazzo.formats.dtypes import uint8
from terrazzo.host.devices import Device
from terrazzo.host.memory import current_recycler, owner_of
from terrazzo.host.programs import Repeat
from terrazzo.host.runtime import Functions, fastcall, immortal, last_error
from terrazzo.host.scopes import PLAIN, current_scope, observers
from terrazzo.host.tensors import torch_library
from terrazzo.interrupts import safe_contextmanager
from terrazzo.runtime.device_kernels import DeviceKernel, NativeKernel
from terrazzo.runtime.gpus.driver import (
    DRIVERS,
    RUNS_BINARY,
    DriverError,
    NativeGpu,
    check,
    host_function,
    open_driver,
    refuse_in_host_function,
)
from terrazzo.runtime.print_log import show_print_log
from terrazzo.runtime.streams.queues import current_queue, raise_first
from terrazzo.targets.gpu.target import PRINT_LOG_BYTES, GpuTarget

DEFAULT_STREAM = 0
_NOTHING = nullcontext()
_NOWHERE = 256  # the address of no bytes: aligned, and not the null of a failed allocation

# host/native/launch.h
_NEEDS_CALLER = -1
_api = Functions(
    gpu_plan=(c_int64, c_void_p, c_char_p),
    gpu_load=(c_int32, c_void_p, POINTER(NativeKernel), c_char_p, c_size_t),
    gpu_run=(c_int32, c_void_p, c_char_p, c_void_p, c_void_p, c_bool),
    gpu_failed_kernel=(POINTER(NativeKernel), c_void_p),
    take_failure=(c_int32, POINTER(NativeKernel)),
)


class _Allocation:
    """Memory from the driver's stream-ordered pool, which is freed when this object is."""

    def __init__(self, gpu: Gpu, size: int, stream: int, freed_on: int) -> None:
        self.address: int = gpu.fetch("allocate", min(size, sys.maxsize), stream)
        gpu.finalize(self, partial(gpu.call, "free", self.address, freed_on))


class _Loan:
    """A `Recycler`'s block, for as long as one result or workspace uses it."""

    def __init__(self, block: tuple[int, object]) -> None:
        self.address, self._owner = block


def _fit(gpu: NativeGpu, target: GpuTarget) -> int:
    return gpu.fit(target.name, target.backend.forward_architecture())


def _best_target(gpu: NativeGpu) -> GpuTarget | None:
    """Return the GPU's own target, or else the newest whose code it runs, or None."""
    from terrazzo.targets.registry import CHIPS

    best = max(CHIPS.values(), key=partial(_fit, gpu))
    return best if _fit(gpu, best) else None


def _borrowed_stream(device: Device) -> int:
    """Start PyTorch on a GPU, and return its current stream."""
    torch: Any = sys.modules.get("torch")
    if torch is None or device.ordinal >= (module := getattr(torch, device.torch_type)).device_count():
        raise DriverError(f"{device} is reached only through PyTorch; import a build of torch that finds it")
    module.init()
    return int(getattr(torch._C, device.stream_getter)(device.ordinal))


class Gpu(NativeGpu):
    """A GPU that Terrazzo compiles for. It shares PyTorch's streams and allocator once PyTorch uses it."""

    def __init__(self, device: Device) -> None:
        from terrazzo.targets.registry import CHIPS  # their atoms take a while to build

        driver, self.stream_getter = DRIVERS[device.vendor], device.stream_getter
        super().__init__(driver, device.ordinal, _borrowed_stream(device) if driver.borrows_stream else 0)
        if (target := _best_target(self)) is None:
            raise ValueError(
                f"{device} is {self.name} ({self.chip}); Terrazzo compiles for {', '.join(CHIPS)}"
            )
        self.device, self.target = device, target
        self.loaded: dict[DeviceKernel, NativeKernel] = {}
        self._print_log = 0  # its address, once a kernel that prints is loaded
        self._lock = threading.RLock()
        self._torch: Any = None
        self._is_building_graph = False
        self._deferred: list[Callable[[], object]] = []

    # Streams and captures

    def torch(self) -> Any:
        """Return the torch module once PyTorch has begun to use this vendor's GPUs, and None before."""
        if self._torch is None and hasattr(torch := sys.modules.get("torch"), kind := self.device.torch_type):
            assert torch is not None
            if getattr(torch, kind).is_initialized() and bool(torch.version.hip) == self.driver.is_hip:
                self._torch = torch
        return self._torch

    def making_current(self, stream: int) -> AbstractContextManager[object]:
        """Make one of the driver's streams PyTorch's current stream, if PyTorch uses this GPU."""
        if (torch := self.torch()) is None:
            return _NOTHING
        module = getattr(torch, self.device.torch_type)
        theirs = getattr(module, self.driver.torch_stream_maker)(stream, device=self.device.ordinal)
        return cast(AbstractContextManager[object], module.stream(theirs))

    def _current_queue(self) -> Any:
        queue = current_queue()
        return queue if queue is not None and queue.device == self.device else None

    def stream(self) -> int:
        """Return the driver's stream behind the current `tz.Stream`, or else `library_stream()`."""
        queue = self._current_queue()
        return int(queue.handle) if queue else self.library_stream()

    def library_stream(self) -> int:
        """Return PyTorch's current stream, or without PyTorch the default stream."""
        torch = self._torch or self.torch()
        return getattr(torch._C, self.stream_getter)(self.device.ordinal) if torch else DEFAULT_STREAM

    def is_captured_by_torch(self) -> bool:
        """Whether PyTorch's current stream is being captured, as inside `torch.cuda.graph`."""
        if (stream := self.library_stream()) == DEFAULT_STREAM:  # which no one can capture
            return False
        with suppress(DriverError):  # a broken context is for the next call to report
            return bool(self.fetch("is_capturing", stream, kind=c_int))
        return False

    def refuse_in_capture(self, what: str) -> None:
        """Raise, before a driver call can invalidate the capture, inside `torch.cuda.graph`."""
        refuse_in_host_function()
        if self.is_captured_by_torch():
            raise RuntimeError(
                f"{what} is not possible while torch.{self.device.torch_type}.graph captures on "
                f"{self.device}; a capture can hold plain calls, and tz.copy within the GPU"
            )

    @safe_contextmanager
    def building_graph(self) -> Iterator[None]:
        """Keep other threads and finalisers from synchronising the GPU, which invalidates our capture."""
        self.refuse_in_capture("recording a tz.Graph")
        with self._lock:
            try:
                self._is_building_graph = True
                yield
            finally:
                self._is_building_graph = False

    # Memory

    def allocate(self, size: int, is_kept: bool = False) -> tuple[int, object]:
        """Return an address and its owner, which may be dropped while the current stream uses the memory.

        Memory that `is_kept` beyond a call may later serve another stream, so it is not freed on this one.
        """
        if not size:
            return _NOWHERE, None
        if is_kept and (recycler := current_recycler.get()) is not None and current_queue() is None:
            loan = recycler.lend(size, _Loan, self._allocate)
            return loan.address, loan
        return self._allocate(size, is_kept)

    def torch_allocator(self, size: int) -> Callable[[], Any]:
        """Return what takes so many bytes from PyTorch, which also keeps a captured graph's memory apart."""
        return torch_library().allocator((size,), uint8, self.device)

    def _allocate(self, size: int, is_kept: bool = True) -> tuple[int, object]:
        if self.torch():
            return (tensor := self.torch_allocator(size)()).data_ptr(), tensor
        self.run_deferred()
        stream = self.stream()
        allocation = _Allocation(self, size, stream, DEFAULT_STREAM if is_kept else stream)
        if is_kept and (queue := self._current_queue()):
            queue.keep(allocation)
        return allocation.address, allocation

    def free_memory(self) -> int:
        """Return the bytes that no process has allocated."""
        return int(self.fetch("free_memory"))

    def finalize(self, owner: object, release: Callable[[], object]) -> None:
        """Call `release` once `owner` is gone and the driver may be called."""

        def defer() -> None:
            self._deferred.append(release)
            self.run_deferred()

        weakref.finalize(owner, defer).atexit = False

    def run_deferred(self) -> None:
        """Run pending finalisers, unless the garbage collector has struck in a host function or a capture."""
        if not self._deferred or host_function.is_running:
            return
        if self._is_building_graph or self.is_captured_by_torch():
            return
        with suppress(DriverError, IndexError):  # a broken context is for the next call to report
            while True:
                self._deferred.pop()()

    # Kernels and their failures

    def load(self, kernel: DeviceKernel, native: NativeKernel) -> None:
        """Build a kernel's binary, or find it in the cache, and load it for good."""
        kernel.check_parameters()
        binary, version = kernel.binary, self.driver_description.version.decode()
        runs_binary = _fit(self, self.target) >= RUNS_BINARY
        as_text = self.target.backend.driver_compiles(version, runs_binary=runs_binary)
        image = binary.assembly.encode() if as_text else binary.code
        with self._lock:
            if not native.function:
                immortal((native, image))
                kernel.add_failures(native)
                native.print_log = self._made_print_log() if kernel.prints else None
                native.symbol = binary.symbol.encode()
                native.dynamic_shared_bytes = binary.dynamic_shared_bytes
                self.loaded[kernel] = native
                check(_api.gpu_load(self.handle, native, image, len(image)))

    def _made_print_log(self) -> int:
        if not self._print_log:
            self._print_log = ctypes.memset(
                self.fetch("allocate_print_log", PRINT_LOG_BYTES), 0, PRINT_LOG_BYTES
            )
        return self._print_log

    def has_printed(self) -> bool:
        """Whether a kernel has printed what has not been shown yet."""
        return bool(self._print_log and c_int64.from_address(self._print_log).value)

    @safe_contextmanager
    def showing_prints(self) -> Iterator[None]:
        """Wait for the block's launches and show what they print, unless a stream or a capture has them."""
        with self._lock:  # so that no other thread empties the log meanwhile
            try:
                yield
            finally:
                if self._print_log and current_queue() is None and not self.is_captured_by_torch():
                    self.synchronize()

    def synchronize(self) -> None:
        """Wait for all of this GPU's streams, and show what their kernels have printed."""
        self.refuse_in_capture("waiting for the GPU")
        with self._lock:
            self.call("synchronize")
            if self._print_log:
                show_print_log(self._print_log, list(self.loaded))

    def has_failed_kernel(self) -> bool:
        return bool(_api.gpu_failed_kernel(self.handle))

    def raise_earlier_failures(self) -> None:
        if self.has_failed_kernel() and not self.is_captured_by_torch():
            raise_first(self.wait())

    def wait(self) -> list[Exception]:
        """Wait for all of this GPU's streams, and return the failures that have not been raised yet."""
        refuse_in_host_function()  # before the lock, whose holder may be waiting for that function
        self.run_deferred()
        failures: list[Exception] = []
        broken: list[Exception] = []
        with self._lock:
            try:
                self.synchronize()
            except DriverError as error:
                broken.append(error)
            while kernel := _api.gpu_failed_kernel(self.handle):
                failures.append(failure := last_error(_api.take_failure(kernel)))
                name = kernel.contents.name.decode()
                failure.add_note(f"This comes from an earlier launch of {name} on {self.device}.")
        return failures + broken


class GpuProgram:
    """A program's host code and kernels on one GPU. Native code issues all the launches of a call."""

    def __init__(self, gpu: Gpu, entry: int, kernels: Sequence[DeviceKernel]) -> None:
        self.gpu, self._kernels = gpu, kernels
        self._prints = any(kernel.prints for kernel in kernels)
        self._natives = (NativeKernel * len(kernels))(*(kernel.native for kernel in kernels))
        self._program = (c_void_p * 3)(entry, gpu.handle, ctypes.addressof(self._natives))  # gpu_program

    def run(self, slots: bytes, keeps_workspace: bool = False) -> tuple[int, object]:
        """Queue a call on the current stream. Return the address of its workspace, and the owner."""
        gpu = self.gpu
        refuse_in_host_function()
        gpu.raise_earlier_failures()
        while (size := _api.gpu_plan(self._program, slots)) < 0:
            gpu.load(self._kernels[~size], self._natives[~size])
        workspace, owner = gpu.allocate(size, keeps_workspace)
        with gpu.showing_prints() if self._prints else _NOTHING:
            check(_api.gpu_run(self._program, slots, gpu.stream(), workspace, True))
        return workspace, owner_of(owner)

    def repeater(
        self, slots: bytes, address_slots: Sequence[int], masks: Sequence[int], run: Repeat
    ) -> Repeat:
        """Return the fast path of a call. It leaves all that is unusual to `run`, which does the same slowly.

        `masks` has, for each slot, the bits that are zero if it is aligned.
        """
        gpu, size = self.gpu, _api.gpu_plan(self._program, slots)
        if self._prints or size < 0:
            return run
        head, tail = struct.pack("=4Q", 0, 0, size, len(masks)), struct.pack(f"={len(masks)}Q", *masks)
        at = [0, 1, *(4 + each for each in address_slots)]  # in a repeated_call
        call = fastcall(ctypes.addressof(self._program), head + slots + tail, at, "gpu_repeat")
        scope, getter, ordinal = current_scope.get, gpu.stream_getter, gpu.device.ordinal
        allocate: Callable[[], Any] | None = None

        def repeat(addresses: tuple[int, ...], tensors: object) -> None:
            nonlocal allocate
            if observers or scope() is not PLAIN or host_function.is_running:
                return run(addresses, tensors)
            stream, workspace = DEFAULT_STREAM, None
            if (torch := gpu._torch or gpu.torch()) is not None:  # as `library_stream`, without its frame
                stream = getattr(torch._C, getter)(ordinal)
                if size:
                    workspace = (allocate := allocate or gpu.torch_allocator(size))()
            if status := call(stream, 0 if workspace is None else workspace.data_ptr(), addresses):
                run(addresses, tensors) if status == _NEEDS_CALLER else check(status)

        return repeat

    def issuer(self, slots: bytes) -> Callable[[int], None]:
        """Return `Work.issue` for a call. A graph calls it again, to capture the same launches."""
        recorded: list[tuple[int, object]] = []

        def issue(stream: int) -> None:
            if recorded:
                check(_api.gpu_run(self._program, slots, stream, recorded[0][0], False))
            elif current_scope.get().recorder is None:
                self.run(slots)
            else:
                recorded.append(self.run(slots, keeps_workspace=True))

        return issue


_lock = threading.RLock()
in_use: dict[Device, Gpu] = {}
os.register_at_fork(after_in_child=in_use.clear)  # a GPU's context does not survive a fork


def gpu_at(device: Device) -> Gpu:
    """Return a device's GPU, loading its driver on first use."""
    if device not in in_use:
        refuse_in_host_function()
        with _lock:
            if device not in in_use:
                in_use[device] = Gpu(device)
    return in_use[device]


def find_gpus() -> list[dict[str, Any]]:
    """Describe every GPU that a driver shows, without making a context on any."""
    found = []
    for vendor, driver in DRIVERS.items():
        with suppress(DriverError):
            for ordinal in range(open_driver(driver).gpu_count):
                target = _best_target(gpu := NativeGpu(driver, ordinal))
                facts = {"name": gpu.name, "chip": gpu.chip, "units": gpu.units}
                facts |= {"supported": target is not None, "target": target and target.name}
                found.append({"device": str(Device(vendor, ordinal)), **facts})
    return found


def driver_status() -> dict[str, str]:
    """Return, for each vendor, its driver's version or why the driver cannot be used."""
    found: dict[str, str] = {}
    for vendor, driver in DRIVERS.items():
        try:
            found[vendor] = open_driver(driver).version.decode()
        except DriverError as error:
            found[vendor] = str(error)
    return found


def wait_for_gpus() -> list[Exception]:
    """Wait for every GPU in use, and return their failures."""
    return [failure for gpu in list(in_use.values()) for failure in gpu.wait()]


@atexit.register
def _report_last_failures() -> None:
    try:
        raise_first(wait_for_gpus())
    except Exception as error:
        print("terrazzo: a GPU failed, and no call was left to raise it in:", file=sys.stderr)
        traceback.print_exception(error.with_traceback(None))
