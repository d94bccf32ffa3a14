"""Copies between global memory and a tile's buffer: by TMA through a tensor map, and of gathered rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import and_, or_
from typing import Any, NamedTuple

from terrazzo.formats.dtypes import DType, int32, int64
from terrazzo.host.abi import MAX_MAP_RANK
from terrazzo.ir.types import INDEX, Type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import check
from terrazzo.lang.core.merging import Record
from terrazzo.lang.core.promotion import cast, checked_tile_shape, coerce, is_constant, scalar_index
from terrazzo.lang.core.values import Tile, Value, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.lang.hardware.warpgroups import GROUP_ROWS, row_swizzle
from terrazzo.lang.ops.grid import barrier, program_id, thread_id
from terrazzo.lang.ops.indices import span
from terrazzo.lang.ops.instructions import MAX_PENDING_GROUPS, checked_number
from terrazzo.lang.ops.maths import clamp
from terrazzo.lang.ops.pipeline import can_feed, check_multicast, multicast_mask
from terrazzo.lang.ops.views import Tensor, byte_view
from terrazzo.lang.warps.buffers import (
    MAX_BOX,
    Buffers,
    buffer_bytes,
    panel_bytes,
    swizzle_bytes,
    swizzled_layout,
)
from terrazzo.lang.warps.mbarriers import Mbarrier, by_one_thread, pointer_of, require_tma

MAX_EXTENT, MAX_STRIDE_BYTES = 1 << 30, 1 << 40


def is_within_limits(extents: Iterable[Any], strides: Iterable[Any], itemsize: int = 1) -> Any:
    """Whether a tensor map can have these sizes and strides."""
    sizes_fit = ((each >= 0) & (each <= MAX_EXTENT) for each in extents)
    strides_fit = ((each >= 0) & (each < MAX_STRIDE_BYTES // itemsize) for each in strides)
    return reduce(and_, [*sizes_fit, *strides_fit])


def can_map(source: Tensor) -> Any:
    """Whether a matrix, or a stack of them, suits a `tz.TensorMap`'s loads and stores, and a `tz.RowGather`.

    That is `tz.can_feed`, within a map's limits. If the last stride is not known to be 1, the result is the
    constant False, so that a branch which maps the source is not compiled.
    """
    is_aligned = can_feed(source, 1)
    if is_aligned is False or source.ndim > MAX_MAP_RANK:
        return False
    return is_aligned & is_within_limits(source.shape, source.modes.stride[:-2], source.dtype.itemsize)


class Box(NamedTuple):
    """What one TMA instruction copies."""

    rows: int
    columns: int
    swizzle: int


def _checked_shape(shape: Any, dtype: DType, swizzled: bool = True) -> tuple[int, ...]:
    swizzled_layout(shape, dtype, swizzled)
    sizes = checked_tile_shape(shape)
    if sizes[-1] * dtype.itemsize % CHUNK_BYTES or (len(sizes) == 1 and sizes[0] > MAX_BOX):
        raise CompileError(
            f"the tile's shape is {sizes}; its rows should be a multiple of {CHUNK_BYTES} bytes long, "
            f"and a tile of one axis should have at most {MAX_BOX} elements"
        )
    return sizes


@dataclass(frozen=True, eq=False)
class TensorMap(Record):
    """Tiles of `shape` in the last axes of `source`, which TMA copies to and from shared memory.

    The program builds the map, so the source may depend on the kernel's arguments alone. It has up to five
    axes and a last stride of 1, and its rows start at multiples of 16 bytes, as do its tiles.
    `multicast` names an axis of the grid along which a cluster's workgroups all load the same tiles.
    Unless `swizzled`, a buffer holds plain panels of up to 256 columns, as suits preshuffled data.
    """

    source: Tensor
    shape: tuple[int, ...]
    multicast: int | None = None
    swizzled: bool = True

    def check(self) -> tuple[int, ...]:
        """Refuses a map that TMA cannot have, and returns the tile's shape."""
        require_tma("a tz.TensorMap")
        source = self.source
        if not isinstance(source, Tensor) or source.pointer.type.space != "global":
            raise CompileError(f"a tensor map's source should be in global memory, not {describe(source)}")
        if not isinstance(self.swizzled, bool):
            raise CompileError(f"swizzled is {describe(self.swizzled)}; it should be a constant bool")
        shape = _checked_shape(self.shape, source.dtype, self.swizzled)
        if not len(shape) <= source.ndim <= MAX_MAP_RANK:
            raise CompileError(
                f"a tensor map's source has {source.ndim} axes; it should have {len(shape)} to {MAX_MAP_RANK}"
            )
        step = source.modes.stride[-1]
        if source.modes.depth > 1 or source.access.swizzle or not (is_constant(step) and step == 1):
            raise CompileError(
                "a tensor map's source needs a last stride of 1, and no nested or swizzled layout"
            )
        check_multicast(self.multicast)
        return shape

    @property
    def sharers(self) -> int:
        """How many workgroups receive each tile."""
        if self.multicast is None or not current().target.tma_multicasts:
            return 1
        return current().function.cluster[self.multicast]

    def _box(self, parts: int) -> Box:
        shape, dtype = self.check(), self.source.dtype
        rows = prod(shape[:-1])
        while rows > parts * MAX_BOX:
            parts *= 2
        if parts > 1 and rows % (parts * GROUP_ROWS):
            raise CompileError(
                f"a tile of {rows} rows is copied in {parts} parts, so it should have a multiple of "
                f"{parts * GROUP_ROWS}"
            )
        columns = panel_bytes(shape, dtype, self.swizzled) // dtype.itemsize
        return Box(rows // parts, columns, swizzle_bytes(shape, dtype, self.swizzled))

    def _boxes(self, buffer: Tensor, at: Any, parts: int = 1, part: Any = 0) -> Iterator[tuple[Value, ...]]:
        """Yield the (map, place, coordinates...) of each instruction that copies one part of the rows."""
        box, shape, source = self._box(parts), self.check(), self.source
        memory, rows, size = (
            buffer_bytes(buffer, shape, source.dtype, self.swizzled),
            prod(shape[:-1]),
            source.dtype.itemsize,
        )
        corner = list(at) if isinstance(at, tuple | list) else [at]
        if len(corner) != source.ndim:
            raise CompileError(f"the corner has {len(corner)} indices; the source has {source.ndim} axes")
        corner = [clamp(scalar_index(each, "an index"), -MAX_EXTENT, MAX_EXTENT) for each in corner]
        # No map can be empty. The program gives an empty source's one element, which no tile then reaches.
        corner[0] = where(reduce(or_, (extent == 0 for extent in source.shape)), CHUNK_BYTES, corner[0])
        geometry = [coerce(each, INDEX) for each in (*source.shape, *source.modes.stride[:-1])]
        handle = emit("tensor_map", (source.pointer, *geometry), source.pointer.type, box=box)
        for column in range(0, shape[-1], box.columns):
            for first in range(0, rows // parts, box.rows):
                row = part * (rows // parts) + first
                steps = [0] * source.ndim + [row, column]
                indices = (a + b for a, b in zip(corner, steps[-source.ndim :], strict=True))
                place = memory.shifted((column * rows + row * box.columns) * size).pointer
                yield handle, place, *(coerce(cast(each, int32), Type(int32)) for each in indices)

    def load(self, buffer: Tensor, at: tuple[Any, ...], barrier: Mbarrier) -> None:
        """Starts to copy the tile whose corner is `at` into a buffer, with zeros outside the source.

        The barrier's phase stays open until it has landed. Call this before you arrive there.
        """
        size, parts = prod(self.check()) * self.source.dtype.itemsize, self.sharers
        axis = self.multicast if parts > 1 else None
        part = 0 if axis is None else program_id(axis) % parts
        boxes, word = list(self._boxes(buffer, at, parts, part)), pointer_of(barrier)
        mask = coerce(cast(multicast_mask(axis), int32), Type(int32))

        def issue() -> None:
            perform("mbarrier_expect", word, bytes=size)
            for handle, place, *indices in boxes:
                perform("tma_load", handle, place, word, mask, *indices, is_multicast=parts > 1)

        by_one_thread(issue)

    def store(self, at: tuple[Any, ...], value: Tile | Tensor) -> None:
        """Starts to copy a tile, or a buffer, to the corner `at`, which is not negative. Edges are clipped.

        The whole workgroup or role calls this. Only later kernels see the result. A tile goes through a
        buffer of this call's own; before you write to your own buffer again, call `tz.await_stores`.
        """
        shape, buffer = self.check(), value
        if not isinstance(buffer, Tensor):
            buffer = Buffers(shape, self.source.dtype, 1, self.swizzled)[0]
            await_stores()
            buffer[tuple(span(0, size) for size in shape)] = value
        boxes = list(self._boxes(buffer, at))
        perform("proxy_fence")
        barrier(memory="shared")

        def issue() -> None:
            for operands in boxes:
                perform("tma_store", *operands)
            perform("commit_stores")

        by_one_thread(issue)


def await_stores(pending: int = 0) -> None:
    """Waits until all but the last `pending` of `TensorMap.store`'s calls have read their buffers.

    It includes a barrier, so the whole workgroup or role calls it.
    """
    require_tma("tz.await_stores")
    perform("await_stores", pending=checked_number("pending", pending, 0, MAX_PENDING_GROUPS))
    barrier(memory="shared")


def _index_of(indices: Any, row: Any) -> Any:
    if isinstance(indices, Tensor) and indices.ndim == 1 and indices.dtype.is_integer:
        return where(row < indices.shape[0], cast(indices.load(row, mask=row < indices.shape[0]), int64), -1)
    if not getattr(indices, "traceable", False):
        raise CompileError(
            f"indices is {describe(indices)}; it should be a 1-D view of integers, or a @tz.function"
        )
    return scalar_index(indices(row), "a row's index")


class RowGather:
    """Tiles of `shape` whose rows are those of `source` that `indices` names, copied by all the threads.

    `indices` is a view of integers, or a @tz.function of a row's number in the tile, and is read once, here.
    A source of more than two axes, such as a paged cache, takes a tuple of them: one for each but the last.
    Rows past their end are zeros, as is all that lies outside the source, whose rows are aligned as a feed's.
    """

    def __init__(self, source: Tensor, shape: tuple[int, int], indices: Any) -> None:
        require_tma("a tz.RowGather")
        indices = indices if isinstance(indices, tuple) else (indices,)
        if not (isinstance(source, Tensor) and source.ndim == len(indices) + 1 > 1):
            raise CompileError(f"{len(indices)} indices cannot name the rows of {describe(source)}")
        check(can_feed(source, 1), ValueError, "gathered rows should be aligned as tz.can_feed says")
        size = source.dtype.itemsize
        self._shape, self._dtype = _checked_shape(shape, source.dtype), source.dtype
        if len(self._shape) != 2:
            raise CompileError(f"a tz.RowGather's shape is {self._shape}; it should be (rows, columns)")
        rows, self._width = self._shape[0], panel_bytes(self._shape, source.dtype)
        step = current().target.threads * CHUNK_BYTES // self._width
        if rows % step:
            raise CompileError(
                f"{current().target.threads} threads gather {step} rows at a time, so the tile should have a "
                f"multiple of that, not {rows}"
            )
        self._own = cast(thread_id(), int32) * CHUNK_BYTES
        self._rows = []
        for first in range(0, rows, step):
            row = cast(self._own // self._width + first, int64)
            found = [_index_of(each, row) for each in indices]
            is_inside = reduce(and_, ((i >= 0) & (i < n) for i, n in zip(found, source.shape, strict=False)))
            start = byte_view(source.address(where(is_inside, source.modes(*found, 0), 0)))
            self._rows.append((first, start, where(is_inside, source.shape[-1] * size, 0)))

    def load(self, buffer: Tensor, column: Any, barrier: Mbarrier) -> None:
        """Starts to copy the rows from `column` on, which is at a multiple of 16 bytes, into a buffer.

        The barrier's phase stays open until they have landed. Call this before you arrive there.
        """
        (rows, columns), width, size = self._shape, self._width, self._dtype.itemsize
        memory, period = buffer_bytes(buffer, self._shape, self._dtype), width * GROUP_ROWS
        atom = next(each for each in current().target.copy_atoms if each.kind == "thread")
        swizzle = row_swizzle(swizzle_bytes(self._shape, self._dtype))
        left = clamp(scalar_index(column, "column"), -MAX_EXTENT // size, MAX_EXTENT // size) * size
        offset = cast(left, int32) + self._own % width
        for first, start, bound in self._rows:
            whole, rest = divmod(first * width, period)
            place = memory.shifted(cast(swizzle(self._own + rest), int64)).shifted(whole * period)
            for panel in range(0, columns * size, width):
                atom(place.shifted(panel * rows), start, offset + panel, cast(bound, int32))
        perform("mbarrier_track", pointer_of(barrier))
