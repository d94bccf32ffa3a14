"""NVIDIA's driver, through cuda-bindings."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

from terrazzo.interrupts import safe_contextmanager
from terrazzo.runtime.gpus.driver import Description, DriverError, refusal
from terrazzo.targets.gpu.binary import Binary
from terrazzo.targets.nvidia.toolchain import find_ptxas

_LIBRARY = "libcuda.so.1"
_OLDEST_DRIVER = 12  # the major version of CUDA
_NAME_BYTES = 256


class CudaDriver:
    def __init__(self) -> None:
        try:
            library = ctypes.CDLL(_LIBRARY)
        except OSError as error:
            raise DriverError(f"NVIDIA's driver cannot be loaded: {error}") from None
        # Asked directly, since cuda-bindings cannot start on a driver that is too old.
        library.cuDriverGetVersion(ctypes.byref(number := ctypes.c_int()))
        self.major, self.minor = number.value // 1000, number.value % 1000 // 10
        if self.major < _OLDEST_DRIVER:
            raise DriverError(
                f"NVIDIA's driver is for {self.version()}; it should be for CUDA {_OLDEST_DRIVER} or later"
            )
        # Before 13.5, cuda-bindings wraps a host function in a record that the first call frees,
        # so a graph's second replay crashes.
        self._launch_host_function = library.cuLaunchHostFunc
        self._launch_host_function.argtypes = (ctypes.c_void_p,) * 3
        try:
            from cuda.bindings import driver
        except ImportError:
            raise ImportError(
                'NVIDIA GPUs need the cuda extra: run pip install ".[cuda]" in the Terrazzo checkout'
            ) from None
        self.api: Any = driver
        self.contexts: dict[int, Any] = {}
        try:
            (status,) = self.api.cuInit(0)
        except RuntimeError as error:
            raise DriverError(f"NVIDIA's driver cannot be loaded: {error}") from None
        self.check("cuInit", status)

    def check(self, call: str, status: Any) -> None:
        if status:
            text = (self.api.cuGetErrorString(status)[1] or b"unknown error").decode(errors="replace")
            raise refusal(
                call, f"{text} ({status.name})", status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            )

    def call(self, name: str, *arguments: Any) -> Any:
        """The call's result, if it has one."""
        answer = getattr(self.api, name)(*arguments)
        if answer[0]:
            self.check(name, answer[0])
        return answer[-1]

    def version(self) -> str:
        return f"CUDA {self.major}.{self.minor}"

    def count(self) -> int:
        return int(self.call("cuDeviceGetCount"))

    def describe(self, ordinal: int) -> Description:
        device = self.call("cuDeviceGet", ordinal)
        attributes = self.api.CUdevice_attribute
        major, minor, units = (
            self.call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        name = self.call("cuDeviceGetName", _NAME_BYTES, device).partition(b"\0")[0]
        return Description(name.decode(errors="replace"), f"sm_{major}{minor}", units)

    def enter(self, ordinal: int) -> None:
        if ordinal not in self.contexts:
            self.contexts[ordinal] = self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", ordinal))
        self.call("cuCtxPushCurrent", self.contexts[ordinal])

    def leave(self, previous: None) -> None:
        self.call("cuCtxPopCurrent")

    @safe_contextmanager
    def outside_capture(self) -> Iterator[None]:
        relaxed = self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = self.call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            self.call("cuThreadExchangeStreamCaptureMode", previous)

    def is_capturing(self, stream: int) -> bool:
        return bool(self.call("cuStreamIsCapturing", stream))

    def load(self, binary: Binary) -> Any:
        # A cubin runs on any driver of its toolkit's major version or a later one, and holds no PTX.
        if (ptxas := find_ptxas()).version[0] > self.major:
            raise DriverError(
                f"NVIDIA's driver is for {self.version()}, and cannot load what {ptxas} builds; update the "
                f"driver, or set TERRAZZO_PTXAS to a ptxas of CUDA {self.major}"
            )
        module = self.call("cuModuleLoadData", binary.code)
        function = self.call("cuModuleGetFunction", module, binary.symbol.encode())
        if binary.dynamic_shared_bytes:  # a function may take only 48 KiB unless it has asked
            limit = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call("cuFuncSetAttribute", function, limit, binary.dynamic_shared_bytes)
        return function

    def launch(self, function: Any, binary: Binary, grid: Sequence[int], stream: int, pointers: int) -> None:
        (status,) = self.api.cuLaunchKernel(
            function, *grid, binary.threads, 1, 1, binary.dynamic_shared_bytes, stream, pointers, 0
        )
        if status:
            self.check(f"the launch of {binary.symbol}", status)

    def allocate(self, size: int, stream: int) -> int:
        return int(self.call("cuMemAllocAsync", size, stream))

    def free(self, address: int, stream: int) -> None:
        self.call("cuMemFreeAsync", address, stream)

    def allocate_mapped(self, size: int) -> tuple[int, int]:
        host = int(self.call("cuMemHostAlloc", size, self.api.CU_MEMHOSTALLOC_DEVICEMAP))
        return host, int(self.call("cuMemHostGetDevicePointer", host, 0))

    def synchronize(self) -> None:
        self.call("cuCtxSynchronize")

    def free_mapped(self, host_address: int) -> None:
        self.call("cuMemFreeHost", host_address)

    def create_stream(self) -> int:
        return int(self.call("cuStreamCreate", self.api.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def create_event(self, is_timed: bool) -> int:
        flags = self.api.CUevent_flags
        return int(
            self.call("cuEventCreate", flags.CU_EVENT_DEFAULT if is_timed else flags.CU_EVENT_DISABLE_TIMING)
        )

    def record(self, event: int, stream: int) -> None:
        self.call("cuEventRecord", event, stream)

    def wait_for_event(self, stream: int, event: int) -> None:
        self.call("cuStreamWaitEvent", stream, event, 0)

    def has_happened(self, event: int) -> bool:
        (status,) = self.api.cuEventQuery(event)
        if status == self.api.CUresult.CUDA_ERROR_NOT_READY:
            return False
        self.check("cuEventQuery", status)
        return True

    def milliseconds_between(self, first: int, second: int) -> float:
        return float(self.call("cuEventElapsedTime", first, second))

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self.call("cuMemcpyAsync", to, source, size, stream)

    def call_on_host(self, function: int, data: int, stream: int) -> None:
        if status := self._launch_host_function(stream, function, data):
            self.check("cuLaunchHostFunc", self.api.CUresult(status))

    def begin_capture(self, stream: int) -> None:
        self.call("cuStreamBeginCapture", stream, self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)

    def end_capture(self, stream: int) -> int:
        graph = self.call("cuStreamEndCapture", stream)
        try:
            return int(self.call("cuGraphInstantiate", graph, 0))
        finally:
            self.call("cuGraphDestroy", graph)

    def launch_graph(self, graph: int, stream: int) -> None:
        self.call("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: int) -> None:
        self.call("cuGraphExecDestroy", graph)
