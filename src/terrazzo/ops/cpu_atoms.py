"""CPU integer instructions that no conversion or product of the language lowers to, as user-defined atoms."""

from collections.abc import Callable
from typing import Any

import terrazzo as tz


@tz.function
def _madd_body(a: tz.Vector, b: tz.Vector) -> tz.Vector:
    products = a.to(tz.int32) * b.to(tz.int32)
    return products[0::2] + products[1::2]


@tz.function
def _maddubs_body(unsigned: tz.Vector, signed: tz.Vector) -> tz.Vector:
    return tz.clamp(_madd_body(unsigned, signed), tz.int16.min, tz.int16.max).to(tz.int16)


@tz.function
def _maddubs_dot_body(a: tz.Vector, b: tz.Vector, c: tz.Vector) -> tz.Vector:
    return c + _maddubs_body(b, tz.permute(a, [lane % 4 for lane in range(len(b))]))


@tz.function
def _shuffle_body(table: tz.Vector, indices: tz.Vector) -> tz.Vector:
    buffer = tz.private(len(table), tz.uint8)
    buffer[tz.lanes(0, len(table))] = table
    bases = tz.vector([lane & 0xF0 for lane in range(len(table))], tz.int32)
    return buffer[tz.where(indices < 128, bases + (indices & 15), -1)]


@tz.function
def _identity(values: tz.Vector) -> tz.Vector:
    return values


def _atoms(
    name: str, ymm: str, zmm: str, body: Callable[..., tz.Vector], *dtypes: tz.DType
) -> dict[int, tz.Atom]:
    """A binary instruction's AVX2 and AVX-512 atoms, by the bytes of their registers."""
    atoms = {}
    for size, intrinsic, feature in ((32, f"avx2.{ymm}", "avx2"), (64, f"avx512.{zmm}.512", "avx512bw")):
        first, second, result = ((dtype, size // dtype.itemsize) for dtype in dtypes)
        a, b, r = (f"<{lanes} x i{dtype.bits}>" for dtype, lanes in (first, second, result))
        text = f"%r = call {r} @llvm.x86.{intrinsic}({a} %0, {b} %1)\nret {r} %r"
        atoms[size] = tz.Atom(name, (first, second), result, body, text, (feature,))
    return atoms


def _pin_atom(lanes: int, feature: str) -> tz.Atom:
    vector = f"<{lanes} x i16>"
    text = f'%r = call {vector} asm sideeffect "", "=v,0"({vector} %0)\nret {vector} %r'
    return tz.Atom("pin", ((tz.int16, lanes),), (tz.int16, lanes), _identity, text, (feature,))


def _maddubs_dot(size: int, intrinsic: str, feature: str) -> tz.MatrixAtom:
    """A 1 x lanes x 4 dot product whose accumulator has two int16 lanes a result, one for each pair of k."""
    lanes, octets, sums = size // 4, f"<{size} x i8>", f"<{size // 2} x i16>"
    text = f"""
        %word = bitcast <4 x i8> %0 to <1 x i32>
        %words = shufflevector <1 x i32> %word, <1 x i32> poison, <{lanes} x i32> zeroinitializer
        %a = bitcast <{lanes} x i32> %words to {octets}
        %products = call {sums} @llvm.x86.{intrinsic}({octets} %1, {octets} %a)
        %sum = add {sums} %2, %products
        %pinned = call {sums} asm sideeffect "", "=v,0"({sums} %sum)
        ret {sums} %pinned"""
    operands = (tz.int8, 4), (tz.uint8, size), (tz.int16, size // 2)
    layouts = (
        tz.Layout((1, 4)),
        tz.Layout((1, (4, lanes)), (0, (lanes, 1))),
        tz.Layout((1, (2, lanes)), (0, (0, 1))),
    )
    facts: dict[str, Any] = {"shape": (1, lanes, 4), "layouts": layouts, "block": (6, 2)}
    return tz.MatrixAtom("vpmaddubsw", operands, operands[2], _maddubs_dot_body, text, (feature,), **facts)


# By the bytes of a register. No target lists these, since only bounded operands keep their sums in range.
MADDUBS_DOTS = {
    32: _maddubs_dot(32, "avx2.pmadd.ub.sw", "avx2"),
    64: _maddubs_dot(64, "avx512.pmaddubs.w.512", "avx512bw"),
}
_VPMADDUBSW = _atoms("vpmaddubsw", "pmadd.ub.sw", "pmaddubs.w", _maddubs_body, tz.uint8, tz.int8, tz.int16)
_VPMADDWD = _atoms("vpmaddwd", "pmadd.wd", "pmaddw.d", _madd_body, tz.int16, tz.int16, tz.int32)
_VPSHUFB = _atoms("vpshufb", "pshuf.b", "pshuf.b", _shuffle_body, tz.uint8, tz.uint8, tz.uint8)
_TBL_TEXT = "%r = call <16 x i8> @llvm.aarch64.neon.tbl1.v16i8(<16 x i8> %0, <16 x i8> %1)\nret <16 x i8> %r"
_SHUFFLES = {
    16: tz.Atom("tbl", ((tz.uint8, 16),) * 2, (tz.uint8, 16), _shuffle_body, _TBL_TEXT, ("neon",)),
    **_VPSHUFB,
}
_PINS = {16: _pin_atom(16, "avx2"), 32: _pin_atom(32, "avx512bw")}


@tz.function
def pin(values: tz.Vector) -> tz.Vector:
    """Return int16 lanes unchanged, through empty inline assembly that stops LLVM from reassociating sums."""
    return _PINS[len(values)](values) if len(values) in _PINS else values


@tz.function
def has_maddubs() -> bool:
    return tz.target().vector_bytes in _VPMADDUBSW


@tz.function
def maddubs(unsigned: tz.Vector, signed: tz.Vector) -> tz.Vector:
    """Multiply u8 by s8 lanes, and add adjacent products into int16 with saturation."""
    return _VPMADDUBSW[len(signed)](unsigned, signed)


@tz.function
def madd(values: tz.Vector, factor: int) -> tz.Vector:
    """Multiply int16 lanes by `factor`, and add adjacent products into int32."""
    return _VPMADDWD[2 * len(values)](values, tz.splat(factor, len(values), tz.int16))


@tz.function
def shuffle_bytes(table: tz.Vector, indices: tz.Vector) -> tz.Vector:
    """Look up each 16 indices, which are below 16, in the same 16 bytes of the table."""
    return _SHUFFLES[len(table)](table, indices)
