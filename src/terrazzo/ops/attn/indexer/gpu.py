"""The indexer's logits on GPUs. A tile of keys is gathered into shared memory for a block of queries."""

import math

import terrazzo as tz
from terrazzo.ops.attn.indexer.kv_cache import KeyCache
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE

BLOCK_N, BLOCK_H = 128, 32
# Bytes that a thread moves at once, and that pad a row in shared memory.
_CHUNK_BYTES = 16


@tz.function
def _gather(
    cache: KeyCache, block: tz.Index, first: tz.Index, tile: tz.Tensor, scales: tz.Tensor, exists: tz.Tensor
) -> None:
    """Copy a tile of keys into shared memory, with their scales and whether each exists."""
    count = _CHUNK_BYTES // cache.keys.dtype.itemsize
    D = tile.shape[1] - _CHUNK_BYTES // tile.dtype.itemsize
    threads_per_key = tz.cdiv(tz.target().threads, BLOCK_N)
    for item in range(tz.thread_id(), BLOCK_N * threads_per_key, tz.target().threads):
        key, part = divmod(item, threads_per_key)
        index = cache.locate(block, first + key)
        is_valid = index[0] != NO_PAGE
        if part == 0:
            exists[key], scales[key] = is_valid, cache.scales.unchecked()[index] if is_valid else 0.0
        for column in tz.unrolled(0, D, count * threads_per_key):
            lanes = tz.lanes(column + part * count, count)
            tile[key, lanes] = cache.keys.unchecked()[index][lanes] if is_valid else 0


@tz.kernel
def logits_kernel(
    q: tz.Tensor, cache: KeyCache, weights: tz.Tensor, out: tz.Tensor, D: tz.Const[int]
) -> None:
    """Compute the logits of one block of queries against BLOCK_N keys."""
    block, n_tile = divmod(tz.program_id(0), max(tz.cdiv(out.shape[1], BLOCK_N), 1))
    first, (queries, first_row) = n_tile * BLOCK_N, cache.queries_of(q, block)
    dtype = tz.target().matrix_atom(q.dtype).operand_dtype
    tile = tz.shared((BLOCK_N, D + _CHUNK_BYTES // dtype.itemsize), dtype).unchecked()
    scales, exists = tz.shared(BLOCK_N, tz.float32).unchecked(), tz.shared(BLOCK_N, tz.int32).unchecked()
    n, columns, count = tz.span(0, BLOCK_N), tz.span(0, D), queries.shape[0]

    is_gathered = False
    for query in range(count):
        start, end = cache.range_of(block, query, count)
        logits = tz.full(BLOCK_N, -math.inf, tz.float32)
        if max(start, first) < min(end, first + BLOCK_N):
            if not is_gathered:
                _gather(cache, block, first, tile, scales, exists)
                tz.barrier(memory="shared")
                is_gathered = True
            acc = tz.zeros((BLOCK_N, BLOCK_H))
            for first_head in range(0, queries.shape[1], BLOCK_H):
                heads = tz.span(first_head, BLOCK_H)
                products = tz.dot(tile[n, columns], queries[query, heads, columns].to(dtype).T)
                scaled = tz.maximum(products * scales[n][:, None], 0.0)
                acc = tz.fma(scaled, weights[first_row + query, heads].to(tz.float32)[None, :], acc)
            is_visible = (n + first >= start) & (n + first < end) & (exists[n] != 0)
            logits = tz.where(is_visible, tz.sum(acc, axis=1), logits)
        out[first_row + query, n + first] = logits
