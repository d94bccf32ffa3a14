"""Builders for vector dot-product atoms, which all broadcast a and accumulate by lane, and Arm's BFDOT."""

from functools import cache
from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16, float32
from terrazzo.lang.core.values import Vector
from terrazzo.lang.frontend.builtins import unrolled
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.hardware.atoms import MatrixAtom
from terrazzo.lang.ops.maths import fma
from terrazzo.lang.ops.tile_layouts import bits_of, tile_layout
from terrazzo.layout import Layout


@function
def dot_into_lanes(a: Vector, b: Vector, c: Vector) -> Any:
    """Add to each lane of c the dot product of a with that lane's adjacent elements of b."""
    a, depth = a.to(c.dtype), len(a)
    for k in reversed(unrolled(depth)):
        column = b[k::depth].to(c.dtype)
        c = fma(a[k], column, c) if c.dtype.is_float else a[k] * column + c
    return c


def row_layouts(rows: int, columns: int, depth: int, group: int) -> tuple[Layout, Layout, Layout]:
    """Return row-major layouts for a and c, and for b one that packs `group` consecutive k together."""
    b = bits_of(group, columns) + bits_of(columns) + bits_of(depth // group, group * columns)
    return tile_layout(bits_of(rows * depth)), tile_layout(b), tile_layout(bits_of(rows * columns))


@cache
def lane_dot(
    name: str,
    operand: DType,
    accumulator: DType,
    lanes: int,
    depth: int,
    block: tuple[int, int],
    llvm: str | None = None,
    features: tuple[str, ...] = (),
) -> MatrixAtom:
    """Build a 1 x `lanes` x `depth` atom: a is broadcast, and each lane accumulates on its own."""
    return MatrixAtom(
        name,
        ((operand, depth), (operand, lanes * depth), (accumulator, lanes)),
        (accumulator, lanes),
        dot_into_lanes,
        llvm,
        features,
        shape=(1, lanes, depth),
        layouts=row_layouts(1, lanes, depth, depth),
        block=block,
    )


def broadcast_word(lanes: int, bits: int) -> str:
    """LLVM text that defines %a: the elements of %0, which fill 32 bits, in each of `lanes` such lanes."""
    return f"""
        %word = bitcast <{32 // bits} x i{bits}> %0 to <1 x i32>
        %words = shufflevector <1 x i32> %word, <1 x i32> poison, <{lanes} x i32> zeroinitializer
        %a = bitcast <{lanes} x i32> %words to <{32 // bits * lanes} x i{bits}>"""


def bfloat16_dot_text(intrinsic: str, lanes: int) -> str:
    operand, total = f"<{2 * lanes} x bfloat>", f"<{lanes} x float>"
    return f"""{broadcast_word(lanes, 16)}
        %pairs = bitcast <{2 * lanes} x i16> %a to {operand}
        %b = bitcast <{2 * lanes} x i16> %1 to {operand}
        %sum = call {total} @llvm.{intrinsic}({total} %2, {operand} %b, {operand} %pairs)
        ret {total} %sum"""


# Arm's BFDOT rounds to odd and treats subnormals as zero; its body rounds to nearest and keeps them.
_BFDOT_TEXT = bfloat16_dot_text("aarch64.neon.bfdot.v4f32.v8bf16", 4)
BFDOT = lane_dot("bfdot", bfloat16, float32, 4, 2, (4, 4), _BFDOT_TEXT, ("bf16",))
