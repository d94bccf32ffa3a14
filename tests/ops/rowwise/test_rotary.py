import numpy as np
import pytest
import torch
from ml_dtypes import float8_e4m3fn
from rows_support import GFX942, SM_90, assert_close, run, signed
from tiers import slow

import terrazzo as tz
from terrazzo.ops.rowwise import reference
from terrazzo.ops.rowwise.rotary import rotate_and_store


def tables(pairs):
    angles = np.arange(50)[:, None] * 10000.0 ** (-np.arange(pairs) / pairs)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


@pytest.mark.parametrize(
    ("way", "interleaved"), [("natively", True), ("natively", False), (GFX942, False), (SM_90, True)]
)
def test_whole_and_partial_rotations(way, interleaved):
    for shape, pairs in (((2, 2, 19, 128), 64), ((3, 2, 81), 21), ((0, 2, 8), 4)):
        x, positions = signed(shape), np.random.default_rng(0).integers(0, 50, shape[:-2])
        with run(way):
            result = tz.ops.rope(x, *tables(pairs), positions, interleaved=interleaved)
        assert_close(result, reference.rope(x, *tables(pairs), positions, interleaved=interleaved))


def test_against_llamas_formula_on_a_transposed_tensor():
    x = torch.randn(2, 3, 5, 16, generator=torch.Generator().manual_seed(0))
    cos, sin = map(torch.from_numpy, tables(8))
    turned = torch.cat([-x[..., 8:], x[..., :8]], -1)
    expected = x * cos[:5].repeat(1, 2) + turned * sin[:5].repeat(1, 2)
    result = tz.ops.rope(x.transpose(1, 2), cos, sin, torch.arange(5).expand(2, 5))
    torch.testing.assert_close(result.transpose(1, 2), expected)


@pytest.mark.parametrize(
    ("pairs", "positions", "message"),
    [
        (4, [0, 50], "positions holds 50; cos and sin have 50 rows"),
        (4, [-1, 0], "positions holds -1"),
        (5, [0, 0], "only 4 pairs"),
        (4, [0], r"positions has shape \(1,\); it should be \[2\]"),
    ],
)
def test_bad_arguments_are_named(pairs, positions, message):
    with pytest.raises(ValueError, match=message):
        tz.ops.rope(signed((2, 1, 8)), *tables(pairs), np.array(positions))


@pytest.mark.parametrize(
    ("way", "interleaved", "dtype", "scales"),
    [
        ("natively", False, np.float32, (1, 1)),
        ("natively", True, float8_e4m3fn, (1, 1)),
        pytest.param("natively", True, float8_e4m3fn, (0.5, 4), marks=slow),
        pytest.param(GFX942, False, float8_e4m3fn, (0.5, 4), marks=slow),
        pytest.param(SM_90, True, np.float32, (1, 1), marks=slow),
    ],
)
def test_rotating_and_storing_into_two_parts_of_one_pool(way, interleaved, dtype, scales):
    q, k, v, prefix = (50 * signed((3, *each), np.float32) for each in ((19, 80), (2, 80), (2, 7), (19, 5)))
    angles, slots = tuple(each[7:10] for each in tables(35)), np.int32([11, -1, 0])
    pool = np.ones((3, 4, 2, 87), dtype)
    with run(way):
        pools = pool[..., 7:], pool[..., :7]
        result = rotate_and_store(
            (q, k, v), pools, angles, slots, interleaved=interleaved, prefix=prefix, scales=scales
        )
    order = np.r_[0:70:2, 1:70:2, 70:80] if interleaved else np.arange(80)
    q, k = (
        reference.rope(each, *angles, np.arange(3), interleaved=interleaved)[..., order] for each in (q, k)
    )
    assert_close(result, np.concatenate([prefix, q], -1))
    rows, stored = (
        np.concatenate([v / scales[1], k / scales[0]], -1)[[0, 2]],
        pool.reshape(12, 2, 87).astype(np.float32),
    )
    assert abs(rows).max() > 448
    expected = rows if dtype == np.float32 else rows.clip(-448, 448).astype(dtype).astype(np.float64)
    assert_close(stored[[11, 0]], expected)
    assert (stored[1:11] == 1).all()


def test_a_key_that_overflows_float16_is_stored_as_nan():
    k = np.float32([[[65519, -65520, 7e4, -1, -65519, 1e9]]])
    pool, angles = np.zeros((1, 1, 1, 6), np.float16), tuple(each[:1] for each in tables(2))
    rotate_and_store((k, k), (pool,), angles, np.int32([0]))
    np.testing.assert_array_equal(pool.ravel(), [65504, np.nan, np.nan, -1, -65504, np.nan])
