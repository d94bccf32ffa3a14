"""What each instruction costs on each chip, in cycles: to issue, in its unit, and until its result is there.

These are for a wave that has its compute unit to itself. Matrix rates are from LLVM's SISchedule.td.
"""

import enum
import functools
import re
from typing import NamedTuple

from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.instructions import Instruction

__all__ = ["Cost", "Unit", "cost_of", "mfma_passes"]


class Unit(enum.IntEnum):
    NONE, SCALAR, VECTOR, MATRIX, LDS, MEMORY, SCALAR_MEMORY = range(7)


class Cost(NamedTuple):
    unit: Unit
    issue: int  # Until the same wave can issue its next instruction.
    busy: int  # Until the unit takes another. For memory and LDS, the least: addresses decide.
    latency: int  # From issue to the result, at best: a hit in the nearest cache.
    slow_latency: int  # The same under load, or from DRAM.


# The first pattern that matches the opcode decides, in each of these tables.
_UNITS = (
    ("v_s?(mfma|wmma)", Unit.MATRIX),
    ("v_", Unit.VECTOR),
    ("ds_", Unit.LDS),
    ("buffer_gl[01]_inv", Unit.NONE),
    ("(t?buffer|global|flat|scratch|cluster|image|tensor)_", Unit.MEMORY),
    ("s_(buffer_|scratch_)?(load|store|atomic)", Unit.SCALAR_MEMORY),
    ("s_(nop|wait|sleep|barrier|setprio|delay_alu|clause|set_vgpr_msb|endpgm)", Unit.NONE),
    ("s_", Unit.SCALAR),
    ("", Unit.NONE),
)
_MFMA_PASSES = (
    (".*f64_4x4x", 4),
    (".*f64_16x16x", 8),
    (".*_4x4x", 2),
    ("v_smfmac_.32_16x16x", 4),
    ("v_smfmac_.32_32x32x", 8),
    (".*16x16x[14]_", 8),
    (".*16x16x", 4),
    (".*32x32x4_xf32", 8),
    (".*32x32x[124]_", 16),
    ("", 8),
)
_WMMA_CYCLES = {
    **dict.fromkeys(("gfx1100", "gfx1151"), ((".*_iu4", 16), ("", 32))),
    **dict.fromkeys(("gfx1200", "gfx1201"), ((".*_b?f16$", 16), ("", 8))),
    "gfx1250": ((".*(x4_f32|_iu)", 16), ("v_wmma.*16x16x64_[fb][pf]8", 4), ("", 8)),
}
# Of the vector ALU, in issue slots.
_SLOTS = (
    ("v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_", 4),
    ("v_(mul_(lo|hi)_[iu]32|mad_(co_)?[iu]64)", 4),
    ("v_(permlane\\d+_swap|swap|cvt_scale)", 2),
    ("", 1),
)
_FIRST_NARROW_FORMAT = 2  # Of f8f6f4's codes; an 8-bit operand doubles the passes.
_LATENCIES = {Unit.LDS: (52, 200), Unit.MEMORY: (120, 2000), Unit.SCALAR_MEMORY: (40, 1000)}
_SLEEP_CYCLES, _RDNA_ALU_LATENCY = 64, 4


@functools.cache
def _look_up(table: tuple[tuple[str, int], ...], opcode: str) -> int:
    return next(value for pattern, value in table if re.match(pattern, opcode))


def mfma_passes(instruction: Instruction, chip: str) -> int:
    """The passes, of 4 cycles each, for which an MFMA keeps the matrix unit."""
    opcode, modifiers = instruction.opcode, instruction.modifiers
    passes = _look_up(_MFMA_PASSES, opcode)
    if opcode.endswith("f8f6f4"):
        return passes << any(
            modifiers.get(name, 0) in range(_FIRST_NARROW_FORMAT) for name in ("cbsz", "blgp")
        )
    return 16 if opcode.endswith("_f64") and passes == 8 and chip == "gfx950" else passes


@functools.cache
def shares_matrix_unit(opcode: str, chip: str) -> bool:
    """Whether a vector instruction waits for a running matrix instruction to end (LLVM: isNeverCoissue)."""
    if CHIPS[chip].generation == 11:  # Its WMMAs run on the vector ALU.
        return _look_up(_UNITS, opcode) == Unit.VECTOR
    return CHIPS[chip].generation == 9 and bool(re.match(r"v_pk_\w+_f32|v_dot", opcode))


def _wmma_cycles(instruction: Instruction, chip: str) -> int:
    is_fp4 = all(str(instruction.modifiers.get(f"matrix_{side}_fmt")).endswith("FP4") for side in "ab")
    return _look_up(_WMMA_CYCLES[chip], instruction.opcode) >> is_fp4


def cost_of(instruction: Instruction, chip: str) -> Cost:
    opcode, is_gfx9 = instruction.opcode, CHIPS[chip].generation == 9
    unit, slot = Unit(_look_up(_UNITS, opcode)), 4 if is_gfx9 else 1  # A gfx9 wave issues every fourth cycle.
    if unit in _LATENCIES:
        return Cost(unit, slot, slot, *_LATENCIES[unit])
    issue = busy = slot
    if unit is Unit.MATRIX:
        busy = 4 * mfma_passes(instruction, chip) if is_gfx9 else _wmma_cycles(instruction, chip)
        issue <<= "_scale" in opcode  # Its scales are loaded by a prefix, which takes a slot of its own.
    elif unit is Unit.VECTOR:
        busy *= _look_up(_SLOTS, opcode)
        if chip == "gfx950" and opcode.startswith(("v_exp", "v_log", "v_rcp", "v_rsq", "v_sqrt")):
            busy //= 2
        issue = busy
    elif opcode == "s_nop":
        issue = busy = slot * (1 + (instruction.immediate & 15))
    elif opcode == "s_sleep":
        issue = busy = slot + _SLEEP_CYCLES * (instruction.immediate & 127)
    elif not opcode or opcode in ("s_delay_alu", "s_clause", "s_set_vgpr_msb"):
        issue = busy = 0
    latency = busy + (_RDNA_ALU_LATENCY if unit and not is_gfx9 else 0)
    return Cost(unit, issue, busy, latency, latency)
