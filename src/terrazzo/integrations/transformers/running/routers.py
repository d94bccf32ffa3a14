"""transformers' routers, as options of `tz.ops.moe_route`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from terrazzo.integrations.transformers.running.shortcuts import original_class
from terrazzo.integrations.transformers.stock import modeling, same_code
from terrazzo.ops import linear, moe_route


def _softmax_of_best(router: Any) -> dict[str, Any]:
    return {"renormalize": True}


def _best_of_softmax(router: Any) -> dict[str, Any]:
    return {"renormalize": bool(router.norm_topk_prob)}


def _grouped_sigmoid(router: Any) -> dict[str, Any]:
    return _best_of_softmax(router) | {
        "score": "sigmoid",
        "bias": router.e_score_correction_bias,
        "groups": router.num_group,
        "top_groups": router.topk_group,
        "scale": router.routed_scaling_factor,
    }


# Other models' routers are known by having the code of one of these.
_ROUTERS = {
    ("granitemoe", "GraniteMoeTopKRouter"): _softmax_of_best,
    ("mixtral", "MixtralTopKRouter"): _softmax_of_best,
    ("qwen3_moe", "Qwen3MoeTopKRouter"): _best_of_softmax,
    ("deepseek_v3", "DeepseekV3TopkRouter"): _grouped_sigmoid,
}


@cache
def _reader(forward: Any) -> Callable[[Any], dict[str, Any]] | None:
    for (model_type, name), reader in _ROUTERS.items():
        if same_code(forward, getattr(modeling(model_type), name).forward):
            return reader
    return None


def is_known_router(module: nn.Module) -> bool:
    return (
        hasattr(module, "top_k")
        and "weight" in module._parameters
        and bool(_reader(original_class(module).forward))
    )


def route(router: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For x of shape [T, D]: float32 logits and weights, and int32 ids."""
    reader = _reader(original_class(router).forward)
    assert reader is not None
    logits = linear(x, router.weight, out_dtype=torch.float32)
    return logits, *moe_route(logits, router.top_k, **reader(router))
