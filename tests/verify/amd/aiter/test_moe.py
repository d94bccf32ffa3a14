"""AITER's fused MoE (`fmoe`): both GEMMs and the activation in one kernel, on tokens sorted by expert."""

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import BF16, checkout, fp8_of, quantized, run, shuffled, worst_row

from terrazzo.bench.estimates.launchers import moe_launch

pytestmark = tiers.slow

TOKENS, EXPERTS, TOP_K, DIM, INNER = 50, 3, 2, 1024, 512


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
    out = np.zeros((TOKENS, DIM), BF16)
    tensors = {"out": out, "x": x, "w1": shuffled(w1).reshape(w1.shape), "w2": shuffled(w2).reshape(w2.shape)}
    tensors |= {"x_scale": x_scale.T.copy(), "w1_scale": w1_scale, "w2_scale": w2_scale}
    path = checkout() / f"hsa/{chip}/fmoe/silu/fmoe_bf16_{name}.co"
    run(moe_launch(path, tensors, ids, weights, 3 * INNER // tile))

    expected = np.zeros(out.shape)
    for expert in range(EXPERTS):
        tokens, choices = np.nonzero(ids == expert)
        gate, up = np.split(x_values[tokens] @ w1_values[expert].T, 2, axis=1)
        # The kernels quantise the activations again, and truncate those that go to int8.
        hidden = in_blocks(gate / (1 + np.exp(-gate)) * up, dtype, 1, 128 if by_block else tile, np.trunc)[2]
        expected[tokens] += weights[tokens, choices, None] * (hidden @ w2_values[expert].T)
    assert worst_row(out, expected) < 1e-2
