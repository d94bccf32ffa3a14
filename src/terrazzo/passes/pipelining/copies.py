"""A workgroup's copy of one tile from global to shared memory, by any of a chip's copy atoms."""

from __future__ import annotations

from operator import xor
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import int32
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.promotion import cast
from terrazzo.lang.hardware.atoms import CHUNK_BYTES, CopyAtom
from terrazzo.lang.ops.grid import thread_id, wave_id
from terrazzo.lang.ops.pipeline import Stage
from terrazzo.lang.ops.views import Tensor

# An offset that no bound admits, and that stays so when hardware adds a chunk's length to it.
_OUTSIDE = int32.min


class Source(NamedTuple):
    """A tile in global memory. Sizes are in bytes, and what lies past them is copied as zeros."""

    start: Tensor  # a view of bytes
    stride: Any  # an int64, or a uint32 if the whole tile lies within 2 GiB
    rows: Any  # None if the bound masks them
    width: Any = None  # None if no row ends inside the tile
    # No chunk at this offset or past it is read. That masks for free, but a "tile" atom ignores it.
    bound: Any = int32.max
    multicast: Any = 0


def _turns(stage: Stage) -> range:
    return range(0, stage.chunks * CHUNK_BYTES, current().target.threads * CHUNK_BYTES)


def chunk_places(stage: Stage, thread: Any) -> list[Any]:
    """Trace the byte offsets in the buffer of the 16-byte chunks that a thread writes."""
    if stage.growth > 1:
        first = stage.source_of(thread * CHUNK_BYTES) * stage.growth
        pieces = [stage.place_of(first + piece * CHUNK_BYTES) for piece in range(stage.growth)]
        starts = [turn * stage.growth for turn in _turns(stage)]
        return [(piece ^ (stage.place_of(start) ^ start)) + start for start in starts for piece in pieces]
    own = stage.place_of(thread * CHUNK_BYTES)
    return [own + stage.place_of(turn) for turn in _turns(stage)]


def chunk_operands(stage: Stage, source: Source) -> list[tuple[Tensor, Any, Any]]:
    """Trace an atom's (source, offset, bound) for each of this thread's chunks.

    Direct copies fill the buffer in order, so it is the source that is permuted.
    """
    operands, own = [], divmod(stage.source_of(cast(thread_id(), int32) * CHUNK_BYTES), stage.width)
    for turn in map(stage.source_of, _turns(stage)):
        row, column = map(xor, own, divmod(turn, stage.width))
        offset = row * cast(source.stride, int32) + column
        if source.rows is not None:
            offset = where(row < source.rows, offset, _OUTSIDE)
        if source.width is not None:
            offset = where(column < source.width, offset, _OUTSIDE)
        operands.append((source.start, offset, source.bound))
    return operands


def start_copy(atom: CopyAtom, stage: Stage, buffer: Tensor, source: Source) -> None:
    """Trace this thread's part of an asynchronous copy into `buffer`, a view of bytes."""
    target = current().target
    if atom.kind != "tile":
        places = chunk_places(stage, thread_id() if atom.kind == "thread" else wave_id() * target.wave_size)
        for place, operands in zip(places, chunk_operands(stage, source), strict=True):
            atom(buffer.shifted(place), *operands)
        return
    share = stage.height * target.wave_size // target.threads
    first = cast(wave_id(), int32) * share
    atom(
        buffer.shifted(first * (stage.width + stage.padding)),
        source.start.shifted(cast(first, source.stride.dtype) * source.stride),
        source.stride,
        source.rows - first,
        stage.width if source.width is None else source.width,
        share,
        stage.width,
        stage.padding,
        source.multicast,
    )
