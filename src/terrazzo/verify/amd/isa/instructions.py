"""A decoded instruction: its operands, which of them are destinations, and the counters that it waits on."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

__all__ = [
    "EXEC",
    "M0",
    "NULL",
    "TTMP",
    "UNDECODED",
    "VCC",
    "Constant",
    "Instruction",
    "Modifier",
    "Name",
    "Operand",
    "Register",
    "destination_count",
    "wait_text",
    "waits_of",
]

# Named scalar registers take their places in the scalar file, the same on every chip.
FLAT_SCRATCH, XNACK_MASK, VCC, TTMP, M0, NULL, EXEC = 102, 104, 106, 108, 124, 125, 126

UNDECODED = ".long"

_RELATIVE_BRANCHES = ("s_branch", "s_cbranch_", "s_call_")


def signed(word: int, bits: int = 32) -> int:
    """Sign-extend the low `bits` of an integer. It works on NumPy arrays of integers too."""
    return (word & (1 << bits) - 1 ^ 1 << bits - 1) - (1 << bits - 1)


class Register(NamedTuple):
    file: str  # "v", "a" or "s".
    first: int
    width: int = 1  # In dwords.
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False
    half: str = ""  # "l" or "h" for a 16-bit half.


class Constant(NamedTuple):
    """An inline integer or float, or, if `literal`, bits as the instruction holds them."""

    value: int | float
    literal: bool = False
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


class Name(NamedTuple):
    """An operand that is no register or constant, as printed: `off`, `src_scc`, `hwreg(...)` and so on."""

    text: str
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


Operand = Register | Constant | Name
Modifier = int | str | tuple[int, ...]


class Instruction(NamedTuple):
    address: int
    words: tuple[int, ...]
    text: str
    opcode: str  # Without the encoding's suffix. UNDECODED for a word that is no instruction.
    encoding: str  # That suffix: "", "e32", "e64", "dpp", "e64_dpp" or "sdwa".
    operands: tuple[Operand, ...]  # In the order of the assembly syntax.
    modifiers: Mapping[str, Modifier]  # `offset:16`, `op_sel:[0,1]`, `vmcnt(0)`; a flag such as `lds` is 1.
    halves: tuple["Instruction", ...] = ()  # Of opcode "v_dual", each named as its single form.
    banks: int | None = 0  # The `s_set_vgpr_msb` state that `operands` include; None if paths disagree.

    @property
    def size(self) -> int:
        return 4 * len(self.words)

    @property
    def immediate(self) -> int:
        """The unsigned 16-bit field of a wait, a no-op, a branch or a `s_setreg`."""
        return self.words[0] & 0xFFFF

    @property
    def branch_target(self) -> int | None:
        if self.opcode.startswith(_RELATIVE_BRANCHES):
            return self.address + 4 + 4 * signed(self.immediate, 16)
        if self.opcode == "s_add_pc_i64" and isinstance(distance := self.operands[0], Constant):
            return self.address + self.size + signed(int(distance.value), 64 if len(self.words) == 3 else 32)
        return None

    @property
    def hardware_register(self) -> tuple[int, int, int]:
        """What `s_setreg` or `s_getreg` names: the register's id, the first bit and the count of bits."""
        return self.immediate & 63, self.immediate >> 6 & 31, (self.immediate >> 11) + 1

    def field_mask(self, register: int) -> int:
        """The bits of the hardware register `register` that this `s_setreg` writes."""
        named, first, count = self.hardware_register
        return (1 << count) - 1 << first if named == register else 0


# The first pattern that matches the opcode gives the count; with none, it is 1.
_DESTINATIONS = (
    (r"v_(add|sub|subrev)c?_co_|v_(addc|subb|subbrev)_|v_div_scale|v_mad_(co_)?[iu]64_[iu]32", 2),
    (r"v_swap|v_permlane\d+_swap", 2),
    (r"s_(cmp|bitcmp|set|c?branch|wait|nop|sleep|endpgm|barrier|sendmsg(halt)?$|clause|delay|trap|rfe)", 0),
    (r"s_(add_pc|prefetch|buffer_prefetch|[id]cache|(buffer_|scratch_)?store|round_mode|denorm_mode)", 0),
    (r"s_(ttrace|(in|de)cperflevel|alloc_vgpr|wakeup|monitor_sleep|atc_probe|version|code_end)", 0),
    (r"ds_.*(read|load|rtn|permute|swizzle|append|consume)", 1),
    (r"ds_|tensor_|\w+_(store|prefetch)_|\w+_load_(lds|async_to_lds)_", 0),
)
_RETURNS = ("glc", "sc0")


@functools.cache
def _by_opcode(opcode: str) -> int:
    return next((count for pattern, count in _DESTINATIONS if re.match(pattern, opcode)), 1)


def destination_count(instruction: Instruction) -> int:
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if "lds" in modifiers:
        return 0
    if "_atomic_" in opcode and not opcode.startswith("ds_"):
        return int(any(flag in modifiers for flag in _RETURNS) or "RETURN" in str(modifiers.get("th")))
    if opcode.startswith("v_cmpx"):
        return len(instruction.operands) - 2  # From gfx10 on, it names no destination.
    return min(_by_opcode(opcode), len(instruction.operands))


# Counter: its first bit and its count of bits. All ones means no wait.
_ALU_FIELDS = {"sa_sdst": (0, 1), "va_vcc": (1, 1), "vm_vsrc": (2, 3), "va_sdst": (9, 3), "va_vdst": (12, 4)}
_OWN_INSTRUCTIONS = ("loadcnt", "storecnt", "dscnt", "kmcnt", "xcnt", "asynccnt", "tensorcnt")
# gfx11's waits for one counter. They name an SGPR, which takes part in the count unless it is `null`.
WAITS_BY_REGISTER = {f"s_waitcnt_{name}": name for name in ("vmcnt", "vscnt", "lgkmcnt", "expcnt")}
_GFX9_WAITCNT = 0xBF8C  # Later encodings of s_waitcnt have other fields.
_FIELDS = {
    "s_waitcnt": {"vmcnt": (10, 6), "lgkmcnt": (4, 6)},
    **{opcode: {counter: (0, 6)} for opcode, counter in WAITS_BY_REGISTER.items()},
    "s_waitcnt_depctr": _ALU_FIELDS,
    "s_wait_alu": _ALU_FIELDS,
    "s_wait_loadcnt_dscnt": {"loadcnt": (8, 6), "dscnt": (0, 6)},
    "s_wait_storecnt_dscnt": {"storecnt": (8, 6), "dscnt": (0, 6)},
    **{f"s_wait_{counter}": {counter: (0, 16)} for counter in _OWN_INSTRUCTIONS},
}
_EVERYTHING = tuple(
    (counter, 0) for counter in (*_OWN_INSTRUCTIONS, *_ALU_FIELDS, *WAITS_BY_REGISTER.values())
)


def waits_of(instruction: Instruction) -> tuple[tuple[str, int], ...]:
    """The counters that an instruction waits on, each with the operations that it leaves in flight."""
    if not instruction.opcode.startswith("s_wait"):
        return ()
    bits = instruction.immediate
    if instruction.opcode == "s_wait_idle":
        return _EVERYTHING
    if instruction.opcode in WAITS_BY_REGISTER and instruction.operands[0] != Register("s", NULL):
        return ()
    if instruction.words[0] >> 16 == _GFX9_WAITCNT:
        counts = (("vmcnt", bits & 15 | bits >> 14 << 4, 63), ("lgkmcnt", bits >> 8 & 15, 15))
        return tuple((counter, count) for counter, count, most in counts if count < most)
    return tuple(
        (counter, count)
        for counter, (first, width) in _FIELDS.get(instruction.opcode, {}).items()
        if (count := bits >> first & (1 << width) - 1) < (1 << width) - 1
    )


def wait_text(counter: str, count: int, generation: int = 12) -> str:
    if counter in _ALU_FIELDS:
        return f"{'s_wait_alu' if generation > 11 else 's_waitcnt_depctr'} depctr_{counter}({count})"
    return f"s_wait_{counter} {count}" if counter in _OWN_INSTRUCTIONS else f"s_waitcnt {counter}({count})"
