"""`linear` on tcgen05, on a chip of few SMs, so that workgroups take several tiles."""

from unittest import mock

import numpy as np
import pytest
from gemm_support import BF16, block_scaled_operands, random_operands, worst_row
from gpu_support import running, watched, with_workers
from tiers import slow

import terrazzo as tz
from terrazzo.ops import linear
from terrazzo.ops.gemm.gpu import configs
from terrazzo.ops.gemm.gpu.configs import TENSOR, GpuOverride
from terrazzo.ops.gemm.program import linear_program

X, W = "fp8-group128", "fp8-block128"
WAY = "emulated sm_100"


@pytest.mark.parametrize(
    ("way", "tile", "n", "k", "dtype", "is_packed"),
    [
        pytest.param("simulated sm_100", 0, 136, 400, np.float32, False, id="simulated"),
        ("simulated sm_100", 3, 648, 400, BF16, False),
        (WAY, 3, 648, 656, BF16, True),  # stored by TMA; the last cluster has a tile past the edge
        (WAY, 3, 330, 131, np.float32, False),  # no row is aligned
        (WAY, 2, 330, 1168, np.float32, False),
        (WAY, 1, 330, 1168, np.float32, True),
        (WAY, 0, 100, 1168, np.float32, True),  # K is split
    ],
)
def test_every_tile_with_ragged_edges(way, tile, n, k, dtype, is_packed):
    m = TENSOR[tile].block_m + 7
    (x, w), bias = block_scaled_operands(m, n, k), np.random.default_rng(0).standard_normal(n, np.float32)
    guarded = np.full((m + 1, n + 8), 7, dtype)
    with running(way) as device, with_workers(device, 2):
        linear_program(x, w.packed() if is_packed else w, bias, guarded[:m, :n], False, GpuOverride(tile))
    assert worst_row(guarded[:m, :n], x, w, bias) < (4e-3 if dtype is BF16 else 1e-5)
    assert (guarded[m] == 7).all() and (guarded[:, n:] == 7).all()


@slow
@pytest.mark.parametrize(
    ("x_kind", "w_kind", "tile", "is_packed", "kind"),
    [
        ("mxfp8", "mxfp8", 2, False, "mxf8f6f4"),
        ("mxfp4", "mxfp4", 0, True, "mxf4"),
        ("nvfp4", "nvfp4", 2, True, "mxf4nvf4"),
        ("nvfp4", "nvfp4", 1, False, "mxf4nvf4"),
        ("fp8-row", "fp8-tensor", 3, False, "f8f6f4"),
        ("fp8-tensor", W, 3, False, "f8f6f4"),
        (X, X, 2, False, "f8f6f4"),
        ("int8-row", "int8-row", 3, True, "i8"),
        (BF16, BF16, 2, False, "f16"),
        (np.float16, np.float16, 0, False, "f16"),
        (BF16, W, 2, True, "f16"),
        (np.float16, X, 1, False, "f16"),
        (BF16, "nvfp4", 0, True, "f16"),
        ("mxfp8", "mxfp4", 2, False, "f16"),
        (X, "mxfp4", 1, False, "f16"),
    ],
)
def test_other_formats_are_exact_and_do_not_spill(x_kind, w_kind, tile, is_packed, kind):
    x, w = random_operands(x_kind, w_kind, (3, 20, 131, 131)[tile], 304, 672)
    bias, binaries = np.random.default_rng(0).standard_normal(304, np.float32), []
    with running(WAY) as device, with_workers(device, 2), watched(device, binaries.append):
        weights = w.packed() if is_packed else w
        if tile == 3:
            linear_program(
                x, weights, bias, out := np.empty((131, 304), np.float32), False, GpuOverride(tile)
            )
        else:
            out = linear(x, weights, bias, out_dtype=np.float32)
    assert worst_row(out, x, w, bias) < 1e-5
    (binary,) = (each for each in binaries if "multiply_tiles" in each.symbol)
    assert f"kind::{kind}" in binary.assembly and "mma.sync" not in binary.assembly
    assert not binary.resources.private_bytes


@slow
def test_a_long_sum_of_positive_terms_stays_exact():
    """Left in tensor memory for all of K, it would be 1e-4 too small."""
    x, w = (np.abs(each) for each in random_operands(np.float16, np.float16, 2, 16, 16384))
    with (
        running(WAY),
        mock.patch.object(configs, "TENSOR", (TENSOR[0]._replace(max_m=None, split_k_workgroups=0),)),
    ):
        assert worst_row(linear(x, w, out_dtype=np.float32), x, w) < 1e-5


@slow
def test_a_negative_nvfp4_scale_gives_nan():
    x, w = random_operands("nvfp4", "nvfp4", 3, 16, 128)
    scale = w.scale.copy()
    scale[5, 2] = -1
    with running(WAY):
        result = linear(x, tz.QuantizedTensor(w.data, scale, "nvfp4", tensor_scale=w.tensor_scale))
    assert (np.isnan(result) == (np.arange(16) == 5)).all()


@slow
def test_formats_that_the_unit_cannot_take_keep_the_plain_mainloop():
    x, w = random_operands(BF16, "int4-group128", 3, 40, 256)
    with tz.simulate("sm_100"):
        assert worst_row(linear(x, w, out_dtype=np.float32), x, w) < 1e-5
