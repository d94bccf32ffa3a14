"""gfx942 (CDNA 3, MI300) and gfx950 (CDNA 4, MI350)."""

from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float8_e4m3fnuz, float16, float32, int8, uint8
from terrazzo.lang.hardware.banks import Banks
from terrazzo.lang.hardware.copies import CopyAtom
from terrazzo.targets.amd import TRIPLE
from terrazzo.targets.amd.matrix_atoms import Family, Instruction, matrix_atoms
from terrazzo.targets.amd.memory_atoms import E4M3_TO_FLOAT32, buffer_load, buffer_resource
from terrazzo.targets.gpu import copy_bodies
from terrazzo.targets.gpu.conversion_atoms import bfloat16_rounding, e4m3_widening
from terrazzo.targets.gpu.matrix_atoms import Holding
from terrazzo.targets.gpu.target import GpuTarget, Unit
from terrazzo.targets.llvm.codegen import Machine

_MFMA = Family("cdna", 64, 4, "{a}, {b}, {c}, i32 0, i32 0, i32 0")
_CDNA4 = _MFMA._replace(feature="gfx950")
# Only the first byte counts. A bit in the second keeps a constant 2**-127 from reading as "no scale".
_NEVER_CONSTANT_ZERO = """
    %{0}.known = call i1 @llvm.is.constant.i32(i32 %{0})
    %{0}.mark = select i1 %{0}.known, i32 256, i32 0
    %{0}.guarded = or i32 %{0}, %{0}.mark"""


def _f8f6f4(format: int, *, is_scaled: bool) -> Family:
    """With two constant scales of 0, LLVM picks the instruction that has no scales.

    Issued in pairs, they leave LLVM room to keep half of the scaling multiply-adds packed.
    """
    scales = "i32 0, {a_scale}, i32 0, {b_scale}" if is_scaled else "i32 0, i32 0, i32 0, i32 0"
    arguments = f"{{a}}, {{b}}, {{c}}, i32 {format}, i32 {format}, {scales}"
    return _CDNA4._replace(
        arguments=arguments,
        block=(2, 1),
        scales=Holding("k5 k6", "x0 x1") if is_scaled else None,
        scale_guard=_NEVER_CONSTANT_ZERO,
    )


_SCALED = "mfma.scale.f32.16x16x128.f8f6f4"

_BOTH = matrix_atoms(
    _MFMA,
    Instruction("v_mfma_f32_16x16x16_bf16", bfloat16, 4, "<4 x i16>", "mfma.f32.16x16x16bf16.1k"),
    Instruction("v_mfma_f32_16x16x16_f16", float16, 4, "<4 x half>", "mfma.f32.16x16x16f16"),
    Instruction("v_mfma_i32_16x16x32_i8", int8, 8, "i64"),
    Instruction("v_mfma_f32_16x16x4_f32", float32, 1, "float", "mfma.f32.16x16x4f32"),
)
# The same two instructions read e4m3fnuz on gfx942, and e4m3fn on gfx950.
_FP8 = (
    Instruction("v_mfma_f32_16x16x32_fp8_fp8", float8_e4m3fn, 8, "i64"),
    Instruction("v_mfma_f32_32x32x16_fp8_fp8", float8_e4m3fn, 8, "i64"),
)
_GFX942_ATOMS = (
    *matrix_atoms(_MFMA._replace(feature="gfx942"), *(each._replace(dtype=float8_e4m3fnuz) for each in _FP8)),
    *_BOTH,
)
_GFX950_ATOMS = (
    *matrix_atoms(
        _f8f6f4(0, is_scaled=False),
        Instruction("v_mfma_f32_16x16x128_f8f6f4", float8_e4m3fn, 16, "<8 x i32>", _SCALED),
    ),
    *matrix_atoms(
        _f8f6f4(0, is_scaled=True),
        Instruction("v_mfma_scale_f32_16x16x128_f8f6f4_fp8", float8_e4m3fn, 16, "<8 x i32>", _SCALED),
    ),
    *matrix_atoms(
        _f8f6f4(4, is_scaled=True),
        Instruction("v_mfma_scale_f32_16x16x128_f8f6f4_fp4", uint8, 32, "<4 x i32>", _SCALED),
    ),
    *matrix_atoms(
        _CDNA4,
        Instruction("v_mfma_f32_16x16x32_bf16", bfloat16, 8, "<8 x bfloat>"),
        Instruction("v_mfma_f32_16x16x32_f16", float16, 8, "<8 x half>"),
        Instruction("v_mfma_i32_16x16x64_i8", int8, 16, "<4 x i32>"),
        *_FP8,
    ),
    *_BOTH,
    E4M3_TO_FLOAT32,
    *(
        e4m3_widening(
            f"v_cvt_scalef32_pk_{name}_fp8",
            dtype,
            "gfx950",
            *(f"amdgcn.cvt.scalef32.pk.{name}.fp8(i32 %word, float 1.0, i1 {half})" for half in (0, 1)),
        )
        for name, dtype in (("bf16", bfloat16), ("f16", float16))
    ),
    bfloat16_rounding("v_cvt_pk_bf16_f32", "gfx950"),
)

_RAW_BUFFER = 0x27000
_BUFFER_LOAD = buffer_load("buffer_load_dwordx4", _RAW_BUFFER, "cdna")
_DIRECT_LOAD = CopyAtom(
    "buffer_load_dwordx4_lds",
    "wave",
    copy_bodies.copy_for_wave,
    f"""{buffer_resource("%1", "%3", _RAW_BUFFER)}
        call void @llvm.amdgcn.raw.ptr.buffer.load.lds(
            ptr addrspace(8) %buffer, ptr addrspace(3) %0, i32 16, i32 %2, i32 0, i32 0, i32 0)
        ret void""",
    ("gfx950",),
    counter="vmcnt",
)


def _lanes(*runs: tuple[int, int]) -> tuple[int, ...]:
    return tuple(lane for first, last in runs for lane in range(first, last + 1))


GFX942 = GpuTarget(
    name="gfx942",
    vendor="amd",
    machine=Machine(TRIPLE, "gfx942"),
    features=frozenset({"cdna", "gfx942"}),
    wave_size=64,
    registers=512,
    shared_bytes=64 << 10,
    banks=Banks(
        32,
        32,
        (
            _lanes((0, 3), (20, 23)),
            _lanes((4, 7), (16, 19)),
            _lanes((8, 11), (28, 31)),
            _lanes((12, 15), (24, 27)),
        ),
    ),
    unit=Unit(simds=4, waves_per_simd=8, registers_per_lane=512, register_granule=8, shared_bytes=64 << 10),
    units=304,
    atoms=_GFX942_ATOMS,
    copy_atoms=(_BUFFER_LOAD,),  # its direct loads move only 4 bytes a lane
)
GFX950 = GpuTarget(
    name="gfx950",
    vendor="amd",
    machine=Machine(TRIPLE, "gfx950"),
    features=frozenset({"cdna", "gfx950", "amd-ocp-fp8"}),
    wave_size=64,
    registers=512,
    shared_bytes=160 << 10,
    banks=Banks(32, 64, (_lanes((0, 3), (12, 15), (20, 27)), _lanes((4, 11), (16, 19), (28, 31)))),
    unit=Unit(simds=4, waves_per_simd=8, registers_per_lane=512, register_granule=8, shared_bytes=160 << 10),
    units=256,
    atoms=_GFX950_ATOMS,
    copy_atoms=(_DIRECT_LOAD, _BUFFER_LOAD),
)
