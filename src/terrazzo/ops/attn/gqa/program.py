"""The programs of grouped-query attention, which check a dense or a ragged batch and pick a schedule."""

import terrazzo as tz
from terrazzo.ops.attn.gqa import gpu
from terrazzo.ops.attn.gqa.cache import Geometry, KVCache, check_sequence
from terrazzo.ops.attn.gqa.cpu.decode import decode
from terrazzo.ops.attn.gqa.cpu.prefill import prefill
from terrazzo.ops.attn.gqa.queries import Queries, Softmax
from terrazzo.ops.rowwise.rows import my_share, workgroups_for


@tz.function
def _check_one(queries: Queries, cache: KVCache, window: tz.Index | None, sequence: tz.Index) -> None:
    if queries.indptr is not None and cache.lengths is not None:
        first, last, T = queries.indptr[sequence], queries.indptr[sequence + 1], queries.tokens
        is_first, is_last = sequence == 0, sequence == cache.lengths.shape[0] - 1
        tz.require(
            0 <= first <= last <= T and (first == 0 or not is_first) and (last == T or not is_last),
            f"query_indptr has {first} and then {last} at {sequence}; it should rise from 0 to {T}",
        )
        length = cache.lengths[sequence]
        tz.require(
            length >= last - first,
            f"lengths[{sequence}] is {length}; it should include the sequence's {last - first} queries",
        )
    tokens = queries.head(sequence, 0).tokens
    check_sequence(cache, sequence, None if window is None else (tokens + window - 1) * (tokens > 0))


@tz.kernel
def _check(queries: Queries, cache: KVCache, window: tz.Index | None, sequences: int) -> None:
    first, last = my_share(sequences)
    for sequence in range(first, last):
        _check_one(queries, cache, window, sequence)


@tz.function
def _launch(queries: Queries, cache: KVCache, softmax: Softmax, sequences: tz.Index) -> None:
    if cache.lengths is not None or cache.starts is not None or cache.table is not None:
        pages = 0 if cache.table is None else sequences * cache.table.shape[1]
        _check[workgroups_for(sequences, pages)](queries, cache, softmax.window, sequences)
    if queries.out.shape[0] == 0:
        return
    if tz.target().is_gpu:
        gpu.attend(queries, cache, softmax, sequences)
    else:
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
