"""sm_89 (Ada: L4, L40S, RTX 40)."""

from terrazzo.targets.nvidia.atoms import COMMON_ATOMS, FP8_ATOMS
from terrazzo.targets.nvidia.family import multiprocessor, nvidia_chip

SM_89 = nvidia_chip(
    "sm_89",
    "ptx84",
    (*FP8_ATOMS, *COMMON_ATOMS),
    shared_bytes=99 << 10,
    unit=multiprocessor(warps=48, shared_kib=100, blocks=24),
    units=142,
)
