"""What the CDNA chips share: MFMAs, buffer loads, the compute unit and hazard fix-ups."""

from functools import partial
from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16, float16, float32, int8, uint16
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import Atom, MatrixAtom
from terrazzo.targets.amd.atoms import Family, buffer_load
from terrazzo.targets.amd.backend import TRIPLE, AmdBackend
from terrazzo.targets.amd.hazards import separate_across_branches, separate_unlike_mfmas
from terrazzo.targets.gpu.target import Unit
from terrazzo.targets.llvm.codegen import Machine

MFMA = Family("cdna", 64, 4, "{a}, {b}, {c}, i32 0, i32 0, i32 0")
COMMON_MFMAS = (
    MFMA.atom("v_mfma_f32_16x16x16_bf16", bfloat16, 4, "<4 x i16>", "mfma.f32.16x16x16bf16.1k"),
    MFMA.atom("v_mfma_f32_16x16x16_f16", float16, 4, "<4 x half>", "mfma.f32.16x16x16f16"),
    MFMA.atom("v_mfma_i32_16x16x32_i8", int8, 8, "i64"),
    MFMA.atom("v_mfma_f32_16x16x4_f32", float32, 1, "float", "mfma.f32.16x16x4f32"),
    MFMA.atom("v_mfma_f32_32x32x8_bf16", bfloat16, 4, "<4 x i16>", "mfma.f32.32x32x8bf16.1k"),
    MFMA.atom("v_mfma_f32_32x32x8_f16", float16, 4, "<4 x half>", "mfma.f32.32x32x8f16"),
    MFMA.atom("v_mfma_i32_32x32x16_i8", int8, 8, "i64"),
    MFMA.atom("v_mfma_f32_32x32x2_f32", float32, 1, "float", "mfma.f32.32x32x2f32"),
)


@function
def _same(values: Any) -> Any:
    return values


# MFMAs read operands from accumulator registers too. Those that wait there leave LLVM's scheduler the others.
PARK = Atom(
    "park.b16x8",
    ((uint16, 8),),
    (uint16, 8),
    _same,
    llvm="""%words = bitcast <8 x i16> %0 to <4 x i32>
        %parked = call <4 x i32> asm "", "=a,0"(<4 x i32> %words) nounwind willreturn memory(none)
        %values = bitcast <4 x i32> %parked to <8 x i16>
        ret <8 x i16> %values""",
    features=("cdna",),
)

RAW_BUFFER = 0x27000
BUFFER_LOAD = buffer_load("buffer_load_dwordx4", RAW_BUFFER, "cdna")


def fp8_mfmas(chip: str, dtype: DType, together: int = 1) -> list[MatrixAtom]:
    """Build the FP8 MFMAs. The same two instructions read e4m3fnuz on CDNA 3, and e4m3fn on CDNA 4."""
    family = MFMA._replace(feature=chip, block=(together, 1))
    return [family.atom(f"v_mfma_f32_{shape}_fp8_fp8", dtype, 8, "i64") for shape in ("16x16x32", "32x32x16")]


def cdna_backend(cpu: str, generation: int) -> AmdBackend:
    fixups = (separate_unlike_mfmas, partial(separate_across_branches, generation=generation))
    return AmdBackend(Machine(TRIPLE, cpu), assembly_fixups=fixups, buffer_flags=RAW_BUFFER)


def cdna_unit(shared_bytes: int) -> Unit:
    return Unit(
        simds=4,
        waves_per_simd=8,
        registers_per_lane=512,
        register_granule=8,
        shared_bytes=shared_bytes,
        scalar_registers=800,
    )


def lane_ranges(*runs: tuple[int, int]) -> tuple[int, ...]:
    return tuple(lane for first, last in runs for lane in range(first, last + 1))
