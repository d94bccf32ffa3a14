"""The sharding plan of a transformers model: which modules are cut, and which then need collectives."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from terrazzo.checkpoints.names import is_router
from terrazzo.integrations.distributed.cuts import COLUMNS, Axis, Cuts, Runs, no_experts
from terrazzo.integrations.distributed.expert_parallel import AllToAllExperts
from terrazzo.integrations.distributed.ranks import Ranks
from terrazzo.integrations.distributed.tensor_parallel import (
    AllReduceExperts,
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from terrazzo.integrations.transformers.layers import FloatEmbedding
from terrazzo.integrations.transformers.skeleton import Skeleton
from terrazzo.integrations.transformers.stock import is_gated_mlp

# What all heads of a latent attention layer share.
_LATENT_PARTS = {"q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm"}
# transformers has no plan for their attention, though its code takes any number of heads.
_UNPLANNED = {"gpt_oss"}


class Plan:
    """One rank's `shards`, by state-dict key, and by module path the `wrappers` that add the collectives."""

    def __init__(self, skeleton: Skeleton, ranks: Ranks) -> None:
        self._skeleton, self._ranks = skeleton, ranks
        self._cuts = Cuts(skeleton.weights, ranks.rank, ranks.count)
        self.shards = self._cuts.shards
        self.wrappers: dict[str, Callable[[Any], nn.Module]] = {}

    def split_experts(self) -> None:
        """Plan expert parallelism, in which each rank has tokens of its own."""
        if not self._skeleton.experts:
            raise no_experts(type(self._skeleton.model))
        for path in sorted(self._skeleton.experts):
            self._cut_experts(path, is_required=True)
            self.wrappers[path] = partial(AllToAllExperts, group=self._ranks.group)

    def split_tensors(self) -> None:
        """Plan tensor parallelism, in which all ranks have the same tokens."""
        if self._skeleton.is_recurrent:
            raise ValueError(f"{type(self._skeleton.model).__name__} is recurrent, and cannot be split")
        self._visit("", self._skeleton.model)
        self._cuts.warn()

    def _visit(self, path: str, module: Any) -> None:
        skeleton, cuts = self._skeleton, self._cuts
        if path in skeleton.experts:
            self._wrap(path, AllReduceExperts, self._cut_experts(path))
        elif f"{path}.weight" in skeleton.reads:
            if isinstance(module, nn.Linear | nn.Embedding) and not is_router(path):
                cuts.note(path, "whole on every rank, since the model's code reads the weight")
        elif module is skeleton.model.get_input_embeddings() and FloatEmbedding.can_replace(module):
            runs = cuts.cut(len(skeleton.slots[f"{path}.weight"]), cuts.rows(path))
            self._wrap(path, VocabParallelEmbedding, runs)
        elif is_gated_mlp(module) and are_linear(skeleton, path, "gate_proj", "up_proj", "down_proj"):
            axes = [*self._rows(path, "gate_proj", "up_proj"), Axis(f"{path}.down_proj.weight", COLUMNS)]
            self._wrap(f"{path}.down_proj", RowParallelLinear, cuts.cut(module.down_proj.in_features, axes))
        elif has_independent_heads(skeleton, path, module):
            self._wrap(f"{path}.o_proj", RowParallelLinear, self._cut_heads(path, module))
        elif type(module) is nn.Linear:
            # Whatever surrounds it, this is right, at the price of a message for each matrix.
            if not is_router(path):  # They are too small to be worth a message.
                self._wrap(path, ColumnParallelLinear, cuts.cut(module.out_features, cuts.rows(path)))
                if path in self.wrappers and module is not skeleton.model.get_output_embeddings():  # type: ignore[no-untyped-call]
                    reason = "gathered after each call, since the layer around it cannot be split as a whole"
                    cuts.note(path, reason)
        else:
            keys = [f"{path}.{name}".removeprefix(".") for name, _ in module.named_parameters(recurse=False)]
            if any(map(skeleton.is_foreign_matrix, keys)) and not is_router(path):
                cuts.note(path, f"whole on every rank, since a {type(module).__name__} cannot be split")
            for name, child in module.named_children():
                self._visit(f"{path}.{name}".removeprefix("."), child)

    def _wrap(self, path: str, kind: Callable[..., nn.Module], runs: Runs | None) -> None:
        if runs is None:
            self._cuts.note_too_small(path.removesuffix(".o_proj").removesuffix(".down_proj"))
        else:
            self.wrappers[path] = partial(kind, runs=runs, ranks=self._ranks)

    def _rows(self, path: str, *children: str) -> list[Axis]:
        return self._cuts.rows(*(f"{path}.{name}" for name in children))

    def _cut_experts(self, path: str, *, is_required: bool = False) -> Runs | None:
        keys = [f"{path}.{name}" for name in self._skeleton.model.get_submodule(path).state_dict()]
        return self._cuts.cut_experts(path, keys, is_required=is_required)

    def _cut_heads(self, path: str, module: Any) -> Runs | None:
        queries = [*self._rows(path, "q_proj", "q_b_proj", "sinks"), Axis(f"{path}.o_proj.weight", COLUMNS)]
        if hasattr(module, "kv_b_proj"):
            return self._cuts.cut(module.config.num_attention_heads, queries + self._rows(path, "kv_b_proj"))
        kv_heads, group = module.k_proj.out_features // module.head_dim, module.num_key_value_groups
        runs = self._cuts.cut_heads(kv_heads * group, queries, kv_heads, self._rows(path, "k_proj", "v_proj"))
        if runs is not None:  # Ranks that share a KV head each have a part of its group.
            module.num_key_value_groups = min(group, len(runs[self._ranks.rank]))
        return runs


def has_independent_heads(skeleton: Skeleton, path: str, module: Any) -> bool:
    """Whether attention can shard by head: transformers' plan says so, and no parameter is unknown."""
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
