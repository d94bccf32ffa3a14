"""Lowers each `tz.Pipeline` to its target's copies, waits and barriers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import int32, int64, uint8, uint32
from terrazzo.ir.nodes import Block, Op, Var
from terrazzo.ir.types import Type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch, count_up
from terrazzo.lang.core.promotion import cast, coerce
from terrazzo.lang.core.values import Value, perform
from terrazzo.lang.hardware.atoms import CHUNK_BYTES, CopyAtom
from terrazzo.lang.hardware.warpgroups import SWIZZLE_ALIGNMENT
from terrazzo.lang.ops.grid import (
    barrier,
    barrier_arrive,
    barrier_wait,
    lane_id,
    thread_id,
    wave_id,
    wave_shuffle,
)
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.instructions import await_copies, commit_copies, schedule_fence
from terrazzo.lang.ops.maths import cdiv, minimum
from terrazzo.lang.ops.memory import private
from terrazzo.lang.ops.pipeline import FeedPlan, PipelinePlan, multicast_mask
from terrazzo.lang.ops.views import Tensor, byte_view
from terrazzo.lang.warps.mbarriers import Mbarrier, by_one_thread, new_mbarriers, pointer_of
from terrazzo.lang.warps.ring import Cursor
from terrazzo.lang.warps.tensor_maps import MAX_EXTENT
from terrazzo.layout import Layout
from terrazzo.passes.pipelining.copies import Source, chunk_operands, chunk_places, start_copy
from terrazzo.passes.rewriting import Rewriter


class _Step(NamedTuple):
    """The tile to fetch. Knowing at compile time that it exists or is whole saves masks."""

    number: Any
    exists: Any = True
    is_whole: bool = False


class _Channel:
    """Copies one feed into a shared-memory buffer. Each thread or wave takes the same part of every tile."""

    def __init__(self, plan: FeedPlan, atom: CopyAtom | None, operands: list[Value]) -> None:
        self.plan, self.stage, self.atom = plan, plan.stage, atom
        self.pointer, rows, columns, stride = operands
        size = self.pointer.dtype.itemsize
        self.stride, self.length = stride * size, cast(columns * size, int32)
        self.rows = cast(minimum(rows, plan.rows) if plan.axis else rows, int32)
        self.steps = cdiv(self.length, self.stage.width) if plan.axis else cdiv(self.rows, plan.rows)
        if atom is not None and atom.kind == "tile":
            # A shuffle puts the count in a scalar register, or LLVM may keep descriptors in vector ones.
            self.rows = wave_shuffle(self.rows + cast(lane_id(), int32), 0)
        if atom is not None and not atom.is_asynchronous:
            turns = self.stage.chunks // current().target.threads
            self.registers = private((turns, CHUNK_BYTES), uint8).unchecked()

    def source(self, step: _Step) -> Source:
        if self.plan.axis:
            left = step.number * self.stage.width
            start, rows, width = cast(left, uint32), self.rows, None if step.is_whole else self.length - left
        else:
            top = step.number * self.plan.rows
            start, rows, width = top * self.stride, minimum(self.rows - top, self.plan.rows), self.length
        source = Source(byte_view(self.pointer, start), self.stride, rows, width)
        if self.atom is not None and self.atom.kind != "tile":
            return source._replace(bound=where(step.exists, int32.max, 0))
        width = where(step.exists, self.stage.width if width is None else width, 0)
        return source._replace(width=width, multicast=multicast_mask(self.plan.multicast))

    def _converted(self, chunk: Any) -> Any:
        convert = self.plan.convert
        return chunk if convert is None else convert(chunk.bitcast(self.pointer.dtype)).bitcast(uint8)

    def fetch(self, step: _Step, buffer: Tensor) -> None:
        """Start to copy a tile: into the buffer, or else into registers, for `deposit`."""
        source = self.source(step)
        if self.atom is None:
            self._copy_plainly(source, buffer)
        elif self.atom.is_asynchronous:
            start_copy(self.atom, self.stage, buffer, source)
        else:
            for turn, operands in enumerate(chunk_operands(self.stage, source)):
                self.registers[turn, lanes(0, CHUNK_BYTES)] = self.atom(*operands)

    def deposit(self, buffer: Tensor, order: int) -> None:
        places, growth = chunk_places(self.stage, thread_id()), self.stage.growth
        for turn in range(len(places) // growth)[::order]:
            grown = self._converted(self.registers[turn, lanes(0, CHUNK_BYTES)])
            for piece, place in enumerate(places[turn * growth :][:growth]):
                chunk = grown[piece * CHUNK_BYTES :][:CHUNK_BYTES] if growth > 1 else grown
                perform("store", buffer.shifted(place).pointer, chunk, align=CHUNK_BYTES)

    def _copy_plainly(self, source: Source, buffer: Tensor) -> None:
        """Copy a tile with plain loads and stores, for a workgroup of one thread."""

        def copy(number: Any, _: None) -> None:
            row, column = divmod(number * CHUNK_BYTES, self.stage.width)
            width = where((row < source.rows) & (source.width > 0), source.width, 0)
            line = Tensor(
                source.start.shifted(row * source.stride).pointer, Layout((cast(width, int64),), (1,))
            )
            grown = self._converted(line[lanes(column, CHUNK_BYTES)])
            buffer[lanes(number * len(grown), len(grown))] = grown

        count_up(self.stage.chunks, copy)


class _Ring:
    """A pipeline's stages, and the order in which they are filled and read."""

    def __init__(self, op: Op) -> None:
        self.plan: PipelinePlan = op.attrs["plan"]
        self.memory, *operands = map(Value, op.operands)
        atom = self.plan.atom
        self.channels = [
            _Channel(feed, atom, operands[4 * n : 4 * n + 4]) for n, feed in enumerate(self.plan.feeds)
        ]
        self.is_asynchronous = atom is not None and atom.is_asynchronous
        # The next tile to fetch, and the next stage to read. LLVM keeps these in registers.
        self.counters = private(2, int32).unchecked()
        self.counters[0], self.counters[1] = self.channels[0].steps - 1 if self.plan.backwards else 0, 0

        # In a loop, a pipeline starts again while its buffers are still in use.
        if self.is_asynchronous:
            await_copies()
        barrier(memory="shared")
        for stage in range(self.plan.stages - 1 if self.is_asynchronous else int(atom is not None)):
            self._fetch(stage, is_first=stage == 0)
        schedule_fence()  # else LLVM puts these loads off until the loop

    def _buffers(self, stage: Any) -> Iterator[tuple[_Channel, Tensor]]:
        return zip(self.channels, self.plan.buffers(self.memory, stage), strict=True)

    def _fetch(self, stage: Any, *, is_first: bool = False, may_wait: bool = False) -> None:
        number = self.counters[0]
        self.counters[0] = number + (-1 if self.plan.backwards else 1)
        is_whole = not is_first and self.plan.atom is not None
        step = _Step(number, number >= 0, is_whole) if self.plan.backwards else _Step(number)
        ops, start = current().block.ops, len(current().block.ops)
        for channel, buffer in self._buffers(stage):
            channel.fetch(step, buffer)
        for op in ops[start:] if may_wait and current().target.spreads_copies else ():
            op.attrs |= {"may_wait": True} if op.name == "copy" else {}
        if self.is_asynchronous:
            commit_copies()

    def _rotated(self, stage: Any, turns: int) -> Any:
        stages = self.plan.stages
        if stages.bit_count() == 1:
            return (stage + turns) % stages
        return where(stage >= stages - turns, stage + (turns - stages), stage + turns)

    def advance(self) -> Value:
        """Wait for each feed's next tile, start to fetch a later one, and return the stage that is ready."""
        stage: Value = self.counters[1]
        self.counters[1] = self._rotated(stage, 1)
        if self.plan.atom is None:
            self._fetch(stage)
        elif self.is_asynchronous:
            # One barrier says both that this tile has landed, and that the last has been read.
            await_copies(self.plan.stages - 2)
            barrier(memory="shared")
            self._fetch(self._rotated(stage, self.plan.stages - 1), may_wait=True)
        else:
            if self.plan.stages == 1:
                barrier(memory="shared")
            # Loads end in order, so from the last one back, one wait serves all. But a conversion, or a
            # load that was put off among the products, gains from taking each chunk as it comes.
            is_gradual = current().target.spreads_copies or any(each.convert for each in self.plan.feeds)
            order = 1 if is_gradual else -1
            for channel, buffer in [*self._buffers(stage)][::order]:
                channel.deposit(buffer, order)
            barrier_arrive(memory="shared")
            self._fetch(stage, may_wait=True)
            barrier_wait(memory="shared")
        return stage


class _MappedFeed:
    """Copies one feed by TMA. It is the last `extents` rows and columns before `ends` in its map."""

    def __init__(self, plan: FeedPlan, extents: list[Value], handle: Value, *ends: Value) -> None:
        self.handle, self.axis = handle, plan.axis
        self.corner = [cast(end - extent, int32) for end, extent in zip(ends, extents, strict=True)]
        self.stride = plan.stage.width // handle.dtype.itemsize if plan.axis else plan.rows
        self.steps = cdiv(cast(extents[plan.axis], int32), self.stride)

    def fetch(self, step: _Step, buffer: Tensor, full: Mbarrier) -> None:
        indices, mask = list(self.corner), coerce(0, Type(int32))
        indices[self.axis] = where(step.exists, indices[self.axis] + step.number * self.stride, MAX_EXTENT)
        perform("tma_load", self.handle, buffer.pointer, pointer_of(full), mask, *indices, is_multicast=False)


class _MappedRing:
    """A pipeline that TMA fills. Each stage has an mbarrier, and one barrier a step frees the last stage.

    Its state is made at the kernel's start, and lasts while a loop starts the pipeline again and again.
    """

    def __init__(self, plan: PipelinePlan) -> None:
        self.plan, self.full = plan, Mbarrier(new_mbarriers(plan.stages, arrivals=1).unchecked())
        self.reading = Cursor(plan.stages)
        self.step, self.free_stage, self.in_flight = (private(1, int32).unchecked() for _ in range(3))
        self.in_flight[0] = 0

    def start(self, op: Op) -> _MappedRing:
        self.memory, *operands = map(Value, op.operands)
        count = len(self.plan.feeds)
        self.feeds = [
            _MappedFeed(feed, operands[4 * n + 1 :][:2], *operands[4 * count + 3 * n :][:3])
            for n, feed in enumerate(self.plan.feeds)
        ]
        self.step[0] = self.feeds[0].steps - 1 if self.plan.backwards else 0
        self.drain()
        barrier(memory="shared")
        perform("proxy_fence", memory="all")  # the kernel may have written the sources
        *ahead, last = (self.reading.ahead(count)[0] for count in range(self.plan.stages))
        for stage in ahead:
            self._fetch(stage)
        self.free_stage[0], self.in_flight[0] = cast(last, int32), len(ahead)
        return self

    def _fetch(self, stage: Value) -> None:
        number = self.step[0]
        self.step[0] = number + (-1 if self.plan.backwards else 1)
        step, full = _Step(number, number >= 0 if self.plan.backwards else True), self.full[stage]

        def issue() -> None:
            size = sum(each.stage.size for each in self.plan.feeds)
            perform("mbarrier_expect", pointer_of(full), bytes=size, arrives=True)
            for feed, buffer in zip(self.feeds, self.plan.buffers(self.memory, stage), strict=True):
                feed.fetch(step, buffer, full)

        # A uniform branch spares the other waves the election.
        branch(wave_id() == 0, lambda: by_one_thread(issue))

    def _wait(self, *_: Any) -> None:
        perform("mbarrier_wait", pointer_of(self.full[self.reading.stage]), self.reading.lap, is_uniform=True)
        self.reading.advance()

    def advance(self) -> Value:
        stage: Value = cast(self.reading.stage, int32)
        barrier(memory="shared")
        self._fetch(cast(self.free_stage[0], int64))
        self.free_stage[0] = stage
        self._wait()
        return stage

    def drain(self) -> None:
        """Wait for the tiles that were fetched ahead, and never asked for."""
        count_up(cast(self.in_flight[0], int64), self._wait)


class FeedLowering(Rewriter):
    """Replaces the operations `pipeline` and `pipeline_next`."""

    def run(self) -> None:
        ops, start = list(self.function.body.walk()), Block()
        pipelines = [op for op in ops if op.name == "pipeline"]
        self.rings: dict[Var, _Ring | _MappedRing] = {}
        self.mapped: dict[Op, _MappedRing] = {}
        with self.builder.active(), self.builder.inside(start):
            for op in (
                each for each in pipelines if len(each.operands) > 1 + 4 * len(each.attrs["plan"].feeds)
            ):
                self.builder.location = op.location
                self.mapped[op] = _MappedRing(op.attrs["plan"])
                alloc = next(each for each in ops if each.results == op.operands[:1])
                alloc.attrs |= {"align": SWIZZLE_ALIGNMENT, "by_tma": True}
        if pipelines:
            super().run()
            self.function.body.ops[:0] = start.ops

    def handle(self, op: Op) -> None:
        if op.name == "pipeline":
            self.rings[op.operands[0]] = self.mapped[op].start(op) if op in self.mapped else _Ring(op)
        elif op.name == "pipeline_next":
            self.replace(op, self.rings[op.operands[0]].advance())
        else:
            for ring in self.mapped.values() if op.name in ("return", "fail") else ():
                ring.drain()
            self.keep(op)
