"""Attention for ragged batches with the masks, scales and cache layouts that `varlen_attention` lacks.

It is one plain tile kernel for every target. The adapters of other libraries' attention call it, since their
caches cannot be re-laid on each call.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats.dtypes import float8_e4m3fn, float8_e4m3fnuz, float32, int8
from terrazzo.host.operands import FLOATS, Operand
from terrazzo.ops.attn.gqa.cache import tile_width
from terrazzo.ops.attn.gqa.checks import check_heads, check_scale, check_softcap
from terrazzo.ops.attn.gqa.queries import MAX_SPLITS, Softmax
from terrazzo.ops.attn.gqa.tiles import empty_softmax
from terrazzo.ops.attn.softmax import LOG2_E, SplitKVEpilogue, finalize, merge_head
from terrazzo.ops.checks import INDICES, check_optional, one_element, whole_number

_BLOCK_M = _BLOCK_N = 32
_THREADS = 128
# The keys are split until there are this many workgroups, or the splits would be too short.
_GPU_WORKGROUPS, _CPU_WORKGROUPS, _MIN_SPLIT_KEYS = 1024, 32, 256
_UNBOUNDED = 2**40
_MAX_GRID = 65535
_CODES = (float8_e4m3fn, float8_e4m3fnuz, int8)


class _Pool(NamedTuple):
    """Keys or values, and their scales. `ragged_attention` describes both."""

    data: tz.Tensor
    scale: tz.Tensor | None

    @tz.function
    def page_size(self) -> tz.Index:
        return self.data.shape[1] * (1 if self.data.ndim == 4 else self.data.shape[2])

    @tz.function
    def load(self, pages: tz.Tile, rows: tz.Tile, head: tz.Index, width: int) -> tz.Tile:
        if self.data.ndim == 4:
            return self.data[:, :, head][pages, rows, tz.span(0, tile_width(width))]
        run, chunk = self.data.shape[2], self.data.shape[5]
        rows, columns = rows[:, None], tz.span(0, tile_width(width))[None, :]
        features = columns // chunk, columns % chunk
        return self.data[:, :, :, head][pages[:, None], rows // run, rows % run, features[0], features[1]]

    @tz.function
    def scaled(self, tile: Any, pages: tz.Tile, rows: tz.Tile, head: tz.Index) -> Any:
        """Multiply each column of a tile by its key's scale."""
        return tile if self.scale is None else tile * self.scale[:, :, head][pages, rows][None, :]


class _Batch(NamedTuple):
    query_indptr: tz.Tensor
    lengths: tz.Tensor
    starts: tz.Tensor | None
    table: tz.Tensor | None

    @tz.function
    def capacity(self, pool: _Pool) -> tz.Index:
        return pool.page_size() * (1 if self.table is None else self.table.shape[1])


class _Scoring(NamedTuple):
    """How products become scores, and how far to each side of its own key a query sees."""

    factor: float
    q_scale: tz.Tensor | None
    softcap: float | None
    slopes: tz.Tensor | None
    left: int
    right: int


@tz.kernel
def _attend(
    q: tz.Tensor,
    k: _Pool,
    v: _Pool,
    batch: _Batch,
    scoring: _Scoring,
    epilogue: SplitKVEpilogue,
    group: int,
    widths: tz.Const[tuple[int, int]],
) -> None:
    tz.set_workgroup(_THREADS)
    out, lse, sinks, partial_out, partial_lse = epilogue
    splits, size = max(partial_out.shape[0], 1), k.page_size()
    (sequence, split), head = divmod(tz.program_id(0), splits), tz.program_id(1)
    first, last = [batch.query_indptr[sequence + i].to(tz.int64) for i in (0, 1)]
    tz.require(
        0 <= first <= last <= q.shape[0],
        f"sequence {sequence} has the queries from {first} to {last}; there are {q.shape[0]}",
    )
    length = batch.lengths[sequence].to(tz.int64)
    start = 0 if batch.starts is None else batch.starts[sequence].to(tz.int64)
    capacity = batch.capacity(k)
    tz.require(
        first == last or 0 <= start <= start + length <= capacity,
        f"sequence {sequence} has {length} keys from {start} on; there is room for {capacity}",
    )
    factor = scoring.factor if scoring.q_scale is None else scoring.factor * scoring.q_scale[0]
    softmax = Softmax(factor, False, softcap=scoring.softcap)
    dtype = out.dtype if q.dtype.bits == 8 else q.dtype
    # Probabilities times the small scales of 8-bit values would underflow in float16.
    weight_dtype = tz.bfloat16 if dtype is tz.float16 and v.data.dtype.bits == 8 else dtype
    for top in range(tz.program_id(2) * _BLOCK_M, (last - first) * group, tz.num_programs(2) * _BLOCK_M):
        queries = tz.span(top, _BLOCK_M)
        tokens, heads = first + queries // group, head * group + queries % group
        own = (tokens + length - last)[:, None]  # the key that each query is aligned with
        tokens = tz.where(tokens < last, tokens, q.shape[0])
        begin = max(first + top // group + length - last - scoring.left, 0)
        end = min(first + (top + _BLOCK_M - 1) // group + length - last + scoring.right + 1, length)
        tile = q[tokens, heads, tz.span(0, tile_width(widths[0]))].to(dtype)
        share = tz.cdiv(max(end - begin, 0), splits * _BLOCK_N) * _BLOCK_N
        state, acc = empty_softmax(_BLOCK_M), tz.zeros((_BLOCK_M, tile_width(widths[1])))
        for low in range(begin + split * share, min(begin + (split + 1) * share, end), _BLOCK_N):
            keys = tz.span(low, _BLOCK_N)
            places = start + tz.minimum(keys, end - 1)  # what lies past the end may be anything
            pages, rows = places // size, places % size
            if batch.table is not None:
                pages = batch.table[sequence][pages].to(tz.int64)
                tz.require(
                    tz.all((pages >= 0) & (pages < k.data.shape[0])),
                    f"sequence {sequence} lists a page that is not one of the cache's {k.data.shape[0]}",
                )
            products = tz.dot(tile, k.load(pages, rows, head, widths[0]).to(dtype).T)
            scores, lag = softmax.scores(k.scaled(products, pages, rows, head)), own - keys[None, :]
            if scoring.slopes is not None:
                scores -= (scoring.slopes[sequence][heads] * LOG2_E)[:, None] * abs(lag).to(tz.float32)
            is_seen = (keys[None, :] < end) & (lag <= scoring.left) & (-lag <= scoring.right)
            state, weights, rescale = state.step(tz.where(is_seen, scores, -math.inf))
            values = v.load(pages, rows, head, widths[1]).to(weight_dtype)
            acc = tz.dot(
                v.scaled(weights, pages, rows, head).to(weight_dtype), values, acc * rescale[:, None]
            )
        columns = tz.span(0, acc.shape[1])
        if splits > 1:
            normalizer, partial_lse[split][tokens, heads] = finalize(*state)
            partial_out[split][tokens, heads, columns] = acc * normalizer[:, None]
        else:
            normalizer, log_sum = finalize(*state, None if sinks is None else sinks[heads])
            out[tokens, heads, columns] = acc * normalizer[:, None]
            if lse is not None:
                lse[tokens, heads] = log_sum / LOG2_E


@tz.kernel
def _merge(epilogue: SplitKVEpilogue, query_indptr: tz.Tensor, width: tz.Const[int]) -> None:
    tz.set_workgroup(_THREADS)
    if query_indptr[0] <= tz.program_id(0) < query_indptr[query_indptr.shape[0] - 1]:
        merge_head(epilogue, tz.program_id(0), tz.program_id(1), width)


@tz.program
def _ragged_attention_program(
    q: tz.Tensor,
    k: _Pool,
    v: _Pool,
    batch: _Batch,
    scoring: _Scoring,
    outputs: tuple[tz.Tensor, tz.Tensor | None, tz.Tensor | None],
    kv_heads: int,
    widths: tz.Const[tuple[int, int]],
) -> None:
    """`outputs` are `out`, `lse` and `sinks`."""
    (T, H, _), sequences, width = q.shape, batch.lengths.shape[0], tile_width(widths[1])
    if sequences == 0 or H == 0:
        return
    # The host cannot read the sequences' sizes, so it launches for twice their mean, and workgroups loop.
    tokens = T if sequences == 1 else tz.cdiv(2 * T, sequences)
    tiles = tz.clamp(tz.cdiv(tokens * (H // kv_heads), _BLOCK_M), 1, _MAX_GRID)
    # The splits fix the order of the sums, so they depend on the shapes alone.
    workgroups = _GPU_WORKGROUPS if tz.target().is_gpu else _CPU_WORKGROUPS
    keys = min(batch.capacity(k), scoring.left + tokens)
    splits = tz.clamp(
        min(workgroups // (sequences * kv_heads * tiles), keys // _MIN_SPLIT_KEYS), 1, MAX_SPLITS
    )
    shape = splits if splits > 1 else 0, T, H
    partials = tz.workspace((*shape, width), tz.float32), tz.workspace(shape, tz.float32)
    epilogue = SplitKVEpilogue(*outputs, *partials)
    _attend[sequences * splits, kv_heads, tiles](q, k, v, batch, scoring, epilogue, H // kv_heads, widths)
    if splits > 1:
        _merge[T, H](epilogue, batch.query_indptr, width)


def _sizes(pool: Operand, dtype: tz.DType) -> tuple[int, ...]:
    """Check a pool, and return its pages, page size, heads and width."""
    axes = (
        ("runs", "run", "KV heads", "chunks", "chunk") if pool.ndim == 6 else ("page size", "KV heads", "D")
    )
    shape = pool.check("pages", *axes, dtypes=(dtype, *_CODES)).shape
    return shape if pool.ndim == 4 else (shape[0], shape[1] * shape[2], shape[3], shape[4] * shape[5])


@tz.operator(mutates="out lse")
def ragged_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    query_indptr: Operand,
    lengths: Operand,
    *,
    starts: Operand | None = None,
    page_table: Operand | None = None,
    window: tuple[int | None, int | None] = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Operand | None = None,
    alibi_slopes: Operand | None = None,
    q_scale: Operand | None = None,
    k_scale: Operand | None = None,
    v_scale: Operand | None = None,
    lse: Operand | None = None,
) -> None:
    """Grouped-query attention, in which each sequence's last query is aligned with its last key.

    Args:
        q: [T, H, D], in a float type or FP8. Tokens that no sequence has are skipped.
        k: [pages, page size, KV heads, D] with any strides, in q's float type, FP8 or int8. Where tokens or
            features are interleaved, it is [pages, runs, run, KV heads, chunks, chunk].
        v: As k, but Dv wide.
        out: [T, H, Dv]. A query that sees no key gives zeros.
        query_indptr: [B + 1]. Sequence b has the queries from element b up to element b + 1.
        lengths: The number of keys in each sequence, [B].
        starts: The place of each sequence's first key, [B], counted through its pages; by default 0.
        page_table: The pages of each sequence, [B, n]. Without one, every key is in the first page.
        window: How many keys a query sees before its own, and after it; None for all. Causal is (None, 0).
        scale: The factor of the scores; by default `D ** -0.5`.
        softcap: If set to c, a scaled score s becomes `c * tanh(s / c)`.
        sinks: [H], a logit for each head that joins its softmax, and has no value.
        alibi_slopes: Float32 [B, H]. A score loses its head's slope times its key's distance from the query.
        q_scale: One float32 that multiplies q.
        k_scale: Float32 [pages, page size, KV heads], which multiplies k.
        v_scale: As k_scale, for v.
        lse: Float32 [T, H], to fill with each softmax's natural log-sum-exp.
    """
    T, H, D = q.check("T", "H", "D", dtypes=(*FLOATS, *_CODES[:2])).shape
    dtype = out.check(T, H, "Dv").dtype if q.dtype.bits == 8 else q.dtype
    (*slots, width), (*v_slots, v_width) = _sizes(k, dtype), _sizes(v, dtype)
    if slots != v_slots or width != D:
        raise ValueError(
            f"k has [pages, page size, heads, width] = {[*slots, width]}, and v {[*v_slots, v_width]}; "
            f"beside q of shape {q.shape} they should differ only in v's width"
        )
    check_heads(q, slots[2], v, v_width)
    out.check(T, H, v_width)
    (B,) = lengths.check("B", dtypes=INDICES).shape
    query_indptr.check(B + 1, dtypes=INDICES)
    check_optional(starts, B, dtypes=INDICES)
    check_optional(page_table, B, "pages of a sequence", dtypes=INDICES)
    check_optional(sinks, H)
    check_optional(alibi_slopes, B, H, dtypes=(float32,))
    check_optional(lse, T, H, dtypes=(float32,))
    for each in (k_scale, v_scale):
        check_optional(each, *slots, dtypes=(float32,))
    left, right = (_UNBOUNDED if n is None else whole_number(n, "window", 0, _UNBOUNDED) for n in window)
    factors = check_scale(scale, D), one_element(q_scale, (float32,)), check_softcap(softcap)
    scoring = _Scoring._make((*factors, alibi_slopes, left, right))
    batch = _Batch._make((query_indptr, lengths, starts, page_table))
    pools = map(_Pool._make, ((k, k_scale), (v, v_scale)))
    _ragged_attention_program(q, *pools, batch, scoring, (out, lse, sinks), slots[2], (D, v_width))
