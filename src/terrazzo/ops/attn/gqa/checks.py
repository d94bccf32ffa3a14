"""Attention's checks: of its heads and numbers on the host, and of a batch's lists in a kernel."""

import terrazzo as tz
from terrazzo.host.operands import Operand, surely
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH, KVCache, check_sequence
from terrazzo.ops.attn.gqa.queries import Queries
from terrazzo.ops.checks import finite_number
from terrazzo.ops.rowwise.rows import my_share, workgroups_for

MIN_SCALE = 1e-30


def check_heads(q: Operand, kv_heads: int, v: Operand, v_width: int) -> int:
    """Check the number and the widths of the heads, and return how many of q's share a KV head."""
    H, D = q.shape[-2:]
    if surely(kv_heads == 0) or surely(H % kv_heads != 0):
        raise ValueError(f"q has {H} heads; that should be a multiple of k's {kv_heads}")
    for each, width in ((q, D), (v, v_width)):
        if surely(width < 1) or surely(width > MAX_WIDTH):
            raise ValueError(f"{each.name} has shape {each.shape}; a head should be 1 to {MAX_WIDTH} wide")
    return 1 if surely(H == 0) else H // kv_heads


def check_scale(scale: float | None, D: int) -> float:
    return D**-0.5 if scale is None else finite_number(scale, "scale")


def check_softcap(softcap: float | None) -> float | None:
    return None if softcap is None else finite_number(softcap, "softcap", MIN_SCALE, 1 / MIN_SCALE)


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
