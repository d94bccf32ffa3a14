"""Slices a kernel to the instructions that affect LDS addresses, since the rest would cost most time."""

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.lds.accesses import address_registers
from terrazzo.verify.amd.checker.lds.values import is_evaluated, writes_of
from terrazzo.verify.amd.checker.modes import SKIPPING, reach_of_index
from terrazzo.verify.amd.checker.registers import numbers_in

__all__ = ["Step", "steps_of"]

_ORDERS_LDS = kinds.MEMORY | kinds.TENSOR | kinds.ARRIVES | kinds.DEPARTS


class Step(NamedTuple):
    clobbered: frozenset[int]  # By the instructions left out since the step before.
    at: int  # The index; -1 for the step that ends a block.
    evaluated: bool  # Its result leads to an address or a branch.


def steps_of(program: Program, modes: Sequence[int]) -> dict[range, list[Step]]:
    wanted_at_start = [0] * len(program.blocks)
    evaluated: set[int] = set()
    work = set(range(len(program.blocks)))
    while work:
        work.remove(number := max(work))
        wanted = 0
        for successor in program.following(number):
            wanted |= wanted_at_start[successor]
        for index in reversed(program.blocks[number]):
            effects = program.effects[index]
            if wanted & (writes := writes_of(effects)):
                wanted &= ~writes
                if is_evaluated(effects) and not _is_obscured(effects, modes[index]):
                    evaluated.add(index)
                    wanted |= effects.reads
            if effects.kind & kinds.ACCESSES_LDS:
                wanted |= address_registers(effects)
            elif len(program.successors[index]) > 1:
                wanted |= effects.reads
        if wanted != wanted_at_start[number]:
            wanted_at_start[number] = wanted
            work.update(program.preceding[number])
    return {block: _steps(program, modes, block, evaluated) for block in program.blocks}


def _is_obscured(effects: Effects, mode: int) -> bool:
    return bool(reach_of_index(effects, mode) or (mode & SKIPPING and effects.kind & kinds.VALU))


def _steps(program: Program, modes: Sequence[int], block: range, evaluated: set[int]) -> list[Step]:
    steps, clobbered = [], 0
    for index in block:
        effects = program.effects[index]
        if index in evaluated or effects.kind & _ORDERS_LDS or effects.waits:
            steps.append(Step(numbers_in(clobbered), index, index in evaluated))
            clobbered = 0
        if index not in evaluated:
            indexed = reach_of_index(effects, modes[index])
            clobbered |= writes_of(effects) | (indexed if effects.writes & indexed else 0)
    return [*steps, Step(numbers_in(clobbered), -1, False)]
