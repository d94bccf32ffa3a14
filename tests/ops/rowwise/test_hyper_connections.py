import numpy as np
import pytest
import tiers
from gemm_support import BF16
from gpu_support import WAYS
from rows_support import GFX942, assert_close, assert_same_bits, run, signed

from terrazzo.ops.rowwise.hyper_connections import collapse_streams, expand_streams, start_streams
from terrazzo.ops.rowwise.reference import rms_norm

OPTIONS = {"eps": 1e-3, "norm_eps": 1e-4}  # large enough to show
CASES = [
    ("natively", np.float32, 4),
    *(
        pytest.param(*case, marks=tiers.slow)
        for case in (
            ("natively", np.float16, 3),
            ("natively", BF16, 1),
            (GFX942, np.float32, 3),
            *((way, BF16, 4) for way in WAYS),
        )
    ),
]


def operands(T, n, D, dtype, *, is_head=False):
    rng, streams = np.random.default_rng(1), signed((T, n, D), dtype)
    count = n if is_head else (2 + n) * n
    projected = (
        streams.reshape(T, n * D).astype(np.float32) @ rng.standard_normal((n * D, count)) / (n * D) ** 0.5
    )
    parameters = rng.uniform(0.5, 2, 1 if is_head else 3), rng.standard_normal(count)
    return streams, *(each.astype(np.float32) for each in (projected, *parameters)), signed((D,), seed=2)


def collapsed(streams, projected, scale, base, gains, iterations, eps, norm_eps):
    """The block's input, and the mixing, in float64."""
    streams, n = streams.astype(np.float64), streams.shape[1]
    rms = np.sqrt(np.square(streams).mean((1, 2)) + norm_eps)
    logits = projected / rms[:, None] * np.repeat(scale, [n, n, n * n][: len(scale)]) + base
    gates = 1 / (1 + np.exp(-logits))
    x = rms_norm(np.einsum("tn,tnd->td", gates[:, :n] + eps, streams), gains, norm_eps)
    if iterations is None:
        return x, None
    square = np.exp(logits[:, 2 * n :]).reshape(-1, n, n)
    square = square / square.sum(2, keepdims=True) + eps
    for axis in (1, *[2, 1] * (iterations - 1)):
        square /= square.sum(axis, keepdims=True) + eps
    return x, np.concatenate([square, 2 * gates[:, None, n : 2 * n]], 1)


@pytest.mark.parametrize(("way", "dtype", "n"), CASES)
def test_a_connection_reads_mixes_and_writes(way, dtype, n):
    limit = {np.float32: 2e-6, np.float16: 1e-3}.get(dtype, 8e-3)  # the sum rounds, and then its norm
    for T, D, iterations in (3, 530, 20), (2, 7, 1), (2, 40, 2):
        given, result = operands(T, n, D, dtype), signed((T, D), dtype, seed=3)
        with run(way):
            x, mixing = collapse_streams(*given, iterations=iterations, **OPTIONS)
            streams = expand_streams(result, given[0], mixing)
        wanted, wanted_mixing = collapsed(*given, iterations, **OPTIONS)
        assert_close(x, wanted, limit)
        np.testing.assert_allclose(mixing, wanted_mixing, rtol=2e-5)
        terms = np.concatenate([given[0], result[:, None]], 1).astype(np.float64)
        assert_close(streams, np.einsum("tij,tid->tjd", mixing.astype(np.float64), terms))


@pytest.mark.parametrize(("way", "dtype", "n"), CASES)
def test_the_streams_start_as_copies_and_end_in_the_head(way, dtype, n):
    x, given = signed((2, 530), dtype), operands(2, n, 530, dtype, is_head=True)
    with run(way):
        streams, last = start_streams(x, n), collapse_streams(*given, iterations=None, **OPTIONS)
    assert_same_bits(streams, x[:, None].repeat(n, 1))
    assert_close(last, collapsed(*given, None, **OPTIONS)[0], 2e-6 if dtype is np.float32 else 8e-3)


def test_huge_logits_give_finite_weights():
    streams, projected, *rest = operands(5, 4, 40, np.float32)
    x, mixing = collapse_streams(streams, 1e4 * projected, *rest, iterations=20, eps=1e-6, norm_eps=1e-6)
    assert np.isfinite(x).all()
    np.testing.assert_allclose(mixing[:, :4].sum(1), 1, atol=1e-4)


def test_bad_arguments_are_named():
    streams, projected, *rest = operands(2, 4, 8, np.float32)
    with pytest.raises(ValueError, match=r"projected has shape \(2, 24\); it should be \[2, 4\]"):
        collapse_streams(streams, projected, *rest, iterations=None, **OPTIONS)
    with pytest.raises(ValueError, match="iterations is 0"):
        collapse_streams(streams, projected, *rest, iterations=0, **OPTIONS)
    with pytest.raises(ValueError, match="n is 17"):
        start_streams(streams[0], 17)
