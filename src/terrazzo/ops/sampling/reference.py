"""Float64 references of the sampling operators, by sorting. For tests and benchmarks only."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]


def probabilities(
    logits: Array, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> Array:
    """The distribution from which `sample` draws, for one row of logits."""
    logits = logits.astype(np.float64)
    if temperature == 0:
        return (np.arange(len(logits)) == logits.argmax()).astype(np.float64)
    order, weights = np.argsort(-logits), np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights[logits < logits[order[top_k - 1]]] = 0
    if top_p < 1:
        last = np.searchsorted(weights[order].cumsum(), top_p * weights.sum())
        weights[logits < logits[order[min(last, len(order) - 1)]]] = 0
    weights[weights < min_p] = 0
    result: Array = weights / weights.sum()
    return result


def draw_error(distribution: Array, uniform: float, token: int) -> float:
    """How far `uniform` is from the token's share of the unit interval; infinite if it has no share."""
    if not 0 <= token < len(distribution) or distribution[token] == 0:
        return np.inf
    end = distribution[: token + 1].sum()
    return float(max(end - distribution[token] - uniform, uniform - end, 0))


def penalize(
    logits: Array,
    tokens: Array,
    counts: Array,
    repetition: Array,
    presence: Array,
    frequency: Array,
    bias: Array | None = None,
    allowed: Array | None = None,
) -> Array:
    out = logits.astype(np.float64)
    for b, i in np.argwhere(tokens >= 0):
        logit, count = out[b, tokens[b, i]], counts[b, i]
        if count >= 0:
            logit *= float(repetition[b]) ** (-1 if logit > 0 else 1)
        logit -= (count > 0) * (float(presence[b]) + float(frequency[b]) * count)
        out[b, tokens[b, i]] = logit + (0 if bias is None else bias[b, i])
    if allowed is not None:
        bits = np.unpackbits(allowed.astype("<i4").view(np.uint8), axis=1, bitorder="little")
        out[bits[:, : out.shape[1]] == 0] = -np.inf
    return out
