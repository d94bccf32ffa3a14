"""AITER's decoding kernels for gfx1250: MLA, DeepSeek-V4's sparse MLA, and paged attention."""

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import (
    BF16,
    fp8_attention_inputs,
    grouped_attention,
    launch,
    offsets,
    v4_rows,
    worst_row,
)

pytestmark = tiers.slow


def merged(parts, lse):
    """Joins the splits of [tokens, splits, heads, 512] by their log-sum-exps."""
    weights = np.exp(lse - np.logaddexp.reduce(lse.astype(np.float64), 1, keepdims=True))
    return (parts * weights[..., None]).sum(1)


@pytest.mark.parametrize(("heads", "queries", "splits"), [(64, 1, 1), (16, 4, 1), (64, 1, 2)])
def test_mla_v4(heads, queries, splits):
    rng, lengths = np.random.default_rng(0), (323, 131 if splits > 1 else 13)
    q, q_rope, q_values = v4_rows(rng, 2 * queries, heads)
    kv, kv_rope, kv_values = v4_rows(rng, 400, 1)
    indices, sink = rng.integers(0, 400, sum(lengths), np.int32), rng.normal(2, 3, heads).astype(np.float32)
    out = np.zeros((2 * queries, splits, heads, 512), BF16 if splits == 1 else np.float32)
    lse = np.zeros(out.shape[:3], np.float32)
    fields = [out, q, kv, offsets(lengths), None, offsets([queries] * 2), q_rope, kv_rope, 512**-0.5]
    fields += [heads * queries, splits, len(kv), int(splits == 1), lse, indices, None, 0, sink]
    launch(
        f"gfx1250/mla_v4/mla_a8w8_qh{heads}_1tg_16mx4_64nx1_sparse.co", (1, 2, splits), 128, fields, slot=4
    )
    got = out[:, 0] if splits == 1 else merged(out, lse)
    expected = [
        grouped_attention(asked, kv_values[rows], kv_values[rows], 512**-0.5, sinks=sink)[0]
        for asked, rows in zip(np.split(q_values, 2), np.split(indices, lengths[:1]), strict=True)
    ]
    assert worst_row(got, np.concatenate(expected)) < 1e-2


@pytest.mark.parametrize(
    ("heads", "queries", "tile"),
    [
        (8, 1, "8mx1_32nx4_np_3p"),
        (8, 2, "8mx2_32nx4_np_3p"),
        (8, 3, "8mx3_32nx4_np_3p"),
        (8, 4, "8mx4_32nx4_np_3p"),
        (16, 1, "16mx1_32nx4_np_3p"),
        (16, 2, "16mx2_32nx4_np_3p"),
        (16, 4, "16mx4_64nx1_np"),
        (32, 1, "32mx1_32nx4_np_3p"),
        (64, 1, "16mx4_64nx1_np"),
        (128, 1, "16mx4_64nx1_np"),
    ],
)
@pytest.mark.parametrize("has_whole_scores", [False, True])
def test_mla(heads, queries, tile, has_whole_scores):
    rng, lengths, counts = np.random.default_rng(1), (601, 70), (10, 2)
    shapes = (2 * queries, heads, 576), (12, 64, 576)
    (q, kv), scale, tolerance = fp8_attention_inputs(rng, has_whole_scores, *shapes)
    pages = np.hstack([kv[..., :512].reshape(12, -1), kv[..., 512:].reshape(12, -1)])
    table, last_lengths = rng.permutation(12).astype(np.int32), np.int32(lengths) % 64
    q_scale, kv_scale = np.float32([0.25]), np.float32([4])
    out, lse = np.zeros((2 * queries, heads, 512), BF16), np.zeros((2 * queries, heads), np.float32)
    fields = [out, lse, np.pad(q, ((0, 0), (0, 0), (0, 192))), pages, offsets(counts), table, last_lengths]
    rows, q_starts = heads * queries, offsets([queries] * 2)
    if heads == 128:
        fields += [scale, rows, 1, rows * 576, 64 * 576, 6, q_starts, offsets([1, 1]), 1, q_scale, kv_scale]
    else:
        fields += [q_starts, q_scale, kv_scale, np.zeros(2, np.int32)]
        fields += [1, scale, rows, 1, 64 * 576, 6, rows * 576, 0]
    grid = 1, 2, -(-heads // 64)
    launch(f"gfx1250/mla/mla_a8w8_qh{heads}_1tg_{tile}.co", grid, 128, fields, slot=16 if heads == 128 else 4)
    expected = []
    for asked, used, length in zip(np.split(q, 2), np.split(table, counts[:1]), lengths, strict=True):
        keys = kv[used].reshape(-1, 1, 576)[:length].astype(np.float64) * kv_scale
        expected.append(grouped_attention(asked, keys, keys[..., :512], scale / 4, is_causal=True)[0])
    assert worst_row(out, np.concatenate(expected)) < tolerance


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.parametrize("has_whole_scores", [False, True])
def test_paged_attention(queries, has_whole_scores):
    """gfx1250 has one such binary."""
    rng, lengths, counts, groups = np.random.default_rng(2), np.int32([700, 45]), (3, 1), 2
    shapes = (2 * queries, 8 * groups, 64), *[(4, 256, groups, 64)] * 2
    (q, k, v), scale, tolerance = fp8_attention_inputs(rng, has_whole_scores, *shapes)
    k_pages = k.reshape(4, 256, groups, 4, 16).transpose(0, 2, 3, 1, 4).copy()
    v_pages = v.reshape(4, 16, 16, groups, 64).transpose(0, 3, 1, 4, 2).copy()
    table, page_starts = rng.permutation(4).astype(np.int32), offsets(counts)
    sink, out = rng.normal(2, 2, 8 * groups).astype(np.float32), np.zeros(q.shape, BF16)
    work = [
        [at, -1, at * queries, (at + 1) * queries, *page_starts[at : at + 2], 0, head + 8 << 16 | head]
        for at in range(2)
        for head in range(0, 8 * groups, 8)
    ]
    fields = [q, k_pages, v_pages, table, lengths, page_starts, offsets([3, 1]), np.int32(work)]
    fields += [groups, q.strides[0], *k_pages.strides[:2], queries - 1, scale, 8, *[0] * 7, out, None, None]
    fields += [sink, *(np.float32([descale]) for descale in (4, 0.25, 3))]
    run = launch("gfx1250/pa_decode_bf16/pa_decode_bf16_d64_page256_gqa8_tq16.co", 2, 128, fields, slot=4)
    assert not run.faults
    expected = []
    for asked, used, length in zip(np.split(q, 2), np.split(table, counts[:1]), lengths, strict=True):
        keys, values = (each[used].reshape(-1, groups, 64)[:length] for each in (k, v))
        expected.append(3 * grouped_attention(asked, keys, values, scale, is_causal=True, sinks=sink)[0])
    assert worst_row(out, np.concatenate(expected)) < tolerance
