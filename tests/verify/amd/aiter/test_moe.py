"""AITER's fused MoE (`fmoe`): both GEMMs and the activation in one kernel, on tokens sorted by expert."""

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import BF16, fp8_of, launch, quantized, shuffled, worst_row

pytestmark = tiers.slow

TOKENS, EXPERTS, TOP_K, DIM, INNER, BLOCK_M = 50, 3, 2, 1024, 512, 32


def sorted_by_expert(ids, weights):
    """Each expert's (choice, token) pairs and weights, padded to whole blocks; and each block's expert."""
    slots, slot_weights, experts = [], [], []
    for expert in range(EXPERTS):
        tokens, choices = np.nonzero(ids == expert)
        padding = -len(tokens) % BLOCK_M
        slots += [*(choices << 24 | tokens), *[TOP_K << 24 | TOKENS] * padding]
        slot_weights += [*weights[tokens, choices], *[0] * padding]
        experts += [expert] * ((len(tokens) + padding) // BLOCK_M)
    return np.array(slots, np.int32), np.array(slot_weights, np.float32), np.array(experts, np.int32)


def in_blocks(values, dtype, rows, columns, to_integer=np.rint):
    """Quantises the last two axes in blocks. Gives the codes, the scales, and what they stand for."""
    blocks = values.reshape(*values.shape[:-2], -1, rows, values.shape[-1] // columns, columns)
    codes, scales = quantized(blocks, dtype, (-3, -1), to_integer)
    decoded = codes.astype(np.float64) * scales
    return codes.reshape(values.shape), scales[..., 0, :, 0].copy(), decoded.reshape(values.shape)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("name", "tile"),
    [
        ("blockscaleFp8_g1u1_vs_silu_1tg_32x256", 256),
        ("blockscaleFp8_g1u1_vs_silu_1tg_ps_32x128", 128),
        ("pertokenFp8_g1u1_vs_silu_1tg_32x512", 512),
        ("pertokenInt8_g1u1_vs_silu_1tg_32x256", 256),
    ],
)
def test_gated_experts(chip, name, tile):
    rng, by_block = np.random.default_rng(0), "blockscale" in name
    dtype = np.int8 if "Int8" in name else fp8_of(chip)

    def operand(shape, rows, factor):
        values = factor * rng.standard_normal(shape, np.float32) * rng.uniform(0.5, 1.5, (*shape[:-1], 1))
        return in_blocks(values, dtype, *((rows, 128) if by_block else (1, shape[-1])))

    x, x_scale, x_values = operand((TOKENS, DIM), 1, 1)
    w1, w1_scale, w1_values = operand((EXPERTS, 2 * INNER, DIM), 128, DIM**-0.5)
    w2, w2_scale, w2_values = operand((EXPERTS, DIM, INNER), 128, INNER**-0.5)
    ids, weights = rng.random((TOKENS, EXPERTS)).argsort()[:, :TOP_K], rng.uniform(0.2, 1, (TOKENS, TOP_K))
    slots, slot_weights, experts = sorted_by_expert(ids, weights)
    out, tiles = np.zeros((TOKENS, DIM), BF16), INNER // tile
    persistent = 3 * tiles if "_ps_" in name else 0
    fields = [out, x, shuffled(w1), np.array([len(slots), TOKENS], np.int32), shuffled(w2), x_scale.T.copy()]
    fields += [w1_scale, w2_scale, None, slots, slot_weights, experts, DIM, INNER, TOKENS, EXPERTS]
    fields += [DIM, DIM, INNER, 2 * DIM, *(each.strides[0] for each in (w1, w2, w1_scale, w2_scale))]
    fields += [4 * INNER, TOP_K, persistent, tiles]
    launch(f"{chip}/fmoe/silu/fmoe_bf16_{name}.co", persistent or (tiles, len(experts)), 256, fields)

    expected = np.zeros(out.shape)
    for expert in range(EXPERTS):
        tokens, choices = np.nonzero(ids == expert)
        gate, up = np.split(x_values[tokens] @ w1_values[expert].T, 2, axis=1)
        # The kernels quantise the activations again, and truncate those that go to int8.
        hidden = in_blocks(gate / (1 + np.exp(-gate)) * up, dtype, 1, 128 if by_block else tile, np.trunc)[2]
        expected[tokens] += weights[tokens, choices, None] * (hidden @ w2_values[expert].T)
    assert worst_row(out, expected) < 1e-2
