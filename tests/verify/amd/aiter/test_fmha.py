"""AITER's flash attention (`fmha_v3_fwd`), over batches of one length and of ragged lengths."""

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import (
    BF16,
    attention,
    attention_inputs,
    causal,
    launch,
    offsets,
    worst_row,
)

pytestmark = tiers.slow


@pytest.mark.parametrize(
    "binary",
    [
        "gfx950/fmha_v3_fwd/fwd_hd128_bf16_causal.co",
        "gfx950/fmha_v3_fwd/fwd_hd128_bf16.co",
        "gfx950/fmha_v3_fwd/fwd_hd128_bf16_causal_group.co",
        "gfx950/fmha_v3_fwd/fwd_hd192_hd128_bf16_causal.co",
        "gfx950/fmha_v3_fwd/fwd_hd128_fp8.co",
        "gfx942/fmha_v3_fwd/MI300/fwd_hd128_bf16_causal_rtne.co",
        "gfx942/fmha_v3_fwd/MI300/fwd_hd192x128_bf16_rtna.co",
        "gfx942/fmha_v3_fwd/MI308/fwd_hd128_bf16_rtz_group.co",
    ],
)
def test_forward(binary):
    chip, rng = binary[:6], np.random.default_rng(0)
    is_causal, is_ragged, is_fp8 = (word in binary for word in ("causal", "group", "fp8"))
    dim, tile, threads = (192, 128, 256) if "hd192" in binary else (128, 256, 512)
    dim = 256 if "hd256" in binary else dim
    dim_v, heads = (256 if dim == 256 else 128), 2
    q_starts, k_starts = map(offsets, ([300, 70], [333, 200]) if is_ragged else ([300], [397]))
    batch, queries, keys = len(q_starts) - 1, int(q_starts[1]), int(k_starts[1])
    shapes = (q_starts[-1], heads, dim), (k_starts[-1], 1, dim), (k_starts[-1], 1, dim_v)
    (q, k, v), descales, scale = attention_inputs(rng, chip, is_fp8, *shapes)
    out = np.full((len(q), heads, dim_v), np.nan, BF16)
    lse = np.full((heads, len(q)), np.nan, np.float32)

    def strides(x):  # Of a token, a head and a sequence.
        return *x.strides[:2], 0 if is_ragged else x.nbytes

    tuning = 0 if (chip, dim) == ("gfx942", 192) else 3 if is_causal else 5
    starts = (q_starts, k_starts) if is_ragged else (None, None)
    fields = [out, q, k, v, lse, scale, queries, q.strides[0], tile * q.strides[0], *strides(q)[1:], heads]
    fields += [*strides(k), tuning, 1, keys, dim, dim_v, heads, *strides(v), *strides(out)]
    fields += [*starts, lse.strides[0], *starts, *descales, *[0] * 6]
    # A causal workgroup takes a tile from each end of the sequence.
    tiles = -(-queries // (2 * tile if is_causal and tuning else tile))
    grid = (heads, batch, tiles) if is_ragged else (tiles, heads, batch) if tuning else (heads, tiles, batch)
    launch(binary, grid, threads, fields)

    if is_fp8:
        q, k, v = (x.astype(np.float64) * descale for x, descale in zip((q, k, v), descales, strict=True))
    for at, head in np.ndindex(batch, heads):
        rows, columns = slice(*q_starts[at : at + 2]), slice(*k_starts[at : at + 2])
        visible = causal(len(q[rows]), len(k[columns])) if is_causal else True
        expected, expected_lse = attention(q[rows, head], k[columns, 0], v[columns, 0], scale, visible)
        assert worst_row(out[rows, head], expected) < 1e-2
        np.testing.assert_allclose(lse[head, rows], expected_lse, atol=1e-2)
