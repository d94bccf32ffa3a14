"""Parses the text that LLVM prints for an instruction."""

import functools
import re

from terrazzo.verify.amd.isa import instructions as isa
from terrazzo.verify.amd.isa.instructions import Constant, Instruction, Modifier, Name, Operand, Register

__all__ = ["parse_instruction"]

_OPCODE = re.compile(r"(.*?)(?:_(e32|e64_dpp|e64|dpp|sdwa))?")
_TOKEN = re.compile(r"(?:[^\s,(\[]|\((?:[^()]|\([^()]*\))*\)|\[[^\]]*\])+,?")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_COUNTER = re.compile(r"(\w+)\((\w+)\)")
_FLOAT = re.compile(r"-?\d+\.\d+")

_PAIRS = {"vcc": isa.VCC, "exec": isa.EXEC, "flat_scratch": isa.FLAT_SCRATCH, "xnack_mask": isa.XNACK_MASK}
_NAMED = {"m0": Register("s", isa.M0), "null": Register("s", isa.NULL)}
for _name, _first in _PAIRS.items():
    _NAMED[_name] = Register("s", _first, 2)
    _NAMED |= {f"{_name}_lo": Register("s", _first), f"{_name}_hi": Register("s", _first + 1)}

# Opening, closing, and the field that they set.
_WRAPPERS = (
    ("neg(", ")", "negated"),
    ("-", "", "negated"),
    ("|", "|", "absolute"),
    ("abs(", ")", "absolute"),
    ("sext(", ")", "sign_extended"),
)
_ONLY_MODIFIERS = (
    "s_waitcnt",
    "s_delay_alu",
    "s_wait_alu",
    "global_wb",
    "global_inv",
    "buffer_wb",
    "buffer_inv",
)


def parse_instruction(text: str, words: tuple[int, ...]) -> Instruction:
    """The instruction, at address 0. Raises ValueError for text that marks an operand as invalid."""
    if "/*" in text or "<" in text:
        raise ValueError(text)
    if "::" in text:
        halves = tuple(parse_instruction(h.strip().replace("_dual", "", 1), words) for h in text.split("::"))
        return Instruction(0, words, text, "v_dual", "", (), {}, halves)
    mnemonic, _, rest = text.partition(" ")
    opcode, encoding = _split_mnemonic(mnemonic)
    operands, modifiers = [], {}
    expects_operand = not opcode.startswith(_ONLY_MODIFIERS) or opcode in isa.WAITS_BY_REGISTER
    for token in _TOKEN.findall(rest):
        if expects_operand and not _is_modifier(token):
            operands.append(_operand(token.removesuffix(",")))
            expects_operand = token.endswith(",")
        elif token != "|" and not token[0].isdigit():
            name, value = _modifier(token)
            modifiers[name] = value
    return Instruction(0, words, text, opcode, encoding, tuple(operands), modifiers)


@functools.cache
def _split_mnemonic(mnemonic: str) -> tuple[str, str]:
    match = _OPCODE.fullmatch(mnemonic)
    assert match
    return match[1], match[2] or ""


def _is_modifier(token: str) -> bool:
    return token.startswith(("offset", "gds"))  # They may follow an opcode that has no operand.


@functools.lru_cache(maxsize=1 << 16)
def _operand(text: str) -> Operand:
    if text in _NAMED:
        return _NAMED[text]
    if match := _REGISTER.fullmatch(text):
        file, first = match[1], int(match[2] or match[3])
        width = int(match[4] or first) - first + 1
        if file == "ttmp":
            return Register("s", isa.TTMP + first, width)
        return Register(file, first, width, half=match[5] or "")
    if text.startswith(("lit(", "lit64(")):
        return Constant(int(text[text.index("(") + 1 : -1], 0), literal=True)
    if _FLOAT.fullmatch(text):
        return Constant(float(text))
    if text.removeprefix("-")[:1].isdigit():
        return Constant(int(text, 0), literal="0x" in text)
    for opening, closing, flag in _WRAPPERS:
        if text.startswith(opening) and text.endswith(closing):
            inner = _operand(text[len(opening) : len(text) - len(closing)])
            return inner._replace(**{flag: True})  # type: ignore[arg-type]
    return Name(text)


@functools.lru_cache(maxsize=1 << 16)
def _modifier(text: str) -> tuple[str, Modifier]:
    if match := _COUNTER.fullmatch(text):
        name, value = match[1], match[2]
    else:
        name, _, value = text.partition(":")
    try:
        if value.startswith("["):
            return name, tuple(int(item) for item in value[1:-1].split(","))
        return name, int(value or "1", 0)
    except ValueError:
        return name, value
