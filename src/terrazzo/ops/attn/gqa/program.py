"""The programs of grouped-query attention, which check a dense or a ragged batch and pick a schedule."""

import terrazzo as tz
from terrazzo.ops.attn.gqa import gpu
from terrazzo.ops.attn.gqa.cache import Geometry, KVCache
from terrazzo.ops.attn.gqa.checks import check_batch
from terrazzo.ops.attn.gqa.cpu.decode import decode
from terrazzo.ops.attn.gqa.cpu.prefill import prefill
from terrazzo.ops.attn.gqa.queries import Queries, Softmax


@tz.function
def _launch(queries: Queries, cache: KVCache, softmax: Softmax, sequences: tz.Index) -> None:
    has_queries = queries.out.shape[0] > 0
    if tz.target().is_gpu and has_queries:
        gpu.attend(queries, cache, softmax, sequences)
        return
    check_batch(queries, cache, softmax.window, sequences)
    if not tz.target().is_gpu and has_queries:
        prefill(queries, cache, softmax, sequences)
        decode(queries, cache, softmax, sequences)


@tz.program
def attention_program(
    q: tz.Tensor,
    k: tz.Tensor,
    v: tz.Tensor,
    lengths: tz.Tensor | None,
    starts: tz.Tensor | None,
    table: tz.Tensor | None,
    out: tz.Tensor,
    sequences: int,
    tokens: int,
    factor: float,
    causal: bool,
    geometry: tz.Const[Geometry],
) -> None:
    """The operator has checked the shapes. `factor` is the softmax scale."""
    queries = Queries(q, out, None, tokens, k.shape[-2], geometry)
    _launch(queries, KVCache(k, v, table, lengths, starts, geometry), Softmax(factor, causal), sequences)


@tz.program
def varlen_attention_program(
    q: tz.Tensor,
    k: tz.Tensor,
    v: tz.Tensor,
    query_indptr: tz.Tensor,
    lengths: tz.Tensor,
    table: tz.Tensor,
    sinks: tz.Tensor | None,
    out: tz.Tensor,
    tokens: int,
    window: int,
    factor: float,
    softcap: float | None,
    v_scale: float,
    geometry: tz.Const[Geometry],
) -> None:
    """The operator has checked the shapes. `factor` is the softmax scale times k's. `window` 0 is none."""
    cache, sequences = KVCache(k, v, table, lengths, None, geometry), lengths.shape[0]
    tz.require(sequences > 0 or tokens == 0, f"q has {tokens} tokens, but there are no sequences")
    softmax = Softmax(factor, True, window if window > 0 else cache.capacity(), softcap, sinks, v_scale)
    _launch(Queries(q, out, query_indptr, tokens, k.shape[-2], geometry), cache, softmax, sequences)
