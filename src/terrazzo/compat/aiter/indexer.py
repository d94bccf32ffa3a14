"""AITER's indexer, which scores the keys for sparse attention and picks the best."""

from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import adapter, check_axes, one_of, reshape_to
from terrazzo.compat.shuffles import WEIGHTS
from terrazzo.diagnostics import warn_once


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


@adapter(refuses="stream", scheduling="clean_logits variant")
def flydsl_fp8_mqa_logits(
    Q: Tensor,
    KV: Tensor,
    kv_scales: Tensor,
    weights: Tensor,
    cu_starts: Tensor,
    cu_ends: Tensor,
    clean_logits: bool = True,
    stream: Any = None,
    variant: str | None = None,
) -> Tensor:
    return fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends)


def _listed_blocks(records: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Copy the blocks that a table lists, and renumber it. Entries outside the cache stay outside it."""
    count, blocks = table.numel(), len(records)
    numbers = torch.arange(count, dtype=table.dtype, device=table.device).view(table.shape)
    renumbered = numbers.masked_fill_(table < 0, -1).masked_fill_(table >= blocks, count)
    return records.index_select(0, table.clamp(0, blocks - 1).flatten()), renumbered


@adapter(scheduling="ChunkK TotalCuCount WavePerEU VarCtxSchedule PersistentSchedule", writes="out_logits")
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
    PersistentSchedule: Any = None,
) -> None:
    """A block of the cache holds all its keys' codes, and then their float32 scales.

    With `Preshuffle` the codes are as `shuffle_weight` leaves them, and each call unshuffles a copy.
    """
    blocks, size, heads, width = check_axes(kv_cache, "kv_cache", "blocks", "KVBlockSize", "1", "D + 4")
    D = check_axes(q_fp8, "q_fp8", "B", "next_n", "H", "D")[-1]
    if (size, heads, width, kv_cache.itemsize) != (KVBlockSize, 1, D + 4, 1) or D % 4:
        raise ValueError(
            f"kv_cache is {kv_cache.dtype} of shape {tuple(kv_cache.shape)}; for this q_fp8 and KVBlockSize "
            f"it should be bytes of shape [blocks, {KVBlockSize}, 1, {D + 4}]"
        )
    records = kv_cache.view(torch.uint8).flatten(1)
    if Preshuffle:
        warn_once("with Preshuffle, the listed blocks of kv_cache are copied on every call")
        check_axes(kv_indices, "kv_indices", "B", "blocks of a sequence")
        kv_indices = kv_indices[:, : -(-max_model_len // size)]
        if kv_indices.numel() < blocks:
            records, kv_indices = _listed_blocks(records, kv_indices)
    keys = records[:, : size * D].view(q_fp8.dtype).view(len(records), size, D)
    keys = WEIGHTS.undo(keys, "a block of kv_cache") if Preshuffle else keys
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


@adapter(scheduling="stable", writes="indices values")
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
    values: Tensor | None = None,
) -> None:
    """Each sequence has `next_n` rows, whose last sees all its keys."""
    rows, (sequences,) = _rows(logits, numRows, stride0, stride1), check_axes(seqLens, "seqLens", "B")
    if next_n < 1 or sequences * next_n < numRows:
        raise ValueError(f"next_n is {next_n}; {sequences} sequences of so many should cover {numRows} rows")
    ends = seqLens[:, None] + torch.arange(1 - next_n, 1, device=seqLens.device)
    kept = None if values is None else values[:numRows]
    ops.top_k_indices(rows, k, ends=ends.view(-1)[:numRows], out=indices[:numRows], values=kept)
