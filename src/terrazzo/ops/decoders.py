"""Conversions from quantised codes to floats: portable ones, and bit tricks for the CPU's inner loops."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import terrazzo as tz
from terrazzo.formats.dtypes import float4_e2m1fn, int4, integer_dtype
from terrazzo.ops.cpu_atoms import maddubs

NAN_MAGNITUDE = 0xFF

_Shaped = TypeVar("_Shaped", bound=tz.Value)


@tz.function
def magnitude_codes(codes: tz.Vector) -> tz.Vector:
    """Map e4m3 codes to bytes that order as their magnitudes do. NAN_MAGNITUDE is the highest."""
    return codes.bitcast(tz.uint8) | 0x80


@tz.function
def split_nibbles(pairs: _Shaped) -> _Shaped:
    """Unpack each uint8 into its low nibble and then its high one, which doubles the last axis."""
    if pairs.type.is_vector:
        order = [lane // 2 + lane % 2 * len(pairs) for lane in range(2 * len(pairs))]
        return tz.permute(pairs & 15, order, pairs >> 4)  # type: ignore[return-value]
    shifts = (tz.span(0, 2) * 4).to(tz.uint8)
    return (pairs.reshape(*pairs.shape, 1) >> shifts & 15).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


@tz.function
def nibble_values(nibbles: _Shaped, element: tz.DType, dtype: tz.DType) -> _Shaped:
    """Convert unpacked 4-bit codes exactly to a float `dtype`."""
    if element.is_integer:
        return ((nibbles.to(tz.int8) ^ 8) - 8).to(dtype)
    codes = nibbles.to(integer_dtype(dtype.bits, signed=False))
    magnitude, half = codes & 7, (dtype.exponent_bias - 1) << dtype.mantissa_bits
    # Code 1 is e2m1's only subnormal, 0.5. The others need just the wider format's bias.
    bits = tz.where(magnitude < 2, magnitude * half, (magnitude << (dtype.mantissa_bits - 1)) + half)
    sign = (codes if dtype.has_negative_zero else tz.where(magnitude == 0, magnitude, codes)) & 8
    return (bits | sign << (dtype.bits - 4)).bitcast(dtype)


@tz.function
def code_values(stored: _Shaped, element: tz.DType, dtype: tz.DType = tz.float32) -> _Shaped:
    """Convert any scheme's stored codes to floats, without their scales, on any target."""
    if element.bits != 4:
        return stored.to(dtype)
    atom = tz.target().find_atom(f"{element}x2.to.{dtype}")
    if atom is not None and stored.type.is_tile:
        return atom(stored)
    return nibble_values(split_nibbles(stored), element, dtype)


class Decoder(NamedTuple):
    """`decode(codes)` gives the values over 2**`exponent`, in `parts` pieces: j holds `codes[j::parts]`."""

    decode: Callable[[tz.Vector], tz.Vector]
    parts: int
    exponent: int
    # Whether NaN codes come out as numbers, so that the caller has to rule them out.
    hides_nan: bool


@tz.function
def _widen(codes: tz.Vector) -> tz.Vector:
    return codes.to(tz.float32)


@tz.function
def _e4m3_in_place(codes: tz.Vector) -> tz.Vector:
    """Move e4m3's sign, exponent and mantissa into float32's fields. Subnormal codes stay subnormal."""
    pairs = codes.bitcast(tz.int16)
    if len(pairs) == 16:  # on AVX2, one multiply instead of two shifts saves a tenth of a GEMV's time
        even = maddubs(tz.splat(16, 16, tz.int16).bitcast(tz.uint8), pairs.bitcast(tz.int8))
    else:
        even = (pairs << 8) >> 4
    even, odd = even.bitcast(tz.uint32), (pairs >> 4).bitcast(tz.uint32)
    return tz.concat(
        *[(word & 0x87F00000).bitcast(tz.float32) for word in (even << 16, odd << 16, even, odd)]
    )


@tz.function
def _e4m3_through_float16(codes: tz.Vector) -> tz.Vector:
    """Move e4m3's fields into float16's, which the hardware widens to normal float32 values."""
    halves = (codes.bitcast(tz.int8).to(tz.int16) << 7).bitcast(tz.uint16) & 0xBF80
    return halves.bitcast(tz.float16).to(tz.float32)


@tz.function
def _bfloat16_in_place(values: tz.Vector) -> tz.Vector:
    words = values.bitcast(tz.uint32)
    return tz.concat(words << 16, words & 0xFFFF0000).bitcast(tz.float32)


@tz.function
def _int4_in_words(pairs: tz.Vector) -> tz.Vector:
    words = pairs.bitcast(tz.int32)
    return tz.concat(*[(words << 28 - shift >> 28).to(tz.float32) for shift in range(0, 32, 4)])


@tz.function
def _e2m1_in_place(pairs: tz.Vector) -> tz.Vector:
    """Move e2m1's sign, exponent and mantissa into float32's fields. Subnormal codes stay subnormal."""
    words = pairs.bitcast(tz.int32)
    placed = [(words << 28 - shift >> 6).bitcast(tz.uint32) & 0x81C00000 for shift in range(0, 32, 4)]
    return tz.concat(*placed).bitcast(tz.float32)


@tz.function
def _e2m1_in_words(pairs: tz.Vector) -> tz.Vector:
    nibbles = tz.concat(*[pairs.bitcast(tz.uint32) >> shift & 15 for shift in range(0, 32, 4)])
    return nibble_values(nibbles, float4_e2m1fn, tz.float32)


PORTABLE = Decoder(_widen, 1, 0, False)
IN_PLACE = Decoder(_e4m3_in_place, 4, 120, True)
THROUGH_FLOAT16 = Decoder(_e4m3_through_float16, 1, 8, True)
BFLOAT16 = Decoder(_bfloat16_in_place, 2, 0, False)
# By code format: the decoder that may yield subnormals, and the one for CPUs where those are slow.
_DECODERS = {
    tz.float8_e4m3fn: (IN_PLACE, THROUGH_FLOAT16),
    tz.bfloat16: (BFLOAT16, BFLOAT16),
    int4: (Decoder(_int4_in_words, 8, 0, False),) * 2,
    float4_e2m1fn: (Decoder(_e2m1_in_place, 8, 126, False), Decoder(_e2m1_in_words, 8, 0, False)),
}


@tz.function
def decoder_for(dtype: tz.DType, fast_subnormals: bool, converts_float16: bool) -> Decoder:
    in_place, other = _DECODERS.get(dtype, (PORTABLE, PORTABLE))
    return in_place if fast_subnormals or (other is THROUGH_FLOAT16 and not converts_float16) else other


@tz.function
def quickest_decoder(dtype: tz.DType) -> Decoder:
    """The target's fastest decoder for codes of `dtype`."""
    return decoder_for(dtype, tz.target().fast_subnormals, tz.target().converts_float16)


class ChunkDecoder(NamedTuple):
    """Converts codes of the format `element` to a 16-bit float. `decode` is the `convert` of a `tz.Feed`."""

    element: tz.DType
    dtype: tz.DType

    @tz.function
    def decode(self, chunk: tz.Vector) -> tz.Vector:
        if self.element.bits != 4:
            return chunk.to(self.dtype)
        decoder, count = _DECODERS[self.element][0], 2 * len(chunk)
        order = [
            lane % decoder.parts * (count // decoder.parts) + lane // decoder.parts for lane in range(count)
        ]
        values = tz.permute(decoder.decode(chunk), order)
        values = values * 2.0**decoder.exponent if decoder.exponent else values
        if self.dtype is tz.bfloat16:  # there is nothing to round
            return (values.bitcast(tz.int32) >> 16).to(tz.int16).bitcast(self.dtype)
        return values.to(self.dtype)
