"""Control flow: which threads run next.

The group that is furthest behind runs, and joins any other that it reaches. A group that can only be
waiting, in a polling loop or at a barrier, sleeps until an atomic changes memory or nobody else can run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.code import Code, Step
from terrazzo.verify.simulator.thread_groups import ThreadGroup

# A polling loop gives way this often even if it changes memory on each pass.
_PASSES_PER_TURN = 16


class Effects(Protocol):
    """What the scheduler needs to run a step that is no computation or jump."""

    @property
    def writes(self) -> int:
        """How many steps have written to memory."""

    @property
    def signals(self) -> int:
        """How many steps were atomics that changed memory."""

    def perform(self, step: Step, group: ThreadGroup, operands: list[Array]) -> Array | None: ...

    def must_wait(self, step: Step, group: ThreadGroup, operands: list[Array]) -> Array | None:
        """Which of the group's threads cannot take this step until others have come, if any."""

    def falls_behind(self, group: ThreadGroup) -> None: ...

    def never_ends(self, step: Step, group: ThreadGroup, step_limit: int | None) -> NoReturn:
        """Raises the finding for threads that are past the step limit or, without one, deadlocked."""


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
        self.ready: dict[int, ThreadGroup] = {}
        self.asleep: dict[int, ThreadGroup] = {}
        self.spinning: Step | None = None  # the latch of a loop in which a group is asleep
        self.passes: dict[Op, _Pass] = {}
        self.steps_taken = self.useful_passes = self.signals_seen = 0
        self.last_standstill: object = None
        self.returned: list[Array] = []
        self.jumps: dict[str, Callable[[Step, ThreadGroup, list[Array]], None]] = {
            "if": self._branch,
            "jump": self._jump,
            "loop": self._enter_loop,
            "latch": self._repeat,
            "return": self._end,
        }

    def run(self, mask: Array, arguments: list[Array]) -> list[Array]:
        """Runs the threads of `mask` to the end, and returns the operands of the code's `return`."""
        self.ready[0] = ThreadGroup(0, mask, dict(zip(self.code.params, arguments, strict=True)))
        while self.ready or self.asleep:
            if self.asleep and (not self.ready or self.signals_seen != self.effects.signals):
                self._wake()
            self._advance(self.ready.pop(min(self.ready)))
        return self.returned

    def _advance(self, group: ThreadGroup) -> None:
        """Runs a thread group up to its next jump."""
        steps, values, effects = self.code.steps, group.values, self.effects
        first = place = group.place
        while True:
            step = steps[place]
            operands = [values[var] for var in step.operands]
            if step.compute is not None:
                values[step.results[0]] = step.compute(*operands)
            elif step.name in self.jumps:
                break
            else:
                waiting = effects.must_wait(step, group, operands)
                if waiting is not None:
                    group.place = place
                    self._hold_back(group, waiting)
                    return
                result = effects.perform(step, group, operands)
                if result is not None:
                    values[step.results[0]] = result
            for var in step.last_uses:
                values.pop(var, None)
            place += 1
        for var in step.last_uses:
            values.pop(var, None)
        group.place = place + 1
        self.steps_taken += group.place - first
        self.jumps[step.name](step, group, operands)

    @staticmethod
    def _put(groups: dict[int, ThreadGroup], group: ThreadGroup) -> None:
        other = groups.get(group.place)
        groups[group.place] = group if other is None else group.joined(other)

    def _hold_back(self, group: ThreadGroup, waiting: Array) -> None:
        self._put(self.asleep, group.part(waiting))
        going = group.mask & ~waiting
        if going.any():
            self._put(self.ready, group.part(going))

    def _wake(self) -> None:
        if not self.ready:
            masks = {place: group.mask.tobytes() for place, group in self.asleep.items()}
            standstill = (self.effects.writes, self.useful_passes, masks)
            if standstill == self.last_standstill:
                self._give_up()
            self.last_standstill = standstill
        self.signals_seen, self.spinning = self.effects.signals, None
        while self.asleep:
            self._put(self.ready, self.asleep.popitem()[1])

    def _give_up(self) -> NoReturn:
        """Reports a deadlock. It blames a spinning loop, since threads at a barrier may wait for it."""
        if self.spinning is not None:
            self.effects.never_ends(self.spinning, self.asleep[self.spinning.destination], None)
        place = min(self.asleep)
        self.effects.never_ends(self.code.steps[place], self.asleep[place], None)

    def _branch(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        condition = operands[0][:, 0]
        if len(condition) == 1:
            taken = len(group.threads) if condition[0] else 0
        else:
            condition = condition & group.mask
            taken = int(np.count_nonzero(condition))
        if 0 < taken < len(group.threads):
            self._put(self.ready, group.part(condition))
            group = ThreadGroup(step.destination, group.mask & ~condition, group.values)
        elif not taken:
            group.place = step.destination
        self._put(self.ready, group)

    def _jump(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        group.values.update(zip(step.results, operands, strict=True))
        group.place = step.destination
        self._put(self.ready, group)

    def _enter_loop(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        self.passes.pop(step.op, None)
        group.values.update(zip(step.results, operands, strict=True))
        self._put(self.ready, group)

    def _repeat(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        effects, last = self.effects, self.passes.get(step.op)
        if self.steps_taken > self.step_limit:
            effects.never_ends(step, group, self.step_limit)
        params = [group.values[var] for var in step.op.receivers]
        this = _Pass(last.number + 1 if last else 1, group.mask, params, effects.writes, effects.signals)
        self.passes[step.op], group.place = this, step.destination
        is_idle = last is not None and _changed_nothing(last, this, group)
        self.useful_passes += not is_idle
        polls = (
            step.observes and last and (last.signals == this.signals or not this.number % _PASSES_PER_TURN)
        )
        if is_idle or (polls and (self.ready or self.asleep)):
            effects.falls_behind(group)
            self.spinning = step
            self.signals_seen = self.signals_seen if self.asleep else effects.signals
            self._put(self.asleep, group)
        else:
            self._put(self.ready, group)

    def _end(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        self.returned = operands
        self.effects.perform(step, group, operands)


def _changed_nothing(last: _Pass, this: _Pass, group: ThreadGroup) -> bool:
    return (
        last.writes == this.writes
        and all(
            before is now or group.own_rows(before).tobytes() == group.own_rows(now).tobytes()
            for before, now in zip(last.params, this.params, strict=True)
        )
        and np.array_equal(last.mask, this.mask)
    )
