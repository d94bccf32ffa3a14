"""AITER's paged attention (`pa`), over caches of 16-bit floats, and of FP8 or int8 scaled by token."""

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import (
    BF16,
    attention,
    fp8_attention_inputs,
    fp8_of,
    launch,
    quantized,
    worst_row,
)

pytestmark = tiers.slow

PAGES, PAGE, KV_HEADS, DIM = 48, 16, 2, 128


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("pa_bf16_noquant_gqa8_1tg_4w.co", 1e-2),
        ("pa_fp16_noquant_gqa16_1tg_4w.co", 2e-3),
        ("pa_bf16_pertokenFp8_gqa16_2tg_4w.co", 1e-2),
        # It truncates the queries and the probabilities to int8 too.
        ("pa_bf16_pertokenInt8_gqa8_2tg_4w.co", 8e-2),
    ],
)
def test_decode(chip, name, tolerance):
    rng, group = np.random.default_rng(0), 16 if "gqa16" in name else 8
    dtype, lengths = BF16 if "bf16" in name else np.float16, np.array([301, 70], np.int32)
    table = rng.permutation(PAGES).astype(np.int32).reshape(2, -1)
    q_shape, cache_shape = (2, KV_HEADS, group, DIM), (2, PAGES, KV_HEADS, PAGE, DIM)
    if "Fp8" in name:
        (q, cache), scale, _ = fp8_attention_inputs(rng, True, q_shape, cache_shape)
        q[..., 0], scales = 1, np.exp2(rng.integers(-5, -1, (*cache_shape[:-1], 1))).astype(np.float32)
        codes = (cache / scales).astype(fp8_of(chip))
    else:
        (q, cache), scale = map(rng.standard_normal, (q_shape, cache_shape)), DIM**-0.5
        codes, scales = (
            quantized(cache, np.int8, -1) if "Int8" in name else (cache.astype(dtype), (None, None))
        )
    q, cache = q.astype(dtype), codes.astype(np.float64) * (1 if "noquant" in name else scales)
    run = 16 // codes.itemsize  # K has runs of 16 bytes along the head, and V along the tokens.
    k = np.ascontiguousarray(codes[0].reshape(PAGES, KV_HEADS, PAGE, -1, run).swapaxes(2, 3))
    v = np.ascontiguousarray(codes[1].reshape(PAGES, KV_HEADS, -1, run, DIM).swapaxes(3, 4))
    out = np.full_like(q, np.nan)
    fields = [out, q, k, v, table, lengths, *scales, float(scale / np.log(2)), table.shape[1], KV_HEADS]
    launch(f"{chip}/pa/{name}", (KV_HEADS, 2), 256, [*fields, q.strides[0], *k.strides[:2], 0, group, None])
    for request, head in np.ndindex(2, KV_HEADS):
        keys, values = (each[table[request], head].reshape(-1, DIM)[: lengths[request]] for each in cache)
        expected, _ = attention(q[request, head], keys, values, scale)
        assert worst_row(out[request, head], expected) < tolerance
