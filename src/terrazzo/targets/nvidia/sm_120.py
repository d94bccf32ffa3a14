"""sm_120 (Blackwell: RTX 50, RTX PRO 6000)."""

from terrazzo.targets.nvidia.atoms import COMMON_ATOMS, FP8_ATOMS
from terrazzo.targets.nvidia.family import multiprocessor, nvidia_chip

SM_120 = nvidia_chip(
    "sm_120a",
    "ptx88",
    (*FP8_ATOMS, *COMMON_ATOMS),
    shared_bytes=99 << 10,
    unit=multiprocessor(warps=48, shared_kib=100, blocks=24),
    units=188,
    max_cluster=8,
    has_tma=True,
)
