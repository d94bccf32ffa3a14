"""Each test of a GPU form is one compilation, so the forms are spread over the chips."""

import ml_dtypes
import numpy as np
import pytest
from gpu_support import BEST_WAYS, running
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
)

from terrazzo.ops import PackedRows, paged_mla, sparse_mla
from terrazzo.ops.attn.mla.gpu import CONFIGS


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


def test_a_chip_without_a_configuration_takes_the_default(monkeypatch):
    monkeypatch.delitem(CONFIGS, "gfx942")  # its waves are 64 wide, and gfx1201's 32
    rng = np.random.default_rng(4)
    q, rows = plain(rng, (1, 20, 576), BF16, 3), source(rng, plain(rng, (30, 576), BF16), [19])
    with running("simulated gfx942"):
        assert_close(sparse_mla(q, *rows, return_lse=True), sparse_reference(q, rows))


def test_rows_with_separate_scales():
    rng = np.random.default_rng(3)
    q, kv = (
        PackedRows(plain(rng, (*shape, 512), FP8, 40), scales=rng.integers(118, 125, (*shape, 16), np.uint8))
        for shape in ((2, 20), (50,))
    )
    rows = source(rng, kv, [40, 3])
    with running("emulated gfx1250"):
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
