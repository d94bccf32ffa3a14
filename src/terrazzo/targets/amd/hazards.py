"""Waits and no-ops that the chips need and LLVM 22 leaves out, added to its assembly."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from terrazzo.targets.gpu.dialects import AMD
from terrazzo.targets.gpu.flow_graph import Block, Instruction, read_blocks

# How many vector instructions must follow a WMMA before one may touch its registers, by the first match.
_WMMA_SHADOWS = (("_16x16x4_f32", 0), ("_iu8", 8), ("", 4))
_LONGEST_MFMA_SHADOW, _LONGEST_NOP = 18, 16  # in wait states
_TRANSCENDENTAL = re.compile("v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_")
_VECTOR_REGISTERS = re.compile(r"\bv(?:(\d+)|\[(\d+):(\d+)\])")
_MOST_PENDING_TENSOR_COPIES = 10  # when another starts
# Not loads, which may be in a clause, nor sums with relocations, which count bytes from an s_getpc.
_USE_OF_VCC_HI = re.compile(r"(?m)^\t(?:v_|s_(?!load|buffer))[^@\n]*\bvcc_hi\b[^@\n]*\n")
_WAIT_FOR_VCC = "\ts_wait_alu depctr_sa_sdst(0) depctr_va_vcc(0)\n"


def separate_from_wmma(assembly: str) -> str:
    """LLVM 22 overlooks transcendental and dual instructions (LLVM PRs 186269 and 183573), and writes to a C
    operand that is not also the result (LLVM issue 222932)."""
    nops: Counter[int] = Counter()
    for block, position, wmma in _each(assembly, "v_wmma"):
        shadow = next(count for part, count in _WMMA_SHADOWS if part in wmma.opcode)
        _clear_shadow(block, position, shadow, "v_", _disturbs_wmma(wmma), nops)
    return _insert(assembly, {line: "\tv_nop\n" * count for line, count in nops.items()})


def _disturbs_wmma(wmma: Instruction) -> Callable[[Instruction], bool]:
    result, *sources = map(_registers, wmma.operands.split(",")[:4])
    used = result.union(*sources)
    return lambda other: (
        not other.opcode.startswith("v_wmma")
        and bool(result & _registers(other.operands) or used & _written(other))
    )


def separate_from_transcendentals(assembly: str) -> str:
    """The next vector instruction runs beside one. Here too LLVM 22 overlooks dual instructions."""
    nops: Counter[int] = Counter()
    for block, position, first in _each(assembly, "v_") if "v_dual" in assembly else ():
        if _TRANSCENDENTAL.match(first.opcode):
            _clear_shadow(block, position, 1, "v_", _disturbs_transcendental(first), nops)
    return _insert(assembly, dict.fromkeys(nops, "\tv_nop\n"))


def _disturbs_transcendental(first: Instruction) -> Callable[[Instruction], bool]:
    result, used = _written(first), _registers(first.operands)
    # The forms that start with v_s_ write a scalar register.
    scalar = re.findall(r"^s\d+", first.operands.strip())
    return lambda other: (
        other.opcode.startswith("v_dual")
        and bool(
            result & _registers(other.operands)
            or used & _written(other)
            or {*scalar} & {*re.findall(r"\bs\d+", other.operands)}
        )
    )


def separate_unlike_mfmas(assembly: str) -> str:
    """An accumulator is forwarded only between MFMAs of the same length. LLVM 22 assumes it of any two."""
    if len(set(map(_mfma_kind, re.findall(r"\tv_mfma.*", assembly)))) < 2:
        return assembly
    nops: Counter[int] = Counter()
    for block, position, mfma in _each(assembly, "v_mfma"):
        _clear_shadow(block, position, _LONGEST_MFMA_SHADOW, "", _continues_unlike(mfma), nops)
    steps = {line: range(count, 0, -_LONGEST_NOP) for line, count in nops.items()}
    return _insert(
        assembly,
        {
            line: "".join(f"\ts_nop {min(n, _LONGEST_NOP) - 1}\n" for n in each)
            for line, each in steps.items()
        },
    )


def _mfma_kind(text: str) -> tuple[str, ...]:
    """Its opcode and its operands' formats, on which its length depends."""
    return tuple(re.findall(r"v_mfma\w+|(?:cbsz|blgp):\d", text))


def _continues_unlike(mfma: Instruction) -> Callable[[Instruction], bool]:
    result, kind = mfma.operands.split(",")[0].strip(), _mfma_kind(f"{mfma.opcode} {mfma.operands}")
    return lambda other: (
        other.opcode.startswith("v_mfma")
        and other.operands.split(",")[3].split()[0] == result
        and _mfma_kind(f"{other.opcode} {other.operands}") != kind
    )


def wait_around_vcc_hi(assembly: str) -> str:
    """With 32 lanes, LLVM keeps ordinary values in vcc_hi, yet tracks writes in flight to VCC as a whole."""
    return _USE_OF_VCC_HI.sub(rf"{_WAIT_FOR_VCC}\g<0>{_WAIT_FOR_VCC}", assembly)


def _each(assembly: str, prefix: str) -> Iterator[tuple[Block, int, Instruction]]:
    for block in read_blocks(assembly, AMD) if prefix in assembly else ():
        for position, instruction in enumerate(block.instructions):
            if instruction.opcode.startswith(prefix):
                yield block, position, instruction


def _clear_shadow(
    block: Block,
    position: int,
    shadow: int,
    filler: str,
    conflicts: Callable[[Instruction], bool],
    nops: Counter[int],
) -> None:
    """Follows each path from this position for `shadow` instructions whose opcodes start with `filler`, and
    adds to the no-ops that go before each line that conflicts."""
    paths, seen = [(block, position + 1, shadow)], set()
    while paths:
        block, start, left = paths.pop()
        for instruction in block.instructions[start:]:
            if not instruction.opcode.startswith(filler):
                continue
            left -= nops[instruction.line]
            if left <= 0:
                break
            if conflicts(instruction):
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
