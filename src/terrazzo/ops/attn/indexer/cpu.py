"""The indexer's logits on CPUs. Keys run along the lanes, so the sum over heads needs no shuffles."""

import math

import terrazzo as tz
from terrazzo.ops.attn.indexer.kv_cache import KeyCache
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE
from terrazzo.ops.gemm.cpu.microkernel import microkernel, register_tile, transpose

BLOCK_N = 256
_DECODE_LANES = 32


@tz.function
def _decode(stored: tz.Tensor, row: tz.Tensor) -> None:
    for column in tz.unrolled(0, row.shape[0], _DECODE_LANES):
        row[tz.lanes(column, _DECODE_LANES)] = stored.unchecked()[tz.lanes(column, _DECODE_LANES)]


@tz.function
def _gather(
    cache: KeyCache, block: tz.Index, first: tz.Index, panels: tz.Tensor, scales: tz.Tensor, exists: tz.Tensor
) -> None:
    """Pack a tile of keys into float32 panels of [D, NR], with their scales and whether each exists."""
    count, D, lanes = panels.shape
    rows = tz.shared((lanes, D), tz.float32).unchecked()
    for panel in range(count):
        for lane in range(lanes):
            index = cache.locate(block, first + panel * lanes + lane)
            exists[panel, lane] = index[0] != NO_PAGE
            if index[0] == NO_PAGE:
                scales[panel, lane], rows[lane, tz.lanes(0, D)] = 0, 0
            else:
                scales[panel, lane] = cache.scales.unchecked()[index]
                _decode(cache.keys.unchecked()[index], rows[lane])
        transpose(rows, panels[panel], lanes, D)


@tz.function
def _sum_heads(
    query: tz.Tensor, weights: tz.Tensor, panels: tz.Tensor, scales: tz.Tensor, logits: tz.Tensor, mr: int
) -> None:
    """Sum `weight * relu(q @ k)` over heads, MR of which stay in L1. Heads past the end have weight 0."""
    (count, D, nr), heads = panels.shape, query.shape[0]
    rows, lanes = tz.shared((mr, D), tz.float32).unchecked(), tz.lanes(0, nr)
    for panel in range(count):
        logits[panel, lanes] = 0
    for first in range(0, heads, mr):
        for i in range(mr):
            _decode(query[min(first + i, heads - 1)], rows[i])
        factors = weights[tz.lanes(first, mr)].to(tz.float32)
        for panel in range(count):
            total, zeros = logits[panel, lanes], [tz.splat(0, nr, tz.float32)] * mr
            for factor, products in zip(factors, microkernel(zeros, rows, panels[panel], D), strict=True):
                scaled = products * scales[panel, lanes]
                total = tz.fma(tz.where(scaled < 0, 0.0, scaled), factor, total)
            logits[panel, lanes] = total


@tz.kernel
def logits_kernel(
    q: tz.Tensor, cache: KeyCache, weights: tz.Tensor, out: tz.Tensor, D: tz.Const[int]
) -> None:
    """Compute the logits of one block of queries against BLOCK_N keys."""
    block, n_tile = divmod(tz.program_id(0), tz.cdiv(out.shape[1], BLOCK_N))
    first, (queries, first_row) = n_tile * BLOCK_N, cache.queries_of(q, block)
    mr, nr = register_tile()
    count, lanes = BLOCK_N // nr, tz.lanes(0, nr)
    panels = tz.shared((count, D, nr), tz.float32).unchecked()
    scales, logits, exists = [
        tz.shared((count, nr), dtype).unchecked() for dtype in (tz.float32, tz.float32, tz.int32)
    ]
    is_gathered = False
    for query in range(queries.shape[0]):
        start, end = cache.range_of(block, query, queries.shape[0])
        row = out[first_row + query]
        if max(start, first) >= min(end, first + BLOCK_N):
            row[tz.span(first, BLOCK_N)] = -math.inf
            continue
        if not is_gathered:
            _gather(cache, block, first, panels, scales, exists)
            is_gathered = True
        _sum_heads(queries[query], weights[first_row + query], panels, scales, logits, mr)
        for panel in range(count):
            keys = first + panel * nr + tz.vector(range(nr))
            is_visible = (keys >= start) & (keys < end) & (exists[panel, lanes] != 0)
            row[tz.lanes(first + panel * nr, nr)] = tz.where(is_visible, logits[panel, lanes], -math.inf)
