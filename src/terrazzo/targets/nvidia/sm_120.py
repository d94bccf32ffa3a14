"""sm_120 (Blackwell: RTX 50, RTX PRO 6000, and as sm_121 also GB10)."""

from terrazzo.formats.dtypes import float8_e4m3fn, float8_e8m0fnu, uint8
from terrazzo.targets.nvidia.atoms import COMMON_ATOMS, FP8_ATOMS, block_scaled_mma
from terrazzo.targets.nvidia.family import multiprocessor, nvidia_chip

_BLOCK_SCALED = (
    block_scaled_mma(
        "mma.m16n8k32.mxfp8", float8_e4m3fn, float8_e8m0fnu, "mxf8f6f4.scale.1x.f32.e4m3.e4m3.f32.ue8m0"
    ),
    block_scaled_mma("mma.m16n8k64.mxfp4", uint8, float8_e8m0fnu, "mxf4.scale.2x.f32.e2m1.e2m1.f32.ue8m0"),
    block_scaled_mma("mma.m16n8k64.nvfp4", uint8, float8_e4m3fn, "mxf4nvf4.scale.4x.f32.e2m1.e2m1.f32.ue4m3"),
)

SM_120 = nvidia_chip(
    "sm_120f",
    "ptx88",
    (*FP8_ATOMS, *COMMON_ATOMS, *_BLOCK_SCALED),
    shared_bytes=99 << 10,
    unit=multiprocessor(warps=48, shared_kib=100, blocks=24),
    units=188,
    max_cluster=8,
    has_tma=True,
    tma_multicasts=False,  # ptxas would call a routine of the driver, and ignore setmaxnreg
)
