"""Control flow: which threads run next.

The strand that is furthest behind runs, and joins any other that it reaches. A strand that can only be
waiting, in a polling loop or at a barrier, sleeps until an atomic changes memory or nobody else can run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.code import Code, Step
from terrazzo.verify.simulator.thread_groups import Strand

# A polling loop gives way this often even if it changes memory on each pass.
_PASSES_PER_TURN = 16


class Effects(Protocol):
    """All that a step does but compute and jump."""

    @property
    def writes(self) -> int:
        """How many steps have written to memory."""

    @property
    def signals(self) -> int:
        """How many of those were atomics that changed it."""

    def perform(self, step: Step, strand: Strand, operands: list[Array]) -> Array | None: ...

    def must_wait(self, step: Step, strand: Strand, operands: list[Array]) -> Array | None:
        """Which of the strand's threads cannot take this step until others have come, if any."""

    def falls_behind(self, strand: Strand) -> None: ...

    def never_ends(self, step: Step, strand: Strand, step_limit: int | None) -> NoReturn:
        """Raises: the strand is past the limit, or without one, stuck for good."""


class _Pass(NamedTuple):
    """The state in which a loop last repeated."""

    number: int
    mask: Array
    params: list[Array]
    writes: int
    signals: int


class Scheduler:
    def __init__(self, code: Code, effects: Effects, step_limit: int) -> None:
        self.code, self.effects, self.step_limit = code, effects, step_limit
        self.ready: dict[int, Strand] = {}
        self.asleep: dict[int, Strand] = {}
        self.spinning: Step | None = None  # the latch of a loop in which a strand is asleep
        self.passes: dict[Op, _Pass] = {}
        self.steps_taken = self.useful_passes = self.signals_seen = 0
        self.last_standstill: object = None
        self.returned: list[Array] = []
        self.jumps: dict[str, Callable[[Step, Strand, list[Array]], None]] = {
            "if": self._branch,
            "jump": self._jump,
            "loop": self._enter_loop,
            "latch": self._repeat,
            "return": self._end,
        }

    def run(self, mask: Array, arguments: list[Array]) -> list[Array]:
        """Gives what the code's `return` passed."""
        self.ready[0] = Strand(0, mask, dict(zip(self.code.params, arguments, strict=True)))
        while self.ready or self.asleep:
            if self.asleep and (not self.ready or self.signals_seen != self.effects.signals):
                self._wake()
            self._advance(self.ready.pop(min(self.ready)))
        return self.returned

    def _advance(self, strand: Strand) -> None:
        """Runs it up to its next jump."""
        steps, values, effects = self.code.steps, strand.values, self.effects
        first = place = strand.place
        while True:
            step = steps[place]
            operands = [values[var] for var in step.operands]
            if step.compute is not None:
                values[step.results[0]] = step.compute(*operands)
            elif step.name in self.jumps:
                break
            else:
                waiting = effects.must_wait(step, strand, operands)
                if waiting is not None:
                    strand.place = place
                    self._hold_back(strand, waiting)
                    return
                result = effects.perform(step, strand, operands)
                if result is not None:
                    values[step.results[0]] = result
            for var in step.last_uses:
                values.pop(var, None)
            place += 1
        for var in step.last_uses:
            values.pop(var, None)
        strand.place = place + 1
        self.steps_taken += strand.place - first
        self.jumps[step.name](step, strand, operands)

    @staticmethod
    def _put(strands: dict[int, Strand], strand: Strand) -> None:
        other = strands.get(strand.place)
        strands[strand.place] = strand if other is None else strand.joined(other)

    def _hold_back(self, strand: Strand, waiting: Array) -> None:
        self._put(self.asleep, strand.part(waiting))
        going = strand.mask & ~waiting
        if going.any():
            self._put(self.ready, strand.part(going))

    def _wake(self) -> None:
        if not self.ready:
            masks = {place: strand.mask.tobytes() for place, strand in self.asleep.items()}
            standstill = (self.effects.writes, self.useful_passes, masks)
            if standstill == self.last_standstill:
                self._give_up()
            self.last_standstill = standstill
        self.signals_seen, self.spinning = self.effects.signals, None
        while self.asleep:
            self._put(self.ready, self.asleep.popitem()[1])

    def _give_up(self) -> NoReturn:
        """Blames a loop if one spins, since those at a barrier may only be waiting for it."""
        if self.spinning is not None:
            self.effects.never_ends(self.spinning, self.asleep[self.spinning.destination], None)
        place = min(self.asleep)
        self.effects.never_ends(self.code.steps[place], self.asleep[place], None)

    def _branch(self, step: Step, strand: Strand, operands: list[Array]) -> None:
        condition = operands[0][:, 0]
        if len(condition) == 1:
            taken = len(strand.threads) if condition[0] else 0
        else:
            condition = condition & strand.mask
            taken = int(np.count_nonzero(condition))
        if 0 < taken < len(strand.threads):
            self._put(self.ready, strand.part(condition))
            strand = Strand(step.destination, strand.mask & ~condition, strand.values)
        elif not taken:
            strand.place = step.destination
        self._put(self.ready, strand)

    def _jump(self, step: Step, strand: Strand, operands: list[Array]) -> None:
        strand.values.update(zip(step.results, operands, strict=True))
        strand.place = step.destination
        self._put(self.ready, strand)

    def _enter_loop(self, step: Step, strand: Strand, operands: list[Array]) -> None:
        self.passes.pop(step.op, None)
        strand.values.update(zip(step.results, operands, strict=True))
        self._put(self.ready, strand)

    def _repeat(self, step: Step, strand: Strand, operands: list[Array]) -> None:
        effects, last = self.effects, self.passes.get(step.op)
        if self.steps_taken > self.step_limit:
            effects.never_ends(step, strand, self.step_limit)
        params = [strand.values[var] for var in step.op.receivers]
        this = _Pass(last.number + 1 if last else 1, strand.mask, params, effects.writes, effects.signals)
        self.passes[step.op], strand.place = this, step.destination
        is_idle = last is not None and _changed_nothing(last, this, strand)
        self.useful_passes += not is_idle
        polls = (
            step.observes and last and (last.signals == this.signals or not this.number % _PASSES_PER_TURN)
        )
        if is_idle or (polls and (self.ready or self.asleep)):
            effects.falls_behind(strand)
            self.spinning = step
            self.signals_seen = self.signals_seen if self.asleep else effects.signals
            self._put(self.asleep, strand)
        else:
            self._put(self.ready, strand)

    def _end(self, step: Step, strand: Strand, operands: list[Array]) -> None:
        self.returned = operands
        self.effects.perform(step, strand, operands)


def _changed_nothing(last: _Pass, this: _Pass, strand: Strand) -> bool:
    return (
        last.writes == this.writes
        and all(
            before is now or strand.own_rows(before).tobytes() == strand.own_rows(now).tobytes()
            for before, now in zip(last.params, this.params, strict=True)
        )
        and np.array_equal(last.mask, this.mask)
    )
