"""Float64 references for `sparse_mla` and `paged_mla`, for tests and benchmarks only."""

from collections.abc import Sequence
from itertools import pairwise

import ml_dtypes
import numpy as np

from terrazzo.ops.gemm.reference import Array


def unpack(codes: Array, rope: Array | None = None, scales: Array | None = None) -> Array:
    """Dequantise the fields of a `PackedRows`."""
    if codes.dtype == np.uint8:
        codes = codes.view(ml_dtypes.float8_e4m3fn)
    if scales is None:
        codes, scales = codes[..., :448], codes[..., 448:462]
    exponents = np.repeat(scales.view(np.uint8), 32, axis=-1)
    values: Array = codes.astype(np.float64) * np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127.0))
    return values if rope is None else np.concatenate([values, rope.astype(np.float64)], axis=-1)


def listed_rows(kv: Array, indices: Array, indptr: Array | None = None) -> list[Array]:
    """Gather each token's KV rows from its sparse indices."""
    lists = list(indices) if indptr is None else [indices[first:end] for first, end in pairwise(indptr)]
    return [kv.reshape(-1, kv.shape[-1])[each[each >= 0]] for each in lists]


def paged_rows(
    kv: Array, indices: Array, indptr: Array, query_indptr: Array, last_page_lens: Array, causal: bool
) -> list[Array]:
    """Gather each query's visible KV rows from a page table. `kv` is [pages, page size, width]."""
    seen, size = [], kv.shape[1]
    for (first, end), queries, last in zip(
        pairwise(indptr), np.diff(query_indptr), last_page_lens, strict=True
    ):
        rows = (indices[first:end, None].astype(np.int64) * size + np.arange(size)).ravel()
        length = len(rows) - size + last
        for query in range(queries):
            own = rows[: max(length - (queries - 1 - query) * causal, 0)]
            seen.append(kv.reshape(-1, kv.shape[-1])[own[own >= 0]])
    return seen


def attention(
    q: Array,
    rows: Sequence[Array],
    scale: float | None = None,
    sink: Array | None = None,
    value_width: int = 512,
) -> tuple[Array, Array]:
    """The output and the log-sum-exp, given each token's KV rows."""
    tokens, heads, width = q.shape
    out, lse = np.zeros((tokens, heads, value_width)), np.empty((tokens, heads))
    sinks = np.full(heads, -np.inf) if sink is None else sink.astype(np.float64)
    for token, stored in enumerate(rows):
        keys = stored.astype(np.float64)
        scores = q[token].astype(np.float64) @ keys.T * (width**-0.5 if scale is None else scale)
        lse[token] = np.logaddexp.reduce(np.column_stack([sinks, scores]), axis=1)
        out[token] = np.exp(scores - lse[token, :, None]) @ keys[:, :value_width]
    return out, lse
