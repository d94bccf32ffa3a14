"""Waits and no-ops that gfx1250 needs and LLVM 22 leaves out, added to its assembly."""

import re
from collections import Counter
from collections.abc import Mapping

from terrazzo.targets.gpu.dialects import AMD
from terrazzo.targets.gpu.flow_graph import Block, Instruction, read_blocks

# How many vector instructions must follow a WMMA before one may touch its registers, by the first match.
_WMMA_SHADOWS = (("_16x16x4_f32", 0), ("_iu8", 8), ("", 4))
_VECTOR_REGISTERS = re.compile(r"\bv(?:(\d+)|\[(\d+):(\d+)\])")
_MOST_PENDING_TENSOR_COPIES = 10  # when another starts


def separate_from_wmma(assembly: str) -> str:
    """LLVM 22 overlooks transcendental and dual instructions (LLVM PRs 186269 and 183573), and writes to a C
    operand that is not also the result (LLVM issue 222932)."""
    if "v_wmma" not in assembly:
        return assembly
    nops: Counter[int] = Counter()
    for block in read_blocks(assembly, AMD):
        for position, instruction in enumerate(block.instructions):
            if instruction.opcode.startswith("v_wmma"):
                _clear_shadow(block, position, nops)
    return _insert(assembly, {line: "\tv_nop\n" * count for line, count in nops.items()})


def _clear_shadow(block: Block, position: int, nops: Counter[int]) -> None:
    """Follows each path from the WMMA at this position, and adds to the no-ops that go before each line."""
    wmma = block.instructions[position]
    result, *sources = map(_registers, wmma.operands.split(",")[:4])
    used = result.union(*sources)
    shadow = next(count for part, count in _WMMA_SHADOWS if part in wmma.opcode)
    paths, seen = [(block, position + 1, shadow)], set()
    while paths:
        block, start, left = paths.pop()
        for instruction in block.instructions[start:]:
            if not instruction.opcode.startswith("v_"):
                continue
            left -= nops[instruction.line]
            if left <= 0:
                break
            is_wmma = instruction.opcode.startswith("v_wmma")
            if not is_wmma and (result & _registers(instruction.operands) or used & _written(instruction)):
                nops[instruction.line] += left
                break
            left -= 1
        else:
            fresh = [path for each in block.successors if left > 0 and (path := (each, 0, left)) not in seen]
            seen.update(fresh)
            paths += fresh


def _registers(operands: str) -> set[int]:
    spans = (
        (int(one or first), int(one or last)) for one, first, last in _VECTOR_REGISTERS.findall(operands)
    )
    return {number for first, last in spans for number in range(first, last + 1)}


def _written(instruction: Instruction) -> set[int]:
    if instruction.opcode.startswith("v_cmpx"):
        return set()
    if "swap" in instruction.opcode:
        return _registers(instruction.operands)
    return _registers(" ".join(half.partition(",")[0] for half in instruction.operands.split("::")))


def limit_tensor_copies(assembly: str) -> str:
    """Newer LLVM waits before a tensor copy until at most 10 are pending (LLVM PR 214885). So does this,
    wherever the kernel's own waits do not already see to it."""
    if "\ttensor_" not in assembly:
        return assembly
    entry = read_blocks(assembly, AMD)[0]
    most_on_entry, waiting, lines = {entry: 0}, [entry], set()
    while waiting:
        block = waiting.pop()
        pending = most_on_entry[block]
        for line, opcode, operands in block.instructions:
            if opcode == "s_wait_tensorcnt":
                pending = min(pending, int(operands, 0))
            elif opcode.startswith("tensor_"):
                if pending > _MOST_PENDING_TENSOR_COPIES:
                    lines.add(line)
                pending = min(pending, _MOST_PENDING_TENSOR_COPIES) + 1
        raised = [each for each in block.successors if most_on_entry.get(each, -1) < pending]
        most_on_entry.update(dict.fromkeys(raised, pending))
        waiting += raised
    return _insert(assembly, dict.fromkeys(lines, f"\ts_wait_tensorcnt {_MOST_PENDING_TENSOR_COPIES:#x}\n"))


def _insert(assembly: str, before: Mapping[int, str]) -> str:
    return "".join(before.get(number, "") + line for number, line in enumerate(assembly.splitlines(True)))
