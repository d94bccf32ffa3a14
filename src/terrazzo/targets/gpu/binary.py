"""From a kernel's thread IR to a binary that a driver loads: a code object, or a cubin."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Protocol

import llvmlite

from terrazzo.ir.nodes import Function
from terrazzo.lang.core.errors import CompileError
from terrazzo.targets.amd import toolchain as amd
from terrazzo.targets.gpu.lowering import emit_kernel, kernel_symbol
from terrazzo.targets.gpu.resources import Resources, occupancy
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.llvm import codegen
from terrazzo.targets.nvidia import toolchain as nvidia


class Toolchain(Protocol):
    """A vendor's steps from LLVM text to a binary."""

    def version(self) -> str: ...
    def generate(self, llvm_ir: str, target: GpuTarget) -> str: ...
    def assemble(self, assembly: str, target: GpuTarget) -> tuple[bytes, Resources]: ...
    def merge(self, assemblies: Sequence[str]) -> str: ...


_TOOLCHAINS: dict[str, Toolchain] = {"amd": amd, "nvidia": nvidia}
_MAX_SPILLED_REGISTERS_BY_BRANCHES = 500_000


@dataclass(frozen=True)
class Binary:
    """One kernel, and all that its launch needs. `gpu.emitter` describes its parameters."""

    code: bytes = field(repr=False)
    target: str
    symbol: str
    llvm_ir: str = field(repr=False)  # as emitted, before LLVM's own passes
    assembly: str = field(repr=False)  # for NVIDIA, PTX
    threads: int
    cluster: tuple[int, int, int]
    shared_bytes: int
    dynamic_shared_bytes: int  # the part that the launch has to ask for
    resources: Resources

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in asdict(self).items() if name != "code"}
        return zlib.compress(json.dumps(fields).encode() + b"\n" + self.code, 1)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Binary:
        line, _, code = zlib.decompress(stored).partition(b"\n")
        fields = json.loads(line)
        fields.update(cluster=tuple(fields["cluster"]), resources=Resources(**fields["resources"]))
        return cls(code, **fields)


def toolchain_key(target: GpuTarget) -> str:
    """The versions of the tools. With the LLVM text and Terrazzo's own version, they decide every byte."""
    return f"llvmlite {llvmlite.__version__}, {_TOOLCHAINS[target.vendor].version()}"


def build(
    kernel: Function, target: GpuTarget, symbol: str | None = None, llvm_ir: str | None = None
) -> Binary:
    """A caller that already has `emit_kernel(kernel, target, symbol)` passes it as `llvm_ir`."""
    toolchain, symbol = _TOOLCHAINS[target.vendor], symbol or kernel_symbol(kernel)
    toolchain.version()  # a missing extra is named before any work is done
    llvm_ir = llvm_ir or emit_kernel(kernel, target, symbol)
    _check_allocation_work(kernel, target, llvm_ir)
    assembly = toolchain.generate(llvm_ir, target)
    code, resources = toolchain.assemble(assembly, target)
    shared_bytes = kernel.report["shared_bytes"]
    _check_fit(kernel, target, resources, shared_bytes)
    return Binary(
        code=code,
        target=target.name,
        symbol=symbol,
        llvm_ir=llvm_ir,
        assembly=assembly,
        threads=kernel.threads,
        cluster=kernel.cluster,
        shared_bytes=shared_bytes,
        dynamic_shared_bytes=shared_bytes if target.vendor == "nvidia" else 0,
        resources=resources,
    )


def merged_assembly(binaries: Sequence[Binary], target: GpuTarget) -> str:
    """The assembly of several kernels, whose symbols differ, as one file."""
    if len(binaries) == 1:
        return binaries[0].assembly
    return _TOOLCHAINS[target.vendor].merge([binary.assembly for binary in binaries])


def link(binaries: Sequence[Binary], target: GpuTarget) -> bytes:
    """One code object or cubin that holds all the kernels."""
    if len(binaries) == 1:
        return binaries[0].code
    return _TOOLCHAINS[target.vendor].assemble(merged_assembly(binaries, target), target)[0]


def _check_allocation_work(kernel: Function, target: GpuTarget, llvm_ir: str) -> None:
    """LLVM's register allocator takes minutes to spill a large tile across many branches."""
    registers, branches = kernel.report["tile_registers"], llvm_ir.count("br i1 ")
    spills = target.vendor == "amd" and registers >= target.registers
    if (
        spills
        and registers * branches > _MAX_SPILLED_REGISTERS_BY_BRANCHES
        and not codegen.is_time_limit_raised()
    ):
        raise CompileError(
            f"a tile of {kernel.name} takes {registers} registers in each thread, which has "
            f"{target.registers} on {target.name}, and spilling it across {branches:,} branches would take "
            "LLVM up to minutes; loop over smaller tiles, use more threads with tz.set_workgroup, "
            "or raise TERRAZZO_COMPILE_SECONDS"
        )


def _check_fit(kernel: Function, target: GpuTarget, resources: Resources, shared_bytes: int) -> None:
    registers = resources.vector_registers
    if registers > target.registers:
        raise CompileError(
            f"{kernel.name} takes {registers} vector registers; on {target.name} a thread can have "
            f"{target.registers}; use smaller tiles"
        )
    fit = occupancy(target, kernel.threads, resources, shared_bytes)
    if not fit.workgroups_per_unit:
        raise CompileError(
            f"{target.name} has too little room in its {fit.limited_by} for one workgroup of {kernel.name} "
            f"({kernel.threads} threads, {registers} registers each, {shared_bytes:,} bytes of shared memory)"
        )
