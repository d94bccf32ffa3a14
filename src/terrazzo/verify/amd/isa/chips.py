"""The AMD chips that can be decoded, checked and emulated, and how they differ."""

from dataclasses import dataclass, replace

__all__ = ["CHIPS", "Chip", "chip_named", "name_of_machine"]


@dataclass(frozen=True)
class Chip:
    name: str
    generation: int  # Of the instruction encodings: 9, 11 or 12.
    lds_bytes: int
    vgpr_granules: dict[int, int]  # By wave size: the unit in which the descriptor counts VGPRs.
    has_agprs: bool = False
    has_vgpr_banks: bool = False
    has_tensor_dma: bool = False
    fp8: str = "float8_e4m3fn"
    bf8: str = "float8_e5m2"
    lds_counter: int = 63  # The most LDS operations that a wave can have in flight.
    m0_lds_bits: int = 18  # Of the address at which a load to LDS starts.
    has_clusters: bool = False
    has_wide_buffers: bool = False  # A descriptor has a 57-bit base and a 45-bit size.
    has_signed_offsets: bool = False  # Of a vector register from a scalar base.
    has_high_bf16_constants: bool = False  # An inline constant is an f32, and op_sel has to pick its top.
    repeats_packed_scalars: bool = False  # Packed f32 instructions read 32 bits of a scalar, for both halves.
    misforwards_slow_results: bool = False  # Those of transcendentals, and within a 64-bit multiply-add.
    misforwards_scalars: bool = False  # Writes to a pair of SGPRs that the VALU has read.


_GFX950 = Chip("gfx950", 9, 160 << 10, {64: 8}, has_agprs=True, lds_counter=15)
_GFX942 = replace(
    _GFX950, name="gfx942", lds_bytes=64 << 10, fp8="float8_e4m3fnuz", bf8="float8_e5m2fnuz", m0_lds_bits=16
)
_GFX1151 = Chip("gfx1151", 11, 64 << 10, {32: 8, 64: 4})
_GFX1100 = replace(_GFX1151, name="gfx1100", misforwards_slow_results=True)
_GFX1201 = Chip("gfx1201", 12, 64 << 10, {32: 8, 64: 4}, misforwards_scalars=True)
_GFX1200 = replace(_GFX1201, name="gfx1200")
_GFX1250 = Chip(
    "gfx1250",
    12,
    320 << 10,
    {32: 16},
    has_vgpr_banks=True,
    has_tensor_dma=True,
    has_clusters=True,
    has_wide_buffers=True,
    has_signed_offsets=True,
    has_high_bf16_constants=True,
    repeats_packed_scalars=True,
)
CHIPS = {chip.name: chip for chip in (_GFX942, _GFX950, _GFX1100, _GFX1151, _GFX1200, _GFX1201, _GFX1250)}

# EF_AMDGPU_MACH, from LLVM's AMDGPUUsage. Chips outside CHIPS are here so that a refusal can name them.
_MACHINES = {
    0x2C: "gfx900",
    0x2F: "gfx906",
    0x30: "gfx908",
    0x36: "gfx1030",
    0x3F: "gfx90a",
    0x41: "gfx1100",
    0x46: "gfx1101",
    0x47: "gfx1102",
    0x48: "gfx1200",
    0x49: "gfx1250",
    0x4A: "gfx1151",
    0x4C: "gfx942",
    0x4E: "gfx1201",
    0x4F: "gfx950",
}

# The high words of flat addresses that mean LDS and scratch. No host address is as large.
SHARED_APERTURE, PRIVATE_APERTURE = 0x1000_0000, 0x2000_0000
APERTURE_BITS = 26  # gfx1250 puts the lane's number in the high word of a scratch address.

# Hardware registers, as `s_setreg` and `s_getreg` number them.
MODE_REGISTER, SCHEDULING_REGISTER, CLUSTER_REGISTER = 1, 26, 28

# Fields of the MODE register.
VSKIP_BIT = 28
KEEPS_INPUT_SUBNORMALS, KEEPS_OUTPUT_SUBNORMALS, SATURATES_NARROW_FLOATS = 1 << 4, 1 << 5, 1 << 23
FIXED_MODE_BITS, FIXED_MODE = 0xCF, 0xC0  # Rounding to nearest, and subnormals in f16 and f64.


def name_of_machine(elf_flags: int) -> str:
    return _MACHINES.get(elf_flags & 0xFF, f"AMD GPU {elf_flags & 0xFF:#x}")


def chip_named(name: str) -> Chip:
    if name not in CHIPS:
        raise ValueError(f"{name} is not supported: the chips are {', '.join(CHIPS)}")
    return CHIPS[name]
