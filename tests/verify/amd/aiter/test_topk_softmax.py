"""AITER's router: a softmax over the experts, and the largest few."""

import numpy as np
import pytest
import tiers
from verify.amd.aiter.support import launch

pytestmark = tiers.slow


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("tile", "experts", "k"), [(4, 128, 4), (12, 256, 8)])
def test_router(chip, tile, experts, k):
    logits = np.random.default_rng(0).standard_normal((30, experts), np.float32)
    ids, weights = np.zeros((30, k), np.int32), np.zeros((30, k), np.float32)
    fields = [ids, weights, logits, 30, experts, k, 1, 4 * k]
    launch(f"{chip}/topksoftmax/topksoftmax_{tile}x{experts}x{k}.co", -(-30 // tile), 256, fields)
    np.testing.assert_array_equal(ids, np.argsort(-logits)[:, :k])
    chosen = np.exp(np.take_along_axis(logits.astype(np.float64), ids, 1))
    np.testing.assert_allclose(weights, chosen / chosen.sum(1, keepdims=True), rtol=1e-5)
