"""MoE gating, as one kernel for every target: score the experts, keep the best groups, and take the top k."""

import math
from collections.abc import Callable
from typing import NamedTuple

import terrazzo as tz
from terrazzo.ops.rowwise.rows import my_share, workgroups_for

_REJECTED, _HIGHEST = -(2**31), 2**31 - 1
# On a CPU, a workgroup looks at about this many scores.
_WORKGROUP_SCORES = 1 << 14
_THREAD_SCORES = 16


@tz.function
def _softmax(logits: tz.Tile, row: tz.Tile) -> tz.Tile:
    largest = tz.max(row)
    return tz.exp(logits - largest) / tz.sum(tz.exp(row - largest))


@tz.function
def _sigmoid(logits: tz.Tile, row: tz.Tile) -> tz.Tile:
    return tz.sigmoid(logits)


@tz.function
def _sqrt_softplus(logits: tz.Tile, row: tz.Tile) -> tz.Tile:
    small = tz.exp(-abs(logits))
    rounded = 1 + small
    # Kahan's log(1 + small): the quotient makes up for what the sum lost.
    log = tz.where(rounded == 1, small, tz.log(rounded) * (small / (rounded - 1)))
    return tz.sqrt(tz.maximum(logits, 0.0) + log)


@tz.function
def _identity(logits: tz.Tile, row: tz.Tile) -> tz.Tile:
    return logits


# Each scores some of a token's logits, given its whole row. All are monotonic.
SCORES = {"softmax": _softmax, "sigmoid": _sigmoid, "sqrtsoftplus": _sqrt_softplus, "identity": _identity}


class Router(NamedTuple):
    """The router's compile-time options. The sizes are rounded up to powers of two."""

    score: Callable[[tz.Tile, tz.Tile], tz.Tile]
    groups: int
    group_size: int
    slots: int


@tz.function
def _threads(router: Router) -> int:
    """One wave, whose reductions need no barrier, unless its registers would not hold a token's scores."""
    return max(tz.target().wave_size, min(router.groups * router.group_size // _THREAD_SCORES, 256))


@tz.function
def _sort_keys(values: tz.Tile) -> tz.Tile:
    """Map floats to int32 keys of the same order, above _REJECTED. NaN is highest, so that it shows."""
    bits = (values + 0.0).bitcast(tz.int32)
    return tz.where(tz.isnan(values), _HIGHEST, tz.where(bits < 0, bits ^ _HIGHEST, bits))


@tz.function
def _top2_sum(values: tz.Tile) -> tz.Tile:
    best, columns = tz.max(values, 1), tz.span(0, values.shape[1]).to(tz.int32)[None, :]
    argmax = tz.min(tz.where(values == best[:, None], columns, _HIGHEST), 1)
    return best + tz.max(tz.where(columns == argmax[:, None], -math.inf, values), 1)


@tz.function
def _top_k_mask(keys: tz.Tile, count: int) -> tz.Tile:
    """Mark the `count` largest keys. Ties go to the lower index."""
    ids = tz.span(0, keys.shape[0]).to(tz.int32)
    ours, others = keys[:, None], keys[None, :]
    is_beaten = (others > ours) | ((others == ours) & (ids[None, :] < ids[:, None]))
    return tz.sum(is_beaten.to(tz.int32), 1) < count


@tz.function
def _candidates(
    logits: tz.Tensor, bias: tz.Tensor | None, groups: int, top_groups: int, router: Router
) -> tuple[tz.Tile, tz.Tile, tz.Tile]:
    """One token's logits, expert ids and sort keys, as [group, member]. Dropped groups are _REJECTED."""
    size, shape = logits.shape[0] // groups, (router.groups, router.group_size)
    group, member = tz.span(0, shape[0]).to(tz.int32), tz.span(0, shape[1]).to(tz.int32)
    exists = (group[:, None] < groups) & (member[None, :] < size)
    experts = tz.where(exists, group[:, None] * size.to(tz.int32) + member[None, :], -1)
    index = tz.span(0, shape[1]) if router.groups == 1 else experts.reshape(shape[0] * shape[1])
    row = tz.where(exists, logits[index].to(tz.float32).reshape(*shape), -math.inf)
    # Without a bias the logits themselves decide: they still differ where their scores have saturated.
    choice = row
    if bias is not None:
        choice = tz.where(exists, router.score(row, row) + bias[index].reshape(*shape), -math.inf)
    if router.groups > 1:
        group_scores = tz.max(choice, 1) if bias is None or shape[1] == 1 else _top2_sum(choice)
        is_kept = _top_k_mask(tz.where(group < groups, _sort_keys(group_scores), _REJECTED), top_groups)
        exists = exists & is_kept[:, None]
    return row, experts, tz.where(exists, _sort_keys(choice), _REJECTED)


@tz.function
def _weigh(logits: tz.Tensor, row: tz.Tile, chosen: tz.Tile, renormalize: bool, router: Router) -> tz.Tile:
    """The scores of one token's chosen experts, and 0 for id -1. `row` holds all its logits."""
    scores = tz.where(chosen >= 0, router.score(logits[chosen].to(tz.float32), row), 0.0)
    total = tz.sum(scores)
    return scores / tz.where(renormalize & (total != 0), total, 1.0)


@tz.kernel
def _route_kernel(
    logits: tz.Tensor,
    bias: tz.Tensor | None,
    weights: tz.Tensor,
    ids: tz.Tensor,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
    block_m: int,
    router: tz.Const[Router],
    threads: tz.Const[int],
) -> None:
    tz.set_workgroup(threads)
    first, slots = tz.program_id(0) * block_m, tz.span(0, router.slots)
    for token in range(first, min(first + block_m, logits.shape[0])):
        row, experts, keys = _candidates(logits[token], bias, groups, top_groups, router)
        chosen = tz.full(router.slots, -1, tz.int32)
        for slot in range(ids.shape[1]):
            best = tz.min(tz.where(keys == tz.max(keys), experts, _HIGHEST))
            keys, chosen = tz.where(experts == best, _REJECTED, keys), tz.where(slots == slot, best, chosen)
        weights[token, slots] = _weigh(logits[token], row, chosen, renormalize, router) * scale
        ids[token, slots] = chosen


@tz.program
def moe_route_program(
    logits: tz.Tensor,
    bias: tz.Tensor | None,
    weights: tz.Tensor,
    ids: tz.Tensor,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
    router: tz.Const[Router],
) -> None:
    tokens, experts = logits.shape
    block_m = 1 if tz.target().is_gpu else tz.cdiv(_WORKGROUP_SCORES, experts * (ids.shape[1] + 1))
    _route_kernel[tz.cdiv(tokens, block_m)](
        logits, bias, weights, ids, groups, top_groups, renormalize, scale, block_m, router, _threads(router)
    )


@tz.kernel
def _hash_route_kernel(
    logits: tz.Tensor,
    table: tz.Tensor,
    token_ids: tz.Tensor,
    weights: tz.Tensor,
    ids: tz.Tensor,
    renormalize: bool,
    scale: float,
    router: tz.Const[Router],
    threads: tz.Const[int],
) -> None:
    tz.set_workgroup(threads)
    (first, last), experts, slots = my_share(logits.shape[0]), logits.shape[1], tz.span(0, router.slots)
    for token in range(first, last):
        listed = table[token_ids[token]]
        for slot in range(listed.shape[0]):
            expert = listed[slot]
            tz.require(
                0 <= expert < experts, f"the routing table holds {expert}; there are {experts} experts"
            )
        row = logits[token].load(tz.span(0, router.group_size), -math.inf).to(tz.float32)
        chosen = listed.load(slots, -1).to(tz.int32)
        weights[token, slots] = _weigh(logits[token], row, chosen, renormalize, router) * scale
        ids[token, slots] = chosen


@tz.program
def hash_route_program(
    logits: tz.Tensor,
    table: tz.Tensor,
    token_ids: tz.Tensor,
    weights: tz.Tensor,
    ids: tz.Tensor,
    renormalize: bool,
    scale: float,
    router: tz.Const[Router],
) -> None:
    workgroups = workgroups_for(logits.shape[0], logits.shape[0] * logits.shape[1])
    _hash_route_kernel[workgroups](
        logits, table, token_ids, weights, ids, renormalize, scale, router, _threads(router)
    )
