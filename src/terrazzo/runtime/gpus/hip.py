"""AMD's HIP runtime, through ctypes. The declarations follow hip_runtime_api.h of ROCm 6 and 7."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import byref, c_char, c_char_p, c_int, c_size_t, c_uint, c_void_p
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from terrazzo.interrupts import safe_contextmanager
from terrazzo.runtime.gpus.driver import Description, DriverError, refusal
from terrazzo.targets.gpu.binary import Binary

_LIBRARY = "libamdhip64.so"
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING, _MEMCPY_DEFAULT = 0x1, 0x2, 4
_CAPTURE_MODE_RELAXED = 2
_HOST_MALLOC_MAPPED, _HOST_MALLOC_COHERENT = 0x2, 0x40000000
_ATTRIBUTE_CLUSTER_DIMENSION = 4  # newer than ROCm 7.1

_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "hipInit": (c_uint,),
    "hipRuntimeGetVersion": (c_void_p,),
    "hipGetLastError": (),
    "hipGetErrorString": (c_int,),
    "hipGetDeviceCount": (c_void_p,),
    "hipGetDevicePropertiesR0600": (c_void_p, c_int),
    "hipGetDevice": (c_void_p,),
    "hipSetDevice": (c_int,),
    "hipThreadExchangeStreamCaptureMode": (c_void_p,),
    "hipModuleLoadData": (c_void_p, c_char_p),
    "hipModuleGetFunction": (c_void_p, c_void_p, c_char_p),
    "hipModuleLaunchKernel": (c_void_p, *(c_uint,) * 7, c_void_p, c_void_p, c_void_p),
    "hipMallocAsync": (c_void_p, c_size_t, c_void_p),
    "hipFreeAsync": (c_void_p, c_void_p),
    "hipHostMalloc": (c_void_p, c_size_t, c_uint),
    "hipHostGetDevicePointer": (c_void_p, c_void_p, c_uint),
    "hipHostFree": (c_void_p,),
    "hipDeviceSynchronize": (),
    "hipStreamCreateWithFlags": (c_void_p, c_uint),
    "hipStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "hipEventCreateWithFlags": (c_void_p, c_uint),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipEventQuery": (c_void_p,),
    "hipEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "hipMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "hipLaunchHostFunc": (c_void_p, c_void_p, c_void_p),
    "hipStreamBeginCapture": (c_void_p, c_int),
    "hipStreamIsCapturing": (c_void_p, c_void_p),
    "hipStreamEndCapture": (c_void_p, c_void_p),
    "hipGraphInstantiateWithFlags": (c_void_p, c_void_p, ctypes.c_ulonglong),
    "hipGraphLaunch": (c_void_p, c_void_p),
    "hipGraphDestroy": (c_void_p,),
    "hipGraphExecDestroy": (c_void_p,),
}


class _Properties(ctypes.Structure):
    """hipDeviceProp_tR0600, whose layout its name fixes: 1,472 bytes."""

    _fields_ = (
        ("name", c_char * 388),
        ("units", c_int),
        ("_to_772", c_char * 380),
        ("launches_clusters", c_int),
        ("_to_1160", c_char * 384),
        ("architecture", c_char * 256),
        ("_to_1472", ctypes.c_uint64 * 7),
    )


class _ClusterAttribute(ctypes.Structure):
    """hipLaunchAttribute, with the first words of its 64-byte union."""

    _fields_ = (("id", c_int), ("_padding", c_int), ("sizes", c_uint * 3), ("_rest", c_uint * 13))


class _LaunchConfiguration(ctypes.Structure):
    """HIP_LAUNCH_CONFIG."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("workgroup", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_ClusterAttribute)),
        ("attribute_count", c_uint),
    )


def _candidates() -> Iterator[str]:
    """The copy that is loaded comes first: streams and memory mean nothing to another."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            path = line.split(maxsplit=5)[-1]
            if os.path.basename(path).startswith(_LIBRARY):
                yield path
                return
    for package in ("torch", "_rocm_sdk_core"):
        with suppress(ImportError, ValueError):
            if (spec := find_spec(package)) and spec.origin:
                yield from map(str, sorted(Path(spec.origin).parent.glob(f"lib/{_LIBRARY}*")))
    yield os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", _LIBRARY)
    yield from (_LIBRARY, f"{_LIBRARY}.7", f"{_LIBRARY}.6")


def _open_library() -> ctypes.CDLL:
    for path in _candidates():
        with suppress(OSError):
            return ctypes.CDLL(path)
    raise DriverError(f"{_LIBRARY} cannot be loaded; install ROCm 6 or later, or PyTorch for ROCm")


class HipDriver:
    def __init__(self) -> None:
        self.api = _open_library()
        for name, parameters in _PARAMETERS.items():
            if not hasattr(self.api, name):
                raise DriverError(f"{self.api._name} has no {name}; it should be from ROCm 6 or later")
            getattr(self.api, name).argtypes = parameters
        self.api.hipGetErrorString.restype = c_char_p
        self.call("hipInit", 0)

    def check(self, call: str, status: int) -> None:
        if status:
            self.api.hipGetLastError()  # clears it, or PyTorch would take it for its own
            text = (self.api.hipGetErrorString(status) or b"unknown error").decode(errors="replace")
            raise refusal(call, f"{text} (HIP error {status})", status == _OUT_OF_MEMORY)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.api, name)(*arguments):
            self.check(name, status)

    def fetch(self, kind: Any, name: str, *arguments: Any) -> int:
        """What the call writes through its first parameter."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def version(self) -> str:
        number = self.fetch(c_int, "hipRuntimeGetVersion")
        return f"HIP {number // 10_000_000}.{number // 100_000 % 100}"

    def count(self) -> int:
        return self.fetch(c_int, "hipGetDeviceCount")

    def _properties(self, ordinal: int) -> _Properties:
        properties = _Properties()
        self.call("hipGetDevicePropertiesR0600", byref(properties), ordinal)
        return properties

    def describe(self, ordinal: int) -> Description:
        properties = self._properties(ordinal)
        chip = properties.architecture.decode().partition(":")[0]  # "gfx942:sramecc+:xnack-"
        return Description(properties.name.decode(errors="replace"), chip, properties.units)

    def enter(self, ordinal: int) -> int | None:
        previous = self.fetch(c_int, "hipGetDevice")
        if previous == ordinal:
            return None
        self.call("hipSetDevice", ordinal)
        return previous

    def leave(self, previous: int | None) -> None:
        if previous is not None:
            self.call("hipSetDevice", previous)

    @safe_contextmanager
    def outside_capture(self) -> Iterator[None]:
        mode = c_int(_CAPTURE_MODE_RELAXED)
        self.call("hipThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self.call("hipThreadExchangeStreamCaptureMode", byref(mode))

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self.call("hipStreamIsCapturing", stream, byref(status))
        return bool(status.value)

    def load(self, binary: Binary) -> int:
        if binary.cluster != (1, 1, 1):
            # An older runtime would ignore the attribute, and the workgroups would wait for ever.
            is_offered = self._properties(self.fetch(c_int, "hipGetDevice")).launches_clusters
            if not (is_offered and hasattr(self.api, "hipDrvLaunchKernelEx")):
                raise DriverError(
                    f"{binary.symbol} has clusters of {binary.cluster}, which this HIP runtime cannot launch "
                    "on this GPU; install a newer ROCm"
                )
            self.api.hipDrvLaunchKernelEx.argtypes = (c_void_p,) * 4
        module = self.fetch(c_void_p, "hipModuleLoadData", binary.code)
        return self.fetch(c_void_p, "hipModuleGetFunction", module, binary.symbol.encode())

    def launch(self, function: int, binary: Binary, grid: Sequence[int], stream: int, pointers: int) -> None:
        threads, shared_bytes = binary.threads, binary.dynamic_shared_bytes
        if binary.cluster == (1, 1, 1):
            status = self.api.hipModuleLaunchKernel(
                function, *grid, threads, 1, 1, shared_bytes, stream, pointers, None
            )
        else:
            cluster = ctypes.pointer(_ClusterAttribute(_ATTRIBUTE_CLUSTER_DIMENSION, 0, binary.cluster))
            configuration = _LaunchConfiguration(grid, (threads, 1, 1), shared_bytes, stream, cluster, 1)
            status = self.api.hipDrvLaunchKernelEx(byref(configuration), function, pointers, None)
        if status:
            self.check(f"the launch of {binary.symbol}", status)

    def allocate(self, size: int, stream: int) -> int:
        return self.fetch(c_void_p, "hipMallocAsync", size, stream)

    def free(self, address: int, stream: int) -> None:
        self.call("hipFreeAsync", address, stream)

    def allocate_mapped(self, size: int) -> tuple[int, int]:
        host = self.fetch(c_void_p, "hipHostMalloc", size, _HOST_MALLOC_MAPPED | _HOST_MALLOC_COHERENT)
        return host, self.fetch(c_void_p, "hipHostGetDevicePointer", host, 0)

    def synchronize(self) -> None:
        self.call("hipDeviceSynchronize")

    def free_mapped(self, host_address: int) -> None:
        self.call("hipHostFree", host_address)

    def create_stream(self) -> int:
        return self.fetch(c_void_p, "hipStreamCreateWithFlags", _STREAM_NON_BLOCKING)

    def create_event(self, is_timed: bool) -> int:
        return self.fetch(c_void_p, "hipEventCreateWithFlags", 0 if is_timed else _EVENT_DISABLE_TIMING)

    def record(self, event: int, stream: int) -> None:
        self.call("hipEventRecord", event, stream)

    def wait_for_event(self, stream: int, event: int) -> None:
        self.call("hipStreamWaitEvent", stream, event, 0)

    def has_happened(self, event: int) -> bool:
        status = self.api.hipEventQuery(event)
        if status == _NOT_READY:
            self.api.hipGetLastError()
            return False
        self.check("hipEventQuery", status)
        return True

    def milliseconds_between(self, first: int, second: int) -> float:
        return self.fetch(ctypes.c_float, "hipEventElapsedTime", first, second)

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self.call("hipMemcpyAsync", to, source, size, _MEMCPY_DEFAULT, stream)

    def call_on_host(self, function: int, data: int, stream: int) -> None:
        self.call("hipLaunchHostFunc", stream, function, data)

    def begin_capture(self, stream: int) -> None:
        self.call("hipStreamBeginCapture", stream, _CAPTURE_MODE_RELAXED)

    def end_capture(self, stream: int) -> int:
        graph = c_void_p()
        self.call("hipStreamEndCapture", stream, byref(graph))
        try:
            return self.fetch(c_void_p, "hipGraphInstantiateWithFlags", graph, 0)
        finally:
            self.call("hipGraphDestroy", graph)

    def launch_graph(self, graph: int, stream: int) -> None:
        self.call("hipGraphLaunch", graph, stream)

    def destroy_graph(self, graph: int) -> None:
        self.call("hipGraphExecDestroy", graph)
