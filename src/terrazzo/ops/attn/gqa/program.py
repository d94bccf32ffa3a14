"""Flash attention for every target. The queries of all the heads that share a KV head are one tile's rows.

Dense and ragged batches share the kernels. A ragged one is launched twice: in tall tiles for its sequences in
prefill, and in short tiles with split keys for those in decode. The host never reads the sequences' sizes, so
each grid is an upper bound, and its spare workgroups leave at once.
"""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import Geometry, KVCache, check_sequence, gather_heads, tile_width
from terrazzo.ops.attn.softmax import FLOAT_MAX, LOG2_E, exp2_diff, finalize
from terrazzo.ops.rowwise.rows import THREADS

# Up to this many queries for a KV head count as decode: tiles are short, and the keys are split, as in
# flash-decoding, until there are enough workgroups or the splits would be too short.
_DECODE_QUERIES = 32
_WORKGROUPS_ON_CPU, _WORKGROUPS_ON_GPU = 64, 1024
_MIN_SPLIT_KEYS, _MIN_RAGGED_SPLIT_KEYS, _MAX_SPLITS = 256, 128, 64
_MMA_M, _PREFILL_THREADS = 16, 256
# With no matrix instruction for a dtype, `tz.dot` passes its operands through shared memory.
_SHARED_QUERY_VALUES = 8192
_CHECKED_QUERIES = 32


class _Config(NamedTuple):
    block_m: int
    block_n: int
    threads: int
    prefetches: bool = False


class _Head(NamedTuple):
    """One KV head of one sequence. Its queries are numbered by token, then by query head."""

    sequence: tz.Index
    kv_head: tz.Index
    first_token: tz.Index
    tokens: tz.Index


class _Queries(NamedTuple):
    """`q` and `out` are [all tokens * H, width]. Each sequence has `tokens`, or shares them by `indptr`."""

    q: tz.Tensor
    out: tz.Tensor
    indptr: tz.Tensor | None
    tokens: tz.Index
    kv_heads: tz.Index
    geometry: Geometry

    @tz.function
    def head(self, sequence: tz.Index, kv_head: tz.Index) -> _Head:
        """Find a sequence's tokens, clamped, since a GPU runs on after a failed check."""
        if self.indptr is None:
            return _Head(sequence, kv_head, sequence * self.tokens, self.tokens)
        first, last = [tz.clamp(self.indptr[sequence + i].to(tz.int64), 0, self.tokens) for i in (0, 1)]
        return _Head(sequence, kv_head, first, max(last - first, 0))

    @tz.function
    def row(self, head: _Head, query: tz.Index | tz.Span) -> tz.Value:
        """A query's row in `q` and `out`, or -1 past the sequence's last token."""
        group = self.geometry.group
        token = query // group
        row = ((head.first_token + token) * self.kv_heads + head.kv_head) * group + query % group
        return tz.where(token < head.tokens, row, -1)

    @tz.function
    def decode_tokens(self) -> int:
        """The most tokens that a sequence in decode has."""
        return max(_DECODE_QUERIES // self.geometry.group, 0 if self.indptr is None else 1)

    @tz.function
    def grid(self, sequences: tz.Index, block_m: int) -> tuple[tz.Index, tz.Index]:
        """A grid with a workgroup for every tile of queries. `my_tile` says which."""
        queries = self.tokens * self.geometry.group
        if self.indptr is None:
            return tz.cdiv(queries, block_m), sequences * self.kv_heads
        return queries // block_m + sequences, self.kv_heads

    @tz.function
    def my_tile(self, block_m: int) -> tuple[_Head, tz.Index]:
        """This workgroup's head in a `grid`, and its first query, which may lie past the head's last."""
        tile = tz.num_programs(0) - 1 - tz.program_id(0)  # the longest go first
        if self.indptr is None:
            return self.my_head(), tile * block_m
        # Sequence b's tiles are numbered from `indptr[b] * group // block_m + b`. Search for the owner.
        low, high, base = 0, self.indptr.shape[0] - 1, 0
        while high - low > 1:
            middle = (low + high) // 2
            start = self.indptr[middle].to(tz.int64) * self.geometry.group // block_m + middle
            low, high, base = (middle, high, start) if 0 <= start <= tile else (low, middle, base)
        return self.head(low, tz.program_id(1)), (tile - base) * block_m

    @tz.function
    def my_head(self) -> _Head:
        """This workgroup's head, in a grid whose second axis has every KV head of every sequence."""
        sequence, kv_head = divmod(tz.program_id(1), self.kv_heads)
        return self.head(sequence, kv_head)


class _Softmax(NamedTuple):
    """Which keys a query sees, and how their products become weights. None turns a feature off."""

    scale: float
    causal: bool
    window: tz.Index | None = None
    softcap: float | None = None
    sinks: tz.Tensor | None = None
    v_scale: float | None = None

    @tz.function
    def scores(self, products: tz.Tile) -> tz.Tile:
        """The logits in base 2."""
        if self.softcap is None:
            return products * (self.scale * LOG2_E)
        return tz.tanh(products * (self.scale / self.softcap)) * (self.softcap * LOG2_E)

    @tz.function
    def first_key(self, last_key: tz.Index) -> tz.Index:
        return 0 if self.window is None else max(last_key - self.window + 1, 0)

    @tz.function
    def normalizer(self, rows: tz.Value, row_max: tz.Value, row_sum: tz.Value | float) -> tz.Value:
        """The factor of the weighted sum of all values, for these rows of `out`."""
        sink = None if self.sinks is None else self.sinks[rows % self.sinks.shape[0]]
        factor = finalize(row_max, row_sum, sink)[0]
        return factor if self.v_scale is None else factor * self.v_scale


@tz.function
def _config_for(queries: _Queries, is_decode: bool) -> _Config:
    target, group, widths = tz.target(), queries.geometry.group, queries.geometry.widths
    if not target.is_gpu and is_decode:
        lanes = max(target.vector_bytes // 4, 8)
        if queries.indptr is None:
            return _Config(lanes, 64, 1)
        # One token's heads, and so few keys that the prefetches are spread through the arithmetic.
        return _Config(4 if group <= 4 else 8 if group <= 8 else lanes, 32, 1, True)
    if not target.is_gpu:
        return _Config(64, 32, 1) if target.vector_bytes == 64 else _Config(32, 64, 1)
    # Chosen so that heads 128 wide all but fit in the registers; nothing has been timed.
    mma_k = max(target.matrix_atom(tz.bfloat16).shape[2], _MMA_M)
    if is_decode:
        return _Config(_MMA_M, mma_k, THREADS)
    keys = mma_k if max(widths) > 128 or target.wave_size == 32 else 32
    rows = _MMA_M * _PREFILL_THREADS // target.wave_size
    if target.matrix_atom(queries.q.dtype).threads == 1:
        rows = min(rows, _SHARED_QUERY_VALUES // tile_width(max(widths)))
    return _Config(rows, keys, _PREFILL_THREADS)


@tz.function
def _mma_input(tile: tz.Tile, dtype: tz.DType) -> tz.Tile:
    return tile.to(dtype if tz.target().is_gpu else tz.float32)


@tz.kernel
def _check(queries: _Queries, cache: KVCache, window: tz.Index | None) -> None:
    sequence = tz.program_id(0)
    if queries.indptr is not None and cache.lengths is not None:
        first, last, T = queries.indptr[sequence], queries.indptr[sequence + 1], queries.tokens
        is_first, is_last = sequence == 0, sequence == tz.num_programs(0) - 1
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
def _attend(
    queries: _Queries,
    cache: KVCache,
    softmax: _Softmax,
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
    q = _mma_input(gather_heads(queries.q, tz.maximum(rows, 0), widths[0]), queries.q.dtype)
    if not tz.target().is_gpu:  # vectors run along the queries, so that only they are transposed
        q = tz.convert(q.T, tz.target().tile_layout(q.T.shape))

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
        k, v = [_mma_input(each, q.dtype) for each in tiles]
        upcoming = head.sequence, head.kv_head, start + tile.block_n, min(start + 2 * tile.block_n, end)
        if tile.prefetches:
            cache.prefetch(0, *upcoming)
        scores = softmax.scores(tz.dot(q, k.T) if tz.target().is_gpu else tz.dot(k, q).T)
        scores = tz.where(_is_seen(last_key - start, softmax.window, tile.block_n), scores, -math.inf)
        if tile.prefetches:
            cache.prefetch(1, *upcoming)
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
def _merge_splits(queries: _Queries, softmax: _Softmax, partials: list[tz.Tensor]) -> None:
    """Combine one query head's split-KV partials in a fixed order, so that results repeat bit for bit."""
    tz.set_workgroup(THREADS)
    head, group = queries.my_head(), queries.geometry.group
    columns = tz.span(0, tile_width(queries.geometry.widths[1]))
    if head.tokens > queries.decode_tokens():
        return
    for m in range(tz.program_id(0), head.tokens * group, group):
        outputs, lses = [each[tz.program_id(1), m] for each in partials]
        row_max = tz.max(lses.load(tz.span(0, _MAX_SPLITS), -FLOAT_MAX))
        row_max, row_sum, acc = tz.maximum(row_max, -FLOAT_MAX), 0.0, tz.zeros(len(columns))
        for split in range(outputs.shape[0]):
            weight = exp2_diff(lses[split], row_max)
            row_sum, acc = row_sum + weight, acc + outputs[split, columns] * weight
        row = queries.row(head, m)
        queries.out[row, columns] = acc * softmax.normalizer(row, row_max, row_sum)


@tz.kernel
def _recompute_nan_rows(queries: _Queries, cache: KVCache, softmax: _Softmax) -> None:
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
def _decode(queries: _Queries, cache: KVCache, softmax: _Softmax, sequences: tz.Index) -> None:
    group, widths = cache.geometry.group, cache.geometry.widths
    tile, heads = _config_for(queries, True), sequences * queries.kv_heads
    M = min(queries.tokens, queries.decode_tokens()) * group
    # Most of a ragged batch's sequences in decode have one token.
    busy = heads * tz.cdiv(M if queries.indptr is None else group, tile.block_m)
    wanted = _WORKGROUPS_ON_GPU if tz.target().is_gpu else _WORKGROUPS_ON_CPU
    keys = cache.capacity() if softmax.window is None else min(cache.capacity(), softmax.window)
    shortest = _MIN_SPLIT_KEYS if queries.indptr is None else _MIN_RAGGED_SPLIT_KEYS
    # The splits fix the order of the sums, so they depend on the shapes alone.
    splits = tz.clamp(min(wanted // busy, keys // shortest), 1, _MAX_SPLITS)
    partials = [tz.workspace((heads, M, splits, *shape), tz.float32) for shape in (widths[1:], ())]
    _attend[tz.cdiv(M, tile.block_m), heads, splits](queries, cache, softmax, partials, tile)
    _merge_splits[group, heads](queries, softmax, partials)


@tz.function
def _launch(queries: _Queries, cache: KVCache, softmax: _Softmax, sequences: tz.Index) -> None:
    if cache.lengths is not None or cache.starts is not None or cache.table is not None:
        _check[sequences](queries, cache, softmax.window)
    if queries.out.shape[0] == 0:
        return
    has_prefill = queries.tokens > queries.decode_tokens()
    if has_prefill:
        tile = _config_for(queries, False)
        _attend[queries.grid(sequences, tile.block_m)](queries, cache, softmax, None, tile)
    if queries.indptr is not None or not has_prefill:
        _decode(queries, cache, softmax, sequences)
    if softmax.causal and queries.tokens > 1:
        _recompute_nan_rows[queries.grid(sequences, _CHECKED_QUERIES)](queries, cache, softmax)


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
    queries = _Queries(q, out, None, tokens, k.shape[-2], geometry)
    _launch(queries, KVCache(k, v, table, lengths, starts, geometry), _Softmax(factor, causal), sequences)


@tz.program
def varlen_attention_program(
    q: tz.Tensor,
    k: tz.Tensor,
    v: tz.Tensor,
    query_indptr: tz.Tensor,
    lengths: tz.Tensor,
    table: tz.Tensor,
    sinks: tz.Tensor | None,
    out: tz.Tensor,
    tokens: int,
    window: int,
    factor: float,
    softcap: float | None,
    v_scale: float,
    geometry: tz.Const[Geometry],
) -> None:
    """The operator has checked the shapes. `factor` is the softmax scale times k's. `window` 0 is none."""
    cache, sequences = KVCache(k, v, table, lengths, None, geometry), lengths.shape[0]
    tz.require(sequences > 0 or tokens == 0, f"q has {tokens} tokens, but there are no sequences")
    softmax = _Softmax(factor, True, window if window > 0 else cache.capacity(), softcap, sinks, v_scale)
    _launch(_Queries(q, out, query_indptr, tokens, k.shape[-2], geometry), cache, softmax, sequences)
