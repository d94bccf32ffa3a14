"""What callers ask AITER about the chip, its tuning tables and its plans of work. Terrazzo needs neither."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from terrazzo.compat.adapters import adapter, fill, refusal
from terrazzo.host.threads import get_num_threads

_M_TIERS = (32768, 131072)
_METADATA = (2, torch.uint64), *[(shape, torch.int32) for shape in (1, (1, 8), 1, (1, 2), 1)]


@adapter()
def get_gfx() -> str:
    """The chip whose layouts and FP8 these functions have, whatever they run on."""
    return "gfx950"


@adapter()
def get_cu_num() -> int:
    """The current GPU's compute units, or else the CPU's threads."""
    if not torch.cuda.is_available():
        return get_num_threads()
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


@adapter()
def get_padded_M(M: int) -> int:
    """The bucket of a token count in AITER's MoE tables."""
    return max([each for each in _M_TIERS if each <= M], default=1 << max(M - 1, 0).bit_length())


@adapter()
def get_inter_dim(w1_shape: Sequence[int], w2_shape: Sequence[int]) -> tuple[int, int, int]:
    """The experts, D and I of an MoE, whose codes may lie several to an element."""
    experts, D, stored = w2_shape
    return experts, D, stored * (D // w1_shape[-1])


@adapter(scheduling="config_name M N K bounds specialized_filename backend B")
def get_gemm_config(
    config_name: str,
    M: int,
    N: int | None = None,
    K: int | None = None,
    bounds: Any = None,
    specialized_filename: str | None = None,
    backend: str | None = None,
    B: int | None = None,
) -> tuple[dict[str, Any], bool]:
    """An empty configuration, and that the shape is not tuned."""
    return {}, False


@adapter(scheduling="M N K")
def get_GEMM_config(M: int, N: int, K: int) -> None:
    """None, as for a shape that is not tuned."""


@adapter(scheduling="m n k w_scale_block")
def get_mxscale_bpreshuffle_config(m: int, n: int, k: int, w_scale_block: str) -> None:
    """None, as for a shape that is not tuned."""


@adapter(scheduling="b m n k libtype w_scale_block bpreshuffle")
def lookup_mxscale_bmm_config(
    b: int,
    m: int,
    n: int,
    k: int,
    *,
    libtype: str | None = None,
    w_scale_block: str = "128x128",
    bpreshuffle: bool = False,
) -> None:
    """None, as for a shape that is not tuned."""


@adapter()
def supports_dsv4_i384_fhmoe(max_tokens: int) -> bool:
    """Whether `fused_moe` takes an FP8 shared expert for so many tokens, which it does for any."""
    return max_tokens > 0


@adapter(scheduling="config_keys name_key")
def make_kernel_repr(base_name: str, config_keys: Any, name_key: str | None = None) -> Callable[[Any], str]:
    """The `repr=` of a caller's own Triton kernel. The name leaves out the kernel's configuration."""
    return lambda specialization: base_name


@adapter()
def hipb_create_extension() -> None:
    """Do nothing, since `hipb_mm` needs no handle."""


@adapter(scheduling="num_sequences num_kv_heads split_kv_blocks")
def get_recommended_splits(num_sequences: int, num_kv_heads: int, split_kv_blocks: int = 1) -> int:
    """The least, since the scratch that callers size by it is not used."""
    return 1


@adapter(scheduling="total_kv nhead max_seqlen_q dtype tg_factor ignore_total_kv")
def get_meta_param(
    num_kv_splits: int | None,
    bs: int,
    total_kv: int,
    nhead: int,
    max_seqlen_q: int,
    dtype: torch.dtype,
    tg_factor: int = 1,
    ignore_total_kv: int = 0,
) -> tuple[int, Tensor]:
    """The `num_kv_splits` and `num_kv_splits_indptr` of `mla_decode_fwd`, which reads neither."""
    splits, device = num_kv_splits or 1, "cuda" if torch.cuda.is_available() else "cpu"
    return splits, torch.arange(0, (bs + 1) * splits, splits, dtype=torch.int32, device=device)


@adapter(
    scheduling="batch_size max_seqlen_qo num_head_qo q_dtype kv_dtype is_sparse fast_mode num_kv_splits "
    "intra_batch_mode max_split_per_batch"
)
def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[tuple[Any, torch.dtype], ...]:
    """The shape and dtype of each of six metadata buffers. Terrazzo reads none, so they are small."""
    return _METADATA


@adapter(
    refuses="topk",
    scheduling="seqlens_qo_indptr seqlens_kv_indptr kv_last_page_lens num_heads_per_head_k num_heads_k "
    "is_causal work_metadata_ptrs work_info_set work_indptr reduce_indptr reduce_final_map "
    "reduce_partial_map page_size kv_granularity max_seqlen_qo uni_seqlen_qo fast_mode max_split_per_batch "
    "intra_batch_mode is_cp_round_robin mla_version dtype_q_nope dtype_q_rope dtype_kv_nope dtype_kv_rope "
    "dtype_q dtype_kv",
)
def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    is_cp_round_robin: bool = False,
    mla_version: int = 0,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Fill nothing, since Terrazzo schedules attention itself. Options that change results are refused."""


@adapter(scheduling="batch_size num_head_k max_qlen qlen_granularity")
def get_ps_metadata_info_v1(
    batch_size: int, num_head_k: int, max_qlen: int, qlen_granularity: int = 256
) -> tuple[tuple[Any, torch.dtype], ...]:
    """As `get_mla_metadata_info_v1`."""
    return _METADATA


@adapter(
    scheduling="pages_kv_indptr context_lens gqa_ratio num_heads_k work_metadata_ptrs work_indptr work_info "
    "reduce_final_map qhead_granularity kvlen_granularity is_causal",
    allows={"block_size": [1]},
    fills="reduce_indptr reduce_partial_map",
)
def get_ps_metadata_v1(
    seqlens_qo_indptr: Tensor,
    pages_kv_indptr: Tensor,
    context_lens: Tensor,
    gqa_ratio: int,
    num_heads_k: int,
    work_metadata_ptrs: Tensor,
    work_indptr: Tensor,
    work_info: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    qhead_granularity: int = 1,
    qlen_granularity: int = 256,
    kvlen_granularity: int = 16,
    block_size: int = 16,
    is_causal: bool = True,
    need_lse: bool = False,
) -> None:
    """Plan `mla_prefill_ps_asm_fwd` with no split, so that each range of `reduce_indptr` is empty.

    Callers allocate as many tiles of scratch as its last element says. The log-sum-exp passes through those.
    """
    reduce_indptr.fill_(max(-(-int(seqlens_qo_indptr[-1]) // qlen_granularity), 1) if need_lse else 0)
    reduce_partial_map.zero_()


@adapter(
    scheduling="partial_output reduce_final_map reduce_partial_map max_seqlen_q num_kv_splits final_output",
    fills="final_lse",
)
def mla_reduce_v1(
    partial_output: Tensor,
    partial_lse: Tensor | None,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor | None,
    reduce_partial_map: Tensor,
    max_seqlen_q: int,
    num_kv_splits: int,
    final_output: Tensor,
    final_lse: Tensor | None = None,
) -> None:
    """Take only a plan with no split. Without `need_lse`, AITER leaves `final_lse`; here it is NaN."""
    if len(reduce_indptr) > 1 and len(set(reduce_indptr.tolist())) > 1:
        raise refusal("reduce_indptr", reduce_indptr, "what get_ps_metadata_v1 writes")
    if final_lse is not None:
        final_lse.fill_(torch.nan)
        if partial_lse is not None:
            fill(final_lse[: len(partial_lse)], "final_lse", partial_lse[: len(final_lse)])
