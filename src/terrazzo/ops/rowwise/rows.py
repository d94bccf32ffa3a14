"""The frame of the operators that run along the rows of a matrix, a tile at a time.

Such an operator is a `RowSource`, which computes values. A consumer, such as `store_rows` or a quantiser,
runs the loops, so any source fuses with any consumer.
"""

from typing import Any, NamedTuple, Protocol

import terrazzo as tz
from terrazzo.ops.packing import CACHE_LINE

# The width of a CPU's tile, and the least of a GPU's. The blocks of every scheme divide it, or span the row.
WIDTH = 512
# The threads of a GPU workgroup: so few that a tile's reductions stay within a wave or two.
THREADS = 64
# A thread's share of a GPU's tile: two loads of 16-bit floats in flight.
_THREAD_VALUES = 16
# The workgroups that a GPU chooses from, by the length of a row: for one of its tiles, and for all of it.
_TILE_THREADS, _ROW_THREADS = (64, 128), (64, 128, 256, 512)
MAX_GRID_Y = 65535

# Enough elements for a workgroup to be worth handing to another thread.
_WORKGROUP_ELEMENTS = 1 << 14
_WORKGROUPS_PER_CORE = 8


class Row(Protocol):
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        """The `width` values from column `start` on, with zeros past the row's end."""

    def look_ahead(self, start: tz.Index) -> None:
        """Prefetch what later rows will read from this column on."""


class RowSource(Protocol):
    """A named tuple of tensors, which computes the rows of a matrix on demand."""

    def row(self, index: tz.Index, /) -> Row: ...


@tz.function
def tile_width(is_narrow: bool = False) -> int:
    """In a kernel: the width of its tiles. A CPU keeps a narrow one in registers, and no block limits it."""
    if tz.target().is_gpu:
        return tz.target().threads * _THREAD_VALUES
    return tz.target().vector_bytes if is_narrow else WIDTH


@tz.function
def workgroups_for(units: tz.Index, elements: tz.Index) -> tz.Index:
    """How many workgroups should share `units` pieces of work, which have `elements` in all."""
    if tz.target().is_gpu:
        return units
    return min(units, elements // _WORKGROUP_ELEMENTS + 1, _WORKGROUPS_PER_CORE * tz.num_workers())


@tz.function
def my_share(units: tz.Index) -> tuple[tz.Index, tz.Index]:
    """Split `units` over the grid that `workgroups_for` chose, and return this workgroup's (start, stop)."""
    if tz.target().is_gpu:
        return tz.program_id(0), tz.program_id(0) + 1
    each, spare = divmod(units, tz.num_programs(0))
    first = tz.program_id(0) * each + min(tz.program_id(0), spare)
    return first, first + each + (tz.program_id(0) < spare)


@tz.function
def my_columns(width: int) -> tuple[tz.Index, tz.Index]:
    """Where this workgroup's first tile of a row starts, and the step to its next."""
    return (tz.program_id(1) * width, tz.num_programs(1) * width) if tz.target().is_gpu else (0, width)


@tz.function
def launch_on_rows(
    kernel: Any, shape: tuple[tz.Index, ...], *arguments: Any, whole_rows: bool = False
) -> None:
    """In a program: launch a kernel over a matrix. Its last parameter is the size of its workgroups.

    On a GPU a workgroup takes one tile; or with `whole_rows` a row, which mostly fits one tile.
    """
    rows, columns = shape
    if not tz.target().is_gpu:
        kernel[workgroups_for(rows, rows * columns)](*arguments, THREADS)
        return
    choices = _ROW_THREADS if whole_rows else _TILE_THREADS
    for threads in choices:
        if threads == choices[-1] or columns <= threads * _THREAD_VALUES:
            across = 1 if whole_rows else min(max(tz.cdiv(columns, threads * _THREAD_VALUES), 1), MAX_GRID_Y)
            kernel[rows, across](*arguments, threads)
            return


@tz.function
def prefetch_tile(matrix: tz.Tensor, row: tz.Index, start: tz.Index, width: int = WIDTH) -> None:
    """Prefetch one tile of a row, which may lie outside the matrix. Only a CPU needs it."""
    if not tz.target().is_gpu:
        for offset in tz.unrolled(0, width, CACHE_LINE // matrix.dtype.itemsize):
            tz.prefetch(matrix, (row, start + offset))


class Stored(NamedTuple):
    """A matrix in memory, as a `RowSource`. `lead` is how far ahead it prefetches, in rows and columns."""

    matrix: tz.Tensor
    lead: tuple[int, int] = (1, 0)
    at: tz.Index = 0

    @tz.function
    def row(self, index: tz.Index) -> "Stored":
        return Stored(self.matrix, self.lead, index)

    @tz.function
    def values(self, start: tz.Index, width: int) -> tz.Tile:
        return self.matrix[self.at, tz.span(start, width)]

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        prefetch_tile(self.matrix, self.at + self.lead[0], start + self.lead[1])


@tz.kernel
def _store_rows(source: RowSource, out: tz.Tensor, is_narrow: tz.Const[bool], threads: tz.Const[int]) -> None:
    tz.set_workgroup(threads)
    (first, last), width = my_share(out.shape[0]), tile_width(is_narrow)
    left, step = my_columns(width)
    for index in range(first, last):
        row = source.row(index)
        for start in range(left, out.shape[1], step):
            if not is_narrow:
                row.look_ahead(start)
            out[index, tz.span(start, width)] = row.values(start, width)


@tz.function
def store_rows(
    source: RowSource, out: tz.Tensor, *, is_narrow: bool = False, whole_rows: bool = False
) -> None:
    """In a program: fill `out` with the rows of `source`.

    With `is_narrow` the source is not asked to look ahead. `whole_rows` suits one whose `row` reads the row.
    """
    launch_on_rows(_store_rows, out.shape, source, out, is_narrow, whole_rows=whole_rows)
