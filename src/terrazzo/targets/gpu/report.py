"""The compile report of one GPU kernel. All its figures are static: they are read from the binary."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from terrazzo.targets.gpu import dialects
from terrazzo.targets.gpu.binary import Binary
from terrazzo.targets.gpu.instruction_mix import InstructionMix, main_loop
from terrazzo.targets.gpu.resources import Occupancy, Resources, occupancy
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.nvidia.sass import disassemble

_CLASS_NAMES = {"shared": "LDS", "waits": "waits and barriers"}


def main_loop_of(code: bytes, assembly: str, target: GpuTarget) -> InstructionMix | None:
    """For NVIDIA, in the machine code if there is a disassembler, and else in the PTX."""
    if target.vendor == "amd":
        return main_loop(assembly, dialects.AMD)
    sass = disassemble(code)
    return main_loop(sass, dialects.SASS) if sass else main_loop(assembly, dialects.PTX)


@dataclass(frozen=True)
class KernelReport:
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
            occupancy=occupancy(target, binary.threads, binary.resources, binary.shared_bytes),
            conversions=conversions,
            main_loop=main_loop_of(binary.code, binary.assembly, target),
        )

    def as_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        if loop := self.main_loop:
            ratio = loop.per_matrix_instruction()
            fields["main_loop"].update(instructions=loop.instructions, per_matrix_instruction=ratio)
        return fields

    def __str__(self) -> str:
        used, fit = self.resources, self.occupancy
        cluster = f", in clusters of {'x'.join(map(str, self.cluster))}" if max(self.cluster) > 1 else ""
        registers = f"{used.vector_registers} vector"
        if used.accumulator_registers:
            registers += f" ({used.accumulator_registers} of them accumulators)"
        if used.scalar_registers is not None:
            registers += f", {used.scalar_registers} scalar"
        spilled = {"vector": used.spilled_registers, "scalar": used.spilled_scalar_registers}
        spills = ", ".join(f"{count} {kind}" for kind, count in spilled.items() if count) or "none"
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
    kind, ratio = "" if loop.dialect == "AMD" else f" {loop.dialect}", loop.per_matrix_instruction()
    each = "" if ratio is None else f", {ratio:.2f} for each matrix instruction"
    counts = (f"{count} {_CLASS_NAMES.get(name, name)}" for name, count in loop.classes.items() if count)
    return {"Main loop": f"{loop.instructions}{kind} instructions{each}", "": ", ".join(counts)}
