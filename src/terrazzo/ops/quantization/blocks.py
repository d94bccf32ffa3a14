"""The arithmetic of one block: from its largest magnitude (amax) to its scale, and between values and codes.

These work on tiles, vectors and scalars alike, so that any kernel can quantise what it has computed.
"""

import math
from typing import Any, Literal, NamedTuple

import terrazzo as tz
from terrazzo.formats import Scheme

SCALE_ROUNDINGS = ("up", "floor", "even", "ceil")
CODE_ROUNDINGS = ("nearest", "toward-zero")

# A subnormal scale would be too coarse.
_SMALLEST_SCALE = 2.0**-126
_MANTISSA_BITS, _EXPONENT_MASK = 23, 0x7F800000
# Adding this leaves the nearest integer in a float's low bits.
_ROUNDER = 1.5 * 2**23


class Recipe(NamedTuple):
    """A scheme, and the options of `tz.quantize` that are known at compile time.

    Scales that were "searched" are given too, and count on the lowest integer code, which others never use.
    """

    scheme: Scheme
    min_amax: float | None = None
    max_amax: float | None = None
    scale_rounding: str | None = None
    code_rounding: str = "nearest"
    scales: Literal["computed", "given", "searched"] = "computed"

    @tz.function
    def is_static(self) -> bool:
        return self.scales != "computed"

    @tz.function
    def has_exact_reciprocals(self) -> bool:
        is_rounded = self.scale_rounding is not None or self.scheme.scale.is_power_of_two
        return is_rounded and not self.is_static()


@tz.function
def largest_magnitude(values: tz.Value, axis: int | None = None) -> Any:
    """The amax, as float32. It compares the bits as integers, which is faster and puts NaN above all."""
    bits = values.bitcast(tz.int32 if values.dtype.bits == 32 else tz.int16)
    return tz.max(bits & bits.dtype.max, axis).bitcast(values.dtype).to(tz.float32)


@tz.function
def nearest_integer(values: tz.Value, gain: float | tz.Value) -> Any:
    """Round `values * gain` into the low 16 bits of an int32."""
    return tz.fma(values, gain, _ROUNDER).bitcast(tz.int32)


@tz.function
def plain_scale(amax: tz.Value, limit: float) -> tz.Value:
    """The scale that maps `amax` to `limit`. NaN replaces infinity, which would zero finite values."""
    scale = tz.maximum(amax / limit, _SMALLEST_SCALE) + amax * 0.0
    return tz.where(amax == 0, 1.0, scale)


@tz.function
def _power_of_two_scale(amax: tz.Value, element: tz.DType, rounding: str) -> tz.Value:
    top = math.floor(math.log2(element.max))
    dividend = amax / element.max if rounding == "up" else amax * 2.0**-top
    half_step = 1 << (_MANTISSA_BITS - 1 - (element.mantissa_bits if element.is_float else top))
    carry = 0 if rounding == "floor" else half_step if rounding == "even" else (1 << _MANTISSA_BITS) - 1
    scale = ((dividend.bitcast(tz.int32) + carry) & _EXPONENT_MASK).bitcast(tz.float32)
    return tz.where(amax == 0, 1.0, tz.maximum(scale, _SMALLEST_SCALE) + amax * 0.0)


@tz.function
def scale_for(
    amax: tz.Value, recipe: Recipe, ceiling: tz.Scalar | None = None, tensor_scale: tz.Scalar | None = None
) -> tz.Value:
    """A block's scale in float32, exactly as it will be stored. `ceiling` is a run-time `max_amax`."""
    scheme, bounded = recipe.scheme, amax
    for bound in (recipe.max_amax, ceiling):
        if bound is not None:
            bounded = tz.minimum(bounded, bound) + amax * 0.0
    if recipe.min_amax is not None:
        bounded = tz.maximum(bounded, recipe.min_amax)
    if recipe.has_exact_reciprocals():
        return _power_of_two_scale(bounded, scheme.element, recipe.scale_rounding or "up")
    if scheme.scale is tz.float32 and tensor_scale is None:
        return plain_scale(bounded, scheme.element.max)
    scale = bounded / scheme.element.max
    if tensor_scale is not None:
        scale /= tensor_scale
    return storable_scale(scale, scheme.scale) + amax * 0.0


@tz.function
def storable_scale(scale: tz.Value, dtype: tz.DType) -> tz.Value:
    """The nearest scale that `dtype` holds, in float32. It is neither zero nor infinite."""
    smallest = max(2.0 ** (1 - dtype.exponent_bias - dtype.mantissa_bits), _SMALLEST_SCALE)
    size = tz.clamp(abs(scale), smallest, dtype.max).to(dtype).to(tz.float32)
    return tz.where(scale < 0, -size, size)


@tz.function
def _limited(values: tz.Value, low: float, high: float) -> tz.Value:
    """Clamp more quickly than `tz.clamp`, which has to keep NaN."""
    values = tz.where(values < high, values, high)
    return tz.where(values > low, values, low)


@tz.function
def _to_e2m1(values: tz.Value) -> tz.Value:
    """Round to FP4 codes, by adding a number whose last place is the format's step."""
    size = abs(values)
    size = tz.where(size < 6.0, size, 6.0)
    binade = tz.where(size > 1.0, size, 1.0).bitcast(tz.int32) & _EXPONENT_MASK
    steps = tz.fma(binade.bitcast(tz.float32), 2.0**22, size).bitcast(tz.int32)
    return (steps + (binade >> 22) - 254) & 7 | (values.bitcast(tz.int32) >> 28) & 8


@tz.function
def encode(values: tz.Value, scale: tz.Value, recipe: Recipe) -> tz.Value:
    """The codes of `values / scale`, saturated. Each 4-bit code is an int32, from 0 to 15."""
    element = recipe.scheme.element
    scaled = values * (1.0 / scale) if recipe.has_exact_reciprocals() else values / scale
    if element.is_float and element.bits == 4:
        return _to_e2m1(scaled)
    if element.is_float:
        return scaled.to(element)
    scaled = _limited(scaled, -float(element.max + (recipe.scales == "searched")), float(element.max))
    whole = (
        (scaled + _ROUNDER).bitcast(tz.int32) if recipe.code_rounding == "nearest" else scaled.to(tz.int32)
    )
    return whole & 15 if element.bits == 4 else whole.to(element)


@tz.function
def nearest(values: tz.Value, element: tz.DType) -> tz.Value:
    """The value of the nearest of all the codes of `element`, in float32."""
    if not element.is_float:
        return _limited(values, -element.max - 1.0, float(element.max)) + _ROUNDER - _ROUNDER
    if element.bits == 8:
        return values.to(element).to(tz.float32)
    limited = _limited(values, -6.0, 6.0)
    binade = tz.where(abs(limited) > 1.0, abs(limited), 1.0).bitcast(tz.int32) & _EXPONENT_MASK
    rounder = binade.bitcast(tz.float32) * (_ROUNDER / 2)
    return limited + rounder - rounder


@tz.function
def decode(codes: tz.Tile, scheme: Scheme) -> tz.Tile:
    """The unscaled float32 values of codes in the form that `encode` returns."""
    if scheme.element.bits == 8:
        return codes.to(tz.float32)
    if not scheme.element.is_float:
        return (codes << 28 >> 28).to(tz.float32)
    magnitude = codes & 7
    bits = tz.where(magnitude < 2, magnitude * (126 << 23), (magnitude + 252) << 22)
    return (bits | codes >> 3 << 31).bitcast(tz.float32)


@tz.function
def _nibble_shifts() -> tz.Tile:
    return (tz.span(0, 2) * 4).to(tz.int32)[None, :]


@tz.function
def pack_nibbles(codes: tz.Tile) -> tz.Tile:
    """Pack a 1-D tile of 4-bit codes into half as many bytes."""
    return tz.sum(codes.reshape(codes.shape[0] // 2, 2) << _nibble_shifts(), axis=1).to(tz.uint8)


@tz.function
def unpack_nibbles(pairs: tz.Tile) -> tz.Tile:
    return (pairs.to(tz.int32)[:, None] >> _nibble_shifts() & 15).reshape(2 * pairs.shape[0])
