"""Sorts of every kind of dtype, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from gpu_support import BEST_WAYS, running
from tiers import slow

import terrazzo as tz


@tz.kernel
def sort_tile(x, values, indices, M: tz.Const[int], N: tz.Const[int], axis: tz.Const[int]):
    whole = tz.span(0, M), tz.span(0, N)
    tile = x[whole]
    values[0][whole], indices[0][whole] = tz.sort(tile, axis), tz.argsort(tile, axis)
    greatest, places = tz.topk(tile, 3, axis)
    part = tz.span(0, places.shape[0]), tz.span(0, places.shape[1])
    values[1][part], indices[1][part] = greatest, places


@tz.kernel
def sort_vector(x, values, indices):
    some = tz.lanes(0, 11)
    values[0, some], indices[0, some] = tz.sort(x[some], descending=True), tz.argsort(x[some])
    values[1, tz.lanes(0, 4)], indices[1, tz.lanes(0, 4)] = tz.topk(x[some], 4)


def with_ties(dtype, shape):
    """Random bits, a third of them replaced by the type's special values."""
    random, dtype = np.random.default_rng(3), np.dtype(dtype)
    if dtype == np.bool_:
        return random.random(shape) < 0.5
    x = random.integers(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8).view(dtype)
    is_integer = dtype.kind in "iu"
    special = (
        [np.iinfo(dtype).min, np.iinfo(dtype).max, 1] if is_integer else [np.nan, -np.nan, np.inf, -np.inf]
    )
    special = np.array([*special, 0] if is_integer else [*special, 0.0, -0.0], dtype)
    return np.where(random.random(shape) < 1 / 3, random.choice(special, shape), x)


def comparable(x):
    with np.errstate(invalid="ignore"):
        return x if x.dtype.kind in "iub" else x.astype(np.float64)


def descending_order(x, axis):
    """A stable order from the greatest: the ascending order of the mirror image, mirrored."""
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


QUICK = [(None, np.float32, (2, 128), 1), ("emulated gfx950", np.float16, (1, 256), 1)]
SLOW = [
    *((way, np.float32, (1, 1024), 1) for way in BEST_WAYS),
    *(
        (way, *case)
        for way in (None, "simulated gfx942", "emulated gfx1250")
        for case in (
            (np.float64, (16, 32), 0),
            (np.uint64, (3, 24), 1),
            (ml_dtypes.bfloat16, (12, 4), 0),
            (ml_dtypes.float8_e4m3fnuz, (4, 16), 1),
            (ml_dtypes.float8_e8m0fnu, (4, 16), 1),
            (np.int8, (4, 16), 1),
            (np.uint32, (4, 16), 1),
            (np.bool_, (4, 16), 1),
        )
    ),
]


@pytest.mark.parametrize(
    ("way", "dtype", "shape", "axis"), [*QUICK, *(pytest.param(*case, marks=slow) for case in SLOW)]
)
def test_tiles(way, dtype, shape, axis):
    x = with_ties(dtype, shape)
    values, indices = np.zeros((2, *shape), dtype), np.zeros((2, *shape), np.int64)
    with running(way):
        sort_tile[1](x, values, indices, *shape, axis)
    numbers = comparable(x)
    np.testing.assert_array_equal(comparable(values[0]), np.sort(numbers, axis))
    assert np.signbit(values[0][comparable(values[0]) == 0]).sum() == np.signbit(x[numbers == 0]).sum()
    np.testing.assert_array_equal(indices[0], np.argsort(numbers, axis, kind="stable"))
    top = descending_order(numbers, axis).take(range(3), axis)
    np.testing.assert_array_equal(indices[1].take(range(3), axis), top)
    assert values[1].take(range(3), axis).tobytes() == np.take_along_axis(x, top, axis).tobytes()


@pytest.mark.parametrize("way", [None, *(pytest.param(way, marks=slow) for way in BEST_WAYS)])
def test_vectors(way):
    x = with_ties(np.float32, (11,))
    values, indices = np.zeros((2, 11), np.float32), np.zeros((2, 11), np.int64)
    with running(way):
        sort_vector[1](x, values, indices)
    order = descending_order(x, 0)
    np.testing.assert_array_equal(values, [x[order], [*x[order[:4]], *[0] * 7]])
    np.testing.assert_array_equal(indices, [np.argsort(x, kind="stable"), [*order[:4], *[0] * 7]])
