"""Describes a kernel's instructions to the pipeline: their units, costs, queues and waits."""

import functools
import re
from typing import NamedTuple

import numpy as np

from terrazzo.verify.amd.emulator.native import interpreter
from terrazzo.verify.amd.emulator.translation import Translation
from terrazzo.verify.amd.isa.chips import CHIPS
from terrazzo.verify.amd.isa.code_object import Kernel
from terrazzo.verify.amd.isa.costs import Unit, cost_of, shares_matrix_unit
from terrazzo.verify.amd.isa.instructions import Instruction, destination_count, waits_of
from terrazzo.verify.amd.timing.native import pipeline as p

_COUNTERS = {
    "vmcnt": (p.LOADS,),
    "lgkmcnt": (p.SHARED, p.SCALARS),
    "loadcnt": (p.LOADS,),
    "storecnt": (p.STORES,),
    "vscnt": (p.STORES,),
    "dscnt": (p.SHARED,),
    "kmcnt": (p.SCALARS,),
    "asynccnt": (p.COPIES,),
    "tensorcnt": (p.TENSORS,),
}
_ACTIONS = (
    ("s_barrier(_signal.*)?$", p.ARRIVES),
    ("s_barrier(_wait)?$", p.DEPARTS),
    ("s_endpgm", p.ENDS),
    ("s_setprio$", p.SETS_PRIORITY),
)
_CLUSTER_BARRIER = -3


class Listing(NamedTuple):
    kernel_name: str
    instructions: list[Instruction]  # By program counter, as are the arrays.
    code: np.ndarray  # In the pipeline's columns.
    writes_lds: np.ndarray
    code_bytes: np.ndarray


def _queue(opcode: str, unit: Unit, is_gfx9: bool, returns: bool) -> int:
    if unit is not Unit.MEMORY:
        return {Unit.LDS: p.SHARED, Unit.SCALAR_MEMORY: p.SCALARS}.get(unit, p.LOADS)
    if opcode.startswith("tensor_"):
        return p.TENSORS
    return p.COPIES if "_async_" in opcode else p.LOADS if is_gfx9 or returns else p.STORES


def _row(instruction: Instruction, chip: str) -> list[int]:
    opcode, cost, is_gfx9 = instruction.opcode, cost_of(instruction, chip), CHIPS[chip].generation == 9
    action = sum(flag for pattern, flag in _ACTIONS if re.match(pattern, opcode))
    if action & (p.ARRIVES | p.DEPARTS) and instruction.operands:
        number = instruction.operands[0][0]
        action *= not (isinstance(number, int) and (number - _CLUSTER_BARRIER) & 0xFFFF == 0)
    if shares_matrix_unit(opcode, chip):
        action |= p.EXCLUDES_MATRIX
    left = [p.RING] * p.QUEUES
    for counter, count in waits_of(instruction):
        for queue in _COUNTERS.get(counter, ()):
            if queue != p.SCALARS or count == 0:
                left[queue], action = min(count, p.RING), action | p.WAITS_FOR_COUNTERS
    queue = _queue(opcode, cost.unit, is_gfx9, destination_count(instruction) > 0)
    direction = p.ATOMIC if "_atomic" in opcode else p.WRITE if "_store" in opcode else p.READ
    busy = instruction.immediate & 3 if action & p.SETS_PRIORITY else cost.busy
    return [cost.unit, cost.issue, busy, 0, queue, direction, action, *left]


def straight_listing(kernel: Kernel, instructions: list[Instruction]) -> Listing:
    """A listing in which no branch is taken."""
    distinct = {each.text: each for each in instructions}
    rows = {text: _row(each, kernel.chip) for text, each in distinct.items()}
    code = np.array([rows[each.text] for each in instructions], np.int32)
    writes_lds = [not destination_count(each) and "from_lds" not in each.opcode for each in instructions]
    sizes = np.array([each.size for each in instructions])
    return Listing(kernel.name, instructions, code, np.array(writes_lds), sizes)


@functools.lru_cache(maxsize=32)
def listing_of(program: Translation) -> Listing:
    listing = straight_listing(program.kernel, program.listing)
    jumps = np.flatnonzero(program.steps[:, 0] == interpreter.STEPS.index(interpreter.jump))
    listing.code[np.searchsorted(program.instructions[:, 0], jumps, "right") - 1, p.ACTION] |= p.BRANCHES
    return listing
