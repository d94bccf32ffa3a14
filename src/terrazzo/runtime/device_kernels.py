"""A program's kernels as devices get them: their launch limits, failure sites, IR and binaries."""

from __future__ import annotations

import ctypes
import json
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.host import cache
from terrazzo.host.abi import ERRORS
from terrazzo.host.runtime import Functions, default_float_mode, last_error
from terrazzo.ir.nodes import Function, Op
from terrazzo.passes import lower_kernel
from terrazzo.targets.cpu.paths import CpuTarget
from terrazzo.targets.gpu.target import GpuTarget, failure_sites

if TYPE_CHECKING:
    from terrazzo.targets.gpu.binary import Binary
    from terrazzo.targets.gpu.report import KernelReport

AnyTarget = CpuTarget | GpuTarget

_MAX_PARAMETERS = 508  # MAX_SLOTS in launch.h, less the grid and the error record
_STATUSES = {error.__name__: status for status, error in enumerate(ERRORS, 1)}


class _FailureSite(ctypes.Structure):
    """failure_site in launch.h."""

    _fields_ = (("status", c_int64), ("text", c_char_p))


class NativeKernel(ctypes.Structure):
    """gpu_kernel in launch.h."""

    _fields_ = (
        ("name", c_char_p),
        ("symbol", c_char_p),
        ("parameters", c_int32),
        ("tensor_maps", c_int32),
        ("threads", c_int64),
        ("cluster", c_int64 * 3),
        ("dynamic_shared_bytes", c_int64),
        ("failure_count", c_int64),
        ("failures", POINTER(_FailureSite)),
        ("function", c_void_p),
        ("print_log", c_void_p),
        ("private", c_void_p * 3),
    )


# host/native/launch.c
_api = Functions(
    check_grid=(c_int32, POINTER(NativeKernel), c_void_p, c_char_p, c_char_p),
    check_record=(c_int32, POINTER(NativeKernel), c_void_p),
    fail_at=(c_int32, POINTER(_FailureSite), c_char_p),
)


def _failure_site(op: Op) -> tuple[int, str]:
    """Return the status of a `fail` operation, and its message in the form that launch.h describes."""
    marks = (f"\1{var.type.dtype.kind[0]}{var.type.dtype.itemsize}" for var in op.operands)
    parts = (next(marks) if part is None else part.replace("\1", "?") for part in op.attrs["parts"])
    return _STATUSES[op.attrs["error"]], "".join(parts)


def failure_of(op: Op, values: Sequence[float]) -> Exception:
    """Return the exception that a `fail` operation raises on a CPU, given its operands' values."""
    words = b"".join(
        struct.pack("=d" if dtype.bits == 64 else "=f4x", value)
        if dtype.is_float
        else struct.pack("=Q", int(value) % (1 << 64))
        for dtype, value in zip((var.type.dtype for var in op.operands), values, strict=True)
    )
    status, text = _failure_site(op)
    return last_error(_api.fail_at(_FailureSite(status, text.encode()), words))


class Outline(NamedTuple):
    """A kernel's launch metadata, without its code. It is cached as JSON."""

    name: str
    parameters: int
    threads: int
    cluster: Sequence[int]
    variant: str
    prints: bool
    tensor_maps: int = 0

    @classmethod
    def of(cls, kernel: Function) -> Outline:
        prints = any(op.name == "print" for op in kernel.body.walk())
        return cls(
            kernel.name,
            len(kernel.body.params),
            kernel.threads,
            kernel.cluster,
            kernel.variant,
            prints,
            kernel.tensor_maps,
        )


class DeviceKernel:
    """One kernel for one target. Its IR and its binary are made when they are first asked for."""

    # In a report: the variant that is launched instead when the arguments are aligned and under 2 GiB.
    specialized: DeviceKernel | None = None

    def __init__(
        self, outline: Outline, target: AnyTarget, lower: Callable[[], Function], index_key: str | None = None
    ) -> None:
        """`index_key`, if given, stands for the kernel's source, and finds its binary without tracing."""
        self.name, self.parameters, self.threads, cluster, self.variant, self.prints, self.tensor_maps = (
            outline
        )
        self.cluster = tuple(cluster)
        self.target = target.with_workgroup(self.threads)
        self._lower, self._index_key = lower, index_key

    @classmethod
    def of(cls, kernel: Function, target: AnyTarget) -> DeviceKernel:
        """Wrap a kernel's tile IR."""
        return cls(Outline.of(kernel), target, partial(lower_kernel, kernel, target))

    @cached_property
    @default_float_mode()
    def function(self) -> Function:
        """The kernel's thread IR."""
        return self._lower()

    @property
    def shared_bytes(self) -> int:
        return self.function.report.get("shared_bytes", 0)

    @cached_property
    def failures(self) -> list[tuple[int, str]]:
        """The status and the message of each place where the kernel can fail."""
        key = self._index_key and cache.key_of(self._index_key, "failures")
        if known := key and cache.read("index", key):
            return [(status, text) for status, text in json.loads(known)]
        sites = [_failure_site(op) for op in failure_sites(self.function)]
        if key:
            cache.write("index", key, json.dumps(sites).encode())
        return sites

    @cached_property
    @default_float_mode()
    def binary(self) -> Binary:
        """The kernel's binary: found by its index key, or else by its rendered text, or else built."""
        from terrazzo.targets.gpu.binary import Binary, build

        if not isinstance(self.target, GpuTarget):
            raise ValueError(f"target is {self.target.name}; only a GPU's kernels have binaries of their own")
        tools = (self.target.name, self.target.backend.toolchain(), cache.package_key())
        index_key = self._index_key and cache.key_of(self._index_key, tools)
        known = index_key and cache.read("index", index_key)
        stored = known and cache.read("objects", known.decode())
        if not stored:
            text = self.target.backend.render(self.function, self.target)
            key = cache.key_of(text, self.threads, self.cluster, self.shared_bytes, tools)
            stored = cache.read("objects", key)
            if stored is None:
                stored = build(self.function, self.target, source=text).to_bytes()
                cache.write("objects", key, stored)
            if index_key:
                cache.write("index", index_key, key.encode())
        return Binary.from_bytes(stored)

    @cached_property
    def report(self) -> KernelReport:
        """The kernel's registers, shared memory, occupancy, main loop and hot path."""
        from terrazzo.targets.gpu.report import KernelReport

        binary = self.binary
        assert isinstance(self.target, GpuTarget)
        return KernelReport.of(binary, self.target, self.function)

    @cached_property
    def native(self) -> NativeKernel:
        """The kernel as the native runtime sees it, short of what only its thread IR and its binary say."""
        return NativeKernel(
            self.name.encode(), None, self.parameters, self.tensor_maps, self.threads, self.cluster
        )

    @cached_property
    def _native_failures(self) -> ctypes.Array[_FailureSite]:
        listed = [_FailureSite(status, text.encode()) for status, text in self.failures]
        return (_FailureSite * len(listed))(*listed)

    def add_failures(self, native: NativeKernel) -> None:
        """Tell the native runtime how to read the kernel's error record."""
        native.failures, native.failure_count = self._native_failures, len(self._native_failures)

    def check_parameters(self) -> None:
        """Raise unless a driver can take the kernel's arguments."""
        if self.parameters > _MAX_PARAMETERS:
            raise ValueError(
                f"the arguments of {self.name} take {self.parameters} words; "
                f"on a GPU they should take at most {_MAX_PARAMETERS}"
            )

    def check_grid(self, address: int) -> None:
        """Raise unless the target can launch the grid whose three sizes are at this address."""
        if self.target.is_gpu:
            limits = struct.pack("=3Q", *self.target.backend.max_grid(self.threads))
            if status := _api.check_grid(self.native, address, self.target.name.encode(), limits):
                raise last_error(status)

    def check_error_record(self, address: int) -> None:
        """Raise the failure that a launch left in the error record at this address, if there is one."""
        if c_int64.from_address(address).value:
            self.add_failures(self.native)
            raise last_error(_api.check_record(self.native, address))

    def __repr__(self) -> str:
        return f"<kernel {self.name} for {self.target.name}>"
