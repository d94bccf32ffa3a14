"""Abstract interpretation of a workgroup's LDS addressing, with each loop's first iterations unrolled."""

import functools
import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.effects import Effects, union
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.lds.accesses import address_registers
from terrazzo.verify.amd.checker.lds.values import Values, is_evaluated, writes_of
from terrazzo.verify.amd.checker.modes import SKIPPING, reach_of_index
from terrazzo.verify.amd.checker.registers import numbers_in

__all__ = ["Step", "Walker", "explore", "steps_of"]

_ORDERS_LDS = kinds.MEMORY | kinds.TENSOR | kinds.ARRIVES | kinds.DEPARTS


class Step(NamedTuple):
    clobbered: frozenset[int]  # By the instructions left out since the step before.
    at: int  # The index; -1 for the step that ends a block.
    evaluated: bool  # Its result leads to an address or a branch.


def steps_of(program: Program, modes: Sequence[int]) -> dict[range, list[Step]]:
    """Slices a kernel to the instructions that affect LDS addresses, since the rest would cost most time."""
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


_LAPS = 5  # Enough to come round a ring of four stages.
_MOST_VISITS = 7  # Of one block by the same waves, apart from the laps of its own loop.
_MOST_BLOCK_RUNS = 30_000

Facts = TypeVar("Facts")


@dataclass
class Walker(Generic[Facts]):
    waves: tuple[int, ...]  # Those that have taken the same branches.
    values: Values
    facts: Facts


class _Place(NamedTuple):
    """A program point: a block, in one iteration of one loop. Walkers that reach the same one merge."""

    laps_in_all: int
    block: int
    loop: int
    lap: int
    waves: tuple[int, ...]


class _Loop(NamedTuple):
    body: set[int]
    written: frozenset[int]


def explore(
    program: Program,
    start: Walker[Facts],
    run: Callable[[range, Walker[Facts]], Facts],
    common: Callable[[Facts, Facts], Facts],
) -> bool:
    """Walks the kernel. `run` takes a walker through a block, and returns new facts for its end.

    Where the inputs choose between paths that meet again, only what is `common` to them goes on.
    False if it gave up.
    """
    entry = _Place(0, 0, -1, 0, start.waves)
    walkers, work, no_facts = {entry: start}, [entry], start.facts
    seen, visits = set[object](), Counter[object]()
    loop_at = functools.cache(functools.partial(_loop_at, program))
    while work:
        walker = walkers.pop(place := heapq.heappop(work))
        is_lapping = place.loop >= 0 and place.block in loop_at(place.loop).body
        if place[1:] in seen or (visits[place.block, place.waves] >= _MOST_VISITS and not is_lapping):
            continue
        if len(seen) >= _MOST_BLOCK_RUNS:
            return False
        seen.add(place[1:])
        visits[place.block, place.waves] += 1
        facts = run(program.blocks[place.block], walker)
        for block, waves in _branches(program, place.block, walker):
            going, to = Walker(waves, walker.values.copy(), facts), place._replace(block=block, waves=waves)
            if block <= place.block:
                lap = place.lap + 1 if place.loop == block else 1
                to = to._replace(laps_in_all=place.laps_in_all + 1, loop=block, lap=min(lap, _LAPS))
                if lap >= _LAPS:  # This lap stands for all later ones, so that a long loop is left too.
                    going.values.forget(loop_at(block).written)
                    going.facts = no_facts
            if to in walkers:
                walkers[to].values.keep_common(going.values)
                walkers[to].facts = common(walkers[to].facts, going.facts)
            else:
                walkers[to] = going
                heapq.heappush(work, to)
    return True


def _branches(program: Program, block: int, walker: Walker[Facts]) -> Iterator[tuple[int, tuple[int, ...]]]:
    following, waves = program.following(block), walker.waves
    opcode = program.instructions[program.blocks[block][-1]].opcode
    if len(following) < 2 or not opcode.startswith("s_cbranch"):
        yield from ((successor, waves) for successor in following)
        return
    outcomes = np.reshape(walker.values.branch_taken(opcode), -1)
    taken = {wave: outcomes[wave % len(outcomes)] for wave in waves}
    if opcode == "s_cbranch_execz" and set(taken.values()) == {0, 1}:
        # Running the region with no lane on is the same, and keeps the waves together.
        yield following[0], waves
        return
    for successor, refused in zip(following, (1, 0), strict=True):
        if going := tuple(wave for wave in waves if taken[wave] != refused):
            yield successor, going


def _loop_at(program: Program, header: int) -> _Loop:
    body, work = {header}, [block for block in program.preceding[header] if block >= header]
    while work:
        if (block := work.pop()) not in body:
            body.add(block)
            work += program.preceding[block]
    written = union(writes_of(program.effects[index]) for block in body for index in program.blocks[block])
    return _Loop(body, numbers_in(written))
