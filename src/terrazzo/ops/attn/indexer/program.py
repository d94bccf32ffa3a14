"""The indexer's logits, `sum over heads of weight * relu(q @ k)`: the CPU's kernel, and the programs.

The operators have checked the shapes.
"""

import math

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import tile_width
from terrazzo.ops.attn.indexer import gpu
from terrazzo.ops.attn.indexer.kv_cache import BLOCK_M, BatchKeys, ContiguousKeys, KeyCache, PagedKeys, Ranges
from terrazzo.ops.attn.indexer.top_k import select_rows
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE, BlockTableKV, Rows
from terrazzo.ops.gemm.cpu.microkernel import microkernel, register_tile, transpose

# The keys that a workgroup takes.
CPU_BLOCK_N = 256
_DECODE_LANES = 32
# `top_k_rows` scores as many whole blocks of tokens at a time as have this many logits, and at least one.
CPU_LOGITS, GPU_LOGITS = 1 << 22, 1 << 26


@tz.function
def _unmasked_if_full(rows: tz.Tensor, D: int) -> tz.Tensor:
    """Rows of D values need masks only if their tile is wider."""
    return rows.unchecked() if tile_width(D, _DECODE_LANES) == D else rows


@tz.function
def _scale_of(cache: KeyCache, index: tuple[tz.Index, ...]) -> tz.Scalar | float:
    return 1.0 if cache.scales is None else cache.scales.unchecked()[index]


@tz.function
def _decode(stored: tz.Tensor, row: tz.Tensor) -> None:
    for column in tz.unrolled(0, row.shape[0], _DECODE_LANES):
        row[tz.lanes(column, _DECODE_LANES)] = stored[tz.lanes(column, _DECODE_LANES)]


@tz.function
def _pack_keys(
    cache: KeyCache,
    keys: tz.Tensor,
    sequence: tz.Index,
    first: tz.Index,
    panels: tz.Tensor,
    scales: tz.Tensor,
    exists: tz.Tensor,
) -> None:
    """Pack a tile of keys into float32 panels of [D, NR], with their scales and whether each exists."""
    count, D, lanes = panels.shape
    rows = tz.shared((lanes, D), tz.float32).unchecked()
    for panel in range(count):
        for lane in range(lanes):
            index = cache.locate(sequence, first + panel * lanes + lane)
            exists[panel, lane] = index[0] != NO_PAGE
            if index[0] == NO_PAGE:
                scales[panel, lane], rows[lane, tz.lanes(0, D)] = 0, 0
            else:
                scales[panel, lane] = _scale_of(cache, index)
                _decode(keys[index], rows[lane])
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
def cpu_logits(
    q: tz.Tensor, cache: KeyCache, weights: tz.Tensor, out: tz.Tensor, D: tz.Const[int], fills: tz.Const[bool]
) -> None:
    """Score one block of queries against a tile of keys. Keys run along the lanes, so heads just add."""
    block, n_tile = divmod(tz.program_id(0), tz.cdiv(out.shape[1], CPU_BLOCK_N))
    first, (queries, first_row) = n_tile * CPU_BLOCK_N, cache.queries_of(q, block)
    mr, nr = register_tile()
    count, lanes = CPU_BLOCK_N // nr, tz.lanes(0, nr)
    panels = tz.shared((count, tile_width(D, _DECODE_LANES), nr), tz.float32).unchecked()
    scales, logits, exists = [
        tz.shared((count, nr), dtype).unchecked() for dtype in (tz.float32, tz.float32, tz.int32)
    ]
    gathered: tz.Index = -1  # the sequence whose keys are in the tile
    for query in range(queries.shape[0]):
        start, end = cache.range_of(block, query, queries.shape[0])
        row = out[first_row + query]
        if max(start, first) >= min(end, first + CPU_BLOCK_N):
            if fills:
                row[tz.span(first, CPU_BLOCK_N)] = -math.inf
            continue
        if cache.sequence_of(block, query) != gathered:
            gathered = cache.sequence_of(block, query)
            _pack_keys(cache, _unmasked_if_full(cache.keys, D), gathered, first, panels, scales, exists)
        _sum_heads(
            _unmasked_if_full(queries[query], D), weights[first_row + query], panels, scales, logits, mr
        )
        for panel in range(count):
            keys = first + panel * nr + tz.vector(range(nr))
            is_visible = (keys >= start) & (keys < end) & (exists[panel, lanes] != 0)
            row[tz.lanes(first + panel * nr, nr)] = tz.where(is_visible, logits[panel, lanes], -math.inf)


@tz.function
def _launch(
    blocks: tz.Index,
    q: tz.Tensor,
    cache: KeyCache,
    weights: tz.Tensor,
    out: tz.Tensor,
    D: int,
    fills: bool = True,
) -> None:
    """Without `fills`, a tile that a query does not see at all is not written."""
    if tz.target().is_gpu:
        gpu.launch(blocks, q, cache, weights, out, D, fills)
    else:
        cpu_logits[blocks * tz.cdiv(out.shape[1], CPU_BLOCK_N)](q, cache, weights, out, D, fills)


@tz.program
def indexer_logits_program(
    q: tz.Tensor,
    keys: tz.Tensor,
    key_scale: tz.Tensor,
    weights: tz.Tensor,
    starts: tz.Tensor | None,
    ends: tz.Tensor | None,
    out: tz.Tensor,
    depth: tz.Const[int],
) -> None:
    cache = ContiguousKeys(keys, key_scale, Ranges(starts, ends))
    _launch(tz.cdiv(q.shape[0], BLOCK_M), q, cache, weights, out, depth)


@tz.program
def paged_indexer_logits_program(
    q: tz.Tensor,
    keys: tz.Tensor,
    key_scale: tz.Tensor,
    weights: tz.Tensor,
    block_table: tz.Tensor,
    context_lens: tz.Tensor,
    out: tz.Tensor,
    depth: tz.Const[int],
) -> None:
    cache = PagedKeys(keys, key_scale, block_table, context_lens)
    if not tz.target().is_gpu:
        cache.check(out.shape[1])
    _launch(q.shape[0], q, cache, weights, out, depth)


@tz.program
def top_k_rows_program(
    q: tz.Tensor,
    keys: tz.Tensor,
    weights: tz.Tensor,
    table: tz.Tensor,
    sequence_ids: tz.Tensor,
    indices: tz.Tensor,
    ratio: int,
    out: tz.Tensor,
    depth: tz.Const[int],
) -> None:
    (T, k), pool, columns = out.shape, Rows(keys, None, None), table.shape[1] * keys.shape[1]
    if not tz.target().is_gpu:
        BlockTableKV(pool, table, sequence_ids, indices, ratio, 0).check(T, "")
    if k == 0:
        return
    chunk = max((GPU_LOGITS if tz.target().is_gpu else CPU_LOGITS) // (columns * BLOCK_M), 1) * BLOCK_M
    logits = tz.workspace((min(chunk, T), columns), tz.float32)
    for first in range(0, T, chunk):
        end = min(first + chunk, T)
        cache = BlockTableKV(pool, table, sequence_ids[first:end], indices[first:end], ratio, 0)
        if columns > k:
            blocks, scored = tz.cdiv(end - first, BLOCK_M), BatchKeys(keys, None, cache, k)
            _launch(blocks, q[first:end], scored, weights[first:end], logits, depth, fills=False)
        select_rows(logits, cache, out[first:end])
