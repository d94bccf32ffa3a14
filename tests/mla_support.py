"""Problems for the tests of attention and the indexer."""

import ml_dtypes
import numpy as np

import terrazzo as tz
from terrazzo.ops.attn.mla import reference
from terrazzo.ops.gemm.reference import relative_row_error

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def plain(rng, shape, dtype=BF16, size=1.0):
    return (rng.standard_normal(shape, np.float32) * size).astype(dtype)


def packed(rng, *leading):
    """Neighbouring scales differ strongly, and the padding is NaN."""
    codes = np.full((*leading, 512), 0xFF, np.uint8)
    codes[..., :448] = plain(rng, (*leading, 448), FP8, 40).view(np.uint8)
    codes[..., 448:462] = rng.integers(118, 125, (*leading, 14))
    return tz.ops.PackedRows(codes.view(FP8), plain(rng, (*leading, 64)))


def values_of(rows):
    return reference.unpack(*rows) if isinstance(rows, tuple) else rows.astype(np.float64)


def spoil(rows, where):
    """With bytes that are NaN in every format."""
    for tensor in rows if isinstance(rows, tuple) else [rows]:
        if tensor is not None:
            tensor.view(np.uint8)[where] = 0xFF


def source(rng, pool, lengths):
    """(kv, indices, indptr). A tenth of the indices are negative, and rows that none names are NaN."""
    count = len(pool[0] if isinstance(pool, tuple) else pool)
    indices = rng.integers(1, count, sum(lengths), dtype=np.int32)
    indices[rng.random(len(indices)) < 0.1] = -1
    spoil(pool, np.setdiff1d(np.arange(count), indices))
    return pool, indices, offsets(lengths)


def sparse_reference(q, *sources, scale=None, sink=None):
    lists = [reference.listed_rows(values_of(pool), *rest) for pool, *rest in sources]
    return reference.attention(
        values_of(q), [np.concatenate(each) for each in zip(*lists, strict=True)], scale, sink
    )


def paged_problem(rng, pool, lengths, queries):
    """`paged_mla`'s arguments after q. Rows that no sequence holds are NaN."""
    pages, size = (pool[0] if isinstance(pool, tuple) else pool).shape[:2]
    counts = [-(-length // size) for length in lengths]
    indices, indptr = rng.permutation(pages)[: sum(counts)].astype(np.int32), offsets(counts)
    last = np.array([(length - 1) % size + 1 for length in lengths], np.int32)
    spoil(pool, np.setdiff1d(np.arange(pages), indices))
    for count, end, filled in zip(counts, indptr[1:], last, strict=True):
        if count:
            spoil(pool, (indices[end - 1], slice(filled, None)))
    return {
        "kv": pool,
        "indices": indices,
        "indptr": indptr,
        "query_indptr": offsets(queries),
        "last_page_lens": last,
    }


def paged_reference(q, problem, causal=True, kv_scale=1.0, **options):
    rows = reference.paged_rows(**{**problem, "kv": values_of(problem["kv"]) * kv_scale}, causal=causal)
    return reference.attention(values_of(q), rows, **options)


def assert_close(results, expected, tolerance=1e-2):
    """Of (output, log-sum-exp) pairs. A row that should be zeros has to be exactly so."""
    assert relative_row_error(results[0], expected[0]) <= tolerance
    np.testing.assert_allclose(results[1], expected[1], rtol=1e-5, atol=1e-4)
