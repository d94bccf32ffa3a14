"""The compile report of one GPU kernel."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from terrazzo.host.runtime import default_float_mode
from terrazzo.ir.nodes import Function
from terrazzo.passes.gpu.specialize import describe_assumptions
from terrazzo.targets.backend import Resources
from terrazzo.targets.gpu.assembly import InstructionMix, Listing
from terrazzo.targets.gpu.binary import Binary
from terrazzo.targets.gpu.hot_path import HotPath, trace_hot_path
from terrazzo.targets.gpu.target import GpuTarget, Occupancy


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
    assumptions: list[str]  # of a specialised variant
    _kernel: Function = field(repr=False, compare=False)
    _target: GpuTarget = field(repr=False, compare=False)
    _listing: Listing | None = field(repr=False, compare=False)

    @classmethod
    def of(cls, binary: Binary, target: GpuTarget, kernel: Function) -> KernelReport:
        """Report on the binary that was built from this thread IR."""
        listing = target.backend.listing(binary.code, binary.assembly)
        return cls(
            symbol=binary.symbol,
            threads=binary.threads,
            cluster=binary.cluster,
            resources=binary.resources,
            shared_bytes=binary.shared_bytes,
            dynamic_shared_bytes=binary.dynamic_shared_bytes,
            occupancy=target.occupancy(binary.threads, binary.resources, binary.shared_bytes),
            conversions=kernel.report["conversions"],
            main_loop=listing.main_loop() if listing else None,
            assumptions=describe_assumptions(kernel),
            _kernel=kernel,
            _target=target.with_workgroup(binary.threads),
            _listing=listing,
        )

    @cached_property
    @default_float_mode()
    def hot_path(self) -> HotPath | None:
        """What runs outside the loops and in each of them, by source line. It takes a second compile."""
        return trace_hot_path(self._kernel, self._target, self._listing) if self._listing else None

    def as_dict(self, *, with_hot_path: bool = True) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__ if name[0] != "_"}
        return fields | {
            "resources": asdict(self.resources),
            "occupancy": asdict(self.occupancy),
            "main_loop": self.main_loop and self.main_loop.as_dict(),
            "hot_path": self.hot_path.as_dict() if with_hot_path and self.hot_path else None,
        }

    def __str__(self) -> str:
        return self.describe()

    def describe(self, note: str = "", *, with_hot_path: bool = True) -> str:
        """Write the report as text, with a note after the symbol."""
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
            "Assumes": ("\n" + 15 * " ").join(self.assumptions),
            "Workgroup": f"{self.threads} threads{cluster}",
            "Registers": registers,
            "Spills": f"{spills}; {used.private_bytes:,} bytes of scratch memory a thread",
            "Serialized": used.serialized and f"matrix instructions wait for each other, {used.serialized}",
            "LDS": f"{self.shared_bytes:,} bytes" + (", dynamic" if self.dynamic_shared_bytes else ""),
            "Occupancy": f"waves a SIMD: {fit.waves_per_simd:g}, limited by {fit.limited_by}",
            "Conversions": f"{self.conversions} between tile layouts",
            "Main loop": self.main_loop.describe_count() if self.main_loop else "none",
            "": self.main_loop.describe_classes() if self.main_loop else "",
        }
        if not used.vector_registers:  # a driver will allocate them, so any spills are unknown
            del rows["Spills"]
        if self._listing is None:
            del rows["Main loop"]
        lines = [f"{name:12} {text}" for name, text in rows.items() if text]
        lines += self.hot_path.describe() if with_hot_path and self.hot_path else []
        return "\n  ".join([self.symbol + note, *lines])


def describe_variants(general: KernelReport, specialized: KernelReport | None) -> str:
    """Write a kernel's report, led by the variant that usual arguments launch."""
    if specialized is None:
        return general.describe()
    first = specialized.describe(", specialised")
    return f"{first}\n\n{general.describe(', for any arguments', with_hot_path=False)}"
