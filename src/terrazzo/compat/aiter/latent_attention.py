"""AITER's latent attention over a paged cache. Results go into the caller's tensor.

AITER also returns scratch with an axis for its splits. Here there is one split, and it is the output.
"""

from math import isclose
from typing import Any

from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import adapter, check_axes, one_of, refusal
from terrazzo.compat.aiter.caches import scale_if_coded
from terrazzo.ops import PackedRows

_V4_SCALE = 512**-0.5


def _attend(q: Any, kv: Any, out: Tensor, lists: tuple[Any, ...], **options: Any) -> Tensor:
    """Run `paged_mla` into `out`, and return the log-sum-exp, [T, H]."""
    qo_indptr, kv_indptr, kv_indices, last_page_lens = lists
    pages = kv.codes if isinstance(kv, PackedRows) else kv
    if check_axes(pages, "kv_buffer", "pages", "page size", "1", "width")[1] > 1:
        options["last_page_lens"] = last_page_lens
    lse: Tensor = ops.paged_mla(
        q, kv, kv_indices, kv_indptr, query_indptr=qo_indptr, out=out, return_lse=True, **options
    )[1]
    return lse


def _check_cap(logit_cap: float) -> None:
    if logit_cap > 0:
        raise refusal("logit_cap", logit_cap, "0")


@adapter(
    refuses="nhead_kv return_logits",
    scheduling="max_seqlen_q num_kv_splits num_kv_splits_indptr work_meta_data work_indptr work_info_set "
    "reduce_indptr reduce_final_map reduce_partial_map intra_batch_mode",
)
def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor | None,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The cache's shape gives the page size. `page_size` has to agree, unless it is left at 1.

    With context parallelism, this rank has every `cp_world_size`-th key, and `g_kv_indptr` counts them all.
    """
    _check_cap(logit_cap)
    one_of(page_size, "page_size", {1, *kv_buffer.shape[1:2]})
    if kv_last_page_lens is None and kv_buffer.shape[1:2] != (1,):
        raise refusal("kv_last_page_lens", None, "a tensor, unless pages hold one token")
    lists = qo_indptr, kv_indptr, kv_indices, kv_last_page_lens
    options: Any = {"q_scale": scale_if_coded(q, q_scale), "kv_scale": scale_if_coded(kv_buffer, kv_scale)}
    if cp_world_size != 1:
        one_of(kv_buffer.shape[1], "the page size, with context parallelism,", [1])
        ends = None if g_kv_indptr is None else g_kv_indptr[: len(kv_indptr)]
        options |= {"global_indptr": ends, "ranks": cp_world_size, "rank": cp_rank}
    lse = _attend(q, kv_buffer, o, lists, scale=sm_scale, causal=bool(causal), **options)
    return o[:, None], lse if return_lse else None


@adapter(scheduling="max_seqlen_q num_kv_splits")
def mla_prefill_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    _check_cap(logit_cap)
    lse = _attend(q, kv_buffer, o, (qo_indptr, kv_indptr, kv_indices, kv_last_page_lens), scale=sm_scale)
    return o, lse[:, None, :, None]


@adapter(scheduling="max_seqlen_q split_indptr out_16_nosplit num_kv_splits logits attn_lse")
def mla_decode_fwd_v4_nm(
    q: Tensor,
    qrope: Tensor,
    kv_buffer: Tensor,
    kvrope: Tensor,
    output: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    max_seqlen_q: int,
    *,
    sink: Tensor,
    split_indptr: Tensor | None = None,
    sm_scale: float | None = None,
    out_16_nosplit: int = 0,
    num_kv_splits: int | None = None,
    logits: Tensor | None = None,
    attn_lse: Tensor | None = None,
    kv_last_page_lens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode without a causal mask. AITER ignores `sm_scale`, so only its fixed scale is accepted."""
    if sm_scale is not None and not isclose(sm_scale, _V4_SCALE, rel_tol=1e-6):
        raise refusal("sm_scale", sm_scale, "None or 512 ** -0.5, the scale that AITER's kernel always uses")
    lists = qo_indptr, kv_indptr, kv_page_indices, kv_last_page_lens
    lse = _attend(PackedRows(q, qrope), PackedRows(kv_buffer, kvrope), output, lists, sink=sink, causal=False)
    return output[:, None], lse[:, None, :, None]


@adapter(
    scheduling="max_seqlen_q work_indptr work_info_set reduce_indptr reduce_final_map reduce_partial_map"
)
def mla_v40_decode_fwd(
    q: Tensor,
    q_rope: Tensor,
    kv_buffer: Tensor,
    kv_buffer_rope: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    work_indptr: Tensor,
    work_info_set: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    sm_scale: float | None = None,
    return_lse: bool = False,
    attn_sink: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    lists, pool = (qo_indptr, kv_indptr, kv_indices, kv_last_page_lens), PackedRows(kv_buffer, kv_buffer_rope)
    lse = _attend(PackedRows(q, q_rope), pool, o, lists, scale=sm_scale, sink=attn_sink)
    return o[:, None], lse if return_lse else None
