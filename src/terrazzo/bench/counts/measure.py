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
from terrazzo.runtime.devices import HostDevice, Launch, use_device
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.binary import Binary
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


def _spills(resources: Resources) -> int:
    return resources.spilled_registers + resources.spilled_scalar_registers


class _Builder(HostDevice):
    """A device that builds the binary of the kernel that is launched, and runs nothing."""

    binary: Binary

    def run(self, launch: Launch) -> None:
        self.binary = launch.kernel.binary


def count_ours(case: Case, kernel: Any, target: GpuTarget) -> Count:
    """Measure a kernel that has not been launched yet. Its time includes the host code that launches it."""
    problem = case.problem()
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TERRAZZO_CACHE=cache),
        use_device(_Builder(target)) as builder,
    ):
        start = time.perf_counter()
        kernel[problem.grid](*problem.ours)
        seconds = time.perf_counter() - start
    binary, instructions, error = builder.binary, None, None
    if can_emulate(target):
        with tz.emulate(target.name) as emulator:
            kernel[problem.grid](*problem.ours)
        instructions, error = emulator.instructions, problem.error()
    hazards, used = check_hazards(binary.code, target), binary.resources
    sizes = _spills(used), used.vector_registers, binary.threads, binary.shared_bytes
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
    sizes = _spills(used), used.vector_registers, binary.threads, binary.shared_bytes
    return Count(instructions, error, *sizes, binary.seconds, None, binary.assembly)
