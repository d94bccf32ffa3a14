"""gfx1250's register banks: a mode of the wave supplies bits 8 and 9 of each VGPR's number.

The mode has two bits for each of src0, src1, src2 and the destination. Which operand counts as which is from
`getVGPRLoweringOperandTables` in LLVM's AMDGPUBaseInfo.cpp.
"""

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.verify.amd.isa.chips import MODE_REGISTER
from terrazzo.verify.amd.isa.instructions import Instruction, Register, destination_count

__all__ = ["MODE_REGISTER", "resolve_banks"]

_FIRST_MODE_BIT = 12
_DESTINATION = 3
_ENDS = ("s_endpgm", "s_branch", "s_set_pc", "s_add_pc", "s_code_end")


class _Mode(NamedTuple):
    bits: int
    unknown: int = 0

    def join(self, other: "_Mode") -> "_Mode":
        unknown = self.unknown | other.unknown | self.bits ^ other.bits
        return _Mode(self.bits & ~unknown, unknown)


def resolve_banks(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Gives each VGPR its full number, by following the bank mode along every path from the entry."""
    index_at = {instruction.address: index for index, instruction in enumerate(instructions)}
    modes: dict[int, _Mode] = {}
    roots: dict[int, int] = {}
    # Code that no direct branch reaches is entered by a call or a long jump, which compilers make in mode 0.
    for root in range(len(instructions)):
        work = [] if root in modes else [(root, _Mode(0))]
        while work:
            index, mode = work.pop()
            if index in modes:
                mode = mode.join(modes[index])
            if roots.setdefault(index, root) != root or mode == modes.get(index):
                continue
            modes[index], instruction = mode, instructions[index]
            mode = _mode_after(instruction, mode)
            if (target := instruction.branch_target) in index_at:
                work.append((index_at[target], mode))
            if index + 1 < len(instructions) and not instruction.opcode.startswith(_ENDS):
                work.append((index + 1, mode))
    return [_banked(instruction, modes[index]) for index, instruction in enumerate(instructions)]


def _mode_after(instruction: Instruction, mode: _Mode) -> _Mode:
    if instruction.opcode == "s_set_vgpr_msb":
        return _Mode(instruction.immediate & 0xFF)
    if not instruction.opcode.startswith("s_setreg") or not (
        written := instruction.field_mask(MODE_REGISTER)
    ):
        return mode
    if instruction.opcode == "s_setreg_imm32_b32":
        # The chip takes these bits of the literal whatever field is named (LLVM's SetregVGPRMSBFixup),
        # and MODE has the destination's bank first.
        field = instruction.words[1] >> _FIRST_MODE_BIT & 0xFF
        return _Mode(field >> 2 | (field & 3) << 6)
    return _Mode(0, 0xFF) if written >> _FIRST_MODE_BIT & 0xFF else mode


def _slots(instruction: Instruction) -> Sequence[int]:
    opcode, written = instruction.opcode, destination_count(instruction)
    if opcode.startswith(("buffer_", "tbuffer_", "v_swap", "v_permlane16_swap")) or "_async_to_lds" in opcode:
        return (_DESTINATION, 0)
    if "_addtid_" in opcode and not written:
        return (1,)
    return (_DESTINATION,) * written + (0, 1, 2)  # Later operands, such as WMMA's scales, have no bank.


def _banked(instruction: Instruction, mode: _Mode) -> Instruction:
    if mode == (0, 0):
        return instruction
    halves = tuple(_banked(half, mode) for half in instruction.halves)
    operands, certain = list(instruction.operands), all(half.banks is not None for half in halves)
    for at, (operand, slot) in enumerate(zip(instruction.operands, _slots(instruction), strict=False)):
        if isinstance(operand, Register) and operand.file == "v":
            operands[at] = operand._replace(first=operand.first + 256 * (mode.bits >> 2 * slot & 3))
            certain &= not mode.unknown >> 2 * slot & 3
    return instruction._replace(operands=tuple(operands), halves=halves, banks=mode.bits if certain else None)
