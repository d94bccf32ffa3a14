"""The quickest ways from a register of weights to float32, for loops that do little else."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats.dtypes import float4_e2m1fn, int4, integer_dtype

NAN_MAGNITUDE = 0xFF


@tz.function
def magnitude_codes(codes: Any) -> Any:
    """Bytes that order as the magnitudes of e4m3 codes do. NAN_MAGNITUDE is the highest."""
    return codes.bitcast(tz.uint8) | 0x80


@tz.function
def split_nibbles(pairs: Any) -> Any:
    """A vector or tile of uint8, with its last axis twice as long: each low nibble, then the high one."""
    if pairs.type.is_vector:
        count = len(pairs)
        return tz.permute(pairs & 15, [lane // 2 + lane % 2 * count for lane in range(2 * count)], pairs >> 4)
    shifts = (tz.span(0, 2) * 4).to(tz.uint8)
    return (pairs.reshape(*pairs.shape, 1) >> shifts & 15).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


@tz.function
def nibble_values(nibbles: Any, element: tz.DType, dtype: tz.DType) -> Any:
    """The exact values of 4-bit codes, each in an unsigned integer of its own, as a float `dtype`."""
    if element.is_integer:
        return ((nibbles.to(tz.int8) ^ 8) - 8).to(dtype)
    codes = nibbles.to(integer_dtype(dtype.bits, signed=False))
    magnitude, half = codes & 7, (dtype.exponent_bias - 1) << dtype.mantissa_bits
    # Code 1 is e2m1's only subnormal, 0.5. The others need just the wider format's bias.
    bits = tz.where(magnitude < 2, magnitude * half, (magnitude << (dtype.mantissa_bits - 1)) + half)
    sign = (codes if dtype.has_negative_zero else tz.where(magnitude == 0, magnitude, codes)) & 8
    return (bits | sign << (dtype.bits - 4)).bitcast(dtype)


@tz.function
def code_values(stored: Any, element: tz.DType, dtype: tz.DType = tz.float32) -> Any:
    """The unscaled values in a vector or tile of any scheme's data, on any target."""
    return nibble_values(split_nibbles(stored), element, dtype) if element.bits == 4 else stored.to(dtype)


class Decoder(NamedTuple):
    """`decode(raw)` gives the values over 2**`exponent`, in `parts` runs: run j holds `codes[j::parts]`."""

    decode: Any
    parts: int
    exponent: int
    # Whether NaN codes come out as numbers, so that the caller has to rule them out.
    hides_nan: bool


@tz.function
def _widen(raw: Any) -> Any:
    return raw.to(tz.float32)


@tz.function
def _low_bytes_times_16(pairs: Any) -> Any:
    return (pairs << 8) >> 4


# One instruction for those two shifts, on a port that they do not use: a tenth of a matrix-vector product.
_VPMADDUBSW = tz.Atom(
    "vpmaddubsw",
    ((tz.int16, 16),),
    (tz.int16, 16),
    _low_bytes_times_16,
    """
    %bytes = bitcast <16 x i16> %0 to <32 x i8>
    %factors = bitcast <16 x i16> splat (i16 16) to <32 x i8>
    %products = call <16 x i16> @llvm.x86.avx2.pmadd.ub.sw(<32 x i8> %factors, <32 x i8> %bytes)
    ret <16 x i16> %products""",
    ("avx2",),
)


@tz.function
def _e4m3_in_place(codes: Any) -> Any:
    """Sign, exponent and mantissa go where float32 has them. Subnormal codes become subnormal floats."""
    pairs = codes.bitcast(tz.int16)
    even = _VPMADDUBSW(pairs) if len(pairs) == 16 else _low_bytes_times_16(pairs)
    even, odd = even.bitcast(tz.uint32), (pairs >> 4).bitcast(tz.uint32)
    return tz.concat(
        *[(word & 0x87F00000).bitcast(tz.float32) for word in (even << 16, odd << 16, even, odd)]
    )


@tz.function
def _e4m3_through_float16(codes: Any) -> Any:
    """The same with float16's fields, which the hardware widens to normal floats."""
    halves = (codes.bitcast(tz.int8).to(tz.int16) << 7).bitcast(tz.uint16) & 0xBF80
    return halves.bitcast(tz.float16).to(tz.float32)


@tz.function
def _bfloat16_in_place(values: Any) -> Any:
    words = values.bitcast(tz.uint32)
    return tz.concat(words << 16, words & 0xFFFF0000).bitcast(tz.float32)


@tz.function
def _int4_in_words(pairs: Any) -> Any:
    words = pairs.bitcast(tz.int32)
    return tz.concat(*[(words << 28 - shift >> 28).to(tz.float32) for shift in range(0, 32, 4)])


@tz.function
def _e2m1_in_place(pairs: Any) -> Any:
    """As for e4m3."""
    words = pairs.bitcast(tz.int32)
    placed = [(words << 28 - shift >> 6).bitcast(tz.uint32) & 0x81C00000 for shift in range(0, 32, 4)]
    return tz.concat(*placed).bitcast(tz.float32)


@tz.function
def _e2m1_in_words(pairs: Any) -> Any:
    nibbles = tz.concat(*[pairs.bitcast(tz.uint32) >> shift & 15 for shift in range(0, 32, 4)])
    return nibble_values(nibbles, float4_e2m1fn, tz.float32)


SAFE = Decoder(_widen, 1, 0, False)
IN_PLACE = Decoder(_e4m3_in_place, 4, 120, True)
THROUGH_FLOAT16 = Decoder(_e4m3_through_float16, 1, 8, True)
BFLOAT16 = Decoder(_bfloat16_in_place, 2, 0, False)
# By element: where subnormal floats are fast or there is no other way, and elsewhere.
_DECODERS = {
    tz.float8_e4m3fn: (IN_PLACE, THROUGH_FLOAT16),
    tz.bfloat16: (BFLOAT16, BFLOAT16),
    int4: (Decoder(_int4_in_words, 8, 0, False),) * 2,
    float4_e2m1fn: (Decoder(_e2m1_in_place, 8, 126, False), Decoder(_e2m1_in_words, 8, 0, False)),
}


@tz.function
def decoder_for(dtype: tz.DType, fast_subnormals: bool, converts_float16: bool) -> Decoder:
    in_place, other = _DECODERS.get(dtype, (SAFE, SAFE))
    return in_place if fast_subnormals or (other is THROUGH_FLOAT16 and not converts_float16) else other


@tz.function
def quickest_decoder(dtype: tz.DType) -> Decoder:
    return decoder_for(dtype, tz.target().fast_subnormals, tz.target().converts_float16)
