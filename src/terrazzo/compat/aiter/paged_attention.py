"""AITER's grouped-query attention over a paged cache, which is read in place in each of its layouts."""

from typing import Any

import torch
from torch import Tensor

from terrazzo.compat.adapters import adapter, check_axes, copy_out, one_of, refusal, reshape_to
from terrazzo.compat.aiter.attention import Window, attend, listed_pages, one_scale, window_of
from terrazzo.compat.aiter.caches import CACHE_DTYPES, scale_if_coded, typed_cache
from terrazzo.compat.operands import divided

_CACHE_OPTIONS = {"kv_cache_dtype": CACHE_DTYPES, "kv_cache_layout": ("NHD", "HND")}


def _attend_scaled(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, divisor: Any, batch: Any, descales: Any, **options: Any
) -> Any:
    """`attend` into an `out` that may be FP8, with the result over any `divisor`."""
    if divisor is None and out.itemsize > 1:
        return attend(q, k, v, out, batch, descales, **options)
    divisor = q.new_ones(1, dtype=torch.float32) if divisor is None else divisor
    floats = attend(q, k, v, None, batch, descales, **options)
    result = copy_out(torch.empty_like(out), "out", divided(floats, divisor, "the output's scale", out.dtype))
    tokens, bits = torch.arange(len(q), device=q.device), torch.uint8 if out.itemsize == 1 else out.dtype
    is_listed = (tokens >= batch[0][0]) & (tokens < batch[0][-1])  # the other rows may be another call's
    out.view(bits).copy_(result.view(bits).where(is_listed[:, None, None], out.view(bits)))
    return out


def _interleaved(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """View the caches of `reshape_and_cache` as `ragged_attention` takes them."""
    check_axes(k, "the key cache", "blocks", "H", "D / x", "block size", "x")
    if v.ndim == 4:
        return k.permute(0, 3, 1, 2, 4).unsqueeze(1), v.permute(0, 3, 1, 2)
    check_axes(v, "the value cache", "blocks", "H", "block size / x", "D", "x")
    return k.permute(0, 3, 1, 2, 4).unsqueeze(1), v.permute(0, 2, 4, 1, 3).unsqueeze(4)


@adapter(
    refuses="dropout_p return_attn_probs kv_block_descale sink_size",
    scheduling="max_seqlen_q max_seqlen_k deterministic",
    fills="out",
)
def mha_batch_prefill_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
    kv_last_page_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    seqlen_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    kv_block_descale: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    sink_size: int = 0,
) -> Any:
    """The caches are [tokens, H, D], [blocks, block size, H, D], or in `reshape_and_cache`'s asm layout."""
    k, v = (k[:, None], v[:, None]) if k.ndim == 3 else (k, v)
    size = k.shape[3] if k.ndim == 5 else check_axes(k, "k", "blocks", "block size", "KV heads", "D")[1]
    if (block_table is None) != (seqlen_k is None):
        raise ValueError("block_table and seqlen_k should be given together, or not at all")
    if seqlen_k is None:
        lengths, options = listed_pages(
            kv_indptr[: len(cu_seqlens_q)], kv_page_indices, kv_last_page_lens, size
        )
    else:
        lengths, options = seqlen_k, {"page_table": block_table}
    options |= {"window": window_of(window_size, causal), "scale": softmax_scale, "softcap": logits_soft_cap}
    k, v = _interleaved(k, v) if k.ndim == 5 else (k, v)
    descales = q_descale, k_descale, v_descale
    return attend(
        q, k, v, out, (cu_seqlens_q, lengths), descales, return_lse, alibi_slopes, sinks=sink_ptr, **options
    )


@adapter(
    refuses="q_scales qq_bias",
    allows={"causal": [True]},
    scheduling="max_seqlen_q max_seqlen_k skip_reduce equal_seqlen_q",
    fills="out",
)
def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Window,
    block_table: Tensor,
    softcap: float | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    q_scales: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
    equal_seqlen_q: bool = False,
) -> Any:
    """`seqused_k` says how many sequences there are. The lists beside it may be longer.

    A shuffled cache is in `reshape_and_cache`'s asm layout. The result is divided by `output_scale`.
    """
    B = len(seqused_k)
    options: Any = {"window": window_of(window_size, True), "scale": softmax_scale, "softcap": softcap}
    batch, descales = (cu_seqlens_q[: B + 1], seqused_k), (q_descale, k_descale, v_descale)
    options |= {"page_table": block_table[:B], "sinks": sinks, "slopes": alibi_slopes}
    k, v = _interleaved(k, v) if shuffled_kv_cache else (k, v)
    return _attend_scaled(q, k, v, out, output_scale, batch, descales, **options)


def _evenly(sequences: int, tokens: int, beside: Tensor) -> Tensor:
    """The `query_indptr` of sequences that have equally many tokens."""
    return torch.arange(0, (sequences + 1) * tokens, tokens, dtype=torch.int32, device=beside.device)


def _typed_caches(caches: tuple[Tensor, Tensor], dtype: str, layout: str) -> list[Tensor]:
    typed = [typed_cache(each, "the cache", dtype) for each in caches]
    return [each.transpose(1, 2) for each in typed] if layout == "HND" else typed


@adapter(
    allows=_CACHE_OPTIONS,
    scheduling="workspace_buffer max_num_partitions partition_size",
    fills="out",
)
def paged_attention_ragged(
    out: Tensor,
    workspace_buffer: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scale: float,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    kv_last_page_lens: Tensor | None,
    block_size: int,
    max_num_partitions: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    kv_cache_layout: str,
    logits_soft_cap: float,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    fp8_out_scale: Tensor | None = None,
    partition_size: int = 256,
    mtp: int = 1,
) -> Any:
    """Each sequence has `mtp` queries. The scales apply to an FP8 cache."""
    k, v = _typed_caches((key_cache, value_cache), kv_cache_dtype, kv_cache_layout)
    one_of(block_size, "block_size", k.shape[1:2])
    B = len(query) // one_of(mtp, "mtp", range(1, len(query) + 2))
    lengths, options = listed_pages(kv_indptr[: B + 1], kv_page_indices, kv_last_page_lens, block_size)
    descales = None, scale_if_coded(k, k_scale), scale_if_coded(v, v_scale)
    options |= {"window": (None, 0), "scale": scale, "softcap": logits_soft_cap}
    batch = _evenly(B, mtp, query), lengths
    return _attend_scaled(query, k, v, out, fp8_out_scale, batch, descales, slopes=alibi_slopes, **options)


@adapter(allows=_CACHE_OPTIONS, scheduling="workspace_buffer max_context_len partition_size", fills="out")
def paged_attention_v1(
    out: Tensor,
    workspace_buffer: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    cu_query_lens: Tensor | None,
    context_lens: Tensor,
    max_context_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    kv_cache_layout: str,
    logits_soft_cap: float,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    fp8_out_scale: Tensor | None = None,
    partition_size: int = 256,
    mtp: int = 1,
    sliding_window: int = 0,
) -> Any:
    """`paged_attention_ragged` with a block table. A positive `sliding_window` counts the query's own key."""
    k, v = _typed_caches((key_cache, value_cache), kv_cache_dtype, kv_cache_layout)
    B = len(block_tables)
    indptr = (
        _evenly(B, one_of(mtp, "mtp", range(1, len(query) + 2)), query)
        if cu_query_lens is None
        else cu_query_lens
    )
    if indptr.shape == (B,):  # vLLM slices off the end, which AITER reads all the same
        end = indptr.storage_offset() + B * indptr.stride(0)
        if end * indptr.itemsize >= indptr.untyped_storage().nbytes():
            raise ValueError(f"cu_query_lens has {B} elements; for {B} sequences it should have {B + 1}")
        indptr = indptr.as_strided((B + 1,), indptr.stride())
    descales = None, scale_if_coded(k, k_scale), scale_if_coded(v, v_scale)
    options: Any = {
        "page_table": block_tables,
        "scale": scale,
        "softcap": logits_soft_cap,
        "slopes": alibi_slopes,
    }
    options["window"] = window_of((sliding_window - 1, 0), True)
    return _attend_scaled(
        query, k, v, out, fp8_out_scale, (indptr[: B + 1], context_lens[:B]), descales, **options
    )


def _decode(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    out: Tensor | None,
    batch: tuple[Tensor, Tensor],
    scales: tuple[Any, ...],
    **options: Any,
) -> Any:
    """Attend over interleaved caches. An 8-bit one has one scale, or [blocks, H, block size] of them."""
    (k, v), descales = _interleaved(*caches), [scales[0], None, None]
    for at, name in enumerate(("k_scale", "v_scale") if k.itemsize == 1 else (), 1):
        if scales[at] is None or scales[at].numel() == 1:
            descales[at] = scales[at]
        else:
            options[name] = reshape_to(scales[at], name, len(k), k.shape[3], k.shape[2]).transpose(1, 2)
    options.setdefault("window", (None, 0))
    return attend(q, k, v, out, batch, (*descales,), **options)


def _decode_asm(
    Q: Tensor, K: Tensor, V: Tensor, lists: tuple[Any, ...], scales: Any, out: Any, scale: float | None
) -> Any:
    table, stride, lengths, indptr, tokens = lists
    check_axes(V, "V", "blocks", "H", "block size / x", "D", "x")
    rows, _ = check_axes(table, "block_tables", "B", "blocks of a sequence")
    one_of(stride, "block_tables_stride0", [table.stride(0) if rows > 1 else stride])
    indptr = _evenly(len(lengths), tokens, Q) if indptr is None else indptr
    return _decode(Q, (K, V), out, (indptr, lengths), (None, *scales), page_table=table, scale=scale)


@adapter(scheduling="high_precision kernelName", fills="out_")
def pa_fwd_asm(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    block_tables_stride0: int,
    max_qlen: int = 1,
    K_QScale: Tensor | None = None,
    V_QScale: Tensor | None = None,
    out_: Tensor | None = None,
    qo_indptr: Tensor | None = None,
    high_precision: int = 1,
    kernelName: str | None = None,
) -> Any:
    """The caches are in `reshape_and_cache`'s asm layout."""
    lists = block_tables, block_tables_stride0, context_lens, qo_indptr, max_qlen
    return _decode_asm(Q, K, V, lists, (K_QScale, V_QScale), out_, None)


@adapter(
    allows={"kv_cache_dtype": CACHE_DTYPES},
    scheduling="exp_sums max_logits tmp_out max_seq_len high_precision kernelName kv_cache_tensor_dtype",
    fills="out_",
)
def paged_attention_common(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    exp_sums: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    block_tables_stride0: int,
    scale: float,
    max_qlen: int = 1,
    max_seq_len: int = 1,
    K_QScale_hip: Tensor | None = None,
    V_QScale_hip: Tensor | None = None,
    K_QScale_asm: Tensor | None = None,
    V_QScale_asm: Tensor | None = None,
    out_: Tensor | None = None,
    qo_indptr: Tensor | None = None,
    high_precision: int = 1,
    kernelName: str | None = None,
    kv_cache_dtype: str = "auto",
    kv_cache_tensor_dtype: torch.dtype | None = None,
) -> Any:
    """`pa_fwd_asm` with a `scale`. The two forms of scales say the same, and the asm one is preferred."""
    pairs = (K_QScale_asm, K_QScale_hip, "K_QScale_hip"), (V_QScale_asm, V_QScale_hip, "V_QScale_hip")
    scales = [one_scale(hip, name) if asm is None else asm for asm, hip, name in pairs]
    K, V = (typed_cache(each, "the cache", kv_cache_dtype) for each in (K, V))
    lists = block_tables, block_tables_stride0, context_lens, qo_indptr, max_qlen
    return _decode_asm(Q, K, V, lists, scales, out_, scale)


@adapter(
    scheduling="max_context_partition_num context_partition_size compute_type exp_sums max_logits "
    "temporary_output ps",
    fills="output",
)
def pa_decode_gluon(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    context_lengths: Tensor,
    block_tables: Tensor,
    softmax_scale: float,
    query_length: int,
    max_context_partition_num: int,
    context_partition_size: int = 256,
    compute_type: Any = torch.bfloat16,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    exp_sums: Tensor | None = None,
    max_logits: Tensor | None = None,
    temporary_output: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    sliding_window: int = 0,
    ps: bool = True,
) -> None:
    """As in AITER's reference, a positive `sliding_window` counts from the position after the last key."""
    if 0 < sliding_window <= query_length:
        raise refusal("sliding_window", sliding_window, f"0, or more than query_length, {query_length}")
    batch = _evenly(len(context_lengths), query_length, query), context_lengths
    options: Any = {"page_table": block_tables, "scale": softmax_scale, "sinks": sinks}
    options["slopes"] = None if alibi_slopes is None else alibi_slopes.flatten()  # from [KV heads, group]
    window = sliding_window - query_length - 1 if sliding_window > 0 else None, 0
    scales = query_scale, key_scale, value_scale
    _decode(query, (key_cache, value_cache), output, batch, scales, window=window, **options)
