"""Flash attention for every target. The queries of all the heads that share a KV head are one tile's rows."""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import Cache, Geometry, check_pages, gather_heads, tile_width
from terrazzo.ops.attn.mla.softmax import LARGEST, LOG2_E, closing, weight
from terrazzo.ops.rowwise.rows import THREADS, is_cpu

# With at most this many queries for a KV head, tiles are short, and the keys are split among workgroups:
# until there are enough of those, but into parts that are worth merging.
_DECODE_QUERIES = 32
_WORKGROUPS_ON_CPU, _WORKGROUPS_ON_GPU = 64, 1024
_MIN_SPLIT_KEYS, _MAX_SPLITS = 256, 64
_MATRIX_ROWS, _PREFILL_THREADS = 16, 256
_CHECKED_QUERIES = 32


class _Tile(NamedTuple):
    queries: int
    keys: int
    threads: int


class _Queries(NamedTuple):
    """`q` and `out` are [B * T * H, width]. A KV head's queries are numbered by token, then by head."""

    q: tz.Tensor
    out: tz.Tensor
    tokens: Any
    kv_heads: Any
    geometry: Geometry

    @tz.function
    def row(self, sequence: Any, kv_head: Any, query: Any) -> Any:
        """In `q` and `out`, or -1."""
        group = self.geometry.group
        token, member = query // group, query % group
        row = ((sequence * self.tokens + token) * self.kv_heads + kv_head) * group + member
        return tz.where(token < self.tokens, row, -1)


@tz.function
def _tile_for(widths: tuple[int, int], is_decode: bool) -> _Tile:
    if is_cpu() and is_decode:
        return _Tile(max(tz.target().vector_bytes // 4, 8), 64, 1)
    if is_cpu():
        return _Tile(64, 32, 1) if tz.target().vector_bytes == 64 else _Tile(32, 64, 1)
    # Chosen so that heads 128 wide all but fit in the registers; nothing has been timed.
    shallowest = max(tz.target().matrix_atom(tz.bfloat16).shape[2], _MATRIX_ROWS)
    if is_decode:
        return _Tile(_MATRIX_ROWS, shallowest, THREADS)
    keys = shallowest if max(widths) > 128 or tz.target().wave_size == 32 else 32
    return _Tile(_MATRIX_ROWS * _PREFILL_THREADS // tz.target().wave_size, keys, _PREFILL_THREADS)


@tz.function
def _operand(tile: Any) -> Any:
    return tile.to(tz.float32) if is_cpu() else tile


@tz.function
def _key_range(cache: Cache, lengths: Any, starts: Any, sequence: Any) -> Any:
    """A sequence's first key after its padding, and the number of keys from there."""
    length = cache.length(lengths, sequence)
    padding = 0 if starts is None else tz.clamp(starts[sequence].to(tz.int64), 0, length)
    return padding, length - padding


@tz.kernel
def _attend(
    queries: _Queries,
    cache: Cache,
    lengths: tz.Tensor | None,
    starts: tz.Tensor | None,
    factor: float,
    causal: bool,
    parts: Any,
    tile: tz.Const[_Tile],
) -> None:
    """One tile of queries and one split of the keys. `parts` is None, or takes each split's result."""
    tz.set_workgroup(tile.threads)
    (sequence, kv_head), split = divmod(tz.program_id(1), queries.kv_heads), tz.program_id(2)
    group, widths = cache.geometry.group, cache.geometry.widths
    first = (tz.num_programs(0) - 1 - tz.program_id(0)) * tile.queries  # the longest go first
    numbers = tz.span(first, tile.queries)
    rows = queries.row(sequence, kv_head, numbers)
    q = _operand(gather_heads(queries.q, tz.maximum(rows, 0), widths[0]))
    if is_cpu():  # vectors run along the queries, so that only they are transposed
        q = tz.convert(q.T, tz.target().tile_layout(q.T.shape))

    padding, length = _key_range(cache, lengths, starts, sequence)
    lead = length - queries.tokens if causal else length
    last_seen = tz.minimum(numbers // group + lead, length - 1)
    end = tz.clamp((first + tile.queries - 1) // group + lead + 1, 0, length)
    share = tz.cdiv(end, tz.num_programs(2) * tile.keys) * tile.keys

    peak, mass = tz.full(tile.queries, -LARGEST, tz.float32), tz.zeros(tile.queries)
    total = tz.zeros((tile.queries, tile_width(widths[1])))
    for start in range(split * share, min((split + 1) * share, end), tile.keys):
        keys = tz.minimum(tz.span(start, tile.keys), end - 1)  # what lies past the end may be anything
        k, v = [_operand(each) for each in cache.tiles(sequence, kv_head, keys + padding)]
        scores = (tz.dot(k, q).T if is_cpu() else tz.dot(q, k.T)) * (factor * LOG2_E)
        is_seen = (
            tz.span(0, tile.keys).to(tz.int32)[None, :]
            <= tz.clamp(last_seen - start, -1, tile.keys).to(tz.int32)[:, None]
        )
        scores = tz.where(is_seen, scores, -math.inf)
        previous, peak = peak, tz.maximum(peak, tz.max(scores, axis=1))
        weights, shrinkage = weight(scores, peak[:, None]), weight(previous, peak)
        mass = mass * shrinkage + tz.sum(weights, axis=1)
        total = tz.dot(weights.to(v.dtype), v, total * shrinkage[:, None])

    normalizer, log_mass = closing(peak, mass)
    out = queries.out if parts is None else parts[0][split]
    out[rows, tz.span(0, total.shape[1])] = total * normalizer[:, None]
    if parts is not None:
        parts[1][split, rows] = log_mass


@tz.kernel
def _merge_splits(outputs: tz.Tensor, log_masses: tz.Tensor, out: tz.Tensor, width: tz.Const[int]) -> None:
    tz.set_workgroup(THREADS)
    row, columns = tz.program_id(0), tz.span(0, width)
    peak = tz.max(log_masses.load((tz.span(0, _MAX_SPLITS), row), -LARGEST))
    peak, mass, total = tz.maximum(peak, -LARGEST), 0.0, tz.zeros(width)
    for split in range(outputs.shape[0]):
        share = weight(log_masses[split, row], peak)
        mass, total = mass + share, total + outputs[split, row, columns] * share
    out[row, columns] = total * closing(peak, mass)[0]


@tz.kernel
def _recompute_nan_rows(
    queries: _Queries, cache: Cache, lengths: tz.Tensor | None, starts: tz.Tensor | None, factor: float
) -> None:
    """Computes each causal query whose result has a NaN again, from just the keys that it sees.

    In `_attend` a masked value meets a weight of 0, which gives NaN if the value is not finite. Guarding
    against that there would cost registers.
    """
    tz.set_workgroup(THREADS)
    (sequence, kv_head), group = divmod(tz.program_id(1), queries.kv_heads), cache.geometry.group
    features, columns = [tz.span(0, tile_width(each)) for each in cache.geometry.widths]
    padding, length = _key_range(cache, lengths, starts, sequence)
    first = tz.program_id(0) * _CHECKED_QUERIES
    for number in range(first, min(first + _CHECKED_QUERIES, queries.tokens * group)):
        row = queries.row(sequence, kv_head, number)
        if tz.any(tz.isnan(queries.out[row, columns].to(tz.float32))):
            q, end = queries.q[row, features].to(tz.float32), number // group + length - queries.tokens + 1
            peak, mass, total = tz.full(1, -LARGEST, tz.float32), tz.zeros(1), tz.zeros(len(columns))
            for key in range(end):
                k, v = [
                    each.to(tz.float32) for each in cache.tiles(sequence, kv_head, tz.span(padding + key, 1))
                ]
                score = tz.sum(k * q[None, :], axis=1) * (factor * LOG2_E)
                previous, peak = peak, tz.maximum(peak, score)
                share, shrinkage = weight(score, peak), weight(previous, peak)
                mass, total = mass * shrinkage + share, total * shrinkage + v.reshape(len(columns)) * share
                if tz.all(tz.isnan(total)):
                    break
            queries.out[row, columns] = total * closing(peak, mass)[0]


@tz.kernel
def _check_lengths(cache: Cache, lengths: tz.Tensor | None, starts: tz.Tensor | None) -> None:
    sequence, capacity = tz.program_id(0), cache.capacity()
    length = capacity if lengths is None else lengths[sequence].to(tz.int64)
    tz.require(0 <= length <= capacity, f"lengths[{sequence}] is {length}; it should be from 0 to {capacity}")
    start = 0 if starts is None else starts[sequence].to(tz.int64)
    tz.require(0 <= start <= length, f"starts[{sequence}] is {start}; it should be from 0 to {length}")
    if cache.table is not None:
        pages = cache.k.shape[0] // cache.geometry.page_size
        check_pages(cache.table, sequence, 0, tz.cdiv(length, cache.geometry.page_size), pages)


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
    """`factor` is the scale of the scores."""
    group, widths = geometry.group, geometry.widths
    cache, kv_heads = Cache(k, v, table, geometry), k.shape[-2]
    if lengths is not None or starts is not None or table is not None:
        _check_lengths[sequences](cache, lengths, starts)
    if out.shape[0] == 0:
        return
    queries, pairs = _Queries(q, out, tokens, kv_heads, geometry), sequences * kv_heads
    if tokens * group > _DECODE_QUERIES:
        tall = _tile_for(widths, False)
        _attend[tz.cdiv(tokens * group, tall.queries), pairs](
            queries, cache, lengths, starts, factor, causal, None, tall
        )
    else:
        tile = _tile_for(widths, True)
        tiles, wanted = (
            tz.cdiv(tokens * group, tile.queries),
            _WORKGROUPS_ON_CPU if is_cpu() else _WORKGROUPS_ON_GPU,
        )
        # From the shapes alone, since the order of the sums follows from it.
        splits = tz.clamp(min(wanted // (tiles * pairs), cache.capacity() // _MIN_SPLIT_KEYS), 1, _MAX_SPLITS)
        parts = (
            tz.workspace((splits, *out.shape), tz.float32),
            tz.workspace((splits, out.shape[0]), tz.float32),
        )
        _attend[tiles, pairs, splits](queries, cache, lengths, starts, factor, causal, parts, tile)
        _merge_splits[out.shape[0]](*parts, out, tile_width(widths[1]))
    if causal and tokens > 1:
        _recompute_nan_rows[tz.cdiv(tokens * group, _CHECKED_QUERIES), pairs](
            queries, cache, lengths, starts, factor
        )
