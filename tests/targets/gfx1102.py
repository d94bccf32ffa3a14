"""A chip that Terrazzo does not ship, in one file: gfx1102 (RDNA 3, Radeon RX 7600)."""

from terrazzo.formats.dtypes import bfloat16, float16
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.amd.atoms import Family, buffer_load
from terrazzo.targets.amd.backend import NO_HALF_REGISTERS, TRIPLE, AmdBackend
from terrazzo.targets.gpu.target import GpuTarget, Unit
from terrazzo.targets.llvm.codegen import Machine

WMMA = Family("gfx1102", wave_size=32, result_run=1, arguments="{a}, {b}, {c}", steps_along_k=True)
GFX1102 = GpuTarget(
    name="gfx1102",
    backend=AmdBackend(Machine(TRIPLE, "gfx1102"), feature_fixups=(NO_HALF_REGISTERS,)),
    features=frozenset({"gfx11", "gfx1102"}),
    wave_size=32,
    registers=256,
    shared_bytes=64 << 10,
    banks=Banks(32, 32),
    unit=Unit(
        simds=4, waves_per_simd=16, registers_per_lane=1024, register_granule=16, shared_bytes=128 << 10
    ),
    units=16,
    atoms=(
        WMMA.atom("v_wmma_f32_16x16x16_bf16", bfloat16, 16, "<16 x i16>"),
        WMMA.atom("v_wmma_f32_16x16x16_f16", float16, 16, "<16 x half>"),
    ),
    copy_atoms=(buffer_load("buffer_load_b128", 0x31027000, "gfx1102"),),
)
