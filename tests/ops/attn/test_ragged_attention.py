"""`ragged_attention` on random batches, against float64, and its checks of what only a kernel can read."""

import numpy as np
import pytest
from tiers import slow

import terrazzo as tz
from terrazzo.ops.attn.ragged import ragged_attention


def problem(seed, is_long=False):
    """Long sequences have few queries, so that their keys are split."""
    rng = np.random.default_rng(seed)
    pages, most = (160, 5) if is_long else (10, 40)
    counts, lengths = rng.integers(0, most, 3), rng.integers(0, 7 * pages - 4, 3)
    indptr, group = np.cumsum([1, *counts]), rng.integers(1, 4)
    q = rng.standard_normal((indptr[-1] + 2, 2 * group, 24), np.float32)
    k, v = (rng.standard_normal((3 * pages, 7, 2, width), np.float32) for width in (24, 20))
    options = {"starts": rng.integers(0, 5, 3), "page_table": rng.permutation(3 * pages).reshape(3, -1)}
    options["window"] = tuple(rng.choice([None, 600] if is_long else [None, 0, 3, 35]) for _ in range(2))
    options["alibi_slopes"] = rng.random((3, 2 * group), np.float32) / pages
    return [q, k, v, np.full((*q.shape[:2], 20), 7, np.float32), indptr, lengths], options


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(seed):
    check(*problem(seed, is_long=seed % 3 == 0))


@slow
@pytest.mark.parametrize("chip", ["gfx950", "sm_90"])
def test_split_keys_emulated(chip):
    given, options = problem(3, is_long=True)
    given[5] = np.array([300, 0, 37])
    with tz.emulate(chip):
        check(given, options)


def check(given, options):
    q, k, v, out, indptr, lengths = given
    wanted, (left, right) = out.astype(float), (np.inf if n is None else n for n in options["window"])
    ragged_attention(q, k, v, out, indptr, lengths, **options)
    for b, (length, start, pages) in enumerate(
        zip(lengths, options["starts"], options["page_table"], strict=True)
    ):
        keys, values = (
            np.concatenate(each[pages])[start : start + length].repeat(q.shape[1] // 2, 1) for each in (k, v)
        )
        tokens = np.arange(indptr[b], indptr[b + 1])
        lag = (tokens + length - indptr[b + 1])[:, None] - np.arange(length)
        weights = np.exp(np.einsum("thd,shd->hts", q[tokens].astype(float), keys) / 24**0.5)
        weights *= np.exp(-options["alibi_slopes"][b, :, None, None] * abs(lag))
        weights *= (lag <= left) & (-lag <= right)
        wanted[tokens] = np.einsum(
            "hts,shd->thd", weights / weights.sum(2, keepdims=True).clip(1e-300), values
        )
    np.testing.assert_allclose(out, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("at", "value", "message"),
    [
        (4, [0, 5, 3, 9], "queries from 5 to 3"),
        (5, [80] * 3, "80 keys"),
        (6, np.full((3, 10), 30), "lists a page"),
    ],
)
def test_bad_lists_are_refused(at, value, message):
    given, options = problem(0)
    given = [*given[:4], np.arange(4), np.full(3, 9), options["page_table"]]
    given[at] = np.array(value)
    with pytest.raises(ValueError, match=message):
        ragged_attention(*given[:6], **options | {"page_table": given[6]})
