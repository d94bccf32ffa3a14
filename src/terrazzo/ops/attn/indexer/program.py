"""The indexer's logits, `sum over heads of weight * relu(q @ k)`: a CPU kernel, a GPU kernel, and programs.

The operators have checked the shapes.
"""

import math

import terrazzo as tz
from terrazzo.ops.attn.indexer.kv_cache import BLOCK_M, ContiguousKeys, KeyCache, PagedKeys, Ranges
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE
from terrazzo.ops.gemm.cpu.microkernel import microkernel, register_tile, transpose

# The keys that a workgroup takes, and on a GPU the heads in one MMA.
CPU_BLOCK_N, GPU_BLOCK_N, GPU_BLOCK_H = 256, 128, 32
_DECODE_LANES = 32
# The bytes that a GPU's thread moves at once, and that pad a row in shared memory.
_CHUNK_BYTES = 16


@tz.function
def _decode(stored: tz.Tensor, row: tz.Tensor) -> None:
    for column in tz.unrolled(0, row.shape[0], _DECODE_LANES):
        row[tz.lanes(column, _DECODE_LANES)] = stored.unchecked()[tz.lanes(column, _DECODE_LANES)]


@tz.function
def _pack_keys(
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
def cpu_logits(q: tz.Tensor, cache: KeyCache, weights: tz.Tensor, out: tz.Tensor, D: tz.Const[int]) -> None:
    """Score one block of queries against a tile of keys. Keys run along the lanes, so heads just add."""
    block, n_tile = divmod(tz.program_id(0), tz.cdiv(out.shape[1], CPU_BLOCK_N))
    first, (queries, first_row) = n_tile * CPU_BLOCK_N, cache.queries_of(q, block)
    mr, nr = register_tile()
    count, lanes = CPU_BLOCK_N // nr, tz.lanes(0, nr)
    panels = tz.shared((count, D, nr), tz.float32).unchecked()
    scales, logits, exists = [
        tz.shared((count, nr), dtype).unchecked() for dtype in (tz.float32, tz.float32, tz.int32)
    ]
    is_gathered = False
    for query in range(queries.shape[0]):
        start, end = cache.range_of(block, query, queries.shape[0])
        row = out[first_row + query]
        if max(start, first) >= min(end, first + CPU_BLOCK_N):
            row[tz.span(first, CPU_BLOCK_N)] = -math.inf
            continue
        if not is_gathered:
            _pack_keys(cache, block, first, panels, scales, exists)
            is_gathered = True
        _sum_heads(queries[query], weights[first_row + query], panels, scales, logits, mr)
        for panel in range(count):
            keys = first + panel * nr + tz.vector(range(nr))
            is_visible = (keys >= start) & (keys < end) & (exists[panel, lanes] != 0)
            row[tz.lanes(first + panel * nr, nr)] = tz.where(is_visible, logits[panel, lanes], -math.inf)


@tz.function
def _copy_keys(
    cache: KeyCache, block: tz.Index, first: tz.Index, tile: tz.Tensor, scales: tz.Tensor, exists: tz.Tensor
) -> None:
    """Copy a tile of keys into shared memory, with their scales and whether each exists."""
    count = _CHUNK_BYTES // cache.keys.dtype.itemsize
    D = tile.shape[1] - _CHUNK_BYTES // tile.dtype.itemsize
    threads_per_key = tz.cdiv(tz.target().threads, GPU_BLOCK_N)
    for item in range(tz.thread_id(), GPU_BLOCK_N * threads_per_key, tz.target().threads):
        key, part = divmod(item, threads_per_key)
        index = cache.locate(block, first + key)
        is_valid = index[0] != NO_PAGE
        if part == 0:
            exists[key], scales[key] = is_valid, cache.scales.unchecked()[index] if is_valid else 0.0
        for column in tz.unrolled(0, D, count * threads_per_key):
            lanes = tz.lanes(column + part * count, count)
            tile[key, lanes] = cache.keys.unchecked()[index][lanes] if is_valid else 0


@tz.kernel
def gpu_logits(q: tz.Tensor, cache: KeyCache, weights: tz.Tensor, out: tz.Tensor, D: tz.Const[int]) -> None:
    """Score one block of queries against a tile of keys, which is gathered into shared memory once."""
    block, n_tile = divmod(tz.program_id(0), max(tz.cdiv(out.shape[1], GPU_BLOCK_N), 1))
    first, (queries, first_row) = n_tile * GPU_BLOCK_N, cache.queries_of(q, block)
    dtype = tz.target().matrix_atom(q.dtype).operand_dtype
    tile = tz.shared((GPU_BLOCK_N, D + _CHUNK_BYTES // dtype.itemsize), dtype).unchecked()
    scales, exists = [tz.shared(GPU_BLOCK_N, each).unchecked() for each in (tz.float32, tz.int32)]
    n, columns, count = tz.span(0, GPU_BLOCK_N), tz.span(0, D), queries.shape[0]

    is_gathered = False
    for query in range(count):
        start, end = cache.range_of(block, query, count)
        logits = tz.full(GPU_BLOCK_N, -math.inf, tz.float32)
        if max(start, first) < min(end, first + GPU_BLOCK_N):
            if not is_gathered:
                _copy_keys(cache, block, first, tile, scales, exists)
                tz.barrier(memory="shared")
                is_gathered = True
            acc = tz.zeros((GPU_BLOCK_N, GPU_BLOCK_H))
            for first_head in range(0, queries.shape[1], GPU_BLOCK_H):
                heads = tz.span(first_head, GPU_BLOCK_H)
                products = tz.dot(tile[n, columns], queries[query, heads, columns].to(dtype).T)
                scaled = tz.maximum(products * scales[n][:, None], 0.0)
                acc = tz.fma(scaled, weights[first_row + query, heads].to(tz.float32)[None, :], acc)
            is_visible = (n + first >= start) & (n + first < end) & (exists[n] != 0)
            logits = tz.where(is_visible, tz.sum(acc, axis=1), logits)
        out[first_row + query, n + first] = logits


@tz.function
def _launch(
    blocks: tz.Index, q: tz.Tensor, cache: KeyCache, weights: tz.Tensor, out: tz.Tensor, D: int
) -> None:
    kernel, block_n = (gpu_logits, GPU_BLOCK_N) if tz.target().is_gpu else (cpu_logits, CPU_BLOCK_N)
    kernel[blocks * tz.cdiv(out.shape[1], block_n)](q, cache, weights, out, D)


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
