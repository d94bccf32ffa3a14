"""What the RDNA chips share: each generation's WMMAs, buffer loads and the workgroup processor."""

from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float16, int8
from terrazzo.lang.hardware.atoms import Atom
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.amd.atoms import APPROXIMATIONS, E4M3_TO_FLOAT32, Family, buffer_load
from terrazzo.targets.amd.backend import NO_HALF_REGISTERS, TRIPLE, AmdBackend
from terrazzo.targets.amd.hazards import wait_around_vcc_hi
from terrazzo.targets.gpu.atoms import e4m3_widening
from terrazzo.targets.gpu.target import GpuTarget, Unit
from terrazzo.targets.llvm.codegen import Machine

RAW_BUFFER = 0x31027000  # as on CDNA, and bounds are tested on the byte offset
_SIGNED = "i1 true, {a}, i1 true, {b}, {c}, i1 false"

# Move two codes' fields into float16's, which gives 1/256 of their values. Only NaN's carries into bit 14.
_TO_SCALED_HALVES = """
    %order{half} = select i1 {half}, i32 u0x030C020C, i32 u0x010C000C
    %spread{half} = call i32 @llvm.amdgcn.perm(i32 0, i32 %word, i32 %order{half})
    %pair{half} = bitcast i32 %spread{half} to <2 x i16>
    %shifted{half} = ashr <2 x i16> %pair{half}, splat (i16 1)
    %whole{half} = bitcast <2 x i16> %shifted{half} to i32
    %fields{half} = and i32 %whole{half}, u0xBF80BF80
    %next{half} = add i32 %fields{half}, u0x00800080
    %nan{half} = and i32 %next{half}, u0x40004000
    %bits{half} = or i32 %fields{half}, %nan{half}
    %scaled{half} = bitcast i32 %bits{half} to <2 x half>"""
_UNSCALED = "fma.v2f16(<2 x half> %scaled{half}, <2 x half> splat (half 256.0), <2 x half> splat (half -0.0))"

_WMMA3 = Family("rdna3", 32, 1, "{a}, {b}, {c}", steps_along_k=True)
_RDNA3_ATOMS = (
    _WMMA3.atom("v_wmma_f32_16x16x16_bf16", bfloat16, 16, "<16 x i16>"),
    _WMMA3.atom("v_wmma_f32_16x16x16_f16", float16, 16, "<16 x half>"),
    _WMMA3._replace(arguments=_SIGNED).atom("v_wmma_i32_16x16x16_iu8", int8, 16, "<4 x i32>"),
    e4m3_widening("decode.e4m3", float16, "rdna3", _UNSCALED, _TO_SCALED_HALVES),
)

_WMMA4 = Family("rdna4", 32, 8, "{a}, {b}, {c}", block=(2, 2))
# 16-bit operands take twice the registers, and int8 has the largest tiles.
_WIDE_WMMA4 = _WMMA4._replace(steps_along_k=True)
_RDNA4_ATOMS = (
    _WMMA4.atom("v_wmma_f32_16x16x16_fp8_fp8", float8_e4m3fn, 8, "<2 x i32>"),
    _WIDE_WMMA4.atom("v_wmma_f32_16x16x16_bf16", bfloat16, 4, "<8 x i16>"),
    _WIDE_WMMA4.atom("v_wmma_f32_16x16x16_f16", float16, 4, "<8 x half>"),
    _WIDE_WMMA4._replace(arguments=_SIGNED).atom("v_wmma_i32_16x16x16_iu8", int8, 8, "<2 x i32>"),
    E4M3_TO_FLOAT32,
)


def _chip(name: str, units: int, backend: AmdBackend, atoms: tuple[Atom, ...], *features: str) -> GpuTarget:
    return GpuTarget(
        name=name,
        backend=backend,
        features=frozenset({name, "rdna", *features}),
        wave_size=32,
        registers=256,
        shared_bytes=64 << 10,
        banks=Banks(32, 32),
        unit=Unit(
            simds=4, waves_per_simd=16, registers_per_lane=1536, register_granule=24, shared_bytes=128 << 10
        ),
        units=units,
        atoms=atoms,
        approximations=APPROXIMATIONS,
        copy_atoms=(buffer_load("buffer_load_b128", RAW_BUFFER, "rdna"),),
        has_buffers=True,
        adds_float16_pairs="gfx11" not in features,
    )


def rdna3(name: str, units: int) -> GpuTarget:
    """Describe a chip of RDNA 3 or 3.5. These have no FP8 instructions."""
    backend = AmdBackend(Machine(TRIPLE, name), feature_fixups=(NO_HALF_REGISTERS,), buffer_flags=RAW_BUFFER)
    return _chip(name, units, backend, _RDNA3_ATOMS, "gfx11", "rdna3")


def rdna4(name: str, units: int) -> GpuTarget:
    backend = AmdBackend(
        Machine(TRIPLE, name), assembly_fixups=(wait_around_vcc_hi,), buffer_flags=RAW_BUFFER
    )
    return _chip(name, units, backend, _RDNA4_ATOMS, "gfx12", "rdna4", "amd-ocp-fp8")
