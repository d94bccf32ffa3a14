"""Fast paths for single modules: norms, gated MLPs, routers and attention.

They serve any architecture, and leave the hooks and wrappers around a module in effect. Pickled models name
`_norm`, `_gated_mlp` and `_router`.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from terrazzo.diagnostics import warn_once
from terrazzo.integrations.transformers.running.fast_path import (
    ATTENTION,
    FastPath,
    are_plain,
    is_intercepted,
    is_off,
    original_class,
)
from terrazzo.integrations.transformers.stock import activation_name, is_hooked, modeling, same_code
from terrazzo.ops import attention, linear, moe_route, rms_norm, silu_mul
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH

# `generate` passes these down to every layer, and none reads them.
GENERATE_ARGUMENTS = {"tokenizer", "assistant_tokenizer"}
# Other arguments of an attention function may change its meaning. A window that matters brings a mask.
_IGNORED_ARGUMENTS = {"position_ids", "use_cache", "sliding_window", *GENERATE_ARGUMENTS}


def is_rms_norm(module: nn.Module) -> bool:
    """Whether a module has the code of Llama's RMSNorm, or of OLMo's, which only rounds at another point."""
    return hasattr(module, "variance_epsilon") and any(
        same_code(original_class(module).forward, getattr(modeling(model_type), name).forward)
        for model_type, name in (("llama", "LlamaRMSNorm"), ("olmo2", "Olmo2RMSNorm"))
    )


def is_gated_mlp(module: nn.Module) -> bool:
    return hasattr(module, "gate_proj") and same_code(
        original_class(module).forward, modeling("llama").LlamaMLP.forward
    )


def fast_path_for(module: nn.Module) -> FastPath | None:
    if is_rms_norm(module):
        return _norm
    if is_gated_mlp(module):
        return _gated_mlp
    return _router if is_known_router(module) else None


def _norm(norm: Any, hidden_states: torch.Tensor) -> Any:
    x, weight = hidden_states, norm.weight
    if not are_plain(x, weight) or weight.dtype != x.dtype or weight.shape != x.shape[-1:]:
        return None
    return rms_norm(x, weight, eps=norm.variance_epsilon)


def _gated_mlp(mlp: Any, x: torch.Tensor) -> Any:
    if activation_name(mlp.act_fn) != "silu" or is_hooked(mlp.act_fn):
        return None
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    is_ours = are_plain(gate, up) and (gate.dtype, gate.shape) == (up.dtype, up.shape)
    return mlp.down_proj(silu_mul(gate, up) if is_ours else mlp.act_fn(gate) * up)


def _router(router: Any, hidden_states: torch.Tensor) -> Any:
    if not are_plain(hidden_states, router.weight):
        return None
    logits, weights, ids = route(router, hidden_states.reshape(-1, hidden_states.shape[-1]))
    return logits, weights, ids.long()


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Compute what transformers' "sdpa" does, deferring to it for masks, gradients and unknown options."""
    if is_intercepted() or _declines_attention((query, key, value), attention_mask, dropout, others):
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, is_causal, **others
        )
    sequences, _, tokens, _ = query.shape
    causal = tokens > 1 and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    # Without a mask, causal queries are the first keys: a static cache has room after them.
    lengths = torch.full((sequences,), tokens if causal else key.shape[2])
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    starts = torch.zeros_like(lengths)  # so that this shares its machine code with the whole decoder's
    return attention(q, k, v, lengths=lengths, starts=starts, causal=causal, scale=scaling), None


def _declines_attention(qkv: tuple[Any, ...], mask: Any, dropout: float, others: dict[str, Any]) -> bool:
    unknown = [name for name, each in others.items() if name not in _IGNORED_ARGUMENTS and not is_off(each)]
    if mask is not None:
        reason = "it has a mask, as for padding or a sliding window"
    elif dropout or unknown:
        reason = f"it is given {'dropout' if dropout else unknown[0]}"
    elif not are_plain(*qkv):
        reason = "its inputs want gradients, or are not floats on the CPU"
    elif not _fit_our_attention(*qkv):
        reason = f"its heads are over {MAX_WIDTH} wide, or q, k and v differ in type or batch"
    else:
        return False
    warn_once("attention is left to PyTorch: %s", reason)
    return True


def _fit_our_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    return (
        query.dtype == key.dtype == value.dtype
        and key.shape[:3] == value.shape[:3]
        and query.shape[0] == key.shape[0]
        and 0 < query.shape[2] <= key.shape[2]
        and max(query.shape[3], value.shape[3]) <= MAX_WIDTH
    )


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def use_our_attention(model: PreTrainedModel) -> None:
    """Replace "sdpa" by Terrazzo's attention, unless the model's code treats that name specially."""
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():  # type: ignore[no-untyped-call]
        return
    try:
        source = inspect.getsource(inspect.getmodule(type(model)))  # type: ignore[arg-type]
    except (OSError, TypeError):
        return
    if '"sdpa"' not in source and not model.config.sub_configs:
        model.set_attn_implementation(ATTENTION)


def _softmax_of_top_k(router: Any) -> dict[str, Any]:
    return {"renormalize": True}


def _top_k_of_softmax(router: Any) -> dict[str, Any]:
    return {"renormalize": bool(router.norm_topk_prob)}


def _grouped_sigmoid(router: Any) -> dict[str, Any]:
    return _top_k_of_softmax(router) | {
        "score": "sigmoid",
        "bias": router.e_score_correction_bias,
        "groups": router.num_group,
        "top_groups": router.topk_group,
        "scale": router.routed_scaling_factor,
    }


# Other models' routers are known by having the code of one of these.
_ROUTERS = {
    ("granitemoe", "GraniteMoeTopKRouter"): _softmax_of_top_k,
    ("mixtral", "MixtralTopKRouter"): _softmax_of_top_k,
    ("qwen3_moe", "Qwen3MoeTopKRouter"): _top_k_of_softmax,
    ("deepseek_v3", "DeepseekV3TopkRouter"): _grouped_sigmoid,
}


@cache
def _route_options(forward: Any) -> Callable[[Any], dict[str, Any]] | None:
    for (model_type, name), options in _ROUTERS.items():
        if same_code(forward, getattr(modeling(model_type), name).forward):
            return options
    return None


def is_known_router(module: nn.Module) -> bool:
    return (
        hasattr(module, "top_k")
        and "weight" in module._parameters
        and bool(_route_options(original_class(module).forward))
    )


def route(router: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Route tokens x [T, D] with `tz.ops.moe_route`; return float32 logits and weights, and int32 ids."""
    options = _route_options(original_class(router).forward)
    assert options is not None
    logits = linear(x, router.weight, out_dtype=torch.float32)
    return logits, *moe_route(logits, router.top_k, **options(router))
