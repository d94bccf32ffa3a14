"""The wave's mode bits that may be set at each instruction, and the relative addressing that they enable."""

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.registers import EXEC, M0, SGPRS, VCC, VGPRS
from terrazzo.verify.amd.isa.chips import MODE_REGISTER, SCHEDULING_REGISTER, VSKIP_BIT
from terrazzo.verify.amd.isa.instructions import Constant, Instruction

__all__ = [
    "EXPERT",
    "INDEXED_DESTINATION",
    "INDEXED_SOURCE",
    "REPLAY",
    "SKIPPING",
    "modes_of",
    "reach_of_index",
]

EXPERT = 1  # The hardware leaves dependencies between ALU and memory instructions to the code.
REPLAY = 2  # It runs on past memory instructions whose address translation may yet be retried.
SKIPPING = 4  # It skips vector instructions.
INDEXED_SOURCE, INDEXED_DESTINATION = 8, 16  # It adds M0 to the numbers of those VGPRs.

# By generation: the hardware register and the bit that turn a mode on.
_SWITCHES = {
    9: {SKIPPING: (MODE_REGISTER, VSKIP_BIT)},
    11: {},
    12: {EXPERT: (SCHEDULING_REGISTER, 1), REPLAY: (MODE_REGISTER, 25)},
}


def modes_of(program: Program) -> list[int]:
    modes = [0] * len(program.instructions)

    def run(block: range, mode: int) -> int:
        for index in block:
            modes[index] = mode
            if program.instructions[index].opcode.startswith("s_set"):
                mode = _mode_after(program.instructions[index], mode, program.chip.generation)
        return mode

    program.solve(0, run, int.__or__)
    return modes


def _mode_after(instruction: Instruction, mode: int, generation: int) -> int:
    opcode = instruction.opcode
    if opcode in ("s_set_gpr_idx_on", "s_set_gpr_idx_off", "s_set_gpr_idx_mode"):
        indexed = instruction.words[0] >> (8 if opcode.endswith("on") else 0)
        mode &= ~(INDEXED_SOURCE | INDEXED_DESTINATION)
        return mode | (INDEXED_SOURCE if indexed & 7 else 0) | (INDEXED_DESTINATION if indexed & 8 else 0)
    if opcode == "s_setvskip":
        return mode & ~SKIPPING if instruction.operands[0] == Constant(0) else mode | SKIPPING
    if opcode.startswith("s_setreg"):
        register, first, count = instruction.hardware_register
        value = instruction.words[1] if "imm32" in opcode else -1
        for switched, (its_register, bit) in _SWITCHES[generation].items():
            if register == its_register and first <= bit < first + count:
                mode = mode | switched if value >> bit - first & 1 else mode & ~switched
    return mode


def reach_of_index(effects: Effects, mode: int) -> int:
    """The registers that relative addressing could reach: the named one and all above it."""
    if effects.kind & kinds.INDEXED:
        file = VGPRS if effects.kind & kinds.VALU else SGPRS & ~(VCC | M0 | EXEC)
        named = effects.touches & file
    elif mode & (INDEXED_SOURCE | INDEXED_DESTINATION) and effects.kind & kinds.VALU:
        file = VGPRS
        sources = effects.named if mode & INDEXED_SOURCE else 0
        named = (sources | (effects.writes if mode & INDEXED_DESTINATION else 0)) & file
    else:
        return 0
    return file & -(named & -named)
