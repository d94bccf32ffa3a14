"""float32 to E4M3 and to bfloat16 on x86, in fewer instructions than the portable conversions take."""

from typing import Any

from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float32
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import Atom
from terrazzo.lang.ops.vectors import concat

_SMALLEST_NORMAL = 121 << 23
# 480, which would have NaN's code if that were a number.
_BEYOND_LARGEST = 0x43F00000
# 2**20 moves a binade's last place to E4M3's. The low bits take away the two formats' difference in bias.
_ANCHOR = (127 + 20) << 23 | (1 << 16) - 8 * (121 + 20)
# By the lanes of a register: the intrinsics of vpmaddwd, vpackssdw and vpacksswb.
_INTRINSICS = {
    8: ("avx2.pmadd.wd", "avx2.packssdw", "avx2.packsswb"),
    16: ("avx512.pmaddw.d.512", "avx512.packssdw.512", "avx512.packsswb.512"),
}


@function
def _e4m3_in_pieces(values: Any) -> Any:
    """These are too short for an atom, so they take the portable conversion."""
    return concat(*[values[start : start + 16].to(float8_e4m3fn) for start in range(0, len(values), 16)])


@function
def _bfloat16_in_pieces(values: Any) -> Any:
    return concat(values[:16].to(bfloat16), values[16:].to(bfloat16))


def _picks(lanes: Any) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _e4m3_text(lanes: int) -> str:
    """For four registers. x86's packs saturate, which LLVM's truncations do not."""
    ints, floats, whole = f"<{lanes} x i32>", f"<{lanes} x float>", f"<{4 * lanes} x float>"
    words, octets = f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    multiply_add, pack_ints, pack_words = (f"@llvm.x86.{name}" for name in _INTRINSICS[lanes])

    def codes_times_16(n: int) -> str:
        """The float adder rounds. Its sum has the mantissa in the low word, and the exponent in the high."""
        return f"""
        %x{n} = shufflevector {whole} %0, {whole} poison, {_picks(range(n * lanes, (n + 1) * lanes))}
        %bits{n} = bitcast {floats} %x{n} to {ints}
        %abs{n} = call {floats} @llvm.fabs.v{lanes}f32({floats} %x{n})
        %over{n} = fcmp ogt {floats} %abs{n}, splat (float 448.0)
        %capped{n} = select <{lanes} x i1> %over{n}, {floats} splat (float 448.0), {floats} %abs{n}
        %or.nan{n} = bitcast {floats} %capped{n} to {ints}
        %size{n} = call {ints} @llvm.umin.v{lanes}i32({ints} %or.nan{n}, {ints} splat (i32 {_BEYOND_LARGEST}))
        %big{n} = call {ints} @llvm.umax.v{lanes}i32({ints} %size{n}, {ints} splat (i32 {_SMALLEST_NORMAL}))
        %binade{n} = and {ints} %big{n}, splat (i32 {0xFF << 23})
        %unit{n} = bitcast {ints} %binade{n} to {floats}
        %value{n} = bitcast {ints} %size{n} to {floats}
        %sum{n} = call {floats} @llvm.fma.v{lanes}f32({floats} %unit{n}, {floats} %anchor, {floats} %value{n})
        %words{n} = bitcast {floats} %sum{n} to {words}
        %codes{n} = call {ints} {multiply_add}({words} %words{n}, {words} %weights)"""

    def packed(name: str, shift: int) -> str:
        pairs = "".join(
            f"""
        %{name}.words{n} = call {words} {pack_ints}({ints} %{name}{n}, {ints} %{name}{n + 1})
        %{name}.final{n} = ashr {words} %{name}.words{n}, splat (i16 {shift})"""
            for n in (0, 2)
        )
        return f"""{pairs}
        %{name} = call {octets} {pack_words}({words} %{name}.final0, {words} %{name}.final2)"""

    # Packing works within each 16 bytes of a register, so a last permute puts the words in order.
    order = [4 * part + n for n in range(4) for part in range(lanes // 4)]
    return f"""
        %anchor = bitcast {ints} splat (i32 {_ANCHOR}) to {floats}
        %weights = bitcast {ints} splat (i32 {1 << 16 | 16}) to {words}
        {"".join(map(codes_times_16, range(4)))}{packed("codes", 4)}{packed("bits", 0)}
        %signs = and {octets} %bits, splat (i8 128)
        %signed = or {octets} %codes, %signs
        %mixed = bitcast {octets} %signed to {ints}
        %ordered = shufflevector {ints} %mixed, {ints} poison, {_picks(order)}
        %result = bitcast {ints} %ordered to {octets}
        ret {octets} %result"""


def _to_e4m3(lanes: int, *features: str) -> Atom:
    operand, result = (float32, 4 * lanes), (float8_e4m3fn, 4 * lanes)
    return Atom("vpacksswb", (operand,), result, _e4m3_in_pieces, _e4m3_text(lanes), features)


TO_E4M3_256 = _to_e4m3(8, "avx2", "fma")
TO_E4M3_512 = _to_e4m3(16, "avx512bw")

# The instruction flushes subnormals, and keeps the payload of a NaN. Those rare values round as integers.
_BFLOAT16_TEXT = f"""
    %low = shufflevector <32 x float> %0, <32 x float> poison, {_picks(range(16))}
    %high = shufflevector <32 x float> %0, <32 x float> poison, {_picks(range(16, 32))}
    %rare.low = call <16 x i1> @llvm.x86.avx512.fpclass.ps.512(<16 x float> %low, i32 {0b1010_0001})
    %rare.high = call <16 x i1> @llvm.x86.avx512.fpclass.ps.512(<16 x float> %high, i32 {0b1010_0001})
    %rare = or <16 x i1> %rare.low, %rare.high
    %any = call i1 @llvm.vector.reduce.or.v16i1(<16 x i1> %rare)
    br i1 %any, label %exact, label %quick, !prof !{{!"branch_weights", i32 1, i32 2000}}
quick:
    %halves = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float> %high, <16 x float> %low)
    %result = bitcast <32 x bfloat> %halves to <32 x i16>
    ret <32 x i16> %result
exact:
    %is.nan = fcmp uno <32 x float> %0, %0
    %given = bitcast <32 x float> %0 to <32 x i32>
    %bits = select <32 x i1> %is.nan, <32 x i32> splat (i32 {0x7FC00000}), <32 x i32> %given
    %kept = lshr <32 x i32> %bits, splat (i32 16)
    %odd = and <32 x i32> %kept, splat (i32 1)
    %half = add <32 x i32> %odd, splat (i32 {0x7FFF})
    %sum = add <32 x i32> %bits, %half
    %top = lshr <32 x i32> %sum, splat (i32 16)
    %rounded = trunc <32 x i32> %top to <32 x i16>
    ret <32 x i16> %rounded"""

TO_BFLOAT16 = Atom(
    "vcvtne2ps2bf16", ((float32, 32),), (bfloat16, 32), _bfloat16_in_pieces, _BFLOAT16_TEXT, ("avx512bf16",)
)
