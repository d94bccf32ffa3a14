"""A pipeline of copies from global to shared memory, which places its own waits and barriers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo.formats.dtypes import int32
from terrazzo.lang.arithmetic import where
from terrazzo.lang.builder import current, only_in
from terrazzo.lang.copies import CopyAtom, await_copies, commit_copies
from terrazzo.lang.errors import CompileError
from terrazzo.lang.feeds import Channel, Feed
from terrazzo.lang.grid import barrier, barrier_arrive, barrier_wait
from terrazzo.lang.memory import private
from terrazzo.lang.promotion import cast
from terrazzo.lang.values import describe
from terrazzo.lang.views import Tensor

MAX_STAGES = 8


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
        f"an asynchronous copy cannot convert, and needs two stages or more; {atom or target.name} has no other"
    )


class Pipeline:
    """Brings each feed's tiles to shared memory ahead of their use. Every thread has to make the same calls.

    `stages` is the number of buffers for each feed. An asynchronous atom keeps all but one of them filling.
    Any other holds one more tile in registers, and gains nothing from more than two.
    """

    def __init__(self, *feeds: Feed, stages: int = 2, atom: CopyAtom | None = None) -> None:
        only_in("kernel", "a pipeline")
        if type(stages) is not int or not 1 <= stages <= MAX_STAGES:
            raise CompileError(
                f"stages is {describe(stages)}; it should be a constant from 1 to {MAX_STAGES}"
            )
        self._atom = _choose_atom(feeds, stages, atom)
        self._is_asynchronous = self._atom is not None and self._atom.is_asynchronous
        self._stages = stages if self._is_asynchronous else min(stages, 2 if self._atom else 1)
        self._channels = [Channel(feed, self._atom, self._stages) for feed in feeds]
        # The next step to fetch, and the next stage to read. LLVM keeps these in registers.
        self._counters = private(2, int32).unchecked()

        # In a loop, this line runs again while its buffers are still in use.
        if self._is_asynchronous:
            await_copies()
        barrier(memory="shared")
        ahead = self._stages - 1 if self._is_asynchronous else int(self._atom is not None)
        for step in range(ahead):
            self._fetch(step, step)
        self._counters[0], self._counters[1] = ahead, 0

    def _fetch(self, step: Any, stage: Any) -> None:
        for channel in self._channels:
            if self._is_asynchronous:
                channel.start_copy(step, stage)
            else:
                channel.fetch(step)
        if self._is_asynchronous:
            commit_copies()

    def next(self) -> tuple[Tensor, ...]:
        """A view of each feed's next tile. It holds until the next call."""
        step, stage = self._counters[0], self._counters[1] if self._stages > 1 else cast(0, int32)
        self._counters[0] = step + 1
        self._counters[1] = where(stage == self._stages - 1, 0, stage + 1)
        if self._atom is None:
            for channel in self._channels:
                channel.copy_plainly(step)
        elif self._is_asynchronous:
            # One barrier says both that this tile has landed, and that the last has been read.
            await_copies(self._stages - 2)
            barrier_arrive(memory="shared")
            freed = where(stage == 0, self._stages - 1, stage - 1)
            barrier_wait(memory="shared")
            self._fetch(step, freed)
        else:
            if self._stages == 1:
                barrier(memory="shared")
            for channel in self._channels:
                channel.deposit(stage)
            barrier_arrive(memory="shared")
            self._fetch(step, None)
            barrier_wait(memory="shared")
        return tuple(channel.tile(stage) for channel in self._channels)
