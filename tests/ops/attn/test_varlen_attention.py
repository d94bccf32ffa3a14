"""`varlen_attention` and `store_kv`."""

import numpy as np
import pytest
import torch
from gemm_support import BF16
from gpu_support import BEST_WAYS, running, watched
from ml_dtypes import float8_e4m3fn as FP8
from rows_support import GFX942, GFX950, SM_90, assert_close, assert_same_bits, run, signed
from tiers import slow

import terrazzo as tz
from terrazzo.ops.attn.gqa import reference

# A long chunk of prefill among sequences in decode, a short chunk, and an empty sequence.
COUNTS, LENGTHS = [1, 70, 0, 3, 1, 19], [600, 150, 5, 300, 1, 19]


def problem(
    counts, lengths, *, window=None, heads=(4, 2), widths=(32, 32), page=16, dtypes=(np.float32,) * 2
):
    """Peaked scores and shuffled pages. Rows that no query sees are NaN, and pages of only those are -1."""
    rng, B, n = np.random.default_rng(0), len(counts), -(-max(lengths) // page) + 3
    q = (3 * rng.standard_normal((sum(counts), heads[0], widths[0]))).astype(dtypes[0])
    table = rng.permutation(B * n).reshape(B, n).astype(np.int32)
    k, v = (np.full((B * n, page, heads[1], each), np.nan, dtypes[1]) for each in widths)
    for pages, count, length in zip(table, counts, lengths, strict=True):
        seen = np.arange(max(length - count - window + 1, 0) if window else 0, length)
        for pool in (k, v):
            pool[pages[seen // page], seen % page] = rng.standard_normal((len(seen), *pool.shape[2:]))
        pages[np.setdiff1d(np.arange(n), seen // page)] = -1
    return q, k, v, np.int32([0, *np.cumsum(counts)]), np.int32(lengths), table


def check(arguments, limit=1e-5, way="natively", **options):
    with run(way):
        result = tz.ops.varlen_attention(*arguments, **options)
    assert_close(result, reference.varlen_attention(*arguments, **options), limit)
    return result


def test_random_batches():
    rng = np.random.default_rng(0)
    for _ in range(24):
        counts = rng.choice([0, 1, 1, 1, 2, 16, 17, 32, 45], rng.integers(1, 7))
        lengths = counts + rng.choice([0, 1, 15, 16, 63, 64, 300], len(counts))
        window = [None, 1, 2, 16, 17, 65, 280, 2**40][rng.integers(8)]
        check(problem(counts, lengths, window=window), window=window, scale=rng.uniform(0.05, 0.3))


def test_every_option_at_once_on_an_fp8_cache():
    arguments = problem(COUNTS, LENGTHS, window=290, widths=(48, 20), page=1, dtypes=(np.float32, FP8))
    for sinks in ([-1, 0, 2, 6], [-np.inf, -100, 20, 0]):
        check(arguments, window=290, sinks=np.float32(sinks), softcap=4.0, k_scale=0.7, v_scale=3.0)


def test_against_torch_with_a_band_mask():
    q, k, v, *batch = problem([40], [50])
    keys, values = (
        torch.from_numpy(each[batch[2][0, :4]]).flatten(0, 1)[:50].transpose(0, 1) for each in (k, v)
    )
    mask = torch.ones(40, 50, dtype=torch.bool).tril(10).triu(4)
    expected = torch.nn.functional.scaled_dot_product_attention(
        torch.from_numpy(q).transpose(0, 1), keys, values, mask, enable_gqa=True
    )
    assert_close(tz.ops.varlen_attention(q, k, v, *batch, window=7), expected.transpose(0, 1).numpy(), 1e-5)


def test_strides_and_threads_change_no_bit():
    q, k, v, *batch = problem(COUNTS, LENGTHS)
    expected, before = check((q, k, v, *batch)), tz.get_num_threads()
    head_major = [each.transpose(2, 0, 1, 3).copy().transpose(1, 2, 0, 3) for each in (k, v)]
    try:
        tz.set_num_threads(1 if before > 1 else 2)
        assert_same_bits(tz.ops.varlen_attention(q, *head_major, *batch), expected)
    finally:
        tz.set_num_threads(before)
    check((q, k, k, *batch))


@pytest.mark.parametrize("way", ["natively", pytest.param(GFX942, marks=slow)])
@pytest.mark.parametrize("tokens", [9, 30])
def test_a_value_that_is_not_finite_spoils_only_the_queries_that_see_it(way, tokens):
    q, k, v, indptr, lengths, table = arguments = problem([1, tokens], [5, 40], window=3)
    expected = reference.varlen_attention(*arguments, window=3)
    v[table[1, 2], 3] = np.inf  # key 35, which the queries from -5 to -3 see
    with run(way):
        result = tz.ops.varlen_attention(q, k, v, indptr, lengths, table, window=3)
    assert not np.isfinite(result[-5:-2]).any()
    assert_close(np.delete(result, [-5, -4, -3], 0), np.delete(expected, [-5, -4, -3], 0), 1e-5)


@slow
@pytest.mark.parametrize("width", [128, 256])
def test_hopper_prefill_has_the_registers_for_every_option(width):
    arguments = problem([70, 40], [150, 40], window=90, widths=(width, width), dtypes=(BF16, BF16))
    options, binaries = {"window": 90, "sinks": np.float32([-1, 0, 2, 6]), "softcap": 4.0}, []
    with running("emulated sm_90") as device, watched(device, binaries.append):
        result = tz.ops.varlen_attention(*arguments, **options)
    assert_close(result, reference.varlen_attention(*arguments, **options), 1e-2)
    (used,) = [each.resources for each in binaries if "in_roles" in each.symbol]
    assert not used.spilled_registers and not used.serialized


@slow
@pytest.mark.parametrize("way", [SM_90, GFX950])
def test_huge_scores_beside_a_value_that_is_not_finite(way):
    q, k, v, *batch = arguments = problem([3, 20], [40, 40], window=400, widths=(64, 64), dtypes=(BF16, BF16))
    expected = reference.varlen_attention(*arguments, window=400, scale=1e12)
    v[batch[2][:, 2], 7] = np.inf  # each sequence's last key
    with run(way):
        result = tz.ops.varlen_attention(q, k, v, *batch, window=400, scale=1e12)
    assert_close(np.delete(result, [2, 22], 0), np.delete(expected, [2, 22], 0), 1e-2)


@slow
@pytest.mark.parametrize(
    ("dtypes", "limit"), [((BF16, BF16), 4e-3), ((np.float16, FP8), 6e-4), ((np.float32, BF16), 1e-5)]
)
def test_more_heads_than_a_tile_with_values_inside_the_keys(dtypes, limit):
    q, k, _, *batch = problem(COUNTS, LENGTHS, heads=(40, 1), widths=(80, 80), dtypes=dtypes)
    check((q, k, k[..., :64], *(each.astype(np.int64) for each in batch)), limit)


@pytest.mark.parametrize(
    "way", [SM_90, *(pytest.param(each, marks=slow) for each in BEST_WAYS if each != SM_90)]
)
def test_gpus(way):
    arguments = problem([1, 19, 0, 2], [290, 300, 3, 7], window=260, widths=(64, 64), dtypes=(BF16, FP8))
    check(arguments, 1e-2, way, window=260, sinks=np.float32([-1, 0, 2, 6]), softcap=9.0, v_scale=2.0)


@slow
@pytest.mark.parametrize("way", ["emulated sm_90", "emulated sm_80", "emulated gfx950"])
def test_batches_of_each_kind_on_a_16_bit_cache(way):
    for counts, lengths in ((COUNTS, LENGTHS), ([1, 1], [300, 2]), ([0] * 19 + [20], [0] * 19 + [290])):
        arguments = problem(counts, lengths, window=140, widths=(64, 64), dtypes=(BF16, BF16))
        check(arguments, 1e-2, way, window=140)


@slow
@pytest.mark.parametrize("way", [SM_90, GFX950])
def test_empty_sequences_change_no_bit_of_a_prefill(way):
    """With them, the batch has as many tokens as sequences, as one in decode has."""
    sizes = {"window": 400, "widths": (64, 64), "dtypes": (BF16, BF16)}
    q, k, v, indptr, lengths, table = arguments = problem([0] * 19 + [20], [0] * 19 + [290], **sizes)
    alone = check((q, k, v, indptr[-2:], lengths[-1:], table[-1:]), 1e-2, way, window=400)
    assert_same_bits(check(arguments, 1e-2, way, window=400), alone)
    check(problem([2, 0, 1], [300, 4, 9], **sizes), 1e-2, way, window=400)


@slow
@pytest.mark.parametrize("way", BEST_WAYS)
@pytest.mark.parametrize("width", [128, 256])
def test_wide_heads_of_float32_fit_each_gpu(way, width):
    check(problem([1, 19], [20, 21], heads=(2, 1), widths=(width, width)), way=way)


@slow
@pytest.mark.parametrize("path", ["avx512", "neon"])
def test_other_cpus(path):
    check(problem([1, 19, 2], [70, 50, 7], window=40), way=f"simulated {path}", window=40)


@slow
@pytest.mark.parametrize(
    ("heads", "widths", "page"), [((9, 3), (64, 64), 16), ((7, 1), (1, 3), 5), ((2, 2), (256, 77), 100)]
)
def test_a_float16_cache_on_each_cpu_path(cpu_path, heads, widths, page):
    sizes = {"heads": heads, "widths": widths, "page": page, "dtypes": (np.float32, np.float16)}
    for window in (None, 67):
        check(problem(COUNTS, LENGTHS, window=window, **sizes), window=window)


def test_how_prefill_is_shared_out_changes_no_bit():
    arguments, before, results = problem([300, 40], [333, 41], window=100), tz.get_num_threads(), []
    try:
        for threads in (1, 3, 7):
            tz.set_num_threads(threads)
            results.append(check(arguments, window=100))
    finally:
        tz.set_num_threads(before)
    for each in results[1:]:
        assert_same_bits(each, results[0])


def test_an_empty_batch():
    q, k, v, indptr, lengths, table = problem([1], [1])
    assert tz.ops.varlen_attention(q[:0], k, v, indptr[:1], lengths[:0], table[:0]).shape == (0, 4, 32)
    with pytest.raises(ValueError, match="q has 1 tokens, but there are no sequences"):
        tz.ops.varlen_attention(q, k, v, indptr[:1], lengths[:0], table[:0])


BAD_BATCHES = [
    ({"query_indptr": [1, 2, 5]}, "query_indptr has 1 and then 2 at 0; it should rise from 0 to 5"),
    ({"query_indptr": [0, 2, 4]}, "query_indptr has 2 and then 4 at 1"),
    ({"query_indptr": [0, 1 << 30, 5]}, "query_indptr has"),
    ({"query_indptr": [0, -9, 5]}, "query_indptr has"),
    ({"lengths": [1, 20]}, r"lengths\[0\] is 1; it should include the sequence's 2 queries"),
    ({"lengths": [2, 81]}, r"lengths\[1\] is 81; it should be from 0 to 80"),
    ({"lengths": [2, 33]}, r"page_table\[1, 2\] is -1; there are 10 pages"),
]


@pytest.mark.parametrize(
    "way", ["natively", pytest.param(SM_90, marks=slow), pytest.param(GFX950, marks=slow)]
)
def test_a_bad_batch_is_named(way):
    q, k, v, indptr, lengths, table = problem([2, 3], [2, 20])
    for changes, message in BAD_BATCHES:
        given = {"query_indptr": indptr, "lengths": lengths} | changes
        with pytest.raises(ValueError, match=message), run(way):
            tz.ops.varlen_attention(q, k, v, *map(np.int32, given.values()), table)


def test_bad_arguments_are_named():
    q, k, v, *batch = problem([2, 3], [2, 20])
    for options in ({"window": 0}, {"softcap": 0.0}, {"k_scale": np.nan}, {"sinks": np.zeros(2, np.float32)}):
        with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
            tz.ops.varlen_attention(q, k, v, *batch, **options)
    with pytest.raises(ValueError, match=r"query_indptr has shape \(2,\); it should be \[3\]"):
        tz.ops.varlen_attention(q, k, v, batch[0][1:], *batch[1:])
    with pytest.raises(TypeError, match="dtype of k is float32; it should be bfloat16 or float8_e4m3fn"):
        tz.ops.varlen_attention(q.astype(BF16), k, v, *batch)
    with pytest.raises(TypeError, match="dtype of v is float8_e4m3fn; it should be float32"):
        tz.ops.varlen_attention(q, k, v.astype(FP8), *batch)
    with pytest.raises(TypeError, match="page_table"):
        tz.ops.varlen_attention(q, k, v, *batch[:2], None)


@pytest.mark.parametrize(
    "way", ["natively", pytest.param(GFX950, marks=slow), pytest.param(SM_90, marks=slow)]
)
@pytest.mark.parametrize(
    ("shape", "dtype", "scale"),
    [((9, 40), FP8, 2.0**-7), ((70,), BF16, 1), ((), np.float32, 4), ((5,), np.uint8, 1)],
)
def test_storing_writes_just_the_slots(way, shape, dtype, scale):
    rows, slots = signed((4, *shape), np.float32), np.int32([14, -1, 0, 6])
    rows = rows.view(np.uint8)[..., :5] if dtype == np.uint8 else rows
    pool = np.ones((5, 3, *shape), dtype).swapaxes(0, 1)
    expected, scaled = pool.copy(), rows[[0, 2, 3]] / scale
    expected[[2, 0, 1], [4, 0, 1]] = scaled.clip(-448, 448) if dtype == FP8 else scaled
    with run(way):
        tz.ops.store_kv(pool, rows, slots, scale=scale)
    assert_same_bits(pool, expected)


def test_bad_stores_are_named():
    pool, rows = np.zeros((3, 5, 70), BF16), np.ones((1, 70), np.float32)
    for slot in (15, -2):
        with pytest.raises(ValueError, match=rf"slots\[0\] is {slot}; it should be -1, or one of 15 slots"):
            tz.ops.store_kv(pool, rows, np.int32([slot]))
    with pytest.raises(ValueError, match=r"rows has shape \(1, 9\); it should be \[T, 70\]"):
        tz.ops.store_kv(pool, rows[:, :9], np.int32([0]))
    with pytest.raises(TypeError, match="dtype of rows is float32; it should be int16"):
        tz.ops.store_kv(pool.view(np.int16), rows, np.int32([0]))
    assert not pool.any()
