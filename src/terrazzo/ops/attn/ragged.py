"""Attention for ragged batches with the masks, scales and cache layouts that `varlen_attention` lacks.

It is one plain tile kernel for every target, with no split of the keys. The adapters of other libraries'
attention call it, since their caches cannot be re-laid on each call.
"""

import math
from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.formats.dtypes import float8_e4m3fn, float8_e4m3fnuz, float32, int8
from terrazzo.host.operands import FLOATS, Operand
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH, tile_width
from terrazzo.ops.attn.softmax import FLOAT_MAX, LOG2_E, exp2_diff, finalize
from terrazzo.ops.checks import INDICES, check_optional, finite_number, one_element, whole_number

_BLOCK_M = _BLOCK_N = 32
_THREADS = 128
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


class _Softmax(NamedTuple):
    factor: float
    q_scale: tz.Tensor | None
    softcap: float | None
    sinks: tz.Tensor | None
    left: int
    right: int


@tz.kernel
def _attend(
    q: tz.Tensor,
    k: _Pool,
    v: _Pool,
    batch: _Batch,
    softmax: _Softmax,
    out: tz.Tensor,
    lse: tz.Tensor | None,
    group: int,
    widths: tz.Const[tuple[int, int]],
) -> None:
    tz.set_workgroup(_THREADS)
    sequence, head, size = tz.program_id(0), tz.program_id(1), k.page_size()
    first, last = [batch.query_indptr[sequence + i].to(tz.int64) for i in (0, 1)]
    tz.require(
        0 <= first <= last <= q.shape[0],
        f"sequence {sequence} has the queries from {first} to {last}; there are {q.shape[0]}",
    )
    length = batch.lengths[sequence].to(tz.int64)
    start = 0 if batch.starts is None else batch.starts[sequence].to(tz.int64)
    capacity = size * (1 if batch.table is None else batch.table.shape[1])
    tz.require(
        first == last or 0 <= start <= start + length <= capacity,
        f"sequence {sequence} has {length} keys from {start} on; there is room for {capacity}",
    )
    factor = softmax.factor if softmax.q_scale is None else softmax.factor * softmax.q_scale[0]
    dtype = out.dtype if q.dtype.bits == 8 else q.dtype
    # Probabilities times the small scales of 8-bit values would underflow in float16.
    weight_dtype = tz.bfloat16 if dtype is tz.float16 and v.data.dtype.bits == 8 else dtype
    for top in range(tz.program_id(2) * _BLOCK_M, (last - first) * group, tz.num_programs(2) * _BLOCK_M):
        queries = tz.span(top, _BLOCK_M)
        tokens, heads = first + queries // group, head * group + queries % group
        own = (tokens + length - last)[:, None]  # the key that each query is aligned with
        tokens = tz.where(tokens < last, tokens, q.shape[0])
        begin = max(first + top // group + length - last - softmax.left, 0)
        end = min(first + (top + _BLOCK_M - 1) // group + length - last + softmax.right + 1, length)
        tile = q[tokens, heads, tz.span(0, tile_width(widths[0]))].to(dtype)
        row_max, row_sum = tz.full(_BLOCK_M, -FLOAT_MAX, tz.float32), tz.zeros(_BLOCK_M)
        acc = tz.zeros((_BLOCK_M, tile_width(widths[1])))
        for low in range(begin, end, _BLOCK_N):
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
            scores = k.scaled(products * factor, pages, rows, head)
            if softmax.softcap is not None:
                scores = tz.tanh(scores / softmax.softcap) * softmax.softcap
            lag = own - keys[None, :]
            is_seen = (keys[None, :] < end) & (lag <= softmax.left) & (-lag <= softmax.right)
            scores = tz.where(is_seen, scores * LOG2_E, -math.inf)
            new_max = tz.maximum(row_max, tz.max(scores, axis=1))
            weights, rescale = exp2_diff(scores, new_max[:, None]), exp2_diff(row_max, new_max)
            row_max, row_sum = new_max, row_sum * rescale + tz.sum(weights, axis=1)
            values = v.load(pages, rows, head, widths[1]).to(weight_dtype)
            acc = tz.dot(
                v.scaled(weights, pages, rows, head).to(weight_dtype), values, acc * rescale[:, None]
            )
        normalizer, log_sum = finalize(
            row_max, row_sum, None if softmax.sinks is None else softmax.sinks[heads]
        )
        out[tokens, heads, tz.span(0, tile_width(widths[1]))] = acc * normalizer[:, None]
        if lse is not None:
            lse[tokens, heads] = log_sum / LOG2_E


@tz.program
def _ragged_attention_program(
    q: tz.Tensor,
    k: _Pool,
    v: _Pool,
    batch: _Batch,
    softmax: _Softmax,
    out: tz.Tensor,
    lse: tz.Tensor | None,
    kv_heads: int,
    widths: tz.Const[tuple[int, int]],
) -> None:
    sequences, group = batch.lengths.shape[0], q.shape[1] // kv_heads
    # The host cannot read the sequences' sizes, so it launches for twice their mean, and workgroups loop.
    tokens = q.shape[0] if sequences <= 1 else tz.cdiv(2 * q.shape[0], sequences)
    tiles = tz.clamp(tz.cdiv(tokens * group, _BLOCK_M), 1, _MAX_GRID)
    _attend[sequences, kv_heads, tiles](q, k, v, batch, softmax, out, lse, group, widths)


def _sizes(pool: Operand, dtype: tz.DType) -> tuple[int, ...]:
    """Check a pool, and return its pages, page size, heads and width."""
    axes = (
        ("runs", "run", "KV heads", "chunks", "chunk") if pool.ndim == 6 else ("page size", "KV heads", "D")
    )
    shape = pool.check("pages", *axes, dtypes=(dtype, *_CODES)).shape
    sizes = shape if pool.ndim == 4 else (shape[0], shape[1] * shape[2], shape[3], shape[4] * shape[5])
    if not 1 <= sizes[3] <= MAX_WIDTH:
        raise ValueError(f"{pool.name} has heads {sizes[3]} wide; they should be 1 to {MAX_WIDTH} wide")
    return sizes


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
        q_scale: One float32 that multiplies q.
        k_scale: Float32 [pages, page size, KV heads], which multiplies k.
        v_scale: As k_scale, for v.
        lse: Float32 [T, H], to fill with each softmax's natural log-sum-exp.
    """
    T, H, D = q.check("T", "H", "D", dtypes=(*FLOATS, *_CODES[:2])).shape
    dtype = out.check(T, H, "Dv").dtype if q.dtype.bits == 8 else q.dtype
    (*slots, width), (*v_slots, v_width) = _sizes(k, dtype), _sizes(v, dtype)
    if slots != v_slots or width != D or not slots[2] or H % slots[2]:
        raise ValueError(
            f"k has [pages, page size, heads, width] = {[*slots, width]}, and v {[*v_slots, v_width]}; "
            f"beside q of shape {q.shape} they should differ only in v's width, with heads that divide q's"
        )
    out.check(T, H, v_width)
    (B,) = lengths.check("B", dtypes=INDICES).shape
    query_indptr.check(B + 1, dtypes=INDICES)
    check_optional(starts, B, dtypes=INDICES)
    check_optional(page_table, B, "pages of a sequence", dtypes=INDICES)
    check_optional(sinks, H)
    check_optional(lse, T, H, dtypes=(float32,))
    for each in (k_scale, v_scale):
        check_optional(each, *slots, dtypes=(float32,))
    left, right = (_UNBOUNDED if n is None else whole_number(n, "window", 0, _UNBOUNDED) for n in window)
    factor = D**-0.5 if scale is None else finite_number(scale, "scale")
    softcap = None if softcap is None else finite_number(softcap, "softcap", 1e-30)
    softmax = _Softmax._make((factor, one_element(q_scale, (float32,)), softcap, sinks, left, right))
    batch = _Batch._make((query_indptr, lengths, starts, page_table))
    pools = map(_Pool._make, ((k, k_scale), (v, v_scale)))
    _ragged_attention_program(q, *pools, batch, softmax, out, lse, slots[2], (D, v_width))
