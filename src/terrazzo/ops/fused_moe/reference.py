"""Float64 references for `moe`, `moe_route` and `moe_sort`, for tests and benchmarks only."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from terrazzo.ops.gemm.reference import Array

Rounding = Callable[[Array], Array]


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


_SCORES: dict[str, Rounding] = {
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True)),
    "sigmoid": _sigmoid,
    "sqrtsoftplus": lambda x: np.sqrt(np.logaddexp(0, x)),
    "identity": lambda x: x,
}


def _best(values: Array, count: int) -> Array:
    return np.argsort(-values, axis=-1, kind="stable")[..., :count]


def route(
    logits: Array,
    k: int,
    *,
    score: str = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    scores = _SCORES[score](logits.astype(np.float64))
    choice = scores if bias is None else scores + bias.astype(np.float64)
    grouped = choice.reshape(len(choice), groups, choice.shape[1] // groups)
    group_scores = np.sort(grouped)[..., -1 if bias is None else -2 :].sum(-1)
    is_kept = np.zeros(group_scores.shape, bool)
    np.put_along_axis(is_kept, _best(group_scores, top_groups or groups), True, axis=-1)
    ids = _best(np.where(is_kept[..., None], grouped, -np.inf).reshape(choice.shape), k)
    weights = np.take_along_axis(scores, ids, axis=-1)
    return scale * (weights / weights.sum(-1, keepdims=True) if renormalize else weights), ids


def _local_ids(ids: Array, mask: Array | None) -> Array:
    """Map global expert ids to local ones, with -1 for the slots that are skipped."""
    if mask is not None:
        ids = np.where(ids < 0, -1, np.where(mask, np.cumsum(mask) - 1, -1)[np.maximum(ids, 0)])
    return np.maximum(ids, -1)


def sort(
    weights: Array, ids: Array, block_size: int, mask: Array | None = None, live_tokens: int | None = None
) -> tuple[list[int], list[float], list[int]]:
    """The sorted ids, the sorted weights and each block's expert, for the blocks that are in use."""
    entries, sorted_weights, experts, local = [], [], [], _local_ids(ids, mask)[:live_tokens]
    for expert in np.unique(local[local >= 0]):
        tokens, slots = np.nonzero(local == expert)
        padding = -len(tokens) % block_size
        entries += [*(slots << 24 | tokens), *[ids.shape[1] << 24 | len(ids)] * padding]
        sorted_weights += [*weights[tokens, slots], *[0.0] * padding]
        experts += [expert] * ((len(tokens) + padding) // block_size)
    return entries, sorted_weights, experts


def _activate(
    gate: Array, up: Array, name: str, limit: float | None, softcaps: tuple[float, float]
) -> tuple[Array, Array]:
    if limit is not None:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if name == "gelu":
        return gate * np.vectorize(math.erfc)(-gate / math.sqrt(2)) / 2, up
    if name == "gelu_tanh":
        return gate * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2, up
    if name == "relu2":
        return np.maximum(gate, 0) ** 2, up
    if name == "swiglu":
        return gate * _sigmoid(1.702 * gate), up + 1
    if name == "situv2":
        gate_cap, up_cap = softcaps
        return gate_cap * np.tanh(gate / gate_cap) * _sigmoid(gate), up_cap * np.tanh(up / up_cap)
    return gate * _sigmoid(gate), up


def moe(
    x: Array,
    w1: Any,
    w2: Any,
    topk_weights: Array,
    topk_ids: Array,
    *,
    expert_mask: Array | None = None,
    activation: str = "silu",
    limit: float | None = None,
    softcaps: tuple[float, float] = (4.0, 25.0),
    bias1: Array | None = None,
    bias2: Array | None = None,
    weigh_first: bool = False,
    round_hidden: Rounding = lambda hidden: hidden,
) -> Array:
    """`w1[expert]` and `w2[expert]` are dequantised. `round_hidden` rounds the [pairs, I] activations."""
    local = _local_ids(topk_ids, expert_mask)
    tokens, slots = np.nonzero(local >= 0)
    experts, weights = local[tokens, slots], topk_weights[tokens, slots, None].astype(np.float64)
    out = np.zeros(x.shape)
    if not len(tokens):
        return out

    def layer(inputs: Array, w: Any, factors: Array | int, bias: Array | None) -> Array:
        order = np.argsort(experts, kind="stable")
        parts = [inputs[experts == each] @ w[each].astype(np.float64).T for each in np.unique(experts)]
        products = np.concatenate(parts)[np.argsort(order)] * factors
        return np.asarray(products if bias is None else products + bias[experts].astype(np.float64))

    both = layer(x[tokens].astype(np.float64), w1, weights if weigh_first else 1, bias1)
    width = w2[experts[0]].shape[1]
    gate, up = _activate(both[:, :width], both[:, -width:], activation, limit, softcaps)
    hidden = round_hidden(gate if both.shape[1] == width else gate * up).astype(np.float64)
    np.add.at(out, tokens, layer(hidden, w2, 1, bias2) * (1 if weigh_first else weights))
    return out
