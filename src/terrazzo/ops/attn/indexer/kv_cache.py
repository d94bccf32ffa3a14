"""The indexer's key caches, contiguous or paged. A *block* is the queries of one workgroup."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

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


# A tile of keys, their scales, and whether each exists.
KeyTile: TypeAlias = tuple[tz.Tile, tz.Tile, tz.Tile | bool]


@tz.function
def _locate_tile(keys: tz.Tensor, table: tz.Tensor, positions: tz.Tile) -> tuple[tz.Tile, tz.Tile, tz.Tile]:
    """The pages and slots of positions that the table covers, and whether each page is in the pool."""
    size = tz.clamp(keys.shape[1], 1, tz.uint32.max).to(tz.uint32)
    entries, slots = [each.to(tz.int64) for each in divmod(positions, size)]
    pages = table[entries].to(tz.int64)
    exists = (pages >= 0) & (pages < keys.shape[0])
    return tz.where(exists, pages, 0), slots, exists


@tz.function
def _load_pages(
    keys: tz.Tensor, scales: tz.Tensor | None, table: tz.Tensor, n: tz.Span, end: Any, width: int
) -> KeyTile:
    """Load from a pool that is not empty. The mask has its own lookup, since the loads run ahead of it."""
    positions, columns = tz.minimum(n.to(tz.uint32), (end - 1).to(tz.uint32)), tz.span(0, width)
    (pages, slots, _), (between, within, step) = _locate_tile(keys, table, positions), keys.layout.stride
    # Offsets that are sums of strides show the compiler that rows are aligned.
    lowest = min((keys.shape[0] - 1) * between, 0) + min((keys.shape[1] - 1) * within, 0)
    rows = tz.Tensor(keys.address(lowest), tz.Layout((tz.int64.max, keys.shape[2]), (1, step)))
    tile = rows[pages * between + slots * within - lowest, columns]
    factors = tz.full(len(n), 1.0, tz.float32) if scales is None else scales[pages, slots]
    return tile, factors, _locate_tile(keys, table, positions)[2]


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

    @tz.function
    def load_tile(self, sequence: tz.Index, n: tz.Span, end: tz.Index, width: int) -> KeyTile:
        """Load a sequence's keys. Those from `end` on may be anything."""
        return self.keys[n, tz.span(0, width)], self.scales[n], True

    @tz.function
    def is_shared(self) -> bool:
        """Whether many queries are sure to have the same keys."""
        return True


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
    def load_tile(self, sequence: tz.Index, n: tz.Span, end: tz.Index, width: int) -> KeyTile:
        return _load_pages(self.keys, self.scales, self.table.unchecked()[sequence], n, end, width)

    @tz.function
    def is_shared(self) -> bool:
        return False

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

    @tz.function
    def load_tile(self, sequence: tz.Index, n: tz.Span, end: tz.Index, width: int) -> KeyTile:
        return _load_pages(self.keys, None, self.cache.table.unchecked()[sequence], n, end, width)

    @tz.function
    def is_shared(self) -> bool:
        return False


KeyCache: TypeAlias = ContiguousKeys | PagedKeys | BatchKeys
