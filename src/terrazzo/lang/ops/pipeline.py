"""`tz.Pipeline`: its checks and its buffers. A pass lowers it to a target's copies, waits and barriers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import accumulate
from math import prod
from operator import or_
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import DType, bfloat16, int8, int32, int64, uint8
from terrazzo.ir.nodes import Block
from terrazzo.ir.types import INDEX, Type
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.control import check
from terrazzo.lang.core.merging import Record
from terrazzo.lang.core.promotion import cast, check_powers_of_two, checked_tile_shape, coerce, is_constant
from terrazzo.lang.core.values import Value, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import CHUNK_BYTES, CopyAtom
from terrazzo.lang.hardware.banks import WORD_BYTES, Banks
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.hardware.warpgroups import MAX_ROW_BYTES, row_swizzle
from terrazzo.lang.ops.grid import GRID_AXES, program_id
from terrazzo.lang.ops.instructions import checked_number
from terrazzo.lang.ops.maths import cdiv
from terrazzo.lang.ops.memory import allocate_swizzled
from terrazzo.lang.ops.tile_layouts import bits_of, offsets_of, weights_of
from terrazzo.lang.ops.vectors import splat
from terrazzo.lang.ops.views import Access, Tensor, byte_view, retype_pointer
from terrazzo.layout import Layout, Swizzle, row_major

MAX_STAGES = 8
MAX_PADDED_ROW_BYTES, MAX_TILE_COPY_BYTES = 1024, 1 << 15
_MAX_ROWS = 1 << 30
_GROWTHS = (1, 2, 4)
PADDINGS = (0, CHUNK_BYTES, 2 * CHUNK_BYTES)
# Each buffer starts in the first bank, as its swizzle expects.
_ALIGNMENT = 256
_CHUNK_BITS = CHUNK_BYTES.bit_length() - 1
_PLAIN = Swizzle(0, _CHUNK_BITS, 0)

# The bytes that each lane reads, and each lane's address.
_Read = tuple[int, tuple[int, ...]]


def _reads(
    target: Target, layout: Layout, dtype: DType, axis: int, is_uniform: bool = False
) -> tuple[_Read, ...]:
    """A wave's first read of a matrix atom's operand from a tile whose columns are K.

    K may as well be the rows of a feed that moves down, so that gets a transposed read too.
    A target's `operand_load` serves a pipeline that `is_uniform`, with one size of element in all feeds.
    """
    atom = target.matrix_atom({1: int8, 2: bfloat16}.get(dtype.itemsize, dtype))
    (rows, columns), run = (int(mode.size) for mode in layout), CHUNK_BYTES // dtype.itemsize

    def in_runs(own: list[tuple[int, ...]]) -> list[tuple[int, int]]:
        turns = sorted({k for _, k in own})
        return [(line, turns.index(k) * run) for line, k in own]

    a, b = ([int(each[0](lane)) for lane in range(atom.threads)] for each in atom.layouts[:2])
    places = in_runs([divmod(each, atom.shape[2]) for each in a])
    places_in_b = in_runs([divmod(each, atom.shape[1])[::-1] for each in b])
    by_rows = is_uniform and target.operand_load(dtype.itemsize)
    reads = [
        (CHUNK_BYTES, [(lane % 16, lane // 16 * run) for lane in range(atom.threads)] if by_rows else places)
    ]
    reads += [(CHUNK_BYTES, places_in_b)] * (places_in_b != places)  # as DPAS has
    # Transposed, a line is a column, and k is a row.
    lane_weights = [places[bit][1] * columns + places[bit][0] for bit in bits_of(atom.threads)]
    for load in target.matrix_loads if axis == 0 else ():
        if found := load.match(dtype, lane_weights, bits_of(run, columns), bits_of(columns)):
            reads.append((load.run_bytes, [divmod(each, columns) for each in offsets_of(found[0])]))
    return tuple(
        (size, tuple(int(layout(row % rows, column % columns)) * dtype.itemsize for row, column in places))
        for size, places in reads
    )


def _conflicts(banks: Banks, reads: tuple[_Read, ...], place: Callable[[int], int]) -> int:
    return sum(banks.conflicts(dict(enumerate(map(place, each))), size, False) for size, each in reads)


@cache
def _best_swizzle(banks: Banks, reads: tuple[_Read, ...], size: int) -> Swizzle:
    """The swizzle with the fewest conflicts. It keeps chunks in their line, so writes stay conflict-free."""
    line_bits = (banks.count_for_wide_reads * WORD_BYTES).bit_length() - 1
    candidates = (
        Swizzle(bits, base, source - base)
        for bits in range(line_bits - _CHUNK_BITS + 1)
        for base in range(_CHUNK_BITS, line_bits - bits + 1)
        for source in range(base + bits, size.bit_length() - bits)
    )
    return min(candidates, key=lambda each: _conflicts(banks, reads, each), default=_PLAIN)


@cache
def _best_order(banks: Banks, swizzle: Swizzle, growth: int, wave_size: int) -> Swizzle:
    """Deal chunks that grow out to a wave's lanes so that their writes, which leave gaps, conflict least."""
    end = (wave_size * CHUNK_BYTES).bit_length() - 1
    candidates = [_PLAIN] + [
        Swizzle(bits, base, base - to)
        for bits in (1, 2)
        for base in range(_CHUNK_BITS, end)
        for to in range(base + bits, end - bits + 1)
    ]

    def conflicts(order: Swizzle) -> int:
        places = {lane: int(swizzle(order(lane * CHUNK_BYTES) * growth)) for lane in range(wave_size)}
        return banks.conflicts(places, CHUNK_BYTES, True)

    return min(candidates, key=conflicts)


def _best_padding(target: Target, reads: tuple[_Read, ...], width: int) -> int:
    """Bytes to leave after each row of a row-major tile, for copies that cannot swizzle."""

    def conflicts(padding: int) -> int:
        assert target.banks is not None
        return _conflicts(target.banks, reads, lambda address: address + address // width * padding)

    return min(PADDINGS, key=conflicts)


@dataclass(frozen=True, eq=False)
class Feed(Record):
    """An operand of `tz.Pipeline`: tiles of `shape` from the corner of `source`, along `axis`.

    By default they go from left to right, and with `axis=0` downwards. What lies outside the source is zero.
    `layout` is how a tile's row-major memory is read back, if not as `shape`.
    `convert` is a @tz.function from a vector of 16 bytes to another, applied on the way. If it returns 32 or
    64 bytes, they take the place of the 16: the tile that is read back has their dtype, and longer rows.
    `multicast` names an axis of the grid along which a cluster's workgroups all have the same source.
    """

    source: Tensor
    shape: tuple[int, int]
    layout: Layout | None = None
    convert: Any = None
    multicast: int | None = None
    axis: int = 1


def can_feed(source: Tensor, rows: int) -> Any:
    """Whether `source` is aligned for a `tz.Feed` of tiles with this many rows. If not, pad a copy of it.

    Of more than two axes: whether each matrix in the last two is, and no stride is negative.
    """
    if not isinstance(source, Tensor) or source.ndim < 2 or source.pointer.type.space != "global":
        raise CompileError(f"a feed's source should be a matrix in global memory, not {describe(source)}")
    (*outer, stride, step), size = source.modes.stride, source.dtype.itemsize
    if source.modes.depth > 1 or source.access.swizzle or not (is_constant(step) and step == 1):
        return False
    width = source.shape[-1]
    is_whole = reduce(or_, outer, stride | width) & (CHUNK_BYTES // size - 1) == 0
    is_forward = reduce(or_, outer, stride) >= 0
    is_near = is_forward & (stride < int32.max // (2 * rows * size)) & (width < int32.max // (2 * size))
    return is_whole & is_near & source.is_aligned(CHUNK_BYTES)


def check_multicast(axis: int | None) -> None:
    if axis not in (None, *range(GRID_AXES)):
        raise CompileError(f"multicast is {describe(axis)}; it should be None, or an axis of the grid")


def multicast_mask(axis: int | None) -> Any:
    """The mask of the cluster's workgroups along `axis` from this one. They are numbered along x first."""
    sizes = current().function.cluster
    if axis is None or sizes[axis] == 1:
        return 0
    steps = [prod(sizes[:each]) for each in range(GRID_AXES)]
    first = sum(program_id(n) % sizes[n] * steps[n] for n in range(GRID_AXES) if n != axis and sizes[n] > 1)
    return sum(1 << (n * steps[axis]) for n in range(sizes[axis])) << first


def _staged(feed: Feed) -> tuple[DType, int]:
    """The dtype of a feed's tile in shared memory, and how many times its bytes grow on the way."""
    dtype = feed.source.dtype
    if feed.convert is None:
        return dtype, 1
    with current().inside(Block()):
        result = feed.convert(splat(0, CHUNK_BYTES, uint8).bitcast(dtype))
    is_vector = isinstance(result, Value) and result.type.is_vector
    growth = len(result) * result.dtype.bits / (8 * CHUNK_BYTES) if is_vector else 0
    if growth not in _GROWTHS:
        raise CompileError(
            f"convert returns {describe(result)}; it should return a vector of 16 bytes, or of 32 or 64"
        )
    return dtype if growth == 1 else result.dtype, int(growth)


def _check(feed: Feed) -> tuple[DType, int]:
    """Refuse a bad feed, or return what `_staged` says of it."""
    if not isinstance(feed, Feed):
        raise CompileError(f"expected a tz.Feed, not {describe(feed)}")
    shape, layout = checked_tile_shape(feed.shape), feed.layout
    check_powers_of_two(shape, "a feed")
    is_copyable = can_feed(feed.source, shape[0])
    if feed.source.ndim != 2:
        raise CompileError(f"a feed's source should be a matrix, not {describe(feed.source)}")
    if is_copyable is False:
        raise CompileError("a feed's source needs a last stride of 1, and no nested or swizzled layout")
    if len(shape) != 2 or shape[1] * feed.source.dtype.itemsize < CHUNK_BYTES:
        raise CompileError(
            f"a feed's shape is {shape}; it should be (rows, columns), with rows of 16 bytes or more"
        )
    dtype, growth = _staged(feed)
    shape = shape[0], shape[1] * feed.source.dtype.itemsize * growth // dtype.itemsize
    is_matrix = isinstance(layout, Layout) and layout.is_static and layout.rank == 2
    if layout is not None and not (is_matrix and sorted(weights_of(layout)) == bits_of(prod(shape))):
        raise CompileError(
            f"layout {layout} should have two modes, and reach each element of a {shape} tile once"
        )
    check_multicast(feed.multicast)
    if checked_number("axis", feed.axis, 0, 1) == 0:
        rows = feed.source.shape[0]
        check(rows < _MAX_ROWS, ValueError, "a feed moves down ", rows, f" rows; the limit is {_MAX_ROWS:,}")
    check(
        is_copyable,
        ValueError,
        "a feed's rows should start at multiples of 16 bytes and be multiples of 16 bytes long, "
        "and a tile should span under 1 GiB",
    )
    return dtype, growth


class Stage(NamedTuple):
    """A tile's buffer in shared memory: `height` rows of `width` bytes, each followed by `padding`."""

    height: int
    width: int
    padding: int = 0
    # Threads take the chunks in turn. From a chunk's offset in that order: its offset in the row-major
    # tile, by a map that distributes over XOR, and its offset in the buffer.
    source_of: Callable[[Any], Any] = _PLAIN
    place_of: Callable[[Any], Any] = _PLAIN
    # A chunk becomes this many in the buffer. If several, `place_of` takes an offset in the grown tile.
    growth: int = 1

    @property
    def chunks(self) -> int:
        return self.height * self.width // CHUNK_BYTES

    @property
    def size(self) -> int:
        return -(-self.height * (self.width * self.growth + self.padding) // _ALIGNMENT) * _ALIGNMENT


class FeedPlan(NamedTuple):
    """What is known of a feed at compile time."""

    stage: Stage
    rows: int
    axis: int
    convert: Any
    multicast: int | None


class PipelinePlan(NamedTuple):
    """The attribute of a `pipeline` operation."""

    feeds: tuple[FeedPlan, ...]
    atom: CopyAtom | None
    stages: int
    backwards: bool
    may_use_tma: bool = False

    def buffers(self, memory: Value, stage: Any) -> list[Tensor]:
        """Each feed's buffer in one stage, as bytes."""
        *starts, size = accumulate((feed.stage.size for feed in self.feeds), initial=0)
        first = byte_view(memory, cast(stage, int64) * size if isinstance(stage, Value) else stage * size)
        return [first.shifted(start) for start in starts]

    def __repr__(self) -> str:
        feeds = ", ".join(f"{each.rows}x{each.stage.width} bytes along {each.axis}" for each in self.feeds)
        options = " or TMA" * self.may_use_tma + ", backwards" * self.backwards
        return f"({feeds}; {self.stages} stages by {self.atom}{options})"


def _lay_out(
    feed: Feed, dtype: DType, growth: int, atom: CopyAtom | None, is_uniform: bool
) -> tuple[Stage, Layout, Swizzle | None]:
    """Plan a feed's buffer, and the layout and swizzle of the view that reads it."""
    target, rows, width = current().target, feed.shape[0], feed.shape[1] * feed.source.dtype.itemsize
    layout = feed.layout or row_major(rows, width * growth // dtype.itemsize)
    # A tile too small to give every thread or wave a part gets more rows, of zeros.
    if atom is not None and atom.kind == "tile":
        if width > MAX_TILE_COPY_BYTES:
            raise CompileError(f"atom {atom} copies rows of at most {MAX_TILE_COPY_BYTES:,} bytes")
        padding = 0
        if feed.layout is None and width <= MAX_PADDED_ROW_BYTES:
            padding = _best_padding(target, _reads(target, layout, dtype, feed.axis), width)
            layout = Layout(feed.shape, ((width + padding) // dtype.itemsize, 1))
        return Stage(max(rows, target.threads // target.wave_size), width, padding), layout, None
    swizzle = _PLAIN
    is_matrix = is_uniform and dtype.itemsize <= 2 and feed.layout is None and width <= MAX_ROW_BYTES
    if target.warpgroup_atoms and is_matrix:
        swizzle = row_swizzle(width)  # those atoms need it, and it suits the wave's matrix loads too
    elif target.banks is not None:
        swizzle = _best_swizzle(
            target.banks, _reads(target, layout, dtype, feed.axis, is_uniform), rows * width * growth
        )
    in_elements = replace(swizzle, base=swizzle.base - len(bits_of(dtype.itemsize))) if swizzle.bits else None
    height = max(rows, target.threads * CHUNK_BYTES // width)
    if growth == 1:
        return Stage(height, width, 0, swizzle), layout, in_elements
    order = _PLAIN if target.banks is None else _best_order(target.banks, swizzle, growth, target.wave_size)
    return Stage(height, width, 0, order, swizzle, growth), layout, in_elements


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
        may_use_tma, atom = atom is None and current().target.has_tma, _choose_atom(feeds, stages, atom)
        if atom is None or not atom.is_asynchronous:
            stages = min(stages, 2 if atom else 1)
        plans, operands, self._views = [], [], []
        staged = [_check(feed) for feed in feeds]
        is_uniform = len({dtype.itemsize for dtype, _ in staged}) == 1
        for feed, (dtype, growth) in zip(feeds, staged, strict=True):
            stage, layout, swizzle = _lay_out(feed, dtype, growth, atom, is_uniform)
            source = feed.source
            plans.append(FeedPlan(stage, feed.shape[0], feed.axis, feed.convert, feed.multicast))
            operands += [source.pointer, *(coerce(n, INDEX) for n in (*source.shape, source.modes[0].stride))]
            self._views.append((dtype, layout, Access(swizzle)))
        steps = [cdiv(each.source.shape[each.axis], each.shape[each.axis]) for each in feeds if backwards]
        for other in steps[1:]:
            problem = "feeds of ", steps[0], " and ", other, " tiles cannot run backwards"
            check(other == steps[0], ValueError, *problem)
        self._plan = PipelinePlan(tuple(plans), atom, stages, bool(backwards), may_use_tma)
        self._memory = allocate_swizzled(stages * sum(each.stage.size for each in plans), uint8)
        perform("pipeline", self._memory, *operands, plan=self._plan)

    def next(self) -> tuple[Tensor, ...]:
        """Waits for each feed's next tile, and returns views of them that are valid until the next call."""
        buffers = self._plan.buffers(self._memory, emit("pipeline_next", (self._memory,), Type(int32)))
        return tuple(
            Tensor(retype_pointer(buffer.pointer, dtype), layout, 0, access)
            for buffer, (dtype, layout, access) in zip(buffers, self._views, strict=True)
        )
