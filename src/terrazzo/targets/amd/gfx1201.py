"""gfx1201 (RDNA 4, Radeon RX 9070)."""

from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float16, int8
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.amd.atoms import APPROXIMATIONS, E4M3_TO_FLOAT32, Family, buffer_load
from terrazzo.targets.amd.backend import TRIPLE, AmdBackend
from terrazzo.targets.amd.hazards import wait_around_vcc_hi
from terrazzo.targets.gpu.target import GpuTarget, Unit
from terrazzo.targets.llvm.codegen import Machine

_WMMA = Family("gfx1201", 32, 8, "{a}, {b}, {c}", block=(2, 2))
_WIDE_WMMA = _WMMA._replace(block=(2, 1))  # 16-bit operands take twice the registers
_INTEGER_WMMA = _WMMA._replace(arguments="i1 true, {a}, i1 true, {b}, {c}, i1 false")
_RAW_BUFFER = 0x31027000  # as on CDNA, and bounds are tested on the byte offset

_ATOMS = (
    _WMMA.atom("v_wmma_f32_16x16x16_fp8_fp8", float8_e4m3fn, 8, "<2 x i32>"),
    _WIDE_WMMA.atom("v_wmma_f32_16x16x16_bf16", bfloat16, 4, "<8 x i16>"),
    _WIDE_WMMA.atom("v_wmma_f32_16x16x16_f16", float16, 4, "<8 x half>"),
    _INTEGER_WMMA.atom("v_wmma_i32_16x16x16_iu8", int8, 8, "<2 x i32>"),
    E4M3_TO_FLOAT32,
)

GFX1201 = GpuTarget(
    name="gfx1201",
    backend=AmdBackend(
        Machine(TRIPLE, "gfx1201"), assembly_fixups=(wait_around_vcc_hi,), buffer_flags=_RAW_BUFFER
    ),
    features=frozenset({"gfx12", "gfx1201", "amd-ocp-fp8"}),
    wave_size=32,
    registers=256,
    shared_bytes=64 << 10,
    banks=Banks(32, 32),
    unit=Unit(
        simds=4, waves_per_simd=16, registers_per_lane=1536, register_granule=24, shared_bytes=128 << 10
    ),
    units=32,
    atoms=_ATOMS,
    approximations=APPROXIMATIONS,
    copy_atoms=(buffer_load("buffer_load_b128", _RAW_BUFFER, "gfx1201"),),
    has_buffers=True,
)
