"""The atoms of x86-64 and Arm: vector dot products, AMX, and conversions of narrow floats."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16, float8_e4m3fn, float32, int8, int16, int32, uint8
from terrazzo.lang.core.values import Vector
from terrazzo.lang.frontend.builtins import unrolled
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import Atom, MatrixAtom
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.maths import fma
from terrazzo.lang.ops.memory import private
from terrazzo.lang.ops.tile_layouts import bits_of, tile_layout
from terrazzo.lang.ops.vectors import concat
from terrazzo.layout import Layout


@function
def _dot_into_lanes(a: Vector, b: Vector, c: Vector) -> Any:
    """Add to each lane of c the dot product of a with that lane's adjacent elements of b."""
    a, K = a.to(c.dtype), len(a)
    for k in reversed(unrolled(K)):
        column = b[k::K].to(c.dtype)
        c = fma(a[k], column, c) if c.dtype.is_float else a[k] * column + c
    return c


def _row_layouts(rows: int, columns: int, K: int, group: int) -> tuple[Layout, Layout, Layout]:
    """Return row-major layouts for a and c, and for b one that packs `group` consecutive k together."""
    b = bits_of(group, columns) + bits_of(columns) + bits_of(K // group, group * columns)
    return tile_layout(bits_of(rows * K)), tile_layout(b), tile_layout(bits_of(rows * columns))


@cache
def lane_dot(
    name: str,
    operand: DType,
    accumulator: DType,
    lanes: int,
    K: int,
    block: tuple[int, int],
    llvm: str | None = None,
    features: tuple[str, ...] = (),
) -> MatrixAtom:
    """Build a 1 x `lanes` x `K` atom: a is broadcast, and each lane accumulates on its own."""
    return MatrixAtom(
        name,
        ((operand, K), (operand, lanes * K), (accumulator, lanes)),
        (accumulator, lanes),
        _dot_into_lanes,
        llvm,
        features,
        shape=(1, lanes, K),
        layouts=_row_layouts(1, lanes, K, K),
        block=block,
    )


def _picks(lanes: Sequence[int]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _broadcast_word(lanes: int, bits: int) -> str:
    """LLVM text that defines %a: the elements of %0, which fill 32 bits, in each of `lanes` such lanes."""
    return f"""
        %word = bitcast <{32 // bits} x i{bits}> %0 to <1 x i32>
        %words = shufflevector <1 x i32> %word, <1 x i32> poison, <{lanes} x i32> zeroinitializer
        %a = bitcast <{lanes} x i32> %words to <{32 // bits * lanes} x i{bits}>"""


def _pinned(lanes: int, value: str, registers: str) -> str:
    """LLVM text for int32 lanes that have passed through empty assembly, which keeps atoms in their order.

    Otherwise LLVM hoists a GEMM's loads and its float sums into registers, and spills the accumulators.
    """
    return f'call <{lanes} x i32> asm sideeffect "", "={registers},0"(<{lanes} x i32> {value})'


def _bfloat16_dot_text(intrinsic: str, lanes: int) -> str:
    operand, total = f"<{2 * lanes} x bfloat>", f"<{lanes} x float>"
    return f"""{_broadcast_word(lanes, 16)}
        %pairs = bitcast <{2 * lanes} x i16> %a to {operand}
        %b = bitcast <{2 * lanes} x i16> %1 to {operand}
        %sum = call {total} @llvm.{intrinsic}({total} %2, {operand} %b, {operand} %pairs)
        ret {total} %sum"""


# Arm's BFDOT rounds to odd and treats subnormals as zero; its body rounds to nearest and keeps them.
_BFDOT_TEXT = _bfloat16_dot_text("aarch64.neon.bfdot.v4f32.v8bf16", 4)
BFDOT = lane_dot("bfdot", bfloat16, float32, 4, 2, (4, 4), _BFDOT_TEXT, ("bf16",))

# The empty assembly keeps a in a lane, for the by-element form. LLVM would load it with LD1R, which takes a
# vector pipe and has no offset.
_SDOT_TEXT = f"""
    %word = bitcast <4 x i8> %0 to i32
    %lane = insertelement <4 x i32> poison, i32 %word, i32 0
    %held = call <4 x i32> asm "", "=w,0"(<4 x i32> %lane) nounwind willreturn memory(none)
    %words = shufflevector <4 x i32> %held, <4 x i32> poison, <4 x i32> zeroinitializer
    %a = bitcast <4 x i32> %words to <16 x i8>
    %sum = call <4 x i32> @llvm.aarch64.neon.sdot.v4i32.v16i8(<4 x i32> %2, <16 x i8> %1, <16 x i8> %a)
    %pinned = {_pinned(4, "%sum", "w")}
    ret <4 x i32> %pinned"""
SDOT = lane_dot("sdot", int8, int32, 4, 4, (4, 4), _SDOT_TEXT, ("dotprod",))


@function
def _two_row_dot(a: Vector, b: Vector, c: Vector) -> Any:
    rows = [c[:4], c[4:]]
    for k in (0, 4):
        columns = b[4 * k : 4 * k + 16]
        rows = [_dot_into_lanes(a[8 * m + k : 8 * m + k + 4], columns, row) for m, row in enumerate(rows)]
    return concat(*rows)


def _smmla_text() -> str:
    """Write the LLVM body of two SMMLAs, each of which takes two columns of b to a 2 x 2 block of c.

    The rows of a register tile share b's zips, and those of c cancel between consecutive atoms.
    """
    smmla = "@llvm.aarch64.neon.smmla.v4i32.v16i8"

    def block(n: int) -> str:
        return f"""
    %words{n} = shufflevector <8 x i32> %b, <8 x i32> poison, {_picks((n, n + 4, n + 1, n + 5))}
    %b{n} = bitcast <4 x i32> %words{n} to <16 x i8>
    %c{n} = shufflevector <8 x i32> %2, <8 x i32> poison, {_picks((n, n + 1, n + 4, n + 5))}
    %sum{n} = call <4 x i32> {smmla}(<4 x i32> %c{n}, <16 x i8> %0, <16 x i8> %b{n})
    %d{n} = {_pinned(4, f"%sum{n}", "w")}"""

    return f"""
    %b = bitcast <32 x i8> %1 to <8 x i32>{block(0)}{block(2)}
    %sum = shufflevector <4 x i32> %d0, <4 x i32> %d2, {_picks((0, 1, 4, 5, 2, 3, 6, 7))}
    ret <8 x i32> %sum"""


SMMLA = MatrixAtom(
    "smmla",
    ((int8, 16), (int8, 32), (int32, 8)),
    (int32, 8),
    _two_row_dot,
    _smmla_text(),
    ("i8mm",),
    shape=(2, 4, 8),
    layouts=_row_layouts(2, 4, 8, 4),
    block=(6, 2),
)


def _pmaddwd(intrinsic: str, count: int, block: tuple[int, int], feature: str) -> MatrixAtom:
    operand, total = f"<{2 * count} x i16>", f"<{count} x i32>"
    text = f"""{_broadcast_word(count, 16)}
        %products = call {total} @llvm.x86.{intrinsic}({operand} %1, {operand} %a)
        %sum = add {total} %2, %products
        ret {total} %sum"""
    return lane_dot("vpmaddwd", int16, int32, count, 2, block, text, (feature,))


VPMADDWD_256 = _pmaddwd("avx2.pmadd.wd", 8, (4, 2), "avx2")
VPMADDWD_512 = _pmaddwd("avx512.pmaddw.d.512", 16, (8, 2), "avx512bw")


def _vnni(
    name: str, dtypes: tuple[DType, DType], count: int, block: tuple[int, int], feature: str
) -> MatrixAtom:
    (a, b), K = dtypes, 32 // dtypes[0].bits
    operand, total = f"<{count * K} x i{a.bits}>", f"<{count} x i32>"
    result = _pinned(count, "%sum", "v") if b is uint8 else f"bitcast {total} %sum to {total}"
    text = f"""{_broadcast_word(count, a.bits)}
    %sum = call {total} @llvm.x86.avx512.{name}.{32 * count}({total} %2, {operand} %1, {operand} %a)
    %result = {result}
    ret {total} %result"""
    atom = lane_dot(name, a, int32, count, K, block, text, (feature,))
    return replace(atom, operands=((a, K), (b, count * K), (int32, count)))


VPDPWSSD = _vnni("vpdpwssd", (int16, int16), 16, (8, 2), "avx512vnni")
# VPDPBUSD's b is unsigned, so `tz.dot` does not take it.
VPDPBUSD_256 = _vnni("vpdpbusd", (int8, uint8), 8, (4, 2), "avxvnni")
VPDPBUSD_512 = _vnni("vpdpbusd", (int8, uint8), 16, (8, 2), "avx512vnni")

# VDPBF16PS and AMX treat subnormal operands and results as zero; their bodies keep them.
_VDPBF16PS_TEXT = _bfloat16_dot_text("x86.avx512bf16.dpbf16ps.512", 16)
VDPBF16PS = lane_dot("vdpbf16ps", bfloat16, float32, 16, 2, (8, 2), _VDPBF16PS_TEXT, ("avx512bf16",))


@function
def _tile_dot(a: Vector, b: Vector, c: Vector) -> Any:
    left, right, totals = private(512, a.dtype), private(512, b.dtype), private(256, c.dtype)
    left[lanes(0, 512)], right[lanes(0, 512)], totals[lanes(0, 256)] = a, b, c
    group = 4 // a.dtype.itemsize
    for row in range(16):
        total = totals[lanes(16 * row, 16)]
        for k in range(0, 32, group):
            total = _dot_into_lanes(left[lanes(32 * row + k, group)], right[lanes(16 * k, 16 * group)], total)
        totals[lanes(16 * row, 16)] = total
    return totals[lanes(0, 256)]


def _amx(name: str, operand: DType, accumulator: DType, feature: str) -> MatrixAtom:
    """Build a 16 x 16 x 32 atom on AMX's tiles, whose rows lie end to end in each operand.

    LLVM folds each cast into the load, the store or the other cast beside it, and configures the tiles.
    Constant zeros get a tilezero each: LLVM would share one, and copy it through memory.
    """
    total, suffix = ("<256 x float>", "v256f32") if accumulator.is_float else ("<256 x i32>", "v256i32")
    factor = f"@llvm.x86.cast.vector.to.tile.v512i{operand.bits}(<512 x i{operand.bits}>"
    shape = f"i16 16, i16 64, i16 {32 * operand.itemsize}"  # rows, and the bytes in a row of c and of a
    text = f"""
    %known = call i1 @llvm.is.constant.{suffix}({total} %2)
    %words = bitcast {total} %2 to <256 x i32>
    %bits = call i32 @llvm.vector.reduce.or.v256i32(<256 x i32> %words)
    %none = icmp eq i32 %bits, 0
    %fresh = and i1 %known, %none
    br i1 %fresh, label %clear, label %load
clear:
    %zeros = call x86_amx @llvm.x86.tilezero.internal(i16 16, i16 64)
    br label %multiply
load:
    %given = call x86_amx @llvm.x86.cast.vector.to.tile.{suffix}({total} %2)
    br label %multiply
multiply:
    %c = phi x86_amx [%zeros, %clear], [%given, %load]
    %a = call x86_amx {factor} %0)
    %b = call x86_amx {factor} %1)
    %d = call x86_amx @llvm.x86.{name}.internal({shape}, x86_amx %c, x86_amx %a, x86_amx %b)
    %sum = call {total} @llvm.x86.cast.tile.to.vector.{suffix}(x86_amx %d)
    ret {total} %sum"""
    return MatrixAtom(
        name,
        ((operand, 512), (operand, 512), (accumulator, 256)),
        (accumulator, 256),
        _tile_dot,
        text,
        (feature,),
        shape=(16, 16, 32),
        layouts=_row_layouts(16, 16, 32, 4 // operand.itemsize),
        block=(2, 2),
    )


TDPBF16PS = _amx("tdpbf16ps", bfloat16, float32, "amx-bf16")
# Half of the instruction's K, since operands that are quantised in groups of 32 change scale after that.
TDPBSSD = _amx("tdpbssd", int8, int32, "amx-int8")


@function
def _through_float32(codes: Vector) -> Any:
    return codes.to(float32).to(bfloat16)


def _e4m3_lookup_text() -> str:
    """Write the LLVM body that widens E4M3 by table lookups of each magnitude's two bytes."""
    values = [(code if code < 8 else (8 + code % 8) << (code // 8 - 1)) / 512 for code in range(127)]
    table = [struct.pack("<f", value)[2:] for value in values] + [b"\xc0\x7f"]  # the last code is NaN

    def look_up(byte: int) -> str:
        entries = [entry[byte] for entry in table]
        low, high = (", ".join(f"i8 {entry}" for entry in half) for half in (entries[:64], entries[64:]))
        operands = f"<64 x i8> <{low}>, <64 x i8> %0, <64 x i8> <{high}>"
        return f"call <64 x i8> @llvm.x86.avx512.vpermi2var.qi.512({operands})"

    interleaved = ", ".join(f"i32 {lane}, i32 {64 + lane}" for lane in range(64))
    return f"""
        %low = {look_up(0)}
        %magnitude = {look_up(1)}
        %sign = and <64 x i8> %0, splat (i8 128)
        %high = or <64 x i8> %magnitude, %sign
        %bytes = shufflevector <64 x i8> %low, <64 x i8> %high, <128 x i32> <{interleaved}>
        %values = bitcast <128 x i8> %bytes to <64 x i16>
        ret <64 x i16> %values"""


VPERMI2B_E4M3 = Atom(
    "vpermi2b", ((float8_e4m3fn, 64),), (bfloat16, 64), _through_float32, _e4m3_lookup_text(), ("avx512vbmi",)
)


# float32 to E4M3 and to bfloat16, in fewer instructions than the portable conversions take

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
def _e4m3_in_pieces(values: Vector) -> Any:
    """Convert in pieces that are too short for an atom, and so take the portable conversion."""
    return concat(*[values[start : start + 16].to(float8_e4m3fn) for start in range(0, len(values), 16)])


@function
def _bfloat16_in_pieces(values: Vector) -> Any:
    return concat(values[:16].to(bfloat16), values[16:].to(bfloat16))


def _e4m3_text(lanes: int) -> str:
    """Write the LLVM body that rounds four registers to E4M3, with x86's saturating packs."""
    ints, floats, whole = f"<{lanes} x i32>", f"<{lanes} x float>", f"<{4 * lanes} x float>"
    words, octets = f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    multiply_add, pack_ints, pack_words = (f"@llvm.x86.{name}" for name in _INTRINSICS[lanes])

    def codes_times_16(n: int) -> str:
        """Round one register in the float adder, leaving mantissa and exponent in separate words."""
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
