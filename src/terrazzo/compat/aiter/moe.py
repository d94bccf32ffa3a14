"""AITER's fused MoE, its sorting, and its top-k routers."""

import warnings
from typing import Any

import torch
from torch import Tensor

from terrazzo import ops
from terrazzo.compat.adapters import FP8, adapter, check_axes, copy_out, one_of, refusal, reshape_to
from terrazzo.compat.aiter.enums import ActivationType, QuantType, look_up
from terrazzo.compat.aiter.layouts import SCALE_ROW_MULTIPLE
from terrazzo.compat.operands import FP4_PAIRS, operand, scale_of, unshuffled_scale
from terrazzo.compat.shuffles import GFX950_SCALES, WEIGHTS, gate_up_shuffle
from terrazzo.compat.weights import check_order, converted, from_shuffled, shuffle_flag
from terrazzo.ops.rowwise.pointwise import multiply_add

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FP4 = (FP4_PAIRS, torch.uint8)
# By quant_type, then by the dtype of the codes: the schemes of weights and of activations.
_SCHEMES: dict[QuantType, dict[torch.dtype, Any]] = {
    QuantType.No: dict.fromkeys(_FLOATS, (None, None)),
    QuantType.per_Tensor: dict.fromkeys(FP8, ("fp8-tensor", "fp8-tensor")),
    QuantType.per_Token: {**dict.fromkeys(FP8, ("fp8-row",) * 2), torch.int8: ("int8-row",) * 2},
    QuantType.per_1x32: {FP8[0]: ("mxfp8",) * 2, **dict.fromkeys(_FP4, ("mxfp4",) * 2)},
    QuantType.per_1x128: dict.fromkeys(FP8, ("fp8-block128", "fp8-group128")),
    QuantType.per_128x128: dict.fromkeys(FP8, ("fp8-block128", "fp8-group128")),
}
_ACTIVATIONS = {each: each.name.lower() for each in ActivationType if each is not ActivationType.No}
# By `quant_dtype_a`, which overrides AITER's choice beside per_1x32 weights.
_MX_ACTIVATIONS = {None: None, torch.bfloat16: None, torch.float16: None, FP8[0]: "mxfp8", FP4_PAIRS: "mxfp4"}
_SWIGLU_LIMIT, _SOFTCAPS = 7.0, (4.0, 25.0)


def _is_shuffled(codes: Tensor, name: str, scheme: str | None) -> bool:
    if (is_shuffled := shuffle_flag(codes)) is not None:
        return is_shuffled
    remedy = f"{name} does not say whether it is shuffled; set {name}.is_shuffled to True or False"
    if scheme == "mxfp4":  # AITER has kernels for both
        raise ValueError(remedy)
    warnings.warn(f"{remedy}. It is taken to be, as in AITER", stacklevel=5)
    return True


def _convert(
    codes: Tensor,
    scale: Tensor | None,
    scheme: str | None,
    name: str,
    is_shuffled: bool,
    is_interleaved: bool,
) -> Any:
    experts, rows, columns = codes.shape
    if scale is not None and scheme in ("mxfp4", "mxfp8"):
        groups = -(-columns // (16 if scheme == "mxfp4" else 32))
        # Only `is_guinterleave` leaves the rows unpadded.
        row_multiple = 1 if scale.numel() == experts * rows * (groups + -groups % 8) else SCALE_ROW_MULTIPLE
        scale = unshuffled_scale(scale, f"{name}_scale", experts * rows, groups, GFX950_SCALES, row_multiple)
        scale = scale.reshape(experts, rows, groups)
        scale = gate_up_shuffle(rows, groups).undo(scale, f"{name}_scale") if is_interleaved else scale
    if scale is None or scheme is None:
        return WEIGHTS.undo(codes, name)
    scale = scale_of(codes, scale, scheme, f"{name}_scale")
    if is_interleaved:
        codes = gate_up_shuffle(rows, columns).undo(WEIGHTS.undo(codes, name), name)
    elif is_shuffled:
        return from_shuffled(codes, scale, scheme, name)
    return ops.QuantizedTensor(codes, scale, scheme).packed()


def _weights(codes: Tensor, scale: Tensor | None, scheme: str | None, name: str, is_interleaved: bool) -> Any:
    check_axes(codes, name, "E", "N", "K")
    if (scale is None) != (scheme is None):
        raise refusal(
            f"{name}_scale", scale, "a tensor, for this quant_type" if scheme else "None, with QuantType.No"
        )
    is_shuffled, is_mx = _is_shuffled(codes, name, scheme), scheme in ("mxfp4", "mxfp8")
    if is_interleaved and not (is_shuffled and is_mx):
        raise refusal("gate_mode", "interleave", "'separated', but for shuffled per_1x32 weights")
    if is_shuffled:
        check_order(codes, name, is_interleaved)
    if scale is not None and is_mx:
        check_order(scale, f"{name}_scale", is_interleaved)
    if is_shuffled or is_mx:
        return converted(_convert, codes, scale, scheme, name, is_shuffled, is_interleaved)
    return codes if scale is None or scheme is None else operand(codes, scale, scheme, f"{name}_scale")


def _shared_expert(w1: Any, w1_scale: Any, w2: Any, w2_scale: Any, is_interleaved: bool) -> list[Any]:
    if any(each is None for each in (w1, w1_scale, w2, w2_scale)):
        raise ValueError("shared_expert_id, shared_w1, shared_w2 and both scales should be given together")
    layers = []
    for name, codes, scale, order in (
        ("shared_w1", w1, w1_scale, is_interleaved),
        ("shared_w2", w2, w2_scale, False),
    ):
        one_of((len(codes), codes.dtype), f"(experts, dtype) of {name}", [(1, FP8[0])])
        layers.append(_weights(codes, scale, "mxfp8", name, order))
    return layers


def _activation(
    kind: Any, limit: float | None, beta: float | None, linear_beta: float | None
) -> dict[str, Any]:
    name = look_up(_ACTIVATIONS, kind, "activation")
    if name == "situv2":
        one_of(limit or None, "swiglu_limit, with Situv2,", [None])
        caps = [
            default if each is None else each
            for each, default in zip((beta, linear_beta), _SOFTCAPS, strict=True)
        ]
        return {"activation": name, "softcaps": tuple(caps)}
    one_of(beta, "beta, without Situv2,", [None])
    one_of(linear_beta, "linear_beta, without Situv2,", [None])
    return {"activation": name, "limit": limit or (_SWIGLU_LIMIT if name == "swiglu" else None)}


@adapter(
    refuses="stage2_scatter",
    scheduling="block_size_M moe_sorting_dispatch_policy splitk hidden_pad intermediate_pad",
    allows={"quant_dtype_a": _MX_ACTIVATIONS},
    fills="output",
)
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str = "separated",
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: Any = None,
    quant_dtype_a: torch.dtype | None = None,
    output: Tensor | None = None,
) -> Tensor:
    """The weights are as `shuffle_weight` leaves them, unless their `is_shuffled` is False.

    The pads count the weights' last rows and columns, which the caller has made zeros, and AITER may skip.
    Beside MXFP4 experts, the one that `shared_expert_id` names may instead have MXFP8 weights of its own.
    """
    schemes = look_up(_SCHEMES, quant_type, "quant_type")
    scheme, token_scheme = schemes[one_of(w1.dtype, "the dtype of w1, for this quant_type,", schemes)]
    one_of(w2.dtype, "the dtype of w2", [w1.dtype])
    mode = one_of(getattr(gate_mode, "value", gate_mode), "gate_mode", ("separated", "interleave"))
    options = _activation(activation, swiglu_limit, beta, linear_beta)
    is_mx = scheme in ("mxfp4", "mxfp8")  # AITER then computes the activations' scales, whatever it is given
    if a2_scale is not None and not is_mx:
        one_of(a2_scale if scheme != "fp8-tensor" else None, "a2_scale, for this quant_type,", [None])
        options["hidden_scale"] = reshape_to(a2_scale, "a2_scale", 1, 1)

    x: Any = hidden_states
    if x.dtype not in _FLOATS:
        token_scheme = schemes[one_of(x.dtype, "the dtype of quantised hidden_states", schemes)][1]
        if a1_scale is None:
            raise ValueError("hidden_states is quantised, so a1_scale should be given")
        x = operand(x, a1_scale, token_scheme, "a1_scale")
    elif a1_scale is not None and scheme == "fp8-tensor":
        x, dtype = ops.quantize(x, scheme, scale=reshape_to(a1_scale, "a1_scale", 1, 1)), dtype or x.dtype
    else:
        one_of(None if is_mx else a1_scale, "a1_scale, for float hidden_states of this quant_type,", [None])
        if scheme == "mxfp4" and (mode == "interleave" or options["activation"] in ("swiglu", "situv2")):
            token_scheme = None  # as in AITER at small batches
    if quant_dtype_a is not None and is_mx:
        token_scheme = _MX_ACTIVATIONS[quant_dtype_a]
    else:
        one_of(quant_dtype_a, "quant_dtype_a, for these weights,", (None, w1.dtype))
    first = _weights(w1, w1_scale, scheme, "w1", mode == "interleave")
    second = _weights(w2, w2_scale, scheme, "w2", False)
    options |= {
        "expert_mask": expert_mask,
        "bias1": None if bias1 is None else reshape_to(bias1, "bias1", *w1.shape[:2]),
        "bias2": None if bias2 is None else reshape_to(bias2, "bias2", *w2.shape[:2]),
        "quantize_activations": token_scheme,
        "weigh_first": bool(doweight_stage1),
        "live_tokens": num_local_tokens,
    }
    shared = shared_w1, shared_w1_scale, shared_w2, shared_w2_scale
    if shared_expert_id == -1 and all(each is None for each in shared):
        return copy_out(
            output, "output", ops.moe(x, first, second, topk_weight, topk_ids, out_dtype=dtype, **options)
        )

    one_of(scheme, "the format of w1, beside a shared expert,", ["mxfp4"])
    one_of(shared_expert_id, "shared_expert_id, beside shared weights,", [len(w1) - 1])
    for name in ("expert_mask", "bias1", "bias2"):
        one_of(options[name], f"{name}, beside a shared expert,", [None])
    if quant_dtype_a is None:
        options["quantize_activations"] = token_scheme or "mxfp8"  # AITER has no kernel for floats here
    is_shared = topk_ids == shared_expert_id
    experts = (
        ((first, second), topk_ids.masked_fill(is_shared, -1)),
        (_shared_expert(*shared, mode == "interleave"), is_shared.to(topk_ids.dtype) - 1),
    )
    routed, own = (
        ops.moe(x, *pair, topk_weight, ids, out_dtype=torch.float32, **options) for pair, ids in experts
    )
    result = multiply_add(routed, addend=own).to(
        dtype or (x.dtype if isinstance(x, Tensor) else torch.bfloat16)
    )
    return copy_out(output, "output", result)


@adapter(refuses="fc2_smooth_scale", scheduling="a16 per_tensor_quant_scale")
def asm_moe_tkw1(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    fc1_scale: Tensor | None = None,
    fc2_scale: Tensor | None = None,
    fc1_smooth_scale: Tensor | None = None,
    fc2_smooth_scale: Tensor | None = None,
    a16: bool = False,
    per_tensor_quant_scale: Tensor | None = None,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
) -> Tensor:
    """`fused_moe` with per_Token and `doweight_stage1`. AITER reads neither `a16` nor the tensor's scale."""
    given = hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, activation
    return fused_moe(*given, QuantType.per_Token, True, fc1_scale, fc2_scale, fc1_smooth_scale)


@adapter(refuses="return_local_topk_ids flat output_aux", scheduling="dispatch_policy", fills="output")
def moe_sorting(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
    dispatch_policy: int = 0,
    return_local_topk_ids: bool = False,
    accumulate: bool = True,
    flat: bool = False,
    output_aux: bool = False,
    output: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Returns `sorted_ids, sorted_weights, sorted_expert_ids, num_valid_ids, moe_buf`."""
    results = ops.moe_sort(
        topk_weights,
        topk_ids,
        num_experts,
        block_size=block_size,
        expert_mask=expert_mask,
        live_tokens=num_local_tokens,
    )
    shape = (len(topk_ids), model_dim) if accumulate or expert_mask is not None else (0, 0)
    zeros = topk_ids.new_zeros(shape, dtype=moebuf_dtype)
    return *results, copy_out(output if shape[1] else None, "output", zeros)


def _route(
    logits: Tensor, weights: Tensor, ids: Tensor, renormalize: bool, shared: int = 0, **options: Any
) -> None:
    """Run `moe_route`, and fill the caller's ids, [T, k], and weights, [T, k + shared].

    The last `shared` logits do not compete: their sigmoids are the last weights. Columns beyond those,
    such as an expert-parallel sentinel's, stay as they are.
    """
    _, slots = check_axes(ids, "the ids", "T", "k")
    if shared:
        if not 0 < shared < check_axes(logits, "gating_output", "T", "E")[1]:
            raise refusal("num_shared_experts", shared, "less than the columns of gating_output")
        logits, gates = logits[:, :-shared], logits[:, -shared:]
    found_weights, found_ids = ops.moe_route(logits, slots, renormalize=bool(renormalize), **options)
    if shared:
        sigmoids = multiply_add(torch.ones_like(gates, dtype=torch.float32), gate=gates)
        found_weights = torch.cat([found_weights, sigmoids], 1)
    check_axes(weights, "topk_weights", "T", "k")
    copy_out(weights[:, : slots + shared] if shared else weights, "topk_weights", found_weights)
    copy_out(ids, "the ids", found_ids)


@adapter(
    allows={"shared_expert_scoring_func": ("", "sigmoid")},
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
    if num_shared_experts:
        one_of(shared_expert_scoring_func, "shared_expert_scoring_func, with shared experts,", ["sigmoid"])
    _route(gating_output, topk_weights, topk_indices, need_renorm, num_shared_experts)
    tokens, slots = topk_indices.shape
    pairs = torch.arange(tokens * slots, dtype=torch.int32, device=topk_indices.device)
    copy_out(token_expert_indices, "token_expert_indices", pairs.view(slots, tokens).T)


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
    return copy_out(topk_weights, "topk_weights", weights), copy_out(topk_ids, "topk_ids", ids)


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
    options: Any = {"groups": num_expert_group, "top_groups": topk_group, "scale": routed_scaling_factor}
    score = "softmax" if is_softmax else "sigmoid"
    _route(gating_output, topk_weights, topk_ids, need_renorm, score=score, **options)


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
    options: Any = {"groups": num_expert_group, "top_groups": topk_group, "scale": routed_scaling_factor}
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
    num_shared_experts: int = 0,
) -> None:
    score = one_of(score_func, "score_func", ("sqrtsoftplus", "sigmoid", "softmax"))
    options = {"score": score, "bias": correction_bias, "scale": routed_scaling_factor}
    _route(gating_output, topk_weights, topk_indices, need_renorm, num_shared_experts, **options)
