"""AITER's functions with FlashAttention's interface, for dense and for variable-length batches."""

from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import adapter, check_axes, fill, one_of
from terrazzo.compat.aiter.attention import Window, attend, listed_pages, window_of
from terrazzo.compat.aiter.caches import scale_if_coded

_FLASH_REFUSES = "dropout_p bias return_attn_probs"


def _attend_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: tuple[Tensor, Tensor],
    out: Tensor | None = None,
    table: Tensor | None = None,
    padded: Tensor | None = None,
    **options: Any,
) -> Any:
    """Keys lie one sequence after another, from `padded` or else `cu_seqlens[1]`; or in a table's pages."""
    check_axes(cu_seqlens[1], "cu_seqlens_k", "B + 1")
    if table is None:
        check_axes(k, "k", "keys", "KV heads", "D")
        k, v, options["starts"] = k[None], v[None], (cu_seqlens[1] if padded is None else padded)[:-1]
    else:
        one_of(padded, "cu_seqlens_k_padded, with a block_table,", [None])
    return attend(q, k, v, out, (cu_seqlens[0], cu_seqlens[1].diff()), page_table=table, **options)


def _attend_dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None = None,
    table: Tensor | None = None,
    **options: Any,
) -> Any:
    """q is [B, S, H, D]. Without a table, sequence b's keys are page b. The log-sum-exp is [B, H, S]."""
    B, S, _, _ = check_axes(q, "q", "B", "S", "H", "D")
    numbers = torch.arange(B + 1, dtype=torch.int32, device=q.device)
    if table is None:
        one_of(check_axes(k, "k", "B", "keys", "KV heads", "D")[0], "the batch of k", [B])
        table = numbers[:B, None]
    if lengths is None:
        lengths = numbers.new_full((B,), k.shape[1] * table.shape[1])
    results = attend(q.flatten(0, 1), k, v, None, (numbers * S, lengths), page_table=table, **options)
    if not isinstance(results, tuple):
        return results.unflatten(0, (B, S))
    return results[0].unflatten(0, (B, S)), results[1].unflatten(1, (B, S)).transpose(0, 1).contiguous()


@adapter(
    refuses=f"{_FLASH_REFUSES} cu_seqlens_q cu_seqlens_kv",
    scheduling="deterministic how_v3_bf16_cvt num_splits",
)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    num_splits: int = 0,
) -> Any:
    """Returns the output, or with `return_lse` that and the log-sum-exp, [B, H, S]."""
    window = window_of(window_size, causal)
    if window == window_of(None, causal) and sink_ptr is None and alibi_slopes is None and not return_lse:
        return ops.attention(q, k, v, causal=bool(causal), scale=softmax_scale)
    options: Any = {"window": window, "scale": softmax_scale, "sinks": sink_ptr, "slopes": alibi_slopes}
    return _attend_dense(q, k, v, has_lse=return_lse, **options)


@adapter()
def flash_attn_fp8_pertensor_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    causal: bool = False,
    window_size: Window = (-1, -1, 0),
    softmax_scale: float | None = None,
    sink_ptr: Tensor | None = None,
) -> Any:
    options: Any = {"window": window_of(window_size, causal), "scale": softmax_scale, "sinks": sink_ptr}
    return _attend_dense(q, k, v, descales=(q_descale, k_descale, v_descale), **options)


@adapter(
    refuses=f"{_FLASH_REFUSES} cu_seqlens_q_padded",
    scheduling="max_seqlen_q max_seqlen_k min_seqlen_q deterministic how_v3_bf16_cvt",
    fills="out",
)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int | None = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Window = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    sink_ptr: Tensor | None = None,
) -> Any:
    """Returns the output, or with `return_lse` that and the log-sum-exp, [H, T]."""
    options: Any = {
        "window": window_of(window_size, causal),
        "scale": softmax_scale,
        "softcap": logits_soft_cap,
    }
    given = q, k, v, (cu_seqlens_q, cu_seqlens_k), out, block_table, cu_seqlens_k_padded
    return _attend_varlen(*given, sinks=sink_ptr, slopes=alibi_slopes, has_lse=return_lse, **options)


@adapter(scheduling="max_seqlen_q max_seqlen_k min_seqlen_q")
def flash_attn_varlen_fp8_pertensor_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Window = (-1, -1, 0),
    softmax_scale: float | None = None,
    sink_ptr: Tensor | None = None,
) -> Any:
    options: Any = {
        "window": window_of(window_size, causal),
        "scale": softmax_scale,
        "softcap": logits_soft_cap,
    }
    descales = q_descale, k_descale, v_descale
    return _attend_varlen(q, k, v, (cu_seqlens_q, cu_seqlens_k), descales=descales, sinks=sink_ptr, **options)


@adapter(
    refuses="bias cu_seqlens_q_padded",
    allows={"dropout_p": [0], "sink_size": [0], "return_dropout_randval": [False]},
    scheduling="max_seqlen_q max_seqlen_k min_seqlen_q zero_tensors gen",
    fills="out",
)
def mha_varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int,
    dropout_p: float,
    softmax_scale: float,
    logits_soft_cap: float,
    zero_tensors: bool,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    sink_size: int,
    return_softmax_lse: bool,
    return_dropout_randval: bool,
    out: Tensor | None = None,
    block_table: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    gen: Any = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    sink_ptr: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Returns the output, the log-sum-exp, and two empty tensors in place of dropout's."""
    given = q, k, v, (cu_seqlens_q, cu_seqlens_k), out, block_table, cu_seqlens_k_padded
    result, lse = _attend_varlen(
        *given,
        window=window_of((window_size_left, window_size_right), is_causal),
        scale=softmax_scale,
        softcap=logits_soft_cap,
        descales=(q_descale, k_descale, v_descale),
        sinks=sink_ptr,
        slopes=alibi_slopes,
        has_lse=True,
    )
    return result, lse if return_softmax_lse else lse.new_empty(0), lse.new_empty(0), lse.new_empty(0)


@adapter(
    refuses="k v qv attention_chunk cache_batch_idx cache_leftpad rotary_cos rotary_sin rotary_seqlens "
    "cu_seqlens_q cu_seqlens_k_new",
    scheduling="num_splits pack_gqa sm_margin max_seqlen_q",
)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    max_seqlen_q: int | None = None,
    return_softmax_lse: bool = False,
    page_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
) -> Any:
    if isinstance(cache_seqlens, int):
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)
    options: Any = {"window": window_of(window_size, causal), "scale": softmax_scale, "softcap": softcap}
    descales = map(scale_if_coded, (q, k_cache, v_cache), (q_descale, k_descale, v_descale))
    options |= {"descales": (*descales,), "has_lse": return_softmax_lse}
    return _attend_dense(q, k_cache, v_cache, cache_seqlens, page_table, **options)


@adapter(scheduling="work_indptr work_info_set max_seqlen_q splitData", fills="splitLse output")
def mla_prefill_ps_asm_fwd(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    work_indptr: Tensor,
    work_info_set: Tensor,
    max_seqlen_q: int,
    softmax_scale: float,
    is_causal: bool,
    splitData: Tensor,
    splitLse: Tensor | None,
    output: Tensor,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """K and V are [tokens, H, D]. No sequence is split, so `output` is complete before `mla_reduce_v1`.

    The log-sum-exp goes to the first rows of `splitLse`, as far as the plan has made room for it.
    """
    lengths, options = listed_pages(kv_indptr[: len(qo_indptr)], kv_page_indices, None, 1)
    options |= {"window": window_of(None, is_causal), "scale": softmax_scale}
    given = Q, K[:, None], V[:, None], output, (qo_indptr, lengths), (q_scale, k_scale, v_scale)
    _, lse = attend(*given, has_lse=True, **options)
    if splitLse is not None:
        fill(splitLse[: len(Q)], "splitLse", lse.T[: len(splitLse)])
