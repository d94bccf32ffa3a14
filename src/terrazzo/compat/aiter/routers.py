"""AITER's routers. They fill the caller's weights and ids, both [T, k]."""

from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import adapter, filled, one_of, with_axes


def _route(logits: Tensor, weights: Tensor, ids: Tensor, renormalize: bool, **options: Any) -> None:
    _, slots = with_axes(ids, "the ids", "T", "k")
    found_weights, found_ids = ops.moe_route(logits, slots, renormalize=bool(renormalize), **options)
    filled(weights, "topk_weights", found_weights)
    filled(ids, "the ids", found_ids)


@adapter(
    refuses="num_shared_experts shared_expert_scoring_func",
    writes="topk_weights topk_indices token_expert_indices",
)
def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    _route(gating_output, topk_weights, topk_indices, need_renorm)
    tokens, slots = topk_indices.shape
    places = torch.arange(tokens * slots, dtype=torch.int32, device=topk_indices.device)
    filled(token_expert_indices, "token_expert_indices", places.view(slots, tokens).T)


@adapter(writes="topk_ids topk_weights")
def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if hidden_states.shape[:1] != gating_output.shape[:1]:
        shapes = f"{tuple(hidden_states.shape)} and {tuple(gating_output.shape)}"
        raise ValueError(
            f"hidden_states and gating_output have shapes {shapes}; their tokens should be as many"
        )
    weights, ids = ops.moe_route(gating_output, topk, renormalize=bool(renormalize))
    return filled(topk_weights, "topk_weights", weights), filled(topk_ids, "topk_ids", ids)


@adapter(writes="topk_weights topk_ids")
def grouped_topk(
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    options = {"groups": num_expert_group, "top_groups": topk_group, "scale": routed_scaling_factor}
    _route(
        gating_output,
        topk_weights,
        topk_ids,
        need_renorm,
        score="softmax" if is_softmax else "sigmoid",
        **options,
    )


@adapter(writes="topk_weights topk_ids")
def biased_grouped_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    options = {"groups": num_expert_group, "top_groups": topk_group, "scale": routed_scaling_factor}
    _route(
        gating_output, topk_weights, topk_ids, need_renorm, score="sigmoid", bias=correction_bias, **options
    )


@adapter(writes="topk_weights topk_indices")
def topk_gating(
    topk_weights: Tensor,
    topk_indices: Tensor,
    gating_output: Tensor,
    correction_bias: Tensor | None = None,
    need_renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    score_func: str = "sqrtsoftplus",
) -> None:
    score = one_of(score_func, "score_func", ("sqrtsoftplus", "sigmoid", "softmax"))
    options = {"score": score, "bias": correction_bias, "scale": routed_scaling_factor}
    _route(gating_output, topk_weights, topk_indices, need_renorm, **options)
