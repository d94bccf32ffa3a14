"""How the chips differ in what their instructions do."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Facts:
    generation: int
    fp8: str = "float8_e4m3fn"
    bf8: str = "float8_e5m2"
    lds_counter: int = 63  # The most LDS operations that a wave can have in flight.
    m0_lds_bits: int = 18  # Of the address at which a load to LDS starts.
    has_clusters: bool = False
    has_wide_buffers: bool = False  # A descriptor has a 57-bit base and a 45-bit size.
    has_signed_offsets: bool = False  # Of a vector register from a scalar base.
    has_high_bf16_constants: bool = False  # An inline constant is an f32, and op_sel has to pick its top.
    repeats_packed_scalars: bool = False  # Packed f32 instructions read 32 bits of a scalar, for both halves.


_CDNA = Facts(9, lds_counter=15)
FACTS = {
    "gfx942": replace(_CDNA, fp8="float8_e4m3fnuz", bf8="float8_e5m2fnuz", m0_lds_bits=16),
    "gfx950": _CDNA,
    "gfx1201": Facts(12),
    "gfx1250": Facts(
        12,
        has_clusters=True,
        has_wide_buffers=True,
        has_signed_offsets=True,
        has_high_bf16_constants=True,
        repeats_packed_scalars=True,
    ),
}

# The high words of flat addresses that mean LDS and scratch. No host address is as large.
SHARED_APERTURE, PRIVATE_APERTURE = 0x1000_0000, 0x2000_0000
APERTURE_BITS = 26  # gfx1250 puts the lane's number in the high word of a scratch address.

# Fields of the MODE register.
KEEPS_INPUT_SUBNORMALS, KEEPS_OUTPUT_SUBNORMALS, SATURATES_NARROW_FLOATS = 1 << 4, 1 << 5, 1 << 23
FIXED_MODE_BITS, FIXED_MODE = 0xCF, 0xC0  # Rounding to nearest, and subnormals in f16 and f64.
