"""sm_89 (Ada: L4, L40S, RTX 40)."""

from dataclasses import replace

from terrazzo.targets.nvidia.atoms import COMMON_ATOMS, FP8_CONVERSIONS, FP8_MMA
from terrazzo.targets.nvidia.family import multiprocessor, nvidia_chip

SM_89 = nvidia_chip(
    "sm_89",
    "ptx84",
    (replace(FP8_MMA, is_exact=False), *FP8_CONVERSIONS, *COMMON_ATOMS),  # FP8 sums keep 13 fraction bits
    shared_bytes=99 << 10,
    unit=multiprocessor(warps=48, shared_kib=100, blocks=24),
    units=142,
)
