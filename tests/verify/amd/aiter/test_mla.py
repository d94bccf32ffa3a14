"""AITER's MLA decoding: `mla` with splits of the keys or with persistent workgroups, and `mla_v4`."""

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import (
    BF16,
    attention,
    attention_inputs,
    causal,
    checkout,
    offsets,
    run,
    v4_rows,
    worst_row,
)

from terrazzo.bench.estimates.launchers import mla_launch

pytestmark = tiers.slow

LENGTHS = (301, 170)
PAGES = 512


class Batch:
    """Two requests of `tokens` queries each, whose keys are scattered over pages of one token."""

    def __init__(self, heads, tokens):
        self.rng, self.tokens = np.random.default_rng(0), tokens
        self.q_starts, self.k_starts = offsets([tokens] * len(LENGTHS)), offsets(LENGTHS)
        self.pages = self.rng.permutation(PAGES)[: sum(LENGTHS)].astype(np.int32)
        self.heads = heads

    def attend(self, binary, tensors, tile, splits, scale):
        out = np.full((self.q_starts[-1], self.heads, 512), np.nan, BF16)
        tensors = {
            "out": out,
            "pages": self.pages,
            "q_starts": self.q_starts,
            "k_starts": self.k_starts,
            **tensors,
        }
        plan = mla_launch(checkout() / "hsa" / binary, tensors, tile, splits, scale)
        for name in {"partial", "lse"} & plan.buffers.keys():
            plan.buffers[name][:] = np.nan
        run(plan)
        if "partial" not in plan.buffers:
            return out
        weights = np.exp(plan.buffers["lse"].astype(np.float64))
        return (plan.buffers["partial"] * weights).sum(1) / weights.sum(1)

    def expected(self, q, kv, scale, sink=-np.inf):
        out = np.zeros((*q.shape[:2], 512))
        for row in range(len(q)):
            request, token = divmod(row, self.tokens)
            keys = kv[self.pages[slice(*self.k_starts[request : request + 2])]]
            values, lse = attention(q[row], keys, keys[:, :512], scale, causal(self.tokens, len(keys))[token])
            out[row] = values / (1 + np.exp(sink - lse))[:, None]
        return out


@pytest.mark.parametrize(
    ("binary", "heads", "tokens", "tile"),
    [
        ("gfx942/mla/mla_dec_stage1_bf16_a16w16_subQ16_mqa16.co", 16, 1, 16),
        ("gfx942/mla/mla_dec_stage1_bf16_a16w16_subQ128_mqa128.co", 128, 1, 128),
        ("gfx942/mla/mla_a8w8_qh16_qseqlen2_gqaratio16.co", 16, 2, 128),
        ("gfx942/mla/mla_a16w16_qh16_m16x4_n16x1_coex0_mask1_ps.co", 16, 4, 0),
        ("gfx950/mla/mla_dec_stage1_bf16_a16w16_subQ16_mqa16.co", 16, 1, 16),
        ("gfx950/mla/mla_a16w16_qh64_qseqlen1_gqaratio64_v3.co", 64, 1, 64),
        ("gfx950/mla/mla_a8w8_qh128_m32x4_n16x2_msk1.co", 128, 1, 128),
        ("gfx950/mla/mla_a8w8_qh16_qseqlen1_gqaratio16_ps.co", 16, 1, 0),
        ("gfx950/mla/mla_a16w16_qh32_qseqlen4_gqaratio32_ps.co", 32, 4, 0),
        ("gfx950/mla/mla_a16w16_qh32_qseqlen4_gqaratio32_ps.co", 128, 1, 0),
        # Two of its waves read registers that they have just begun to load again.
        ("gfx950/mla/mla_a8w8_qh16_qseqlen4_gqaratio16_v3_ps.co", 16, 4, 0),
    ],
)
def test_decode(binary, heads, tokens, tile):
    batch, is_fp8, shapes = Batch(heads, tokens), "a8w8" in binary, ((2 * tokens, heads, 576), (PAGES, 576))
    (q, kv), (q_scale, kv_scale), scale = attention_inputs(batch.rng, binary[:6], is_fp8, *shapes)
    tensors = {"q": q, "kv": kv} | ({"q_scale": q_scale, "kv_scale": kv_scale} if is_fp8 else {})
    if not tile:
        work = [[at, -1, *batch.q_starts[at : at + 2], *batch.k_starts[at : at + 2], 0, 0] for at in range(2)]
        tensors |= {"work_starts": offsets([1, 0, 1]), "work": np.array(work, np.int32)}
    outs = [batch.attend(binary, tensors, tile, splits, scale) for splits in ((1, 2) if tile else (1,))]

    if is_fp8:
        q, kv = q.astype(np.float64) * q_scale, kv.astype(np.float64) * kv_scale
    for out in outs:
        assert worst_row(out, batch.expected(q, kv, scale)) < 1e-2


@pytest.mark.parametrize("heads", [16, 64, 128])
def test_v4(heads):
    """gfx950 has one such binary, which serves every number of heads."""
    batch, scale = Batch(heads, 1), 512**-0.5
    (q, q_rope, q_values), (kv, kv_rope, kv_values) = v4_rows(batch.rng, 2, heads), v4_rows(batch.rng, PAGES)
    sink = batch.rng.uniform(2, 7, heads).astype(np.float32)
    tensors = {"q": q, "kv": kv, "q_rope": q_rope, "kv_rope": kv_rope, "sink": sink}
    for splits in (1, 2):
        out = batch.attend(
            "gfx950/mla_v4/mla_a8w8_qh64_qseqlen1_gqaratio64_nm.co", tensors, 64, splits, scale
        )
        assert worst_row(out, batch.expected(q_values, kv_values, scale, sink)) < 1e-2
