"""AITER's flash attention and its paged grouped-query attention. Each reads the caller's cache in place."""

from itertools import pairwise
from operator import le
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import FP8, adapter, check_axes, copy_out, one_of, refusal, reshape_to
from terrazzo.compat.aiter.caches import CACHE_DTYPES, scale_if_coded, typed_cache
from terrazzo.host.provider import can_compile
from terrazzo.ops.attn.ragged import ragged_attention

Window = tuple[int, ...] | None
_FLASH_REFUSES = "dropout_p bias alibi_slopes return_attn_probs"


def _window(size: Window, causal: bool) -> tuple[int | None, int | None]:
    """Convert `window_size`, in which a negative size is unbounded."""
    if size is not None and (len(size) not in (2, 3) or any(size[2:])):
        raise refusal("window_size", size, "(left, right), or (left, right, 0)")
    left, right = (None if each < 0 else int(each) for each in (size or (-1, -1))[:2])
    return left, 0 if causal else right


def _one_scale(scale: Tensor | None, name: str) -> Tensor | None:
    """A scale of the whole tensor, which the caller may have expanded."""
    if scale is None:
        return None
    if not scale.numel() or any(
        size > 1 and step for size, step in zip(scale.shape, scale.stride(), strict=True)
    ):
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}; it should hold one scale for the whole tensor"
        )
    return scale.as_strided((1,), (1,))


def _suits_tuned_kernel(q: Tensor, k: Tensor, v: Tensor, batch: tuple[Tensor, Tensor], options: Any) -> bool:
    """Whether `varlen_attention` serves a call. That depends on values, which only a CPU reads for free."""
    if not q.is_cpu or q.itemsize == 1 or options["window"][1] != 0 or options.get("page_table") is None:
        return False
    if options.keys() & {"starts", "k_scale", "v_scale"} or k.dtype != v.dtype:
        return False
    for pool in (k, v):
        if pool.ndim != 4 or pool.dtype not in (q.dtype, FP8[0]):
            return False
        if pool.stride(3) != 1 or pool.stride(0) != pool.shape[1] * pool.stride(1):
            return False
    ends, lengths = (each.tolist() for each in batch)
    counts = [last - first for first, last in pairwise(ends)]
    return ends[:1] == [0] and ends[-1] == len(q) and all(map(le, counts, lengths))


def _attend_tuned(q: Tensor, k: Tensor, v: Tensor, batch: Any, descales: Any, options: Any) -> Tensor:
    factors = [1.0 if each is None else float(each) for each in map(_one_scale, descales[1:], "kv")]
    left, _ = options["window"]
    result: Tensor = ops.varlen_attention(
        *(q, k, v, *batch, options["page_table"]),
        window=None if left is None else left + 1,
        sinks=options.get("sinks"),
        softcap=options.get("softcap") or None,
        scale=options["scale"],
        k_scale=factors[0],
        v_scale=factors[1],
    )
    return result


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    batch: tuple[Tensor, Tensor],
    descales: tuple[Any, ...] = (None, None, None),
    has_lse: bool = False,
    **options: Any,
) -> Any:
    """Run `ragged_attention`, and return its output, or that and the log-sum-exp as [H, T]."""
    T, H, _ = check_axes(q, "q", "T", "H", "D")
    is_plain = not has_lse and descales[0] is None and (out is None or out.dtype == q.dtype)
    # That kernel has a variant for each page size and group, which a bundle could not foresee.
    if can_compile() and is_plain and _suits_tuned_kernel(q, k, v, batch, options):
        return copy_out(out, "out", _attend_tuned(q, k, v, batch, descales, options))
    for name, pool, scale in zip("kv", (k, v), descales[1:], strict=True):
        if pool.ndim != 6:
            check_axes(pool, name, "blocks", "block size", "KV heads", "D")
        slots = (
            len(pool),
            pool.shape[1] * (pool.shape[2] if pool.ndim == 6 else 1),
            pool.shape[pool.ndim // 2],
        )
        whole = _one_scale(scale, f"the scale of {name}")
        options.setdefault(f"{name}_scale", None if whole is None else whole.expand(slots))
    if out is None:
        width = v.shape[-1] * (v.shape[-2] if v.ndim == 6 else 1)
        out = q.new_zeros((T, H, width), dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype)
    lse = q.new_full((H, T), -torch.inf, dtype=torch.float32) if has_lse else None
    options |= {"q_scale": _one_scale(descales[0], "the scale of q"), "lse": None if lse is None else lse.T}
    ragged_attention(q, k, v, out, *batch, **options | {"softcap": options.get("softcap") or None})
    return (out, lse) if has_lse else out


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
    return _attend(q, k, v, out, (cu_seqlens[0], cu_seqlens[1].diff()), page_table=table, **options)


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
    results = _attend(q.flatten(0, 1), k, v, None, (numbers * S, lengths), page_table=table, **options)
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
    window = _window(window_size, causal)
    if window == _window(None, causal) and sink_ptr is None and not return_lse:
        return ops.attention(q, k, v, causal=bool(causal), scale=softmax_scale)
    return _attend_dense(q, k, v, window=window, scale=softmax_scale, sinks=sink_ptr, has_lse=return_lse)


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
    options: Any = {"window": _window(window_size, causal), "scale": softmax_scale, "sinks": sink_ptr}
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
        "window": _window(window_size, causal),
        "scale": softmax_scale,
        "softcap": logits_soft_cap,
    }
    given = q, k, v, (cu_seqlens_q, cu_seqlens_k), out, block_table, cu_seqlens_k_padded
    return _attend_varlen(*given, sinks=sink_ptr, has_lse=return_lse, **options)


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
        "window": _window(window_size, causal),
        "scale": softmax_scale,
        "softcap": logits_soft_cap,
    }
    descales = q_descale, k_descale, v_descale
    return _attend_varlen(q, k, v, (cu_seqlens_q, cu_seqlens_k), descales=descales, sinks=sink_ptr, **options)


@adapter(
    refuses="bias alibi_slopes cu_seqlens_q_padded",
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
        window=_window((window_size_left, window_size_right), is_causal),
        scale=softmax_scale,
        softcap=logits_soft_cap,
        descales=(q_descale, k_descale, v_descale),
        sinks=sink_ptr,
        has_lse=True,
    )
    return result, lse if return_softmax_lse else lse.new_empty(0), lse.new_empty(0), lse.new_empty(0)


def _interleaved(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """View the caches of `reshape_and_cache` as `ragged_attention` takes them."""
    check_axes(k, "the key cache", "blocks", "H", "D / x", "block size", "x")
    if v.ndim == 4:
        return k.permute(0, 3, 1, 2, 4).unsqueeze(1), v.permute(0, 3, 1, 2)
    check_axes(v, "the value cache", "blocks", "H", "block size / x", "D", "x")
    return k.permute(0, 3, 1, 2, 4).unsqueeze(1), v.permute(0, 2, 4, 1, 3).unsqueeze(4)


def _listed_pages(indptr: Tensor, pages: Tensor, last: Tensor | None, size: int) -> tuple[Tensor, Any]:
    """Convert page lists that lie end to end into lengths, and the options that find their keys."""
    (B,), counts = check_axes(indptr[1:], "kv_indptr", "B + 1"), indptr.diff()
    if size > 1:
        if last is None:
            raise refusal("kv_last_page_lens", None, "a tensor, unless pages hold one token")
        counts = ((counts - 1) * size + last[:B]).clamp_(min=0)
    return counts, {"starts": indptr[:-1].long() * size, "page_table": pages.expand(B, -1)}


@adapter(
    refuses="dropout_p alibi_slopes return_attn_probs kv_block_descale sink_size",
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
        lengths, options = _listed_pages(
            kv_indptr[: len(cu_seqlens_q)], kv_page_indices, kv_last_page_lens, size
        )
    else:
        lengths, options = seqlen_k, {"page_table": block_table}
    options |= {"window": _window(window_size, causal), "scale": softmax_scale, "softcap": logits_soft_cap}
    k, v = _interleaved(k, v) if k.ndim == 5 else (k, v)
    descales = q_descale, k_descale, v_descale
    return _attend(q, k, v, out, (cu_seqlens_q, lengths), descales, return_lse, sinks=sink_ptr, **options)


@adapter(
    refuses="q_scales alibi_slopes output_scale qq_bias shuffled_kv_cache skip_reduce",
    allows={"causal": [True]},
    scheduling="max_seqlen_q max_seqlen_k",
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
) -> Any:
    """`seqused_k` says how many sequences there are. The lists beside it may be longer."""
    B = len(seqused_k)
    options: Any = {"window": _window(window_size, True), "scale": softmax_scale, "softcap": softcap}
    batch, descales = (cu_seqlens_q[: B + 1], seqused_k), (q_descale, k_descale, v_descale)
    return _attend(q, k, v, out, batch, descales, page_table=block_table[:B], sinks=sinks, **options)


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
    options: Any = {"window": _window(window_size, causal), "scale": softmax_scale, "softcap": softcap}
    descales = map(scale_if_coded, (q, k_cache, v_cache), (q_descale, k_descale, v_descale))
    options |= {"descales": (*descales,), "has_lse": return_softmax_lse}
    return _attend_dense(q, k_cache, v_cache, cache_seqlens, page_table, **options)


def _evenly(sequences: int, tokens: int, beside: Tensor) -> Tensor:
    """The `query_indptr` of sequences that have equally many tokens."""
    return torch.arange(0, (sequences + 1) * tokens, tokens, dtype=torch.int32, device=beside.device)


@adapter(
    refuses="fp8_out_scale",
    allows={"alibi_slopes": [None], "kv_cache_dtype": CACHE_DTYPES, "kv_cache_layout": ("NHD", "HND")},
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
    k, v = (typed_cache(each, "the cache", kv_cache_dtype) for each in (key_cache, value_cache))
    k, v = (k.transpose(1, 2), v.transpose(1, 2)) if kv_cache_layout == "HND" else (k, v)
    one_of(block_size, "block_size", k.shape[1:2])
    B = len(query) // one_of(mtp, "mtp", range(1, len(query) + 2))
    lengths, options = _listed_pages(kv_indptr[: B + 1], kv_page_indices, kv_last_page_lens, block_size)
    descales = None, scale_if_coded(k, k_scale), scale_if_coded(v, v_scale)
    options |= {"window": (None, 0), "scale": scale, "softcap": logits_soft_cap}
    return _attend(query, k, v, out, (_evenly(B, mtp, query), lengths), descales, **options)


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
    return _attend(q, k, v, out, batch, (*descales,), **options)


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
    scales = [_one_scale(hip, name) if asm is None else asm for asm, hip, name in pairs]
    K, V = (typed_cache(each, "the cache", kv_cache_dtype) for each in (K, V))
    lists = block_tables, block_tables_stride0, context_lens, qo_indptr, max_qlen
    return _decode_asm(Q, K, V, lists, scales, out_, scale)


@adapter(
    refuses="alibi_slopes",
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
    window = sliding_window - query_length - 1 if sliding_window > 0 else None, 0
    scales = query_scale, key_scale, value_scale
    _decode(query, (key_cache, value_cache), output, batch, scales, window=window, **options)


@adapter(scheduling="work_indptr work_info_set max_seqlen_q splitData splitLse", fills="output")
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
    splitLse: Tensor,
    output: Tensor,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """K and V are [tokens, H, D]. No sequence is split, so `output` is complete before `mla_reduce_v1`."""
    lengths, options = _listed_pages(kv_indptr[: len(qo_indptr)], kv_page_indices, None, 1)
    options |= {"window": _window(None, is_causal), "scale": softmax_scale}
    _attend(Q, K[:, None], V[:, None], output, (qo_indptr, lengths), (q_scale, k_scale, v_scale), **options)
