"""`tz.ops.attention`, which is grouped-query attention, and `tz.ops.append_kv`, which fills its KV cache."""

import terrazzo as tz
from terrazzo.host.operands import Operand, surely
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH, Geometry, append_kv_program
from terrazzo.ops.attn.gqa.program import attention_program
from terrazzo.ops.checks import INDICES, check_optional, finite_number, flag, warn_of_strided_cache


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
    _check_cache(k.check(..., dtypes=(q.dtype,)), v.check(..., dtypes=(q.dtype,)), page_table, B)
    kv_heads = k.check(*k.shape[:3], D).shape[2]
    if surely(kv_heads == 0) or surely(H % kv_heads != 0):
        raise ValueError(f"q has {H} heads; that should be a multiple of k's {kv_heads}")
    widths = _head_width(q), _head_width(v)
    check_optional(lengths, B, dtypes=INDICES)
    check_optional(starts, B, dtypes=INDICES)
    warn_of_strided_cache(k)
    warn_of_strided_cache(v)
    factor = D**-0.5 if scale is None else finite_number(scale, "scale")
    group = 1 if surely(H == 0) else H // kv_heads
    geometry = Geometry(group, 1 if page_table is None else k.shape[1], widths)
    if page_table is not None:
        k, v = _slots(k), _slots(v)
    out, causal = q.empty((B, T, H, widths[1])), flag(causal, "causal")
    cache = k, v, lengths, starts, page_table
    attention_program(q.flatten(), *cache, out.flatten(), B, T, factor, causal, geometry)
    return out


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


def _check_cache(k: Operand, v: Operand, page_table: Operand | None, sequences: int) -> None:
    leading = (sequences, "S") if page_table is None else ("pages", "page size")
    v.check(*k.check(*leading, "KV heads", "D").shape[:3], "Dv")
    if page_table is not None and surely(k.shape[1] == 0):
        raise ValueError(f"{k.name} has shape {k.shape}; its pages should not be empty")
    check_optional(page_table, sequences, "pages of a sequence", dtypes=INDICES)


def _head_width(heads: Operand) -> int:
    if surely(heads.shape[3] < 1) or surely(heads.shape[3] > MAX_WIDTH):
        raise ValueError(f"{heads.name} has shape {heads.shape}; a head should be 1 to {MAX_WIDTH} wide")
    return heads.shape[3]


def _slots(pages: Operand) -> Operand:
    """View a paged cache as [slots, KV heads, width]. It is too large to copy, so that has to be a view."""
    (count, size, heads, _), (between, within, _, _) = pages.shape, pages.strides
    if not pages.is_fake and count > 1 and size > 1 and heads and between != size * within:
        raise ValueError(
            f"{pages.name} has strides {pages.strides}; "
            "paged, the first should be the page size times the second"
        )
    return pages.flatten(2)
