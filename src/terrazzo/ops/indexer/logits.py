"""The indexer's logits, in one kernel for all targets. A run of queries shares each tile of keys."""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.indexer.ranges import Ranges

_KEYS, _HEADS = 128, 32
# The queries of a workgroup, where all share their keys.
_QUERIES = 32
# Bytes that a thread moves at once, and that pad a row in shared memory.
_RUN_BYTES = 16
NOWHERE = -1


class PlainKeys(NamedTuple):
    """All queries share the keys, and each sees a range of them."""

    keys: tz.Tensor
    scales: tz.Tensor
    ranges: Ranges

    @tz.function
    def queries_of(self, q: tz.Tensor, run: Any) -> Any:
        """The run's queries, and the row of the first."""
        return q[run * _QUERIES : (run + 1) * _QUERIES], run * _QUERIES

    @tz.function
    def range_of(self, run: Any, query: Any, queries: Any) -> Any:
        return self.ranges.of(run * _QUERIES + query, self.keys.shape[0])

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


@tz.function
def _gather(source: Any, run: Any, first: Any, tile: tz.Tensor, scales: tz.Tensor, found: tz.Tensor) -> None:
    count = _RUN_BYTES // source.keys.dtype.itemsize
    depth = tile.shape[1] - _RUN_BYTES // tile.dtype.itemsize
    sharers = tz.cdiv(tz.target().threads, _KEYS)
    for item in range(tz.thread_id(), _KEYS * sharers, tz.target().threads):
        key, part = divmod(item, sharers)
        place = source.locate(run, first + key)
        exists = place[0] != NOWHERE
        if part == 0:
            found[key], scales[key] = exists, source.scales.unchecked()[place] if exists else 0.0
        for column in tz.unrolled(0, depth, count * sharers):
            lanes = tz.lanes(column + part * count, count)
            tile[key, lanes] = source.keys.unchecked()[place][lanes] if exists else 0


@tz.kernel
def _score_tile(q: tz.Tensor, source: Any, weights: tz.Tensor, out: tz.Tensor, depth: tz.Const[int]) -> None:
    run, tile_number = divmod(tz.program_id(0), tz.cdiv(out.shape[1], _KEYS))
    first, (queries, first_row) = tile_number * _KEYS, source.queries_of(q, run)
    dtype = tz.target().matrix_atom(q.dtype).operand_dtype if tz.target().wave_size > 1 else tz.float32
    tile = tz.shared((_KEYS, depth + _RUN_BYTES // dtype.itemsize), dtype).unchecked()
    scales, found = tz.shared(_KEYS, tz.float32).unchecked(), tz.shared(_KEYS, tz.int32).unchecked()
    own, columns, count = tz.span(0, _KEYS), tz.span(0, depth), queries.shape[0]

    is_gathered = False
    for query in range(count):
        start, end = source.range_of(run, query, count)
        logits = tz.full(_KEYS, -math.inf, tz.float32)
        if max(start, first) < min(end, first + _KEYS):
            if not is_gathered:
                _gather(source, run, first, tile, scales, found)
                tz.barrier(memory="shared")
                is_gathered = True
            terms = tz.zeros((_KEYS, _HEADS))
            for first_head in range(0, queries.shape[1], _HEADS):
                heads = tz.span(first_head, _HEADS)
                products = tz.dot(tile[own, columns], queries[query, heads, columns].to(dtype).T)
                scaled = tz.maximum(products * scales[own][:, None], 0.0)
                terms = tz.fma(scaled, weights[first_row + query, heads].to(tz.float32)[None, :], terms)
            is_seen = (own + first >= start) & (own + first < end) & (found[own] != 0)
            logits = tz.where(is_seen, tz.sum(terms, axis=1), logits)
        out[first_row + query, own + first] = logits


@tz.program
def logits_program(
    q: tz.Tensor,
    keys: tz.Tensor,
    key_scale: tz.Tensor,
    weights: tz.Tensor,
    starts: tz.Tensor | None,
    ends: tz.Tensor | None,
    out: tz.Tensor,
    depth: tz.Const[int],
) -> None:
    source = PlainKeys(keys, key_scale, Ranges(starts, ends))
    _score_tile[tz.cdiv(q.shape[0], _QUERIES) * tz.cdiv(out.shape[1], _KEYS)](q, source, weights, out, depth)


@tz.program
def paged_logits_program(
    q: tz.Tensor,
    keys: tz.Tensor,
    key_scale: tz.Tensor,
    weights: tz.Tensor,
    block_table: tz.Tensor,
    context_lens: tz.Tensor,
    out: tz.Tensor,
    depth: tz.Const[int],
) -> None:
    source = PagedKeys(keys, key_scale, block_table, context_lens)
    if tz.target().wave_size == 1:
        source.check(out.shape[1])
    _score_tile[q.shape[0] * tz.cdiv(out.shape[1], _KEYS)](q, source, weights, out, depth)
