from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
import tiers
from gpu_support import BEST_WAYS, running
from mla_support import BF16, FP8, plain
from tiers import slow
from vectors_support import with_vectors

import terrazzo as tz
from terrazzo.ops.attn.indexer import reference
from terrazzo.ops.gemm.reference import relative_row_error


def on(way):
    return nullcontext() if way == "cpu" else running(way)


def assert_logits_match(result, expected):
    is_masked = expected == -np.inf
    np.testing.assert_array_equal(result == -np.inf, is_masked)
    # The heads' terms may cancel in a row of one key, so a row's norm is floored at a typical logit.
    floor = np.abs(expected[~is_masked]).sum() / max(np.count_nonzero(~is_masked), 1)
    assert relative_row_error(np.where(is_masked, 0, result), np.where(is_masked, 0, expected), floor) < 1e-5


def scales_for(rng, shape):
    return (rng.choice([-1, 1], shape) * 2 ** rng.uniform(-3, 3, shape)).astype(np.float32)


def plain_problem(rng, rows, heads, keys, depth=128, dtype=FP8):
    operands = plain(rng, (rows, heads, depth), dtype), plain(rng, (keys, depth), dtype)
    return *operands, scales_for(rng, keys), plain(rng, (rows, heads), np.float32)


def paged_problem(rng, size, lengths, count=2, heads=40):
    """Keys and scales are views of one cache of bytes, in which all that no sequence holds is NaN."""
    across = max(lengths) // size + 2
    table = rng.permutation(len(lengths) * across).astype(np.int32).reshape(-1, across)
    cache = np.full((table.size, size * 132), 0xFF, np.uint8)
    keys, scales = cache[:, : size * 128].view(FP8).reshape(-1, size, 128), cache[:, size * 128 :].view("f4")
    for pages, length in zip(table, lengths, strict=True):
        places = pages[np.arange(length) // size], np.arange(length) % size
        keys[places], scales[places] = plain(rng, (length, 128), FP8), scales_for(rng, length)
    q = plain(rng, (len(lengths), count, heads, 128), FP8)
    weights = plain(rng, (len(lengths) * count, heads), np.float32)
    return q, keys, scales, weights, table, np.array(lengths, np.int32)


def awkward_logits(rng, columns):
    """Rows of distinct values, of few values, of one, and of special ones."""
    logits = plain(rng, (6, columns), np.float32)
    logits[1], logits[2] = np.rint(logits[1]), -3
    logits[3] = rng.choice([0.0, -0.0, -1e-45, -np.inf], columns)
    logits[4] = rng.choice([np.nan, -np.nan, np.inf, -1, -np.inf], columns, p=[0.02, 0.02, 0.1, 0.06, 0.8])
    return logits


@with_vectors
def test_the_outside_vector(vectors):
    data = vectors("fp8_mqa_logits")
    operands = [data[name] for name in ("Q", "KV", "kv_scales", "weights")]
    result = tz.ops.indexer_logits(*operands, starts=data["cu_starts"], ends=data["cu_ends"])
    assert_logits_match(result.numpy(), data["expected"].numpy())


@pytest.mark.parametrize(
    ("way", "dtype", "depth"),
    [
        ("cpu", FP8, 128),
        ("cpu", BF16, 64),
        ("emulated gfx942", ml_dtypes.float8_e4m3fnuz, 128),
        ("emulated gfx950", FP8, 128),
        ("emulated gfx1201", BF16, 32),
        ("simulated sm_90", FP8, 64),
    ],
)
def test_logits_within_ranges(way, dtype, depth):
    rng = np.random.default_rng(0)
    rows = 35 if way == "cpu" else 5
    operands = plain_problem(rng, rows, 40, 300, depth, dtype)
    starts, ends = rng.integers(-5, 200, rows, np.int32), rng.integers(100, 310, rows, np.int32)
    starts[:2], ends[:2] = (7, -9), (7, 999)
    with on(way):
        result = tz.ops.indexer_logits(*operands, starts=starts, ends=ends)
    assert_logits_match(result, reference.logits(*operands, starts, ends))


@pytest.mark.parametrize(
    ("rows", "heads", "keys"), [(0, 4, 9), (3, 0, 9), (3, 4, 0), (1, 1, 1), (33, 64, 129)]
)
def test_empty_and_ragged_sizes(rows, heads, keys):
    operands = plain_problem(np.random.default_rng(1), rows, heads, keys)
    expected = reference.logits(*operands, np.zeros(rows), np.full(rows, keys))
    assert_logits_match(tz.ops.indexer_logits(*operands), expected)


def test_logits_on_each_path(cpu_path):
    operands = plain_problem(np.random.default_rng(9), 2, 13, 70, 32)
    expected = reference.logits(*operands, np.zeros(2), np.full(2, 70))
    assert_logits_match(tz.ops.indexer_logits(*operands), expected)


def test_a_nan_key_reaches_its_own_logits_only():
    q, keys, *rest = plain_problem(np.random.default_rng(2), 3, 5, 20)
    keys[7, 100] = np.nan
    assert np.isnan(tz.ops.indexer_logits(q, keys, *rest)).sum(axis=0).tolist() == [0] * 7 + [3] + [0] * 12


@pytest.mark.parametrize(
    "way", ["cpu", *(pytest.param(f"emulated {chip}", marks=slow) for chip in ("sm_90", "gfx950"))]
)
def test_products_that_are_infinite_or_nearly_so(way):
    """A negative one counts as 0, and a small scale keeps a huge one finite."""
    q, keys, scales, weights = operands = plain_problem(np.random.default_rng(2), 2, 24, 20, 64, BF16)
    q[0, 3, 0], keys[:, 0], keys[5, 0], scales[5], weights[0, 3] = np.inf, -np.sign(scales), 1, 1, 1
    q[1, 2, 1], keys[:, 1], keys[7, :2], scales[7] = 2.0**127, 0, (-1, 1.5), 2.0**-120
    with on(way):
        result = tz.ops.indexer_logits(*operands)
    expected = reference.logits(*operands, np.zeros(2), np.full(2, 20))
    assert result[0, 5] == expected[0, 5] == np.inf
    result[0, 5] = expected[0, 5] = 0
    assert_logits_match(result, expected)


@pytest.mark.parametrize(
    ("way", "size"), [("cpu", 1), ("cpu", 48), ("emulated gfx942", 64), ("emulated gfx1250", 1)]
)
def test_paged_logits(way, size):
    problem = paged_problem(np.random.default_rng(3), size, [150, 0, 1, 64])
    problem[4][0, 1] = -1
    with on(way):
        result = tz.ops.paged_indexer_logits(*problem)
    assert_logits_match(result, reference.paged_logits(*problem))


@slow
@pytest.mark.parametrize("way", [*BEST_WAYS, "emulated sm_89"])
def test_more_heads_than_a_gpu_takes_at_once(way):
    problem = paged_problem(np.random.default_rng(3), 48, [700, 0, 65], heads=70)
    problem[4][0, 1], problem[1][problem[4][2, 0], 3, 9] = -1, np.nan
    expected = reference.paged_logits(*problem)
    with on(way):
        result = tz.ops.paged_indexer_logits(*problem)
    assert np.isnan(result).sum() == 2 and np.isnan(result[4:, 3]).all()
    result[4:, 3] = expected[4:, 3] = 0
    assert_logits_match(result, expected)


@slow
def test_a_gpu_reads_a_reversed_pool_and_no_empty_one():
    q, keys, scales, *rest = paged_problem(np.random.default_rng(3), 16, [40])
    backwards = keys[::-1, ::-1].copy()[::-1, ::-1]
    with on("emulated sm_90"):
        result = tz.ops.paged_indexer_logits(q, backwards, scales, *rest)
        assert (tz.ops.paged_indexer_logits(q, keys[:0], scales[:0], *rest) == -np.inf).all()
        assert tz.ops.paged_indexer_logits(q[:0], keys, scales, *(each[:0] for each in rest)).size == 0
    assert_logits_match(result, reference.paged_logits(q, keys, scales, *rest))


def test_a_page_past_the_cache_is_an_error_on_the_cpu_and_skipped_on_a_gpu():
    *operands, table, lengths = paged_problem(np.random.default_rng(4), 16, [40])
    table[0, 1] = -1
    expected = reference.paged_logits(*operands, table, lengths)
    table[0, 1] = 2**31 - 1
    with pytest.raises(ValueError, match=r"block_table\[0, 1\] is 2147483647, but keys has 4 pages"):
        tz.ops.paged_indexer_logits(*operands, table, lengths)
    with running("emulated gfx1250"):
        assert_logits_match(tz.ops.paged_indexer_logits(*operands, table, lengths), expected)


def test_paged_logits_fill_a_narrower_output_that_holds_the_context():
    problem, out = paged_problem(np.random.default_rng(5), 16, [40]), np.zeros((2, 41), np.float32)
    assert tz.ops.paged_indexer_logits(*problem, out=out) is out
    assert_logits_match(out, reference.paged_logits(*problem)[:, :41])
    with pytest.raises(ValueError, match=r"context_lens\[0\] is 40; it should be from 0 to 39"):
        tz.ops.paged_indexer_logits(*problem, max_len=39)


@pytest.mark.parametrize("way", ["cpu", *BEST_WAYS])
def test_top_k_with_ties_ranges_and_special_values(way):
    logits, values = awkward_logits(np.random.default_rng(6), 700), np.empty((6, 150), np.float32)
    starts, ends = (
        np.array([0, 13, 5, -4, 0, 600], np.int32),
        np.array([700, 690, 999, 700, 700, 640], np.int32),
    )
    with on(way):
        result = tz.ops.top_k_indices(logits, 150, starts=starts, ends=ends, values=values)
    np.testing.assert_array_equal(result, reference.top_k_indices(logits, 150, starts, ends))
    np.testing.assert_array_equal(
        values, np.where(result < 0, -np.inf, np.take_along_axis(logits, result, 1))
    )


@tiers.slow
@pytest.mark.parametrize("way", ["emulated gfx942", "emulated sm_90"])
def test_top_k_of_rows_that_span_several_tiles(way):
    logits, starts = awkward_logits(np.random.default_rng(6), 20_000), np.int32([0, 13, 4, 0, 0, 9000])
    with on(way):
        result = tz.ops.top_k_indices(logits, 5000, starts=starts)
    np.testing.assert_array_equal(result, reference.top_k_indices(logits, 5000, starts, np.full(6, 20_000)))


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_top_k_of_random_sizes(dtype):
    rng = np.random.default_rng(7)
    for columns, k in [(0, 3), (5, 0), (9, 9), (10, 9), *rng.integers(1, 400, (30, 2))]:
        logits = awkward_logits(rng, columns).astype(dtype)
        starts, ends = rng.integers(0, columns // 2 + 1, 6), rng.integers(0, 2 * columns + 1, 6)
        expected = reference.top_k_indices(logits, k, starts, ends)
        result = tz.ops.top_k_indices(logits, k, starts=starts, ends=ends, relative=True)
        np.testing.assert_array_equal(result, np.where(expected < 0, -1, expected - starts[:, None]))


def test_bad_arguments_are_named():
    q, keys, scales, weights = plain_problem(np.random.default_rng(8), 3, 4, 9)
    logits = tz.ops.indexer_logits
    for error, message, call in [
        (TypeError, "dtype of keys is bfloat16", lambda: logits(q, keys.astype(BF16), scales, weights)),
        (ValueError, "should be from 1 to 256", lambda: logits(np.tile(q, 3), keys, scales, weights)),
        (ValueError, r"key_scale has shape \(8,\)", lambda: logits(q, keys, scales[:8], weights)),
        (ValueError, r"weights has shape \(4, 3\)", lambda: logits(q, keys, scales, weights.T)),
        (ValueError, r"ends has shape \(2,\)", lambda: logits(q, keys, scales, weights, ends=np.arange(2))),
        (ValueError, "k is -1", lambda: tz.ops.top_k_indices(weights, -1)),
        (TypeError, "k is 1.5", lambda: tz.ops.top_k_indices(weights, 1.5)),
        (TypeError, "dtype of out is float32", lambda: tz.ops.top_k_indices(weights, 4, out=weights)),
    ]:
        with pytest.raises(error, match=message):
            call()
