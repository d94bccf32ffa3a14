"""Which keys each query sees, and where they lie. A *run* is some queries that share their keys."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.mla.sources import NOWHERE

# In a run, where all queries share their keys.
RUN_QUERIES = 32


class Ranges(NamedTuple):
    """Row m sees `starts[m] <= key < ends[m]`. Either tensor may be None."""

    starts: Any
    ends: Any

    @tz.function
    def of(self, row: Any, keys: Any) -> Any:
        """Cut to the keys that exist."""
        return [
            default if bounds is None else tz.clamp(bounds.unchecked()[row].to(tz.int64), 0, keys)
            for bounds, default in ((self.starts, 0), (self.ends, keys))
        ]


class PlainKeys(NamedTuple):
    """All queries share the keys, and each sees a range of them."""

    keys: tz.Tensor
    scales: tz.Tensor
    ranges: Ranges

    @tz.function
    def queries_of(self, q: tz.Tensor, run: Any) -> Any:
        """The run's queries, and the row of the first."""
        return q[run * RUN_QUERIES : (run + 1) * RUN_QUERIES], run * RUN_QUERIES

    @tz.function
    def range_of(self, run: Any, query: Any, queries: Any) -> Any:
        return self.ranges.of(run * RUN_QUERIES + query, self.keys.shape[0])

    @tz.function
    def locate(self, run: Any, key: Any) -> Any:
        """The key's index into `keys` and `scales`. Its first part is NOWHERE if there is no such key."""
        return (key if key < self.keys.shape[0] else NOWHERE,)


class PagedKeys(NamedTuple):
    """Each sequence has its own pages. Its queries are its last tokens."""

    keys: tz.Tensor
    scales: tz.Tensor
    table: tz.Tensor
    lengths: tz.Tensor

    @tz.function
    def queries_of(self, q: tz.Tensor, run: Any) -> Any:
        return q[run], run * q.shape[1]

    @tz.function
    def _length(self, run: Any) -> Any:
        capacity = self.table.shape[1] * self.keys.shape[1]
        return tz.clamp(self.lengths.unchecked()[run].to(tz.int64), 0, capacity)

    @tz.function
    def range_of(self, run: Any, query: Any, queries: Any) -> Any:
        return 0, self._length(run) - (queries - 1 - query)

    @tz.function
    def locate(self, run: Any, key: Any) -> Any:
        number, slot = divmod(key, max(self.keys.shape[1], 1))
        page = self.table.unchecked()[run, number].to(tz.int64) if key < self._length(run) else NOWHERE
        return page if 0 <= page < self.keys.shape[0] else NOWHERE, slot

    @tz.function
    def check(self, columns: Any) -> None:
        pages, size, _ = self.keys.shape
        most = min(columns, self.table.shape[1] * size)
        for run in range(self.table.shape[0]):
            length = self.lengths[run]
            tz.require(
                0 <= length <= most,
                f"context_lens[{run}] is {length}; it should be from 0 to {most}, to fit block_table and out",
            )
            for number in range(tz.cdiv(length, max(size, 1))):
                page = self.table[run, number]
                tz.require(
                    page < pages, f"block_table[{run}, {number}] is {page}, but keys has {pages} pages"
                )
