"""FBGEMM's MoE building blocks: index shuffling, gather, activation and scatter."""

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import adapter, check_axes
from terrazzo.compat.fbgemm.quantizers import PYTHON_MIN_AMAX
from terrazzo.compat.operands import Quantized
from terrazzo.host.scopes import prepare_host_work

_TOKEN_MASK = (1 << 24) - 1


@adapter()
def index_shuffling(
    routing_scores: Tensor,
    expert_index_start: int | None = None,
    expert_index_end: int | None = None,
    valid_token_count: Tensor | None = None,
    top_k: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Route each token to its top k experts, and sort the (expert, token) pairs, padded with -1.

    Returns each expert's count followed by T and the number of pairs; each pair's expert, counted from
    `expert_index_start`; and each pair's token.
    """
    tokens, experts = check_axes(routing_scores, "routing_scores", "T", "E")
    start, end = expert_index_start or 0, experts if expert_index_end is None else expert_index_end
    if not 0 <= start <= end <= experts:
        raise ValueError(
            f"expert_index_start and expert_index_end are {start} and {end}; "
            f"they should be in order, from 0 to {experts}"
        )
    weights, ids = ops.moe_route(routing_scores, top_k, score="identity")
    mask = ids.new_zeros(experts)
    mask[start:end] = 1
    entries, _, owners, totals = ops.moe_sort(
        weights, ids, experts, block_size=1, expert_mask=mask, live_tokens=valid_token_count
    )
    pairs, counts = int(totals[0]), ids.new_zeros(experts + 2)
    counts[start:end] = torch.bincount(owners[:pairs], minlength=end - start)
    counts[experts], counts[experts + 1] = tokens, pairs
    expert_indices, token_indices = ids.new_full((2, tokens * top_k), -1)
    expert_indices[:pairs], token_indices[:pairs] = owners[:pairs], entries[:pairs] & _TOKEN_MASK
    return counts, expert_indices, token_indices


@adapter(scheduling="valid_token_count")
def silu_mul(x0: Tensor, x1: Tensor, valid_token_count: Tensor | None = None) -> Tensor:
    result: Tensor = ops.silu_mul(x0, x1)
    return result


@adapter(scheduling="valid_token_count")
def silu_mul_quant(
    x0: Tensor, x1: Tensor, scale_ub: Tensor | None = None, valid_token_count: Tensor | None = None
) -> Quantized:
    result = ops.silu_mul(x0, x1, scheme="fp8-row", min_amax=PYTHON_MIN_AMAX, max_amax=scale_ub)
    return result.data, result.scale.squeeze(-1)


@adapter()
def gather_scale_dense_tokens(
    x: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    scores: Tensor,
    valid_token_count: Tensor | None = None,
) -> Tensor:
    result: Tensor = ops.gather_scale(
        x, token_indices, scores, expert_ids=expert_indices, live_tokens=valid_token_count
    )
    return result


@adapter()
def gather_scale_quant_dense_tokens(
    x: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    scores: Tensor,
    scale_ub: Tensor | None = None,
    valid_token_count: Tensor | None = None,
) -> Quantized:
    result = ops.gather_scale(
        x,
        token_indices,
        scores,
        expert_ids=expert_indices,
        live_tokens=valid_token_count,
        scheme="fp8-row",
        min_amax=PYTHON_MIN_AMAX,
        max_amax=scale_ub,
    )
    return result.data, result.scale.squeeze(-1)


@adapter(writes="out_tokens")
def scatter_add_dense_tokens(
    out_tokens: Tensor, in_tokens: Tensor, token_indices: Tensor, valid_token_count: Tensor | None = None
) -> None:
    ops.scatter_add(out_tokens, in_tokens, token_indices, live_tokens=valid_token_count)


@adapter(writes="out_tokens")
def scatter_add_padded_tokens(
    in_tokens: Tensor, token_counts: Tensor, token_indices: Tensor, out_tokens: Tensor
) -> None:
    """Scatter-add rows, taking row i from the expert-parallel rank whose expert `token_counts` gives it."""
    ranks, rows, _ = check_axes(in_tokens, "in_tokens", "EP", "T * k", "D")
    prepare_host_work("reading token_counts")
    (experts,), counts = check_axes(token_counts, "token_counts", "E"), token_counts.tolist()
    if not ranks or experts % ranks or min(counts, default=0) < 0 or sum(counts) > rows:
        raise ValueError(
            f"token_counts is {counts!s:.200}; it should have as many counts for each of {ranks} ranks, "
            f"none negative, with a sum of at most {rows}"
        )
    first, slabs = 0, []
    for rank, slab in enumerate(in_tokens):
        count = sum(counts[rank * experts // ranks : (rank + 1) * experts // ranks])
        slabs.append(slab[first : first + count])
        first += count
    ops.scatter_add(out_tokens, torch.cat(slabs), token_indices[:first])
