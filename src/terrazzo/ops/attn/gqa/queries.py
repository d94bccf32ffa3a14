"""What attention's schedules share: where each query lies, which keys it sees, and its softmax.

The queries of all the heads that share a KV head are numbered together, as the rows of one matrix.
"""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import Geometry
from terrazzo.ops.attn.softmax import LOG2_E, finalize

# Up to this many queries for a KV head count as decode, whose keys are split, as in flash-decoding.
_DECODE_QUERIES = 32
MAX_SPLITS = 64


@tz.function
def _divisor(count: Any) -> Any:
    """A GPU divides unsigned words far faster than indices."""
    return max(count.to(tz.uint32), 1)


class Head(NamedTuple):
    """One KV head of one sequence. Its queries are numbered by token, then by query head."""

    sequence: tz.Index
    kv_head: tz.Index
    first_token: tz.Index
    tokens: tz.Index


class Queries(NamedTuple):
    """`q` and `out` are [all tokens * H, width]. Each sequence has `tokens`, or shares them by `indptr`."""

    q: tz.Tensor
    out: tz.Tensor
    indptr: tz.Tensor | None
    tokens: tz.Index
    kv_heads: tz.Index
    geometry: Geometry

    @tz.function
    def head(self, sequence: tz.Index, kv_head: tz.Index) -> Head:
        """Find a sequence's tokens, clamped, since a GPU runs on after a failed check."""
        if self.indptr is None:
            return Head(sequence, kv_head, sequence * self.tokens, self.tokens)
        first, last = [tz.clamp(self.indptr[sequence + i].to(tz.int64), 0, self.tokens) for i in (0, 1)]
        return Head(sequence, kv_head, first, max(last - first, 0))

    @tz.function
    def row(self, head: Head, query: tz.Index | tz.Span) -> Any:
        """A query's row in `q` and `out`, or -1 past the sequence's last token."""
        group = self.geometry.group
        token = query // group
        row = ((head.first_token + token) * self.kv_heads + head.kv_head) * group + query % group
        return tz.where(token < head.tokens, row, -1)

    @tz.function
    def query_head(self, head: Head, query: tz.Index | tz.Span) -> Any:
        return head.kv_head * self.geometry.group + query % self.geometry.group

    @tz.function
    def decode_tokens(self) -> int:
        """The most tokens that a sequence in decode has."""
        return max(_DECODE_QUERIES // self.geometry.group, 0 if self.indptr is None else 1)

    @tz.function
    def grid(self, sequences: tz.Index, block_m: tz.Index) -> tuple[tz.Index, tz.Index]:
        """A grid with a workgroup for every tile of queries. `my_tile` says which."""
        queries = self.tokens * self.geometry.group
        if self.indptr is None:
            return tz.cdiv(queries, block_m), sequences * self.kv_heads
        return queries // block_m + sequences, self.kv_heads

    @tz.function
    def count_tiles(self, sequences: tz.Index, block_m: tz.Index) -> tz.Index:
        tiles, heads = self.grid(sequences, block_m)
        return tiles * heads

    @tz.function
    def my_tile(self, block_m: tz.Index) -> tuple[Head, tz.Index]:
        """This workgroup's head in a `grid`, and its first query, which may lie past the head's last."""
        tile = tz.num_programs(0) - 1 - tz.program_id(0)  # the longest go first
        if self.indptr is None:
            return self.my_head(), tile * block_m
        return self._find(tile, tz.program_id(1), block_m)

    @tz.function
    def tile_at(self, number: Any, block_m: tz.Index) -> tuple[Head, tz.Index]:
        """Like `my_tile`, for a `grid` that is numbered by KV head first, so that all long tiles go early."""
        rest, kv_head = divmod(number.to(tz.uint32), _divisor(self.kv_heads))
        tiles = self.grid(0 if self.indptr is None else self.indptr.shape[0] - 1, block_m)[0]
        if self.indptr is not None:
            return self._find(tiles - 1 - rest, kv_head.to(tz.int64), block_m)
        sequence, tile = [each.to(tz.int64) for each in divmod(rest, _divisor(tiles))]
        return self.head(sequence, kv_head.to(tz.int64)), (tiles - 1 - tile) * block_m

    @tz.function
    def _find(self, tile: tz.Index, kv_head: tz.Index, block_m: tz.Index) -> tuple[Head, tz.Index]:
        assert self.indptr is not None
        # Sequence b's tiles are numbered from `indptr[b] * group // block_m + b`. Search for the owner.
        low, high, base = 0, self.indptr.shape[0] - 1, 0
        while high - low > 1:
            middle = (low + high) // 2
            start = self.indptr[middle].to(tz.int64) * self.geometry.group // block_m + middle
            low, high, base = (middle, high, start) if 0 <= start <= tile else (low, middle, base)
        return self.head(low, kv_head), (tile - base) * block_m

    @tz.function
    def my_head(self) -> Head:
        """This workgroup's head, in a grid whose second axis has every KV head of every sequence."""
        sequence, kv_head = divmod(tz.program_id(1), self.kv_heads)
        return self.head(sequence, kv_head)


class Softmax(NamedTuple):
    """Which keys a query sees, and how their products become weights. None turns a feature off."""

    scale: float
    causal: bool
    window: tz.Index | None = None
    softcap: float | None = None
    sinks: tz.Tensor | None = None
    v_scale: float | None = None

    @tz.function
    def scores(self, products: tz.Value) -> tz.Value:
        """The logits in base 2."""
        factor = self.scale * LOG2_E
        if self.softcap is not None:
            products, factor = tz.tanh(products * (self.scale / self.softcap)), self.softcap * LOG2_E
        # `fast_math` could fuse a plain product into `score - max`, which is then far from 0 for a huge max.
        return tz.fma(products, factor, 0.0) if tz.target().is_gpu else products * factor

    @tz.function
    def first_key(self, last_key: tz.Index) -> tz.Index:
        return 0 if self.window is None else max(last_key - self.window + 1, 0)

    @tz.function
    def seen_keys(self, head: Head, token: tz.Index, length: tz.Index) -> tuple[tz.Index, tz.Index]:
        """The range of a sequence's `length` keys that one of its tokens sees."""
        end = tz.clamp(length - head.tokens + token + 1, 0, length) if self.causal else length
        return self.first_key(end - 1), end

    @tz.function
    def normalizer(self, heads: tz.Value | int, row_max: tz.Value, row_sum: tz.Value | float) -> tz.Value:
        """The factor of the weighted sum of all values, for queries of these heads."""
        sink = None if self.sinks is None else self.sinks[heads]
        factor = finalize(row_max, row_sum, sink)[0]
        return factor if self.v_scale is None else factor * self.v_scale
