"""sm_80 (Ampere: A100, and as sm_86 and sm_87 also A10, RTX 30 and Orin). It has no FP8 instruction."""

from terrazzo.formats.dtypes import float16
from terrazzo.targets.gpu.atoms import e4m3_widening
from terrazzo.targets.nvidia.atoms import COMMON_ATOMS
from terrazzo.targets.nvidia.family import multiprocessor, nvidia_chip

# Each code goes to bits 7 to 14 of a half, where it is worth 1/256. Adding bit 14 moves the sign up to 15.
# Bit 14 then has to say "NaN": adding one to the code flips it just when the code is NaN.
# LLVM would share one shift between the two multiply-adds, which makes three instructions of them.
_TO_SCALED_HALVES = """
    %order{half} = select i1 {half}, i32 u0x4342, i32 u0x4140
    %spread{half} = call i32 @llvm.nvvm.prmt(i32 %word, i32 0, i32 %order{half})
    %signed{half} = call i32 asm "mad.lo.u32 $0, $1, 128, 0x40004000;", "=r,r"(i32 %spread{half})
    %next{half} = call i32 asm "mad.lo.u32 $0, $1, 128, 0x40804080;", "=r,r"(i32 %spread{half})
    %flip{half} = and i32 %next{half}, u0x40004000
    %bits{half} = xor i32 %signed{half}, %flip{half}
    %scaled{half} = bitcast i32 %bits{half} to <2 x half>"""
_TIMES_256 = (
    "fma.v2f16(<2 x half> %scaled{half}, <2 x half> splat (half 256.0), <2 x half> splat (half -0.0))"
)

SM_80 = nvidia_chip(
    "sm_80",
    "ptx84",
    (*COMMON_ATOMS, e4m3_widening("decode.f16x2.e4m3x2", float16, "sm_80", _TIMES_256, _TO_SCALED_HALVES)),
    shared_bytes=99 << 10,  # of sm_86; an A100 has 163 KiB
    unit=multiprocessor(warps=64, shared_kib=164, blocks=32),
    units=108,
)
