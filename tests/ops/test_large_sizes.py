"""Offsets past 32 bits, in pages that are never touched; and a long K in uneven parts."""

import mmap
from contextlib import nullcontext

import numpy as np
import pytest
from gemm_support import BF16, random_quantized, worst_row

import terrazzo as tz
from terrazzo.ops.gemm.gpu.configs import Config
from terrazzo.ops.gemm.program import linear_program

# 100 blocks of K, for one tile, go in 8 parts.
SPLIT = (Config(None, 16, 128, 256, 2, split_k_workgroups=8),)


def untouched(shape, dtype):
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def emulated(chip):
    """The search for races would keep a record for each byte."""
    pytest.importorskip("amd_assembly")
    return tz.emulate(chip, races=False)


def multiply(out, depth):
    rng = np.random.default_rng(depth)
    x, w = random_quantized(rng, (8, depth), "fp8-group128"), random_quantized(rng, (40, depth))
    linear_program(x, w, None, out, False, SPLIT)
    return worst_row(np.array(out), x, w)


def test_k_in_eight_parts_keeps_each_blocks_scale():
    with emulated("gfx950") as run:
        assert multiply(np.empty((8, 40), np.float32), 12_800) < 1e-5
    assert run.launches == 2


@pytest.mark.parametrize(("chip", "depth"), [(None, 128), ("gfx950", 128), ("gfx950", 1024)])
def test_an_output_that_spans_more_than_4_gib(chip, depth):
    with emulated(chip) if chip else nullcontext():
        assert multiply(untouched((8, 160_000_000), np.float32)[:, :40], depth) < 1e-5


def test_a_gpu_reads_a_row_past_4_gib():
    pool, row = untouched((3_728_272, 576), BF16), 3_728_271
    pool[row] = np.random.default_rng(0).standard_normal(576)
    with emulated("gfx942"):
        out = tz.ops.sparse_mla(np.ones((1, 16, 576), BF16), pool, np.int32([[row]]))
    np.testing.assert_array_equal(out[0], np.tile(pool[row, :512], (16, 1)))
