"""The facts that all NVIDIA chips share."""

from math import inf
from typing import Any

from terrazzo.lang.hardware.atoms import Atom
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.gpu.target import GpuTarget, Unit
from terrazzo.targets.llvm.codegen import Machine
from terrazzo.targets.nvidia.atoms import CP_ASYNC, LDMATRIX, REDUX, STMATRIX
from terrazzo.targets.nvidia.backend import NvidiaBackend


def multiprocessor(*, warps: int, shared_kib: int, blocks: int) -> Unit:
    """Describe an SM by the most of each that it holds, as the CUDA Programming Guide lists them."""
    return Unit(
        simds=4,
        waves_per_simd=warps // 4,
        registers_per_lane=512,
        register_granule=8,
        shared_bytes=shared_kib << 10,
        max_workgroups=blocks,
        reserved_shared_bytes=1024,
    )


def nvidia_chip(architecture: str, ptx: str, atoms: tuple[Atom, ...], **facts: Any) -> GpuTarget:
    """Build the target that compiles for an `architecture` such as sm_90a, in a PTX version such as ptx88."""
    name = architecture.rstrip("af")
    return GpuTarget(
        name=name,
        backend=NvidiaBackend(Machine("nvptx64-nvidia-cuda", architecture, (ptx,))),
        features=frozenset({name, *(feature for atom in atoms for feature in atom.features)}),
        wave_size=32,
        registers=255,
        banks=Banks(32, 32),
        atoms=atoms,
        copy_atoms=(CP_ASYNC,),
        matrix_loads=LDMATRIX,
        wave_reductions=REDUX,
        matrix_stores=STMATRIX if int(name.removeprefix("sm_")) >= 90 else (),
        # From the PTX ISA. Near 1, it bounds only the absolute error of log2.
        approximations={"exp2": 2.5, "log2": inf, "reciprocal": 1.0, "sqrt": 2.0, "rsqrt": 2.2},
        needs_alignment=True,
        truncates_sums=True,
        shuffles_need_whole_wave=True,
        **facts,
    )
