"""Reductions that cross lanes, rows of lanes and waves, against NumPy."""

import numpy as np
import pytest
from gpu_support import running
from tiers import slow

import terrazzo as tz

OTHERS = ("emulated gfx950", "emulated gfx1201", "emulated gfx1250", "simulated gfx942", "simulated sm_90")
WAYS = ("emulated gfx942", *(pytest.param(way, marks=slow) for way in OTHERS))
# Along a whole workgroup, a wave, part of a row of lanes, the rows of a wave, and the waves alone.
CASES = (((1, 2048), 1), ((8, 256), 1), ((64, 32), 1), ((32, 64), 0), ((8, 256), 0))


@tz.kernel
def extremes_and_sums(x: tz.Tensor, out: tz.Tensor) -> None:
    for row in range(x.shape[0]):
        flat = x.unchecked()[row, tz.span(0, 2048)]
        for case, (shape, axis) in enumerate(CASES):
            tile, kept = flat.reshape(*shape), tz.span(0, shape[1 - axis])
            for number, result in enumerate((tz.max(tile, axis), tz.min(tile, axis), tz.sum(tile, axis))):
                out.unchecked()[row, case, number, kept] = result


@pytest.mark.parametrize("way", WAYS)
def test_nans_infinities_and_zeros_survive(way):
    random = np.random.default_rng(0)
    x = random.integers(-999, 1000, (5, 2048)).astype(np.float32)
    x[1] = -np.abs(x[1]) - 1
    x[2, random.choice(2048, 12)] = [np.nan, -np.nan] * 6
    x[3, random.choice(2048, 12)] = [np.inf, -np.inf] * 6
    x[4] = np.where(random.random(2048) < 0.98, -0.0, 0.0)
    out = np.zeros((5, len(CASES), 3, 256), np.float32)
    with running(way):
        extremes_and_sums[1](x, out)
    for case, (shape, axis) in enumerate(CASES):
        tiles, got = x.reshape(5, *shape), out[:, case, :, : shape[1 - axis]]
        with np.errstate(invalid="ignore"):
            expected = [reduction(tiles, axis + 1) for reduction in (np.max, np.min, np.sum)]
        np.testing.assert_array_equal(got, np.stack(expected, 1))
        signs = np.signbit(tiles[4])
        np.testing.assert_array_equal(np.signbit(got[4]), [signs.all(axis), signs.any(axis), signs.all(axis)])
