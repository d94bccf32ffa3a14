"""The programs of the indexer's logits. The operators have checked the shapes."""

import terrazzo as tz
from terrazzo.ops.attn.indexer import cpu, gpu
from terrazzo.ops.attn.indexer.sources import RUN_QUERIES, PagedKeys, PlainKeys, Ranges


@tz.function
def _launch(
    runs: tz.Index,
    q: tz.Tensor,
    source: PlainKeys | PagedKeys,
    weights: tz.Tensor,
    out: tz.Tensor,
    depth: int,
) -> None:
    schedule = gpu if tz.target().is_gpu else cpu
    schedule.score_tile[runs * tz.cdiv(out.shape[1], schedule.TILE_KEYS)](q, source, weights, out, depth)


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
    source = PlainKeys(keys, key_scale, Ranges(starts, ends))
    _launch(tz.cdiv(q.shape[0], RUN_QUERIES), q, source, weights, out, depth)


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
    source = PagedKeys(keys, key_scale, block_table, context_lens)
    if not tz.target().is_gpu:
        source.check(out.shape[1])
    _launch(q.shape[0], q, source, weights, out, depth)
