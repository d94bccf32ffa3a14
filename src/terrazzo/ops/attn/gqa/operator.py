"""`tz.ops.attention` and `tz.ops.append_kv`."""

from typing import Any

from terrazzo.ops.attn.gqa.cache import MAX_WIDTH, Geometry, append_program
from terrazzo.ops.attn.gqa.program import attention_program
from terrazzo.ops.inputs import INDICES, Input, finite_number, flag
from terrazzo.ops.slow_paths import warn_of_strided_cache
from terrazzo.ops.writing import prepare_writes


def _check_cache(k: Input, v: Input, page_table: Any, sequences: int) -> Any:
    """Gives the table, if there is one."""
    if page_table is None:
        v.with_shape(*k.with_shape(sequences, "S", "KV heads", "D").shape[:3], "Dv")
        return None
    v.with_shape(*k.with_shape("pages", "page size", "KV heads", "D").shape[:3], "Dv")
    if k.shape[1] == 0:
        raise ValueError(f"{k.name} has shape {k.shape}; its pages should not be empty")
    return Input(page_table, "page_table", INDICES).with_shape(sequences, "pages of a sequence").tensor


def _head_width(heads: Input) -> int:
    if not 1 <= heads.shape[3] <= MAX_WIDTH:
        raise ValueError(f"{heads.name} has shape {heads.shape}; a head should be 1 to {MAX_WIDTH} wide")
    return heads.shape[3]


def _slots(pages: Input) -> Any:
    """A cache is too large to copy for each call."""
    (count, size, heads, _), (between, within, _, _) = pages.shape, pages.strides
    if count > 1 and size > 1 and heads and between != size * within:
        raise ValueError(
            f"{pages.name} has strides {pages.strides}; "
            "paged, the first should be the page size times the second"
        )
    return pages.merged(2)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    lengths: Any = None,
    starts: Any = None,
    page_table: Any = None,
    causal: bool = True,
    scale: float | None = None,
) -> Any:
    """`softmax(q @ k.T * scale) @ v`, for q of shape [B, T, H, D], as a new tensor [B, T, H, Dv].

    `k` is [B, S, KV heads, D] and `v` [B, S, KV heads, Dv]; each KV head serves as many consecutive heads.
    With `page_table`, [B, n], their first axes are [pages, page size] instead, and it lists each sequence's
    pages. Sequence b has `lengths[b]` keys, by default all, and its queries are its last T tokens: if
    `causal`, query i sees the keys up to `lengths[b] - T + i`. Those before `starts[b]` are padding,
    and are never read. A query that sees none gives zeros. `scale` is `D ** -0.5` by default.
    """
    queries = Input(q, "q").with_shape("B", "T", "H", "D").without_gradient()
    keys, values = (
        Input(each, name, (queries.dtype,)).without_gradient() for each, name in ((k, "k"), (v, "v"))
    )
    sequences, tokens, heads, width = queries.shape
    table = _check_cache(keys, values, page_table, sequences)
    kv_heads = keys.with_shape(*keys.shape[:3], width).shape[2]
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"q has {heads} heads; that should be a multiple of k's {kv_heads}")
    widths = _head_width(queries), _head_width(values)
    warn_of_strided_cache(keys)
    warn_of_strided_cache(values)
    out = queries.empty((sequences, tokens, heads, values.shape[3]), queries.dtype)
    attention_program(
        queries.merged(),
        *(each.tensor if table is None else _slots(each) for each in (keys, values)),
        *(
            None if each is None else Input(each, name, INDICES).with_shape(sequences).tensor
            for each, name in ((lengths, "lengths"), (starts, "starts"))
        ),
        table,
        queries.merged(1, out),
        sequences,
        tokens,
        width**-0.5 if scale is None else finite_number(scale, "scale"),
        flag(causal, "causal"),
        Geometry(max(heads // kv_heads, 1), 1 if table is None else keys.shape[1], widths),
    )
    return queries.result(out)


def append_kv(k_cache: Any, v_cache: Any, k: Any, v: Any, starts: Any, *, page_table: Any = None) -> None:
    """Writes k and v, [B, T, KV heads, width], into the caches that `attention` reads.

    Token i of sequence b takes the place `starts[b] + i`, and is rounded to the cache's dtype.
    """
    keys, values = Input(k_cache, "k_cache"), Input(v_cache, "v_cache")
    new_keys = Input(k, "k").with_shape("B", "T", "KV heads", "D").without_gradient()
    sequences, tokens, _, _ = new_keys.shape
    table = _check_cache(keys, values, page_table, sequences)
    read = {
        "k": new_keys.with_shape(sequences, tokens, *keys.shape[2:]).tensor,
        "v": Input(v, "v").with_shape(sequences, tokens, *values.shape[2:]).without_gradient().tensor,
        "starts": Input(starts, "starts", INDICES).with_shape(sequences).tensor,
        "page_table": table,
    }
    prepare_writes({"k_cache": k_cache, "v_cache": v_cache}, read)
    append_program(keys.tensor, values.tensor, *read.values())
