"""The indexer's logits, `sum over heads of weight * relu(q @ k)`: a CPU kernel, a GPU kernel, and programs.

The operators have checked the shapes.
"""

import math

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import tile_width
from terrazzo.ops.attn.indexer.kv_cache import BLOCK_M, BatchKeys, ContiguousKeys, KeyCache, PagedKeys, Ranges
from terrazzo.ops.attn.indexer.top_k import select_rows
from terrazzo.ops.attn.mla.kv_cache import NO_PAGE, BlockTableKV, Rows
from terrazzo.ops.gemm.cpu.microkernel import microkernel, register_tile, transpose

# The keys that a workgroup takes, and on a GPU the heads in one MMA.
CPU_BLOCK_N, GPU_BLOCK_N, GPU_BLOCK_H = 256, 128, 32
_DECODE_LANES = 32
# The bytes that a GPU's thread moves at once, and that pad a row in shared memory.
_CHUNK_BYTES = 16
# A GPU takes fewer keys at a time if they would fill more shared memory than this.
_GPU_TILE_BYTES = 32 << 10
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
def _gpu_block_n(q: tz.Tensor, D: int) -> int:
    atom = tz.target().matrix_atom(q.dtype)
    # With no matrix instruction, `tz.dot` needs the rest for copies of its operands.
    room = _GPU_TILE_BYTES // (4 if atom.threads == 1 else 1)
    return min(GPU_BLOCK_N, room // (tile_width(D, _DECODE_LANES) * atom.operand_dtype.itemsize))


@tz.function
def _copy_keys(
    cache: KeyCache,
    keys: tz.Tensor,
    sequence: tz.Index,
    first: tz.Index,
    tile: tz.Tensor,
    scales: tz.Tensor,
    exists: tz.Tensor,
) -> None:
    """Copy a tile of keys into shared memory, with their scales and whether each exists."""
    count = _CHUNK_BYTES // cache.keys.dtype.itemsize
    D = tile.shape[1] - _CHUNK_BYTES // tile.dtype.itemsize
    threads_per_key = tz.cdiv(tz.target().threads, tile.shape[0])
    for item in range(tz.thread_id(), tile.shape[0] * threads_per_key, tz.target().threads):
        key, part = divmod(item, threads_per_key)
        index = cache.locate(sequence, first + key)
        is_valid = index[0] != NO_PAGE
        if part == 0:
            exists[key], scales[key] = is_valid, _scale_of(cache, index) if is_valid else 0.0
        for column in tz.unrolled(0, D, count * threads_per_key):
            lanes = tz.lanes(column + part * count, count)
            tile[key, lanes] = keys[index][lanes] if is_valid else 0


@tz.kernel
def gpu_logits(
    q: tz.Tensor, cache: KeyCache, weights: tz.Tensor, out: tz.Tensor, D: tz.Const[int], fills: tz.Const[bool]
) -> None:
    """Score one block of queries against a tile of keys, which is gathered into shared memory."""
    block_n, width = _gpu_block_n(q, D), tile_width(D, _DECODE_LANES)
    block, n_tile = divmod(tz.program_id(0), max(tz.cdiv(out.shape[1], block_n), 1))
    first, (queries, first_row) = n_tile * block_n, cache.queries_of(q, block)
    dtype = tz.target().matrix_atom(q.dtype).operand_dtype
    tile = tz.shared((block_n, width + _CHUNK_BYTES // dtype.itemsize), dtype).unchecked()
    scales, exists = [tz.shared(block_n, each).unchecked() for each in (tz.float32, tz.int32)]
    n, columns, count = tz.span(0, block_n), tz.span(0, width), queries.shape[0]

    gathered: tz.Index = -1  # the sequence whose keys are in the tile
    for query in range(count):
        start, end = cache.range_of(block, query, count)
        logits = tz.full(block_n, -math.inf, tz.float32)
        if max(start, first) < min(end, first + block_n):
            if cache.sequence_of(block, query) != gathered:
                gathered = cache.sequence_of(block, query)
                tz.barrier(memory="shared")
                _copy_keys(cache, _unmasked_if_full(cache.keys, D), gathered, first, tile, scales, exists)
                tz.barrier(memory="shared")
            acc = tz.zeros((block_n, GPU_BLOCK_H))
            for first_head in range(0, queries.shape[1], GPU_BLOCK_H):
                heads = tz.span(first_head, GPU_BLOCK_H)
                products = tz.dot(tile[n, columns], queries[query, heads, columns].to(dtype).T)
                scaled = tz.maximum(products * scales[n][:, None], 0.0)
                acc = tz.fma(scaled, weights[first_row + query, heads].to(tz.float32)[None, :], acc)
            is_visible = (n + first >= start) & (n + first < end) & (exists[n] != 0)
            logits = tz.where(is_visible, tz.sum(acc, axis=1), logits)
        elif not fills:
            continue
        out[first_row + query, n + first] = logits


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
    kernel, block_n = (gpu_logits, _gpu_block_n(q, D)) if tz.target().is_gpu else (cpu_logits, CPU_BLOCK_N)
    kernel[blocks * tz.cdiv(out.shape[1], block_n)](q, cache, weights, out, D, fills)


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
