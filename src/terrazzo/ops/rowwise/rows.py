"""The frame of the operators that stream through the rows of a matrix, a tile at a time.

A *source* is a named tuple whose `row(index)` gives a *row*. A row's `values(start)` is the tile that starts
at that column, with zeros past the end, and its `look_ahead(start)` prefetches what later rows will read.
"""

from typing import Any, NamedTuple

import terrazzo as tz

# Of a tile. The blocks of every scheme divide it, or span the row.
WIDTH = 512
# On a GPU. So few that a tile's reductions stay within a wave or two.
THREADS = 64

# Enough elements for a workgroup to be worth handing to another thread.
_WORKGROUP_ELEMENTS = 1 << 14
_WORKGROUPS_PER_CORE = 8
_LINE_BYTES = 64


@tz.function
def is_cpu() -> bool:
    return tz.target().wave_size == 1


@tz.function
def workgroups_for(units: Any, elements: Any) -> Any:
    """How many workgroups should share `units` pieces of work, which have `elements` in all."""
    if not is_cpu():
        return units
    return min(units, elements // _WORKGROUP_ELEMENTS + 1, _WORKGROUPS_PER_CORE * tz.num_workers())


@tz.function
def my_share(units: Any) -> Any:
    """The first of this workgroup's units, and the one after its last."""
    each, spare = divmod(units, tz.num_programs(0))
    first = tz.program_id(0) * each + min(tz.program_id(0), spare)
    return first, first + each + (tz.program_id(0) < spare)


@tz.function
def prefetch_tile(matrix: tz.Tensor, row: Any, start: Any) -> None:
    """A CPU would otherwise leave memory idle while it computes. The place may lie outside the matrix."""
    if is_cpu():
        for offset in tz.unrolled(0, WIDTH, _LINE_BYTES // matrix.dtype.itemsize):
            tz.prefetch(matrix, (row, start + offset))


class Stored(NamedTuple):
    """A matrix in memory, as a source. `lead` is how far ahead it prefetches, in rows and columns."""

    matrix: tz.Tensor
    lead: tuple[int, int] = (1, 0)
    at: Any = 0

    @tz.function
    def row(self, index: Any) -> "Stored":
        return Stored(self.matrix, self.lead, index)

    @tz.function
    def values(self, start: Any) -> Any:
        return self.matrix[self.at, tz.span(start, WIDTH)]

    @tz.function
    def look_ahead(self, start: Any) -> None:
        prefetch_tile(self.matrix, self.at + self.lead[0], start + self.lead[1])


@tz.kernel
def _store_rows(source: Any, out: tz.Tensor) -> None:
    tz.set_workgroup(THREADS)
    first, last = my_share(out.shape[0])
    for index in range(first, last):
        row = source.row(index)
        for start in range(0, out.shape[1], WIDTH):
            row.look_ahead(start)
            out[index, tz.span(start, WIDTH)] = row.values(start)


@tz.function
def store_rows(source: Any, out: tz.Tensor) -> None:
    """In a program: fills the matrix from the source."""
    rows, columns = out.shape
    _store_rows[workgroups_for(rows, rows * columns)](source, out)
