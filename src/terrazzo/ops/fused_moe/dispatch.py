"""`tz.ops.moe_route` and `tz.ops.moe_sort`, which decide where tokens go."""

from typing import Any

from terrazzo.formats.dtypes import float32, int32
from terrazzo.ops.fused_moe.arguments import (
    MAX_EXPERTS,
    MAX_SLOTS,
    one_of,
    read_choices,
    read_live_tokens,
    read_mask,
    whole_number,
)
from terrazzo.ops.fused_moe.routing import SCORES, Router, route_program
from terrazzo.ops.fused_moe.sorting import TOKEN_BITS, sort_program
from terrazzo.ops.inputs import Input, finite_number, flag

MAX_GROUPS, MAX_BLOCK_SIZE = 64, 4096
# Models differ in k, and all up to this share a kernel.
_USUAL_SLOTS = 8


def _power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()


def moe_route(
    logits: Any,
    k: int,
    *,
    score: str = "softmax",
    bias: Any = None,
    groups: int = 1,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Any, Any]:
    """Chooses k experts for each token from `logits` [T, E]: float32 weights and int32 ids, both [T, k].

    Experts are chosen by their score plus `bias`, the best first, and ties go to the lower id. Only those in
    the best `top_groups` of `groups` equal runs compete. A group is as good as its best expert or, with a
    bias, as its best two together. Weights are the scores without the bias, divided by their sum if
    `renormalize`, times `scale`.
    """
    given = Input(logits, "logits").with_shape("T", "E").without_gradient()
    tokens, experts = given.shape
    whole_number(experts, "the number of experts in logits", 1, MAX_EXPERTS)
    groups = whole_number(groups, "groups", 1, MAX_GROUPS)
    if experts % groups:
        raise ValueError(f"groups is {groups}; it should divide the number of experts, {experts}")
    top_groups = groups if top_groups is None else whole_number(top_groups, "top_groups", 1, groups)
    k = whole_number(k, "k", 1, min(MAX_SLOTS, experts // groups * top_groups))
    if top_groups == groups:
        groups = top_groups = 1
    sizes = map(_power_of_two_from, (groups, experts // groups, max(k, _USUAL_SLOTS)))
    router = Router(one_of(score, "score", SCORES), *sizes)
    offsets = None if bias is None else Input(bias, "bias").with_shape(experts).without_gradient().tensor
    renormalize, scale = flag(renormalize, "renormalize"), finite_number(scale, "scale")
    weights, ids = given.empty((tokens, k), float32), given.empty((tokens, k), int32)
    route_program(given.tensor, offsets, weights, ids, groups, top_groups, renormalize, scale, router)
    return given.result(weights), given.result(ids)


def moe_sort(
    topk_weights: Any,
    topk_ids: Any,
    experts: int,
    *,
    block_size: int = 32,
    expert_mask: Any = None,
    live_tokens: Any = None,
) -> tuple[Any, Any, Any, Any]:
    """Sorts the router's choices by expert, into blocks of one expert each, as AITER's `moe_sorting` does.

    Returns the entries, `(slot << 24) | token`; their weights; each block's local expert; and two counts: of
    the entries in the blocks in use, and of the live tokens. Padding is `(k << 24) | T`, of weight 0.
    """
    weights, ids = read_choices(topk_weights, topk_ids)
    tokens, slots = ids.shape
    whole_number(tokens, "the number of tokens in topk_ids", 0, (1 << TOKEN_BITS) - 1)
    experts = whole_number(experts, "experts", 1, MAX_EXPERTS)
    block_size = whole_number(block_size, "block_size", 1, MAX_BLOCK_SIZE)
    mask, live = read_mask(expert_mask, experts), read_live_tokens(live_tokens)
    # Each expert is padded by less than a block. With k <= experts this is AITER's capacity.
    capacity = max(0, tokens * slots + experts * block_size - min(slots, experts))
    whole_number(capacity, "the number of entries, padding included,", 0, 2**31 - 1)
    results = [
        ids.empty((capacity,), int32),
        ids.empty((capacity,), float32),
        ids.empty((-(-capacity // block_size),), int32),
        ids.empty((2,), int32),
    ]
    sort_program(weights.tensor, ids.tensor, experts, mask, live, block_size, *results)
    entries, sorted_weights, block_experts, totals = map(ids.result, results)
    return entries, sorted_weights, block_experts, totals
