"""Conversions between number formats."""

import math

from terrazzo.verify.amd.emulator.operands import BITS, Operands
from terrazzo.verify.amd.emulator.semantics.table import alu, instruction
from terrazzo.verify.amd.isa.chips import SATURATES_NARROW_FLOATS
from terrazzo.verify.emulation.arithmetic import pack
from terrazzo.verify.emulation.narrow_floats import bits_of, decode, encode
from terrazzo.verify.emulation.steps import Lanes, Unsupported, where

for _to, _source in ("f32", "f64"), ("f64", "f32"), ("f16", "f32"), ("f32", "f16"), ("f32", "bf16"):
    alu(f"{{v,s}}_cvt_{_to}_{_source}", f"T -> {_to}", lambda x: x)
for _integer in ("i32", "u32"):
    for _float in ("f32", "f64"):
        alu(f"{{v,s}}_cvt_{_float}_{_integer}", f"T -> {_float}", lambda x: x.to("f64"))
        alu(f"{{v,s}}_cvt_{_integer}_{_float}", f"T -> {_integer}", lambda x, kind=_integer: x.to(kind))
alu("s_cvt_hi_f32_f16", "u32 -> f32", lambda x: (x >> 16).call("from_f16"))
alu("v_cvt_f16_{i,u}16", "T -> f16", lambda x: x.to("f32"))
alu("v_cvt_i16_f16", "T -> i16", lambda x: x.to("i32").clamp(-0x8000, 0x7FFF))
alu("v_cvt_u16_f16", "T -> u16", lambda x: x.to("u32").minimum(0xFFFF))
alu("v_cvt_i32_i16 v_cvt_u32_u16", "T -> u32", lambda x: x)
alu("v_cvt_{flr,floor}_i32_f32", "T -> i32", lambda x: x.call("floor").to("i32"))
alu("v_cvt_{rpi,nearest}_i32_f32", "T -> i32", lambda x: (x.to("f64") + 0.5).call("floor").to("i32"))
alu("v_cvt_off_f32_i4", "u32 -> f32", lambda x: x.field(0, 4, signed=True).to("f32") * 0.0625)
for _byte in range(4):
    alu(f"v_cvt_f32_ubyte{_byte}", "u32 -> f32", lambda x, first=8 * _byte: x.field(first, 8).to("f32"))


def _f16_towards_zero(x: Lanes) -> Lanes:
    nearest = x.call("to_f16")
    return nearest + (abs(nearest.call("from_f16")) > abs(x))


def _saturate_bytes(pair: Lanes) -> Lanes:
    return pack(*(pair.field(first, 16, signed=True).clamp(0, 255) for first in (0, 16)), bits=8)


def _insert_byte(x: Lanes, byte: Lanes, old: Lanes) -> Lanes:
    return where(0xFF << byte * 8, x.call("rint").to("u32").minimum(255) << byte * 8, old)


alu("v_pack_b32_f16", "u16 u16 -> u32", pack)
alu("v_cvt_pk_u16_u32", "T T -> u32", lambda *pair: pack(*(x.minimum(0xFFFF) for x in pair)))
alu("v_cvt_pk_i16_i32", "T T -> u32", lambda *pair: pack(*(x.clamp(-0x8000, 0x7FFF) for x in pair)))
alu(
    "v_cvt_pk{rtz,_rtz}_f16_f32 s_cvt_pk_rtz_f16_f32",
    "T T -> u32",
    lambda *xs: pack(*map(_f16_towards_zero, xs)),
)
alu("v_cvt_pk_i16_f32", "T T -> u32", lambda *pair: pack(*(x.to("i32").clamp(-0x8000, 0x7FFF) for x in pair)))
alu("v_cvt_pk_u16_f32", "T T -> u32", lambda *pair: pack(*(x.to("u32").minimum(0xFFFF) for x in pair)))
alu("v_sat_pk_u8_i16", "u32 -> u16", _saturate_bytes)
alu("v_cvt_pk_u8_f32", "f32 u32 u32 -> u32", _insert_byte)


@instruction("v_cvt_pk_{f16,bf16}_f32")
def _narrow_pair(op: Operands) -> None:
    type = op.instruction.opcode.split("_")[3]
    op.put(0, pack(*(op.encode(op.read(index, "f32"), type) for index in (1, 2))))


def _formats(op: Operands) -> list[str]:
    """The result and source formats that a conversion's opcode names."""
    names = {"fp8": op.chip.fp8, "bf8": op.chip.bf8, "fp4": "float4_e2m1fn"}
    return [names.get(name, name) for name in op.instruction.opcode.split("_")[-2:]]


def _scale(op: Operands) -> Lanes:
    """The scale of a scaled conversion: its last operand's exponent alone, as in E8M0."""
    exponent = op.read(op.count - 1, "u32").field(23, 8)
    return where(exponent == 255, math.nan, op.steps.join(0, exponent + (1023 - 127) << 20, kind="f64"))


def _byte_selector(op: Operands, first_slot: int) -> int:
    return op.selector("op_sel", first_slot) | op.selector("op_sel", first_slot + 1) << 1


def _put_numbers(op: Operands, type: str, numbers: list[Lanes]) -> None:
    words = [op.encode(number, type) for number in numbers]
    words = words if type == "f32" else list(map(pack, words[::2], words[1::2]))
    op.put(0, op.steps.join(*words), len(words))


@instruction("v_cvt_{f32,f16}_{fp8,bf8}")
def _widen(op: Operands) -> None:
    type, name = _formats(op)
    op.write(0, type, decode(op.read(1, "u32"), 8 * op.modifier("byte_sel"), name))


@instruction("v_cvt_scalef32_f32_{fp8,bf8}")
def _widen_scaled(op: Operands) -> None:
    value = decode(op.read(1, "u32"), 8 * _byte_selector(op, 0), _formats(op)[1])
    op.write(0, "f32", value.to("f64") * _scale(op))


@instruction("v_cvt_pk_{f32,f16}_{fp8,bf8} v_cvt_scalef32_pk_{f32,f16,bf16}_{fp8,bf8,fp4}")
def _widen_pair(op: Operands) -> None:
    type, name = _formats(op)
    width = bits_of(name)
    codes = op.read(1, "u16") if width == 8 else op.read(1, "u32") >> 8 * _byte_selector(op, 0)
    pair = [decode(codes, first, name) for first in (0, width)]
    if op.count == 3:
        scale = _scale(op)
        pair = [value.to("f64") * scale for value in pair]
    _put_numbers(op, type, pair)


@instruction("v_cvt_pk_{fp8,bf8}_{f32,f16} v_cvt_scalef32_pk_{fp8,bf8,fp4}_{f32,f16,bf16}")
def _narrow_to_codes(op: Operands) -> None:
    name, type = _formats(op)
    if type == "f32":
        pair = [op.read(index, "f32") for index in (1, 2)]
    else:
        pair = [op.number(op.read(1, "u32") >> first, type) for first in (0, 16)]
    if "scalef32" in op.instruction.opcode:
        scale = _scale(op)
        pair = [value.to("f64") / scale for value in pair]
    width, saturates = bits_of(name), op.mode(SATURATES_NARROW_FLOATS)
    low, high = (encode(value, name, saturates) for value in pair)
    if width == 8:
        op.write(0, "u16", pack(low, high, bits=8), keeps_other_half=True)
    else:
        op.put_field(0, pack(low, high, bits=4), 8 * _byte_selector(op, 2), 8)


@instruction("v_cvt_scalef32_pk8_{fp8,bf8,fp4}_{f32,f16,bf16}")
def _narrow_eight(op: Operands) -> None:
    name, type = _formats(op)
    source, scale, width = op.rows(1, BITS[type] // 4), _scale(op), bits_of(name)
    words, saturates = [op.steps.zero] * (width // 4), op.mode(SATURATES_NARROW_FLOATS)
    for at in range(8):
        number = op.number(source.field(at * BITS[type], BITS[type]), type).to("f64") / scale
        words[at * width // 32] |= encode(number, name, saturates) << at * width % 32
    op.put(0, op.steps.join(*words), len(words))


# By the codes' width, then by scale_sel // 2: the scale's byte for lanes 0 to 15, and for lanes 16 to 31.
# These are Composable Kernel's tables, which its tests check on the chip. MLIR numbers them otherwise.
_SCALE_BYTES = {
    8: ((0, 0), (2, 2), (1, 1), (3, 3), (0, 1), (2, 3)),
    4: ((0, 1), (2, 3), (0, 2), (1, 3)),
}


def _selected_scale(op: Operands, width: int) -> Lanes:
    """The E8M0 scale that scale_sel picks. Its lowest bit says which half of the wave holds the scales."""
    steps, (choice, half) = op.steps, divmod(op.modifier("scale_sel"), 2)
    if choice >= len(_SCALE_BYTES[width]):
        raise Unsupported("this scale_sel is reserved")
    holder = steps.lane & 15 | 16 * half
    if op.operand(2)[0] == "v":
        message = "a scale that an inactive lane holds is not emulated"
        steps.fail_if(op.mask & ~steps.active.from_lane(holder), "unsupported", message)
    shifts = steps.per_lane([8 * _SCALE_BYTES[width][choice][lane // 16] for lane in range(steps.lanes)])
    return decode(op.read(2, "u32").from_lane(holder) >> shifts, 0, "float8_e8m0fnu").to("f64")


@instruction("v_cvt_scale_pk8_{f32,f16,bf16}_{fp8,bf8,fp4}")
def _widen_eight(op: Operands) -> None:
    type, name = _formats(op)
    width = bits_of(name)
    codes, scale = op.rows(1, width // 4), _selected_scale(op, width)
    _put_numbers(op, type, [decode(codes, at * width, name).to("f64") * scale for at in range(8)])
