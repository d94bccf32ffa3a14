"""Atoms that decode and scale weights two at a time, in the packed form that a 16-bit MMA takes.

NVIDIA's integer conversions are slow, so 4-bit codes are moved into a float's fields instead.
"""

from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16, float16, float32, int32, uint8, uint16
from terrazzo.ir.types import vector_type
from terrazzo.lang.core.values import Vector
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import Atom
from terrazzo.lang.ops.dots import e2m1_values
from terrazzo.lang.ops.vectors import concat
from terrazzo.targets.llvm.emitter import type_text

_BYTE, _FEATURES = ((uint8, 1),), ("sm_80",)
_PAIRS = {bfloat16: "<2 x bfloat>", float16: "<2 x half>"}
# Puts a byte's low nibble in the low half of a word, and its high nibble in the high half.
_SPREAD = """
    %byte = extractelement <1 x i8> %0, i32 0
    %word = zext i8 %byte to i32
    %both = mul i32 %word, u0x1001
    %nibbles = and i32 %both, u0x000F000F"""


def _pair_text(dtype: DType, bits: str, operation: str, constant: int) -> str:
    """Write the end of an atom that reads `bits` as two floats, and combines each with a constant's bits."""
    pair, passed = _PAIRS[dtype], type_text(vector_type(dtype, 2))
    return f"""
        %floats = bitcast i32 {bits} to {pair}
        %constant = bitcast i32 {constant * 0x10001} to {pair}
        %values = {operation} {pair} %floats, %constant
        %result = bitcast {pair} %values to {passed}
        ret {passed} %result"""


@function
def _nibbles(byte: Vector) -> Any:
    return concat(byte & 15, byte >> 4).to(int32)


def _int4_pair(dtype: DType) -> Atom:
    """In the binade whose step is 1, the mantissa `code ^ 8` is worth that binade's start, 8 and the code."""

    @function
    def body(byte: Vector) -> Any:
        return ((_nibbles(byte) ^ 8) - 8).to(dtype)

    zero = (dtype.exponent_bias + dtype.mantissa_bits) << dtype.mantissa_bits | 8
    text = f"{_SPREAD}\n%bits = xor i32 %nibbles, {zero * 0x10001}{_pair_text(dtype, '%bits', 'fsub', zero)}"
    return Atom(f"int4x2.to.{dtype}", _BYTE, (dtype, 2), body, text, _FEATURES)


@function
def _e2m1_pair(byte: Vector) -> Any:
    return e2m1_values(_nibbles(byte)).to(bfloat16)


@function
def _product(a: Vector, b: Vector) -> Any:
    return (a * b).to(bfloat16)


# One multiplication moves the sign and the magnitude to their fields, where they are worth 2**-126 as much.
_E2M1_TEXT = f"""{_SPREAD}
    %moved = mul i32 %nibbles, u0x1040
    %bits = and i32 %moved, u0x81C081C0{_pair_text(bfloat16, "%bits", "fmul", (127 + 126) << 7)}"""
_PRODUCT_TEXT = """
    %a = bitcast <2 x i16> %0 to <2 x bfloat>
    %b = bitcast <2 x i16> %1 to <2 x bfloat>
    %product = fmul <2 x bfloat> %a, %b
    %result = bitcast <2 x bfloat> %product to <2 x i16>
    ret <2 x i16> %result"""

# LLVM would first take the halves apart, which is a third instruction.
_WIDENING_TEXT = """
    %word = bitcast <2 x i16> %0 to i32
    %low = shl i32 %word, 16
    %high = and i32 %word, u0xFFFF0000
    %half = insertelement <2 x i32> poison, i32 %low, i32 0
    %both = insertelement <2 x i32> %half, i32 %high, i32 1
    %result = bitcast <2 x i32> %both to <2 x float>
    ret <2 x float> %result"""


@function
def _widened(pair: Vector) -> Any:
    return (pair.bitcast(uint16).to(int32) << 16).bitcast(float32)


BFLOAT16_WIDENING = Atom(
    "bf16x2.to.float32", ((bfloat16, 2),), (float32, 2), _widened, _WIDENING_TEXT, _FEATURES
)
PAIR_ATOMS = (
    _int4_pair(bfloat16),
    _int4_pair(float16),
    Atom("float4_e2m1fnx2.to.bfloat16", _BYTE, (bfloat16, 2), _e2m1_pair, _E2M1_TEXT, _FEATURES),
    Atom("mul.bf16x2", ((bfloat16, 2),) * 2, (bfloat16, 2), _product, _PRODUCT_TEXT, _FEATURES),
)
