"""Checks wait states: looks along every path from each instruction for one that follows too closely."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.effects import Effects, union
from terrazzo.verify.amd.checker.findings import Finding
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.matrix_timing import mfma_passes
from terrazzo.verify.amd.checker.registers import names_of
from terrazzo.verify.amd.checker.wait_states import GAPS, Gap

__all__ = ["check_gaps"]

# Gaps that are measured alike: what fills them, the longest, the kinds that end any, and each one's mask.
_Opened = tuple[int, int, int, tuple[tuple[Gap, int], ...]]


def check_gaps(program: Program) -> Iterator[Finding]:
    worst: dict[tuple[Gap, int], tuple[int, Finding]] = {}
    for first in program.reached:
        for opened in _opened_by(program.effects[first], program.chip.name):
            for gap, second, shared, needed, found in _look_ahead(program, first, opened):
                if needed - found > worst.get((gap, second), (0,))[0]:
                    worst[gap, second] = (
                        needed - found,
                        _finding(program, gap, first, second, shared, needed, found),
                    )
    return (finding for _, finding in worst.values())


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
    elapsed: int  # With the stalls of MFMAs, each of which waits for the passes of the one before.
    matrix_free: int  # When the next MFMA can issue.


def _look_ahead(program: Program, first: int, opened: _Opened) -> Iterator[tuple[Gap, int, int, int, int]]:
    """Yields each violated rule, its second instruction, the registers, and the needed and actual gap."""
    filled_by, longest, seconds, gaps = opened
    opener, successors, chip = program.effects[first], program.successors, program.chip.name
    busy = mfma_passes(opener, chip) - 1 if opener.kind & kinds.MFMA else 0
    paths = [_Path(index, gaps, 0, 0, busy) for index in successors[first]]
    nearest: dict[int, int] = {}
    while paths:
        index, gaps, distance, elapsed, matrix_free = paths.pop()
        while elapsed < nearest.get(index, longest):
            nearest[index], second = elapsed, program.effects[index]
            for gap, registers in gaps if second.kind & seconds else ():
                if second.kind & gap.second and (shared := registers & gap.of_second(second)):
                    needed = gap.exact(opener, second, chip) if gap.exact else gap.distance
                    if elapsed < needed:
                        yield gap, index, shared, needed, distance
                        # The no-ops that mend this one mend those after it.
                        gaps = tuple(entry for entry in gaps if entry[0] is not gap)
            if busy and second.kind & kinds.MFMA:
                elapsed = max(elapsed, matrix_free)
                matrix_free = elapsed + mfma_passes(second, chip)
                if second.writes & opener.writes:  # Those registers now hold the later one's result.
                    gaps = tuple((gap, registers & ~second.writes) for gap, registers in gaps)
            step = bool(second.kind & filled_by) if filled_by else second.wait_states
            distance, elapsed = distance + step, elapsed + step
            if not (following := successors[index]):
                break
            index = following[0]
            if len(following) > 1:
                paths.append(_Path(following[1], gaps, distance, elapsed, matrix_free))


def _finding(
    program: Program, gap: Gap, first: int, second: int, shared: int, needed: int, found: int
) -> Finding:
    unit, missing = "VALU instruction" if gap.filled_by else "wait state", needed - found
    message = f"{names_of(shared)} needs {needed} {unit}{'s' * (needed > 1)} between these, and has {found}"
    if not gap.filled_by:
        filler = ", ".join(f"`s_nop {min(rest, 16) - 1}`" for rest in range(missing, 0, -16))
    else:
        filler = f"{missing} x `v_nop`" if gap.filled_by & kinds.VALU else "`v_mov_b32 v0, v0`"
    fix = f"insert {filler} before the second"
    return Finding(gap.rule, program.instructions[first], program.instructions[second], message, fix)
