"""Hazard fix-ups: waits and no-ops that the chips need and LLVM 22 leaves out, patched into its assembly.

Each chip's file lists the ones that it needs. They match assembly text with regular expressions, so they are
pinned to `LLVM_MAJOR`: on an upgrade, delete those whose LLVM fix has arrived and check the others again.
The checker in `verify` has rules and timings of its own, so that it can find a mistake in these.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from terrazzo.targets.gpu.assembly import Block, Dialect, Instruction, matrix_shape, read_blocks

LLVM_MAJOR = 22


def _access_width(opcode: str, operands: str) -> int:
    found = re.search(r"dwordx?(\d?)|_[biu](\d+)|(short)|(byte)", opcode)
    if found is None:
        return 0
    width = int(found[2]) // 8 if found[2] else 2 if found[3] else 1 if found[4] else 4 * int(found[1] or 1)
    return width * 2 if re.match(r"ds_(read2|write2|\w+_2addr)", opcode) else width


AMD = Dialect(
    name="AMD",
    ignored=r";.*",
    # A far jump adds the distance to a label, as in `s_add_u32 s0, s0, (.LBB0_9-.Lpost_getpc0)&4294967295`.
    branch=r"s_(?:c?branch|add).*?(\.LBB\w+)",
    no_return=r"s_branch|s_endpgm|s_set_?pc|s_add_pc",
    classes=(
        ("matrix", r"v_(mfma|smfmac|wmma|swmmac)"),
        ("nops", r"[sv]_nop|s_delay_alu"),
        ("waits", r"s_wait|s_barrier"),
        ("shared", r"ds_"),
        ("global", r"(global|buffer|flat|scratch|tensor|cluster)_|s_(buffer_)?load"),
        ("scalar", r"s_"),
    ),
    shape=lambda opcode: matrix_shape(r"(\d+)x(\d+)x(\d+)", opcode),
    accesses=(
        ("private load", r"scratch_load"),
        ("private store", r"scratch_store"),
        ("global to LDS", r"[a-z]+_load(\w*_lds|.* lds\b)"),
        ("scalar load", r"s_(buffer_)?load"),
        ("scalar spill", r"v_writelane"),
        ("lane read", r"v_readlane"),
        ("global load", r"(?!ds_)[a-z]+_load"),
        ("global store", r"(?!ds_)[a-z]+_store"),
        ("global atomic", r"[a-z]+_atomic"),
        ("LDS load", r"ds_(read|load)"),
        ("LDS store", r"ds_(write|store)"),
        ("LDS atomic", r"ds_(?!b?permute|swizzle)"),
    ),
    width=_access_width,
)

# How many vector instructions must follow a WMMA before one may touch its registers, by the first match.
_WMMA_SHADOWS = (("_16x16x4_f32", 0), ("_iu8", 8), ("", 4))
_LONGEST_MFMA_SHADOW, _LONGEST_NOP = 18, 16  # in wait states
_TRANSCENDENTAL = re.compile("v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_")
_REGISTERS = re.compile(r"\b([vas])(?:(\d+)\b|\[(\d+):(\d+)\])")
_LONGEST_HAZARD = 20  # in wait states
_MFMA = ("v_mfma", "v_smfmac")
_VECTOR_MEMORY = ("global_", "buffer_", "flat_", "scratch_")
_LANE_ACCESS = ("v_readlane", "v_readfirstlane", "v_writelane")
_WRITES_CARRY = re.compile(r"v_(\w+_co_|mad_[iu]64_|div_scale)")
_WIDE_STORE = re.compile(r"(global|buffer|flat|scratch)_(store_dwordx[34]|atomic_cmpswap_x2)")
# The write of the replay mode, in bit 25, is exempt: it is a kernel's first instruction.
_MODE_WRITE = re.compile(r"\ts_setreg\w+ hwreg\(HW_REG_WAVE_MODE(?!, 25, 1\))")
_MOST_PENDING_TENSOR_COPIES = 10  # when another starts
# Not loads, which may be in a clause, nor sums with relocations, which count bytes from an s_getpc.
_USE_OF_VCC_HI = re.compile(r"(?m)^\t(?:v_|s_(?!load|buffer))[^@\n]*\bvcc_hi\b[^@\n]*\n")
_WAIT_FOR_VCC = "\ts_wait_alu depctr_sa_sdst(0) depctr_va_vcc(0)\n"
# From LLVM's SISchedule.td: an MFMA's passes, of 4 cycles each, by the first pattern that matches its opcode.
_PASSES = (
    ("f64_4x4x", 4),
    ("f64_16x16x", 8),
    ("_4x4x", 2),
    ("smfmac_.32_16x16x", 4),
    ("smfmac_.32_32x32x", 8),
    ("16x16x[14]_", 8),
    ("16x16x", 4),
    ("32x32x4_xf32", 8),
    ("32x32x[124]_", 16),
    ("32x32x", 8),
)
_FIRST_NARROW_FORMAT = 2  # Of f8f6f4's codes; an 8-bit operand doubles the passes.

# A distance in wait states, and a test for the instructions that must stay that far behind.
_Hazard = tuple[int, Callable[[Instruction], bool]]


class _Nops:
    """The no-ops to insert into some assembly. With `is_valu`, only vector instructions are wait states."""

    def __init__(self, *, is_valu: bool = False) -> None:
        self.filler = "v_" if is_valu else ""
        self.counts: Counter[int] = Counter()  # by the line that they precede

    def clear(self, block: Block, position: int, hazard: _Hazard) -> None:
        """Keep conflicting instructions at the hazard's distance, on every path from a position."""
        distance, conflicts = hazard
        paths, seen = [(block, position + 1, distance)], set()
        while paths:
            block, start, left = paths.pop()
            for instruction in block.instructions[start:]:
                if not instruction.opcode.startswith(self.filler):
                    continue
                left -= self.counts[instruction.line]
                if left <= 0:
                    break
                if conflicts(instruction):
                    self.counts[instruction.line] += left
                    break
                left -= _wait_states(instruction)
            else:
                onward = ((each, 0, left) for each in block.successors if left > 0)
                fresh = [path for path in onward if path not in seen]
                seen.update(fresh)
                paths += fresh

    def clear_past_block(self, block: Block, position: int, hazard: _Hazard) -> None:
        """Like `clear`, but leave the rest of the position's own block to LLVM."""
        (distance, conflicts), rest = hazard, block.instructions[position + 1 :]
        left = distance - sum(_wait_states(each) for each in rest if each.opcode.startswith(self.filler))
        for successor in block.successors if left > 0 else ():
            self.clear(successor, -1, (left, conflicts))

    def insert(self, assembly: str) -> str:
        def text(count: int) -> str:
            if self.filler:
                return "\tv_nop\n" * count
            return "".join(f"\ts_nop {min(n, _LONGEST_NOP) - 1}\n" for n in range(count, 0, -_LONGEST_NOP))

        return _insert(assembly, {line: text(count) for line, count in self.counts.items()})


def separate_from_wmma(assembly: str) -> str:
    """Add `v_nop`s between a WMMA and the vector instructions that touch its registers.

    LLVM 22 overlooks transcendental and dual instructions (LLVM PRs 186269 and 183573), and writes to a C
    operand that is not also the result (LLVM issue 222932). Past a branch it can overlook any instruction.
    """
    nops = _Nops(is_valu=True)
    for block, position, wmma in _each(assembly, "v_wmma"):
        shadow = next(count for part, count in _WMMA_SHADOWS if part in wmma.opcode)
        nops.clear(block, position, (shadow, _disturbs_wmma(wmma)))
        nops.clear_past_block(block, position, (shadow + 1, _multiplies_result(wmma)))
    return nops.insert(assembly)


def _disturbs_wmma(wmma: Instruction) -> Callable[[Instruction], bool]:
    result, *sources = map(_registers, wmma.operands.split(",")[:4])
    used = result.union(*sources)
    return lambda other: (
        not other.opcode.startswith("v_wmma")
        and bool(result & _registers(other.operands) or used & _written(other))
    )


def _multiplies_result(first: Instruction) -> Callable[[Instruction], bool]:
    """Return a test for a matrix instruction that reads `first`'s result other than as its accumulator."""
    result = _written(first)

    def conflicts(other: Instruction) -> bool:
        if not other.opcode.startswith(("v_wmma", *_MFMA)):
            return False
        _, a, b, c, *scales = other.operands.split(",")
        indices = [c] if other.opcode.startswith("v_smfmac") else []
        return bool(result & _registers(" ".join([a, b, *indices, *scales])))

    return conflicts


def separate_from_transcendentals(assembly: str) -> str:
    """Add a `v_nop` between a transcendental and a dependent dual instruction, which LLVM 22 overlooks."""
    nops = _Nops(is_valu=True)
    for block, position, first in _each(assembly, "v_") if "v_dual" in assembly else ():
        if _TRANSCENDENTAL.match(first.opcode):
            nops.clear(block, position, (1, _disturbs_transcendental(first)))
    return nops.insert(assembly)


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
    """Separate chained MFMAs of different lengths, whose accumulator LLVM 22 wrongly takes as forwarded."""
    if len(set(map(_mfma_kind, re.findall(r"\tv_mfma.*", assembly)))) < 2:
        return assembly
    nops = _Nops()
    for block, position, mfma in _each(assembly, "v_mfma"):
        nops.clear(block, position, (_LONGEST_MFMA_SHADOW, _continues_unlike(mfma)))
    return nops.insert(assembly)


def _mfma_kind(text: str) -> tuple[str, ...]:
    """Return an MFMA's opcode and operand formats, which decide its length."""
    return tuple(re.findall(r"v_mfma\w+|(?:cbsz|blgp):\d", text))


def _continues_unlike(mfma: Instruction) -> Callable[[Instruction], bool]:
    result, kind = mfma.operands.split(",")[0].strip(), _mfma_kind(f"{mfma.opcode} {mfma.operands}")
    return lambda other: (
        other.opcode.startswith("v_mfma")
        and other.operands.split(",")[3].split()[0] == result
        and _mfma_kind(f"{other.opcode} {other.operands}") != kind
    )


def separate_across_branches(assembly: str, generation: int) -> str:
    """Add the wait states that this generation of CDNA needs on the shortest path between two blocks.

    LLVM 22 searches backwards for a hazard and visits each block once, so where paths join it may measure a
    longer one. A hazard of one wait state is safe: the branch that forks the paths fills it.
    """
    nops = _Nops()
    for block in read_blocks(assembly, AMD):
        for position in range(len(block.instructions))[-_LONGEST_HAZARD:]:
            first = block.instructions[position]
            hazards = (
                _mfma_hazards(first, generation) if first.opcode.startswith(_MFMA) else _other_hazards(first)
            )
            for hazard in hazards:
                nops.clear_past_block(block, position, hazard)
    return nops.insert(assembly)


class _MfmaTiming(NamedTuple):
    passes: int
    unit: Literal["xdl", "single", "double"]  # the last two are for inputs of those precisions
    latency: int  # wait states before a vector instruction may use the result


@functools.cache
def _mfma_timing(opcode: str, generation: int, cbsz: int = 0, blgp: int = 0) -> _MfmaTiming:
    """Time an MFMA as LLVM's GCNHazardRecognizer does. `cbsz` and `blgp` are the formats of A and B."""
    passes = next(value for pattern, value in _PASSES if re.search(pattern, opcode))
    if opcode.endswith("_f64"):
        passes = 16 if passes == 8 and generation >= 4 else passes
        return _MfmaTiming(passes, "double", passes + (3 if passes > 4 else 2))
    if opcode.endswith("_f32"):
        return _MfmaTiming(passes, "single", passes + 2)
    if opcode.endswith("f8f6f4") and min(cbsz, blgp) < _FIRST_NARROW_FORMAT:
        passes *= 2
    return _MfmaTiming(passes, "xdl", passes + 3 + (generation >= 4 and passes > 2))


def _mfma_hazards(mfma: Instruction, generation: int) -> Iterator[_Hazard]:
    """The hazards of the CDNA3 ISA's section 7.5 that start at an MFMA."""
    formats = {name: int(code) for name, code in re.findall(r"(cbsz|blgp):(\d)", mfma.operands)}
    passes, unit, latency = _mfma_timing(mfma.opcode, generation, **formats)
    result, accumulator = _written(mfma), _accumulator(mfma)

    def uses(other: Instruction) -> bool:
        return not other.opcode.startswith(_MFMA) and bool(result & _registers(other.operands))

    def accumulates(other: Instruction) -> bool:
        if not other.opcode.startswith(_MFMA) or not result & _accumulator(other):
            return False
        return result != _accumulator(other) or passes == 2 or unit == "double"  # else it is forwarded

    def overwrites(other: Instruction) -> bool:
        return not other.opcode.startswith(_MFMA) and bool(accumulator & _written(other))

    yield _LONGEST_HAZARD if unit == "double" else latency, uses
    yield latency, _multiplies_result(mfma)
    yield latency if unit == "double" else latency - 2, accumulates
    if unit == "xdl":
        yield passes - 1, overwrites


def _accumulator(mfma: Instruction) -> frozenset[str]:
    return _registers(mfma.operands.split(",")[0 if mfma.opcode.startswith("v_smfmac") else 3])


def _other_hazards(first: Instruction) -> Iterator[_Hazard]:
    """The hazards of the CDNA3 ISA's sections 4.5 and 7.5 that start at any other instruction."""

    def naming(registers: frozenset[str], *opcodes: str) -> Callable[[Instruction], bool]:
        return lambda other: (
            other.opcode.startswith(opcodes) and bool(registers & _registers(other.operands, "vas"))
        )

    def crosses_lanes(other: Instruction) -> bool:
        return other.opcode.startswith(("v_permlane", *_MFMA)) or other.opcode.endswith("_dpp")

    if first.opcode.startswith("s_setreg"):
        yield 2, lambda other: other.opcode.startswith(("s_setreg", "s_getreg"))
    if _WIDE_STORE.match(first.opcode):
        stored = _registers(first.operands.split(",")[not first.opcode.startswith("buffer_")])
        yield 2, lambda other: other.opcode.startswith("v_") and bool(stored & _written(other))
    if not first.opcode.startswith("v_"):
        return
    if first.opcode.startswith("v_cmpx"):
        yield 5, lambda other: crosses_lanes(other) or other.opcode.startswith(_LANE_ACCESS)
    if vectors := _written(first):
        yield 2, lambda other: crosses_lanes(other) and bool(vectors & _registers(other.operands))
        if first.opcode.startswith("v_dot"):
            yield 3, naming(vectors, "")
    if scalars := _registers(first.operands.split(",")[bool(_WRITES_CARRY.match(first.opcode))], "s"):
        yield 5, naming(scalars, *_VECTOR_MEMORY)
        yield 4, naming(scalars, *_LANE_ACCESS)
        yield 2, naming(scalars, "v_")
        if "vcc" in scalars:
            yield 4, lambda other: other.opcode.startswith("v_div_fmas")


def separate_from_mode_writes(assembly: str) -> str:
    """Add two `v_nop`s before each write to the MODE register, as fixSetRegMode does in newer LLVM."""
    return _MODE_WRITE.sub(r"\tv_nop\n\tv_nop\n\g<0>", assembly)


def wait_around_vcc_hi(assembly: str) -> str:
    """Wait around uses of vcc_hi. In wave32 LLVM allocates it freely, yet tracks writes to VCC as a whole."""
    return _USE_OF_VCC_HI.sub(rf"{_WAIT_FOR_VCC}\g<0>{_WAIT_FOR_VCC}", assembly)


def _each(assembly: str, prefix: str) -> Iterator[tuple[Block, int, Instruction]]:
    for block in read_blocks(assembly, AMD) if prefix in assembly else ():
        for position, instruction in enumerate(block.instructions):
            if instruction.opcode.startswith(prefix):
                yield block, position, instruction


def _wait_states(instruction: Instruction) -> int:
    return int(instruction.operands, 0) + 1 if instruction.opcode == "s_nop" else 1


@functools.lru_cache(maxsize=1 << 12)
def _registers(operands: str, files: str = "va") -> frozenset[str]:
    """The registers of these files that the operands name. VCC counts as one scalar register."""
    names = {
        f"{file}{number}"
        for file, one, first, last in _REGISTERS.findall(operands)
        if file in files
        for number in range(int(one or first), int(one or last) + 1)
    }
    return frozenset(names | {"vcc"} if "s" in files and "vcc" in operands else names)


def _written(instruction: Instruction) -> frozenset[str]:
    """The vector registers that an instruction writes. For an atomic, they may be its address."""
    if re.match("v_cmpx|ds_write|[a-z]+_store", instruction.opcode):
        return frozenset()
    if instruction.opcode.startswith("v_") and "swap" in instruction.opcode:
        return _registers(instruction.operands)
    return _registers(" ".join(half.partition(",")[0] for half in instruction.operands.split("::")))


def limit_tensor_copies(assembly: str) -> str:
    """Wait before a tensor copy wherever more than 10 may be pending, as in LLVM PR 214885."""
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
