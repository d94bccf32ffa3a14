"""AITER's sparse MLA, in which each token lists its KV rows. Negative indices are skipped in all of them."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import adapter, check_axes, one_of, refusal
from terrazzo.ops import PackedRows
from terrazzo.ops.attn.mla.kv_cache import PACKED_CODES, VALUE_WIDTH

# The bytes of a row of `pa_decode_sparse`'s packed cache.
_PACKED_DATA, _PACKED_SCALES = 576, 8


def _check_schedule(splits: int | None, backend: str | None) -> None:
    one_of(backend, "backend", (None, "asm", "opus"))
    if splits not in (None, *range(1, 33)):
        raise refusal("num_kv_splits", splits, "None, or from 1 to 32")


def _attend(q: Any, first: tuple[Any, ...], second: Any, sink: Any, scale: float, out: Any = None) -> Tensor:
    result: Tensor = ops.sparse_mla(q, *first, extra=second, sink=sink, scale=scale, out=out)
    return result


@adapter(scheduling="num_kv_splits backend")
def mla_sparse_prefill_v4(
    q_nope: Tensor,
    q_rope: Tensor,
    unified_kv_nope: Tensor,
    unified_kv_rope: Tensor,
    kv_indices_prefix: Tensor,
    kv_indptr_prefix: Tensor,
    kv_nope: Tensor,
    kv_rope: Tensor,
    kv_indices_extend: Tensor,
    kv_indptr_extend: Tensor,
    attn_sink: Tensor | None,
    softmax_scale: float,
    out: Tensor | None = None,
    num_kv_splits: int | None = None,
    backend: str | None = None,
) -> Tensor:
    _check_schedule(num_kv_splits, backend)
    prefix = PackedRows(unified_kv_nope, unified_kv_rope), kv_indices_prefix, kv_indptr_prefix
    extend = PackedRows(kv_nope, kv_rope), kv_indices_extend, kv_indptr_extend
    return _attend(PackedRows(q_nope, q_rope), prefix, extend, attn_sink, softmax_scale, out)


@adapter(scheduling="num_kv_splits backend")
def mla_sparse_prefill(
    q: Tensor,
    unified_kv: Tensor,
    kv_indices_prefix: Tensor,
    kv_indptr_prefix: Tensor,
    kv: Tensor,
    kv_indices_extend: Tensor,
    kv_indptr_extend: Tensor,
    attn_sink: Tensor | None,
    softmax_scale: float,
    out: Tensor | None = None,
    num_kv_splits: int | None = None,
    backend: str | None = None,
) -> Tensor:
    _check_schedule(num_kv_splits, backend)
    prefix = unified_kv, kv_indices_prefix, kv_indptr_prefix
    extend = kv, kv_indices_extend, kv_indptr_extend
    return _attend(q, prefix, extend, attn_sink, softmax_scale, out)


@adapter(scheduling="num_kv_splits backend")
def mla_sparse_prefill_v41(
    q: Tensor,
    q_scale: Tensor,
    unified_kv: Tensor,
    unified_kv_scale: Tensor,
    kv_indices_prefix: Tensor,
    kv_indptr_prefix: Tensor,
    kv: Tensor,
    kv_scale: Tensor,
    kv_indices_extend: Tensor,
    kv_indptr_extend: Tensor,
    attn_sink: Tensor | None,
    softmax_scale: float,
    out: Tensor | None = None,
    num_kv_splits: int | None = None,
    backend: str | None = None,
) -> Tensor:
    _check_schedule(num_kv_splits, backend)
    prefix = PackedRows(unified_kv, scales=unified_kv_scale), kv_indices_prefix, kv_indptr_prefix
    extend = PackedRows(kv, scales=kv_scale), kv_indices_extend, kv_indptr_extend
    return _attend(PackedRows(q, scales=q_scale), prefix, extend, attn_sink, softmax_scale, out)


def _older_form(newest: Callable[..., Tensor], name: str, is_low_level: bool = False) -> Callable[..., Any]:
    """Derive an older signature, without options. A low-level one needs `out`, and returns None."""
    *leading, scale, out, _, _ = signature(newest).parameters.values()
    last = [out.replace(default=out.empty, annotation=Tensor), scale] if is_low_level else [scale, out]
    form = signature(newest).replace(parameters=[*leading, *last])

    def older(*args: Any, **kwargs: Any) -> Tensor | None:
        result = newest(**form.bind(*args, **kwargs).arguments)
        return None if is_low_level else result

    older.__name__ = older.__qualname__ = name
    vars(older)["__signature__"] = form.replace(return_annotation=None if is_low_level else Tensor)
    return adapter()(older)


mla_sparse_prefill_fp8_asm = _older_form(mla_sparse_prefill_v4, "mla_sparse_prefill_fp8_asm")
pa_sparse_prefill_fp8_opus = _older_form(mla_sparse_prefill_v4, "pa_sparse_prefill_fp8_opus")
pa_sparse_prefill_fp8_opus_fwd = _older_form(mla_sparse_prefill_v4, "pa_sparse_prefill_fp8_opus_fwd", True)
pa_sparse_prefill_opus = _older_form(mla_sparse_prefill, "pa_sparse_prefill_opus")
pa_sparse_prefill_opus_fwd = _older_form(mla_sparse_prefill, "pa_sparse_prefill_opus_fwd", True)


@adapter(scheduling="has_invalid")
def pa_prefill_sparse(
    q: Tensor,
    unified_kv: Tensor,
    kv_indices_prefix: Tensor,
    kv_indptr_prefix: Tensor,
    kv: Tensor | None,
    kv_indices_extend: Tensor | None,
    kv_indptr_extend: Tensor | None,
    attn_sink: Tensor | None,
    softmax_scale: float,
    has_invalid: bool | None = None,
    out: Tensor | None = None,
) -> Tensor:
    extend = kv, kv_indices_extend, kv_indptr_extend
    second = None if all(each is None for each in extend) else extend
    prefix = unified_kv, kv_indices_prefix, kv_indptr_prefix
    return _attend(q, prefix, second, attn_sink, softmax_scale, out)


def _decode_cache(cache: Tensor, name: str, dtype: torch.dtype) -> Any:
    """View a packed cache in place. A block has each row's codes and RoPE part, then each row's scales."""
    if one_of(cache.dtype, f"the dtype of {name}", [dtype, torch.uint8]) == dtype:
        return cache
    _, size, width = check_axes(cache, f"{name}, in bytes,", "blocks", "block size", "584")
    one_of(width, f"the bytes of a row of {name}", [_PACKED_DATA + _PACKED_SCALES])
    blocks, end = cache.flatten(1), size * _PACKED_DATA
    rows, scales = (torch.unflatten(each, 1, (size, -1)) for each in (blocks[:, :end], blocks[:, end:]))
    return PackedRows(rows[..., :VALUE_WIDTH], rows[..., PACKED_CODES:].view(torch.bfloat16), scales)


@adapter(refuses="kv_scales", scheduling="block_h kv_splits has_invalid skip_reduce USE_EXP2")
def pa_decode_sparse(
    q: Tensor,
    unified_kv: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    attn_sink: Tensor | None,
    softmax_scale: float,
    kv_scales: Tensor | None = None,
    block_h: int | None = None,
    kv_splits: int | None = None,
    has_invalid: bool = True,
    skip_reduce: bool = False,
    USE_EXP2: bool | None = None,
    *,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_indptr: Tensor | None = None,
) -> Tensor:
    """The caches are both of q's dtype, or both packed, with 584 bytes a token."""
    first, second = (_decode_cache(unified_kv, "unified_kv", q.dtype), kv_indices, kv_indptr), None
    if extra_cache is not None:
        second = _decode_cache(extra_cache, "extra_cache", q.dtype), extra_indices, extra_indptr
    elif extra_indices is not None or extra_indptr is not None:
        raise ValueError("extra_indices or extra_indptr is given, so extra_cache should be too")
    return _attend(q, first, second, attn_sink, softmax_scale)


@adapter(scheduling="cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k block_table")
def unified_attention_sparse_mla(
    q: Tensor,
    kv: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    topk_indices: Tensor,
    block_table: Tensor,
    kv_lora_rank: int,
) -> None:
    """`topk_indices` are rows of the cache, so the sequences do not matter."""
    one_of(kv_lora_rank, "kv_lora_rank", [512])
    _attend(q, (kv, topk_indices), None, None, softmax_scale, out)
