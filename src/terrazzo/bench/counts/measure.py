"""One case on one chip, for either contender: compiled with an empty cache, then emulated and checked."""

import os
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import terrazzo as tz
from terrazzo.bench.counts.cases import Case
from terrazzo.bench.cross_compile import cross_compile
from terrazzo.runtime.device_kernels import DeviceKernel
from terrazzo.runtime.devices import HostDevice, Launch, use_device
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.verify.binaries import can_emulate, check_hazards


@dataclass(frozen=True)
class Count:
    """One binary's figures. Those that need the emulator or the checker are None on a chip without them."""

    instructions: int | None  # executed, by all waves together
    error: float | None  # relative to the float64 reference
    spills: int
    registers: int
    threads: int
    shared_bytes: int
    seconds: float  # to compile
    findings: int | None = None
    assembly: str = field(default="", repr=False)  # and so left out of JSON


class _Recorder(HostDevice):
    """A device that runs nothing, and keeps the variant of the kernel that is launched."""

    kernel: DeviceKernel

    def run(self, launch: Launch) -> None:
        self.kernel = launch.kernel


def count_ours(case: Case, kernel: Any, target: GpuTarget) -> Count:
    """Measure a kernel that has not been launched yet.

    Triton's time has no launcher in it, so ours leaves out the launcher's native code, by having a twin of
    the kernel load that first. Tracing and all else is timed.
    """
    problem = case.problem()
    with use_device(_Recorder(target)) as recorder:
        tz.kernel(kernel.python, fast_math=kernel.fast_math)[problem.grid](*problem.ours)
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, TERRAZZO_CACHE=cache):
            start = time.perf_counter()
            kernel[problem.grid](*problem.ours)
            binary, seconds = recorder.kernel.binary, time.perf_counter() - start
    instructions, error = None, None
    if can_emulate(target):
        with tz.emulate(target.name) as emulator:
            kernel[problem.grid](*problem.ours)
        instructions, error = emulator.instructions, problem.error()
    hazards, used = check_hazards(binary.code, target), binary.resources
    sizes = used.spills, used.vector_registers, binary.threads, binary.shared_bytes
    findings = None if hazards is None else len(hazards.findings)
    return Count(instructions, error, *sizes, seconds, findings, binary.assembly)


def count_triton(case: Case, target: GpuTarget, threads: int) -> Count:
    """Measure Triton's kernel with its default options, but with fewer stages if it overflows the LDS."""
    problem, waves = case.problem(), threads // target.wave_size
    binary = cross_compile(case.peer(), problem.theirs, target, num_warps=waves)
    while binary.shared_bytes > target.shared_bytes and binary.stages > 1:
        stages = binary.stages - 1
        binary = cross_compile(case.peer(), problem.theirs, target, num_warps=waves, num_stages=stages)
    instructions, error, used = None, None, binary.resources
    if can_emulate(target):
        instructions, error = binary.emulate(problem.grid, problem.theirs), problem.error()
    sizes = used.spills, used.vector_registers, binary.threads, binary.shared_bytes
    return Count(instructions, error, *sizes, binary.seconds, None, binary.assembly)
