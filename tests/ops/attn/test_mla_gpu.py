"""Each test of a GPU form is one compilation, so the forms are spread over the chips."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import tiers
from gpu_support import BEST_WAYS, running, with_workers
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
    spoil,
)

from terrazzo.ops import PackedRows, paged_mla, sparse_mla
from terrazzo.ops.attn.mla.prefetching import CONFIGS


@pytest.mark.parametrize("way", BEST_WAYS)
def test_packed_rows_of_two_sources_with_sinks(way):
    rng = np.random.default_rng(0)
    q, sink = packed(rng, 3, 72), plain(rng, 72, np.float32, 6)
    first, second = (source(rng, packed(rng, 60), lengths) for lengths in ([0, 33, 0], [0, 17, 1]))
    first[1][:17] = -1
    expected = sparse_reference(q, first, second, sink=sink)
    first[1][:3] = 60, 2**31 - 1, -(2**31)  # those past the pool are skipped too
    with running(way) as device:
        run, kernels = device.run, []
        device.run = lambda launch: (kernels.append(launch.kernel), run(launch))
        results = sparse_mla(q, *first, extra=second, sink=sink, return_lse=True)
    assert_close(results, expected)
    if way.startswith("emulated"):
        assert [kernel.binary.resources.spilled_registers for kernel in kernels] == [0]


@pytest.mark.parametrize(
    ("way", "q_dtype", "kv_dtype", "size"),
    [
        ("emulated gfx942", BF16, ml_dtypes.float8_e4m3fnuz, 1),
        ("emulated gfx950", BF16, BF16, 24),
        ("emulated gfx1250", FP8, FP8, 16),
        ("simulated sm_90", np.float16, np.float16, 7),
    ],
)
def test_paged_causal_queries_with_split_keys(way, q_dtype, kv_dtype, size):
    rng = np.random.default_rng(1)
    q, pool = plain(rng, (4, 5, 576), q_dtype, 3), plain(rng, (80 // size + 2, size, 577), kv_dtype)
    problem = paged_problem(rng, pool[:, :, :576], [70, 0, 1], [2, 0, 2])  # rows that are not aligned
    with running(way):
        results = paged_mla(q, **problem, kv_scale=np.full(1, 0.5, np.float32), splits=2, return_lse=True)
    assert_close(results, paged_reference(q, problem, kv_scale=0.5))


@tiers.slow
@pytest.mark.parametrize("chip", CONFIGS)
@pytest.mark.parametrize(("heads", "dtype"), [(70, BF16), (20, np.float16)])
def test_prefetching_goes_on_past_a_workgroups_worth_of_pages(chip, heads, dtype):
    rng = np.random.default_rng(5)
    q, rows = plain(rng, (2, heads, 576), dtype, 3), source(rng, plain(rng, (700, 576), dtype), [600, 256])
    rows[1][250:260] = -1
    with running(f"emulated {chip}") as device:
        run, kernels = device.run, []
        device.run = lambda launch: (kernels.append(launch.kernel), run(launch))
        results = sparse_mla(q, *rows, splits=1, return_lse=True)
    assert_close(results, sparse_reference(q, rows))
    assert [kernel.binary.resources.spilled_registers for kernel in kernels] == [0]


@tiers.slow
@pytest.mark.parametrize("chip", CONFIGS)
def test_prefetching_pads_narrow_rows(chip):
    rng = np.random.default_rng(6)
    q, rows = plain(rng, (2, 3, 72), BF16, 3), source(rng, plain(rng, (90, 72)), [70, 9])
    wide = [np.pad(each, [(0, 0)] * (each.ndim - 1) + [(0, 440)]) for each in (q, rows[0])]
    out, lse = sparse_reference(wide[0], (wide[1], *rows[1:]), scale=0.1)
    with running(f"emulated {chip}"):
        results = sparse_mla(q, *rows, scale=0.1, value_width=40, out=q[..., :40], return_lse=True)
    assert_close(results, (out[..., :40], lse))


def test_a_chip_without_a_configuration_takes_the_default(monkeypatch):
    monkeypatch.delitem(CONFIGS, "gfx942")  # its waves are 64 wide, and gfx1201's 32
    rng = np.random.default_rng(4)
    q, rows = plain(rng, (1, 20, 576), BF16, 3), source(rng, plain(rng, (30, 576), BF16), [19])
    with running("simulated gfx942"):
        assert_close(sparse_mla(q, *rows, return_lse=True), sparse_reference(q, rows))


@pytest.mark.parametrize("way", ["emulated gfx1250", pytest.param("emulated gfx950", marks=tiers.slow)])
def test_rows_with_separate_scales(way):
    rng = np.random.default_rng(3)
    q, kv = (
        PackedRows(plain(rng, (*shape, 512), FP8, 40), scales=rng.integers(118, 125, (*shape, 16), np.uint8))
        for shape in ((2, 20), (50,))
    )
    rows = source(rng, kv, [40, 3])
    with running(way):
        assert_close(sparse_mla(q, *rows, return_lse=True), sparse_reference(q, rows))


def test_no_offsets_and_no_empty_pool_lead_to_a_stray_read():
    rng = np.random.default_rng(2)
    q, kv, indices = plain(rng, (3, 2, 512)), plain(rng, (9, 512)), np.arange(9, dtype=np.int32)
    empty = np.empty((0, 512), BF16), indices, offsets([3, 3, 3])
    with running("emulated gfx1201"):
        results = sparse_mla(q, kv, indices, np.array([-5, 4, 99, 2], np.int32), extra=empty, return_lse=True)
    assert_close(results, sparse_reference(q, (kv, indices, offsets([4, 5, 0]))))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_operands_that_no_one_product_holds_are_refused(dtype):
    q, kv = np.zeros((1, 2, 512), dtype), np.zeros((3, 512), BF16)
    with (
        running("simulated sm_90"),
        pytest.raises(ValueError, match=f"q holds {dtype.__name__} and kv bfloat16"),
    ):
        sparse_mla(q, kv, np.zeros((1, 2), np.int32))


@contextmanager
def in_roles(workers=3):
    """Emulates a small sm_90, whose first kernel should be the warp-specialised one, at its full speed."""
    with running("emulated sm_90") as device, with_workers(device, workers):
        run, launches = device.run, []
        device.run = lambda launch: (launches.append(launch), run(launch))
        yield launches
    name, resources = launches[0].kernel.name, launches[0].kernel.binary.resources
    assert (name, resources.spilled_registers, resources.serialized) == ("attend_in_roles", 0, "")


@tiers.slow
@pytest.mark.parametrize("form", ["bfloat16", "packed"])
def test_roles_gather_two_sources_and_skip_invalid_indices(form):
    """The first token has no keys and NaN queries. The second goes round the ring, and ends raggedly."""
    rng = np.random.default_rng(5)
    make = packed if form == "packed" else lambda rng, *shape: plain(rng, (*shape, 576))
    q, sink = make(rng, 3, 72), plain(rng, 72, np.float32, 6)
    first, second = (source(rng, make(rng, 200), lengths) for lengths in ([5, 140, 0], [0, 70, 1]))
    first[1][:75] = -1
    expected = sparse_reference(q, first, second, sink=sink)
    first[1][:3] = 200, 2**31 - 1, -(2**31)
    spoil(q, 0)
    with in_roles():
        results = sparse_mla(q, *first, extra=second, sink=sink, return_lse=True, splits=1)
    assert_close(results, expected)


@tiers.slow
@pytest.mark.parametrize(
    ("q_dtype", "kv_dtype", "size"), [(np.float16, np.float16, 7), (BF16, FP8, 64), (FP8, BF16, 1)]
)
def test_roles_read_pages_with_split_keys(q_dtype, kv_dtype, size):
    rng = np.random.default_rng(6)
    q, pool = plain(rng, (4, 5, 576), q_dtype, 3), plain(rng, (200 // size + 3, size + 1, 592), kv_dtype)
    problem = paged_problem(rng, pool[:, :size, :576], [190, 0, 1], [2, 0, 2])
    with in_roles():
        results = paged_mla(q, **problem, kv_scale=np.full(1, 0.5, np.float32), splits=2, return_lse=True)
    assert_close(results, paged_reference(q, problem, kv_scale=0.5))


@tiers.slow
def test_roles_pad_narrow_rows_and_write_over_their_queries():
    rng = np.random.default_rng(7)
    q, rows = plain(rng, (2, 3, 264), BF16, 3), source(rng, plain(rng, (90, 264)), [70, 9])
    wide = [np.pad(each, [(0, 0)] * (each.ndim - 1) + [(0, 248)]) for each in (q, rows[0])]
    out, lse = sparse_reference(wide[0], (wide[1], *rows[1:]), scale=0.1)
    with in_roles():
        results = sparse_mla(q, *rows, scale=0.1, value_width=200, out=q[..., :200], return_lse=True)
    assert_close(results, (out[..., :200], lse))


def rows_in(form, rng, *leading):
    """Rows in a format, and the same as the reference takes them."""
    if form == "rope":
        rows = packed(rng, *leading)
    elif form == "scales":
        scales = rng.integers(118, 125, (*leading, 16), np.uint8)
        rows = PackedRows(plain(rng, (*leading, 512), FP8, 40), scales=scales)
    elif form == "rope and scales":
        codes, rope, _ = rows = packed(rng, *leading)
        scales = rng.integers(118, 125, (*leading, 8), np.uint8)
        codes.view(np.uint8)[..., 448:464] = scales.repeat(2, axis=-1)
        return PackedRows(codes, rope, scales), rows
    else:
        rows = plain(rng, (*leading, form[1]), form[0])
    return rows, rows


@tiers.slow
@pytest.mark.parametrize(
    ("q_form", "kv_form", "value_width"),
    [
        ((BF16, 576), (BF16, 576), 512),
        ((np.float16, 512), (np.float16, 512), 512),
        ((BF16, 576), (BF16, 576), 256),
        ((BF16, 576), (FP8, 576), 512),
        ((FP8, 576), (ml_dtypes.float8_e4m3fnuz, 576), 512),
        ("rope", "rope", 512),
        ((BF16, 512), "scales", 512),
        ((BF16, 512), "rope and scales", 512),
    ],
)
def test_persistent_roles_take_several_tokens_each(q_form, kv_form, value_width):
    """Eight jobs on three workers, unless q is FP8. Token 1 has no valid key. The unlisted row 0 is NaN."""
    rng = np.random.default_rng(8)
    (q, _), (kv, same) = rows_in(q_form, rng, 4, 72), rows_in(kv_form, rng, 200)
    indices = rng.integers(1, 200, (4, 130), np.int32)
    indices[1], indices[3, 40:] = -1, -1
    spoil(kv, 0)
    out, lse = sparse_reference(q, (same, indices.ravel(), offsets([130] * 4)), scale=0.1)
    with in_roles() as launches:
        results = sparse_mla(q, kv, indices, scale=0.1, splits=1, return_lse=True, value_width=value_width)
    assert_close(results, (out[..., :value_width], lse))
    stores_by_tma = "cp.async.bulk.commit_group" in launches[0].kernel.binary.assembly
    assert (launches[0].grid[0], stores_by_tma) == (
        (8, False) if q_form in ("rope", (FP8, 576)) else (3, True)
    )


@tiers.slow
@pytest.mark.parametrize(("tokens", "heads", "keys"), [(5, 1, 0), (4, 64, 64), (3, 128, 1), (2, 130, 390)])
def test_roles_give_the_same_bits_on_any_number_of_workers(tokens, heads, keys):
    rng = np.random.default_rng(9)
    q, kv = plain(rng, (tokens, heads, 576), BF16, 3), plain(rng, (99, 576))
    indices, results = rng.integers(0, 99, (tokens, keys), np.int32), []
    for workers in (1, 4, 132):
        padded = np.full((tokens + 1, heads + 1, 520), 7, BF16)
        with in_roles(workers):
            _, lse = sparse_mla(q, kv, indices, splits=1, out=padded[:-1, :-1, :-8], return_lse=True)
        results.append((padded.tobytes(), lse.tobytes()))
    expected = sparse_reference(q, (kv, indices.ravel(), offsets([keys] * tokens)))
    assert_close((padded[:-1, :-1, :-8], lse), expected)
    padded[:-1, :-1, :-8] = 7
    assert len(set(results)) == 1 and (padded == 7).all()


@tiers.slow
@pytest.mark.parametrize(("dtype", "margin"), [(BF16, 1), (np.float32, 0)])
def test_roles_split_keys_and_write_rows_that_tma_cannot(dtype, margin):
    """Of five splits, two have no keys. By default, a lone token's many keys are split."""
    rng = np.random.default_rng(10)
    q, kv = plain(rng, (1, 20, 576), BF16, 3), plain(rng, (99, 576))
    for keys, splits, launched in ((130, 1, 1), (130, 5, 2), (600, None, 2)):
        indices, out = rng.integers(-9, 99, (1, keys), np.int32), np.empty((1, 20, 512 + margin), dtype)
        with in_roles() as launches:
            results = sparse_mla(q, kv, indices, splits=splits, out=out[..., margin:], return_lse=True)
        assert_close(results, sparse_reference(q, (kv, indices.ravel(), offsets([keys]))))
        assert len(launches) == launched


@tiers.slow
def test_roles_read_nothing_from_an_empty_pool():
    rng = np.random.default_rng(11)
    q, rows = packed(rng, 2, 72), source(rng, packed(rng, 90), [0, 64])
    empty = packed(rng, 0), np.arange(4, dtype=np.int32), offsets([2, 2])
    sink = plain(rng, 72, np.float32)
    for first, second in ((rows, empty), (empty, rows)):
        with in_roles():
            results = sparse_mla(q, *first, extra=second, sink=sink, return_lse=True, splits=1)
        assert_close(results, sparse_reference(q, rows, sink=sink))


@tiers.slow
def test_hopper_takes_strided_rows_and_results():
    rng = np.random.default_rng(12)
    q, rows = plain(rng, (2, 3, 576), BF16, 3), source(rng, plain(rng, (90, 576)), [70, 9])
    for kv, step in ((rows[0], 2), (np.asfortranarray(rows[0]), 1)):
        out = np.empty((2, 3, 512 * step), BF16)[..., ::step]
        with running("emulated sm_90"):
            results = sparse_mla(q, kv, *rows[1:], out=out, return_lse=True)
        assert_close(results, sparse_reference(q, rows))
