"""Wait states: the instruction pairs with no hardware interlock, and the check of their distance."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds as k
from terrazzo.verify.amd.checker import ranking
from terrazzo.verify.amd.checker.effects import Effects, union
from terrazzo.verify.amd.checker.findings import Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.registers import (
    EXEC,
    HARDWARE_REGISTERS,
    M0,
    SGPRS,
    VCC,
    VECTORS,
    hardware_register,
    names_of,
)
from terrazzo.verify.amd.isa import costs
from terrazzo.verify.amd.isa.chips import MODE_REGISTER, VSKIP_BIT
from terrazzo.verify.amd.isa.instructions import Name, Register, destination_count

__all__ = [
    "GAPS",
    "Gap",
    "accumulator",
    "check_gaps",
    "factors",
    "mfma_passes",
    "mfma_to_accumulator",
    "mfma_to_factor",
    "mfma_to_overwritten_accumulator",
    "mfma_to_use",
    "wmma_to_valu",
]

# The distances are from LLVM's GCNHazardRecognizer.
# The first pattern that matches gives the VALU instructions that can issue while the WMMA runs.
_WMMA_SLOTS = (
    ("16x16x4_f32", 0),
    ("swmmac.*_iu", 4),
    ("swmmac", 2),
    ("_iu", 8),
    ("16x16x64_[fb][pf]8", 1),
    ("", 4),
)


class _Mfma(NamedTuple):
    passes: int
    unit: str  # "xdl", or "single" or "double" for inputs of those precisions.


@functools.cache
def _lookup(table: tuple[tuple[str, int], ...], opcode: str) -> int:
    return next(value for pattern, value in table if re.search(pattern, opcode))


@functools.lru_cache(maxsize=1 << 14)
def _mfma(effects: Effects, chip: str) -> _Mfma:
    opcode = effects.instruction.opcode
    unit = "double" if opcode.endswith("_f64") else "single" if opcode.endswith("_f32") else "xdl"
    return _Mfma(costs.mfma_passes(effects.instruction, chip), unit)


def mfma_passes(effects: Effects, chip: str) -> int:
    """The wait states for which an MFMA keeps the next MFMA from issuing."""
    return _mfma(effects, chip).passes


def _is_sparse(effects: Effects) -> bool:
    return bool(effects.kind & k.ACCUMULATES)


def accumulator(effects: Effects) -> int:
    return effects.operands[0 if _is_sparse(effects) else 3]


def factors(effects: Effects) -> int:
    """The registers of a matrix instruction's A and B, with their scales or sparsity index."""
    _, a, b, third, *scales = effects.operands
    return a | b | (third if _is_sparse(effects) else 0) | (scales[0] | scales[1] if len(scales) > 1 else 0)


def mfma_to_factor(first: Effects, second: Effects, chip: str) -> int:
    passes, unit = _mfma(first, chip)
    if unit == "xdl":
        return passes + 3 + (chip == "gfx950" and passes > 2)
    return passes + (3 if unit == "double" and passes > 4 else 2)


def mfma_to_use(first: Effects, second: Effects, chip: str) -> int:
    passes, unit = _mfma(first, chip)
    if unit == "double" and not first.writes & second.named:
        return 6 if passes == 4 else 11
    if unit == "double" and second.kind & k.MEMORY:
        return 9 if passes == 4 else 18
    return mfma_to_factor(first, second, chip)


def mfma_to_accumulator(first: Effects, second: Effects, chip: str) -> int:
    (passes, unit), reader = _mfma(first, chip), _mfma(second, chip)
    if first.writes == accumulator(second) and passes == reader.passes:  # Forwarded inside the unit.
        return 2 if passes == 2 else 4 if (passes, unit, reader.unit) == (4, "double", "double") else 0
    if unit == "xdl":
        return passes + 1 + (chip == "gfx950" and (passes > 2 or reader.unit == "xdl"))
    return 0 if reader.unit == "xdl" else passes + (unit == "double" and passes > 4)


def mfma_to_overwritten_accumulator(first: Effects, second: Effects, chip: str) -> int:
    passes, unit = _mfma(first, chip)
    return passes - 1 if unit == "xdl" else 0


def wmma_to_valu(first: Effects, second: Effects, chip: str) -> int:
    """The VALU instructions that must separate a WMMA from a dependent `second`; one more for a WMMA."""
    return _shadow(first, chip) + bool(second.kind & k.WMMA)


@functools.lru_cache(maxsize=1 << 14)
def _shadow(effects: Effects, chip: str) -> int:
    """The slots after a matrix instruction in which the next one cannot issue."""
    if effects.kind & k.MFMA:
        return mfma_passes(effects, chip) - 1
    opcode, modifiers = effects.instruction.opcode, effects.instruction.modifiers
    only_fp4 = all(modifiers.get(f"matrix_{name}_fmt") == "MATRIX_FMT_FP4" for name in "ab")
    return 0 if chip != "gfx1250" else 1 if only_fp4 else _lookup(_WMMA_SLOTS, opcode)


Part = Callable[[Effects], int]


@dataclass(frozen=True, eq=False)
class Gap:
    """A wait-state rule: kind `first`, then kind `second`, where `of_first` and `of_second` overlap."""

    rule: Rule
    first: int
    of_first: Part
    second: int
    of_second: Part
    distance: int  # With `exact`, the most that it gives.
    exact: Callable[[Effects, Effects, str], int] | None = None
    filled_by: int = 0  # The kinds of instruction that count, one each. By default, wait states count.


_named, _reads, _touches = attrgetter("named"), attrgetter("reads"), attrgetter("touches")


def _writes(among: int) -> Part:
    return lambda effects: effects.writes & among


def _only_read(effects: Effects) -> int:
    return effects.named & ~effects.writes


def _operand(at: int) -> Part:
    return lambda effects: effects.operands[at] if len(effects.operands) > at else 0


def _data_sources(effects: Effects) -> int:
    """An instruction's source registers, less a carry-in or select mask, which the hardware forwards."""
    if effects.instruction.opcode.startswith(("v_addc", "v_subb", "v_cndmask")):
        return effects.operands[-3] | effects.operands[-2]
    return effects.named


def _shuffled_source(effects: Effects) -> int:
    return effects.operands[destination_count(effects.instruction)] if effects.named else 0


def _zero_flags(effects: Effects) -> int:
    operands = effects.instruction.operands
    return (VCC if Name("src_vccz") in operands else 0) | (EXEC if Name("src_execz") in operands else 0)


def _partial_result(effects: Effects) -> int:
    """The destination if it is written shifted, which the forwarding path cannot do."""
    opcode, modifiers = effects.instruction.opcode, effects.instruction.modifiers
    selectors = modifiers.get("op_sel")
    if isinstance(selectors, tuple) and not opcode.startswith(("v_pk_", "v_dot", "v_fma_mix", "v_permlane")):
        to_a_byte = ("_sr_" in opcode or "_pk_fp4_" in opcode) and any(selectors[2:])
        shifted = to_a_byte or (selectors[-1] and len(selectors) >= len(effects.operands))
    else:
        shifted = modifiers.get("dst_sel", "DWORD") != "DWORD"
    return effects.writes & VECTORS if shifted or "_sr_pk_fp4_" in opcode else 0


def _wide_data(effects: Effects) -> int:
    instruction = effects.instruction
    if not effects.kind & k.STORE and "_atomic_" not in instruction.opcode:
        return 0
    at = 0 if effects.kind & k.BUFFER else 2 if effects.writes else 1
    data = instruction.operands[at] if len(instruction.operands) > at else None
    return effects.operands[at] if isinstance(data, Register) and data.width > 2 else 0


def _after_wide_store(first: Effects, second: Effects, chip: str) -> int:
    scalar_offset = first.kind & k.BUFFER and isinstance(first.instruction.operands[-1], Register)
    return 1 if scalar_offset else 2


def _after_dot(first: Effects, second: Effects, chip: str) -> int:
    chained = first.instruction.opcode == second.instruction.opcode
    return 0 if chained and not first.writes & (second.operands[1] | second.operands[2]) else 3


def _sets_vskip(effects: Effects) -> int:
    return _MODE if effects.instruction.field_mask(MODE_REGISTER) >> VSKIP_BIT & 1 else 0


def _sets_mode_from_literal(effects: Effects) -> int:
    return effects.writes & _MODE if "imm32" in effects.instruction.opcode else 0


def _mode(effects: Effects) -> int:
    return _MODE


def _matrix_operands(effects: Effects) -> int:
    return effects.operands[0] | effects.operands[1] | effects.operands[2] | effects.operands[3]


_MODE = hardware_register(MODE_REGISTER)
_LLVM = "LLVM, GCNHazardRecognizer::"
_TABLE_11 = f"CDNA3 ISA, 4.5; {_LLVM}"
_TABLE_37 = f"CDNA3 ISA, 7.5; {_LLVM}"
_MATRIX = k.MFMA | k.WMMA
_LANES = k.LANE_READ | k.LANE_WRITE
_NOT_MATRIX = k.ORDINARY | k.MEMORY
_NOT_TRANSCENDENTAL = k.PLAIN | k.DOUBLE | k.DOT | k.MFMA | k.WMMA
_VALU_SLOTS = k.VALU | k.ASYNC | k.TENSOR  # Copies issue through the VALU too.

# fmt: off
_CDNA = (
    Gap(Rule("setreg-then-access", _TABLE_11 + "checkGetRegHazards, checkSetRegHazards"),
        k.SETREG, _writes(HARDWARE_REGISTERS), k.SETREG | k.GETREG, _touches, 2),
    Gap(Rule("vskip-then-vector", "CDNA3 ISA, 4.5"),
        k.SETREG, _sets_vskip, k.VALU | k.MEMORY, _mode, 2),
    Gap(Rule("m0-then-use", _TABLE_11 + "checkReadM0Hazards"),
        k.SALU, _writes(M0), k.NEEDS_M0, _reads, 1),
    Gap(Rule("valu-sgpr-then-memory", _TABLE_11 + "checkVMEMHazards"),
        k.ORDINARY, _writes(SGPRS), k.VMEM, _named, 5),
    Gap(Rule("valu-sgpr-then-valu", _TABLE_11 + "checkVALUHazards"),
        k.ORDINARY, _writes(SGPRS), k.VALU, _data_sources, 2),
    Gap(Rule("valu-sgpr-then-lane-select", _TABLE_11 + "checkRWLaneHazards"),
        k.ORDINARY, _writes(SGPRS), _LANES, _operand(2), 4),
    Gap(Rule("valu-mask-then-zero-flag", "CDNA3 ISA, 4.5"),
        k.ORDINARY, _writes(VCC | EXEC), k.VALU, _zero_flags, 5),
    Gap(Rule("valu-vcc-then-div-fmas", _TABLE_11 + "checkDivFMasHazards"),
        k.ORDINARY, _writes(VCC), k.DIV_FMAS, lambda _: VCC, 4),
    Gap(Rule("valu-exec-then-lane", _TABLE_11 + "checkVALUHazards"),
        k.ORDINARY, _writes(EXEC), _LANES, _reads, 4),
    Gap(Rule("valu-then-lane-read", _TABLE_11 + "checkVALUHazards"),
        k.ORDINARY, _writes(VECTORS), k.LANE_READ, _named, 1),
    Gap(Rule("valu-then-dpp", _TABLE_11 + "checkDPPHazards"),
        k.ORDINARY, _writes(VECTORS), k.DPP, _shuffled_source, 2),
    Gap(Rule("valu-exec-then-dpp", _TABLE_11 + "checkDPPHazards"),
        k.ORDINARY, _writes(EXEC), k.DPP, _reads, 5),
    Gap(Rule("transcendental-then-valu", _TABLE_11 + "checkVALUHazards"),
        k.TRANSCENDENTAL, _writes(VECTORS), _NOT_TRANSCENDENTAL, _named, 1),
    Gap(Rule("partial-write-then-valu", _TABLE_11 + "getDstSelForwardingOperand"),
        k.ORDINARY, _partial_result, k.VALU, _touches, 1),
    Gap(Rule("wide-store-then-overwrite", _TABLE_11 + "createsVALUHazard"),
        k.VMEM, _wide_data, k.VALU, _writes(VECTORS), 2, _after_wide_store),
    Gap(Rule("dot-then-use", _TABLE_37 + "checkMAIVALUHazards"),
        k.DOT, _writes(VECTORS), _NOT_MATRIX, _touches, 3, _after_dot),
    Gap(Rule("valu-then-mfma", _TABLE_37 + "checkMAIHazards90A"),
        k.PLAIN | k.DOUBLE | k.TRANSCENDENTAL, _writes(VECTORS), k.MFMA, _named, 2),
    Gap(Rule("valu-exec-then-mfma", _TABLE_37 + "checkMAIHazards90A"),
        k.ORDINARY, _writes(EXEC), k.MFMA, _reads, 4),
    Gap(Rule("mfma-then-use", _TABLE_37 + "checkMAIVALUHazards"),
        k.MFMA, _writes(VECTORS), _NOT_MATRIX, _touches, 20, mfma_to_use),
    Gap(Rule("mfma-then-factor", _TABLE_37 + "getMFMAReadWaitStates"),
        k.MFMA, _writes(VECTORS), k.MFMA, factors, 20, mfma_to_factor),
    Gap(Rule("mfma-then-accumulator", _TABLE_37 + "getMFMAReadWaitStates"),
        k.MFMA, _writes(VECTORS), k.MFMA, accumulator, 18, mfma_to_accumulator),
    Gap(Rule("mfma-accumulator-overwritten", _TABLE_37 + "checkMAIVALUHazards"),
        k.MFMA, lambda effects: accumulator(effects) & ~effects.writes, _NOT_MATRIX, _writes(VECTORS),
        15, mfma_to_overwritten_accumulator),
)
_CDNA4 = (
    Gap(Rule("valu-then-permlane", f"CDNA4 ISA, 4.5; {_LLVM}checkPermlaneHazards"),
        k.ORDINARY, _writes(VECTORS), k.PERMLANE, _named, 2),
    Gap(Rule("valu-exec-then-permlane", f"CDNA4 ISA, 4.5; {_LLVM}checkPermlaneHazards"),
        k.COMPARE_EXEC, _writes(EXEC), k.PERMLANE, _reads, 4),
)
_RDNA = (
    Gap(Rule("valu-exec-then-permlane", _LLVM + "fixVcmpxPermlaneHazards"),
        k.COMPARE_EXEC, _writes(EXEC), k.PERMLANE, _reads, 1, filled_by=k.ORDINARY | k.WMMA),
    Gap(Rule("wmma-then-factor", _LLVM + "fixWMMAHazards, checkWMMACoexecutionHazards"),
        k.WMMA, _writes(VECTORS), k.WMMA, factors, 9, wmma_to_valu, _VALU_SLOTS),
)
_GFX1250 = (
    Gap(Rule("wmma-then-valu", _LLVM + "checkWMMACoexecutionHazards"),
        k.WMMA, _writes(VECTORS), k.ORDINARY, _named, 8, wmma_to_valu, _VALU_SLOTS),
    Gap(Rule("wmma-operand-overwritten", _LLVM + "hasWMMAToVALURegOverlap"),
        k.WMMA, _matrix_operands, k.ORDINARY, _writes(VECTORS), 8, wmma_to_valu, _VALU_SLOTS),
    Gap(Rule("transcendental-then-valu", _LLVM + "fixVALUTransCoexecutionHazards"),
        k.TRANSCENDENTAL, _writes(VECTORS | SGPRS), _NOT_TRANSCENDENTAL, _named, 1, filled_by=_VALU_SLOTS),
    Gap(Rule("transcendental-source-overwritten", _LLVM + "fixVALUTransCoexecutionHazards"),
        k.TRANSCENDENTAL, _only_read, _NOT_TRANSCENDENTAL, _writes(VECTORS), 1, filled_by=_VALU_SLOTS),
    # LLVM fills this gap with v_nop and AITER with s_nop, so any two wait states pass.
    Gap(Rule("valu-then-setreg-mode", _LLVM + "fixSetRegMode; AITER PR 4155"),
        k.ORDINARY | k.WMMA, _mode, k.SETREG, _writes(_MODE), 2),
    Gap(Rule("setreg-mode-then-banks", "LLVM, AMDGPULowerVGPREncoding (PR 184904)"),
        k.SETREG, _sets_mode_from_literal, k.SETS_BANKS, _mode, 1),
)
# fmt: on
GAPS = {
    "gfx942": _CDNA,
    "gfx950": _CDNA + _CDNA4,
    **dict.fromkeys(("gfx1100", "gfx1151", "gfx1200", "gfx1201"), _RDNA),
    "gfx1250": _RDNA + _GFX1250,
}


# Gaps that are measured alike: what fills them, the longest, the kinds that end any, and each one's mask.
_Opened = tuple[int, int, int, tuple[tuple[Gap, int], ...]]


def check_gaps(program: Program) -> Iterator[Finding]:
    worst: dict[tuple[Gap, int], tuple[int, int, int, int]] = {}
    for first in program.reached:
        for opened in _opened_by(program.effects[first], program.chip.name):
            for gap, second, shared, needed, found in _look_ahead(program, first, opened):
                if needed - found > worst.get((gap, second), (0,))[0]:
                    worst[gap, second] = needed - found, first, shared, needed
    for (gap, second), (missing, first, shared, needed) in worst.items():
        yield _finding(program, gap, first, second, shared, needed, needed - missing)


@functools.lru_cache(maxsize=1 << 17)
def _opened_by(effects: Effects, chip: str) -> tuple[_Opened, ...]:
    by_filler: dict[int, list[tuple[Gap, int]]] = {}
    for gap in _starting_with(effects.kind, chip):
        if registers := gap.of_first(effects):
            by_filler.setdefault(gap.filled_by, []).append((gap, registers))
    return tuple(
        (filled_by, max(gap.distance for gap, _ in gaps), union(gap.second for gap, _ in gaps), tuple(gaps))
        for filled_by, gaps in by_filler.items()
    )


@functools.cache
def _starting_with(kind: int, chip: str) -> tuple[Gap, ...]:
    return tuple(gap for gap in GAPS[chip] if kind & gap.first)


class _Path(NamedTuple):
    start: int
    gaps: tuple[tuple[Gap, int], ...]
    distance: int  # As the code counts it, which is what no-ops add to.
    elapsed: int  # With the stalls of matrix instructions, each of which waits for the one before.
    matrix_free: int  # When the next of those can issue.


def _look_ahead(program: Program, first: int, opened: _Opened) -> Iterator[tuple[Gap, int, int, int, int]]:
    """Yields each violated rule, its second instruction, the registers, and the needed and actual gap."""
    filled_by, longest, seconds, gaps = opened
    opener, successors, chip = program.effects[first], program.successors, program.chip.name
    busy = _shadow(opener, chip) if opener.kind & _MATRIX else 0
    paths = [_Path(index, gaps, 0, 0, busy) for index in successors[first]]
    nearest: dict[int, int] = {}
    while paths:
        index, gaps, distance, elapsed, matrix_free = paths.pop()
        while elapsed < nearest.get(index, longest):
            nearest[index], second = elapsed, program.effects[index]
            if second.kind & _MATRIX:
                elapsed = max(elapsed, matrix_free)
                matrix_free = elapsed + 1 + _shadow(second, chip)
            for gap, registers in gaps if second.kind & seconds else ():
                if second.kind & gap.second and (shared := registers & gap.of_second(second)):
                    needed = gap.exact(opener, second, chip) if gap.exact else gap.distance
                    if elapsed < needed:
                        yield gap, index, shared, needed, distance
                        # The no-ops that mend this one mend those after it.
                        gaps = tuple(entry for entry in gaps if entry[0] is not gap)
            # The hardware orders these writes after the opener's, so a later use gets their value.
            replaces = k.MFMA if opener.kind & k.MFMA else 0 if filled_by else k.SALU
            if second.kind & replaces and (replaced := second.writes & opener.writes & ~HARDWARE_REGISTERS):
                gaps = tuple((gap, registers & ~replaced) for gap, registers in gaps)
            step = bool(second.kind & filled_by) if filled_by else second.wait_states
            distance, elapsed = distance + step, elapsed + step
            if not (following := successors[index]):
                break
            index = following[0]
            if len(following) > 1:
                paths += (_Path(other, gaps, distance, elapsed, matrix_free) for other in following[1:])


def _finding(
    program: Program, gap: Gap, first: int, second: int, shared: int, needed: int, found: int
) -> Finding:
    unit, missing = "VALU instruction" if gap.filled_by else "wait state", needed - found
    message = f"{names_of(shared)} needs {needed} {unit}{'s' * (needed > 1)} between these, and has {found}"
    if not gap.filled_by:
        filler = ", ".join(f"`s_nop {min(rest, 16) - 1}`" for rest in range(missing, 0, -16))
    else:
        filler = f"{missing} x `v_nop`" if gap.filled_by & k.VALU else "`v_mov_b32 v0, v0`"
    fix = f"insert {filler} before the second"
    finding = Finding(gap.rule, program.instructions[first], program.instructions[second], message, fix)
    finding = ranking.ranked(program, finding, first, second, ranking.slots_window(needed, program.chip.name))
    if gap.rule.name == "m0-then-use" and program.effects[second].kind & k.COPIES_TO_LDS:
        return finding.lowered("medium", "AMD's own attention kernels do this in every iteration")
    is_straight = first < second and all(
        program.successors.get(index) == (index + 1,)
        and not (program.effects[index].waits or program.effects[index].kind & k.DEPARTS)
        for index in range(first + 1, second)
    )
    return finding if is_straight else finding.lowered("medium", "a branch, a wait or a barrier may add some")
