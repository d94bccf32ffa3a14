"""`linear` on the warp-specialised mainloop, on a chip of four SMs, so that workgroups take several tiles."""

import numpy as np
import pytest
from gemm_support import BF16, block_scaled_operands, random_operands, worst_row
from gpu_support import running, with_workers
from tiers import slow

from terrazzo.ops import linear
from terrazzo.ops.gemm.gpu.configs import PERSISTENT, GpuOverride
from terrazzo.ops.gemm.program import linear_program

X, W = "fp8-group128", "fp8-block128"
WAY = "emulated sm_90"


def gemm_kernels(x, w, out, precision):
    pytest.importorskip("nvidia.cu13")
    kernels = linear_program.report("sm_90")(x, w, None, out, precision == "fast").kernels
    return [each for each in kernels if each.function.name == "multiply_tiles"]


@pytest.mark.parametrize(
    ("precision", "tile", "n", "k", "dtype", "is_packed"),
    [
        ("fast", 3, 648, 400, BF16, True),  # stored by TMA; the last cluster has a tile past the edge
        pytest.param("fast", 3, 330, 131, BF16, False, marks=slow),  # no row is aligned
        pytest.param("fast", 2, 330, 1168, np.float32, False, marks=slow),  # K is split
        pytest.param("fast", 1, 330, 1168, np.float32, True, marks=slow),
        pytest.param("fast", 0, 200, 272, np.float32, True, marks=slow),
        pytest.param("exact", 2, 328, 400, BF16, False, marks=slow),
        pytest.param("exact", 2, 330, 1168, np.float32, True, marks=slow),
    ],
)
def test_every_tile_with_ragged_edges(precision, tile, n, k, dtype, is_packed):
    m = PERSISTENT[tile].block_m + 7
    (x, w), bias = block_scaled_operands(m, n, k), np.random.default_rng(0).standard_normal(n, np.float32)
    guarded = np.full((m + 1, n + 8), 7, dtype)
    with running(WAY) as device, with_workers(device, 4):
        weights = w.packed() if is_packed else w
        linear_program(x, weights, bias, guarded[:m, :n], precision == "fast", GpuOverride(tile))
    limit = 4e-3 if dtype is BF16 else 2e-3 if precision == "fast" else 1e-5
    assert worst_row(guarded[:m, :n], x, w, bias) < limit
    assert (guarded[m] == 7).all() and (guarded[:, n:] == 7).all()


@slow
@pytest.mark.parametrize(
    ("x_kind", "w_kind", "m", "is_packed"),
    [
        (BF16, W, 131, True),
        (np.float16, X, 20, False),
        (BF16, BF16, 131, False),
        ("fp8-row", np.float16, 3, False),
        ("int8-row", "int8-row", 131, True),
        (BF16, "int8-row", 3, False),
        (BF16, "int4-group128", 3, True),
        (X, "int4-group128", 20, False),
        (BF16, "int4-group32", 3, True),
        (np.float16, "int4-group32", 131, False),
        (BF16, "mxfp4", 20, True),
        (BF16, "mxfp8", 3, False),
        ("mxfp8", "mxfp4", 131, False),
    ],
)
def test_other_formats_are_exact(x_kind, w_kind, m, is_packed):
    x, w = random_operands(x_kind, w_kind, m, 150, 416)
    with running(WAY) as device, with_workers(device, 2):
        result = linear(x, w.packed() if is_packed else w, out_dtype=np.float32)
    assert worst_row(result, x, w) < 1e-5


@slow
def test_results_do_not_depend_on_the_number_of_workgroups():
    x, w = block_scaled_operands(9, 200, 1168)
    with running(WAY) as device:
        many = linear(x, w, out_dtype=np.float32, precision="fast")
        with with_workers(device, 1):
            assert np.array_equal(many, linear(x, w, out_dtype=np.float32, precision="fast"))


@slow
@pytest.mark.parametrize(
    ("x_kind", "w_kind", "precision", "atom"),
    [(X, W, "fast", "e4m3"), (X, W, "exact", "f16"), ("mxfp8", "nvfp4", "exact", "bf16")],
)
def test_each_kernel_is_on_wgmma_with_no_spills_and_no_serialisation(x_kind, w_kind, precision, atom):
    kernels = gemm_kernels(*random_operands(x_kind, w_kind, 1, 1, 128), np.empty((1, 1), BF16), precision)
    assert len(kernels) >= 3
    for binary in (variant.binary for each in kernels for variant in (each, each.specialized) if variant):
        assert f".f32.{atom}.{atom} " in binary.assembly and "mma.sync" not in binary.assembly
        assert not binary.resources.private_bytes and not binary.resources.serialized
