"""A GPU kernel's binary and its compile report, built through the target's `Backend`."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any

from terrazzo.ir.nodes import Function
from terrazzo.lang.errors import CompileError
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.assembly import InstructionMix
from terrazzo.targets.gpu.target import GpuTarget, Occupancy, kernel_symbol

_CLASS_NAMES = {"shared": "LDS", "waits": "waits and barriers"}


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


@dataclass(frozen=True)
class KernelReport:
    """The compile report of one kernel. Every figure is static: it is read from the binary."""

    symbol: str
    threads: int
    cluster: tuple[int, int, int]
    resources: Resources
    shared_bytes: int
    dynamic_shared_bytes: int
    occupancy: Occupancy
    conversions: int  # between tile layouts, added by the compiler
    main_loop: InstructionMix | None

    @classmethod
    def of(cls, binary: Binary, target: GpuTarget, conversions: int) -> KernelReport:
        return cls(
            symbol=binary.symbol,
            threads=binary.threads,
            cluster=binary.cluster,
            resources=binary.resources,
            shared_bytes=binary.shared_bytes,
            dynamic_shared_bytes=binary.dynamic_shared_bytes,
            occupancy=target.occupancy(binary.threads, binary.resources, binary.shared_bytes),
            conversions=conversions,
            main_loop=target.backend.main_loop(binary.code, binary.assembly),
        )

    def as_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        if loop := self.main_loop:
            ratio = loop.per_matrix_instruction()
            del fields["main_loop"]["label"]
            fields["main_loop"].update(instructions=loop.instructions, per_matrix_instruction=ratio)
        return fields

    def __str__(self) -> str:
        used, fit = self.resources, self.occupancy
        cluster = f", in clusters of {'x'.join(map(str, self.cluster))}" if max(self.cluster) > 1 else ""
        registers = f"{used.vector_registers} vector" if used.vector_registers else "not reported"
        if used.accumulator_registers:
            registers += f" ({used.accumulator_registers} of them accumulators)"
        if used.scalar_registers is not None:
            registers += f", {used.scalar_registers} scalar"
        spilled = {"vector": used.spilled_registers, "scalar": used.spilled_scalar_registers}
        spills = ", ".join(f"{n} {kind}" for kind, n in spilled.items() if n) or "none"
        rows = {
            "Workgroup": f"{self.threads} threads{cluster}",
            "Registers": registers,
            "Spills": f"{spills}; {used.private_bytes:,} bytes of scratch memory a thread",
            "LDS": f"{self.shared_bytes:,} bytes" + (", dynamic" if self.dynamic_shared_bytes else ""),
            "Occupancy": f"waves a SIMD: {fit.waves_per_simd:g}, limited by {fit.limited_by}",
            "Conversions": f"{self.conversions} between tile layouts",
            **_loop_rows(self.main_loop),
        }
        return "\n".join([self.symbol, *(f"  {name:12} {text}" for name, text in rows.items())])


def _loop_rows(loop: InstructionMix | None) -> dict[str, str]:
    if loop is None:
        return {"Main loop": "none"}
    kind, ratio = f" {loop.label}".rstrip(), loop.per_matrix_instruction()
    each = "" if ratio is None else f", {ratio:.2f} for each matrix instruction"
    counts = (f"{n} {_CLASS_NAMES.get(name, name)}" for name, n in loop.classes.items() if n)
    return {"Main loop": f"{loop.instructions}{kind} instructions{each}", "": ", ".join(counts)}
