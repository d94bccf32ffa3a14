"""Grouped-query attention for dense and for ragged batches, and the operators that fill their KV caches."""

from collections.abc import Collection

import terrazzo as tz
from terrazzo.host.operands import FLOATS, Operand, surely
from terrazzo.ops.attn.gqa.cache import Geometry, append_kv_program, store_kv_program
from terrazzo.ops.attn.gqa.checks import MIN_SCALE, check_heads, check_scale, check_softcap
from terrazzo.ops.attn.gqa.program import attention_program, varlen_attention_program
from terrazzo.ops.checks import (
    INDICES,
    check_optional,
    finite_number,
    flag,
    warn_of_strided_cache,
    whole_number,
)

_MAX_WINDOW = 2**62


@tz.operator
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    lengths: Operand | None = None,
    starts: Operand | None = None,
    page_table: Operand | None = None,
    causal: bool = True,
    scale: float | None = None,
) -> Operand:
    """Grouped-query attention over a dense or paged KV cache: `softmax(q @ k.T * scale) @ v`.

    Each KV head serves as many consecutive heads of q. The queries of a sequence are its last T tokens.

    Args:
        q: [B, T, H, D], in float32, bfloat16 or float16.
        k: [B, S, KV heads, D] in q's dtype; or, with a `page_table`, [pages, page size, KV heads, D].
        v: As k, but with a last axis Dv.
        lengths: The number of keys in each sequence, [B], in int32 or int64; by default all.
        starts: For left padding, each sequence's first key, [B]. Earlier keys are never read.
        page_table: The pages of each sequence, [B, n], in int32 or int64.
        causal: Whether query i of sequence b sees only the keys up to `lengths[b] - T + i`.
        scale: The factor of the scores; by default `D ** -0.5`.

    Returns:
        A new tensor [B, T, H, Dv], in q's dtype. A query that sees no key gives zeros.
    """
    B, T, H, D = q.check("B", "T", "H", "D").shape
    _check_cache(k, v, page_table, B, (q.dtype,))
    geometry = _geometry(q, k, v, 1 if page_table is None else k.shape[1])
    check_optional(lengths, B, dtypes=INDICES)
    check_optional(starts, B, dtypes=INDICES)
    factor = check_scale(scale, D)
    if page_table is not None:
        k, v = _slots(k), _slots(v)
    out, causal = q.empty((B, T, H, geometry.widths[1])), flag(causal, "causal")
    cache = k, v, lengths, starts, page_table
    attention_program(q.flatten(), *cache, out.flatten(), B, T, factor, causal, geometry)
    return out


@tz.operator
def varlen_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    query_indptr: Operand,
    lengths: Operand,
    page_table: Operand,
    *,
    window: int | None = None,
    sinks: Operand | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Operand:
    """Causal grouped-query attention for a ragged batch, which may mix prefill and decode, on a paged cache.

    The queries of a sequence are its last tokens, whose keys and values are already in the cache.

    Args:
        q: [T, H, D], one sequence after another, in float32, bfloat16 or float16.
        k: [pages, page size, KV heads, D], in q's dtype or float8_e4m3fn. A float32 q takes any float.
        v: As k, but with a last axis Dv. It may share memory with k.
        query_indptr: [B + 1], from 0 to T. Sequence b has the queries from element b up to element b + 1.
        lengths: The number of keys in each sequence, [B].
        page_table: The pages of each sequence, [B, n]. An entry that no query can see may be anything.
        window: If set, a query sees only this many keys, its own included.
        sinks: [H], a logit for each head that joins its softmax, and has no value.
        softcap: If set to c, a scaled score s becomes `c * tanh(s / c)`.
        scale: The factor of the scores; by default `D ** -0.5`.
        k_scale: What the stored keys are multiplied by.
        v_scale: What the stored values are multiplied by.

    Returns:
        A new tensor [T, H, Dv], in q's dtype.
    """
    T, H, D = q.check("T", "H", "D").shape
    (B,) = lengths.check("B", dtypes=INDICES).shape
    query_indptr.check(B + 1, dtypes=INDICES)
    k.check(..., dtypes=(*(FLOATS if q.dtype == tz.float32 else (q.dtype,)), tz.float8_e4m3fn))
    _check_cache(k, v, page_table, B, (k.dtype,))
    geometry = _geometry(q, k, v, k.shape[1])
    check_optional(sinks, H)
    window = 0 if window is None else whole_number(window, "window", 1, _MAX_WINDOW)
    softcap, factor = check_softcap(softcap), check_scale(scale, D)
    factor, v_scale = factor * finite_number(k_scale, "k_scale"), finite_number(v_scale, "v_scale")
    out = q.empty((T, H, geometry.widths[1]))
    tensors = q.flatten(), _slots(k), _slots(v), query_indptr, lengths, page_table, sinks, out.flatten()
    varlen_attention_program(*tensors, T, window, factor, softcap, v_scale, geometry)
    return out


@tz.operator(mutates="pool")
def store_kv(pool: Operand, rows: Operand, slots: Operand, *, scale: float = 1.0) -> None:
    """Write one row for each token into a paged cache, rounded to the cache's dtype. FP8 saturates.

    Args:
        pool: [pages, page size, ...], with up to two more axes.
        rows: [T, ...], in the pool's dtype. A pool of floats or float8_e4m3fn also takes any float.
        slots: [T], in int32 or int64: `page * page size + row`, or -1 to write nothing. No two are the same.
        scale: What float rows are divided by: the `k_scale` or `v_scale` of `varlen_attention`.
    """
    if not 2 <= pool.ndim <= 4:
        raise ValueError(f"pool has shape {pool.shape}; it should be [pages, page size] and 0 to 2 more axes")
    divisor = None if finite_number(scale, "scale", MIN_SCALE) == 1 else float(scale)
    dtypes = dict.fromkeys([*(FLOATS if pool.dtype in (*FLOATS, tz.float8_e4m3fn) else ()), pool.dtype])
    rows.check("T", *pool.shape[2:], dtypes=dtypes)
    if divisor is not None:
        rows.check(...)
    store_kv_program(pool, rows, slots.check(rows.shape[0], dtypes=INDICES), divisor)


@tz.operator(mutates="k_cache v_cache")
def append_kv(
    k_cache: Operand,
    v_cache: Operand,
    k: Operand,
    v: Operand,
    starts: Operand,
    *,
    page_table: Operand | None = None,
) -> None:
    """Write new keys and values into the KV cache that `attention` reads, rounded to the cache's dtype.

    Args:
        k_cache: [B, S, KV heads, D]; or, with a `page_table`, [pages, page size, KV heads, D].
        v_cache: As k_cache, but with a last axis Dv. Neither may share memory with another argument.
        k: The new keys, [B, T, KV heads, D], in float32, bfloat16 or float16.
        v: The new values, [B, T, KV heads, Dv].
        starts: [B], in int32 or int64. Token i of sequence b takes the position `starts[b] + i`.
        page_table: The pages of each sequence, [B, n], in int32 or int64.
    """
    B, T, _, _ = k.check("B", "T", "KV heads", "D").shape
    _check_cache(k_cache, v_cache, page_table, B)
    k.check(B, T, *k_cache.shape[2:])
    v.check(B, T, *v_cache.shape[2:])
    append_kv_program(k_cache, v_cache, k, v, starts.check(B, dtypes=INDICES), page_table)


def _check_cache(
    k: Operand, v: Operand, page_table: Operand | None, sequences: int, dtypes: Collection[tz.DType] = FLOATS
) -> None:
    leading = (sequences, "S") if page_table is None else ("pages", "page size")
    v.check(*k.check(*leading, "KV heads", "D", dtypes=dtypes).shape[:3], "Dv", dtypes=dtypes)
    if page_table is not None and surely(k.shape[1] == 0):
        raise ValueError(f"{k.name} has shape {k.shape}; its pages should not be empty")
    check_optional(page_table, sequences, "pages of a sequence", dtypes=INDICES)


def _geometry(q: Operand, k: Operand, v: Operand, page_size: int) -> Geometry:
    """Check q's heads against the cache's."""
    D = q.shape[-1]
    group = check_heads(q, k.check(*k.shape[:3], D, dtypes=None).shape[2], v, v.shape[3])
    warn_of_strided_cache(k)
    warn_of_strided_cache(v)
    return Geometry(group, page_size, (D, v.shape[3]))


def _slots(pages: Operand) -> Operand:
    """View a paged cache as [slots, KV heads, width]. It is too large to copy, so that has to be a view."""
    (count, size, heads, _), (between, within, _, _) = pages.shape, pages.strides
    if not pages.is_fake and count > 1 and size > 1 and heads and between != size * within:
        raise ValueError(
            f"{pages.name} has strides {pages.strides}; "
            "paged, the first should be the page size times the second"
        )
    return pages.flatten(2)
