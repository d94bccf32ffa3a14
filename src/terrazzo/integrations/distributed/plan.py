"""The sharding plan: which shard of each tensor a rank holds, and which layers then need collectives."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from math import gcd, lcm
from typing import Any, NamedTuple

from torch import nn

from terrazzo.checkpoints.names import is_router, summarize
from terrazzo.checkpoints.weights import Shard
from terrazzo.diagnostics import warn_once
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

_ROWS, _COLUMNS = 0, 1
# Where one scale spans a whole row, 4-bit codes and regrouped scales still come in runs this long.
_NARROWEST_GROUP = 16
# What all heads of a latent attention layer share.
_LATENT_PARTS = {"q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm"}
# transformers has no plan for their attention, though its code takes any number of heads.
_UNPLANNED = {"gpt_oss"}


class _Axis(NamedTuple):
    """One axis of the tensor with this state-dict key."""

    key: str
    number: int


class Plan:
    """One rank's `shards`, by state-dict key, and by module path the `wrappers` that add the collectives."""

    def __init__(self, skeleton: Skeleton, ranks: Ranks) -> None:
        self._skeleton, self._ranks = skeleton, ranks
        self.shards: dict[str, Shard] = {}
        self.wrappers: dict[str, Callable[[Any], nn.Module]] = {}
        self._slow_paths = defaultdict[str, list[str]](list)

    def split_experts(self) -> None:
        """Plan expert parallelism, in which each rank has tokens of its own."""
        if not self._skeleton.experts:
            name = type(self._skeleton.model).__name__
            raise ValueError(f"parallel is 'expert', but {name} has no experts that Terrazzo runs")
        for path in sorted(self._skeleton.experts):
            if self._shard_experts(path) is None:
                raise ValueError(f"{path} has fewer experts than there are ranks, {self._ranks.count}")
            self.wrappers[path] = partial(AllToAllExperts, group=self._ranks.group)

    def split_tensors(self) -> None:
        """Plan tensor parallelism, in which all ranks have the same tokens."""
        if self._skeleton.is_recurrent:
            raise ValueError(f"{type(self._skeleton.model).__name__} is recurrent, and cannot be split")
        self._visit("", self._skeleton.model)
        for reason, paths in self._slow_paths.items():
            warn_once("%s: %s", summarize(paths), reason)

    def _visit(self, path: str, module: Any) -> None:
        skeleton = self._skeleton
        if path in skeleton.experts:
            self._wrap(path, AllReduceExperts, self._shard_experts(path))
        elif f"{path}.weight" in skeleton.reads:
            if isinstance(module, nn.Linear | nn.Embedding) and not is_router(path):
                self._slow_paths["whole on every rank, since the model's code reads the weight"].append(path)
        elif module is skeleton.model.get_input_embeddings() and FloatEmbedding.can_replace(module):
            self._wrap(
                path,
                VocabParallelEmbedding,
                self._shard(len(skeleton.slots[f"{path}.weight"]), self._rows(path)),
            )
        elif is_gated_mlp(module) and are_linear(skeleton, path, "gate_proj", "up_proj", "down_proj"):
            axes = [*self._rows(path, "gate_proj", "up_proj"), _Axis(f"{path}.down_proj.weight", _COLUMNS)]
            self._wrap(
                f"{path}.down_proj", RowParallelLinear, self._shard(module.down_proj.in_features, axes)
            )
        elif has_independent_heads(skeleton, path, module):
            self._wrap(f"{path}.o_proj", RowParallelLinear, self._shard_heads(path, module))
        elif type(module) is nn.Linear:
            # Whatever surrounds it, this is right, at the price of a message for each matrix.
            if not is_router(path):  # They are too small to be worth a message.
                self._wrap(path, ColumnParallelLinear, self._shard(module.out_features, self._rows(path)))
                if path in self.wrappers and module is not skeleton.model.get_output_embeddings():  # type: ignore[no-untyped-call]
                    reason = "gathered after each call, since the layer around it cannot be split as a whole"
                    self._slow_paths[reason].append(path)
        else:
            keys = [f"{path}.{name}".removeprefix(".") for name, _ in module.named_parameters(recurse=False)]
            if any(map(skeleton.is_foreign_matrix, keys)) and not is_router(path):
                reason = f"whole on every rank, since a {type(module).__name__} cannot be split"
                self._slow_paths[reason].append(path)
            for name, child in module.named_children():
                self._visit(f"{path}.{name}".removeprefix("."), child)

    def _wrap(self, path: str, kind: Callable[..., nn.Module], runs: list[range] | None) -> None:
        if runs is None:
            reason = (
                f"whole on every rank, with too few heads, experts or scale blocks for {self._ranks.count}"
            )
            self._slow_paths[reason].append(path.removesuffix(".o_proj").removesuffix(".down_proj"))
        else:
            self.wrappers[path] = partial(kind, runs=runs, ranks=self._ranks)

    def _rows(self, path: str, *children: str) -> list[_Axis]:
        """Return the row axes of the weights and biases of a module, or of those `children` that it has."""
        layers = [f"{path}.{name}" for name in children] or [path]
        keys = [f"{layer}.{name}" for layer in layers for name in ("weight", "bias")]
        return [_Axis(key, _ROWS) for key in keys if key in self._skeleton.weights]

    def _block(self, axis: _Axis) -> int:
        block = self._skeleton.block(axis.key)[axis.number]
        return block or (_NARROWEST_GROUP if axis.number == _COLUMNS else 1)

    def _width(self, axis: _Axis, items: int) -> int:
        return self._skeleton.shapes[axis.key][axis.number] // items

    def _unit(self, items: int, axes: list[_Axis]) -> int:
        return shard_granularity((self._width(axis, items), self._block(axis)) for axis in axes)

    def _take(self, own: range, items: int, axes: list[_Axis]) -> None:
        for axis in axes:
            width, count = self._width(axis, items), len(self._skeleton.shapes[axis.key])
            run = [range(own.start * width, own.stop * width)]
            self.shards[axis.key] = tuple(run if number == axis.number else None for number in range(count))

    def _shard(self, items: int, axes: list[_Axis], unit: int | None = None) -> list[range] | None:
        """Shard axes that each consist of `items` items, such as heads; return each rank's items."""
        if runs := partition(items, unit or self._unit(items, axes), self._ranks.count):
            self._take(runs[self._ranks.rank], items, axes)
        return runs

    def _shard_experts(self, path: str) -> list[range] | None:
        names = self._skeleton.model.get_submodule(path).state_dict()
        axes = [_Axis(f"{path}.{name}", 0) for name in names]
        return self._shard(self._skeleton.shapes[axes[0].key][0], axes, unit=1)

    def _shard_heads(self, path: str, module: Any) -> list[range] | None:
        queries = [*self._rows(path, "q_proj", "q_b_proj"), _Axis(f"{path}.o_proj.weight", _COLUMNS)]
        if f"{path}.sinks" in self._skeleton.weights:
            queries.append(_Axis(f"{path}.sinks", 0))
        if hasattr(module, "kv_b_proj"):
            return self._shard(module.config.num_attention_heads, queries + self._rows(path, "kv_b_proj"))
        keys, groups = self._rows(path, "k_proj", "v_proj"), module.k_proj.out_features // module.head_dim
        if runs := self._shard(groups, queries + keys):
            return runs

        # With more ranks than key heads, several hold the same one and divide its queries.
        count, heads = self._ranks.count, groups * module.num_key_value_groups
        has_whole_blocks = groups == 1 or self._unit(groups, keys) == 1
        if count % groups or heads % (count * self._unit(heads, queries)) or not has_whole_blocks:
            return None
        module.num_key_value_groups, group = heads // count, self._ranks.rank * groups // count
        self._take(range(group, group + 1), groups, keys)
        return self._shard(heads, queries)


def shard_granularity(widths_and_blocks: Iterable[tuple[int, int]]) -> int:
    """Return the fewest items, such as heads, that fill whole scale blocks in every matrix."""
    return lcm(*(block // gcd(block, width) for width, block in widths_and_blocks))


def partition(size: int, unit: int, count: int) -> list[range] | None:
    """Split `size` into `count` even ranges that begin at multiples of `unit`; None if one would be empty."""
    units = -(-size // unit)
    if units < count:
        return None
    # The last unit may be short, so the last runs are those that take one more.
    each, extra = divmod(units, count)
    starts = [unit * (rank * each + max(0, rank - (count - extra))) for rank in range(count)]
    return [range(start, stop) for start, stop in pairwise([*starts, size])]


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
