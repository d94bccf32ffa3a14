import numpy as np
import pytest
import tiers
from gpu_support import BEST_WAYS, running

from terrazzo.ops.rowwise.layer_norm import layer_norm


@pytest.mark.parametrize("way", [None, *(pytest.param(each, marks=tiers.slow) for each in BEST_WAYS)])
def test_rows_far_from_zero(way):
    rng = np.random.default_rng(0)
    for D in (1, 24, 513):
        x, (weight, bias) = (rng.standard_normal((rows, D), np.float32) for rows in (3, 2))
        x += np.float32([[0], [-100], [5]])
        centered = x - x.mean(1, np.float64, keepdims=True)
        expected = centered / np.sqrt(centered.var(1, keepdims=True) + 1e-3) * weight + bias
        with running(way):
            np.testing.assert_allclose(layer_norm(x, weight, bias, 1e-3), expected, atol=1e-4)
