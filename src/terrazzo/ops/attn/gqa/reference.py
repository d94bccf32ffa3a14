"""The float64 references for `attention`, on an unpaged cache, and `varlen_attention`."""

import numpy as np

from terrazzo.ops.gemm.reference import Array


def attention(
    q: Array, k: Array, v: Array, lengths: Array, *, causal: bool = True, scale: float | None = None
) -> Array:
    _, tokens, heads, width = q.shape
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for sequence, length in enumerate(lengths):
        keys, values = (
            each[sequence, :length].astype(np.float64).repeat(heads // k.shape[2], 1) for each in (k, v)
        )
        for token in range(tokens):
            seen = length - tokens + token + 1 if causal else length
            if seen > 0:
                scores = np.einsum("hd,shd->sh", q[sequence, token].astype(np.float64), keys[:seen])
                scores *= width**-0.5 if scale is None else scale
                weights = np.exp(scores - scores.max(axis=0))
                out[sequence, token] = np.einsum("sh,shd->hd", weights / weights.sum(axis=0), values[:seen])
    return out


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    query_indptr: Array,
    lengths: Array,
    page_table: Array,
    *,
    window: int | None = None,
    sinks: Array | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Array:
    (_, heads, width), (_, size, kv_heads, _) = q.shape, k.shape
    out = np.zeros((*q.shape[:2], v.shape[3]))
    for first, last, length, pages in zip(query_indptr, query_indptr[1:], lengths, page_table, strict=False):
        for token in range(first, last):
            seen = np.arange(length - last + token + 1)[-(window or length) :]
            keys, values = (
                each[pages[seen // size], seen % size].astype(np.float64).repeat(heads // kv_heads, 1)
                for each in (k, v)
            )
            scores = np.einsum("hd,shd->sh", q[token].astype(np.float64), keys * k_scale)
            scores *= width**-0.5 if scale is None else scale
            scores = scores if softcap is None else softcap * np.tanh(scores / softcap)
            scores = scores if sinks is None else np.vstack([scores, sinks.astype(np.float64)])
            weights = np.exp(scores - scores.max(axis=0))
            weights = (weights / weights.sum(axis=0))[: len(seen)]
            out[token] = np.einsum("sh,shd->hd", weights, values * v_scale)
    return out
