"""gfx1250's register banks: a mode of the wave supplies bits 8 and 9 of each VGPR's number.

The mode has two bits for each of src0, src1, src2 and the destination. Which operand counts as which is from
`getVGPRLoweringOperandTables` in LLVM's AMDGPUBaseInfo.cpp.
"""

from collections.abc import Sequence

from terrazzo.verify.amd.instructions import Constant, Instruction, Register
from terrazzo.verify.amd.operand_roles import destination_count

__all__ = ["MODE_REGISTER", "apply_banks", "banks_after", "resolve_banks"]

MODE_REGISTER = 1
_FIRST_MODE_BIT = 12
_DESTINATION = 3
_ENDS = ("s_endpgm", "s_branch", "s_set_pc", "s_add_pc", "s_code_end")


def banks_after(instruction: Instruction, banks: int | None) -> int | None:
    """The mode once the instruction has run; None if it is not known."""
    if instruction.opcode == "s_set_vgpr_msb":
        return instruction.immediate & 0xFF
    if not instruction.opcode.startswith("s_setreg"):
        return banks
    register, first, count = instruction.hardware_register
    if register != MODE_REGISTER:
        return banks
    if isinstance(value := instruction.operands[1], Constant):
        # The chip takes these bits of the literal whatever field is named (LLVM's SetregVGPRMSBFixup),
        # and MODE has the destination's bank first.
        field = int(value.value) >> _FIRST_MODE_BIT & 0xFF
        return field >> 2 | (field & 3) << 6
    return None if first < _FIRST_MODE_BIT + 8 and first + count > _FIRST_MODE_BIT else banks


def _slots(instruction: Instruction) -> Sequence[int]:
    opcode, written = instruction.opcode, destination_count(instruction)
    if opcode.startswith(("buffer_", "tbuffer_")):
        return (_DESTINATION, 0)
    if opcode.startswith("v_swap") or "_async_to_lds" in opcode:
        return (_DESTINATION, 0)
    if opcode.startswith("v_permlane") and written == 2:
        return (_DESTINATION, 0)
    if "_addtid_" in opcode and not written:
        return (1,)
    return (_DESTINATION,) * written + (0, 1, 2)  # Later operands, such as WMMA's scales, have no bank.


def apply_banks(instruction: Instruction, banks: int | None) -> Instruction:
    """A freshly decoded instruction, with the registers that it names under that mode."""
    if not banks:
        return instruction if banks == 0 else instruction._replace(banks=None)
    operands = list(instruction.operands)
    for at, (operand, slot) in enumerate(zip(instruction.operands, _slots(instruction), strict=False)):
        if isinstance(operand, Register) and operand.file == "v":
            operands[at] = operand._replace(first=operand.first + 256 * (banks >> 2 * slot & 3))
    halves = tuple(apply_banks(half, banks) for half in instruction.halves)
    return instruction._replace(operands=tuple(operands), halves=halves, banks=banks)


def resolve_banks(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Follows the mode along every path from the first instruction, where it is 0."""
    index_at = {instruction.address: index for index, instruction in enumerate(instructions)}
    modes: dict[int, int | None] = {}
    roots: dict[int, int] = {}
    # Code that no direct branch reaches is entered by a call or a long jump, which compilers make in mode 0.
    for root in range(len(instructions)):
        work: list[tuple[int, int | None]] = [] if root in modes else [(root, 0)]
        while work:
            index, banks = work.pop()
            if roots.setdefault(index, root) != root or (index in modes and modes[index] in (banks, None)):
                continue
            modes[index] = banks = None if index in modes else banks
            instruction = instructions[index]
            banks = banks_after(instruction, banks)
            if (target := instruction.branch_target) in index_at:
                work.append((index_at[target], banks))
            if index + 1 < len(instructions) and not instruction.opcode.startswith(_ENDS):
                work.append((index + 1, banks))
    return [apply_banks(instruction, modes[index]) for index, instruction in enumerate(instructions)]
