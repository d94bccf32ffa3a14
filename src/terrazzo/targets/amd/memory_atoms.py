"""Copies from global memory, and conversions, that several AMD chips share."""

from terrazzo.formats.dtypes import float32
from terrazzo.lang.hardware.copies import CopyAtom
from terrazzo.targets.gpu import copy_bodies
from terrazzo.targets.gpu.conversion_atoms import e4m3_widening


def buffer_resource(source: str, bound: str, flags: int) -> str:
    """LLVM text that defines %buffer. `flags` is the last word of the chip's descriptor of raw bytes."""
    return f"""
        %least = call i32 @llvm.smax.i32(i32 {bound}, i32 0)
        %records = zext i32 %least to i64
        %buffer = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc(
            ptr addrspace(1) {source}, i16 0, i64 %records, i32 {flags})"""


def buffer_load(name: str, flags: int, feature: str) -> CopyAtom:
    """A negative offset is a large unsigned one, so the bound stops it too."""
    text = f"""{buffer_resource("%0", "%2", flags)}
        %words = call <4 x i32> @llvm.amdgcn.raw.ptr.buffer.load(
            ptr addrspace(8) %buffer, i32 %1, i32 0, i32 0)
        %bytes = bitcast <4 x i32> %words to <16 x i8>
        ret <16 x i8> %bytes"""
    return CopyAtom(name, "registers", copy_bodies.read_chunk, text, (feature,))


E4M3_TO_FLOAT32 = e4m3_widening(
    "v_cvt_pk_f32_fp8",
    float32,
    "amd-ocp-fp8",
    *(f"amdgcn.cvt.pk.f32.fp8(i32 %word, i1 {half})" for half in (0, 1)),
)
