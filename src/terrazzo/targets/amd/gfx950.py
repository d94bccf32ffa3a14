"""gfx950 (CDNA 4, MI350)."""

from terrazzo.formats.dtypes import DType, bfloat16, float8_e4m3fn, float16, int8, uint8
from terrazzo.lang.hardware.atoms import Atom, CopyAtom
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.amd import cdna
from terrazzo.targets.amd.atoms import (
    APPROXIMATIONS,
    E4M3_TO_FLOAT32,
    Family,
    buffer_resource,
    transposed_load,
)
from terrazzo.targets.amd.cdna import cdna_backend, cdna_unit, lane_ranges
from terrazzo.targets.gpu.atoms import FragmentLayout, bfloat16_rounding, copy_for_wave, e4m3_widening
from terrazzo.targets.gpu.target import GpuTarget

_CDNA4 = cdna.MFMA._replace(feature="gfx950")
# Only the first byte counts. A bit in the second keeps a constant 2**-127 from reading as "no scale".
_NEVER_CONSTANT_ZERO = """
    %{0}.known = call i1 @llvm.is.constant.i32(i32 %{0})
    %{0}.mark = select i1 %{0}.known, i32 256, i32 0
    %{0}.guarded = or i32 %{0}, %{0}.mark"""


def _f8f6f4(format: int, *, is_scaled: bool = True) -> Family:
    """Describe the f8f6f4 MFMAs. With two constant scales of 0, LLVM picks the form that has no scales.

    Issued in pairs, these MFMAs leave LLVM room to keep half of the scaling multiply-adds packed.
    """
    scales = "i32 0, {a_scale}, i32 0, {b_scale}" if is_scaled else "i32 0, i32 0, i32 0, i32 0"
    arguments = f"{{a}}, {{b}}, {{c}}, i32 {format}, i32 {format}, {scales}"
    return _CDNA4._replace(
        arguments=arguments,
        block=(2, 1),
        scales=FragmentLayout("k5 k6", "x0 x1") if is_scaled else None,
        scale_guard=_NEVER_CONSTANT_ZERO,
    )


def _scaled_widening(name: str, dtype: DType) -> Atom:
    call = f"amdgcn.cvt.scalef32.pk.{name}.fp8(i32 %word, float 1.0, i1 {{half}})"
    return e4m3_widening(f"v_cvt_scalef32_pk_{name}_fp8", dtype, "gfx950", call)


_SCALED = "mfma.scale.f32.16x16x128.f8f6f4"

_ATOMS = (
    _f8f6f4(0, is_scaled=False).atom("v_mfma_f32_16x16x128_f8f6f4", float8_e4m3fn, 16, "<8 x i32>", _SCALED),
    _f8f6f4(0).atom("v_mfma_scale_f32_16x16x128_f8f6f4_fp8", float8_e4m3fn, 16, "<8 x i32>", _SCALED),
    _f8f6f4(4).atom("v_mfma_scale_f32_16x16x128_f8f6f4_fp4", uint8, 32, "<4 x i32>", _SCALED),
    _CDNA4.atom("v_mfma_f32_16x16x32_bf16", bfloat16, 8, "<8 x bfloat>"),
    _CDNA4.atom("v_mfma_f32_16x16x32_f16", float16, 8, "<8 x half>"),
    _CDNA4.atom("v_mfma_i32_16x16x64_i8", int8, 16, "<4 x i32>"),
    _CDNA4.atom("v_mfma_f32_32x32x16_bf16", bfloat16, 8, "<8 x bfloat>"),
    _CDNA4.atom("v_mfma_f32_32x32x16_f16", float16, 8, "<8 x half>"),
    _CDNA4.atom("v_mfma_i32_32x32x32_i8", int8, 16, "<4 x i32>"),
    *cdna.fp8_mfmas("gfx950", float8_e4m3fn),
    *cdna.COMMON_MFMAS,
    cdna.PARK,
    E4M3_TO_FLOAT32,
    _scaled_widening("bf16", bfloat16),
    _scaled_widening("f16", float16),
    bfloat16_rounding("v_cvt_pk_bf16_f32", "gfx950"),
)

_DIRECT_LOAD = CopyAtom(
    "buffer_load_dwordx4_lds",
    "wave",
    copy_for_wave,
    f"""{buffer_resource("%1", "%3", cdna.RAW_BUFFER)}
        call void @llvm.amdgcn.raw.ptr.buffer.load.lds(
            ptr addrspace(8) %buffer, ptr addrspace(3) %0, i32 16, i32 %2, i32 0, i32 0, i32 0)
        ret void""",
    ("gfx950",),
    counter="vmcnt",
)


GFX950 = GpuTarget(
    name="gfx950",
    backend=cdna_backend("gfx950", generation=4),
    features=frozenset({"cdna", "gfx950", "amd-ocp-fp8"}),
    wave_size=64,
    registers=512,
    shared_bytes=160 << 10,
    banks=Banks(32, 64, (lane_ranges((0, 3), (12, 15), (20, 27)), lane_ranges((4, 11), (16, 19), (28, 31)))),
    unit=cdna_unit(shared_bytes=160 << 10),
    units=256,
    atoms=_ATOMS,
    fast_float64=True,
    approximations=APPROXIMATIONS,
    copy_atoms=(_DIRECT_LOAD, cdna.BUFFER_LOAD),
    matrix_loads=(
        transposed_load("ds_read_b64_tr_b16", 2, "r0 r1 l0 l1 l4 l5", "l2 l3", "ds.read.tr16.b64"),
        transposed_load("ds_read_b64_tr_b8", 1, "r0 r1 r2 l0 l4 l5", "l1 l2 l3", "ds.read.tr8.b64"),
    ),
    swaps_rows=True,
    has_buffers=True,
    spreads_copies=True,
)
