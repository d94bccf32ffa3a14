"""Decode on CPUs, which is bound by memory.

One token has too few queries to fill the lanes, so features run along them, and the cache is read in place.
The hardware cannot guess the next page, so each product prefetches the next one's operand, at an even pace.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import Geometry, KVCache
from terrazzo.ops.attn.gqa.cpu.vectors import at, convert, filled, larger, load, outer, padded, store
from terrazzo.ops.attn.gqa.queries import MAX_SPLITS, Head, Queries, Softmax
from terrazzo.ops.attn.softmax import FLOAT_MAX, exp2_diff
from terrazzo.ops.cpu_atoms import pin
from terrazzo.ops.packing import CACHE_LINE, panel_rows
from terrazzo.ops.rowwise.rows import my_share, prefetch_tile, workgroups_for

_BLOCK_N = 32
# Each head has this many accumulators: for as many keys, and then for as many registers of V's features.
_PER_HEAD = 4
# The rows of up to this many keys are found at once, and splits are multiples of it.
_RUN = 16
# The keys are split until there are this many workgroups, or the splits have so few keys. Each split costs
# a merge, so only a few are short.
_SPLITTING = (16, 128), (256, 512)
# Fewer keys than this, over all KV heads, take less time than handing some to another thread.
_MIN_SHARED_KEYS = 64
# A head's partial result is its weighted values, and then a cache line that ends in these.
_RESCALE, _MAX, _SUM = -3, -2, -1


class _Split(NamedTuple):
    """A range of the keys that one token sees with one KV head. It may be empty."""

    head: Head
    token: tz.Index
    begin: tz.Index
    end: tz.Index


@tz.function
def _partial_shape(geometry: Geometry) -> tuple[int, int, int]:
    """A split's result: the fewest equal blocks of heads that fit the registers, their heads, and columns."""
    blocks, line = tz.cdiv(geometry.group, tz.target().registers // (_PER_HEAD + 1)), CACHE_LINE // 4
    return blocks, tz.cdiv(geometry.group, blocks), padded(geometry.widths[1], line) + line


@tz.function
def _find_rows(cache: KVCache, split: _Split, rows: tz.Tensor) -> None:
    """List the rows of a split's first tile. The last of them is repeated to fill the tile."""
    count, n = min(split.end - split.begin, _BLOCK_N), 0
    size = _RUN if cache.table is None else cache.geometry.page_size
    while n < count:
        key = split.begin + n
        rows[tz.lanes(n, _RUN)] = cache.row_of(split.head.sequence, key) + tz.vector(range(_RUN), tz.int64)
        n += min(size - key % size, _RUN)
    rows[tz.lanes(count, _BLOCK_N)] = cache.row_of(split.head.sequence, split.begin + count - 1)


@tz.function
def _fold(a: tz.Vector, b: tz.Vector, picks: tuple[int, ...]) -> tz.Vector:
    """In each four lanes, add the upper two to the lower two. `picks` orders a's 0 and 1, and b's 2 and 3."""
    low = [first + pick % 2 + pick // 2 * len(a) for first in range(0, len(a), 4) for pick in picks]
    return tz.permute(a, low, b) + tz.permute(a, [lane + 2 for lane in low], b)


@tz.function
def _sums(a: tz.Vector, b: tz.Vector, c: tz.Vector, d: tz.Vector) -> tz.Vector:
    """The sum of each of four vectors. Adjacent lanes are never added, which would be a slow `haddps`."""
    sums = _fold(_fold(a, b, (0, 2, 1, 3)), _fold(c, d, (0, 2, 1, 3)), (0, 1, 2, 3))
    for half in [each for each in (8, 4) if each < len(sums)]:
        sums = sums[:half] + sums[half:]
    return sums


@tz.function
def _add_product(acc: list[tz.Vector], features: tz.Vector, by_head: list[tz.Vector]) -> list[tz.Vector]:
    """The sums are pinned, so that LLVM does not load the next features early: no register is spare."""
    return [pin(each.bitcast(tz.int16)).bitcast(tz.float32) for each in outer([acc], [features], by_head)[0]]


@tz.function
def _dots(q: tz.Tensor, keys: Sequence[tz.Tensor], width: int) -> list[tz.Vector]:
    """For each row of q, its products with the keys."""
    heads, whole = range(q.shape[0]), width // panel_rows() * panel_rows()
    acc = [[filled(0)] * len(heads)] * len(keys)
    for start in range(0, whole, panel_rows()):
        some = [q[h, at(start)] for h in heads]
        acc = [_add_product(acc[i], key[at(start)].to(tz.float32), some) for i, key in enumerate(keys)]
    if whole < width:
        some = [q[h, at(whole)] for h in heads]
        acc = [_add_product(acc[i], load(key, whole, width - whole), some) for i, key in enumerate(keys)]
    return [_sums(*[row[h] for row in acc]) for h in heads]


@tz.function
def _online_softmax(softmax: Softmax, scores: tz.Tensor, count: tz.Index, partial: tz.Tensor) -> None:
    """Turn one head's products into unnormalised probabilities in place, and update its statistics."""
    best: tz.Value = filled(partial[_MAX])
    lanes, total = panel_rows(), filled(0)
    for n in range(0, count, lanes):
        scores[at(n)] = some = softmax.scores(scores[at(n)])
        best = larger(some, best)
    for half in [each for each in (8, 4, 2, 1) if each < lanes]:
        best = larger(best, tz.permute(best, [lane ^ half for lane in range(lanes)]))  # type: ignore[arg-type]
    scores[at(count)] = -math.inf
    for n in range(0, count, lanes):
        scores[at(n)] = p = exp2_diff(scores[at(n)], best)
        total += p
    partial[_RESCALE] = rescale = exp2_diff(partial[_MAX], best[0])
    partial[_MAX], partial[_SUM] = best[0], partial[_SUM] * rescale + tz.sum(total)


class _Tile(NamedTuple):
    """Up to _BLOCK_N keys, as a list of rows of K and V."""

    k: tz.Tensor
    v: tz.Tensor
    rows: tz.Tensor
    keys: tz.Index


@tz.function
def _tile(cache: KVCache, split: _Split, rows: tz.Tensor) -> _Tile:
    """The first tile of a split that is not empty. It lists its rows in `rows`."""
    _find_rows(cache, split, rows)
    k, v = cache.matrices(split.head.sequence, split.head.kv_head)
    return _Tile(k, v, rows, min(split.end - split.begin, _BLOCK_N))


@tz.function
def _add_values(
    p: tz.Tensor,
    tile: _Tile,
    ahead: _Tile,
    out: tz.Tensor,
    start: tz.Index,
    width: int,
    widths: tuple[int, int],
) -> None:
    """O += P V for `width` columns from `start`, while this pass's share of the next K is prefetched."""
    heads, columns, step = range(p.shape[0]), range(0, width, panel_rows()), _PER_HEAD * panel_rows()
    passes = tz.cdiv(widths[1], step)
    share = tz.cdiv(widths[0], passes)
    acc = [[out[h, at(start + column)] * out[h, _RESCALE] for h in heads] for column in columns]
    for n in range(tile.keys):
        key, part = divmod(start // step * tile.keys + n, passes)
        prefetch_tile(ahead.k, ahead.rows[key], part * share, share)
        weights, row = [filled(p[h, n]) for h in heads], tile.v[:, start:][tile.rows[n]]
        acc = [
            _add_product(acc[i], load(row, column, width - column), weights)
            for i, column in enumerate(columns)
        ]
    for column, sums in zip(columns, acc, strict=True):
        for h, each in enumerate(sums):
            out[h, at(start + column)] = each


@tz.function
def _attend_tile(
    q: tz.Tensor, softmax: Softmax, tile: _Tile, ahead: _Tile, out: tz.Tensor, widths: tuple[int, int]
) -> None:
    """Take a tile into the partial results of a block of heads."""
    scores = tz.private((q.shape[0], _BLOCK_N + panel_rows()), tz.float32).unchecked()
    # S = Q K, while V is prefetched
    for n in range(0, padded(tile.keys, panel_rows()), _PER_HEAD):
        rows = [tile.rows[n + i] for i in range(_PER_HEAD)]
        for row in rows:
            prefetch_tile(tile.v, row, 0, widths[1])
        for h, products in enumerate(_dots(q, [tile.k[row] for row in rows], widths[0])):
            scores[h, tz.lanes(n, _PER_HEAD)] = products
    for h in range(q.shape[0]):
        _online_softmax(softmax, scores[h], tile.keys, out[h])
    step = _PER_HEAD * panel_rows()
    whole = widths[1] // step * step
    for start in range(0, whole, step):
        _add_values(scores, tile, ahead, out, start, step, widths)
    if whole < widths[1]:
        _add_values(scores, tile, ahead, out, whole, widths[1] - whole, widths)


@tz.function
def _split(
    queries: Queries, cache: KVCache, softmax: Softmax, shape: Sequence[tz.Index], item: tz.Index
) -> _Split:
    """The keys of one item of a grid, whose `shape` counts sequences, tokens, KV heads and splits."""
    _, tokens, kv_heads, splits = shape
    rest, number = divmod(item, splits)
    rest, kv_head = divmod(rest, kv_heads)
    sequence, token = divmod(rest, tokens)
    head, (padding, length) = queries.head(sequence, kv_head), cache.key_range(sequence)
    begin, end = softmax.seen_keys(head, token, length if token < head.tokens <= tokens else 0)
    size = padded(tz.cdiv(end - begin, splits), _RUN)
    return _Split(
        head, token, padding + begin + number * size, padding + min(begin + (number + 1) * size, end)
    )


@tz.function
def _attend_split(
    queries: Queries, cache: KVCache, softmax: Softmax, split: _Split, following: _Split, out: tz.Tensor
) -> None:
    """Take in all the tiles of a split. The last of them prefetches the keys of `following`."""
    group, widths, (blocks, heads, _) = cache.geometry.group, cache.geometry.widths, out.shape
    rows = tz.private((2, 2 * _BLOCK_N), tz.int64).unchecked()
    tile = _tile(cache, split, rows[0])
    for n in range(tile.keys):
        prefetch_tile(tile.k, tile.rows[n], 0, widths[0])
    q = tz.private((blocks, heads, padded(widths[0], panel_rows())), tz.float32).unchecked()
    for h in range(blocks * heads):
        row = queries.row(split.head, split.token * group + min(h, group - 1))
        convert(queries.q.unchecked()[row], q[h // heads, h % heads], widths[0])
    for start in range(split.begin + _BLOCK_N, split.end + _BLOCK_N, _BLOCK_N):
        rest = _Split(split.head, split.token, min(start, split.end - 1), split.end)
        if start >= split.end and following.begin < following.end:
            rest = following
        ahead = _tile(cache, rest, rows[(start - split.begin) // _BLOCK_N % 2])
        for block in range(blocks):
            _attend_tile(q[block], softmax, tile, ahead, out[block], widths)
        tile = ahead


@tz.function
def _finish(queries: Queries, softmax: Softmax, head: Head, token: tz.Index, partials: tz.Tensor) -> None:
    """Store a token's results. Its splits are combined in a fixed order, so that they repeat bit for bit."""
    group, width = queries.geometry.group, queries.geometry.widths[1]
    heads, columns = _partial_shape(queries.geometry)[1], range(0, width, panel_rows())
    for h in range(group):
        parts = partials[:, h // heads, h % heads]
        row_max, row_sum, acc = parts[0, _MAX], 0.0, [[filled(0)] * len(columns)]
        for split in range(1, parts.shape[0]):
            row_max = larger(parts[split, _MAX], row_max)
        for split in range(parts.shape[0]):
            weight = exp2_diff(parts[split, _MAX], row_max)
            row_sum += parts[split, _SUM] * weight
            acc = outer(acc, [weight], [parts[split, at(column)] for column in columns])
        row = queries.row(head, token * group + h)
        factor = softmax.normalizer(queries.query_head(head, h), row_max, row_sum)
        for column, each in zip(columns, acc[0], strict=True):
            store(queries.out.unchecked()[row], column, width - column, each * factor)


@tz.kernel
def _decode(
    queries: Queries, cache: KVCache, softmax: Softmax, shape: tuple[int, ...], partials: tz.Tensor
) -> None:
    items, (blocks, heads, columns) = partials.shape[0], _partial_shape(cache.geometry)
    first, last = my_share(items)
    for item in range(first, last):
        split = _split(queries, cache, softmax, shape, item)
        out = partials.unchecked()[item].reshape(blocks, heads, columns)
        for h in range(blocks * heads):
            for column in tz.unrolled(0, columns, panel_rows()):
                out[h // heads, h % heads, at(column)] = 0
            out[h // heads, h % heads, _MAX] = -FLOAT_MAX
        if split.begin < split.end:
            # A thread mostly goes on to the next item.
            following = _split(queries, cache, softmax, shape, min(item + 1, items - 1))
            _attend_split(queries, cache, softmax, split, following, out)
        if shape[3] == 1 and split.token < split.head.tokens <= shape[1]:
            _finish(
                queries,
                softmax,
                split.head,
                split.token,
                partials.unchecked()[item : item + 1].reshape(1, *out.shape),
            )


@tz.kernel
def _merge_splits(queries: Queries, softmax: Softmax, shape: tuple[int, ...], partials: tz.Tensor) -> None:
    sequences, tokens, kv_heads, splits = shape
    first, last = my_share(sequences * kv_heads)
    for item in range(first, last):
        head = queries.head(*divmod(item, kv_heads))
        for token in range(head.tokens if head.tokens <= tokens else 0):
            start = ((head.sequence * tokens + token) * kv_heads + head.kv_head) * splits
            _finish(
                queries,
                softmax,
                head,
                token,
                partials.unchecked()[start:].reshape(splits, *_partial_shape(queries.geometry)),
            )


@tz.function
def _splits_for(heads: tz.Index, keys: tz.Index) -> tz.Index:
    """The splits fix the order of the sums, so they depend on the sizes alone, and not on the threads."""
    splits = tz.clamp(
        max(min(items // heads, tz.cdiv(keys, size)) for items, size in _SPLITTING), 1, MAX_SPLITS
    )
    return splits + heads * splits % 2 * (keys >= 2 * _BLOCK_N)  # two threads get equal shares


@tz.function
def decode(queries: Queries, cache: KVCache, softmax: Softmax, sequences: tz.Index) -> None:
    """In a program, once the batch has been checked: attend for any sequences that are in decode."""
    most_tokens: tz.Index = 0
    most_keys: tz.Index = 0
    tokens = keys = 0
    for sequence in range(sequences):
        head = queries.head(sequence, 0)
        if 0 < head.tokens <= queries.decode_tokens():
            begin, end = softmax.seen_keys(head, head.tokens - 1, cache.key_range(sequence)[1])
            tokens, keys = tokens + head.tokens, keys + head.tokens * (end - begin)
            most_tokens, most_keys = max(most_tokens, head.tokens), max(most_keys, end - begin)
    if tokens == 0:
        return
    kv_heads, geometry = queries.kv_heads, cache.geometry
    splits = _splits_for(tokens * kv_heads, most_keys)
    shape, items = (sequences, most_tokens, kv_heads, splits), sequences * most_tokens * kv_heads * splits
    partials = tz.workspace((items, *_partial_shape(geometry)), tz.float32)
    _decode[items if keys * kv_heads >= _MIN_SHARED_KEYS else 1](queries, cache, softmax, shape, partials)
    if splits > 1:
        elements = tokens * kv_heads * splits * geometry.group * geometry.widths[1]
        _merge_splits[workgroups_for(sequences * kv_heads, elements)](queries, softmax, shape, partials)
