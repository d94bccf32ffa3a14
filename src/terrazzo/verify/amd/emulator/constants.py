"""The values of operands that are not registers."""

import struct

from terrazzo.verify.amd.emulator.facts import PRIVATE_APERTURE, SHARED_APERTURE
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.steps import Lanes, Unsupported
from terrazzo.verify.amd.emulator.translator import Translator
from terrazzo.verify.amd.isa.instructions import EXEC, VCC, Constant, Instruction

_INVERSE_TWO_PI = 0x3FC45F306DC9C882  # The chip's, which is one place below the nearest.
_APERTURES = {
    "src_shared_base": SHARED_APERTURE << 32,
    "src_shared_limit": SHARED_APERTURE << 32 | 0xFFFFFFFF,
    "src_private_base": PRIVATE_APERTURE << 32,
    "src_private_limit": PRIVATE_APERTURE << 32 | 0xFFFFFFFF,
    "src_flat_scratch_base_lo": PRIVATE_APERTURE << 32,
    "src_flat_scratch_base_hi": PRIVATE_APERTURE,
}
_IS_ZERO = {"src_vccz": VCC, "src_execz": EXEC}


def constant_bits(constant: Constant, type: str, instruction: Instruction) -> int:
    value = constant.value
    if isinstance(value, float):
        if type.endswith("64") and 0.159 < value < 0.16:
            return _INVERSE_TWO_PI
        bits = int.from_bytes(
            struct.pack({"f16": "<e"}.get(type, "<d" if "64" in type else "<f"), value), "little"
        )
        return bits >> 16 if type == "bf16" else bits
    if constant.literal and value == instruction.words[-1]:  # 32 bits, which a 64-bit operand extends.
        return {"f64": value << 32, "i64": (value ^ 1 << 31) - (1 << 31)}.get(type, value)
    return value


def is_zero(translator: Translator, lane_mask: int) -> Lanes:
    """Whether VCC or EXEC has no lane."""
    lanes = translator.steps.lanes
    return translator.scalar(lane_mask, f"u{lanes}", lanes // 32) == 0


def named_value(translator: Translator, name: str, kind: str) -> Lanes:
    steps = translator.steps
    if name in _APERTURES:
        return steps.constant(_APERTURES[name], kind)
    if name == "src_scc":
        return (Lanes(steps, state.SCC, "u32") & 1).to(kind)
    if name in _IS_ZERO:
        return (is_zero(translator, _IS_ZERO[name]) & 1).to(kind)
    raise Unsupported(f"the operand {name} is not emulated")
