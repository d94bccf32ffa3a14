"""The checks of a batch's lengths, starts and page table, which only a kernel can read."""

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import KVCache, check_sequence
from terrazzo.ops.attn.gqa.queries import Queries
from terrazzo.ops.rowwise.rows import my_share, workgroups_for


@tz.function
def check_one(queries: Queries, cache: KVCache, window: tz.Index | None, sequence: tz.Index) -> None:
    if queries.indptr is not None and cache.lengths is not None:
        first, last, T = queries.indptr[sequence], queries.indptr[sequence + 1], queries.tokens
        is_first, is_last = sequence == 0, sequence == cache.lengths.shape[0] - 1
        tz.require(
            0 <= first <= last <= T and (first == 0 or not is_first) and (last == T or not is_last),
            f"query_indptr has {first} and then {last} at {sequence}; it should rise from 0 to {T}",
        )
        length = cache.lengths[sequence]
        tz.require(
            length >= last - first,
            f"lengths[{sequence}] is {length}; it should include the sequence's {last - first} queries",
        )
    tokens = queries.head(sequence, 0).tokens
    check_sequence(cache, sequence, None if window is None else (tokens + window - 1) * (tokens > 0))


@tz.kernel
def _check(queries: Queries, cache: KVCache, window: tz.Index | None, sequences: int) -> None:
    first, last = my_share(sequences)
    for sequence in range(first, last):
        check_one(queries, cache, window, sequence)


@tz.function
def needs_checks(cache: KVCache) -> bool:
    return cache.lengths is not None or cache.starts is not None or cache.table is not None


@tz.function
def check_batch(queries: Queries, cache: KVCache, window: tz.Index | None, sequences: tz.Index) -> None:
    if needs_checks(cache):
        pages = 0 if cache.table is None else sequences * cache.table.shape[1]
        _check[workgroups_for(sequences, pages)](queries, cache, window, sequences)
