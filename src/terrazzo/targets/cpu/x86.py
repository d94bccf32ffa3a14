"""The atoms of x86-64."""

import struct
from dataclasses import replace
from typing import Any

from terrazzo.formats.dtypes import bfloat16, float8_e4m3fn, float32, int8, int16, int32, uint8
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import Atom, MatrixAtom
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.memory import private
from terrazzo.targets.cpu.dot_atoms import (
    bfloat16_dot_text,
    broadcast_word,
    dot_into_lanes,
    lane_dot,
    row_layouts,
)


def _pmaddwd(intrinsic: str, count: int, block: tuple[int, int], feature: str) -> MatrixAtom:
    operand, total = f"<{2 * count} x i16>", f"<{count} x i32>"
    text = f"""{broadcast_word(count, 16)}
        %products = call {total} @llvm.x86.{intrinsic}({operand} %1, {operand} %a)
        %sum = add {total} %2, %products
        ret {total} %sum"""
    return lane_dot("vpmaddwd", int16, int32, count, 2, block, text, (feature,))


VPMADDWD_256 = _pmaddwd("avx2.pmadd.wd", 8, (4, 2), "avx2")
VPMADDWD_512 = _pmaddwd("avx512.pmaddw.d.512", 16, (8, 2), "avx512bw")

_VPDPWSSD_TEXT = f"""{broadcast_word(16, 16)}
    %sum = call <16 x i32> @llvm.x86.avx512.vpdpwssd.512(<16 x i32> %2, <32 x i16> %1, <32 x i16> %a)
    ret <16 x i32> %sum"""
VPDPWSSD = lane_dot("vpdpwssd", int16, int32, 16, 2, (8, 2), _VPDPWSSD_TEXT, ("avx512vnni",))

_VPDPBUSD_TEXT = f"""{broadcast_word(16, 8)}
    %sum = call <16 x i32> @llvm.x86.avx512.vpdpbusd.512(<16 x i32> %2, <64 x i8> %1, <64 x i8> %a)
    ret <16 x i32> %sum"""
# Its b is unsigned, so `tz.dot` does not take it.
VPDPBUSD = replace(
    lane_dot("vpdpbusd", int8, int32, 16, 4, (8, 2), _VPDPBUSD_TEXT, ("avx512vnni",)),
    operands=((int8, 4), (uint8, 64), (int32, 16)),
)

# This and AMX treat subnormal operands and results as zero; their bodies keep them.
_VDPBF16PS_TEXT = bfloat16_dot_text("x86.avx512bf16.dpbf16ps.512", 16)
VDPBF16PS = lane_dot("vdpbf16ps", bfloat16, float32, 16, 2, (8, 2), _VDPBF16PS_TEXT, ("avx512bf16",))


@function
def _tile_dot(a: Any, b: Any, c: Any) -> Any:
    left, right, totals = private(512, bfloat16), private(512, bfloat16), private(256, float32)
    left[lanes(0, 512)], right[lanes(0, 512)], totals[lanes(0, 256)] = a, b, c
    for row in range(16):
        total = totals[lanes(16 * row, 16)]
        for pair in range(16):
            total = dot_into_lanes(left[lanes(32 * row + 2 * pair, 2)], right[lanes(32 * pair, 32)], total)
        totals[lanes(16 * row, 16)] = total
    return totals[lanes(0, 256)]


# LLVM folds each cast into the load, the store or the other cast beside it, and configures the tiles.
# Constant zeros get a tilezero each: LLVM would share one, and copy it through memory.
TDPBF16PS = MatrixAtom(
    "tdpbf16ps",
    ((bfloat16, 512), (bfloat16, 512), (float32, 256)),
    (float32, 256),
    _tile_dot,
    """
    %known = call i1 @llvm.is.constant.v256f32(<256 x float> %2)
    %words = bitcast <256 x float> %2 to <256 x i32>
    %bits = call i32 @llvm.vector.reduce.or.v256i32(<256 x i32> %words)
    %none = icmp eq i32 %bits, 0
    %fresh = and i1 %known, %none
    br i1 %fresh, label %clear, label %load
clear:
    %zeros = call x86_amx @llvm.x86.tilezero.internal(i16 16, i16 64)
    br label %multiply
load:
    %given = call x86_amx @llvm.x86.cast.vector.to.tile.v256f32(<256 x float> %2)
    br label %multiply
multiply:
    %c = phi x86_amx [%zeros, %clear], [%given, %load]
    %a = call x86_amx @llvm.x86.cast.vector.to.tile.v512i16(<512 x i16> %0)
    %b = call x86_amx @llvm.x86.cast.vector.to.tile.v512i16(<512 x i16> %1)
    %d = call x86_amx @llvm.x86.tdpbf16ps.internal(i16 16, i16 64, i16 64, x86_amx %c, x86_amx %a, x86_amx %b)
    %sum = call <256 x float> @llvm.x86.cast.tile.to.vector.v256f32(x86_amx %d)
    ret <256 x float> %sum""",
    ("amx-bf16",),
    shape=(16, 16, 32),
    layouts=row_layouts(16, 16, 32, 2),
    block=(2, 2),
)


@function
def _through_float32(codes: Any) -> Any:
    return codes.to(float32).to(bfloat16)


def _e4m3_lookup_text() -> str:
    """Two 128-entry tables give the low and the high byte of each magnitude; the sign is copied in."""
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
