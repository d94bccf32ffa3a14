import mmap
import sys

import ml_dtypes
import numpy as np
import pytest
from mla_support import (
    BF16,
    FP8,
    assert_close,
    offsets,
    packed,
    paged_problem,
    paged_reference,
    plain,
    source,
    sparse_reference,
    values_of,
)
from vectors_support import with_vectors

import terrazzo as tz
from terrazzo.ops import PackedRows, paged_mla, sparse_mla
from terrazzo.ops.attn.mla import reference
from terrazzo.ops.gemm.reference import relative_row_error

# With a float32 output. Scores of about 30 are rounded in float32, and their errors are exponentiated.
EXACT = 5e-5


def exactly(operator, q, *arguments, **options):
    """With a float32 output that starts as NaN, and the log-sum-exp."""
    out = np.full((*values_of(q).shape[:2], 512), np.nan, np.float32)
    return operator(q, *arguments, out=out, return_lse=True, **options)


def simple(rng, lengths, heads=3):
    """The arguments of the simplest form, which most tests share so that it compiles once."""
    return plain(rng, (len(lengths), heads, 512), size=3), *source(rng, plain(rng, (40, 512)), lengths)


@pytest.mark.parametrize("form", ["fp8", "bf16"])
@with_vectors
def test_the_outside_vectors_of_sparse_prefill(form, vectors):
    data = vectors(f"mla_sparse_prefill_{form}")
    q, history, step = (
        data[name] if form == "bf16" else PackedRows(data[f"{name}_nope"], data[f"{name}_rope"])
        for name in ("q", "unified_kv", "kv")
    )
    prefix, extend = (
        [data[f"kv_{part}_{x}"] for part in ("indices", "indptr")] for x in ("prefix", "extend")
    )
    out = sparse_mla(q, history, *prefix, extra=(step, *extend), sink=data["attn_sink"])
    assert str(out.dtype) == "torch.bfloat16"
    assert relative_row_error(out.float().numpy(), data["expected"].numpy()) < 3e-3


@with_vectors
def test_the_outside_vector_of_decode(vectors):
    data = vectors("mla_decode_v3")
    operands = [data[name] for name in ("q", "kv_buffer", "kv_indices", "kv_indptr")]
    options = {"query_indptr": data["qo_indptr"], "last_page_lens": data["kv_last_page_lens"]}
    out, lse = paged_mla(*operands, **options, return_lse=True)
    assert_close(
        (out.float().numpy(), lse.numpy()), (data["expected"].numpy(), data["expected_lse"].numpy()), 3e-3
    )


def test_packed_rows_of_two_sources_with_sinks_on_each_path(cpu_path):
    rng = np.random.default_rng(0)
    q, sink = packed(rng, 6, 72), plain(rng, 72, np.float32, 8)
    sink[:3] = -np.inf, 300, 70
    first, second = (
        source(rng, packed(rng, 300), lengths) for lengths in ([0, 0, 1, 97, 33, 230], [0, 5, 0, 0, 96, 31])
    )
    out, lse = sparse_reference(q, first, second, sink=sink)
    out[:, 1] = 0  # far below the range of float32
    for splits in (1, 3):
        assert_close(
            exactly(sparse_mla, q, *first, extra=second, sink=sink, splits=splits), (out, lse), EXACT
        )


def test_random_sizes_and_splits():
    rng = np.random.default_rng(1)
    for _ in range(25):
        q, *rows = simple(rng, rng.choice([0, 1, 11, 12, 13, 96, 107, 200], 3), rng.integers(1, 17))
        scale, splits = rng.uniform(-0.1, 0.1), rng.choice([1, 2, 7, 64])
        results = exactly(sparse_mla, q, *rows, scale=scale, splits=splits)
        assert_close(results, sparse_reference(q, rows, scale=scale), EXACT)


@pytest.mark.parametrize("indices", [[3, -1, 5], [-1] * 16 + [3], [-(2**31)] * 200 + [3, 3, 5], [-1] * 5])
def test_negative_indices_are_skipped(indices):
    rng = np.random.default_rng(2)
    q, kv = plain(rng, (1, 3, 512)), np.full((7, 512), np.nan, BF16)
    kv[[3, 5]] = plain(rng, (2, 512))
    rows = kv, np.array(indices, np.int32), offsets([len(indices)])
    assert_close(exactly(sparse_mla, q, *rows), sparse_reference(q, rows), EXACT)


@pytest.mark.parametrize("splits", [1, 4])
def test_nan_in_a_named_row_reaches_the_tokens_that_name_it(splits):
    rng = np.random.default_rng(3)
    q, kv = plain(rng, (2, 3, 512)), plain(rng, (200, 512))
    kv[20, 9] = np.nan
    out, lse = exactly(sparse_mla, q, kv, np.arange(200, dtype=np.int32), offsets([150, 50]), splits=splits)
    assert np.isnan(out[0]).all() and np.isnan(lse[0]).all() and np.isfinite(out[1]).all()


def test_scores_far_outside_the_range_of_exp():
    rng = np.random.default_rng(4)
    q, kv = np.ones((2, 3, 512), BF16), plain(rng, (40, 512), size=0.25) + BF16(2)
    q[1] = -1
    rows = kv, np.arange(40, dtype=np.int32), offsets([20, 20])
    assert_close(exactly(sparse_mla, q, *rows, scale=1.0), sparse_reference(q, rows, scale=1.0), 2e-3)


@pytest.mark.parametrize(("tokens", "heads", "rows"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_sizes(tokens, heads, rows):
    q, kv = np.ones((tokens, heads, 512), BF16), np.ones((rows, 512), BF16)
    out, lse = exactly(sparse_mla, q, kv, np.empty(0, np.int32), offsets([0] * tokens))
    assert out.shape == (tokens, heads, 512) and not out.any() and (lse == -np.inf).all()


def test_a_matrix_of_indices_into_strided_pages_of_float16():
    rng = np.random.default_rng(5)
    q = plain(rng, (576, 130, 2), np.float16, 3).T
    kv, indices = plain(rng, (5, 8, 1, 600), np.float16)[::-1, :7, :, :576], rng.integers(-3, 35, (20, 2)).T
    out, lse = sparse_mla(q, kv, indices, return_lse=True)
    assert out.dtype == np.float16
    assert_close((out, lse), sparse_reference(q, (kv, indices)), 5e-4)


def test_every_code_and_extreme_scales_decode_exactly():
    codes = np.tile(np.arange(256, dtype=np.uint8), (2, 2))
    codes[0, codes[0] & 0x7F == 0x7F] = 0
    scales = np.tile(np.array([0, 1, 127, 200, 120, 140, 30, 126], np.uint8), (2, 2))
    kv, q = PackedRows(codes, scales=scales), np.zeros((2, 1, 512), np.float32)
    out = sparse_mla(q, kv, np.array([[0], [1]], np.int32))
    np.testing.assert_array_equal(out[0, 0], values_of(kv)[0].astype(np.float32))
    assert np.isnan(out[1]).all()


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is given only when it is touched")
def test_rows_past_4_gib():
    rng, row = np.random.default_rng(6), 3_728_271
    memory = mmap.mmap(-1, (row + 1) * 576 * 2, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    kv, q = np.frombuffer(memory, BF16).reshape(-1, 576), plain(rng, (1, 3, 576))
    kv[[0, row]] = plain(rng, (2, 576))
    rows = np.array([row, 0], np.int32), offsets([2])
    expected = reference.attention(q, [kv[[row, 0]]])
    assert_close(exactly(sparse_mla, q, kv, *rows), expected, EXACT)
    assert_close(exactly(paged_mla, q, kv, *rows), expected, EXACT)


@pytest.mark.parametrize(("lengths", "heads"), [([5000, 3000], 3), ([40], 150)])
def test_results_repeat_bit_for_bit_on_any_number_of_threads(lengths, heads):
    problem, before, results = simple(np.random.default_rng(7), lengths, heads), tz.get_num_threads(), set()
    try:
        for threads in (1, 2, 5):
            tz.set_num_threads(threads)
            results.add(exactly(sparse_mla, *problem)[0].tobytes())
    finally:
        tz.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.parametrize("size", [1, 7, 64])
@pytest.mark.parametrize("causal", [True, False])
def test_paged_prefill_and_decode(size, causal):
    rng = np.random.default_rng(8)
    lengths, queries = [130, 0, 64, 9, 2, 1], [9, 1, 1, 0, 4, 1]
    q = plain(rng, (sum(queries), 20, 576), size=3)
    problem = paged_problem(rng, plain(rng, (220 // size + 6, size, 576)), lengths, queries)
    problem["indices"][1] = -1
    expected = paged_reference(q, problem, causal)
    for splits in (None, 5):
        assert_close(exactly(paged_mla, q, **problem, causal=causal, splits=splits), expected, EXACT)


@pytest.mark.parametrize("dtype", [FP8, ml_dtypes.float8_e4m3fnuz])
def test_an_fp8_cache_with_scales_as_numbers_or_tensors(dtype):
    rng = np.random.default_rng(9)
    q, pool = plain(rng, (3, 16, 576), dtype, 30), plain(rng, (12, 16, 576), dtype, 30)
    problem = paged_problem(rng, pool, [100, 17], [2, 1])
    scales = {"q_scale": 0.125, "kv_scale": 0.03125}
    expected = paged_reference(q, problem, kv_scale=scales["kv_scale"], scale=0.125 / 24)
    if dtype is FP8:
        scales = {"q_scale": np.array(0.125, np.float32), "kv_scale": np.full((1, 1), 0.03125, np.float32)}
    results = paged_mla(q, **problem, **scales, return_lse=True)
    assert results[0].dtype == BF16
    assert_close(results, expected, 3e-3)


def test_v4_decode():
    rng = np.random.default_rng(10)
    q, sink = packed(rng, 6, 16), plain(rng, 16, np.float32, 4)
    problem = paged_problem(rng, packed(rng, 150, 1), [100, 0, 33], [2, 2, 2])
    expected = paged_reference(q, problem, causal=False, sink=sink)
    problem["kv"] = tuple(each[:, :, None] for each in problem["kv"][:2])
    assert_close(exactly(paged_mla, q, **problem, causal=False, sink=sink), expected, EXACT)


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": ints(0, 1, 40)}, ValueError, "indices has 40 for token 1, but its pool has 40 rows"),
        ({"indptr": ints(0, 2, 4)}, ValueError, r"indptr\[2\] is 4; it should be from 2 to 3"),
        ({"indptr": ints(0, 2, 1)}, ValueError, r"indptr\[2\] is 1"),
        ({"indptr": ints(-1, 2, 3)}, ValueError, r"indptr\[0\] is -1"),
        ({"indptr": ints(2, 1)}, ValueError, r"indptr has shape \(2,\); it should be \[3\]"),
        ({"indptr": None}, ValueError, r"without indptr, has shape \(3,\)"),
        ({"indices": np.zeros(3)}, TypeError, "the dtype of indices is float64"),
        ({"q": np.zeros((2, 3, 500), BF16)}, ValueError, "512 or 576 wide"),
        ({"kv": np.zeros((9, 576), BF16)}, ValueError, r"kv has shape \(9, 576\)"),
        ({"kv": np.zeros((9, 4, 2, 512), BF16)}, ValueError, r"kv has shape \(9, 4, 2, 512\)"),
        ({"kv": PackedRows(np.zeros((9, 512), FP8))}, ValueError, "either rope or scales"),
        (
            {"kv": (np.zeros((9, 512), FP8), np.zeros((8, 64), BF16))},
            ValueError,
            r"kv.rope has shape \(8, 64",
        ),
        ({"extra": (np.zeros((9, 512), FP8), ints(), ints(0, 0, 0))}, TypeError, "extra's kv is float8"),
        ({"extra": np.zeros(3)}, TypeError, "extra is a ndarray"),
        ({"sink": np.zeros(4, np.float32)}, ValueError, r"sink has shape \(4,\)"),
        ({"kv_scale": np.ones(2, np.float32)}, ValueError, "kv_scale has shape .* one element"),
        ({"scale": np.nan}, ValueError, "scale is nan"),
        ({"splits": 0}, ValueError, "splits is 0"),
        ({"out": np.zeros((2, 3, 576), np.float32)}, ValueError, r"out has shape \(2, 3, 576\)"),
    ],
)
def test_bad_sparse_arguments_are_named(change, error, message):
    q, kv, *lists = simple(np.random.default_rng(11), [2, 1])
    out = np.zeros((2, 3, 512), np.float32)
    arguments = {"q": q, "kv": kv, "indices": lists[0], "indptr": lists[1], "out": out}
    with pytest.raises(error, match=message):
        sparse_mla(**arguments | change, return_lse=True)
    assert not out.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": ints(0, 9, 1)}, "indices has 9 for sequence 0, but its pool has 9 pages"),
        ({"last_page_lens": ints(1, 8)}, r"last_page_lens\[1\] is 8; it should be from 0 to 7"),
        ({"query_indptr": ints(1, 2, 3)}, "query_indptr runs from 1 to 3; it should run from 0 to 3"),
        ({"query_indptr": ints(0, 2, 4)}, r"query_indptr\[2\] is 4"),
        ({"query_indptr": None}, r"for 3 queries it should be \[4\]"),
        ({"indptr": ints(0)}, r"indptr has shape \(1,\)"),
    ],
)
def test_bad_paged_arguments_are_named(change, message):
    rng = np.random.default_rng(12)
    problem = paged_problem(rng, plain(rng, (9, 7, 576)), [10, 3], [2, 1])
    with pytest.raises(ValueError, match=message):
        exactly(paged_mla, plain(rng, (3, 20, 576)), **problem | change)
