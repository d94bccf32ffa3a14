"""`tz.Ring`: the stages that producers fill and consumers read, each with a full and an empty mbarrier."""

from __future__ import annotations

from typing import Any

from terrazzo.formats.dtypes import DType, int32, int64, uint32
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.promotion import cast
from terrazzo.lang.core.values import describe
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.indices import span
from terrazzo.lang.ops.instructions import checked_number
from terrazzo.lang.ops.memory import private
from terrazzo.lang.warps.buffers import Buffers
from terrazzo.lang.warps.mbarriers import Mbarrier, arrive, new_mbarriers, publish_mbarriers, require_tma
from terrazzo.lang.warps.tensor_maps import TensorMap
from terrazzo.lang.warps.tensor_memory import Accumulators

MAX_RING_STAGES = 16


class Cursor:
    """Each thread's place in a ring: a stage, and the parity of the lap. LLVM keeps both in registers."""

    def __init__(self, stages: int) -> None:
        self.stages, self.state = stages, private(2, int32).unchecked()
        self.state[0], self.state[1] = 0, 0

    @property
    def stage(self) -> Any:
        return cast(self.state[0], int64)

    @property
    def lap(self) -> Any:
        return self.state[1]

    def ahead(self, count: Any) -> tuple[Any, Any]:
        """The stage and the lap that come `count` stages later."""
        laps, stage = divmod(cast(self.state[0], uint32) + count, self.stages)
        is_here = count == 0
        return where(is_here, self.stage, cast(stage, int64)), self.lap ^ where(is_here, 0, cast(laps, int32))

    def advance(self) -> None:
        following = self.state[0] + 1
        wraps = following == self.stages
        self.state[0], self.state[1] = where(wraps, 0, following), where(wraps, self.lap ^ 1, self.lap)


def _buffers_for(entry: Any, stages: int) -> Buffers | Accumulators:
    if isinstance(entry, tuple) and len(entry) == 3 and isinstance(entry[2], str) and entry[2] == "tensor":
        return Accumulators(*entry[:2], stages)
    if isinstance(entry, TensorMap):
        return Buffers(entry.check(), entry.source.dtype, stages, entry.swizzled, by_tma=True)
    if not (isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], DType)):
        raise CompileError(f"a ring holds a tz.TensorMap's tiles or a (shape, dtype), not {describe(entry)}")
    return Buffers(*entry, stages)


class Ring:
    """A queue of stages in shared memory, from roles that fill them to roles that read them.

    Each stage has a buffer for each entry: a `tz.TensorMap`, which alone fills it, or a `(shape, dtype)`.
    A static layout may stand for that shape.
    An entry `(shape, dtype, "tensor")` gives it a `tz.Accumulator` in tensor memory instead.
    The whole cluster makes the ring, once. All the threads of a role make the same calls, and each role that
    commits or releases does so for every stage in turn.
    """

    def __init__(self, *entries: TensorMap | tuple[Any, ...], stages: int = 2) -> None:
        require_tma("a tz.Ring")
        checked_number("stages", stages, 1, MAX_RING_STAGES)
        self._entries, self._buffers = entries, [_buffers_for(each, stages) for each in entries]
        # A multicast writes to its neighbours' stages too, so it has to wait for their readers.
        is_shared = any(isinstance(each, TensorMap) and each.sharers > 1 for each in entries)
        self._scope = "cluster" if is_shared else "workgroup"
        self._full, self._empty = (Mbarrier(new_mbarriers(stages).unchecked()) for _ in range(2))
        # Where each wait has its release, LLVM sees that no stage is held, and one cursor serves both.
        self._filling, self._oldest, self._held = (
            Cursor(stages),
            Cursor(stages),
            private(1, uint32).unchecked(),
        )
        self._held[0] = 0
        publish_mbarriers(self._scope)

    def acquire(self) -> tuple[Any, ...]:
        """Waits until the next stage to fill is empty, and returns its buffers."""
        stage = self._filling.stage
        self._empty[stage].wait(self._filling.lap ^ 1)
        return tuple(each[stage] for each in self._buffers)

    @property
    def barrier(self) -> Mbarrier:
        """The mbarrier to give to the copies that fill the acquired stage."""
        return self._full[self._filling.stage]

    def commit(self) -> None:
        """Hands the acquired stage to the consumers, who get it once its copies have landed."""
        self.barrier.arrive()
        self._filling.advance()

    def put(self, *items: Any) -> None:
        """Acquires, fills and commits a stage: from a corner for each tensor map, and a tile for the rest."""
        if len(items) != len(self._entries):
            raise CompileError(f"the ring has {len(self._entries)} entries, and is given {len(items)} items")
        for entry, buffer, item in zip(self._entries, self.acquire(), items, strict=True):
            if isinstance(entry, TensorMap):
                entry.load(buffer, item, self.barrier)
            else:
                buffer[tuple(span(0, size) for size in buffer.shape)] = item
        self.commit()

    def wait(self) -> tuple[Any, ...]:
        """Waits until the next stage to read is full, and returns its buffers."""
        stage, lap = self._oldest.ahead(self._held[0])
        self._full[stage].wait(lap)
        self._held[0] += 1
        return tuple(each[stage] for each in self._buffers)

    def release(self, overlap: bool = False) -> None:
        """Gives the oldest stage that this role holds back to the producers.

        `overlap` promises that this iteration's `tz.dot`s do not read that stage, so they may go on.
        """
        if not isinstance(overlap, bool):
            raise CompileError(f"overlap is {describe(overlap)}; it should be a constant bool")
        arrive(self._empty[self._oldest.stage], self._scope, **({"overlaps": True} if overlap else {}))
        self._oldest.advance()
        self._held[0] -= 1
