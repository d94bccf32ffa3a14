"""The indexer's logits on every GPU. A tile of keys is gathered into shared memory for a run of queries."""

import math
from typing import Any

import terrazzo as tz
from terrazzo.ops.attn.mla.sources import NOWHERE

TILE_KEYS, _HEADS = 128, 32
# Bytes that a thread moves at once, and that pad a row in shared memory.
_CHUNK_BYTES = 16


@tz.function
def _gather(source: Any, run: Any, first: Any, tile: tz.Tensor, scales: tz.Tensor, found: tz.Tensor) -> None:
    count = _CHUNK_BYTES // source.keys.dtype.itemsize
    depth = tile.shape[1] - _CHUNK_BYTES // tile.dtype.itemsize
    sharers = tz.cdiv(tz.target().threads, TILE_KEYS)
    for item in range(tz.thread_id(), TILE_KEYS * sharers, tz.target().threads):
        key, part = divmod(item, sharers)
        place = source.locate(run, first + key)
        exists = place[0] != NOWHERE
        if part == 0:
            found[key], scales[key] = exists, source.scales.unchecked()[place] if exists else 0.0
        for column in tz.unrolled(0, depth, count * sharers):
            lanes = tz.lanes(column + part * count, count)
            tile[key, lanes] = source.keys.unchecked()[place][lanes] if exists else 0


@tz.kernel
def score_tile(q: tz.Tensor, source: Any, weights: tz.Tensor, out: tz.Tensor, depth: tz.Const[int]) -> None:
    run, tile_number = divmod(tz.program_id(0), max(tz.cdiv(out.shape[1], TILE_KEYS), 1))
    first, (queries, first_row) = tile_number * TILE_KEYS, source.queries_of(q, run)
    dtype = tz.target().matrix_atom(q.dtype).operand_dtype
    tile = tz.shared((TILE_KEYS, depth + _CHUNK_BYTES // dtype.itemsize), dtype).unchecked()
    scales, found = tz.shared(TILE_KEYS, tz.float32).unchecked(), tz.shared(TILE_KEYS, tz.int32).unchecked()
    own, columns, count = tz.span(0, TILE_KEYS), tz.span(0, depth), queries.shape[0]

    is_gathered = False
    for query in range(count):
        start, end = source.range_of(run, query, count)
        logits = tz.full(TILE_KEYS, -math.inf, tz.float32)
        if max(start, first) < min(end, first + TILE_KEYS):
            if not is_gathered:
                _gather(source, run, first, tile, scales, found)
                tz.barrier(memory="shared")
                is_gathered = True
            terms = tz.zeros((TILE_KEYS, _HEADS))
            for first_head in range(0, queries.shape[1], _HEADS):
                heads = tz.span(first_head, _HEADS)
                products = tz.dot(tile[own, columns], queries[query, heads, columns].to(dtype).T)
                scaled = tz.maximum(products * scales[own][:, None], 0.0)
                terms = tz.fma(scaled, weights[first_row + query, heads].to(tz.float32)[None, :], terms)
            is_seen = (own + first >= start) & (own + first < end) & (found[own] != 0)
            logits = tz.where(is_seen, tz.sum(terms, axis=1), logits)
        out[first_row + query, own + first] = logits
