"""Steps in which each lane works on its own values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import CHUNK, Wave, read, write

KINDS = {
    "u32": tz.uint32,
    "i32": tz.int32,
    "u64": tz.uint64,
    "i64": tz.int64,
    "f32": tz.float32,
    "f64": tz.float64,
}


@tz.function
def _divide(a: tz.Vector, b: tz.Vector) -> tz.Vector:
    if a.dtype.is_float:
        return a / b
    return (a.to(tz.float64) / b.to(tz.float64)).to(a.dtype)  # Exact, and CPUs have no vector integer divide.


@tz.function
def _shift_left(a: tz.Vector, count: tz.Vector) -> tz.Vector:
    return a << (count & (a.dtype.bits - 1))


@tz.function
def _shift_right(a: tz.Vector, count: tz.Vector) -> tz.Vector:
    return a >> (count & (a.dtype.bits - 1))


@tz.function
def _copy(a: tz.Vector) -> tz.Vector:
    return a


@tz.function
def _select(mask: tz.Vector, a: tz.Vector, b: tz.Vector) -> tz.Vector:
    return (a & mask) | (b & ~mask)


@tz.function
def _fma_body(a: tz.Vector, b: tz.Vector, c: tz.Vector) -> tz.Vector:
    return tz.fma(a, b, c)


def _fused(dtype: tz.DType, element: str) -> tz.Atom:
    """A fused multiply-add on any CPU. `tz.fma` may round twice, which would break division sequences."""
    vector, type = (dtype, CHUNK), f"<{CHUNK} x {element}>"
    call = f"%r = call {type} @llvm.fma.v{CHUNK}f{dtype.bits}({type} %0, {type} %1, {type} %2)"
    return tz.Atom("fma", (vector,) * 3, vector, _fma_body, llvm=f"{call}\nret {type} %r")


def conversion(dtype: tz.DType) -> Callable[..., Any]:
    @tz.function
    def convert(a: tz.Vector) -> tz.Vector:
        """Converts to `dtype`. A 16-bit float is left as its bits, in a word of its own."""
        return a.to(dtype).bitcast(tz.uint16).to(tz.uint32) if dtype.bits == 16 else a.to(dtype)

    return convert


@tz.function
def _from_f16(a: tz.Vector) -> tz.Vector:
    return a.to(tz.uint16).bitcast(tz.float16).to(tz.float32)


@tz.function
def _flush(a: tz.Vector, keeps: tz.Vector) -> tz.Vector:
    return tz.where(((a & 0x7F800000) | keeps) == 0, a & 0x80000000, a)


@tz.function
def _pick_bytes(high: tz.Vector, low: tz.Vector, selectors: tz.Vector) -> tz.Vector:
    """A selector gives one of the eight bytes; from 8 on, an odd byte's sign; 12 gives 0, and more 0xFF."""
    selector = selectors.bitcast(tz.uint8)
    index, sources = (
        tz.where(selector < 8, selector, 2 * selector + 1),
        [low.bitcast(tz.uint8), high.bitcast(tz.uint8)],
    )
    picks = [
        tz.permute(each, [at & ~3 | byte for at in range(4 * CHUNK)]) for each in sources for byte in range(4)
    ]
    for bit in 1, 2, 4:
        picks = [tz.where(index & bit == bit, picks[at + 1], picks[at]) for at in range(0, len(picks), 2)]
    is_set = tz.where(selector < 12, picks[0] > 0x7F, selector > 12)
    return tz.where(selector < 8, picks[0], -is_set.to(tz.uint8)).bitcast(tz.uint32)


class Lanewise(NamedTuple):
    name: str
    kind: str
    function: Callable[..., Any]
    operands: tuple[str, ...]
    result: str


# The name, the function, the kinds that T stands for, and the signature. A step for unsigned integers serves
# the signed ones too, where these have none.
_TABLE: tuple[tuple[str, Callable[..., Any], str, str], ...] = (
    ("copy", _copy, "u32", "T T"),
    ("select", _select, "u32", "T T T T"),
    ("add", tz.Value.__add__, "u32 u64 f32 f64", "T T T"),
    ("subtract", tz.Value.__sub__, "u32 u64 f32 f64", "T T T"),
    ("multiply", tz.Value.__mul__, "u32 u64 f32 f64", "T T T"),
    ("divide", _divide, "u32 f32 f64", "T T T"),
    ("and", tz.Value.__and__, "u32 u64", "T T T"),
    ("or", tz.Value.__or__, "u32 u64", "T T T"),
    ("xor", tz.Value.__xor__, "u32 u64", "T T T"),
    ("shift_left", _shift_left, "u32 u64", "T u32 T"),
    ("shift_right", _shift_right, "u32 i32 u64 i64", "T u32 T"),
    ("equal", tz.Value.__eq__, "u32 u64 f32 f64", "T T u32"),
    ("less", tz.Value.__lt__, "u32 i32 u64 i64 f32 f64", "T T u32"),
    ("less_or_equal", tz.Value.__le__, "f32 f64", "T T u32"),
    ("minimum", tz.minimum, "u32 i32 u64 i64 f32 f64", "T T T"),
    ("maximum", tz.maximum, "u32 i32 u64 i64 f32 f64", "T T T"),
    ("fma", _fused(tz.float32, "float"), "f32", "T T T T"),
    ("fma", _fused(tz.float64, "double"), "f64", "T T T T"),
    ("sqrt", tz.sqrt, "f32 f64", "T T"),
    ("floor", tz.floor, "f32 f64", "T T"),
    ("rint", tz.rint, "f32 f64", "T T"),
    ("exp2", tz.exp2, "f32", "T T"),
    ("log2", tz.log2, "f32", "T T"),
    ("tanh", tz.tanh, "f32", "T T"),
    ("to_f32", conversion(tz.float32), "f64", "T f32"),
    ("to_f64", conversion(tz.float64), "u32 i32 f32", "T f64"),
    ("to_i32", conversion(tz.int32), "f64", "T i32"),
    ("to_u32", conversion(tz.uint32), "f64", "T u32"),
    ("from_f16", _from_f16, "u32", "T f32"),
    ("to_f16", conversion(tz.float16), "f32 f64", "T u32"),
    ("to_bf16", conversion(tz.bfloat16), "f32 f64", "T u32"),
    ("flush", _flush, "f32", "u32 u32 T"),
    ("pick_bytes", _pick_bytes, "u32", "T T T T"),
)


def lanewise_steps(*table: tuple[str, Callable[..., Any], str, str]) -> tuple[Lanewise, ...]:
    steps = []
    for name, function, kinds, signature in table:
        for kind in kinds.split():
            *operands, result = signature.replace("T", kind).split()
            steps.append(Lanewise(name, kind, function, tuple(operands), result))
    return tuple(steps)


LANEWISE = lanewise_steps(*_TABLE)


@tz.function
def apply(wave: Wave, step: Lanewise, out: tz.Index, rows: list[tz.Index]) -> None:
    for lane in range(0, wave.lanes, CHUNK):
        operands = [read(wave, rows[at], lane, KINDS[kind]) for at, kind in enumerate(step.operands)]
        write(wave, out, lane, step.function(*operands))
