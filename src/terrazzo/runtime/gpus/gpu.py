"""One GPU, and one call of a program on it."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from terrazzo.host.failures import raise_first
from terrazzo.host.places import Place
from terrazzo.host.regions import Region
from terrazzo.host.scopes import current_scope
from terrazzo.interrupts import safe_contextmanager
from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.runtime.gpus.driver import Driver, DriverError, host_function, refuse_in_host_function
from terrazzo.runtime.gpus.error_records import ErrorRecords
from terrazzo.targets.gpu.binary import Binary
from terrazzo.targets.gpu.chips import CHIPS

DEFAULT_STREAM = 0
_NOWHERE = 256  # the address of no bytes: aligned, and not the null of a failed allocation
MAX_SLOTS = 512  # every driver takes 4 KiB of parameters


class _Parameters(threading.local):
    """A driver has copied them by the time that a launch returns, so each thread needs one set."""

    def __init__(self) -> None:
        self.slots = (ctypes.c_uint64 * MAX_SLOTS)()
        first = ctypes.addressof(self.slots)
        self.pointers = (ctypes.c_void_p * MAX_SLOTS)(*range(first, first + 8 * MAX_SLOTS, 8))
        self.address = ctypes.addressof(self.pointers)


_parameters = _Parameters()


class Allocation:
    """Memory from the driver's stream-ordered pool. It goes back when this object does."""

    def __init__(self, gpu: Gpu, size: int, stream: int, freed_on: int) -> None:
        with gpu.current():
            self.address = gpu.driver.allocate(size, stream)
        gpu.finalize(self, partial(gpu.driver.free, self.address, freed_on))


class Gpu:
    def __init__(self, place: Place, driver: Driver) -> None:
        self.place, self.driver = place, driver
        name, chip, self.units = driver.describe(place.ordinal)
        if chip not in CHIPS:
            raise ValueError(f"{place} is {name} ({chip}); Terrazzo compiles for {', '.join(CHIPS)}")
        self.target = CHIPS[chip]
        # For each kernel: its function, its binary, and the address of its error record.
        self.loaded: dict[DeviceKernel, tuple[Any, Binary, int]] = {}
        self.records = ErrorRecords(driver)
        self._lock = threading.RLock()
        self._torch: Any = None
        self._is_building_graph = False
        self._deferred: list[Callable[[], object]] = []

    def enter(self) -> Any:
        """Make this the current GPU, as every driver call needs. Return what `driver.leave` takes."""
        refuse_in_host_function()
        return self.driver.enter(self.place.ordinal)

    @safe_contextmanager
    def current(self) -> Iterator[None]:
        previous = self.enter()
        try:
            yield
        finally:
            self.driver.leave(previous)

    def is_captured_by_torch(self) -> bool:
        """Whether PyTorch's current stream is being captured, as inside `torch.cuda.graph`."""
        if (stream := self.library_stream()) == DEFAULT_STREAM:  # which no one can capture
            return False
        with suppress(DriverError), self.current():  # a broken context is for the next call to report
            return self.driver.is_capturing(stream)
        return False

    def refuse_in_capture(self, what: str) -> None:
        """Raise, before a driver call can invalidate the capture, inside `torch.cuda.graph`."""
        refuse_in_host_function()
        if self.is_captured_by_torch():
            raise RuntimeError(
                f"{what} is not possible while torch.cuda.graph captures on {self.place}; "
                "a capture can hold plain calls, and tz.copy within the GPU"
            )

    @safe_contextmanager
    def building_graph(self) -> Iterator[None]:
        """Keep other threads and finalisers from synchronising the GPU, which invalidates our capture."""
        self.refuse_in_capture("recording a tz.Graph")
        with self._lock, self.current():
            try:
                self._is_building_graph = True
                yield
            finally:
                self._is_building_graph = False

    def finalize(self, owner: object, release: Callable[[], object]) -> None:
        """Call `release`, with this GPU current, once `owner` is gone and the driver may be called."""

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
        # A broken context is for the next call to report.
        with suppress(DriverError, IndexError), self.current(), self.driver.outside_capture():
            while True:
                self._deferred.pop()()

    def synchronize(self) -> None:
        """Wait for all of this GPU's streams."""
        self.refuse_in_capture("waiting for the GPU")
        with self._lock, self.current():
            self.driver.synchronize()

    def torch(self) -> Any:
        """PyTorch, once it has begun to use this vendor's GPUs. Its streams and its memory are then ours."""
        if self._torch is None and hasattr(torch := sys.modules.get("torch"), "cuda"):
            assert torch is not None
            if torch.cuda.is_initialized() and bool(torch.version.hip) == (self.place.vendor == "amd"):
                self._torch = torch
        return self._torch

    def stream(self) -> int:
        """The caller's current stream."""
        if queue := self._current_queue():
            return int(queue.handle)
        return self.library_stream()

    def _current_queue(self) -> Any:
        queue = current_scope.get().queue
        return queue if queue is not None and queue.place == self.place else None

    def library_stream(self) -> int:
        torch = self._torch or self.torch()
        # What torch.compile's own launches use: `torch.cuda.current_stream` builds a Python object.
        return torch._C._cuda_getCurrentRawStream(self.place.ordinal) if torch else DEFAULT_STREAM

    def allocate(self, size: int, is_kept: bool = False) -> tuple[int, object]:
        """An address and its owner, which may be dropped while the current stream still uses the memory.

        What `is_kept` beyond a call may be used outside that stream later, so it is not freed in its order.
        """
        if not size:
            return _NOWHERE, None
        if torch := self._torch or self.torch():  # its allocator also keeps a captured graph's memory apart
            tensor = torch.empty(size, dtype=torch.uint8, device=f"cuda:{self.place.ordinal}")
            return tensor.data_ptr(), tensor
        self.run_deferred()
        stream = self.stream()
        allocation = Allocation(self, size, stream, DEFAULT_STREAM if is_kept else stream)
        if is_kept and (queue := self._current_queue()):
            queue.keep(allocation)
        return allocation.address, allocation

    def load(self, kernel: DeviceKernel) -> tuple[Any, Binary, int]:
        if kernel.parameters + 4 > MAX_SLOTS:
            raise ValueError(
                f"the arguments of {kernel.name} take {kernel.parameters} words; "
                f"on a GPU they should take at most {MAX_SLOTS - 4}"
            )
        binary = kernel.binary
        with self._lock, self.driver.outside_capture():
            if kernel not in self.loaded:
                function = self.driver.load(binary)
                self.loaded[kernel] = function, binary, self.records.add(kernel) if kernel.can_fail else 0
            return self.loaded[kernel]

    def launch(self, kernel: DeviceKernel, slots: tuple[int, ...], stream: int) -> None:
        function, binary, record = self.loaded.get(kernel) or self.load(kernel)
        kernel.pack_slots(_parameters.slots, 0, *slots, record)
        self.driver.launch(function, binary, slots[:3], stream, _parameters.address)

    def raise_earlier_failures(self) -> None:
        if self.records.any_failed() and not self.is_captured_by_torch():
            raise_first(self.wait())

    def wait(self) -> list[Exception]:
        """Waits for all of its streams, and gives the failures that have not been raised yet."""
        refuse_in_host_function()  # before the lock, whose holder may be waiting for that function
        self.run_deferred()
        broken: list[Exception] = []
        with self._lock:
            try:
                self.synchronize()
            except DriverError as error:
                broken.append(error)
            failures = self.records.take()
        for kernel, failure in failures:
            failure.add_note(f"This comes from an earlier launch of {kernel.name} on {self.place}.")
        return [*(failure for _, failure in failures), *broken]


class GpuCall:
    """The device for one call. While it is entered, the GPU is current."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.target = gpu, gpu.target

    def __enter__(self) -> GpuCall:
        gpu = self.gpu
        gpu.raise_earlier_failures()
        self.stream = gpu.stream()
        self.previous = gpu.enter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.gpu.driver.leave(self.previous)

    def allocate(self, size: int) -> tuple[int, object]:
        return self.gpu.allocate(size)

    def workers(self) -> int:
        return self.gpu.units

    def launch(
        self, kernel: DeviceKernel, slots: tuple[int, ...], memory: Callable[[], tuple[Region, ...]]
    ) -> None:
        self.gpu.launch(kernel, slots, self.stream)
