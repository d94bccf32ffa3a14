"""sm_100 (Blackwell, B200)."""

from terrazzo.targets.nvidia.atoms import COMMON_ATOMS, FP8_ATOMS
from terrazzo.targets.nvidia.family import multiprocessor, nvidia_chip
from terrazzo.targets.nvidia.tcgen05 import TENSOR_ATOMS

SM_100 = nvidia_chip(
    "sm_100a",
    "ptx88",
    (*FP8_ATOMS, *COMMON_ATOMS),
    tensor_atoms=TENSOR_ATOMS,
    shared_bytes=227 << 10,
    unit=multiprocessor(warps=64, shared_kib=228, blocks=32),
    units=148,
    max_cluster=8,
    has_tma=True,
)
