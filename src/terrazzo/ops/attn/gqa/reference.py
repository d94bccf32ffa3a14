"""The float64 reference for `attention` on an unpaged cache, for tests and benchmarks only."""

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
