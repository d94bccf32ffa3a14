"""AITER's MLA decoding: `mla` with splits of the keys or with persistent workgroups, and `mla_v4`."""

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
    v4_rows,
    worst_row,
)

pytestmark = tiers.slow

LENGTHS = (301, 170)
PAGES, SPLITS = 512, 2


class Batch:
    """Two requests of `tokens` queries each, whose keys are scattered over pages of one token."""

    def __init__(self, heads, tokens):
        self.rng, self.tokens = np.random.default_rng(0), tokens
        self.q_starts, self.k_starts = offsets([tokens] * len(LENGTHS)), offsets(LENGTHS)
        self.pages = self.rng.permutation(PAGES)[: sum(LENGTHS)].astype(np.int32)
        self.tables = [self.k_starts, self.pages, np.ones(len(LENGTHS), np.int32)]
        self.split_starts = offsets([SPLITS] * len(LENGTHS))
        self.partial = np.full((self.q_starts[-1], SPLITS, heads, 512), np.nan, np.float32)
        self.lse = np.full((*self.partial.shape[:3], 1), np.nan, np.float32)

    def merged(self):
        weights = np.exp(self.lse.astype(np.float64))
        return (self.partial * weights).sum(1) / weights.sum(1)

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
        ("gfx942/mla/mla_a16w16_qh16_m16x4_n16x1_coex0_mask1_ps.co", 16, 4, None),
        ("gfx950/mla/mla_dec_stage1_bf16_a16w16_subQ16_mqa16.co", 16, 1, 16),
        ("gfx950/mla/mla_a16w16_qh64_qseqlen1_gqaratio64_v3.co", 64, 1, 64),
        ("gfx950/mla/mla_a8w8_qh128_m32x4_n16x2_msk1.co", 128, 1, 128),
        ("gfx950/mla/mla_a8w8_qh16_qseqlen1_gqaratio16_ps.co", 16, 1, None),
        ("gfx950/mla/mla_a16w16_qh32_qseqlen4_gqaratio32_ps.co", 32, 4, None),
        # Two of its waves read registers that they have just begun to load again.
        ("gfx950/mla/mla_a8w8_qh16_qseqlen4_gqaratio16_v3_ps.co", 16, 4, None),
    ],
)
def test_decode(binary, heads, tokens, tile):
    batch, is_fp8, shapes = Batch(heads, tokens), "a8w8" in binary, ((2 * tokens, heads, 576), (PAGES, 576))
    (q, kv), (q_scale, kv_scale), scale = attention_inputs(batch.rng, binary[:6], is_fp8, *shapes)
    out, reached = np.full((*q.shape[:2], 512), np.nan, BF16), []
    if tile:
        grid, splits, schedule = (-(-heads * tokens // tile), 2, SPLITS), SPLITS, [batch.split_starts, None]
    else:  # Persistent workgroups find their lists of work through a table of pointers.
        work = [[at, -1, *batch.q_starts[at : at + 2], *batch.k_starts[at : at + 2], 0, 0] for at in range(2)]
        reached = [offsets([1, 0, 1]), np.array(work, np.int32)]
        table = np.array([each.ctypes.data for each in reached] + [0] * 8, np.uint64)
        grid, splits, schedule = 3, 1, [table, out]
    # Some of gfx950's kernels take the heads where the others take the rows of queries.
    counts_heads = binary.startswith("gfx950") and (heads == 8 if tile else heads * tokens >= 64)
    rows = heads if counts_heads else heads * tokens
    fields = [batch.partial, batch.lse, q, kv, *batch.tables, scale, rows, splits]
    fields += [tokens * q.strides[0], kv.strides[0], 0, batch.q_starts, *schedule, q_scale, kv_scale]
    launch(binary, grid, 256, [*fields, int(splits == 1), None, None, 1, 0], reached=reached)

    if is_fp8:
        q, kv = q.astype(np.float64) * q_scale, kv.astype(np.float64) * kv_scale
    assert worst_row(batch.merged() if tile else out, batch.expected(q, kv, scale)) < 1e-2


@pytest.mark.parametrize("heads", [16, 64, 128])
def test_v4(heads):
    """gfx950 has one such binary, which serves every number of heads."""
    batch, scale = Batch(heads, 1), 512**-0.5
    (q, q_rope, q_values), (kv, kv_rope, kv_values) = v4_rows(batch.rng, 2, heads), v4_rows(batch.rng, PAGES)
    sink = batch.rng.uniform(2, 7, heads).astype(np.float32)
    fields = [batch.partial, batch.lse, q, kv, *batch.tables, scale, heads, SPLITS, 0, 0, 0, batch.q_starts]
    fields += [batch.split_starts, 0, q_rope, kv_rope, sink, None, 0]
    launch("gfx950/mla_v4/mla_a8w8_qh64_qseqlen1_gqaratio64_nm.co", (-(-heads // 64), 2, SPLITS), 256, fields)
    assert worst_row(batch.merged(), batch.expected(q_values, kv_values, scale, sink)) < 1e-2
