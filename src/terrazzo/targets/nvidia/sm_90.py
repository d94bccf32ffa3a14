"""sm_90 (Hopper, H100)."""

from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.targets.nvidia.atoms import COMMON_ATOMS, FP8_ATOMS
from terrazzo.targets.nvidia.family import multiprocessor, nvidia_chip
from terrazzo.targets.nvidia.wgmma import wgmma

_ATOMS = (*FP8_ATOMS, *COMMON_ATOMS)

SM_90 = nvidia_chip(
    "sm_90a",
    "ptx84",
    _ATOMS,
    warpgroup_atoms=tuple(wgmma(atom) for atom in _ATOMS if isinstance(atom, MatrixAtom)),
    shared_bytes=227 << 10,
    unit=multiprocessor(warps=64, shared_kib=228, blocks=32),
    units=132,
    max_cluster=8,
    has_tma=True,
)
