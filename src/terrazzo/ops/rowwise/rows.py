"""The frame of the operators that run along the rows of a matrix, a tile at a time.

Such an operator is a `RowSource`, which computes values. A consumer, such as `store_rows` or a quantiser,
runs the loops, so any source fuses with any consumer.
"""

from typing import NamedTuple, Protocol

import terrazzo as tz
from terrazzo.ops.packing import CACHE_LINE

# The width of a tile. The blocks of every scheme divide it, or span the row.
WIDTH = 512
# The threads of a GPU workgroup: so few that a tile's reductions stay within a wave or two.
THREADS = 64

# Enough elements for a workgroup to be worth handing to another thread.
_WORKGROUP_ELEMENTS = 1 << 14
_WORKGROUPS_PER_CORE = 8


class Row(Protocol):
    def values(self, start: tz.Index) -> tz.Tile:
        """The WIDTH values from column `start` on, with zeros past the row's end."""

    def look_ahead(self, start: tz.Index) -> None:
        """Prefetch what later rows will read from this column on."""


class RowSource(Protocol):
    """A named tuple of tensors, which computes the rows of a matrix on demand."""

    def row(self, index: tz.Index, /) -> Row: ...


@tz.function
def narrow_width() -> int:
    """A tile that a CPU keeps in registers, and of which rows are mostly multiples. No block limits it."""
    return WIDTH if tz.target().is_gpu else tz.target().vector_bytes


@tz.function
def workgroups_for(units: tz.Index, elements: tz.Index) -> tz.Index:
    """How many workgroups should share `units` pieces of work, which have `elements` in all."""
    if tz.target().is_gpu:
        return units
    return min(units, elements // _WORKGROUP_ELEMENTS + 1, _WORKGROUPS_PER_CORE * tz.num_workers())


@tz.function
def my_share(units: tz.Index) -> tuple[tz.Index, tz.Index]:
    """Split `units` evenly over the grid, and return this workgroup's range as (start, stop)."""
    each, spare = divmod(units, tz.num_programs(0))
    first = tz.program_id(0) * each + min(tz.program_id(0), spare)
    return first, first + each + (tz.program_id(0) < spare)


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
    def values(self, start: tz.Index, width: int = WIDTH) -> tz.Tile:
        return self.matrix[self.at, tz.span(start, width)]

    @tz.function
    def look_ahead(self, start: tz.Index) -> None:
        prefetch_tile(self.matrix, self.at + self.lead[0], start + self.lead[1])


@tz.kernel
def _store_rows(source: RowSource, out: tz.Tensor, width: tz.Const[int]) -> None:
    tz.set_workgroup(THREADS)
    first, last = my_share(out.shape[0])
    for index in range(first, last):
        row = source.row(index)
        for start in range(0, out.shape[1], width):
            if width == WIDTH:
                row.look_ahead(start)
                out[index, tz.span(start, WIDTH)] = row.values(start)
            else:
                out[index, tz.span(start, width)] = row.values(start, width)  # type: ignore[call-arg]


@tz.function
def store_rows(source: RowSource, out: tz.Tensor, width: int = WIDTH) -> None:
    """In a program: fill `out` with the rows of `source`.

    A source may take `narrow_width()` as a second argument of `values`. It is then not asked to look ahead.
    """
    rows, columns = out.shape
    _store_rows[workgroups_for(rows, rows * columns)](source, out, width)
