"""AITER's backward pass of flash attention (`fmha_v3_bwd`): three kernels in a row."""

import math

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import BF16, attention, causal, launch, strides_of, worst_row

pytestmark = tiers.slow


@pytest.mark.parametrize(
    ("chip", "variant", "tile"),
    [
        ("gfx942", "a32_rtne_psskddv", 192),
        ("gfx950", "causal_br_a32_psskddv", 256),
        ("gfx1250", "a32_pssk", 128),
        ("gfx1250", "a32_pssk_perf", 128),
        ("gfx1250", "causal_br_a32_pssk", 128),
        ("gfx1250", "causal_br_a32_pssk_perf", 128),
    ],
)
def test_backward(chip, variant, tile):
    rng, queries, keys, scale = np.random.default_rng(0), 128, 256, 128**-0.5
    q, grad, k, v = (rng.standard_normal((1, n, 1, 128)).astype(BF16) for n in (queries, queries, keys, keys))
    visible = causal(queries, keys) if "causal" in variant else True
    exact, lse = attention(q[0, :, 0], k[0, :, 0], v[0, :, 0], scale, visible)
    out, lse = exact.astype(BF16).reshape(q.shape), lse.astype(np.float32)
    dots, dq_sums = np.zeros(queries, np.float32), np.zeros(q.shape, np.float32)
    dq, dk, dv = map(np.zeros_like, (q, k, v))
    prefix, (threads, slot) = f"{chip}/fmha_v3_bwd/bwd_hd128", (128, 4) if chip == "gfx1250" else (256, 16)

    fields = [out, grad, dots, *strides_of(q, "hbs") * 2, 4 * queries, 4 * queries, 4, queries, 128]
    launch(f"{prefix}_odo_bf16.co", 1, threads, [*fields, None, None], slot)

    fields = [dq_sums, dk, dv, q, k, v, grad, lse, dots, scale, math.log2(math.e), queries]
    fields += [tile * k.strides[1], *strides_of(q, "hbs"), 1, *strides_of(k, "hbss"), keys, 128, 128, 1]
    fields += [*strides_of(v, "hbs"), *strides_of(grad, "hbs"), *strides_of(dk, "hb"), *strides_of(dv, "hbs")]
    grid = -(-keys // (2 * tile if "causal" in variant else tile))
    launch(f"{prefix}_bf16_{variant}.co", grid, threads, [*fields, 4 * queries, *[None] * 4, queries, 0, 0])

    fields = [dq_sums, dq, 512 * queries, 0, 512, *strides_of(dq, "hbs"), queries, 128, None, None]
    launch(f"{prefix}_dq_convert_bf16{'_rtne' * (chip == 'gfx942')}.co", queries // 64, threads, fields)

    q, k, v, grad, out = (each[0, :, 0].astype(np.float64) for each in (q, k, v, grad, out))
    weights = np.exp(q @ k.T * scale - lse[:, None]) * visible
    score_grads = weights * (grad @ v.T - (grad * out).sum(1, keepdims=True)) * scale
    for got, expected in ((dq, score_grads @ k), (dk, score_grads.T @ q), (dv, weights.T @ grad)):
        assert worst_row(got[0, :, 0], expected) < 1e-2
