"""Prefill on CPUs, which is bound by arithmetic.

Queries run along the lanes, so softmax needs no shuffles and keys are never transposed. A workgroup converts
a tile of K and V once, and each of its blocks of queries then meets just the keys of it that the block sees.
"""

import math
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.attn.gqa.cache import KVCache
from terrazzo.ops.attn.gqa.cpu.vectors import at, convert, filled, larger, outer, padded, store
from terrazzo.ops.attn.gqa.queries import Queries, Softmax
from terrazzo.ops.attn.softmax import FLOAT_MAX, exp2_diff
from terrazzo.ops.gemm.cpu.microkernel import Accumulators, transpose
from terrazzo.ops.packing import panel_rows
from terrazzo.ops.rowwise.rows import prefetch_tile

_BLOCK_N = 64
# A block of queries fills this many registers. With 4 or 8 rows, the microkernel divides a head's width.
_NR_VECTORS = 3
_MAX_BLOCKS, _WORKGROUPS_PER_CORE = 8, 4
_K_UNROLL = 4
# One KV head's rows of q and of the result lie apart, so they are prefetched this far ahead.
_ROWS_AHEAD = 8
# Rows lie an odd number of cache lines apart, so that a column spreads over the sets of the cache.
_ROW_PADDING = 16


@tz.function
def _register_tile() -> tuple[int, int]:
    return min(tz.target().registers // 4, panel_rows()), _NR_VECTORS * panel_rows()


@tz.function
def _vectors() -> list[tz.Lanes]:
    """The lanes of a block's queries, a register at a time."""
    return [at(j * panel_rows()) for j in range(_NR_VECTORS)]


@tz.function
def _multiply(acc: Accumulators, a: tz.Tensor, b: tz.Tensor, low: tz.Index, high: tz.Index) -> Accumulators:
    """`acc + a[:, low:high] @ b[low:high]`, for a range that is a multiple of _K_UNROLL."""
    for start in range(low, high, _K_UNROLL):
        for k in [start + offset for offset in range(_K_UNROLL)]:
            acc = outer(acc, [a[i, k] for i in range(len(acc))], [b[k, some] for some in _vectors()])
    return acc


@tz.function
def _if_seen(bounds: list[tz.Vector], n: tz.Index, value: tz.Value, otherwise: float) -> tz.Vector:
    key = tz.splat(n, panel_rows(), tz.int32)
    return tz.where((bounds[0] <= key) & (key < bounds[1]), value, otherwise)


class _Block(NamedTuple):
    """A block of queries, which run along the last axis of each view."""

    q: tz.Tensor
    acc: tz.Tensor
    row_max: tz.Tensor
    row_sum: tz.Tensor
    begin: tz.Tensor  # of the keys that each query sees
    end: tz.Tensor

    @tz.function
    def pick(self, block: tz.Index) -> "_Block":
        """One block, of views that have a leading axis of blocks."""
        return _Block(*[each.unchecked()[block] for each in self])

    @tz.function
    def bounds(self, start: tz.Index, some: tz.Lanes) -> list[tz.Vector]:
        """The range of keys that each of some queries sees, within the tile at `start`."""
        return [tz.clamp(each[some] - start, 0, _BLOCK_N).to(tz.int32) for each in (self.begin, self.end)]

    @tz.function
    def online_softmax(self, scores: tz.Tensor, low: tz.Index, high: tz.Index) -> list[tz.Value]:
        """Turn scores into unnormalised probabilities in place, and return the output's rescaling factors."""
        old_max = new_max = [self.row_max[some] for some in _vectors()]
        for n in range(low, high):
            new_max = [larger(scores[n, some], new_max[j]) for j, some in enumerate(_vectors())]
        rescale = [exp2_diff(old, new) for old, new in zip(old_max, new_max, strict=True)]
        for j, some in enumerate(_vectors()):
            total = self.row_sum[some] * rescale[j]
            for n in range(low, high):
                scores[n, some] = p = exp2_diff(scores[n, some], new_max[j])
                total += p
            self.row_max[some], self.row_sum[some] = new_max[j], total
        return rescale

    @tz.function
    def attend(self, softmax: Softmax, k: tz.Tensor, v: tz.Tensor, start: tz.Index, is_finite: bool) -> None:
        """Take in the tile of keys from `start`. `is_finite` is whether all of its values are."""
        (mr, nr), vectors = _register_tile(), _vectors()
        low = max(self.begin[0] - start, 0) // mr * mr
        high = min(padded(self.end[nr - 1] - start, mr), _BLOCK_N)
        if low >= high:
            return
        # S = K Q
        scores = tz.shared((_BLOCK_N, nr), tz.float32).unchecked()
        for n in range(low, high, mr):
            products = _multiply([[filled(0)] * len(vectors)] * mr, k[n:], self.q, 0, self.q.shape[0])
            for i in tz.unrolled(mr):
                for j, some in enumerate(vectors):
                    scores[n + i, some] = softmax.scores(products[i][j])
        first_masked = low if self.begin[nr - 1] > start + low else max(self.end[0] - start, low)
        for column in range(0, nr if first_masked < high else 0, panel_rows()):
            bounds = self.bounds(start, at(column))
            for n in range(first_masked, high):
                scores[n, at(column)] = _if_seen(bounds, n, scores[n, at(column)], -math.inf)
        rescale = self.online_softmax(scores, low, high)
        # O += V P. A masked key's probability is 0, which hides only a finite value.
        if first_masked < high and not is_finite:
            for column in range(self.acc.shape[0]):
                for j, some in enumerate(vectors):
                    total, bounds = self.acc[column, some] * rescale[j], self.bounds(start, some)
                    for n in range(low, high):
                        total = tz.fma(_if_seen(bounds, n, v[n, column], 0.0), scores[n, some], total)
                    self.acc[column, some] = total
            return
        for column in range(0, self.acc.shape[0], mr):
            acc = self.acc[column:]
            sums = [[acc[i, some] * rescale[j] for j, some in enumerate(vectors)] for i in range(mr)]
            sums = _multiply(sums, v.T[column:], scores, low, high)
            for i in tz.unrolled(mr):
                for j, some in enumerate(vectors):
                    acc[i, some] = sums[i][j]


@tz.kernel
def _prefill(queries: Queries, cache: KVCache, softmax: Softmax, block_m: int) -> None:
    """Attend for `block_m` queries. Tiles start at multiples of _BLOCK_N, so `block_m` changes no result."""
    (head, first), group, widths = queries.my_tile(block_m), cache.geometry.group, cache.geometry.widths
    M, (mr, nr) = min(head.tokens * group - first, block_m), _register_tile()
    if M <= 0 or head.tokens <= queries.decode_tokens():
        return
    D, Dv = [padded(each, panel_rows()) for each in widths]
    k, v = [tz.shared((_BLOCK_N, each + _ROW_PADDING), tz.float32).unchecked() for each in (D, Dv)]
    floats = [tz.shared((_MAX_BLOCKS, *shape, nr), tz.float32) for shape in ((D,), (Dv,), (), ())]
    blocks = _Block(*floats, *[tz.shared((_MAX_BLOCKS, nr), tz.int64) for _ in range(2)])

    # Load Q, transposed. The last query fills up its block.
    padding, length = cache.key_range(head.sequence)
    for top in range(0, M, nr):
        block = blocks.pick(top // nr)
        for i in range(nr):
            m = first + min(top + i, M - 1)
            prefetch_tile(queries.q, queries.row(head, m + _ROWS_AHEAD), 0, widths[0])
            convert(queries.q.unchecked()[queries.row(head, m)], k[i], widths[0])
            block.begin[i], block.end[i] = softmax.seen_keys(head, m // group, length)
            block.row_max[i], block.row_sum[i] = -FLOAT_MAX, 0
        transpose(k, block.q, nr, D)
        for column in range(Dv):
            block.acc[column, tz.lanes(0, nr)] = 0

    keys, values = cache.matrices(head.sequence, head.kv_head)
    begin, end = blocks.pick(0).begin[0], blocks.pick((M - 1) // nr).end[nr - 1]
    for start in range(begin // _BLOCK_N * _BLOCK_N, end, _BLOCK_N):
        probe = filled(0)
        for n in range(min(padded(end - start, mr), _BLOCK_N)):
            row = cache.row_of(head.sequence, padding + tz.clamp(start + n, begin, end - 1))
            convert(keys[row], k[n], widths[0])
            probe += convert(values[row], v[n], widths[1])
        for top in range(0, M, nr):
            blocks.pick(top // nr).attend(softmax, k, v, start, tz.all(probe == 0))

    # Epilogue: transpose back, normalise and store.
    for top in range(0, M, nr):
        block = blocks.pick(top // nr)
        transpose(block.acc, v, Dv, nr)
        for i in range(min(nr, M - top)):
            row = queries.row(head, first + top + i)
            prefetch_tile(queries.out, queries.row(head, first + top + i + _ROWS_AHEAD), 0, widths[1])
            query_head = queries.query_head(head, first + top + i)
            factor = softmax.normalizer(query_head, block.row_max[i], block.row_sum[i])
            for column in tz.unrolled(0, Dv, panel_rows()):
                store(queries.out.unchecked()[row], column, widths[1] - column, v[i, at(column)] * factor)


@tz.function
def prefill(queries: Queries, cache: KVCache, softmax: Softmax, sequences: tz.Index) -> None:
    """In a program, once the batch has been checked: attend for any sequences that are in prefill."""
    tokens, nr = 0, _register_tile()[1]
    for sequence in range(sequences):
        count = queries.head(sequence, 0).tokens
        tokens += count if count > queries.decode_tokens() else 0
    if tokens > 0:
        blocks = tokens * cache.geometry.group * queries.kv_heads // nr
        block_m = nr * tz.clamp(blocks // (_WORKGROUPS_PER_CORE * tz.num_workers()), 1, _MAX_BLOCKS)
        _prefill[queries.grid(sequences, block_m)](queries, cache, softmax, block_m)
