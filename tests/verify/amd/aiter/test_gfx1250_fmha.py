"""AITER's flash attention for gfx1250: forward in bf16 and in MXFP8."""

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import (
    BF16,
    fp8_attention_inputs,
    grouped_attention,
    launch,
    strides_of,
    worst_row,
)

pytestmark = tiers.slow

REVERSE_KV, TWO_TILES, HEADS_ALONG_X = 1, 2, 4
OPTIONS = REVERSE_KV | TWO_TILES | HEADS_ALONG_X


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(BF16)


def forward(dimension, causal, queries, keys, options=OPTIONS):
    rng, heads, scale = np.random.default_rng(0), 2, dimension**-0.5
    q, k, v = normal(rng, 1, queries, heads, dimension), *(normal(rng, 1, keys, 1, dimension) for _ in "kv")
    out, lse = np.zeros_like(q), np.zeros((1, heads, queries), np.float32)
    sink = rng.normal(3, 2, heads).astype(np.float32) if dimension == 64 else None
    fields = [
        out,
        q,
        k,
        v,
        lse,
        scale,
        queries,
        q.strides[1],
        128 * q.strides[1],
        *strides_of(q, "hb"),
        heads,
    ]
    fields += [*strides_of(k, "shb"), options, 1, keys, heads, *strides_of(v, "shb"), *strides_of(out, "shb")]
    name = f"gfx1250/fmha_fwd_bf16/fmha_bf16_pertokenBf16_hd{dimension}_128x256{'_mask' * causal}.co"
    run = launch(name, (heads, -(-queries // 256)), 128, [*fields, 4 * queries, sink], slot=4)
    expected, expected_lse = grouped_attention(q[0], k[0], v[0], scale, causal, sink)
    assert worst_row(out[0], expected) < 1e-2
    np.testing.assert_allclose(lse[0].T, expected_lse, atol=1e-2)
    return run


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dimension", [64, 128])
def test_forward(dimension, causal):
    forward(dimension, causal, 200, 600)


def test_only_the_reversed_pass_reads_outside_k():
    """Going backwards, the prefetch is clamped at the first tile only once. Nothing uses what it reads."""
    backwards, forwards = (
        [fault for fault in forward(64, False, 256, 512, options).faults if fault.kind == "wild address"]
        for options in (OPTIONS, OPTIONS & ~REVERSE_KV)
    )
    assert backwards
    assert all(fault.instruction.startswith("tensor_load_to_lds") for fault in backwards)
    assert not forwards


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dimension", [64, 128])
def test_forward_of_packed_sequences(dimension, causal):
    rng, heads, scale = np.random.default_rng(1), 2, dimension**-0.5
    q_starts, k_starts = np.int32([0, 150, 190]), np.int32([0, 300, 370])
    q, k, v = normal(rng, 190, heads, dimension), *(normal(rng, 370, 1, dimension) for _ in "kv")
    out, lse = np.zeros_like(q), np.zeros((190, heads), np.float32)
    sink = rng.normal(3, 2, heads).astype(np.float32) if dimension == 64 else None
    name = f"fmha_bf16_pertokenBf16_hd{dimension}_128x256{'_mask' * causal}_varlen.co"
    fields = [out, q, k, v, lse, q_starts, k_starts, scale, heads, heads, OPTIONS, 1, 150, sink]
    launch(f"gfx1250/fmha_fwd_bf16_varlen/{name}", (heads, 1, 2), 128, fields, slot=4)
    sequences = zip(np.split(q, [150]), np.split(k, [300]), np.split(v, [300]), strict=True)
    expected = [grouped_attention(*each, scale, causal, sink)[0] for each in sequences]
    assert worst_row(out, np.concatenate(expected)) < 1e-2


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("has_whole_scores", [False, True])
def test_forward_in_mxfp8(causal, has_whole_scores):
    rng, length = np.random.default_rng(2), 512
    (q, k, v), scale, tolerance = fp8_attention_inputs(rng, has_whole_scores, *[(1, length, 1, 128)] * 3)
    q_scales, k_scales = rng.integers(127 if has_whole_scores else 125, 129, (2, length, 4), np.uint8)
    v_scales = rng.integers(126, 129, (length // 32, 128), np.uint8)
    stored = [each.reshape(-1, 2, 16, 4).swapaxes(1, 2).flatten() for each in (q_scales, k_scales)]
    stored[1] = np.pad(stored[1], (0, 1024), constant_values=127)  # The kernel reads two tiles ahead.
    stored.append(v_scales.reshape(-1, 4, 2, 64).swapaxes(1, 2).flatten())
    out, lse = np.zeros(q.shape, BF16), np.zeros(length, np.float32)
    steps = [128, 128 * length, 128 * length]
    fields = [out, q, k, v, lse, scale, length, *steps, 1, *steps, length, 1, *steps, *stored]
    fields += [256 * 128, 0, 1, *(2 * step for step in steps), 4 * length]
    launch(
        f"gfx1250/fmha_fwd_mxfp8/fmha_fwd_mxfp8_d128{'_causal' * causal}.co",
        1 if causal else 2,
        128,
        fields,
        slot=4,
    )
    q, k, v = (
        codes[0].astype(np.float64) * np.exp2(scales - 127.0).repeat(32, axis)[:, None]
        for codes, scales, axis in ((q, q_scales, 1), (k, k_scales, 1), (v, v_scales, 0))
    )
    assert worst_row(out[0], grouped_attention(q, k, v, scale, causal)[0]) < tolerance
