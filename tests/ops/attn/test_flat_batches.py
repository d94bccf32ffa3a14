"""The indexer and MLA as models call them: through a block table, and at any width."""

import numpy as np
import pytest
import tiers
from gpu_support import BEST_WAYS, running
from mla_support import BF16, FP8, plain

from terrazzo.ops import sparse_mla
from terrazzo.ops.attn.indexer import reference as indexer
from terrazzo.ops.attn.indexer.operator import top_k_rows
from terrazzo.ops.attn.indexer.program import CPU_LOGITS
from terrazzo.ops.attn.mla import reference as mla
from terrazzo.ops.attn.mla.operator import varlen_mla
from terrazzo.ops.gemm.reference import relative_row_error

F32 = np.float32


def places(lengths, counts):
    """The sequence ids and the indices of each sequence's last tokens."""
    indices = [np.arange(length - count, length) for length, count in zip(lengths, counts, strict=True)]
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts), np.concatenate(indices, dtype=np.int32)


def paged(rng, lengths, size, width, dtype, spare=1):
    """A pool that is NaN where nothing was written, its table, and each sequence's rows of it."""
    counts = [-(-length // size) for length in lengths]
    table = np.full((len(lengths), max(counts) + spare), 2**31 - 1, np.int32)
    pool, rows = np.full((sum(counts) + 1, size, width), np.nan, dtype), []
    own_pages = np.split(rng.permutation(len(pool)), np.cumsum(counts))
    for entries, pages, length in zip(table, own_pages, lengths, strict=False):
        entries[: len(pages)] = pages
        rows.append((pages[:, None] * size + np.arange(size)).ravel()[:length])
        pool.reshape(-1, width)[rows[-1]] = plain(rng, (length, width), dtype)
    return pool, table, rows


def check_top_k(rng, lengths, counts, k, ratio, size=4, D=24, dtypes=(F32, F32), spare=1):
    """Small integers make every logit exact, and many of them equal."""
    (sequences, indices), H = places(lengths, counts), 5
    pool, table, rows = paged(rng, [length // ratio for length in lengths], size, D, dtypes[1], spare)
    pool[:] = np.rint(pool.astype(F32))
    q, weights = rng.integers(-1, 2, (len(indices), H, D)), rng.integers(-1, 3, (len(indices), H))
    result = top_k_rows(q.astype(dtypes[0]), pool, weights.astype(F32), table, sequences, indices, k, ratio)
    assert result.shape == (len(indices), min(k, table.shape[1] * size))
    for token, (sequence, index) in enumerate(zip(sequences, indices, strict=True)):
        seen, bounds = rows[sequence], (np.zeros(1), np.array([(index + 1) // ratio]))
        logits = indexer.logits(q[[token]], pool.reshape(-1, D)[seen], 1, weights[[token]], *bounds)
        chosen = indexer.top_k_indices(logits, result.shape[1], *bounds)[0]
        np.testing.assert_array_equal(result[token], np.append(seen, -1)[chosen])


def test_top_k_rows_of_random_batches():
    rng = np.random.default_rng(0)
    for _ in range(20):
        lengths = rng.choice([1, 3, 17, 64, 300, 1100], rng.integers(1, 5))
        counts = np.minimum(rng.choice([1, 2, 40], len(lengths)), lengths)
        check_top_k(rng, lengths, counts, *(int(rng.choice(x)) for x in ([1, 16, 280], [1, 4], [1, 4, 48])))


def test_top_k_rows_of_more_tokens_than_the_workspace_holds():
    check_top_k(np.random.default_rng(1), [90, 50], [45, 30], 16, 1, size=64, spare=CPU_LOGITS // 64 // 32)


@tiers.slow
@pytest.mark.parametrize("way", [None, *BEST_WAYS])
@pytest.mark.parametrize(
    ("D", "dtypes"), [(128, (BF16, FP8)), (24, (F32, F32)), (256, (F32, F32)), (200, (np.float16,) * 2)]
)
def test_top_k_rows_on_each_target(way, D, dtypes):
    with running(way):
        check_top_k(np.random.default_rng(2), [290, 9, 45], [3, 2, 1], 16, 2, 8, D, dtypes)


def check_attention(rng, lengths, counts, W, V, dtypes, limit, window=None, extra=None):
    (sequences, indices), H = places(lengths, counts), 5
    q, (pool, table, rows) = (
        plain(rng, (len(indices), H, W), dtypes[0], 3),
        paged(rng, lengths, 16, W, dtypes[1]),
    )
    own = [rows[b][: i + 1][-(window or 0) :] for b, i in zip(sequences, indices, strict=True)]
    seen, options = [pool.reshape(-1, W)[each] for each in own], {}
    if extra:
        second, pages, rows = paged(rng, [length // 4 for length in lengths], 4, W, dtypes[1])
        own = [rows[b][: (i + 1) // 4] for b, i in zip(sequences, indices, strict=True)]
        options = {"extra_table": pages, "extra_ratio": 4}
        if extra == "rows":
            own = [each[:3] for each in own]
            options = {"extra_rows": np.array([[*each, -1, -1, -1][:3] for each in own], np.int32)}
        seen = [np.concatenate([a, second.reshape(-1, W)[b]]) for a, b in zip(seen, own, strict=True)]
        options |= {"extra_kv": second, "sink": plain(rng, H, F32, 3)}
    result = varlen_mla(q, pool, table, sequences, indices, window=window, value_width=V, **options)
    expected, _ = mla.attention(q, seen, sink=options.get("sink"), value_width=V)
    assert relative_row_error(result, expected) < limit


def test_attention_of_random_batches():
    rng = np.random.default_rng(3)
    for _ in range(15):
        lengths = rng.choice([1, 16, 97, 2100], rng.integers(1, 4))
        counts = np.minimum(rng.choice([1, 9], len(lengths)), lengths)
        check_attention(rng, lengths, counts, 48, 32, (F32, F32), 2e-5, rng.choice([None, 1, 20]))


@tiers.slow
@pytest.mark.parametrize("way", [None, *BEST_WAYS])
@pytest.mark.parametrize(
    ("W", "V", "dtypes", "window", "extra"),
    [
        (48, 32, (F32, F32), None, None),
        (576, 512, (F32, F32), 20, "rows"),
        (512, 512, (F32, FP8), 20, None),
        (64, 64, (BF16, BF16), 20, "table"),
        (150, 130, (BF16, FP8), 7, "rows"),
    ],
)
def test_attention_on_each_target(way, W, V, dtypes, window, extra):
    limit = 2e-5 if dtypes[0] is F32 else 1e-2
    with running(way):
        check_attention(np.random.default_rng(4), [270, 2], [2, 2], W, V, dtypes, limit, window, extra)


@tiers.slow
@pytest.mark.parametrize(("W", "V"), [(1, 1), (21, 13), (576, 300), (530, 512)])
def test_sparse_attention_at_odd_widths_on_each_path(cpu_path, W, V):
    rng = np.random.default_rng(5)
    q, kv, rows = plain(rng, (2, 3, W), F32), np.full((30, W + 1), np.nan, F32), rng.integers(-2, 30, (2, 40))
    kv[:, :W] = plain(rng, (30, W), F32)
    expected, _ = mla.attention(q, mla.listed_rows(kv[:, :W], rows), value_width=V)
    for splits in (1, 3):
        result = sparse_mla(q, kv[:, :W], rows, value_width=V, splits=splits)
        np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value_width": 49}, "its rows should be from value_width, 49, to 576 wide"),
        ({"value_width": 0}, "value_width is 0"),
        ({"window": 0}, "window is 0"),
        ({"sequence_ids": np.int32([1])}, r"sequence_ids\[0\] is 1, but table has 1 sequences"),
        ({"indices": np.int32([32])}, r"indices\[0\] is 32, but table holds 32 tokens"),
        ({"indices": np.int32([16])}, "table has 2147483647 for sequence 0, but its pool has 2 pages"),
        ({"table": np.zeros((0, 2), np.int32)}, "for 1 tokens it should have a sequence"),
        ({"extra_rows": np.int32([[0]])}, "extra_kv should come with either"),
    ],
)
def test_bad_arguments_are_named(change, message):
    kv, table, _ = paged(np.random.default_rng(6), [9], 16, 48, F32)
    arguments = {"table": table, "sequence_ids": np.int32([0]), "indices": np.int32([8]), "value_width": 32}
    with pytest.raises(ValueError, match=message):
        varlen_mla(np.ones((1, 5, 48), F32), kv, **arguments | change)
