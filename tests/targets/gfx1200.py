"""A chip that Terrazzo does not ship, in one file: gfx1200 (RDNA 4, Radeon RX 9060 XT)."""

from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.amd.atoms import E4M3_TO_FLOAT32, Family, buffer_load
from terrazzo.targets.amd.backend import TRIPLE, AmdBackend
from terrazzo.targets.amd.hazards import wait_around_vcc_hi
from terrazzo.targets.gpu.target import GpuTarget, Unit
from terrazzo.targets.llvm.codegen import Machine

WMMA = Family("gfx1200", wave_size=32, result_run=8, arguments="{a}, {b}, {c}", block=(2, 1))
WMMAS = (
    WMMA.atom("v_wmma_f32_16x16x16_fp8_fp8", float8_e4m3fn, 8, "<2 x i32>"),
    WMMA.atom("v_wmma_f32_16x16x16_bf16", bfloat16, 4, "<8 x i16>"),
)
GFX1200 = GpuTarget(
    name="gfx1200",
    backend=AmdBackend(Machine(TRIPLE, "gfx1200"), assembly_fixups=(wait_around_vcc_hi,)),
    features=frozenset({"gfx12", "gfx1200", "amd-ocp-fp8"}),
    wave_size=32,
    registers=256,
    shared_bytes=64 << 10,
    banks=Banks(32, 32),
    unit=Unit(
        simds=4, waves_per_simd=16, registers_per_lane=1536, register_granule=24, shared_bytes=128 << 10
    ),
    units=16,
    atoms=(*WMMAS, E4M3_TO_FLOAT32),
    copy_atoms=(buffer_load("buffer_load_b128", 0x31027000, "gfx1200"),),
)
