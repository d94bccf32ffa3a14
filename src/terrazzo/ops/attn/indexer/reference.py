"""Float64 references for the indexer's operators, for tests and benchmarks only."""

import numpy as np

from terrazzo.ops.gemm.reference import Array


def logits(q: Array, keys: Array, key_scale: Array, weights: Array, starts: Array, ends: Array) -> Array:
    products = q.astype(np.float64) @ keys.astype(np.float64).T * key_scale
    sums = np.einsum("mh,mhn->mn", weights.astype(np.float64), np.maximum(products, 0))
    columns = np.arange(len(keys))
    return np.where((columns >= starts[:, None]) & (columns < ends[:, None]), sums, -np.inf)


def paged_logits(
    q: Array, keys: Array, key_scale: Array, weights: Array, block_table: Array, context_lens: Array
) -> Array:
    batch, count, heads, depth = q.shape
    rows = []
    for own, factors, pages, length in zip(
        q, weights.reshape(batch, count, heads), block_table, context_lens, strict=True
    ):
        cached = keys[pages].reshape(-1, depth), key_scale[pages].ravel()
        seen = logits(own, *cached, factors, np.zeros(count), length - count + 1 + np.arange(count))
        rows.append(np.where(np.repeat(pages < 0, keys.shape[1]), -np.inf, seen))
    return np.concatenate(rows)


def top_k_indices(logits: Array, k: int, starts: Array, ends: Array) -> Array:
    out = np.full((len(logits), k), -1, np.int32)
    for row, values, start, end in zip(out, logits.astype(np.float64), starts, ends, strict=True):
        columns = np.arange(len(values))
        columns = columns[(columns >= start) & (columns < end) & (values != -np.inf)]
        is_nan = np.isnan(values[columns])
        best = np.sort(columns[np.lexsort((-np.where(is_nan, 0, values[columns]), ~is_nan))][:k])
        row[: len(best)] = best
    return out
