"""`cvt`, between integers and floats of every width, and `mov`."""

import functools

import numpy as np

from terrazzo.verify.emulation.arithmetic import copy_sign, pack
from terrazzo.verify.emulation.narrow_floats import decode, encode, limits_of, values_of
from terrazzo.verify.emulation.steps import Lanes, Unsupported, is_nan, look_up, where
from terrazzo.verify.nvidia.operands import Operands, kind_of
from terrazzo.verify.nvidia.semantics.floats import FLOATS, elements
from terrazzo.verify.nvidia.semantics.rounding import (
    MODES,
    flushed,
    rectified,
    rounded,
    saturated,
    two_sum,
    with_error,
)
from terrazzo.verify.nvidia.semantics.table import INTEGERS, UNTYPED, instruction
from terrazzo.verify.nvidia.syntax import BITS, is_float

# The ml_dtypes name of each float type below 32 bits.
FORMATS = {
    "f16": "float16",
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e3m2": "float6_e3m2fn",
    "e2m3": "float6_e2m3fn",
    "e2m1": "float4_e2m1fn",
    "ue8m0": "float8_e8m0fnu",
}
_CODES = "e4m3x2 e5m2x2 e3m2x2 e2m3x2 e2m1x2 ue8m0x2"
_TYPES = f"s8 u8 {INTEGERS} {FLOATS} {_CODES}"
_TO_WHOLE = ("rni", "rzi", "rmi", "rpi")


@instruction("mov")
def _move(op: Operands) -> None:
    type, (d, a) = op.type(f"pred b128 {UNTYPED} {INTEGERS} f32 f64"), op.operands(2)
    op.write(d, type, op.bits(a, type))


def _whole(x: Lanes, mode: str) -> Lanes:
    if mode == "rzi":
        return copy_sign(abs(x).call("floor"), x)
    return -(-x).call("floor") if mode == "rpi" else x.call("floor" if mode == "rmi" else "rint")


def _saturated_integer(x: Lanes, type: str) -> Lanes:
    bits, is_signed = BITS[type], type[0] == "s"
    wide = x if x.width == 64 else x.to("i64")
    if wide.kind == "u64":
        return wide.minimum((1 << bits - is_signed) - 1)
    return wide.saturate(bits, is_signed) if bits < 64 else wide if is_signed else wide.maximum(0)


def _integer_from_float(x: Lanes, type: str, source: str) -> Lanes:
    bits, is_signed = BITS[type], type[0] == "s"
    result = x.to(f"{'i' if is_signed else 'u'}{max(bits, 32)}")
    result = result.saturate(bits, is_signed) if bits < 32 else result
    return where(is_nan(x), 1 << bits - 1 if bits == 64 or source == "f64" else 0, result)


def _float_from_integer(x: Lanes, type: str, mode: str) -> Lanes:
    if x.width == 32:
        return x.to("f64")
    high = x.word(1).view(f"{x.kind[0]}32").to("f64") * 2.0**32
    return with_error(*two_sum(high, x.word(0).to("f64")), type, mode)


def _tf32(x: Lanes, mode: str, is_finite: bool) -> Lanes:
    bias = {"rna": 0x1000, "rz": 0}.get(mode)
    bits = (x.bits + ((x.bits >> 13 & 1) + 0xFFF if bias is None else bias) & ~0x1FFF).view("f32")
    largest = float(np.uint32(0x7F7FE000).view(np.float32))
    return where(is_nan(x), 0x7FFFE000, (bits.clamp(-largest, largest) if is_finite else bits).bits)


def _exponent_code(x: Lanes, mode: str, is_finite: bool) -> Lanes:
    """Rounds a magnitude to E8M0, whose least value, 2**-127, is a subnormal float32."""
    bits = abs(x).bits
    code = (bits + 0x7FFFFF >> 23) & (bits > 0x400000) if mode == "rp" else bits >> 23
    return where(is_nan(x), 0xFF, code.minimum(0xFE) if is_finite else code)


def _narrowed(x: Lanes, type: str, mode: str, is_finite: bool) -> Lanes:
    """The bits of a number as one element of a float `type`."""
    if type == "tf32":
        return _tf32(x, mode, is_finite)
    if type == "ue8m0":
        return _exponent_code(x, mode, is_finite)
    if is_finite and type in FORMATS:
        largest = float(limits_of(FORMATS[type]).max)
        x = x.clamp(-largest, largest)
    if BITS[type] >= 16:
        return rounded(x, type, mode)
    code = encode(x, FORMATS[type], x.steps.all)
    return where(is_nan(x), 0x7F, code) if type == "e5m2" else code


def _sources(op: Operands, type: str, source: str) -> list[Lanes]:
    """The numbers to convert, lowest first. Of two operands, the first becomes the high half."""
    is_pair = type.endswith("x2")
    if source.endswith("x2") != is_pair and source != "f32":
        raise Unsupported(f"there is no conversion from .{source} to .{type}")
    _, *operands = op.operands(2 + (is_pair and source == "f32"))
    if source in _CODES.split():
        word, element = op.bits(operands[0], source), source.removesuffix("x2")
        return [decode(word, at * BITS[element], FORMATS[element]) for at in (0, 1)]
    return [each for operand in reversed(operands) for each in elements(op.bits(operand, source), source)]


def _mode(op: Operands, type: str, source: str) -> str:
    if type in ("tf32", "ue8m0"):
        return op.need("rna", "rn", "rz") if type == "tf32" else op.need("rz", "rp")
    if BITS[type] < 16 or source in _CODES.split():
        return op.need("rn")
    is_inexact = not is_float(source) or BITS[type] < BITS[source.removesuffix("x2")]
    return op.need(*MODES) if is_inexact else op.take(*MODES) or "rn"


@functools.cache
def _pairs_of_halves(type: str) -> np.ndarray:
    """For each pair of codes, its two float16."""
    values = np.resize(values_of(FORMATS[type]), 1 << BITS[type])
    halves = np.where(np.isnan(values), 0x7FFF, values.astype(np.float16).view(np.uint16)).astype(np.uint32)
    return np.asarray(halves[:, None] << 16 | halves)


@instruction("cvt")
def _convert(op: Operands) -> None:
    type, source = op.type(f"{_TYPES} tf32"), op.type(_TYPES)
    # GEMMs decode their weights by this form, so it takes a table.
    if (type, op.unread) == ("f16x2", ["rn"]) and source in _CODES.split() and source != "ue8m0x2":
        (d, a), table = op.operands(2), op.steps.table(_pairs_of_halves, source.removesuffix("x2"))
        op.write(d, type, look_up(table, op.bits(a, source).field(0, BITS[source])))
        op.need("rn")
        return
    values, element, d = _sources(op, type, source), type.removesuffix("x2"), op.instruction.operands[0]
    flushes, saturates = "f32" in (type, source) and op.take("ftz"), op.take("sat")
    if flushes and source == "f32":
        values = [flushed(each, source) for each in values]
    if not is_float(type):
        x = values[0]
        if is_float(source):
            x = _integer_from_float(_whole(x, op.need(*_TO_WHOLE)), type, source)
        elif saturates:
            x = _saturated_integer(x, type)
        op.write(d, type, x.to(kind_of(type)))
        return
    mode, is_finite = _mode(op, element, source), bool(op.take("satfinite"))
    if BITS[element] < 16 and element != "ue8m0" and not is_finite:
        op.need("satfinite")
    if not is_float(source):
        values = [_float_from_integer(values[0], element, mode)]
    elif type == source and (whole := op.take(*_TO_WHOLE)):
        values = [_whole(each, whole) for each in values]
    if saturates or op.take("relu"):
        values = list(map(saturated if saturates else rectified, values))
    low, *high = (_narrowed(each, element, mode, is_finite) for each in values)
    if flushes and type == "f32":
        low = flushed(low.view(type), type)
    op.write(d, type, pack(low, high[0], bits=BITS[element]) if high else low)


@instruction("cvt.pack")
def _convert_and_pack(op: Operands) -> None:
    op.need("sat")
    type, source = op.type("s16 u16 s8 u8 s4 u4"), op.type("s32")
    bits = BITS[type]
    d, a, b, *rest = op.operands(3 + (bits < 16))
    high, low = (op.read(each, source).saturate(bits, type[0] == "s") for each in (a, b))
    pair = pack(low, high, bits=bits)
    op.write(d, "b32", pack(pair, op.bits(rest[0], op.type("b32")), bits=2 * bits) if rest else pair)
