"""Finds LDS races and overruns from the addresses that follow from thread ids and constants alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.findings import Doubt, Finding
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.lds.barriers import barrier_findings, unsafe_writes, writes_at_barriers
from terrazzo.verify.amd.checker.lds.exploration import steps_of
from terrazzo.verify.amd.checker.lds.races import RaceChecker
from terrazzo.verify.amd.checker.lds.values import Values, Word

__all__ = ["check_lds"]

MOST_THREADS = 1024  # Also what compilers declare when the author states no size.
_Y, _Z = 10, 20  # Where v0 has those thread ids.


def check_lds(program: Program, modes: Sequence[int], dynamic_lds: int | None) -> list[Finding | Doubt]:
    """Runs the LDS analyses, for the workgroup size that the kernel's metadata gives."""
    if not any(program.effects[index].kind & kinds.ACCESSES_LDS for index in program.reached):
        return []
    writes = writes_at_barriers(program)
    races = _races(program, modes, dynamic_lds, for_footprints=bool(writes))
    if writes and races.waves > 1 and not races.doubts:
        unsafe = unsafe_writes(program, races.footprints())
        writes = writes if unsafe is None else unsafe
    # A write that is reported at its barrier is not reported again at the read, which only gives it its rank.
    at_barriers = {finding.second.address: finding for finding in barrier_findings(program, writes)}
    others = []
    for key, race in races.findings.items():
        if (barrier := races.crossed.get(key)) not in at_barriers:
            others.append(race)
        elif race.urgency[0] < (finding := at_barriers[barrier]).urgency[0]:
            at_barriers[barrier] = replace(
                finding, rank=race.rank, cycles=race.cycles, window=race.window, caveat=""
            )
    return [*at_barriers.values(), *others, *races.doubts]


def _races(
    program: Program, modes: Sequence[int], dynamic_lds: int | None, for_footprints: bool
) -> RaceChecker:
    metadata, descriptor, steps = program.kernel.metadata, program.kernel.descriptor, steps_of(program, modes)

    def checked(thread_ids: Word) -> RaceChecker:
        waves = -(-len(thread_ids) // descriptor.wave_size)
        values = Values.at_entry(descriptor.wave_size, thread_ids, program.chip.generation)
        return RaceChecker(program, modes, steps, waves, dynamic_lds).check(values)

    def lies_in_a_row(races: RaceChecker, threads: Word) -> bool:
        """Whether the workgroup may be taken as 1-D, since thread ids in y and z change no LDS access."""
        is_flat = descriptor.workitem_dimensions == 1
        return is_flat or checked(threads | 1 << _Y | 1 << _Z).accesses == races.accesses

    if _is_block(stated := metadata.get(".reqd_workgroup_size")):
        z, y, x = np.indices(stated[::-1]).reshape(3, -1)
        return checked(x | y << _Y | z << _Z)
    if _is_block(row := [metadata.get(".max_flat_workgroup_size"), 1, 1]) and row[0] != MOST_THREADS:
        in_a_row = checked(threads := np.arange(row[0]))
        if not (in_a_row.findings or for_footprints) or lies_in_a_row(in_a_row, threads):
            return in_a_row
    alone = checked(np.arange(1))  # Every launch has that thread.
    if not (alone.findings or alone.doubts) and (not _is_block(row) or row[0] == MOST_THREADS):
        pair = checked(threads := np.arange(2 * descriptor.wave_size))
        race = next((found for found in pair.findings.values() if found.first), None)
        if race and lies_in_a_row(pair, threads):
            reason = f"the metadata states no workgroup size, and with two waves, {race.message}"
            alone.doubts.append(Doubt(race.second, reason))
        alone.doubts += pair.doubts
    return alone


def _is_block(sizes: object) -> TypeGuard[list[int]]:
    if not isinstance(sizes, list) or len(sizes) != 3:
        return False
    return all(isinstance(size, int) and size > 0 for size in sizes) and math.prod(sizes) <= MOST_THREADS
