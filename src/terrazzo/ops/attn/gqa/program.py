"""Flash attention for every target. The queries of all the heads that share a KV head are one tile's rows."""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import Geometry, KVCache, check_lengths, gather_heads, tile_width
from terrazzo.ops.attn.softmax import FLOAT_MAX, LOG2_E, exp2_diff, finalize
from terrazzo.ops.rowwise.rows import THREADS

# Up to this many queries for a KV head count as decode: tiles are short, and the keys are split, as in
# flash-decoding, until there are enough workgroups or the splits would be too short.
_DECODE_QUERIES = 32
_WORKGROUPS_ON_CPU, _WORKGROUPS_ON_GPU = 64, 1024
_MIN_SPLIT_KEYS, _MAX_SPLITS = 256, 64
_MMA_M, _PREFILL_THREADS = 16, 256
_CHECKED_QUERIES = 32


class _Config(NamedTuple):
    block_m: int
    block_n: int
    threads: int


class _Queries(NamedTuple):
    """`q` and `out` are [B * T * H, width]. A KV head's queries are numbered by token, then by head."""

    q: tz.Tensor
    out: tz.Tensor
    tokens: tz.Index
    kv_heads: tz.Index
    geometry: Geometry

    @tz.function
    def row(self, sequence: tz.Index, kv_head: tz.Index, query: tz.Index | tz.Span) -> tz.Value:
        """A query's row in `q` and `out`, or -1 past the last token."""
        group = self.geometry.group
        token, head = query // group, query % group
        row = ((sequence * self.tokens + token) * self.kv_heads + kv_head) * group + head
        return tz.where(token < self.tokens, row, -1)


@tz.function
def _config_for(widths: tuple[int, int], is_decode: bool) -> _Config:
    target = tz.target()
    if not target.is_gpu and is_decode:
        return _Config(max(target.vector_bytes // 4, 8), 64, 1)
    if not target.is_gpu:
        return _Config(64, 32, 1) if target.vector_bytes == 64 else _Config(32, 64, 1)
    # Chosen so that heads 128 wide all but fit in the registers; nothing has been timed.
    mma_k = max(target.matrix_atom(tz.bfloat16).shape[2], _MMA_M)
    if is_decode:
        return _Config(_MMA_M, mma_k, THREADS)
    keys = mma_k if max(widths) > 128 or target.wave_size == 32 else 32
    return _Config(_MMA_M * _PREFILL_THREADS // target.wave_size, keys, _PREFILL_THREADS)


@tz.function
def _mma_input(tile: tz.Tile) -> tz.Tile:
    return tile if tz.target().is_gpu else tile.to(tz.float32)


@tz.kernel
def _attend(
    queries: _Queries,
    cache: KVCache,
    factor: float,
    causal: bool,
    partials: list[tz.Tensor] | None,
    tile: tz.Const[_Config],
) -> None:
    """Attend for one tile of queries and one KV split. `partials` takes each split's output and LSE."""
    tz.set_workgroup(tile.threads)
    (sequence, kv_head), split = divmod(tz.program_id(1), queries.kv_heads), tz.program_id(2)
    group, widths = cache.geometry.group, cache.geometry.widths
    first = (tz.num_programs(0) - 1 - tz.program_id(0)) * tile.block_m  # the longest go first
    m = tz.span(first, tile.block_m)
    rows = queries.row(sequence, kv_head, m)
    q = _mma_input(gather_heads(queries.q, tz.maximum(rows, 0), widths[0]))
    if not tz.target().is_gpu:  # vectors run along the queries, so that only they are transposed
        q = tz.convert(q.T, tz.target().tile_layout(q.T.shape))

    padding, length = cache.key_range(sequence)
    causal_offset = length - queries.tokens if causal else length
    last_key = tz.minimum(m // group + causal_offset, length - 1)
    end = tz.clamp((first + tile.block_m - 1) // group + causal_offset + 1, 0, length)
    per_split = tz.cdiv(end, tz.num_programs(2) * tile.block_n) * tile.block_n

    row_max, row_sum = tz.full(tile.block_m, -FLOAT_MAX, tz.float32), tz.zeros(tile.block_m)
    acc = tz.zeros((tile.block_m, tile_width(widths[1])))
    for start in range(split * per_split, min((split + 1) * per_split, end), tile.block_n):
        keys = tz.minimum(tz.span(start, tile.block_n), end - 1)  # what lies past the end may be anything
        k, v = [_mma_input(each) for each in cache.load_tiles(sequence, kv_head, keys + padding)]
        scores = (tz.dot(q, k.T) if tz.target().is_gpu else tz.dot(k, q).T) * (factor * LOG2_E)
        last = tz.clamp(last_key - start, -1, tile.block_n).to(tz.int32)
        scores = tz.where(tz.span(0, tile.block_n).to(tz.int32)[None, :] <= last[:, None], scores, -math.inf)
        # Online softmax, and O += P V.
        old_max, row_max = row_max, tz.maximum(row_max, tz.max(scores, axis=1))
        p, rescale = exp2_diff(scores, row_max[:, None]), exp2_diff(old_max, row_max)
        row_sum = row_sum * rescale + tz.sum(p, axis=1)
        acc = tz.dot(p.to(v.dtype), v, acc * rescale[:, None])

    normalizer, lse = finalize(row_max, row_sum)
    out = queries.out if partials is None else partials[0][split]
    out[rows, tz.span(0, acc.shape[1])] = acc * normalizer[:, None]
    if partials is not None:
        partials[1][split, rows] = lse


@tz.kernel
def _merge_splits(outputs: tz.Tensor, lses: tz.Tensor, out: tz.Tensor, width: tz.Const[int]) -> None:
    """Combine one query's split-KV partials in a fixed order, so that results repeat bit for bit."""
    tz.set_workgroup(THREADS)
    row, columns = tz.program_id(0), tz.span(0, width)
    row_max = tz.max(lses.load((tz.span(0, _MAX_SPLITS), row), -FLOAT_MAX))
    row_max, row_sum, acc = tz.maximum(row_max, -FLOAT_MAX), 0.0, tz.zeros(width)
    for split in range(outputs.shape[0]):
        weight = exp2_diff(lses[split, row], row_max)
        row_sum, acc = row_sum + weight, acc + outputs[split, row, columns] * weight
    out[row, columns] = acc * finalize(row_max, row_sum)[0]


@tz.kernel
def _recompute_nan_rows(queries: _Queries, cache: KVCache, factor: float) -> None:
    """Recompute each causal query whose result has a NaN, from just the keys that it sees.

    In `_attend` a masked value meets a probability of 0, which gives NaN if the value is not finite. Guarding
    against that there would cost registers.
    """
    tz.set_workgroup(THREADS)
    (sequence, kv_head), group = divmod(tz.program_id(1), queries.kv_heads), cache.geometry.group
    features, columns = [tz.span(0, tile_width(each)) for each in cache.geometry.widths]
    padding, length = cache.key_range(sequence)
    first = tz.program_id(0) * _CHECKED_QUERIES
    for m in range(first, min(first + _CHECKED_QUERIES, queries.tokens * group)):
        row = queries.row(sequence, kv_head, m)
        if tz.any(tz.isnan(queries.out[row, columns].to(tz.float32))):
            q, end = queries.q[row, features].to(tz.float32), m // group + length - queries.tokens + 1
            row_max, row_sum, acc = tz.full(1, -FLOAT_MAX, tz.float32), tz.zeros(1), tz.zeros(len(columns))
            for key in range(end):
                tiles = cache.load_tiles(sequence, kv_head, tz.span(padding + key, 1))
                k, v = [each.to(tz.float32) for each in tiles]
                score = tz.sum(k * q[None, :], axis=1) * (factor * LOG2_E)
                old_max, row_max = row_max, tz.maximum(row_max, score)
                weight, rescale = exp2_diff(score, row_max), exp2_diff(old_max, row_max)
                row_sum, acc = row_sum * rescale + weight, acc * rescale + v.reshape(len(columns)) * weight
                if tz.all(tz.isnan(acc)):
                    break
            queries.out[row, columns] = acc * finalize(row_max, row_sum)[0]


@tz.program
def attention_program(
    q: tz.Tensor,
    k: tz.Tensor,
    v: tz.Tensor,
    lengths: tz.Tensor | None,
    starts: tz.Tensor | None,
    table: tz.Tensor | None,
    out: tz.Tensor,
    sequences: int,
    tokens: int,
    factor: float,
    causal: bool,
    geometry: tz.Const[Geometry],
) -> None:
    """The operator has checked the shapes. `factor` is the softmax scale."""
    group, widths = geometry.group, geometry.widths
    cache, kv_heads = KVCache(k, v, table, lengths, starts, geometry), k.shape[-2]
    if lengths is not None or starts is not None or table is not None:
        check_lengths[sequences](cache)
    if out.shape[0] == 0:
        return
    queries, pairs = _Queries(q, out, tokens, kv_heads, geometry), sequences * kv_heads
    if tokens * group > _DECODE_QUERIES:
        prefill = _config_for(widths, False)
        _attend[tz.cdiv(tokens * group, prefill.block_m), pairs](
            queries, cache, factor, causal, None, prefill
        )
    else:
        tile = _config_for(widths, True)
        tiles = tz.cdiv(tokens * group, tile.block_m)
        wanted = _WORKGROUPS_ON_GPU if tz.target().is_gpu else _WORKGROUPS_ON_CPU
        # The splits fix the order of the sums, so they depend on the shapes alone.
        splits = tz.clamp(min(wanted // (tiles * pairs), cache.capacity() // _MIN_SPLIT_KEYS), 1, _MAX_SPLITS)
        partials = [tz.workspace((splits, *shape), tz.float32) for shape in (out.shape, out.shape[:1])]
        _attend[tiles, pairs, splits](queries, cache, factor, causal, partials, tile)
        _merge_splits[out.shape[0]](*partials, out, tile_width(widths[1]))
    if causal and tokens > 1:
        _recompute_nan_rows[tz.cdiv(tokens * group, _CHECKED_QUERIES), pairs](queries, cache, factor)
