"""A pipeline of copies from global to shared memory, which places its own waits and barriers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from terrazzo.formats.dtypes import int32, uint8
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.control import check
from terrazzo.lang.core.errors import CompileError
from terrazzo.lang.core.values import describe
from terrazzo.lang.hardware.copies import CopyAtom
from terrazzo.lang.ops.feeds import Channel, Feed, Step
from terrazzo.lang.ops.grid import barrier, barrier_arrive, barrier_wait
from terrazzo.lang.ops.instructions import await_copies, commit_copies, schedule_fence
from terrazzo.lang.ops.maths import cdiv
from terrazzo.lang.ops.memory import private, shared
from terrazzo.lang.ops.views import Tensor

MAX_STAGES = 8
# Each buffer starts in the first bank, as its swizzle expects.
_ALIGNMENT = 256


def _choose_atom(feeds: Sequence[Feed], stages: int, atom: Any) -> CopyAtom | None:
    target = current().target
    needs_registers = stages == 1 or any(getattr(feed, "convert", None) is not None for feed in feeds)
    if atom is not None and not isinstance(atom, CopyAtom):
        raise CompileError(f"atom is {describe(atom)}; it should be one of tz.target().copy_atoms")
    if not target.copy_atoms:
        return None
    for each in target.copy_atoms if atom is None else (atom,):
        if not (needs_registers and each.is_asynchronous):
            return each
    raise CompileError(
        f"{atom or target.copy_atoms[0]} is asynchronous: it cannot convert, and needs two stages or more"
    )


class Pipeline:
    """A multi-stage pipeline from global to shared memory. Every thread has to make the same calls.

    `stages` is the number of buffers for each feed. An asynchronous atom keeps all but one of them filling.
    Any other holds one more tile in registers, and gains nothing from more than two.
    `backwards` starts at the feeds' last tiles. Only those can be ragged, so the loop then needs no masks.
    """

    def __init__(
        self, *feeds: Feed, stages: int = 2, atom: CopyAtom | None = None, backwards: bool = False
    ) -> None:
        only_in("kernel", "a pipeline")
        if type(stages) is not int or not 1 <= stages <= MAX_STAGES:
            raise CompileError(
                f"stages is {describe(stages)}; it should be a constant from 1 to {MAX_STAGES}"
            )
        if not feeds:
            raise CompileError("a pipeline needs at least one tz.Feed")
        self._atom, self._is_backwards = _choose_atom(feeds, stages, atom), bool(backwards)
        self._is_asynchronous = self._atom is not None and self._atom.is_asynchronous
        self._stages = stages if self._is_asynchronous else min(stages, 2 if self._atom else 1)
        self._channels = [Channel(feed, self._atom) for feed in feeds]
        sizes = [cdiv(channel.stage_bytes, _ALIGNMENT) * _ALIGNMENT for channel in self._channels]
        self._starts = list(accumulate(sizes, initial=0))
        self._memory = shared((self._stages, sum(sizes)), uint8).unchecked()
        steps = self._channels[0].steps
        for other in self._channels[1:] if backwards else ():
            check(
                other.steps == steps,
                ValueError,
                "feeds of ",
                steps,
                " and ",
                other.steps,
                " tiles cannot run backwards",
            )
        # The next tile to fetch, and the next stage to read. LLVM keeps these in registers.
        self._counters = private(2, int32).unchecked()
        self._counters[0], self._counters[1] = steps - 1 if backwards else 0, 0

        # In a loop, this line runs again while its buffers are still in use.
        if self._is_asynchronous:
            await_copies()
        barrier(memory="shared")
        for stage in range(self._stages - 1 if self._is_asynchronous else int(self._atom is not None)):
            self._fetch(stage, is_first=stage == 0)
        schedule_fence()  # else LLVM puts these loads off until the loop

    def _buffers(self, stage: Any) -> list[tuple[Channel, Tensor]]:
        memory = self._memory[stage]
        return [
            (channel, memory[start:]) for channel, start in zip(self._channels, self._starts, strict=False)
        ]

    def _fetch(self, stage: Any, *, is_first: bool = False) -> None:
        number = self._counters[0]
        self._counters[0] = number + (-1 if self._is_backwards else 1)
        step = Step(number, number >= 0, not is_first) if self._is_backwards else Step(number)
        for channel, buffer in self._buffers(stage):
            if self._atom is None:
                channel.copy_plainly(step, buffer)
            elif self._is_asynchronous:
                channel.start_copy(step, buffer)
            else:
                channel.fetch(step)
        if self._is_asynchronous:
            commit_copies()

    def _rotated(self, stage: Any, turns: int) -> Any:
        if self._stages.bit_count() == 1:
            return (stage + turns) % self._stages
        return where(stage >= self._stages - turns, stage + (turns - self._stages), stage + turns)

    def next(self) -> tuple[Tensor, ...]:
        """Waits for each feed's next tile, and returns views of them that are valid until the next call."""
        stage = self._counters[1]
        self._counters[1] = self._rotated(stage, 1)
        if self._atom is None:
            self._fetch(stage)
        elif self._is_asynchronous:
            # One barrier says both that this tile has landed, and that the last has been read.
            await_copies(self._stages - 2)
            barrier(memory="shared")
            self._fetch(self._rotated(stage, self._stages - 1))
        else:
            if self._stages == 1:
                barrier(memory="shared")
            for channel, buffer in self._buffers(stage):
                channel.deposit(buffer)
            barrier_arrive(memory="shared")
            self._fetch(stage)
            barrier_wait(memory="shared")
        return tuple(channel.tile(buffer) for channel, buffer in self._buffers(stage))
