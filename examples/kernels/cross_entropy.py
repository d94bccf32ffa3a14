"""Fused cross-entropy: each row's loss and its gradient, with no matrix of probabilities in between."""

import math

import numpy as np

import terrazzo as tz


@tz.kernel(fast_math=True)
def cross_entropy(
    logits: tz.Tensor, labels: tz.Tensor, losses: tz.Tensor, BLOCK: tz.Const[int] = 4096
) -> None:
    """Replace one row by its gradient. A negative label marks padding, for which both results are 0."""
    row = tz.program_id(0)
    label, row_max, row_sum = labels[row], -math.inf, 0.0
    for start in range(0, logits.shape[1], BLOCK):
        values = logits.load((row, tz.span(start, BLOCK)), fill=-math.inf).to(tz.float32)
        previous, row_max = row_max, tz.maximum(row_max, tz.max(values))
        row_sum = row_sum * tz.exp(previous - row_max) + tz.sum(tz.exp(values - row_max))
    lse = row_max + tz.log(row_sum)
    losses[row] = lse - logits[row, label] if label >= 0 else 0
    for start in range(0, logits.shape[1], BLOCK):
        cols = tz.span(start, BLOCK)
        logits[row, cols] = tz.where(label >= 0, tz.exp(logits[row, cols] - lse) - (cols == label), 0)


TOKENS, VOCABULARY = 6, 5003
rng = np.random.default_rng(0)
logits = (3 * rng.standard_normal((TOKENS, VOCABULARY))).astype(np.float16)
labels, losses = np.array([0, 5002, -100, 4096, 17, 4095]), np.empty(TOKENS, np.float32)
dlogits = logits.copy()
cross_entropy[TOKENS](dlogits, labels, losses)

weights, is_label = np.exp(logits.astype(np.float64)), np.arange(VOCABULARY) == labels[:, None]
weights /= weights.sum(1, keepdims=True)
np.testing.assert_allclose(losses, -(np.log(weights) * is_label).sum(1), atol=1e-5)
np.testing.assert_allclose(dlogits, (weights - is_label) * (labels >= 0)[:, None], rtol=1e-3, atol=1e-7)
print("cross-entropy and its gradient match NumPy")
