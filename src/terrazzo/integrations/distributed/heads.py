"""Telling whether an attention layer's code gives the right part of its result for any subset of heads."""

import re
from typing import Any

from terrazzo.integrations.transformers.skeleton import Skeleton

# What all heads of a latent attention layer share.
_LATENT_PARTS = {"q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm"}
# transformers has no plan for their attention, though its code takes any number of heads.
_UNPLANNED = {"gpt_oss"}


def has_independent_heads(skeleton: Skeleton, path: str, module: Any) -> bool:
    """transformers' own plan has to say so, and the layer may have no parameter of unknown meaning."""
    if not hasattr(module, "o_proj") or not hasattr(module, "num_key_value_groups"):
        return False
    parts = {key.partition(".")[0]: tensor for key, tensor in module.state_dict().items()}
    if "kv_b_proj" in parts and module.num_key_value_groups == 1:
        by_head, others = {"q_b_proj" if "q_b_proj" in parts else "q_proj", "kv_b_proj"}, _LATENT_PARTS
    elif hasattr(module, "head_dim"):
        norms = [name for name in ("q_norm", "k_norm") if name in parts]
        by_head = {"q_proj", "k_proj", "v_proj"}
        others = {"sinks", *(name for name in norms if parts[name].shape == (module.head_dim,))}
    else:
        return False
    styles = dict.fromkeys(by_head, "colwise") | {"o_proj": "rowwise"}
    if parts.keys() - others != styles.keys() or not are_linear(skeleton, path, *styles):
        return False
    planned, pattern = skeleton.model.tp_plan or {}, re.sub(r"\.[0-9]+\b", ".*", path)
    return skeleton.model.config.model_type in _UNPLANNED or all(
        planned.get(f"{pattern}.{name}") == style for name, style in styles.items()
    )


def are_linear(skeleton: Skeleton, path: str, *children: str) -> bool:
    keys = [f"{path}.{name}.weight" for name in children]
    return all(
        key in skeleton.weights and skeleton.is_linear_weight(key) and key not in skeleton.reads
        for key in keys
    )
