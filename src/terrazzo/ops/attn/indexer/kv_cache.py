"""The indexer's key caches, contiguous or paged. A *block* is the queries of one workgroup."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import terrazzo as tz
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE, BlockTableKV, locate_in_pages

# The queries in a block, unless it is one sequence.
BLOCK_M = 32


class Ranges(NamedTuple):
    """Row m sees `starts[m] <= key < ends[m]`. Either tensor may be None."""

    starts: tz.Tensor | None
    ends: tz.Tensor | None

    @tz.function
    def of(self, row: tz.Index, keys: tz.Index) -> list[tz.Index]:
        """A row's start and end, clamped to the keys that exist."""
        return [
            default if bounds is None else tz.clamp(bounds.unchecked()[row].to(tz.int64), 0, keys)
            for bounds, default in ((self.starts, 0), (self.ends, keys))
        ]


class ContiguousKeys(NamedTuple):
    """One key matrix for all queries, each of which sees a range of it."""

    keys: tz.Tensor
    scales: tz.Tensor
    ranges: Ranges

    @tz.function
    def queries_of(self, q: tz.Tensor, block: tz.Index) -> tuple[tz.Tensor, tz.Index]:
        """A block's queries, and the output row of the first."""
        return q[block * BLOCK_M : (block + 1) * BLOCK_M], block * BLOCK_M

    @tz.function
    def range_of(self, block: tz.Index, query: tz.Index, queries: tz.Index) -> Sequence[tz.Index]:
        return self.ranges.of(block * BLOCK_M + query, self.keys.shape[0])

    @tz.function
    def sequence_of(self, block: tz.Index, query: tz.Index) -> tz.Index:
        return 0

    @tz.function
    def locate(self, sequence: tz.Index, key: tz.Index) -> tuple[tz.Index, ...]:
        """A key's index into `keys` and `scales`, which starts with NO_PAGE if there is no such key."""
        return (key if key < self.keys.shape[0] else NO_PAGE,)


class PagedKeys(NamedTuple):
    """Pages of keys, with a block table. Each sequence is one block, whose queries are its last tokens."""

    keys: tz.Tensor
    scales: tz.Tensor
    table: tz.Tensor
    lengths: tz.Tensor

    @tz.function
    def queries_of(self, q: tz.Tensor, block: tz.Index) -> tuple[tz.Tensor, tz.Index]:
        return q[block], block * q.shape[1]

    @tz.function
    def _length(self, block: tz.Index) -> tz.Index:
        capacity = self.table.shape[1] * self.keys.shape[1]
        return tz.clamp(self.lengths.unchecked()[block].to(tz.int64), 0, capacity)

    @tz.function
    def range_of(self, block: tz.Index, query: tz.Index, queries: tz.Index) -> Sequence[tz.Index]:
        return 0, self._length(block) - (queries - 1 - query)

    @tz.function
    def sequence_of(self, block: tz.Index, query: tz.Index) -> tz.Index:
        return block

    @tz.function
    def locate(self, sequence: tz.Index, key: tz.Index) -> tuple[tz.Index, ...]:
        if key >= self._length(sequence):
            return NO_PAGE, 0
        return locate_in_pages(self.table.unchecked()[sequence], key, self.keys, self.keys.shape[1])

    @tz.function
    def check(self, columns: tz.Index) -> None:
        pages, size, _ = self.keys.shape
        limit = min(columns, self.table.shape[1] * size)
        for block in range(self.table.shape[0]):
            length = self.lengths[block]
            tz.require(
                0 <= length <= limit,
                f"context_lens[{block}] is {length}; it should be from 0 to {limit}, "
                "to fit block_table and out",
            )
            for entry in range(tz.cdiv(length, max(size, 1))):
                page = self.table[block, entry]
                tz.require(
                    page < pages, f"block_table[{block}, {entry}] is {page}, but keys has {pages} pages"
                )


class BatchKeys(NamedTuple):
    """Unscaled keys for the tokens of a flat batch, of which k are to be chosen."""

    keys: tz.Tensor
    scales: None
    cache: BlockTableKV
    k: int

    @tz.function
    def queries_of(self, q: tz.Tensor, block: tz.Index) -> tuple[tz.Tensor, tz.Index]:
        return q[block * BLOCK_M : (block + 1) * BLOCK_M], block * BLOCK_M

    @tz.function
    def range_of(self, block: tz.Index, query: tz.Index, queries: tz.Index) -> Sequence[tz.Index]:
        """A token with no more than k keys takes them all, so it scores none."""
        length = self.cache.keys_of(block * BLOCK_M + query).length
        return 0, length if length > self.k else 0

    @tz.function
    def sequence_of(self, block: tz.Index, query: tz.Index) -> tz.Index:
        return self.cache.sequence_of(block * BLOCK_M + query)

    @tz.function
    def locate(self, sequence: tz.Index, key: tz.Index) -> tuple[tz.Index, ...]:
        if key >= self.cache.capacity():
            return NO_PAGE, 0
        return locate_in_pages(self.cache.table.unchecked()[sequence], key, self.keys, self.keys.shape[1])


KeyCache: TypeAlias = ContiguousKeys | PagedKeys | BatchKeys
