"""Walks a workgroup through its kernel, with the first laps of each loop unrolled."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from terrazzo.verify.amd.checker.effects import union
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.lds.values import Values, writes_of
from terrazzo.verify.amd.checker.registers import numbers_in

__all__ = ["Walker", "explore"]

_LAPS = 5  # Enough to come round a ring of four stages.
_MOST_VISITS = 16  # Of one block by the same waves.

Facts = TypeVar("Facts")


@dataclass
class Walker(Generic[Facts]):
    waves: tuple[int, ...]  # Those that have taken the same branches.
    values: Values
    facts: Facts


class _Place(NamedTuple):
    """Walkers meet, and are merged, at the same block in the same lap of the same loop."""

    laps_in_all: int
    block: int
    loop: int
    lap: int
    waves: tuple[int, ...]


def explore(
    program: Program,
    start: Walker[Facts],
    run: Callable[[range, Walker[Facts]], Facts],
    common: Callable[[Facts, Facts], Facts],
) -> None:
    """`run` takes a walker through a block, and gives the facts at its end. Facts are never changed in place.

    Where the inputs choose between paths that meet again, only what is `common` to them goes on.
    """
    entry = _Place(0, 0, -1, 0, start.waves)
    walkers, work, no_facts = {entry: start}, [entry], start.facts
    seen, visits = set(), Counter[object]()
    loop_writes: dict[tuple[int, int], frozenset[int]] = {}
    while work:
        walker = walkers.pop(place := heapq.heappop(work))
        if place[1:] in seen or visits[place.block, place.waves] >= _MOST_VISITS:
            continue
        if visits[place.block] >= _MOST_VISITS * len(start.waves):
            continue
        seen.add(place[1:])
        visits.update([place.block, (place.block, place.waves)])
        facts = run(program.blocks[place.block], walker)
        for block, waves in _branches(program, place.block, walker):
            going, to = Walker(waves, walker.values.copy(), facts), place._replace(block=block, waves=waves)
            if block <= place.block:
                lap = place.lap + 1 if place.loop == block else 1
                to = to._replace(laps_in_all=place.laps_in_all + 1, loop=block, lap=min(lap, _LAPS))
                if lap >= _LAPS:  # This lap stands for all later ones, so that a long loop is left too.
                    if (block, place.block) not in loop_writes:
                        loop_writes[block, place.block] = _written_in_loop(program, block, place.block)
                    going.values.forget(loop_writes[block, place.block])
                    going.facts = no_facts
            if to in walkers:
                walkers[to].values.keep_common(going.values)
                walkers[to].facts = common(walkers[to].facts, going.facts)
            else:
                walkers[to] = going
                heapq.heappush(work, to)


def _branches(program: Program, block: int, walker: Walker[Facts]) -> Iterator[tuple[int, tuple[int, ...]]]:
    following, waves = program.following(block), walker.waves
    if len(following) < 2:
        yield from ((successor, waves) for successor in following)
        return
    opcode = program.instructions[program.blocks[block][-1]].opcode
    outcomes = np.reshape(walker.values.branch_taken(opcode), -1)
    taken = {wave: outcomes[wave % len(outcomes)] for wave in waves}
    if opcode == "s_cbranch_execz" and set(taken.values()) == {0, 1}:
        yield (
            following[0],
            waves,
        )  # Running the region with no lane on is the same, and keeps the waves together.
        return
    for successor, refused in zip(following, (1, 0), strict=True):
        if going := tuple(wave for wave in waves if taken[wave] != refused):
            yield successor, going


def _written_in_loop(program: Program, header: int, latch: int) -> frozenset[int]:
    body, work = {header}, [latch]
    while work:
        if (block := work.pop()) not in body:
            body.add(block)
            work += program.preceding[block]
    return numbers_in(
        union(writes_of(program.effects[index]) for block in body for index in program.blocks[block])
    )
