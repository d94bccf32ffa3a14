"""What the GPU's schedules share: a tile of queries, the keys that it sees, its softmax and its output."""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import KVCache, tile_width
from terrazzo.ops.attn.gqa.queries import Head, Queries, Softmax
from terrazzo.ops.attn.softmax import FLOAT_MAX


class RunningSoftmax(NamedTuple):
    """Each query's largest score so far, and the sum of its weights relative to that."""

    row_max: tz.Tile
    row_sum: tz.Tile

    @tz.function
    def step(self, scores: tz.Value) -> tuple["RunningSoftmax", tz.Tile, tz.Tile]:
        """Take in a tile of scores. Also returns their weights, and the factor for the earlier sums."""
        row_max = tz.maximum(self.row_max, tz.max(scores, axis=1))
        p, rescale = tz.exp2(scores - row_max[:, None]), tz.exp2(self.row_max - row_max)
        return RunningSoftmax(row_max, tz.fma(self.row_sum, rescale, tz.sum(p, axis=1))), p, rescale


@tz.function
def empty_softmax(rows: int) -> RunningSoftmax:
    return RunningSoftmax(tz.full(rows, -FLOAT_MAX, tz.float32), tz.zeros(rows))


@tz.function
def _with_width(rows: tz.Tensor, width: int) -> tz.Tensor:
    return tz.Tensor(rows.pointer, tz.Layout((*rows.shape[:-1], width), rows.layout.stride))


class Problem(NamedTuple):
    queries: Queries
    cache: KVCache
    softmax: Softmax
    decode_tokens: tz.Index  # the most that a sequence in decode has

    @tz.function
    def with_constant_widths(self) -> "Problem":
        """For a kernel, where a mask for a width that only the run time knows would hold registers."""
        queries, cache, widths = self.queries, self.cache, self.cache.geometry.widths
        q, out, k, v = [
            _with_width(*each) for each in zip((*queries[:2], *cache[:2]), widths * 2, strict=True)
        ]
        return Problem(Queries(q, out, *queries[2:]), KVCache(k, v, *cache[2:]), *self[2:])

    @tz.function
    def is_in_prefill(self, tile: "QueryTile") -> bool:
        """Whether a tile has any query, and its sequence is not in decode."""
        tokens = tile.head.tokens
        return tile.first < tokens * self.cache.geometry.group and tokens > self.decode_tokens

    @tz.function
    def queries_in_decode(self, head: Head) -> tz.Index:
        return head.tokens * self.cache.geometry.group if head.tokens <= self.decode_tokens else 0

    @tz.function
    def tile(self, head: Head, first: tz.Index, size: int) -> "QueryTile":
        return QueryTile(*self[:3], head, first, size, *self.cache.key_range(head.sequence))


class QueryTile(NamedTuple):
    """`size` queries of one KV head, from `first` on. Its sequence has `length` keys after its `padding`."""

    queries: Queries
    cache: KVCache
    softmax: Softmax
    head: Head
    first: tz.Index
    size: int
    padding: tz.Index
    length: tz.Index

    @tz.function
    def rows(self) -> tz.Tile:
        rows: tz.Tile = self.queries.row(self.head, tz.span(self.first, self.size))
        return rows

    @tz.function
    def _last_key(self, query: tz.Index | tz.Span) -> Any:
        later = self.head.tokens - 1 - query // self.cache.geometry.group
        return self.length - 1 - tz.maximum(later, 0) * self.softmax.causal

    @tz.function
    def key_range(self) -> tuple[tz.Index, tz.Index]:
        """The start and the end of the keys that any of the queries sees."""
        last = self._last_key(self.first + self.size - 1)
        return self.softmax.first_key(self._last_key(self.first)), max(last + 1, 0)

    @tz.function
    def scores(self, products: tz.Tile, start: tz.Index) -> tz.Value:
        """Scale and mask the products with the keys from `start` on. Most tiles need no mask."""
        scores, count, window = self.softmax.scores(products), products.shape[1], self.softmax.window
        seen_by_all = self.softmax.first_key(self._last_key(self.first + self.size - 1))
        if start < seen_by_all or start + count - 1 > self._last_key(self.first):
            # Relative to the first query's last key, all that varies by thread fits 32 bits.
            last, least = self._last_key(self.first), -self.size - 1
            ahead = (self._last_key(tz.span(self.first, self.size)) - last).to(tz.int32)
            keys, ends = tz.span(0, count)[None, :], ahead + tz.clamp(last - start, least, count).to(tz.int32)
            is_seen = keys <= tz.clamp(ends, -1, count)[:, None]
            if window is not None:
                ends = ahead + tz.clamp(last - start - window, least, count).to(tz.int32)
                is_seen &= keys > tz.clamp(ends, -1, count)[:, None]
            scores = tz.where(is_seen, scores, -math.inf)
        return scores

    @tz.function
    def store(self, acc: tz.Tile, state: RunningSoftmax) -> None:
        rows, heads = self.rows(), self.queries.query_head(self.head, tz.span(self.first, self.size))
        acc *= self.softmax.normalizer(heads, *state)[:, None]
        self.queries.out[rows, tz.span(0, acc.shape[1])] = acc
        if self.may_be_spoilt() and tz.any(tz.isnan(acc)):
            self.recompute_nan_rows()

    @tz.function
    def may_be_spoilt(self) -> bool:
        """Whether a masked value may have met a weight of 0, which gives NaN if the value is not finite."""
        return self.softmax.causal and self.head.tokens > 1

    @tz.function
    def recompute_nan_rows(self) -> None:
        """Recompute each query whose stored result has a NaN, from just the keys that it sees."""
        queries, cache, softmax, head = self.queries, self.cache, self.softmax, self.head
        features, columns = [tz.span(0, tile_width(each)) for each in cache.geometry.widths]
        tz.barrier()
        for m in range(self.first, min(self.first + self.size, head.tokens * cache.geometry.group)):
            row = queries.row(head, m)
            if not tz.any(tz.isnan(queries.out[row, columns].to(tz.float32))):
                continue
            q, last_key = queries.q[row, features].to(tz.float32), self._last_key(m)
            state, acc = empty_softmax(1), tz.zeros((1, len(columns)))
            for key in range(softmax.first_key(last_key), last_key + 1):
                tiles = cache.load_tiles(head.sequence, head.kv_head, tz.span(self.padding + key, 1))
                k, v = [each.to(tz.float32) for each in tiles]
                state, p, rescale = state.step(softmax.scores(tz.sum(k * q[None, :], axis=1, keepdims=True)))
                acc = acc * rescale[:, None] + v * p
                if tz.all(tz.isnan(acc)):
                    break
            tz.barrier()  # every wave has read the row
            factor = softmax.normalizer(queries.query_head(head, m), *state)
            queries.out[row, columns] = acc.reshape(len(columns)) * factor
