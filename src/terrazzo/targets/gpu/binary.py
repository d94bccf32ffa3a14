"""A GPU kernel's binary, built through the target's `Backend`."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import count

from terrazzo.ir.nodes import Function
from terrazzo.lang.errors import CompileError
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.target import GpuTarget, kernel_symbol


@dataclass(frozen=True)
class Binary:
    """One compiled kernel, and all that its launch needs."""

    code: bytes = field(repr=False)
    target: str
    symbol: str
    stages: dict[str, str] = field(repr=False, hash=False)  # the text of each of the backend's stages
    threads: int
    cluster: tuple[int, int, int]
    shared_bytes: int
    dynamic_shared_bytes: int  # the part that the launch has to ask for
    resources: Resources

    @property
    def source(self) -> str:
        """The first stage's text, as it was rendered."""
        return next(iter(self.stages.values()))

    llvm_ir = source

    @property
    def assembly(self) -> str:
        """The last stage's text, such as AMD assembly or PTX."""
        return next(reversed(self.stages.values()))

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in asdict(self).items() if name != "code"}
        return zlib.compress(json.dumps(fields).encode() + b"\n" + self.code, 1)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Binary:
        line, _, code = zlib.decompress(stored).partition(b"\n")
        fields = json.loads(line)
        fields.update(cluster=tuple(fields["cluster"]), resources=Resources(**fields["resources"]))
        return cls(code, **fields)


def kernel_symbols(kernels: Sequence[Function]) -> list[str]:
    """Give a program's kernels distinct symbols, numbering in order those that share a name."""
    plain = [kernel_symbol(kernel) for kernel in kernels]
    symbols: list[str] = []
    for name in plain:
        numbered = (f"{name}_{number}" for number in count())
        free = (each for each in numbered if each not in plain and each not in symbols)
        symbols.append(name if plain.count(name) == 1 else next(free))
    return symbols


def build(
    kernel: Function, target: GpuTarget, symbol: str | None = None, source: str | None = None
) -> Binary:
    """Compile a kernel's thread IR. A caller that has already rendered it passes the text as `source`."""
    backend, symbol = target.backend, symbol or kernel_symbol(kernel)
    backend.toolchain()  # a missing extra is named before any work is done
    source = source or backend.render(kernel, target, symbol)
    backend.check_compile_time(kernel, target, source)
    stages = backend.translate(source)
    code, resources = backend.assemble(stages)
    shared_bytes = kernel.report["shared_bytes"]
    _check_fit(kernel, target, resources, shared_bytes)
    return Binary(
        code=code,
        target=target.name,
        symbol=symbol,
        stages=stages,
        threads=kernel.threads,
        cluster=kernel.cluster,
        shared_bytes=shared_bytes,
        dynamic_shared_bytes=shared_bytes if backend.has_dynamic_shared_memory else 0,
        resources=resources,
    )


def merged_assembly(binaries: Sequence[Binary], target: GpuTarget) -> str:
    """Join the last stage of several kernels, whose symbols differ, into one file."""
    if len(binaries) == 1:
        return binaries[0].assembly
    return target.backend.merge([binary.assembly for binary in binaries])


def link(binaries: Sequence[Binary], target: GpuTarget) -> bytes:
    """Build one binary that holds all of the kernels."""
    if len(binaries) == 1:
        return binaries[0].code
    return target.backend.assemble({target.backend.stages[-1]: merged_assembly(binaries, target)})[0]


def _check_fit(kernel: Function, target: GpuTarget, resources: Resources, shared_bytes: int) -> None:
    registers = resources.vector_registers
    if registers > target.registers:
        raise CompileError(
            f"{kernel.name} takes {registers} vector registers; on {target.name} a thread can have "
            f"{target.registers}; use smaller tiles"
        )
    fit = target.occupancy(kernel.threads, resources, shared_bytes)
    if not fit.workgroups_per_unit:
        raise CompileError(
            f"{target.name} has too little room in its {fit.limited_by} for one workgroup of {kernel.name} "
            f"({kernel.threads} threads, {registers} registers each, {shared_bytes:,} bytes of shared memory)"
        )
