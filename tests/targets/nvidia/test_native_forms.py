"""Instructions that replace portable code, and have to give its results."""

import ml_dtypes
import numpy as np
import pytest
from gpu_support import running

import terrazzo as tz

every_way = pytest.mark.parametrize("way", ["simulated sm_90", "emulated sm_90"])


@tz.kernel
def convert(halves: tz.Tensor, singles: tz.Tensor, codes: tz.Tensor) -> None:
    part = tz.span(tz.program_id(0) * 2048, 2048)
    values = halves[part].to(tz.float32)
    singles[part], codes[part] = values, values


@every_way
def test_every_bfloat16_widens_and_rounds_to_fp8_as_on_a_cpu(way):
    halves = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    singles, (codes, on_cpu) = np.zeros(1 << 16, np.float32), np.zeros((2, 1 << 16), ml_dtypes.float8_e4m3fn)
    convert[32](halves, singles.copy(), on_cpu)
    with running(way):
        convert[32](halves, singles, codes)
    np.testing.assert_array_equal(singles.view(np.uint32), np.arange(1 << 16) << 16)
    np.testing.assert_array_equal(codes.view(np.uint8), on_cpu.view(np.uint8))
    np.testing.assert_array_equal(
        codes.astype(float), singles.clip(-448, 448).astype(codes.dtype).astype(float)
    )


@tz.kernel
def reduce_integers(x: tz.Tensor, out: tz.Tensor) -> None:
    tile = x[tz.span(0, 1024)]
    out[0], out[1], out[2] = tz.sum(tile), tz.min(tile), tz.max(tile)


@every_way
def test_integer_reductions_take_one_instruction_for_a_warp(way):
    x, out = np.random.default_rng(0).integers(-(2**31), 2**31, 1024, np.int32), np.zeros(3, np.int32)
    with running(way):
        reduce_integers[1](x, out)
    assert out.tolist() == [x.sum(dtype=np.int32), x.min(), x.max()]
    assert reduce_integers.report("sm_90")(x, out).assembly.count("redux.sync") == 3
