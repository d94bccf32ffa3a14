"""float32 to E4M3 on AVX2. Its packs saturate, which LLVM's truncations do not."""

from typing import Any

from terrazzo.formats.dtypes import float8_e4m3fn, float32
from terrazzo.lang.atoms import Atom
from terrazzo.lang.functions import function
from terrazzo.lang.vectors import concat

_INTS, _FLOATS, _WORDS, _BYTES = "<8 x i32>", "<8 x float>", "<16 x i16>", "<32 x i8>"
_SMALLEST_NORMAL = 121 << 23
# 480, which would have NaN's code if that were a number.
_BEYOND_LARGEST = 0x43F00000
# 2**20 moves a binade's last place to E4M3's. The low bits take away the two formats' difference in bias.
_ANCHOR = (127 + 20) << 23 | (1 << 16) - 8 * (121 + 20)


@function
def _in_halves(values: Any) -> Any:
    """These are too short for the atom, so they take the portable conversion."""
    return concat(values[:16].to(float8_e4m3fn), values[16:].to(float8_e4m3fn))


def _codes_times_16(n: int) -> str:
    """The float adder rounds. Its sum has the mantissa in the low word, and the exponent in the high."""
    lanes = ", ".join(f"i32 {8 * n + lane}" for lane in range(8))
    return f"""
        %x{n} = shufflevector <32 x float> %0, <32 x float> poison, {_INTS} <{lanes}>
        %bits{n} = bitcast {_FLOATS} %x{n} to {_INTS}
        %abs{n} = call {_FLOATS} @llvm.fabs.v8f32({_FLOATS} %x{n})
        %capped{n} = call {_FLOATS} @llvm.x86.avx.min.ps.256({_FLOATS} splat (float 448.0), {_FLOATS} %abs{n})
        %or.nan{n} = bitcast {_FLOATS} %capped{n} to {_INTS}
        %size{n} = call {_INTS} @llvm.umin.v8i32({_INTS} %or.nan{n}, {_INTS} splat (i32 {_BEYOND_LARGEST}))
        %normal{n} = call {_INTS} @llvm.umax.v8i32({_INTS} %size{n}, {_INTS} splat (i32 {_SMALLEST_NORMAL}))
        %binade{n} = and {_INTS} %normal{n}, splat (i32 {0xFF << 23})
        %power{n} = bitcast {_INTS} %binade{n} to {_FLOATS}
        %value{n} = bitcast {_INTS} %size{n} to {_FLOATS}
        %sum{n} = call {_FLOATS} @llvm.fma.v8f32({_FLOATS} %power{n}, {_FLOATS} %anchor, {_FLOATS} %value{n})
        %words{n} = bitcast {_FLOATS} %sum{n} to {_WORDS}
        %codes{n} = call {_INTS} @llvm.x86.avx2.pmadd.wd({_WORDS} %words{n}, {_WORDS} %weights)"""


def _packed(name: str, shift: int) -> str:
    pairs = "".join(
        f"""
        %{name}.words{n} = call {_WORDS} @llvm.x86.avx2.packssdw({_INTS} %{name}{n}, {_INTS} %{name}{n + 1})
        %{name}.final{n} = ashr {_WORDS} %{name}.words{n}, splat (i16 {shift})"""
        for n in (0, 2)
    )
    return f"""{pairs}
        %{name} = call {_BYTES} @llvm.x86.avx2.packsswb({_WORDS} %{name}.final0, {_WORDS} %{name}.final2)"""


# Packing works within each half of a register, so a last permute puts the words in order.
_TEXT = f"""
    %anchor = bitcast {_INTS} splat (i32 {_ANCHOR}) to {_FLOATS}
    %weights = bitcast {_INTS} splat (i32 {1 << 16 | 16}) to {_WORDS}
    {"".join(map(_codes_times_16, range(4)))}{_packed("codes", 4)}{_packed("bits", 0)}
    %signs = and {_BYTES} %bits, splat (i8 128)
    %signed = or {_BYTES} %codes, %signs
    %mixed = bitcast {_BYTES} %signed to {_INTS}
    %ordered = shufflevector {_INTS} %mixed, {_INTS} poison,
        {_INTS} <i32 0, i32 4, i32 1, i32 5, i32 2, i32 6, i32 3, i32 7>
    %result = bitcast {_INTS} %ordered to {_BYTES}
    ret {_BYTES} %result"""

TO_E4M3 = Atom("vpacksswb", ((float32, 32),), (float8_e4m3fn, 32), _in_halves, _TEXT, ("avx2", "fma"))
