"""The facts that describe a GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from terrazzo.formats.dtypes import DType, bfloat16, float32, int32
from terrazzo.lang.core.errors import CompileError
from terrazzo.lang.hardware.atoms import Atom, MatrixAtom
from terrazzo.lang.hardware.banks import Banks
from terrazzo.lang.hardware.copies import CopyAtom
from terrazzo.lang.ops.tile_layouts import coalesced_layout
from terrazzo.layout import Layout
from terrazzo.targets.cpu.dot_atoms import lane_dot
from terrazzo.targets.llvm.codegen import Machine

MAX_THREADS = 1024


@dataclass(frozen=True)
class Unit:
    """One compute unit (AMD's CU or WGP, NVIDIA's SM). Its size decides how many waves run at once."""

    simds: int
    waves_per_simd: int
    registers_per_lane: int  # of one SIMD, shared by its waves
    register_granule: int
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class GpuTarget:
    """A chip, and the size of the workgroups that are being compiled for it."""

    name: str
    vendor: Literal["amd", "nvidia"]
    machine: Machine
    # What its atoms and its emitter may use. These are our own names, not LLVM's.
    features: frozenset[str]
    wave_size: int
    registers: int
    shared_bytes: int
    banks: Banks
    unit: Unit
    # Of the family's largest part. A real device gives its own count.
    units: int
    atoms: tuple[Atom, ...]
    copy_atoms: tuple[CopyAtom, ...]
    max_cluster: int = 1
    needs_alignment: bool = False
    truncates_sums: bool = False
    threads: int = 256

    vector_bytes = 16
    converts_float16 = True
    fast_subnormals = True

    def with_workgroup(self, threads: int, cluster: tuple[int, int, int] = (1, 1, 1)) -> GpuTarget:
        if not self.wave_size <= threads <= MAX_THREADS:
            raise CompileError(
                f"a workgroup of {self.name} has {self.wave_size} to {MAX_THREADS} threads, not {threads}"
            )
        if prod(cluster) > self.max_cluster:
            raise CompileError(
                f"a cluster of {self.name} has at most {self.max_cluster} workgroups, not {prod(cluster)}"
            )
        return replace(self, threads=threads)

    def tile_layout(self, shape: tuple[int, ...]) -> Layout:
        return coalesced_layout(shape, self.threads, self.vector_bytes // 4)

    def supports(self, atom: Atom | CopyAtom) -> bool:
        return self.features.issuperset(atom.features)

    def atom(self, name: str) -> Atom | CopyAtom:
        """The atom with this name, which is that of its instruction."""
        named = {atom.name: atom for atom in self.atoms} | {atom.name: atom for atom in self.copy_atoms}
        if name not in named:
            raise CompileError(f"{self.name} has no atom {name!r}; it has {', '.join(named)}")
        return named[name]

    def matrix_atom(self, dtype: DType, shape: tuple[int, int, int] | None = None) -> MatrixAtom:
        """Where no matrix instruction fits, it is one thread's multiply-add."""
        is_float8 = dtype.is_float and dtype.bits == 8
        for operand in (dtype, bfloat16) if is_float8 else (dtype,):
            for atom in (each for each in self.atoms if isinstance(each, MatrixAtom)):
                if atom.operand_dtype is operand and atom.divides(shape) and not atom.is_scaled:
                    return atom
        wide = dtype if dtype.bits >= 32 else float32 if dtype.is_float else int32
        return lane_dot("multiply_add", wide, wide, 1, 1, (1, 1))

    def conversion_atom(self, source: DType, result: DType, count: int) -> Atom | None:
        return next((atom for atom in self.atoms if atom.converts(source, result, count)), None)

    def __repr__(self) -> str:
        return self.name
