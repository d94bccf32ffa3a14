"""AITER's indexer, which scores the keys for sparse attention and picks the best."""

from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import adapter, check_axes, one_of, reshape_to


@adapter(scheduling="clean_logits")
def fp8_mqa_logits(
    Q: Tensor,
    KV: Tensor,
    kv_scales: Tensor,
    weights: Tensor,
    cu_starts: Tensor,
    cu_ends: Tensor,
    clean_logits: bool = True,
) -> Tensor:
    scales = reshape_to(kv_scales, "kv_scales", check_axes(KV, "KV", "N", "D")[0])
    result: Tensor = ops.indexer_logits(Q, KV, scales, weights, starts=cu_starts, ends=cu_ends)
    return result


@adapter(refuses="Preshuffle", scheduling="ChunkK TotalCuCount WavePerEU VarCtxSchedule")
def deepgemm_fp8_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
    VarCtxSchedule: Any = None,
) -> None:
    """A block of the cache holds all its keys' codes, and then their float32 scales."""
    blocks, size, heads, width = check_axes(kv_cache, "kv_cache", "blocks", "KVBlockSize", "1", "D + 4")
    D = check_axes(q_fp8, "q_fp8", "B", "next_n", "H", "D")[-1]
    if (size, heads, width, kv_cache.itemsize) != (KVBlockSize, 1, D + 4, 1) or D % 4:
        raise ValueError(
            f"kv_cache is {kv_cache.dtype} of shape {tuple(kv_cache.shape)}; for this q_fp8 and KVBlockSize "
            f"it should be bytes of shape [blocks, {KVBlockSize}, 1, {D + 4}]"
        )
    records = kv_cache.view(torch.uint8).flatten(1)
    keys = records[:, : size * D].view(q_fp8.dtype).view(blocks, size, D)
    scales = records[:, size * D :].view(torch.float32)
    ops.paged_indexer_logits(
        q_fp8, keys, scales, weights, kv_indices, context_lens, max_len=max_model_len, out=out_logits
    )


def _rows(logits: Tensor, count: int, stride0: int, stride1: int) -> Tensor:
    rows, columns = check_axes(logits, "logits", "rows", "keys")
    if not 0 <= count <= rows:
        raise ValueError(f"numRows is {count}; it should be from 0 to {rows}, the rows of logits")
    one_of(stride0, "stride0", [logits.stride(0) if rows > 1 else stride0])
    one_of(stride1, "stride1", [logits.stride(1) if columns > 1 else stride1])
    return logits[:count]


@adapter(scheduling="stable")
def top_k_per_row_prefill(
    logits: Tensor,
    rowStarts: Tensor,
    rowEnds: Tensor,
    indices: Tensor,
    values: Tensor | None,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
) -> None:
    """Indices count from column 0, ascend, and are padded with -1, as AITER's `stable` form has them."""
    rows, kept = _rows(logits, numRows, stride0, stride1), None if values is None else values[:numRows]
    ops.top_k_indices(
        rows, k, starts=rowStarts[:numRows], ends=rowEnds[:numRows], out=indices[:numRows], values=kept
    )


@adapter(scheduling="stable", writes="indices")
def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seqLens: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
) -> None:
    """Each sequence has `next_n` rows, whose last sees all its keys."""
    rows, (sequences,) = _rows(logits, numRows, stride0, stride1), check_axes(seqLens, "seqLens", "B")
    if next_n < 1 or sequences * next_n < numRows:
        raise ValueError(f"next_n is {next_n}; {sequences} sequences of so many should cover {numRows} rows")
    ends = seqLens[:, None] + torch.arange(1 - next_n, 1, device=seqLens.device)
    ops.top_k_indices(rows, k, ends=ends.view(-1)[:numRows], out=indices[:numRows])
