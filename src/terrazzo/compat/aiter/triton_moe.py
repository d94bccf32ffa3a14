"""The MoE of `aiter.ops.triton`: a router that sorts tokens by expert, and a grouped GEMM for each layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import FP8, adapter, check_axes, one_of, refusal, reshape_to
from terrazzo.compat.aiter.layouts import moe_scale_order
from terrazzo.compat.aiter.quantizers import mxfp4_quant, quantize_matrix
from terrazzo.compat.operands import divided, operand, weighted
from terrazzo.compat.shuffles import Shuffle
from terrazzo.compat.weights import converted, from_shuffled, unshuffled
from terrazzo.ops.fused_moe.operator import hash_route
from terrazzo.ops.rowwise.activations import gated_activation

_SCORES = ("sqrtsoftplus", "sigmoid")
_SWIZZLES = {"swizzle_mx_scale": (None, "CDNA4_SCALE", "GFX1250_SCALE")}
_HINTS = "unpadded_N unpadded_K"
_TOKEN_BITS = 24
_BF16 = torch.bfloat16


@dataclass
class RoutingData:
    """`gate_scal` has the router's weights in sorted order, and `expt_hist` each expert's count of rows.

    `topk_ids` has each token's experts, in the order of their slots.
    """

    block_m: int
    gate_scal: Tensor
    expt_hist: Tensor
    n_expts_tot: int
    n_expts_act: int
    expt_data: Any = None
    topk_ids: Tensor | None = None


# The data, each sorted row's `token * k + slot`, and the inverse of that permutation.
Routing = tuple[RoutingData, Tensor, Tensor]


def _sorted(weights: Tensor, ids: Tensor, logits: Tensor, block_m: int) -> Routing:
    (T, k), experts = ids.shape, logits.shape[1]
    entries, gates, owners, _ = (each[: T * k] for each in ops.moe_sort(weights, ids, experts, block_size=1))
    gather = entries % (1 << _TOKEN_BITS) * k + (entries >> _TOKEN_BITS)
    numbers = torch.arange(max(T * k, experts + 1), dtype=torch.int32, device=ids.device)
    scatter = torch.empty_like(gather).index_put_((gather,), numbers[: T * k])
    counts = torch.searchsorted(owners, numbers[: experts + 1], out_int32=True).diff()
    return RoutingData(block_m, gates.to(logits.dtype), counts, experts, k, None, ids), gather, scatter


@adapter(refuses="expert_group", allows={"score_mode": (None, *_SCORES)})
def routing(
    logits: Tensor,
    n_expts_act: int,
    *,
    score_mode: str | None = None,
    sm_first: bool = False,
    bias: Tensor | None = None,
    renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    use_grouped_topk: bool = False,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    expert_group: Tensor | None = None,
) -> Routing:
    """Without a `score_mode` it is softmax, of all logits or of the chosen, and as in AITER takes no more."""
    options: Any = {"renormalize": not sm_first}
    if score_mode is not None:
        options = {
            "score": score_mode,
            "bias": bias,
            "renormalize": bool(renorm),
            "scale": routed_scaling_factor,
        }
        if use_grouped_topk:
            options |= {"groups": num_expert_group, "top_groups": topk_group}
    weights, ids = ops.moe_route(logits, n_expts_act, **options)
    ids, slots = ids.sort(1)  # AITER numbers a token's slots by expert
    rows = max(ids.numel() // logits.shape[1], 1)
    return _sorted(weights.gather(1, slots), ids, logits, min(max(1 << (rows - 1).bit_length(), 16), 128))


@adapter(allows={"score_mode": _SCORES})
def routing_from_hash(
    router_logits: Tensor,
    tid2eid: Tensor,
    input_ids: Tensor,
    n_expts_act: int,
    block_m: int,
    *,
    score_mode: str = "sqrtsoftplus",
    renorm: bool = True,
    routed_scaling_factor: float = 1.0,
) -> Routing:
    one_of(n_expts_act, "n_expts_act", check_axes(tid2eid, "tid2eid", "vocabulary", "k")[1:])
    weights, ids = hash_route(
        router_logits,
        tid2eid,
        input_ids,
        score=score_mode,
        renormalize=bool(renorm),
        scale=routed_scaling_factor,
    )
    return _sorted(weights, ids, router_logits, block_m)


def _convert(codes: Tensor, scale: Tensor, scheme: str, order: Shuffle | None, is_shuffled: bool) -> Any:
    if order is not None:
        scale = order.undo(
            reshape_to(scale.flatten(1), "w_scales", *codes.shape[:2], scale.shape[2] // 32), "w_scales"
        )
    if is_shuffled:
        return from_shuffled(codes, scale, scheme, "w")
    return operand(unshuffled(codes, "w"), scale, scheme, "w_scales").packed()


def _weights(
    w: Tensor, scale: Tensor, scheme: str, swizzle: str | None, width: int, is_shuffled: bool
) -> Any:
    """Wrap weights [E, K, N] and their MX scales. `width` is what this GEMM's GFX1250_SCALE has."""
    E, K, N = check_axes(w, "w", "E", "K", "N")
    check_axes(scale, "w_scales", "E", "K / 32", "N")
    codes = reshape_to(w.mT.flatten(1), "w", E, N * 16, K // 16) if is_shuffled else w.mT
    order = None if swizzle is None else moe_scale_order(swizzle, width)
    marked = getattr(scale.untyped_storage(), "swizzle", order)
    if (marked is None) != (order is None) or (swizzle == "CDNA4_SCALE" and marked != order):
        raise refusal("swizzle_mx_scale", swizzle, "the layout that shuffle_scale_moe gave w_scales")
    if order is None and not is_shuffled:
        return operand(unshuffled(codes, "w"), scale.mT, scheme, "w_scales")
    return converted(_convert, codes, scale.mT, scheme, marked, is_shuffled)


def _activations(x: Tensor, scales: Tensor | None, static: Tensor | None, scheme: str, picks: Any) -> Any:
    """Gather x's rows, and wrap them with their MX scales or their one static scale."""

    def gathered(rows: Tensor) -> Tensor:
        return rows if picks is None else rows.view(torch.uint8).index_select(0, picks).view(rows.dtype)

    check_axes(x, "x", "M", "K")
    if x.itemsize > 1:
        one_of(scales, "x_scales, for floats,", [None])
        one_of(static, "x_static_scale, for floats,", [None])
        return gathered(x)
    if scales is not None:
        one_of(static, "x_static_scale, beside x_scales,", [None])
        return operand(gathered(x), gathered(scales.contiguous()), scheme, "x_scales")
    factor = x.new_ones(1, dtype=torch.float32) if static is None else static
    return operand(gathered(x), factor, "fp8-tensor", "x_static_scale")


def _local_rows(counts: Tensor, expert_map: Tensor, rows: int, experts: int) -> tuple[Tensor, ...]:
    """Regroup rows, sorted by global expert, for the local experts. Other ranks' rows go last.

    Returns the new order, the groups' sizes, and each row's new place, which is -1 for another rank's.
    """
    one_of(len(expert_map), "the length of expert_map", [len(counts)])
    torch._assert_async((expert_map < experts).all(), f"expert_map should name only w's {experts} experts")
    numbers = torch.arange(max(rows, experts + 1), device=counts.device)
    owners = expert_map.long()[torch.searchsorted(counts.cumsum(0), numbers[:rows], right=True)]
    ordered, order = owners.masked_fill(owners < 0, experts).sort(stable=True)
    places = torch.empty_like(order).index_put_((order,), numbers[:rows]).masked_fill_(owners < 0, -1)
    return order, torch.searchsorted(ordered, numbers[: experts + 1], out_int32=True).diff(), places


def _gemm(
    x: tuple[Tensor, Tensor | None, Tensor | None, str],
    w: Any,
    bias: Tensor | None,
    route: tuple[RoutingData | None, Tensor | None, Tensor | None, Tensor | None],
    gate: tuple[bool, float, float | None, bool],
    dtype: torch.dtype,
    out_scale: Tensor | None = None,
    gate_valid: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """Gather, multiply by each row's expert, apply any SwiGLU and weights, and sum each token's rows.

    The sums leave out the slots for which `gate_valid` is 0. Experts that `expert_map` gives -1 yield zeros.
    """
    (data, gather, scatter, gammas), (is_gated, alpha, limit, has_residual) = route, gate
    if data is None:
        raise refusal("routing_data", None, "what `routing` returned")
    k, counts, places = data.n_expts_act, data.expt_hist, None
    picks = None if gather is None else gather.long() // k
    if expert_map is not None:
        order, counts, places = _local_rows(
            counts, expert_map, len(x[0] if picks is None else picks), w.shape[0]
        )
        picks = order if picks is None else picks[order]
    y: Tensor = ops.grouped_linear(_activations(*x, picks), w, counts, bias, torch.float32)
    y = y if places is None else ops.gather_scale(y, places)
    if is_gated:
        y = gated_activation(y[:, ::2], y[:, 1::2], "silu", limit, alpha=alpha, offset=float(has_residual))
    if gammas is not None:
        y = weighted(y, gammas.float(), torch.float32)
    if scatter is not None:
        if gate_valid is not None:
            scatter = scatter.long().masked_fill(reshape_to(gate_valid, "gate_valid", len(scatter)) == 0, -1)
        pairs, y = ops.gather_scale(y, scatter.long()), y.new_zeros(len(scatter) // k, y.shape[1])
        ops.scatter_add(y, pairs, torch.arange(len(scatter), device=y.device) // k)
    if out_scale is None:
        return y.to(
            one_of(dtype, "out_dtype, without quant_static_scale,", (_BF16, torch.float16, torch.float32))
        )
    return divided(y, out_scale, "quant_static_scale", dtype)


@adapter(refuses="residual", allows=_SWIZZLES, scheduling=f"{_HINTS} backend")
def moe_gemm_a8w4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor | None,
    w_scales: Tensor,
    x_static_scale: Tensor | None = None,
    quant_static_scale: Tensor | None = None,
    bias: Tensor | None = None,
    routing_data: RoutingData | None = None,
    gather_indx: Tensor | None = None,
    scatter_indx: Tensor | None = None,
    gammas: Tensor | None = None,
    swizzle_mx_scale: str | None = None,
    out_dtype: torch.dtype = _BF16,
    apply_swiglu: bool = False,
    alpha: float = 1.0,
    limit: float | None = 1.0,
    swiglu_add_residual: bool = True,
    preshuffled: bool = False,
    unpadded_N: int | None = None,
    unpadded_K: int | None = None,
    out_mx_quant: bool = False,
    residual: Tensor | None = None,
    backend: str | None = None,
    gate_valid: Tensor | None = None,
) -> Any:
    """w is [E, K / 2, N] with K contiguous. SwiGLU's gates are the even columns."""
    weights = _weights(w, w_scales, "mxfp4", swizzle_mx_scale, 4, preshuffled)
    route, gate = (
        (routing_data, gather_indx, scatter_indx, gammas),
        (apply_swiglu, alpha, limit, swiglu_add_residual),
    )
    dtype = torch.float32 if out_mx_quant else out_dtype
    y = _gemm(
        (x, x_scales, x_static_scale, "mxfp8"),
        weights,
        bias,
        route,
        gate,
        dtype,
        quant_static_scale,
        gate_valid,
    )
    if not out_mx_quant:
        return y
    codes, scales = quantize_matrix(y, FP8[0], 32, is_mx=True)
    return codes, scales.view(torch.uint8)


@adapter(refuses="quant_static_scale", allows=_SWIZZLES, scheduling=f"{_HINTS} backend")
def moe_gemm_a16w4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor | None,
    w_scales: Tensor,
    x_static_scale: Tensor | None = None,
    quant_static_scale: Tensor | None = None,
    bias: Tensor | None = None,
    routing_data: RoutingData | None = None,
    gather_indx: Tensor | None = None,
    scatter_indx: Tensor | None = None,
    gammas: Tensor | None = None,
    swizzle_mx_scale: str | None = None,
    out_dtype: torch.dtype = _BF16,
    apply_swiglu: bool = False,
    alpha: float = 1.0,
    limit: float | None = 1.0,
    swiglu_add_residual: bool = True,
    unpadded_N: int | None = None,
    unpadded_K: int | None = None,
    backend: str | None = None,
    expert_map: Tensor | None = None,
    gate_valid: Tensor | None = None,
) -> Tensor:
    weights = _weights(w, w_scales, "mxfp4", swizzle_mx_scale, 8, False)
    route, gate = (
        (routing_data, gather_indx, scatter_indx, gammas),
        (apply_swiglu, alpha, limit, swiglu_add_residual),
    )
    return _gemm(
        (x, x_scales, x_static_scale, "mxfp8"),
        weights,
        bias,
        route,
        gate,
        out_dtype,
        None,
        gate_valid,
        expert_map,
    )


@adapter(allows={"swizzle_mx_scale": (None, "CDNA4_SCALE")}, scheduling=_HINTS)
def moe_gemm_a8w8(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor | None,
    w_scales: Tensor | None,
    x_static_scale: Tensor | None = None,
    w_static_scale: Tensor | None = None,
    quant_static_scale: Tensor | None = None,
    bias: Tensor | None = None,
    routing_data: RoutingData | None = None,
    gather_indx: Tensor | None = None,
    scatter_indx: Tensor | None = None,
    gammas: Tensor | None = None,
    swizzle_mx_scale: str | None = None,
    out_dtype: torch.dtype = _BF16,
    apply_swiglu: bool = False,
    alpha: float = 1.0,
    limit: float | None = 1.0,
    swiglu_add_residual: bool = True,
    unpadded_N: int | None = None,
    unpadded_K: int | None = None,
) -> Tensor:
    """The weights have either MX scales or one static scale."""
    if w_scales is not None and w_static_scale is None:
        weights = _weights(w, w_scales, "mxfp8", swizzle_mx_scale, 8, False)
    elif w_scales is None and w_static_scale is not None:
        scale = reshape_to(w_static_scale, "w_static_scale", 1, 1, 1).expand(len(w), 1, 1)
        weights = operand(unshuffled(w, "w").mT, scale, "fp8-tensor", "w_static_scale")
    else:
        raise ValueError("exactly one of w_scales and w_static_scale should be given")
    route, gate = (
        (routing_data, gather_indx, scatter_indx, gammas),
        (apply_swiglu, alpha, limit, swiglu_add_residual),
    )
    return _gemm(
        (x, x_scales, x_static_scale, "mxfp8"), weights, bias, route, gate, out_dtype, quant_static_scale
    )


@adapter(allows=_SWIZZLES, scheduling=f"{_HINTS} backend")
def moe_gemm_a4w4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    bias: Tensor | None = None,
    routing_data: RoutingData | None = None,
    gather_indx: Tensor | None = None,
    scatter_indx: Tensor | None = None,
    gammas: Tensor | None = None,
    swizzle_mx_scale: str | None = None,
    preshuffle_weights: bool = False,
    out_dtype: torch.dtype = _BF16,
    apply_swiglu: bool = False,
    alpha: float = 1.0,
    limit: float | None = 1.0,
    swiglu_add_residual: bool = True,
    unpadded_N: int | None = None,
    unpadded_K: int | None = None,
    backend: str | None = None,
    out_mx_quant: bool = False,
) -> Any:
    """With `out_mx_quant` the result is as `mxfp4_quant` gives it."""
    weights = _weights(w, w_scales, "mxfp4", swizzle_mx_scale, 4, preshuffle_weights)
    route, gate = (
        (routing_data, gather_indx, scatter_indx, gammas),
        (apply_swiglu, alpha, limit, swiglu_add_residual),
    )
    y = _gemm(
        (x, x_scales, None, "mxfp4"), weights, bias, route, gate, torch.float32 if out_mx_quant else out_dtype
    )
    return mxfp4_quant(y) if out_mx_quant else y
