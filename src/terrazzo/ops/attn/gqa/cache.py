"""The KV cache of grouped-query attention, dense or paged: its tiles, its checks, and writing to it."""

from dataclasses import dataclass
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.rowwise.heads import copy_heads, locate_slot
from terrazzo.ops.rowwise.rows import THREADS, my_share, workgroups_for

_COLUMNS = 64
MAX_WIDTH = 256


@tz.function
def tile_width(width: int, least: int = 32) -> int:
    """The first power of two, from `least`, that holds `width` columns."""
    return least if least >= width else tile_width(width, 2 * least)


@tz.function
def gather_heads(matrix: tz.Tensor, rows: tz.Tile, width: int) -> tz.Tile:
    """Load the given rows, which all exist, as a tile. Only a head dimension below the tile's needs masks."""
    return (matrix.unchecked() if width == tile_width(width) else matrix)[rows, tz.span(0, tile_width(width))]


@dataclass(frozen=True)
class Geometry:
    """Compile-time sizes: query heads for each KV head, tokens in a page, and K's and V's head dimensions."""

    group: int
    page_size: int
    widths: tuple[int, int]


class KVCache(NamedTuple):
    """K and V as [B, S, KV heads, D], or, with a page table, as [slots, KV heads, D]."""

    k: tz.Tensor
    v: tz.Tensor
    table: tz.Tensor | None
    lengths: tz.Tensor | None
    starts: tz.Tensor | None  # each sequence's first key, after its left padding
    geometry: Geometry

    @tz.function
    def capacity(self) -> tz.Index:
        """The most keys that one sequence can hold."""
        return self.k.shape[1] if self.table is None else self.table.shape[1] * self.geometry.page_size

    @tz.function
    def key_range(self, sequence: tz.Index) -> tuple[tz.Index, tz.Index]:
        """A sequence's first key and number of keys, clamped, since a GPU runs on after a failed check."""
        limit = self.capacity() if self.table is None or self.k.shape[0] else 0
        length = limit if self.lengths is None else tz.clamp(self.lengths[sequence].to(tz.int64), 0, limit)
        padding = 0 if self.starts is None else tz.clamp(self.starts[sequence].to(tz.int64), 0, length)
        return padding, length - padding

    @tz.function
    def load_tiles(self, sequence: tz.Index, head: tz.Index, keys: tz.Tile) -> list[tz.Tile]:
        """Load a tile of K and one of V. All of `keys` lie below the sequence's length."""
        if self.table is None:
            views, rows = [each[sequence, :, head] for each in (self.k, self.v)], keys
        else:
            size = self.geometry.page_size
            pages = self.table.unchecked()[sequence, keys // size].to(tz.int64)
            views = [each[:, head] for each in (self.k, self.v)]
            rows = tz.clamp(pages * size + keys % size, 0, self.k.shape[0] - 1)
        return [
            gather_heads(view, rows, width) for view, width in zip(views, self.geometry.widths, strict=True)
        ]

    @tz.function
    def matrices(self, sequence: tz.Index, head: tz.Index) -> list[tz.Tensor]:
        """One head's K and V as matrices, in which `row_of` finds a key."""
        whole = [each.unchecked() for each in (self.k, self.v)]
        return [each[sequence, :, head] if self.table is None else each[:, head] for each in whole]

    @tz.function
    def row_of(self, sequence: tz.Index, key: tz.Index) -> tz.Index:
        """The row that holds a key, whose page has been checked."""
        if self.table is None:
            return key
        size = self.geometry.page_size
        return self.table.unchecked()[sequence, key // size].to(tz.int64) * size + key % size


@tz.function
def _checked_page(table: tz.Tensor, sequence: tz.Index, i: tz.Index, pages: tz.Index) -> tz.Index:
    page: tz.Scalar = table[sequence, i]
    tz.require(0 <= page < pages, f"page_table[{sequence}, {i}] is {page}; there are {pages} pages")
    return page


@tz.function
def _check_pages(
    table: tz.Tensor, sequence: tz.Index, first: tz.Index, last: tz.Index, pages: tz.Index
) -> None:
    for i in range(first + tz.thread_id(), last, tz.target().threads):
        _checked_page(table, sequence, i, pages)


@tz.function
def check_sequence(cache: KVCache, sequence: tz.Index, reach: tz.Index | None) -> None:
    """Check a sequence's length and start, and the pages of its last `reach` keys, or of all."""
    capacity = cache.capacity()
    length = capacity if cache.lengths is None else cache.lengths[sequence].to(tz.int64)
    tz.require(0 <= length <= capacity, f"lengths[{sequence}] is {length}; it should be from 0 to {capacity}")
    start = 0 if cache.starts is None else cache.starts[sequence].to(tz.int64)
    tz.require(0 <= start <= length, f"starts[{sequence}] is {start}; it should be from 0 to {length}")
    if cache.table is not None and (reach is None or reach > 0):
        size = cache.geometry.page_size
        first = 0 if reach is None else max(length - reach, 0) // size
        _check_pages(cache.table, sequence, first, tz.cdiv(length, size), cache.k.shape[0] // size)


@tz.function
def _checked_start(
    cache: tz.Tensor, starts: tz.Tensor, table: tz.Tensor | None, sequence: tz.Index, tokens: tz.Index
) -> tz.Index:
    start, capacity = starts[sequence].to(tz.int64), cache.shape[1] * (1 if table is None else table.shape[1])
    tz.require(
        0 <= start <= capacity - tokens,
        f"starts[{sequence}] is {start}; {tokens} tokens from there do not fit in a cache of {capacity}",
    )
    return start


@tz.kernel
def _check_starts(cache: tz.Tensor, starts: tz.Tensor, table: tz.Tensor | None, tokens: int) -> None:
    sequence, (pages, size, _, _) = tz.program_id(0), cache.shape
    start = _checked_start(cache, starts, table, sequence, tokens)
    if table is not None and tokens > 0:
        _check_pages(table, sequence, start // size, tz.cdiv(start + tokens, size), pages)


@tz.kernel
def _append(
    caches: tuple[tz.Tensor, ...], updates: tuple[tz.Tensor, ...], starts: tz.Tensor, table: tz.Tensor | None
) -> None:
    tz.set_workgroup(THREADS)
    (sequences, tokens, _, _), (pages, size, _, _) = updates[0].shape, caches[0].shape
    first, last = my_share(sequences * tokens)
    for i in range(first, last):
        sequence, token = divmod(i, tokens)
        page, slot = sequence, _checked_start(caches[0], starts, table, sequence, tokens) + token
        if table is not None:
            page, slot = _checked_page(table, sequence, slot // size, pages), slot % size
        for number, (cache, update) in enumerate(zip(caches, updates, strict=True)):
            if not tz.target().is_gpu or tz.program_id(1) == number:
                copy_heads(update[sequence, token], cache[page, slot])


@tz.program
def append_kv_program(
    k_cache: tz.Tensor,
    v_cache: tz.Tensor,
    k: tz.Tensor,
    v: tz.Tensor,
    starts: tz.Tensor,
    table: tz.Tensor | None,
) -> None:
    sequences, tokens, heads, width = k.shape
    is_gpu = tz.target().is_gpu
    # Checking first keeps a bad call from writing anything, except on a GPU, which runs on after a failure.
    if not is_gpu or tokens == 0:
        _check_starts[sequences](k_cache, starts, table, tokens)
    workgroups = workgroups_for(sequences * tokens, sequences * tokens * heads * width)
    _append[workgroups, 2 if is_gpu else 1]((k_cache, v_cache), (k, v), starts, table)


@tz.kernel
def _store(pool: tz.Tensor, rows: tz.Tensor, slots: tz.Tensor, scale: float | None) -> None:
    tz.set_workgroup(THREADS)
    first, last = my_share(rows.shape[0])
    for token in range(first, last):
        page, within = locate_slot(pool, slots, token)
        if page < 0:
            continue
        if rows.ndim == 3:
            copy_heads(rows[token], pool[page, within], scale)
        else:
            source = rows[token] if rows.ndim == 2 else rows[token : token + 1]
            destination = pool[page, within] if rows.ndim == 2 else pool[page, within : within + 1]
            for start in range(0, source.shape[0], _COLUMNS):
                values = source[tz.span(start, _COLUMNS)]
                destination[tz.span(start, _COLUMNS)] = values if scale is None else values / scale


@tz.program
def store_kv_program(pool: tz.Tensor, rows: tz.Tensor, slots: tz.Tensor, scale: float | None) -> None:
    elements = 1
    for size in rows.shape:
        elements *= size
    _store[workgroups_for(rows.shape[0], elements)](pool, rows, slots, scale)
