"""Python's side of the GPU driver binding, `host/native/drivers.c`, which serves every vendor alike."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_char, c_char_p, c_int, c_void_p
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from terrazzo.host.devices import Vendor
from terrazzo.host.runtime import last_error, library

RUNS_BINARY = 1 << 16  # the least `NativeGpu.fit` at which a GPU takes the binary, and not its assembly


class DriverError(RuntimeError):
    """The GPU driver is missing, or refused a call."""


class Driver(NamedTuple):
    """The Python-side description of one vendor's driver."""

    backend: int  # terrazzo_backend in types.h
    is_hip: bool  # whether the PyTorch that shares it has `torch.version.hip`
    dlpack_default_stream: int
    wheels: tuple[str, ...] = ()  # packages whose own copy of `library` comes before the system's
    library: str = ""
    # Whether a GPU is found only through PyTorch's stream, whose context its tensors belong to.
    borrows_stream: bool = False
    torch_stream_maker: str = "ExternalStream"  # in `torch.cuda` or `torch.xpu`, from a driver's stream


DRIVERS: dict[Vendor, Driver] = {
    "amd": Driver(2, True, 0, ("torch", "_rocm_sdk_core"), "lib/libamdhip64.so*"),
    "nvidia": Driver(1, False, 1),
    "intel": Driver(3, False, 0, borrows_stream=True, torch_stream_maker="get_stream_from_external"),
}


class DriverDescription(ctypes.Structure):
    """driver_description in drivers.h. `version` reads like "CUDA 13.0"."""

    _fields_ = (("gpu_count", c_int), ("major", c_int), ("minor", c_int), ("version", c_char * 32))


class _GpuDescription(ctypes.Structure):
    """gpu_description in drivers.h."""

    _fields_ = (("name", c_char * 256), ("chip", c_char * 256), ("units", c_int))


class _HostFunction(threading.local):
    """Whether this thread is inside a host function (`cuLaunchHostFunc`, `hipLaunchHostFunc`)."""

    is_running = False


host_function = _HostFunction()


def refuse_in_host_function() -> None:
    """Raise inside a host function, where a driver call may fail or deadlock."""
    if host_function.is_running:
        raise RuntimeError(
            "a function that a GPU's stream runs cannot use a GPU, since the driver allows no call there; "
            "queue that work after stream.call instead"
        )


def check(status: int) -> None:
    """Raise the failure of a native call that used the driver."""
    if status:
        error = last_error(status)
        raise DriverError(*error.args) if type(error) is RuntimeError else error


def _libraries_in_wheels(driver: Driver) -> Iterator[bytes]:
    for package in driver.wheels:
        with suppress(ImportError, ValueError):
            if (spec := find_spec(package)) and spec.origin:
                yield from map(bytes, sorted(Path(spec.origin).parent.glob(driver.library)))


def open_driver(driver: Driver) -> DriverDescription:
    """Load and initialise a driver, unless that has been done."""
    refuse_in_host_function()
    paths, description = [*_libraries_in_wheels(driver), None], DriverDescription()
    check(library().tzrt_describe_driver(driver.backend, (c_char_p * len(paths))(*paths), byref(description)))
    return description


class NativeGpu:
    """One GPU of a driver. Making this object makes no context on the GPU."""

    def __init__(self, driver: Driver, ordinal: int, stream: int = 0) -> None:
        self.driver, self.driver_description = driver, open_driver(driver)
        self.handle = c_void_p()
        check(library().tzrt_find_gpu(driver.backend, ordinal, c_void_p(stream), byref(self.handle)))
        description = ctypes.cast(self.handle, ctypes.POINTER(_GpuDescription)).contents
        self.name: str = description.name.decode(errors="replace")
        self.chip: str = description.chip.decode()  # as a target would be named, whether or not there is one
        self.units: int = description.units

    def fit(self, target: str, architecture: str) -> int:
        """How well a target's code suits this GPU, as `tzrt_gpu_fit` in drivers.h ranks it."""
        return int(library().tzrt_gpu_fit(self.handle, target.encode(), architecture.encode()))

    def call(self, function: str, *words: int) -> None:
        """Call a GPU_FUNCTION of drivers.c, which makes this GPU current meanwhile."""
        refuse_in_host_function()
        check(getattr(library(), f"tzrt_gpu_{function}")(self.handle, *map(c_void_p, words)))

    def fetch(self, function: str, *words: int, kind: Any = ctypes.c_uint64) -> Any:
        """Call a GPU_FUNCTION, and return what it writes through its last parameter."""
        result = kind()
        self.call(function, *words, ctypes.addressof(result))
        return result.value
