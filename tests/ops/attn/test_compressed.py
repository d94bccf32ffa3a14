import ml_dtypes
import numpy as np
import pytest
import tiers
from gemm_support import BF16
from gpu_support import WAYS
from rows_support import assert_close, assert_same_bits, run, signed

from terrazzo.ops.attn.compressed.pooling import pool_groups
from terrazzo.ops.attn.compressed.rotary import rotate_trailing, store_rotated
from terrazzo.ops.rowwise import reference

CASES = [
    ("natively", np.float32),
    pytest.param("natively", np.float16, marks=tiers.slow),
    *(pytest.param(way, BF16, marks=tiers.slow) for way in WAYS),
]


def angles_for(T, pairs):
    turns = np.random.default_rng(1).uniform(0, 7, (T, pairs)).astype(np.float32)
    return np.cos(turns), np.sin(turns)


def rotated(x, cos, sin):
    """[T, H, D] in float64, with its trailing features rotated."""
    leading = x.shape[2] - 2 * cos.shape[1]
    trailing = reference.rope(x[..., leading:], cos, sin, np.arange(len(x)), interleaved=True)
    return np.concatenate([x[..., :leading].astype(np.float64), trailing], -1)


@pytest.mark.parametrize(("way", "dtype"), CASES)
def test_trailing_features_rotate_in_place(way, dtype):
    for shape, pairs in ((2, 3, 192), 32), ((3, 2, 87), 37), ((2, 1, 8), 4):
        x, (cos, sin) = signed(shape, dtype), angles_for(shape[0], pairs)
        normalized, back = x.copy(), x.copy()
        with run(way):
            rotate_trailing(normalized, (cos, sin), eps=1e-3)
            rotate_trailing(back, (cos, sin), inverse=True)
        assert_close(normalized, rotated(reference.rms_norm(x, eps=1e-3), cos, sin))
        assert_close(back, rotated(x, cos, -sin))


@pytest.mark.parametrize(
    ("way", "dtype"), [*CASES, pytest.param("natively", ml_dtypes.float8_e4m3fn, marks=tiers.slow)]
)
def test_rotated_rows_reach_only_their_slots(way, dtype):
    x, gains, angles = signed((4, 150), np.float32), signed((150,), seed=1), angles_for(4, 35)
    slots, pool = np.array([7, -1, 0, 4], np.int32), np.ones((3, 3, 150), dtype)
    with run(way):
        store_rotated(pool, x, slots, gains, angles, eps=1e-3)
    rows, wanted = pool.reshape(9, 150), rotated(reference.rms_norm(x, gains, 1e-3)[:, None], *angles)[:, 0]
    assert_close(rows[slots[slots >= 0]], wanted[slots >= 0], 0.05 if pool.itemsize == 1 else None)
    assert_same_bits(np.delete(rows, [7, 0, 4], 0), np.ones((6, 150), dtype))


def pooled(kv, gate, bias, index, overlap):
    """The row that token `index` of one sequence completes, in float64, or zeros."""
    ratio, D = len(bias), kv.shape[1] // (1 + overlap)
    if (index + 1) % ratio:
        return np.zeros(D)
    start = index + 1 - ratio
    parts = [(start, slice(-D, None))] + [(start - ratio, slice(D))] * (overlap and start > 0)
    values = np.concatenate([kv[at : at + ratio, half] for at, half in parts]).astype(np.float64)
    logits = np.concatenate(
        [gate[at : at + ratio, half] + bias[:, half].astype(np.float64) for at, half in parts]
    )
    weights = np.exp(logits - logits.max(0))
    return (weights * values).sum(0) / weights.sum(0)


@pytest.mark.parametrize("way", ["natively", *(pytest.param(way, marks=tiers.slow) for way in WAYS)])
def test_groups_are_pooled_across_shuffled_pages(way):
    rng = np.random.default_rng(0)
    for ratio, overlap, D, page_size in (
        (4, True, 70, 3),
        (128, False, 32, 16),
        (3, False, 64, 1),
        (1, True, 5, 2),
    ):
        width, pages = D * (1 + overlap), -(-2 * ratio // page_size) + 1
        kv, gate = (signed((2, pages * page_size, width), np.float32, seed) for seed in (0, 1))
        gate[0] *= 30  # its exponentials would overflow
        bias, table = signed((ratio, width), np.float32, 2), rng.permutation(2 * pages).astype(np.int32)
        pools = np.empty((2, 2 * pages, page_size, width), np.float32)
        pools[:, table] = np.reshape([kv, gate], pools.shape)
        tokens = [(0, ratio - 1), (0, ratio), (0, 2 * ratio - 1), (1, 0), (1, 2 * ratio - 1)]
        with run(way):
            result = pool_groups(
                *pools, bias, table.reshape(2, -1), *np.int32(tokens).T.copy(), overlap=overlap
            )
        wanted = [pooled(kv[b], gate[b], bias, index, overlap) for b, index in tokens]
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=2e-5)


def test_bad_arguments_are_named():
    x, pool, one = signed((1, 8), np.float32), np.zeros((2, 2, 8), np.float32), np.zeros(1, np.int32)
    with pytest.raises(ValueError, match="only 4 pairs"):
        rotate_trailing(x[None], angles_for(1, 5))
    with pytest.raises(ValueError, match=r"slots\[0\] is 4"):
        store_rotated(pool, x, one + 4, signed((8,)), angles_for(1, 2), eps=0)
    with pytest.raises(IndexError):  # the group's page is not in the table
        pool_groups(pool, pool, x, one[None] - 1, one, one, overlap=False)
