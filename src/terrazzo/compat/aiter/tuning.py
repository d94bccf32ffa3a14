"""What callers ask AITER about the chip and its tuning tables. Terrazzo has no such tables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from terrazzo.compat.adapters import adapter
from terrazzo.host.threads import get_num_threads

_M_TIERS = (32768, 131072)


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
