"""A program's kernels, as devices get them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.host.failures import Failure
from terrazzo.ir.nodes import Function
from terrazzo.runtime.jit import cache
from terrazzo.runtime.jit.float_mode import default_float_mode
from terrazzo.targets.cpu.paths import CpuTarget
from terrazzo.targets.gpu.emitter import failure_sites
from terrazzo.targets.gpu.target import GpuTarget

if TYPE_CHECKING:
    from terrazzo.targets.gpu.binary import Binary
    from terrazzo.targets.gpu.report import KernelReport

AnyTarget = CpuTarget | GpuTarget

# The most workgroups along each axis. AMD's dispatch also counts the threads along the first in 32 bits.
_MAX_GRID = ((1 << 31) - 1, 65535, 65535)
_MAX_THREADS_ACROSS = {"amd": (1 << 32) - 1, "nvidia": 1 << 63}


class Outline(NamedTuple):
    """All that a launch needs of a kernel but its code. It survives a trip through JSON."""

    name: str
    parameters: int
    threads: int
    cluster: Sequence[int]
    shared_bytes: int
    failures: Sequence[Failure]

    @classmethod
    def of(cls, kernel: Function) -> Outline:
        failures = [Failure.of(op) for op in failure_sites(kernel)]
        shared_bytes = kernel.report.get("shared_bytes", 0)
        return cls(
            kernel.name, len(kernel.body.params), kernel.threads, kernel.cluster, shared_bytes, failures
        )


class DeviceKernel:
    """One kernel for one target. Its IR and its binary are made when they are first asked for."""

    def __init__(
        self, outline: Outline, target: AnyTarget, lower: Callable[[], Function], index_key: str | None = None
    ) -> None:
        """`index_key`, if given, stands for the kernel's source, and finds its binary without tracing."""
        self.name, self.parameters, self.threads, cluster, self.shared_bytes, self._failures = outline
        self.cluster = tuple(cluster)
        self.target = target.with_workgroup(self.threads)
        self.can_fail = bool(self._failures)
        # From and to memory: the grid's sizes and the arguments; to it, the error record's address too.
        self.unpack_slots = struct.Struct(f"={3 + self.parameters}Q").unpack_from
        self.pack_slots = struct.Struct(f"={4 + self.parameters}Q").pack_into
        self._lower, self._index_key = lower, index_key
        self._max_grid = (1 << 63,) * 3
        if isinstance(target, GpuTarget):
            across = min(_MAX_GRID[0], _MAX_THREADS_ACROSS[target.vendor] // self.threads)
            self._max_grid = (across, *_MAX_GRID[1:])

    @cached_property
    def function(self) -> Function:
        """Its thread IR."""
        return self._lower()

    @cached_property
    @default_float_mode()
    def binary(self) -> Binary:
        from terrazzo.targets.gpu.binary import Binary, build, toolchain_key
        from terrazzo.targets.gpu.lowering import emit_kernel

        if not isinstance(self.target, GpuTarget):
            raise ValueError(f"target is {self.target.name}; only a GPU's kernels have binaries of their own")
        tools = (self.target.name, toolchain_key(self.target), cache.package_key())
        shortcut = self._index_key and cache.key_of(self._index_key, tools)
        known = shortcut and cache.read("index", shortcut)
        stored = known and cache.read("objects", known.decode())
        if not stored:
            text = emit_kernel(self.function, self.target)
            key = cache.key_of(text, self.threads, self.cluster, self.shared_bytes, tools)
            stored = cache.read("objects", key)
            if stored is None:
                stored = build(self.function, self.target, llvm_ir=text).to_bytes()
                cache.write("objects", key, stored)
            if shortcut:
                cache.write("index", shortcut, key.encode())
        return Binary.from_bytes(stored)

    @cached_property
    def report(self) -> KernelReport:
        """Its registers, shared memory, occupancy and main loop."""
        from terrazzo.targets.gpu.report import KernelReport

        binary = self.binary
        assert isinstance(self.target, GpuTarget)
        return KernelReport.of(binary, self.target, self.function.report["conversions"])

    def check_grid(self, grid: Sequence[int]) -> None:
        if max(grid) <= _MAX_GRID[-1] and self.cluster == (1, 1, 1):
            return
        for axis, (size, limit, cluster) in enumerate(zip(grid, self._max_grid, self.cluster, strict=True)):
            if size > limit or size % cluster:
                wanted = f"at most {limit:,}" if size > limit else f"a multiple of its cluster's, {cluster}"
                raise ValueError(
                    f"the grid of {self.name} has size {size:,} along axis {axis}; "
                    f"on {self.target.name} it should be {wanted}"
                )

    def error(self, record: Sequence[int]) -> Exception:
        """What the words of an error record say, if the first is not zero."""
        if not 1 <= record[0] <= len(self._failures):
            return RuntimeError(f"{self.name} overwrote its error record; run it under tz.simulate")
        return Failure(*self._failures[record[0] - 1]).with_words(record[1:])

    def __repr__(self) -> str:
        return f"<kernel {self.name} for {self.target.name}>"
