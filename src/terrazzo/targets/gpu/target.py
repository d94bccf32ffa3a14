"""The facts that describe a GPU, and the calling convention of its kernels.

Each parameter of a kernel is an 8-byte slot: the grid's three sizes, the kernel's arguments in the low bytes,
and last the address of an error record, which is `abi.ERROR_RECORD_WORDS` zeroed 8-byte words. The first
thread to fail writes 1 + the index of its operation in `failure_sites`, and then each of the message's values
in the low bytes of a word. A thread that fails exits; the others go on.
A kernel's tensor maps come between its arguments and the record, and take 128 bytes each.

In a kernel that prints, the record has one more word: the address of a log of `PRINT_LOG_BYTES` zeroed bytes.
Its first word counts the bytes that `PrintEntry`s have asked for, and those that fit follow.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from math import prod
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import DTYPES, DType, bfloat16, float16, float32, int32
from terrazzo.ir.nodes import Function, Op
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import Atom, CopyAtom, MatrixAtom, MatrixLoad
from terrazzo.lang.hardware.banks import Banks
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.hardware.tensor_atoms import TensorAtom
from terrazzo.lang.hardware.warpgroups import WarpgroupAtom
from terrazzo.lang.ops.tile_layouts import coalesced_layout
from terrazzo.layout import Layout
from terrazzo.targets.backend import Backend, Resources
from terrazzo.targets.cpu.atoms import lane_dot

MAX_THREADS = 1024
PRINT_LOG_BYTES = 1 << 20


def failure_sites(kernel: Function) -> list[Op]:
    """List the operations that can write the error record, in the order that numbers them."""
    return [op for op in kernel.body.walk() if op.name == "fail"]


class PrintEntry(NamedTuple):
    """What one `print` operation appends to the log: its tag, and then its values."""

    tag: int
    sizes: list[int]  # the bytes of the tag and of each value, in whole words
    parts: Sequence[Any]


def print_entry(op: Op) -> PrintEntry:
    """Describe an operation's entries. The tag hashes its text, so all kernels can share one log."""
    parts = op.attrs["parts"]
    sizes = [prod(part[1]) * DTYPES[part[0]].itemsize for part in parts if not isinstance(part, str)]
    tag = int.from_bytes(sha256(ascii(parts).encode()).digest()[:7]) + 1
    return PrintEntry(tag, [8, *(-(-size // 8) * 8 for size in sizes)], parts)


def kernel_symbol(kernel: Function) -> str:
    """Name a kernel's symbol. The prefix avoids reserved words, and PTX takes only ASCII."""
    suffix = kernel.variant and f"_{kernel.variant}"
    return "tz_" + re.sub(r"[^A-Za-z0-9_]", "_", f"{kernel.name.lstrip('_')}{suffix}")


@dataclass(frozen=True)
class Unit:
    """One compute unit (AMD's CU or WGP, NVIDIA's SM). Its size decides how many waves run at once."""

    simds: int
    waves_per_simd: int
    registers_per_lane: int  # of one SIMD, shared by its waves
    register_granule: int
    shared_bytes: int
    # Limits that only some chips have.
    scalar_registers: int | None = None  # of one SIMD, shared by its waves
    max_workgroups: int | None = None
    reserved_shared_bytes: int = 0  # taken by the driver from each workgroup


@dataclass(frozen=True)
class Occupancy:
    workgroups_per_unit: int
    waves_per_simd: float
    limited_by: str


@dataclass(frozen=True, eq=False)
class GpuTarget(Target):
    """A chip, and the size of the workgroups that are being compiled for it."""

    name: str
    backend: Backend
    features: frozenset[str]  # Terrazzo's own names, not LLVM's
    wave_size: int
    registers: int
    shared_bytes: int
    banks: Banks
    unit: Unit
    units: int  # in the family's largest part; a real device reports its own count
    atoms: tuple[Atom, ...]
    copy_atoms: tuple[CopyAtom, ...]
    max_cluster: int = 1
    needs_alignment: bool = False
    has_buffers: bool = False
    has_tma: bool = False
    tma_multicasts: bool = True
    truncates_sums: bool = False
    shuffles_need_whole_wave: bool = False
    threads: int = 256
    spreads_copies: bool = False
    matrix_loads: tuple[MatrixLoad, ...] = ()
    matrix_stores: tuple[MatrixLoad, ...] = ()
    warpgroup_atoms: tuple[WarpgroupAtom, ...] = ()
    tensor_atoms: tuple[TensorAtom, ...] = ()
    wave_reductions: Mapping[str, Atom] = field(default_factory=dict)
    swaps_rows: bool = False
    fast_float64: bool = False
    max_drops_nan: bool = False
    approximations: Mapping[str, float] = field(default_factory=dict)
    adds_float16_pairs: bool = True

    is_gpu = True
    fuses_multiply_add = True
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

    def registers_at_launch(self) -> int:
        unit = self.unit
        most = min(self.registers, unit.simds * unit.registers_per_lane * self.wave_size // self.threads)
        return most - most % unit.register_granule

    def without_warpgroup_atoms(self) -> GpuTarget:
        return replace(self, warpgroup_atoms=())

    def tile_layout(self, shape: tuple[int, ...]) -> Layout:
        return coalesced_layout(shape, self.threads, self.vector_bytes // 4)

    def matrix_atom(self, dtype: DType, shape: tuple[int, int, int] | None = None) -> MatrixAtom:
        """Return the fastest matrix atom that fits, or else one thread's multiply-add."""
        is_float8 = dtype.is_float and dtype.bits == 8
        # FP8 is exact in both 16-bit floats, so it takes one that an atom converts it to.
        widened = [each for each in (bfloat16, float16) if self.conversion_atom(dtype, each, 4)]
        for operand in (dtype, *widened, bfloat16) if is_float8 else (dtype,):
            for atom in (each for each in self.atoms if isinstance(each, MatrixAtom)):
                if (
                    atom.operand_dtype is operand
                    and atom.divides(shape)
                    and atom.is_exact
                    and not atom.is_scaled
                ):
                    return atom
        wide = dtype if dtype.bits >= 32 else float32 if dtype.is_float else int32
        return lane_dot("multiply_add", wide, wide, 1, 1, (1, 1))

    def occupancy(self, threads: int, resources: Resources, shared_bytes: int) -> Occupancy:
        """Count the whole workgroups that fit on one compute unit, and name the limit."""
        unit, waves = self.unit, -(-threads // self.wave_size)
        registers = max(1, -(-resources.vector_registers // unit.register_granule)) * unit.register_granule
        per_simd = {"wave slots": unit.waves_per_simd, "registers": unit.registers_per_lane // registers}
        if unit.scalar_registers and resources.scalar_registers:
            per_simd["scalar registers"] = unit.scalar_registers // resources.scalar_registers
        limits = {name: most * unit.simds // waves for name, most in per_simd.items()}
        if shared_bytes:
            limits["shared memory"] = unit.shared_bytes // (shared_bytes + unit.reserved_shared_bytes)
        if unit.max_workgroups:
            limits["workgroup slots"] = unit.max_workgroups
        limit, workgroups = min(limits.items(), key=lambda item: item[1])
        return Occupancy(workgroups, workgroups * waves / unit.simds, limit)

    def __repr__(self) -> str:
        return self.name
