"""Masks and index tiles, against NumPy's indexing."""

import numpy as np
import pytest
import tiers
from gpu_support import WAYS, running

import terrazzo as tz

QUICK = (None, "simulated sm_90", "emulated gfx942")
EVERY_WAY = [*QUICK, *(pytest.param(way, marks=tiers.slow) for way in WAYS if way not in QUICK)]


def loaded(array, index, fill=0, mask=True):
    index = np.broadcast_arrays(*index)
    wanted = mask & np.all([(i >= 0) & (i < size) for i, size in zip(index, array.shape, strict=True)], 0)
    return np.where(wanted, array[tuple(np.where(wanted, i, 0) for i in index)], fill)


@tz.kernel
def select(x, cube, picks, out, n):
    rows, columns = tz.span(n - 4, 8), tz.span(2, 16)
    i, j, whole = rows[:, None], columns[None, :], (tz.span(0, 8), tz.span(0, 16))
    p = picks[whole]
    first, top = picks[whole[0], 0], picks[0, whole[1]]
    tiles = (
        x.load((rows, columns), -1, mask=(i < n) & (j < 3 * n)),
        x.load((i, j), p, mask=(whole[1] + 1 < 2 * n) & (n > 2)),
        x.load((rows, columns), 7, mask=((first > 3) & (rows != 1))[:, None]),
        x.load((rows, columns), p, mask=i + 8 >= j),
        x.unchecked().load((rows, columns), mask=(i >= 0) & (j < x.shape[1])),
        x[first[:, None], top[None, :]],
        x[p, top],
        x[p, 5],
        cube[first, first - 1, columns],
        cube[first, columns, first],
        cube[columns, first, first].T,
        tz.sum(x[p, tz.span(11, 4)], 2),
        x.load((n + 7, j), 9, mask=n < 2) + tz.zeros((8, 16), tz.int32),
        x.load((i, 0), 9, mask=tz.span(n, 1) > 2) + tz.zeros((8, 16), tz.int32),
    )
    for number, tile in enumerate(tiles):
        out[number, whole[0], whole[1]] = tile


@pytest.mark.parametrize("way", EVERY_WAY)
def test_loads_follow_numpy(way):
    numbers = np.random.default_rng(0)
    x = numbers.integers(-99, 99, (9, 13), np.int32)[::-1]
    cube = numbers.integers(-99, 99, (7, 10, 12), np.int32)[:, ::-1]
    p = numbers.integers(-1, 11, (8, 16), np.int32)
    for n in (1, 3):
        out = np.zeros((14, 8, 16), np.int32)
        with running(way):
            select[1](x, cube, p, out, n)
        i, j, first, top = np.arange(n - 4, n + 4)[:, None], np.arange(2, 18), p[:, :1], p[0]
        expected = [
            loaded(x, (i, j), -1, (i < n) & (j < 3 * n)),
            loaded(x, (i, j), p, (j - 1 < 2 * n) & (n > 2)),
            loaded(x, (i, j), 7, (first > 3) & (i != 1)),
            loaded(x, (i, j), p, i + 8 >= j),
            loaded(x, (i, j)),
            loaded(x, (first, top)),
            loaded(x, (p, top)),
            loaded(x, (p, 5)),
            loaded(cube, (first, first - 1, j)),
            loaded(cube, (first, j, first)),
            loaded(cube, (j, first, first)),
            loaded(x, (p[..., None], np.arange(11, 15))).sum(2),
            loaded(x, (n + 7 + 0 * i, j), 9, n < 2),
            loaded(x, (i, 0 * j), 9, n > 2),
        ]
        np.testing.assert_array_equal(out, expected)


@tz.kernel
def scatter(x, out, line, n):
    rows, columns = tz.span(0, 8), tz.span(0, 16)
    i, j, tile = rows[:, None], columns[None, :], x[rows, columns]
    out.store((0, rows, columns), tile, mask=(i < n) & (j < 2 * n))
    out.store((1, rows, columns), tile, mask=tile > 0)
    out[2, (i + j) % 8, 15 - j] = tile
    lanes = x[0, tz.lanes(0, 8)]
    line.store(tz.lanes(4, 8), x.load((1, tz.lanes(0, 8)), 5, mask=lanes > 0), mask=lanes % 2 == 0)
    line.store(0, x.load((n, 0), 1, mask=n < 8) + x.load((n + 8, 0), 2, mask=n < 0))
    line.store(n + 100, 1, mask=n < 0)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_stores_skip_what_is_masked(way):
    x = np.random.default_rng(1).integers(-99, 99, (8, 16), np.int32)
    out, line = np.full((3, 7, 15), 100, np.int32), np.full(10, 100, np.int32)
    with running(way):
        scatter[1](x, out, line, 3)
    i, j = np.ogrid[:8, :16]
    expected = np.stack([np.where((i < 3) & (j < 6), x, 100), np.where(x > 0, x, 100), x])
    expected[2, (i + j) % 8, 15 - j] = x
    np.testing.assert_array_equal(out, expected[:, :7, :15])
    lanes = np.where(x[0] % 2 == 0, np.where(x[0] > 0, x[1], 5), 100)
    assert line.tolist() == [x[3, 0] + 2, 100, 100, 100, *lanes[:6]]


@tz.kernel
def copy(x, out, n):
    rows, columns = tz.span(0, 32), tz.span(0, 64)
    mask = (rows[:, None] < n) & (columns[None, :] < x.shape[1])
    out[rows, columns] = x.load((rows[:, None], columns[None, :]), mask=mask)


def test_a_mask_that_bounds_a_span_keeps_wide_loads():
    pytest.importorskip("amd_assembly")
    x = np.zeros((32, 64), np.float32)
    assert "load_dwordx4" in copy.report("gfx942")(x, x, 20).kernels[0].binary.assembly
