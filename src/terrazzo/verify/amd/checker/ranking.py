"""Ranks a finding by the cycles between its two instructions, from the timing model's costs.

The cycles are those of a wave that has its compute unit to itself and hits in every cache. Contention and
misses add to them, but also to the time that the first instruction takes, which a `Window` allows for.
"""

import functools
import heapq
import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.counters import Queue, is_finished, queues_of
from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.findings import Finding, Window
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.isa.costs import Cost, Unit, cost_of, shares_matrix_unit
from terrazzo.verify.amd.isa.syntax import parse_instruction


@functools.lru_cache(maxsize=1 << 17)
def cost(effects: Effects, chip: str) -> Cost:
    return cost_of(effects.instruction, chip)


@functools.cache
def _cost_of_text(text: str, chip: str) -> Cost:
    return cost_of(parse_instruction(text, (0,)), chip)


def result_window(effects: Effects, chip: str) -> Window:
    """How long a memory instruction's result takes: typically, and under load."""
    unit, _, _, best, slow = cost(effects, chip)
    # Global memory has a long tail: AITER's PR 2471 mended wrong results from a copy 2,020 cycles old.
    return Window(math.isqrt(best * slow), 2 * slow if unit is Unit.MEMORY else slow)


def alu_window(effects: Effects, chip: str, depth: int = 15) -> Window:
    """How long an ALU instruction's result takes: at once, and behind a full queue of its like."""
    _, issue, _, latency, _ = cost(effects, chip)
    return Window(latency - issue, depth * latency)


def source_window(effects: Effects, chip: str) -> Window:
    """How long a memory instruction takes to read its registers: at most as long as all of it takes."""
    return Window(cost(effects, chip).busy, cost(effects, chip).latency)


def drift_window(chip: str) -> Window:
    """How far waves get apart with no barrier: by one slow LDS access, or by one slow global load."""
    return Window(*(_cost_of_text(text, chip).slow_latency for text in ("ds_nop", "global_load_b32")))


def slots_window(slots: int, chip: str) -> Window:
    """A documented count of wait states, which is a worst case. Half of it is taken as typical."""
    cycles = slots * _cost_of_text("s_nop 0", chip).issue
    return Window(-(-cycles // 2), cycles)


_times: WeakKeyDictionary[Program, list[int]] = WeakKeyDictionary()


def issue_times(program: Program) -> list[int]:
    """The cycle at which each instruction issues, and one more for the end. Differences hold along blocks."""
    if program in _times:
        return _times[program]
    times, now, chip = [0] * (len(program.instructions) + 1), 0, program.chip.name
    for block in sorted(program.blocks, key=lambda block: block.start):
        matrix_free, finishes = now, defaultdict[str, list[int]](list)
        for index in block:
            effects = program.effects[index]
            unit, issue, busy, latency, _ = cost(effects, chip)
            if unit is Unit.MATRIX:
                now = max(now, matrix_free)
                matrix_free = now + busy
            elif matrix_free > now and shares_matrix_unit(effects.instruction.opcode, chip):
                now = matrix_free
            elif effects.kind & (kinds.MEMORY | kinds.SMEM | kinds.TENSOR):
                for queue in queues_of(chip, effects.kind, 0):
                    finishes[queue.counter].append(now + latency)
            times[index] = now
            for counter, left in effects.waits:
                if len(finishes[counter]) > left:
                    now = max(now, finishes[counter][-1 - left])
            now += issue
        times[block.stop] = now
    return _times.setdefault(program, times)


class _Path(NamedTuple):
    cycles: int
    at: int
    age: int = 0  # Of the first instruction, in its queue.
    has_joined: bool = False  # Another path has met it...
    is_doubtful: bool = False  # ...and it has branched since, perhaps on what told the two apart.


def ranked(
    program: Program, finding: Finding, first: int, second: int, window: Window, queue: Queue | None = None
) -> Finding:
    """Ranks `finding` by the quickest path between its instructions on which the first stays in `queue`."""
    times, chip = issue_times(program), program.chip.name
    start = times[first + 1] - times[first] - cost(program.effects[first], chip).issue
    work, seen = [_Path(start, index) for index in sorted(program.successors[first])], set()
    best = replace(finding, rank="low", window=window)
    while work and window.rank(work[0].cycles) not in ("low", best.rank):
        cycles, index, age, has_joined, is_doubtful = path = heapq.heappop(work)
        if index == second:
            found = replace(finding, rank=window.rank(cycles), cycles=cycles, window=window)
            if not is_doubtful:
                return found
            if best.cycles is None:
                best = found.lowered("medium", "the branches between may rule this out")
        if path[1:] in seen:
            continue
        seen.add(path[1:])
        effects, following = program.effects[index], program.successors[index]
        if queue:
            if any(on == queue.counter and is_finished(queue, age, left) for on, left in effects.waits):
                continue
            age = min(age + queue.is_aged_by(effects.kind), queue.capacity)
        has_joined |= index in program.joins
        is_doubtful |= has_joined and len(following) > 1
        for successor in following:
            heapq.heappush(
                work, _Path(cycles + times[index + 1] - times[index], successor, age, has_joined, is_doubtful)
            )
    return best
