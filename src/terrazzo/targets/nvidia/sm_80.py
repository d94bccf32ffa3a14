"""sm_80 (Ampere: A100, and as sm_86 and sm_87 also A10, RTX 30 and Orin). It has no FP8 instruction."""

from terrazzo.formats.dtypes import float16
from terrazzo.lang.hardware.atoms import Atom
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


def _decoding(name: str, factor: float) -> Atom:
    """Build an atom that gives the codes' values times `factor`. At 1/256, LLVM drops the multiplication."""
    times, plus = (f"<2 x half> splat (half {each})" for each in (256 * factor, -0.0))
    call = f"fma.v2f16(<2 x half> %scaled{{half}}, {times}, {plus})"
    return e4m3_widening(name, float16, "sm_80", call, _TO_SCALED_HALVES, factor)


SM_80 = nvidia_chip(
    "sm_80",
    "ptx84",
    # A cast takes the first atom of its types. The last serves kernels that fold the 256 into their scales.
    (*COMMON_ATOMS, _decoding("decode.e4m3", 1.0), _decoding("decode.e4m3.over256", 1 / 256)),
    shared_bytes=99 << 10,  # of sm_86; an A100 has 163 KiB
    unit=multiprocessor(warps=64, shared_kib=164, blocks=32),
    units=108,
)
