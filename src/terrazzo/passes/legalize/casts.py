"""Conversions that LLVM would turn into a library call for each element, written to vectorise."""

from typing import Any

from terrazzo.formats.dtypes import (
    DType,
    bfloat16,
    bool_,
    float8_e4m3fn,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    uint8,
    uint16,
)
from terrazzo.ir.nodes import Op
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.ops.maths import minimum
from terrazzo.lang.ops.vectors import concat
from terrazzo.passes.legalize.floats import SIGN

_INFINITY = 0x7F800000
_NAN = 0x7FC00000


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def expand_cast(op: Op) -> Any:
    """Trace a cast's replacement, or return None if the target has an instruction for it."""
    x, dtype, target = Value(op.operands[0]), op.result.type.dtype, current().target
    if atom := target.conversion_atom(x.dtype, dtype, x.type.size):
        lanes = atom.result[1]
        return concat(*(atom(x[start : start + lanes]) for start in range(0, len(x), lanes)))
    if _is_narrow(x.dtype) or _is_narrow(dtype):
        # Bytes are exact in bfloat16, so there is nothing to round, unless a GPU's instruction also packs.
        packs = target.is_gpu and target.conversion_atom(float32, bfloat16, x.type.size)
        if x.dtype.bits == 8 and dtype is bfloat16 and not packs:
            return (x.to(float32).bitcast(int32) >> 16).to(int16).bitcast(dtype)
        if dtype is float32 and target.conversion_atom(x.dtype, float16, x.type.size):
            return x.to(float16).to(dtype)
        if float32 not in (x.dtype, dtype):
            would_round_twice = _is_narrow(dtype) and x.dtype.bits >= 32
            return (round_to_odd(x) if would_round_twice else x.to(float32)).to(dtype)
        if float16 in (x.dtype, dtype) and target.converts_float16:
            return None
        return widen(x) if dtype is float32 else narrow(x, dtype)
    if dtype is bool_:
        return x != 0
    if x.dtype.is_float and dtype.is_integer and "in_range" not in op.attrs:
        return saturate(x, dtype)
    return None


def _codes(dtype: DType) -> DType:
    return int8 if dtype.bits == 8 else int16


def _top_code(dtype: DType) -> int:
    """Return the code of infinity, or else of the largest number. Higher codes are NaN."""
    all_ones = (1 << (dtype.bits - 1)) - 1
    if not dtype.has_negative_zero:
        return all_ones
    return all_ones >> dtype.mantissa_bits << dtype.mantissa_bits if dtype.has_infinity else all_ones - 1


def widen(x: Value) -> Any:
    """Convert a narrow float to float32, exactly."""
    dtype = x.dtype
    if dtype is bfloat16:
        return (x.bitcast(uint16).to(int32) << 16).bitcast(float32)
    if dtype.is_power_of_two:
        code = x.bitcast(uint8).to(int32)
        return where((code == 0) | (code == 255), code << 23 | 1 << 22, code << 23).bitcast(float32)
    if dtype is float8_e4m3fn and current().target.converts_float16:
        # As float16 the code is worth 1/256. Bit 14 holds a copy of the sign, and has to say "NaN" instead:
        # adding one to the code carries into it just when the code is NaN.
        half = x.bitcast(int8).to(int16) << 7
        return (half ^ ((half + 0x80) & 0x4000)).bitcast(float16).to(float32) * 256.0
    code = x.bitcast(_codes(dtype)).to(int32)
    magnitude, shift = code & ((1 << (dtype.bits - 1)) - 1), 23 - dtype.mantissa_bits
    normal = (magnitude << shift) + ((127 - dtype.exponent_bias) << 23)
    subnormal = (magnitude.to(float32) * 2.0 ** (1 - dtype.exponent_bias - dtype.mantissa_bits)).bitcast(
        int32
    )
    bits = where(magnitude < 1 << dtype.mantissa_bits, subnormal, normal)
    if not dtype.has_negative_zero:
        return where(code == -128, _NAN, bits | (code & SIGN)).bitcast(float32)
    is_special = magnitude >= _top_code(dtype) + (not dtype.has_infinity)
    return (where(is_special, bits | _INFINITY, bits) | (code & SIGN)).bitcast(float32)


def narrow(x: Value, dtype: DType) -> Any:
    """Round float32 to a narrow float: ties go to even, and a format without infinity saturates."""
    bits, shift = x.bitcast(int32), 23 - dtype.mantissa_bits
    magnitude = bits & ~SIGN

    def rounded(bits: Value) -> Any:
        return (bits + ((1 << (shift - 1)) - 1) + ((bits >> shift) & 1)) >> shift

    if dtype is bfloat16:
        return rounded(where(x != x, _NAN, bits)).to(int16).bitcast(dtype)
    if dtype.is_power_of_two:  # ties go up, and what is not positive is NaN
        code = where(bits < 1 << 23, (bits > 1 << 22).to(int32), minimum((bits + (1 << 22)) >> 23, 254))
        return where((bits <= 0) | (bits > _INFINITY), 255, code).to(uint8).bitcast(dtype)
    normal = rounded(magnitude) - ((127 - dtype.exponent_bias) << dtype.mantissa_bits)
    # Adding a number whose last place is the smallest subnormal makes the float adder do the rounding.
    anchor = 1 - dtype.exponent_bias + shift
    subnormal = (abs(x) + 2.0**anchor).bitcast(int32) - ((127 + anchor) << 23)
    code = minimum(where(magnitude < (128 - dtype.exponent_bias) << 23, subnormal, normal), _top_code(dtype))
    sign_bit = 1 << (dtype.bits - 1)
    sign = (bits >> 31) & -sign_bit
    if dtype.has_negative_zero:
        code = where(magnitude > _INFINITY, sign_bit - 1, code) | sign
    else:
        code = where(magnitude > _INFINITY, -sign_bit, where(code == 0, 0, code | sign))
    return code.to(_codes(dtype)).bitcast(dtype)


def round_to_odd(x: Value) -> Any:
    """Convert a wide number to float32, rounding to odd so that a second rounding adds no error."""
    if x.dtype.is_integer and x.dtype.bits == 64:
        spare = (1 << 11) - 1  # the bits that float64 may have no room for
        x = where(abs(x.to(float64)) < 2.0**53, x, (x | ((x & spare) + spare)) >> 11 << 11)
    x = x.to(float64)
    nearest = x.to(float32)
    towards_zero = nearest.bitcast(int32) - (abs(nearest) > abs(x))
    return (towards_zero | (nearest != x)).bitcast(float32)


def saturate(x: Value, dtype: DType) -> Any:
    """Convert a float to an integer: truncated, clamped to the range, and 0 for NaN."""
    truncated = emit("cast", (x,), x.type.with_dtype(dtype), in_range=True)
    limited = where(x >= float(dtype.max + 1), dtype.max, where(x <= float(dtype.min), dtype.min, truncated))
    return where(x != x, 0, limited)
