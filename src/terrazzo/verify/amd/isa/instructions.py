"""A decoded instruction and its operands."""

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
]

# Named scalar registers take their places in the scalar file, the same on every chip.
FLAT_SCRATCH, XNACK_MASK, VCC, TTMP, M0, NULL, EXEC = 102, 104, 106, 108, 124, 125, 126

UNDECODED = ".long"

_RELATIVE_BRANCHES = ("s_branch", "s_cbranch_", "s_call_")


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
            return self.address + 4 + 4 * ((self.immediate ^ 0x8000) - 0x8000)
        if self.opcode == "s_add_pc_i64" and isinstance(distance := self.operands[0], Constant):
            sign = 1 << (63 if len(self.words) == 3 else 31)
            offset = (int(distance.value) % (2 * sign) ^ sign) - sign
            return self.address + self.size + offset
        return None

    @property
    def hardware_register(self) -> tuple[int, int, int]:
        """What `s_setreg` or `s_getreg` names: the register's id, the first bit and the count of bits."""
        return self.immediate & 63, self.immediate >> 6 & 31, (self.immediate >> 11) + 1
