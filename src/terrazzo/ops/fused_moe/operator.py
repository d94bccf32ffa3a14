"""The mixture-of-experts operators: `moe`, and `moe_route` and `moe_sort`, which decide where tokens go."""

from math import inf
from typing import Any

import terrazzo as tz
from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import bool_, float32, int32
from terrazzo.host.operands import Operand, surely
from terrazzo.host.provider import current_target
from terrazzo.ops.checks import (
    INDICES,
    DTypeLike,
    check_optional,
    finite_number,
    flag,
    one_element,
    one_of,
    whole_number,
)
from terrazzo.ops.fused_moe.operands import ACTIVATIONS, Activation, Variant
from terrazzo.ops.fused_moe.program import moe_program, static_moe_program
from terrazzo.ops.fused_moe.routing import SCORES, Router, hash_route_program, moe_route_program
from terrazzo.ops.fused_moe.sorting import TOKEN_BITS, moe_sort_program
from terrazzo.ops.gemm.operator import (
    PRECISIONS,
    check_activations,
    check_weights,
    precision_for,
    product_dtype,
    warn_of_slow_weights,
)
from terrazzo.ops.quantized_tensor import QuantizedOperand

MAX_EXPERTS, MAX_TOP_K, MAX_GROUPS, MAX_BLOCK_SIZE = 4096, 127, 64, 4096
# Models differ in k, and all up to this share a routing kernel.
_USUAL_TOP_K = 8
_SITUV2_SOFTCAPS = 4.0, 25.0
# Every GPU tile's N divides this.
_TILE_ALIGNMENT = 128


@tz.operator
def moe(
    x: Operand | QuantizedOperand,
    w1: Operand | QuantizedOperand,
    w2: Operand | QuantizedOperand,
    topk_weights: Operand,
    topk_ids: Operand,
    *,
    expert_mask: Operand | None = None,
    live_tokens: Operand | None = None,
    bias1: Operand | None = None,
    bias2: Operand | None = None,
    activation: str = "silu",
    limit: float | None = None,
    softcaps: tuple[float, float] | None = None,
    quantize_activations: str | Scheme | None = None,
    weigh_first: bool = False,
    out_dtype: DTypeLike | None = None,
    precision: str = "exact",
    hidden_scale: Operand | None = None,
) -> Operand:
    """A fused mixture of experts: for each token, the weighted sum of its k experts' results.

    Each of x, w1 and w2 is a float32, bfloat16 or float16 tensor, or a `QuantizedTensor`. There is no
    gradient.

    Args:
        x: The tokens, [T, D].
        w1: The gate and up projections, [E, 2I, D] with the gate's rows first; or [E, I, D] without a gate.
        w2: The down projections, [E, D, I].
        topk_weights: The router's weights, [T, k], in a float type.
        topk_ids: The router's experts, [T, k], in int32 or int64. A negative id adds nothing.
        expert_mask: For expert parallelism, a bool or an integer for each id: whether that expert is here.
            w1 and w2 hold those that are, in order. The others add nothing.
        live_tokens: A tensor of one integer. The tokens from that count on add nothing.
        bias1: The bias of w1, [E, 2I] or [E, I].
        bias2: The bias of w2, [E, D].
        activation: "silu", "gelu", "gelu_tanh", "relu2", "swiglu" (that of gpt-oss) or "situv2".
        limit: Before the activation, the gate is clamped to at most this, and the up projection to ±limit.
        softcaps: For "situv2", the soft caps of the gate and of the up projection; by default (4, 25).
        quantize_activations: A scheme in which to quantise the inputs of both GEMMs.
        weigh_first: Whether the router's weights multiply the first GEMM's results, and not the second's.
        out_dtype: The result's dtype; by default x's, or bfloat16 if x is quantised.
        precision: As in `linear`, for both GEMMs. On a CPU, "fast" is exact.
        hidden_scale: With `quantize_activations="fp8-tensor"`, a static scale for the second GEMM's input:
            float32 [1, 1].

    Returns:
        A new tensor [T, D], of x's library and on its device.
    """
    x, w1, w2 = check_activations(x), check_weights(w1), check_weights(w2)
    _check_layers(x, w1, w2)
    (T, D), (E, _, width) = x.shape, w2.shape
    check_top_k(topk_weights, topk_ids, T)
    _check_mask(expert_mask, "experts")
    check_optional(bias1, E, w1.rows)
    check_optional(bias2, E, D)
    scheme, is_gated = _activation_scheme(quantize_activations, (D, width)), surely(w1.rows != width)
    is_gpu = current_target(x.data.device).is_gpu
    is_skewed = is_gated and not surely(width % _TILE_ALIGNMENT == 0) and is_gpu
    if one_of(precision, "precision", PRECISIONS) == "fast" and not is_gpu:
        precision = "exact"
    precision = precision if precision in [precision_for(each, precision) for each in (w1, w2)] else "exact"
    function = _activation(activation, is_gated, limit, softcaps)
    variant = Variant(function, flag(weigh_first, "weigh_first"), not is_skewed, precision)
    out, live = x.empty((T, D), product_dtype(x, out_dtype)), one_element(live_tokens, INDICES)
    warn_of_slow_weights(w1)
    warn_of_slow_weights(w2)
    operands = x, w1, w2, topk_weights, topk_ids, expert_mask, live, bias1, bias2
    if hidden_scale is None:
        moe_program(*operands, out, scheme, variant)
    elif scheme is not None and scheme.block == (None, None):
        static_moe_program(operands, hidden_scale.check(1, 1, dtypes=(float32,)), out, scheme, variant)
    else:
        raise ValueError(f"hidden_scale is given, so quantize_activations should be fp8-tensor, not {scheme}")
    return out


@tz.operator
def moe_route(
    logits: Operand,
    k: int,
    *,
    score: str = "softmax",
    bias: Operand | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Operand, Operand]:
    """Choose k experts for each token, by their score plus `bias`. Ties go to the lower id.

    Args:
        logits: The router's logits, [T, E], in float32, bfloat16 or float16.
        k: How many experts to choose.
        score: The function from logits to scores: "softmax", "sigmoid", "sqrtsoftplus" or "identity".
        bias: [E], added to the scores for choosing, but not to the weights.
        groups: The number of equal runs that the experts are in. A group is as good as its best expert or,
            with a bias, as its best two together.
        top_groups: How many of the best groups compete; by default all.
        renormalize: Whether to divide the chosen scores by their sum.
        scale: A factor of the weights, applied last.

    Returns:
        The float32 weights and the int32 ids, both [T, k], with the best expert first.
    """
    T, E = logits.check("T", "E").shape
    whole_number(E, "the number of experts in logits", 1, MAX_EXPERTS)
    groups = whole_number(groups, "groups", 1, MAX_GROUPS)
    if E % groups:
        raise ValueError(f"groups is {groups}; it should divide the number of experts, {E}")
    top_groups = groups if top_groups is None else whole_number(top_groups, "top_groups", 1, groups)
    k = whole_number(k, "k", 1, min(MAX_TOP_K, E // groups * top_groups))
    one_of(score, "score", SCORES)
    check_optional(bias, E)
    renormalize, scale = flag(renormalize, "renormalize"), finite_number(scale, "scale")
    weights, ids = logits.empty((T, k), float32), logits.empty((T, k), int32)
    if not logits.is_fake:  # rounding a symbolic size would specialise the graph on it
        groups, top_groups = (1, 1) if top_groups == groups else (groups, top_groups)
        router = _router(score, E, groups, k)
        moe_route_program(logits, bias, weights, ids, groups, top_groups, renormalize, scale, router)
    return weights, ids


@tz.operator
def hash_route(
    logits: Operand,
    table: Operand,
    token_ids: Operand,
    *,
    score: str,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Operand, Operand]:
    """`moe_route`, where a token's experts are its row of `table`, [vocabulary, k]."""
    (T, E), (_, k) = logits.check("T", "E").shape, table.check("vocabulary", "k", dtypes=INDICES).shape
    whole_number(E, "the number of experts in logits", 1, MAX_EXPERTS)
    whole_number(k, "the number of slots in table", 1, MAX_TOP_K)
    token_ids.check(T, dtypes=INDICES)
    router, scale = _router(one_of(score, "score", SCORES), E, 1, k), finite_number(scale, "scale")
    weights, ids = logits.empty((T, k), float32), logits.empty((T, k), int32)
    hash_route_program(
        logits, table, token_ids, weights, ids, flag(renormalize, "renormalize"), scale, router
    )
    return weights, ids


def _router(score: str, experts: int, groups: int, k: int) -> Router:
    sizes = groups, experts // groups, max(k, _USUAL_TOP_K)
    return Router(SCORES[score], *(1 << (each - 1).bit_length() for each in sizes))


@tz.operator
def moe_sort(
    topk_weights: Operand,
    topk_ids: Operand,
    experts: int,
    *,
    block_size: int = 32,
    expert_mask: Operand | None = None,
    live_tokens: Operand | None = None,
) -> tuple[Operand, Operand, Operand, Operand]:
    """Sort the router's choices by expert, into blocks of one expert each, as AITER's `moe_sorting` does.

    Args:
        topk_weights: The router's weights, [T, k], in a float type.
        topk_ids: The router's experts, [T, k], in int32 or int64. A negative id is left out.
        experts: The number of experts.
        block_size: The multiple to which each expert's entries are padded.
        expert_mask: A bool or an integer for each expert, [experts]: whether it is here.
        live_tokens: A tensor of one integer. The tokens from that count on are left out.

    Returns:
        The int32 entries, each `(slot << 24) | token`, where padding is `(k << 24) | T`; their float32
        weights, where padding is 0; each block's local expert; and two counts, [2]: of the entries in the
        blocks in use, and of the live tokens.
    """
    T, k = check_top_k(topk_weights, topk_ids, "T")
    whole_number(T, "the number of tokens in topk_ids", 0, (1 << TOKEN_BITS) - 1)
    experts = whole_number(experts, "experts", 1, MAX_EXPERTS)
    block_size = whole_number(block_size, "block_size", 1, MAX_BLOCK_SIZE)
    _check_mask(expert_mask, experts)
    live = one_element(live_tokens, INDICES)
    # Each expert is padded by less than a block. With k <= experts this is AITER's capacity.
    capacity = T * k + experts * block_size - min(k, experts)
    whole_number(capacity, "the number of entries, padding included,", 0, 2**31 - 1)
    results = (
        topk_ids.empty((capacity,), int32),
        topk_ids.empty((capacity,), float32),
        topk_ids.empty(((capacity + block_size - 1) // block_size,), int32),
        topk_ids.empty((2,), int32),
    )
    moe_sort_program(topk_weights, topk_ids, experts, expert_mask, live, block_size, *results)
    return results


def check_top_k(topk_weights: Operand, topk_ids: Operand, tokens: int | str) -> tuple[int, ...]:
    """Check the router's weights and ids, and return their shape."""
    shape = topk_ids.check(tokens, "k", dtypes=INDICES).shape
    whole_number(shape[1], "the number of slots in topk_ids", 0, MAX_TOP_K)
    return topk_weights.check(*shape).shape


def _check_mask(expert_mask: Operand | None, experts: int | str) -> None:
    if expert_mask is not None:
        (length,) = expert_mask.check(experts, dtypes=(bool_, *INDICES)).shape
        whole_number(length, "the length of expert_mask", 1, MAX_EXPERTS)


def _check_layers(x: QuantizedOperand, w1: QuantizedOperand, w2: QuantizedOperand) -> None:
    if len(x.shape) != 2:
        raise ValueError(f"x has shape {x.shape}; it should be [T, D]")
    if x.scheme is not None:
        _check_by_token(x.scheme, "the scheme of x")
        if x.extra is not None and x.scheme.extra == "offset":
            raise ValueError("x has offsets; it should be quantised without them")
        if x.extra is not None and surely(x.extra.shape[0] > 1):
            raise ValueError("x has a tensor scale for each row; it should have one for all")
    D = x.columns
    if len(w2.shape) != 3 or surely(w2.rows != D) or surely(w2.columns == 0):
        raise ValueError(f"w2 has shape {w2.shape}; it should be [E, {D}, I], where I is not 0")
    E, _, width = w2.shape
    whole_number(E, "the number of experts in w2", 1, MAX_EXPERTS)
    if not w1.data.is_fake and w1.shape not in ((E, 2 * width, D), (E, width, D)):
        raise ValueError(
            f"w1 has shape {w1.shape}; beside w2 of shape {w2.shape} it should be "
            f"{(E, 2 * width, D)}, or {(E, width, D)} without a gate"
        )


def _check_by_token(scheme: Scheme, name: str) -> None:
    if scheme.block[0] != 1 and scheme.block != (None, None):
        raise ValueError(f"{name} is {scheme}; its blocks should lie within a token, or cover all the tokens")


def _activation_scheme(given: str | Scheme | None, sizes: tuple[int, int]) -> Scheme | None:
    if given is None:
        return None
    scheme = get_scheme(given)
    _check_by_token(scheme, "quantize_activations")
    if scheme.extra == "tensor_scale":
        raise ValueError(f"quantize_activations is {scheme}; it should have no second level of scales")
    if any(surely(size % scheme.codes_per_byte != 0) for size in sizes):
        raise ValueError(f"D and I are {sizes}; for activations in {scheme} they should be even")
    return scheme


def _positive(value: Any, name: str, most: float = float32.max) -> float:
    if finite_number(value, name, most=most) < 2.0**-126:
        raise ValueError(f"{name} is {value}; it should be positive, in float32")
    return float(value)


def _activation(name: str, is_gated: bool, limit: float | None, softcaps: Any) -> Activation:
    if one_of(name, "activation", ACTIVATIONS) == "situv2":
        softcaps = _SITUV2_SOFTCAPS if softcaps is None else softcaps
        if not isinstance(softcaps, tuple | list) or len(softcaps) != 2:
            raise TypeError(f"softcaps is {softcaps!r:.80}; it should be a pair of numbers")
        softcaps = _positive(softcaps[0], "softcaps[0]"), _positive(softcaps[1], "softcaps[1]")
    elif softcaps is not None:
        raise ValueError(f"softcaps is {softcaps!r:.80}; it should be None unless activation is 'situv2'")
    limit = None if limit is None else _positive(limit, "limit", inf)
    return Activation(ACTIVATIONS[name], is_gated, limit, softcaps)
