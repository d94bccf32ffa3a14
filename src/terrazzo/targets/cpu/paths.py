"""The CPU paths (instruction-set levels such as avx2), their facts, and their backend."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from types import MappingProxyType

from terrazzo.formats.dtypes import DType, float32, int8, int16, int32, uint8
from terrazzo.ir.nodes import Function
from terrazzo.lang.hardware.atoms import Atom, MatrixAtom
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.tile_layouts import bits_of, tile_layout
from terrazzo.layout import Layout
from terrazzo.passes.plan_memory import MAX_SCRATCH_BYTES
from terrazzo.targets.backend import Resources
from terrazzo.targets.cpu import atoms as isa
from terrazzo.targets.llvm import codegen
from terrazzo.targets.llvm.codegen import LlvmBackend, Machine


class CpuBackend(LlvmBackend):
    """Builds a program and its kernels into one object file, which exports `abi.ENTRY_SYMBOL`."""

    name, suffix = "cpu", "o"

    def render(self, function: Function, target: Target, symbol: str | None = None) -> str:
        from terrazzo.targets.cpu.lowering import emit_module

        assert isinstance(target, CpuTarget)
        return emit_module(function, target)

    def assemble(self, stages: Mapping[str, str]) -> tuple[bytes, Resources]:
        return codegen.generate(stages["llvm"], self.machine), Resources()

    def max_grid(self, threads: int) -> tuple[int, int, int]:
        return 1 << 63, 1 << 63, 1 << 63


@dataclass(frozen=True, eq=False)
class CpuTarget(Target):
    """A CPU path. Its facts and atoms shape schedules; `machine` decides which atoms become instructions."""

    name: str
    machine: Machine
    vector_bytes: int
    registers: int
    atoms: tuple[Atom, ...] = ()  # the fastest first
    fast_subnormals: bool = False
    threads: int = 1

    is_gpu = False
    wave_size = 1
    max_cluster = 1
    shared_bytes = MAX_SCRATCH_BYTES
    banks = None
    copy_atoms = ()
    approximations = MappingProxyType[str, float]({})
    needs_alignment = False
    has_buffers = False
    truncates_sums = False
    shuffles_need_whole_wave = False

    @property
    def backend(self) -> CpuBackend:
        return CpuBackend(self.machine)

    @cached_property
    def features(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(self.machine.features)

    @cached_property
    def fuses_multiply_add(self) -> bool:  # type: ignore[override]
        return self.machine.architecture != "x86_64" or "fma" in self.machine.features

    @cached_property
    def converts_float16(self) -> bool:  # type: ignore[override]
        return not {"f16c", "neon"}.isdisjoint(self.machine.features)

    def with_workgroup(self, threads: int, cluster: tuple[int, int, int] = (1, 1, 1)) -> CpuTarget:
        return self

    def tile_layout(self, shape: tuple[int, ...]) -> Layout:
        return tile_layout(bits_of(prod(shape)))

    def matrix_atom(self, dtype: DType, shape: tuple[int, int, int] | None = None) -> MatrixAtom:
        operand = int16 if dtype in (int8, uint8) else dtype
        for atom in (each for each in self.atoms if isinstance(each, MatrixAtom)):
            if atom.operand_dtype is operand and atom.divides(shape):
                return atom
        wide = dtype if dtype.bits >= 32 else float32 if dtype.is_float else int32
        lanes = self.vector_bytes // wide.itemsize
        block = (self.registers // 4, 2)
        return isa.lane_dot("multiply_add", wide, wide, min(lanes, shape[1]) if shape else lanes, 1, block)

    def on(self, machine: Machine) -> CpuTarget:
        """Keep this path's schedules for another machine, where unsupported atoms run their bodies."""
        return replace(self, machine=machine)

    def fitted(self, features: Collection[str]) -> CpuTarget:
        """Return this path for a CPU with `features`, with just the atoms that it has, optional ones too."""
        offered = (*OPTIONAL_ATOMS.get(self.name, ()), *self.atoms)
        atoms = tuple(atom for atom in offered if all(each in features for each in atom.features))
        used = (*self.machine.features, *(each for atom in atoms for each in atom.features))
        present = tuple(each for each in dict.fromkeys(used) if each in features)
        return replace(self, machine=replace(self.machine, features=present), atoms=atoms)

    def __repr__(self) -> str:
        facts = (self.machine, self.vector_bytes, self.registers, self.atoms, self.fast_subnormals)
        return f"{self.name}{facts}"


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_AVX512_BF16 = (*_AVX512, "avx512bf16", "avx512vbmi", "avx512vnni")
_AMX = (*_AVX512_BF16, "amx-bf16", "amx-tile")
_TO_E4M3 = (isa.TO_E4M3_512, isa.TO_E4M3_256)
_BF16_ATOMS = (isa.VDPBF16PS, isa.VPDPWSSD, isa.VPDPBUSD_512, isa.VPERMI2B_E4M3, isa.TO_BFLOAT16, *_TO_E4M3)

# Each architecture's paths, from the slowest to the fastest. `generic` suits any machine.
PATHS = {
    path.name: path
    for path in (
        CpuTarget("generic", Machine(_X86, "generic"), 16, 16),
        CpuTarget("avx2", Machine(_X86, "x86-64-v3", _AVX2), 32, 16, (isa.VPMADDWD_256, isa.TO_E4M3_256)),
        CpuTarget("avx512", Machine(_X86, "x86-64-v4", _AVX512), 64, 32, (isa.VPMADDWD_512, *_TO_E4M3)),
        CpuTarget("avx512-bf16", Machine(_X86, "x86-64-v4", _AVX512_BF16), 64, 32, _BF16_ATOMS),
        CpuTarget("amx", Machine(_X86, "x86-64-v4", _AMX), 64, 32, (isa.TDPBF16PS, *_BF16_ATOMS)),
        CpuTarget("neon", Machine(_ARM, "generic", ("neon", "bf16")), 16, 32, (isa.BFDOT,), True),
    )
}
# A host that lacks one of these still takes the path, without the atoms that need it.
OPTIONAL_FEATURES = {"bf16"}
# The JIT puts these before a path's own atoms on a host that has them. They stay out of `PATHS`, since code
# that is built ahead of time for a path has to run wherever it did in earlier releases.
OPTIONAL_ATOMS = {
    "avx2": (isa.VPDPBUSD_256,),
    "avx512": (isa.VPDPBUSD_512,),
    "amx": (isa.TDPBSSD,),
    "neon": (isa.SMMLA, isa.SDOT),
}
# Names for the paths with optional atoms, by which any host can simulate them or compile for them.
EXTENDED_PATHS = {
    "avx2-vnni": PATHS["avx2"].fitted((*_AVX2, "avxvnni")),
    "avx512-vnni": PATHS["avx512"].fitted((*_AVX512, "avx512vnni")),
    "amx-int8": PATHS["amx"].fitted((*_AMX, "amx-int8")),
    "neon-dotprod": PATHS["neon"].fitted(("neon", "dotprod")),
    "neon-i8mm": PATHS["neon"].fitted(("neon", "bf16", "dotprod", "i8mm")),
}
