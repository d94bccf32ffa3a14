"""Flash attention on GPUs, in tiles of the queries that share a KV head.

Dense and ragged batches share the kernels. A ragged one is launched twice: in tall tiles for its sequences in
prefill, and in short tiles with split keys for those in decode. The host never reads the sequences' sizes, so
each grid is an upper bound, and its spare workgroups leave at once.
"""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import KVCache, gather_heads, tile_width
from terrazzo.ops.attn.gqa.queries import MAX_SPLITS, Queries, Softmax
from terrazzo.ops.attn.softmax import FLOAT_MAX, exp2_diff, finalize
from terrazzo.ops.rowwise.rows import THREADS

# In decode the keys are split until there are this many workgroups, or the splits would be too short.
_WORKGROUPS = 1024
_MIN_SPLIT_KEYS, _MIN_RAGGED_SPLIT_KEYS = 256, 128
_MMA_M, _PREFILL_THREADS = 16, 256
# With no matrix instruction for a dtype, `tz.dot` passes its operands through shared memory.
_SHARED_QUERY_VALUES = 8192
_CHECKED_QUERIES = 32


class _Config(NamedTuple):
    block_m: int
    block_n: int
    threads: int


@tz.function
def _config_for(queries: Queries, is_decode: bool) -> _Config:
    target, widths = tz.target(), queries.geometry.widths
    # Chosen so that heads 128 wide all but fit in the registers; nothing has been timed.
    mma_k = max(target.matrix_atom(tz.bfloat16).shape[2], _MMA_M)
    if is_decode:
        return _Config(_MMA_M, mma_k, THREADS)
    keys = mma_k if max(widths) > 128 or target.wave_size == 32 else 32
    rows = _MMA_M * _PREFILL_THREADS // target.wave_size
    if target.matrix_atom(queries.q.dtype).threads == 1:
        rows = min(rows, _SHARED_QUERY_VALUES // tile_width(max(widths)))
    return _Config(rows, keys, _PREFILL_THREADS)


@tz.kernel
def _attend(
    queries: Queries,
    cache: KVCache,
    softmax: Softmax,
    partials: list[tz.Tensor] | None,
    tile: tz.Const[_Config],
) -> None:
    """Attend for one tile of queries and one KV split. In decode, `partials` takes its output and LSE."""
    tz.set_workgroup(tile.threads)
    group, widths, split = cache.geometry.group, cache.geometry.widths, tz.program_id(2)
    if partials is None:
        head, first = queries.my_tile(tile.block_m)
    else:
        head, first = queries.my_head(), tz.program_id(0) * tile.block_m
    if queries.indptr is not None:
        is_decode = head.tokens <= queries.decode_tokens()
        if first >= head.tokens * group or is_decode == (partials is None):
            return
    m = tz.span(first, tile.block_m)
    rows = queries.row(head, m)
    q = gather_heads(queries.q, tz.maximum(rows, 0), widths[0])

    padding, length = cache.key_range(head.sequence)
    causal_offset = length - head.tokens if softmax.causal else length
    last_key = tz.minimum(m // group + causal_offset, length - 1)
    begin = softmax.first_key(first // group + causal_offset)
    end = tz.clamp((first + tile.block_m - 1) // group + causal_offset + 1, 0, length)
    per_split = tz.cdiv(end - begin, tz.num_programs(2) * tile.block_n) * tile.block_n
    begin += split * per_split

    row_max, row_sum = tz.full(tile.block_m, -FLOAT_MAX, tz.float32), tz.zeros(tile.block_m)
    acc = tz.zeros((tile.block_m, tile_width(widths[1])))
    for start in range(begin, min(begin + per_split, end), tile.block_n):
        keys = tz.minimum(tz.span(start, tile.block_n), end - 1)  # what lies past the end may be anything
        tiles = cache.load_tiles(head.sequence, head.kv_head, keys + padding)
        k, v = [each.to(q.dtype) for each in tiles]
        scores = softmax.scores(tz.dot(q, k.T))
        scores = tz.where(_is_seen(last_key - start, softmax.window, tile.block_n), scores, -math.inf)
        # Online softmax, and O += P V.
        old_max, row_max = row_max, tz.maximum(row_max, tz.max(scores, axis=1))
        p, rescale = exp2_diff(scores, row_max[:, None]), exp2_diff(old_max, row_max)
        row_sum = row_sum * rescale + tz.sum(p, axis=1)
        acc = tz.dot(p.to(v.dtype), v, acc * rescale[:, None])

    columns = tz.span(0, acc.shape[1])
    if partials is None:
        queries.out[rows, columns] = acc * softmax.normalizer(rows, row_max, row_sum)[:, None]
    else:
        normalizer, partials[1][tz.program_id(1), m, split] = finalize(row_max, row_sum)
        partials[0][tz.program_id(1), m, split, columns] = acc * normalizer[:, None]


@tz.function
def _is_seen(last_key: tz.Tile, window: tz.Index | None, block_n: int) -> tz.Tile:
    """The mask of a tile of scores. `last_key` is each query's, counted from the tile's first."""
    keys = tz.span(0, block_n).to(tz.int32)[None, :]
    is_seen = keys <= tz.clamp(last_key, -1, block_n).to(tz.int32)[:, None]
    if window is not None:
        is_seen &= keys > tz.clamp(last_key - window, -1, block_n).to(tz.int32)[:, None]
    return is_seen


@tz.kernel
def _merge_splits(queries: Queries, softmax: Softmax, partials: list[tz.Tensor]) -> None:
    """Combine one query head's split-KV partials in a fixed order, so that results repeat bit for bit."""
    tz.set_workgroup(THREADS)
    head, group = queries.my_head(), queries.geometry.group
    columns = tz.span(0, tile_width(queries.geometry.widths[1]))
    if head.tokens > queries.decode_tokens():
        return
    for m in range(tz.program_id(0), head.tokens * group, group):
        outputs, lses = [each[tz.program_id(1), m] for each in partials]
        row_max = tz.max(lses.load(tz.span(0, MAX_SPLITS), -FLOAT_MAX))
        row_max, row_sum, acc = tz.maximum(row_max, -FLOAT_MAX), 0.0, tz.zeros(len(columns))
        for split in range(outputs.shape[0]):
            weight = exp2_diff(lses[split], row_max)
            row_sum, acc = row_sum + weight, acc + outputs[split, columns] * weight
        row = queries.row(head, m)
        queries.out[row, columns] = acc * softmax.normalizer(row, row_max, row_sum)


@tz.kernel
def _recompute_nan_rows(queries: Queries, cache: KVCache, softmax: Softmax) -> None:
    """Recompute each causal query whose result has a NaN, from just the keys that it sees.

    In `_attend` a masked value meets a probability of 0, which gives NaN if the value is not finite. Guarding
    against that there would cost registers.
    """
    tz.set_workgroup(THREADS)
    (head, first), group = queries.my_tile(_CHECKED_QUERIES), cache.geometry.group
    features, columns = [tz.span(0, tile_width(each)) for each in cache.geometry.widths]
    padding, length = cache.key_range(head.sequence)
    for m in range(first, min(first + _CHECKED_QUERIES, head.tokens * group)):
        row = queries.row(head, m)
        if tz.any(tz.isnan(queries.out[row, columns].to(tz.float32))):
            q, last_key = queries.q[row, features].to(tz.float32), m // group + length - head.tokens
            row_max, row_sum, acc = tz.full(1, -FLOAT_MAX, tz.float32), tz.zeros(1), tz.zeros(len(columns))
            for key in range(softmax.first_key(last_key), last_key + 1):
                tiles = cache.load_tiles(head.sequence, head.kv_head, tz.span(padding + key, 1))
                k, v = [each.to(tz.float32) for each in tiles]
                score = softmax.scores(tz.sum(k * q[None, :], axis=1))
                old_max, row_max = row_max, tz.maximum(row_max, score)
                weight, rescale = exp2_diff(score, row_max), exp2_diff(old_max, row_max)
                row_sum, acc = row_sum * rescale + weight, acc * rescale + v.reshape(len(columns)) * weight
                if tz.all(tz.isnan(acc)):
                    break
            queries.out[row, columns] = acc * softmax.normalizer(row, row_max, row_sum)


@tz.function
def _decode(queries: Queries, cache: KVCache, softmax: Softmax, sequences: tz.Index) -> None:
    group, widths = cache.geometry.group, cache.geometry.widths
    tile, heads = _config_for(queries, True), sequences * queries.kv_heads
    M = min(queries.tokens, queries.decode_tokens()) * group
    # Most of a ragged batch's sequences in decode have one token.
    busy = heads * tz.cdiv(M if queries.indptr is None else group, tile.block_m)
    keys = cache.capacity() if softmax.window is None else min(cache.capacity(), softmax.window)
    shortest = _MIN_SPLIT_KEYS if queries.indptr is None else _MIN_RAGGED_SPLIT_KEYS
    # The splits fix the order of the sums, so they depend on the shapes alone.
    splits = tz.clamp(min(_WORKGROUPS // busy, keys // shortest), 1, MAX_SPLITS)
    partials = [tz.workspace((heads, M, splits, *shape), tz.float32) for shape in (widths[1:], ())]
    _attend[tz.cdiv(M, tile.block_m), heads, splits](queries, cache, softmax, partials, tile)
    _merge_splits[group, heads](queries, softmax, partials)


@tz.function
def attend(queries: Queries, cache: KVCache, softmax: Softmax, sequences: tz.Index) -> None:
    has_prefill = queries.tokens > queries.decode_tokens()
    if has_prefill:
        tile = _config_for(queries, False)
        _attend[queries.grid(sequences, tile.block_m)](queries, cache, softmax, None, tile)
    if queries.indptr is not None or not has_prefill:
        _decode(queries, cache, softmax, sequences)
    if softmax.causal and queries.tokens > 1:
        _recompute_nan_rows[queries.grid(sequences, _CHECKED_QUERIES)](queries, cache, softmax)
