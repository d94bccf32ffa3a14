"""The programs of the indexer's logits. The operators have checked the shapes."""

import terrazzo as tz
from terrazzo.ops.attn.indexer import cpu, gpu
from terrazzo.ops.attn.indexer.kv_cache import BLOCK_M, ContiguousKeys, KeyCache, PagedKeys, Ranges


@tz.function
def _launch(
    blocks: tz.Index,
    q: tz.Tensor,
    cache: KeyCache,
    weights: tz.Tensor,
    out: tz.Tensor,
    depth: int,
) -> None:
    schedule = gpu if tz.target().is_gpu else cpu
    schedule.logits_kernel[blocks * tz.cdiv(out.shape[1], schedule.BLOCK_N)](q, cache, weights, out, depth)


@tz.program
def indexer_logits_program(
    q: tz.Tensor,
    keys: tz.Tensor,
    key_scale: tz.Tensor,
    weights: tz.Tensor,
    starts: tz.Tensor | None,
    ends: tz.Tensor | None,
    out: tz.Tensor,
    depth: tz.Const[int],
) -> None:
    cache = ContiguousKeys(keys, key_scale, Ranges(starts, ends))
    _launch(tz.cdiv(q.shape[0], BLOCK_M), q, cache, weights, out, depth)


@tz.program
def paged_indexer_logits_program(
    q: tz.Tensor,
    keys: tz.Tensor,
    key_scale: tz.Tensor,
    weights: tz.Tensor,
    block_table: tz.Tensor,
    context_lens: tz.Tensor,
    out: tz.Tensor,
    depth: tz.Const[int],
) -> None:
    cache = PagedKeys(keys, key_scale, block_table, context_lens)
    if not tz.target().is_gpu:
        cache.check(out.shape[1])
    _launch(q.shape[0], q, cache, weights, out, depth)
