"""Attaches fast paths to modules, and has those of norms, gated MLPs, routers and attention.

A fast path takes a module and the arguments of its `forward`, and returns the same result sooner. If it
returns None, or a compiler is tracing, the module's own `forward` runs instead. Those here serve any
architecture, and leave the hooks and wrappers around a module in effect. Pickled models name `_norm`,
`_gated_mlp` and `_router`.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeAlias, cast

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from terrazzo.diagnostics import warn_once
from terrazzo.integrations.transformers.stock import activation_name, is_hooked, modeling, same_code
from terrazzo.ops import attention, linear, moe_route, rms_norm, silu_mul
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH

FastPath: TypeAlias = Callable[..., Any]
# The name of our attention, among transformers' implementations.
ATTENTION = "terrazzo"
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# `generate` passes these down to every layer, and none reads them.
GENERATE_ARGUMENTS = {"tokenizer", "assistant_tokenizer"}
# Other arguments of an attention function may change its meaning. A window that matters brings a mask.
_IGNORED_ARGUMENTS = {"position_ids", "use_cache", "sliding_window", *GENERATE_ARGUMENTS}


def add_fast_path(module: nn.Module, fast_path: FastPath) -> None:
    """Give a module a fast path, through a subclass, so that transformers and adapters still find it."""
    kind: Any = original_class(module)
    module.__class__ = _with_fast_path(kind, fast_path)


def original_class(module: nn.Module) -> type[nn.Module]:
    original: type[nn.Module] = vars(type(module)).get("_original_class", type(module))
    return original


def is_off(flag: Any) -> bool:
    """Whether an option of `forward` is unset. 0 counts as set: it picks the first hidden state."""
    return flag is None or flag is False


def are_plain(*tensors: Any) -> bool:
    """Whether all the tensors are floats on the CPU that need no gradient."""
    wants_gradients = torch.is_grad_enabled()
    return all(
        type(each) in (torch.Tensor, nn.Parameter)
        and each.is_cpu
        and each.dtype in FLOATS
        and not (wants_gradients and each.requires_grad)
        for each in tensors
    )


def is_intercepted() -> bool:
    """Whether a compiler, a tracer or autocast needs to see each of torch's operations."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    if torch.is_autocast_enabled("cpu"):
        warn_once(
            "under autocast a model runs layer by layer, which is slower: choose a dtype when loading it"
        )
        return True
    return False


@cache
def _with_fast_path(original: Any, fast_path: FastPath) -> type[nn.Module]:
    known = original.forward

    @wraps(known)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_intercepted():
            result = None
        elif original.forward is not known:
            warn_once(
                "%s is left to PyTorch, which is slower: its forward has been patched", original.__name__
            )
            result = None
        else:
            result = fast_path(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (original, fast_path), self.__getstate__()

    # transformers looks a class up by its module and name, and writes the name into config.json.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_original_class": original}
    if hasattr(original, "init_continuous_batching"):
        members["init_continuous_batching"] = _init_continuous_batching
    return type(original.__name__, (original,), names | members)


def _init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Start transformers' continuous batching, which takes only its own attention, on "sdpa"."""
    start = cast(Any, original_class(model)).init_continuous_batching
    if model.config._attn_implementation != ATTENTION:
        return start(model, *args, **kwargs)
    model.set_attn_implementation("sdpa")
    try:
        manager = start(model, *args, **kwargs)
    except BaseException:
        model.set_attn_implementation(ATTENTION)
        raise
    manager._original_attn_impl = ATTENTION  # what it restores
    return manager


def _new_instance(original: Any, fast_path: FastPath) -> nn.Module:
    """Make the empty module that unpickling or copying then fills."""
    return object.__new__(_with_fast_path(original, fast_path))


# Norms, MLPs and routers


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


# Attention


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
