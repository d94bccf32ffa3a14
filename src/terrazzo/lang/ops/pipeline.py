"""A pipeline of copies from global to shared memory, which places its own waits and barriers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import DType, bfloat16, int8, int32, uint8, uint32
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.control import check, count_up
from terrazzo.lang.core.merging import Record
from terrazzo.lang.core.promotion import cast, checked_tile_shape, is_constant
from terrazzo.lang.core.values import Value, describe, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import CHUNK_BYTES, CopyAtom
from terrazzo.lang.hardware.banks import WORD_BYTES, Banks
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.grid import (
    GRID_AXES,
    barrier,
    barrier_arrive,
    barrier_wait,
    lane_id,
    program_id,
    thread_id,
    wave_id,
    wave_shuffle,
)
from terrazzo.lang.ops.indices import lanes
from terrazzo.lang.ops.instructions import await_copies, checked_number, commit_copies, schedule_fence
from terrazzo.lang.ops.maths import cdiv, minimum
from terrazzo.lang.ops.memory import private, shared
from terrazzo.lang.ops.tile_layouts import bits_of, weights_of
from terrazzo.lang.ops.views import Access, Tensor, byte_view, retype_pointer
from terrazzo.layout import Layout, Swizzle, row_major

_CHUNK_BITS = CHUNK_BYTES.bit_length() - 1


def _conflicts(banks: Banks, addresses: tuple[int, ...], place: Callable[[int], int]) -> int:
    return banks.conflicts(dict(enumerate(map(place, addresses))), CHUNK_BYTES, False)


def _first_read(target: Target, layout: Layout, dtype: DType) -> tuple[int, ...]:
    """Each lane's address, when a wave reads 16 bytes a lane of the atom's operand from a [rows, k] tile."""
    atom = target.matrix_atom({1: int8, 2: bfloat16}.get(dtype.itemsize, dtype))
    places = [divmod(int(atom.layouts[0][0](lane)), atom.shape[2]) for lane in range(atom.threads)]
    turns, (rows, depth) = sorted({k for _, k in places}), (int(mode.size) for mode in layout)
    run = CHUNK_BYTES // dtype.itemsize
    return tuple(int(layout(row % rows, turns.index(k) * run % depth)) * dtype.itemsize for row, k in places)


@cache
def _best_swizzle(banks: Banks, addresses: tuple[int, ...], size: int) -> Swizzle:
    """The swizzle with the fewest conflicts. It keeps chunks in their line, so writes stay conflict-free."""
    line_bits = (banks.count_for_wide_reads * WORD_BYTES).bit_length() - 1
    candidates = (
        Swizzle(bits, base, source - base)
        for bits in range(line_bits - _CHUNK_BITS + 1)
        for base in range(_CHUNK_BITS, line_bits - bits + 1)
        for source in range(base + bits, size.bit_length() - bits)
    )
    return min(
        candidates, key=lambda each: _conflicts(banks, addresses, each), default=Swizzle(0, _CHUNK_BITS, 0)
    )


def best_swizzle(target: Target, layout: Layout, dtype: DType) -> Swizzle:
    """The swizzle of byte offsets under which the matrix atom's reads have the fewest bank conflicts."""
    if target.banks is None:
        return Swizzle(0, _CHUNK_BITS, 0)
    addresses = _first_read(target, layout, dtype)
    return _best_swizzle(target.banks, addresses, int(layout.size) * dtype.itemsize)


def best_padding(target: Target, layout: Layout, dtype: DType) -> int:
    """Bytes to leave after each row of a row-major tile, for copies that cannot swizzle."""
    assert target.banks is not None
    banks, width = target.banks, int(layout[1].size) * dtype.itemsize
    addresses = _first_read(target, layout, dtype)

    def conflicts(padding: int) -> int:
        return _conflicts(banks, addresses, lambda address: address + address // width * padding)

    return min((0, CHUNK_BYTES, 2 * CHUNK_BYTES), key=conflicts)


# An offset that no bound admits, and that stays so when hardware adds a chunk's length to it.
_OUTSIDE = int32.min
_MAX_PADDED_ROW_BYTES, _MAX_TILE_COPY_BYTES = 1024, 1 << 15


@dataclass(frozen=True, eq=False)
class Feed(Record):
    """An operand of `tz.Pipeline`: tiles of `shape` from the first rows of `source`, left to right.

    What lies outside the source is zero. `layout` is how a tile's row-major memory is read back, if not as
    `shape`. `convert` is a @tz.function from a vector of 16 bytes to another, applied on the way.
    `multicast` names an axis of the grid along which a cluster's workgroups all have the same source.
    """

    source: Tensor
    shape: tuple[int, int]
    layout: Layout | None = None
    convert: Any = None
    multicast: int | None = None


class Step(NamedTuple):
    """The tile to fetch. Knowing at compile time that it exists or is whole saves masks."""

    number: Any
    exists: Any = True
    is_whole: bool = False


def can_feed(source: Tensor, rows: int) -> Any:
    """Whether `source` is aligned for a `tz.Feed` of tiles with this many rows. If not, pad a copy of it."""
    if not isinstance(source, Tensor) or source.ndim != 2 or source.pointer.type.space != "global":
        raise CompileError(f"a feed's source should be a matrix in global memory, not {describe(source)}")
    (stride, step), size = source.modes.stride, source.dtype.itemsize
    if source.modes.depth > 1 or source.access.swizzle or not (is_constant(step) and step == 1):
        return False
    width = source.shape[1]
    is_whole = (stride | width) & (CHUNK_BYTES // size - 1) == 0
    is_near = (stride >= 0) & (stride < int32.max // (2 * rows * size)) & (width < int32.max // (2 * size))
    return is_whole & is_near & source.is_aligned(CHUNK_BYTES)


def _check(feed: Feed) -> None:
    if not isinstance(feed, Feed):
        raise CompileError(f"expected a tz.Feed, not {describe(feed)}")
    shape, layout = checked_tile_shape(feed.shape), feed.layout
    is_copyable = can_feed(feed.source, shape[0])
    if is_copyable is False:
        raise CompileError("a feed's source needs a last stride of 1, and no nested or swizzled layout")
    if len(shape) != 2 or shape[1] * feed.source.dtype.itemsize < CHUNK_BYTES:
        raise CompileError(
            f"a feed's shape is {shape}; it should be (rows, columns), with rows of 16 bytes or more"
        )
    is_matrix = isinstance(layout, Layout) and layout.is_static and layout.rank == 2
    if layout is not None and not (is_matrix and sorted(weights_of(layout)) == bits_of(prod(shape))):
        raise CompileError(
            f"layout {layout} should have two modes, and reach each element of a {shape} tile once"
        )
    if feed.multicast not in (None, *range(GRID_AXES)):
        raise CompileError(
            f"multicast is {describe(feed.multicast)}; it should be None, or an axis of the grid"
        )
    check(
        is_copyable,
        ValueError,
        "a feed's rows should start at multiples of 16 bytes and be multiples of 16 bytes long, "
        "and a tile should span under 1 GiB",
    )


def _multicast_mask(axis: int | None) -> Any:
    """The mask of the cluster's workgroups along `axis` from this one. They are numbered along x first."""
    sizes = current().function.cluster
    if axis is None or sizes[axis] == 1:
        return 0
    steps = [prod(sizes[:each]) for each in range(GRID_AXES)]
    first = sum(program_id(n) % sizes[n] * steps[n] for n in range(GRID_AXES) if n != axis and sizes[n] > 1)
    return sum(1 << (n * steps[axis]) for n in range(sizes[axis])) << first


class Channel:
    """Copies one feed into a shared-memory buffer. Each thread or wave takes the same part of every tile."""

    def __init__(self, feed: Feed, atom: CopyAtom | None) -> None:
        _check(feed)
        target, source = current().target, feed.source
        self.feed, self.atom, self.dtype = feed, atom, source.dtype
        self.layout = row_major(*feed.shape) if feed.layout is None else feed.layout
        self.width = feed.shape[1] * source.dtype.itemsize
        self.stride = source.modes[0].stride * source.dtype.itemsize
        self.rows = cast(minimum(source.shape[0], feed.shape[0]), int32)
        self.length = cast(source.shape[1] * source.dtype.itemsize, int32)
        self.steps = cdiv(self.length, self.width)
        self.swizzle, self.padding = Swizzle(0, 0, 0), 0
        # A tile too small to give every thread or wave a part gets more rows, of zeros.
        if atom is not None and atom.kind == "tile":
            if self.width > _MAX_TILE_COPY_BYTES:
                raise CompileError(f"atom {atom} copies rows of at most {_MAX_TILE_COPY_BYTES:,} bytes")
            waves = target.threads // target.wave_size
            self.height = max(feed.shape[0], waves)
            self.share = self.height // waves
            # A shuffle puts the count in a scalar register, or LLVM may keep descriptors in vector ones.
            self.rows_from_wave = wave_shuffle(cast(self.rows - wave_id() * self.share + lane_id(), int32), 0)
            if feed.layout is None and self.width <= _MAX_PADDED_ROW_BYTES:
                self.padding = best_padding(target, self.layout, self.dtype)
                self.layout = Layout(feed.shape, ((self.width + self.padding) // self.dtype.itemsize, 1))
        else:
            self.height = max(feed.shape[0], target.threads * CHUNK_BYTES // self.width)
            self.swizzle = best_swizzle(target, self.layout, self.dtype)
        self.stage_bytes = self.height * (self.width + self.padding)
        self.turns = self.stage_bytes // (target.threads * CHUNK_BYTES)
        if atom is not None and not atom.is_asynchronous:
            self.registers = private((self.turns, CHUNK_BYTES), uint8).unchecked()

    def tile(self, buffer: Tensor) -> Tensor:
        """The tile in `buffer`, whose swizzle counts in elements where the channel's counts in bytes."""
        shift = self.dtype.itemsize.bit_length() - 1
        swizzle = replace(self.swizzle, base=self.swizzle.base - shift) if self.swizzle.bits else None
        return Tensor(retype_pointer(buffer.pointer, self.dtype), self.layout, 0, Access(swizzle))

    def _place(self, turn: int, thread: Any) -> Any:
        """A thread's byte offset in the buffer. Direct copies fill it in order, so the source is swizzled."""
        return (turn * current().target.threads + thread) * CHUNK_BYTES

    def _source(self, turn: int, step: Step) -> tuple[Tensor, Any, Any]:
        place = self.swizzle(self._place(turn, cast(thread_id(), int32)))
        row, column, start = place // self.width, place % self.width, step.number * self.width
        offset = where(row < self.rows, row * cast(self.stride, int32) + column, _OUTSIDE)
        if not step.is_whole:
            offset = where(column < self.length - start, offset, _OUTSIDE)
        source = byte_view(self.feed.source.pointer, cast(start, uint32))
        return source, offset, where(step.exists, int32.max, 0)

    def _converted(self, chunk: Any) -> Any:
        if self.feed.convert is None:
            return chunk
        result = self.feed.convert(chunk.bitcast(self.dtype))
        if (
            not isinstance(result, Value)
            or not result.type.is_vector
            or len(result) * result.dtype.bits != 128
        ):
            raise CompileError(f"convert returns {describe(result)}; it should return a vector of 16 bytes")
        return result.bitcast(uint8)

    def fetch(self, step: Step) -> None:
        """Starts to load a tile into registers."""
        assert self.atom is not None
        for turn in range(self.turns):
            self.registers[turn, lanes(0, CHUNK_BYTES)] = self.atom(*self._source(turn, step))

    def deposit(self, buffer: Tensor) -> None:
        """Stores the tile that `fetch` loaded, from registers to shared memory."""
        for turn in range(self.turns):
            place = buffer.shifted(self._place(turn, thread_id()))
            chunk = self._converted(self.registers[turn, lanes(0, CHUNK_BYTES)])
            perform("store", place.pointer, chunk, align=CHUNK_BYTES)

    def start_copy(self, step: Step, buffer: Tensor) -> None:
        assert self.atom is not None
        target = current().target
        if self.atom.kind != "tile":
            thread = thread_id() if self.atom.kind == "thread" else wave_id() * target.wave_size
            for turn in range(self.turns):
                self.atom(buffer.shifted(self._place(turn, thread)), *self._source(turn, step))
            return
        first, start = cast(wave_id(), int32) * self.share, step.number * self.width
        self.atom(
            buffer.shifted(first * (self.width + self.padding)),
            byte_view(self.feed.source.pointer, first * self.stride).shifted(cast(start, uint32)),
            self.stride,
            self.rows_from_wave,
            where(step.exists, self.width if step.is_whole else self.length - start, 0),
            self.share,
            self.width,
            self.padding,
            _multicast_mask(self.feed.multicast),
        )

    def copy_plainly(self, step: Step, buffer: Tensor) -> None:
        """Copies a tile with plain loads and stores, for a workgroup of one thread."""
        source, count = self.feed.source, CHUNK_BYTES // self.dtype.itemsize

        def copy(number: Any, _: None) -> None:
            row, column = number * count // self.feed.shape[1], number * count % self.feed.shape[1]
            width = where(row < self.rows, source.shape[1], 0)
            line = Tensor(source.unchecked()[row].pointer, Layout((width,), (1,)))
            chunk = line[lanes(step.number * self.feed.shape[1] + column, count)].bitcast(uint8)
            buffer[lanes(number * CHUNK_BYTES, CHUNK_BYTES)] = self._converted(chunk)

        count_up(self.turns, copy)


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
        checked_number("stages", stages, 1, MAX_STAGES)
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
