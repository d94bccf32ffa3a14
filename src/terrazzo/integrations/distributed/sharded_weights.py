"""One rank's `Weights` for the engine: its shards, in layers whose results the ranks sum or gather."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import torch

from terrazzo.checkpoints.weights import Shard
from terrazzo.formats.dtypes import DType, float32
from terrazzo.host.memory import Recycler, current_recycler
from terrazzo.host.regions import Region
from terrazzo.host.tensors import adopt_region, numpy_dtype, owners_of
from terrazzo.integrations.distributed.cuts import COLUMNS, Axis, Cuts, Parallel, Runs, no_experts
from terrazzo.integrations.distributed.ranks import Ranks, submit_collective
from terrazzo.models.catalog import Catalog
from terrazzo.models.stored import Place, StoredWeights
from terrazzo.models.weights import Embedding, Experts, Heads, Linear, Tensor, Weights

_STACKS = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"


class ShardedWeights(StoredWeights):
    """The model's first build, on whole shapes, shows what may be cut. `load` cuts it for the second.

    Only by then is it known what will be quantised, and so where the blocks of scales lie.
    """

    def __init__(
        self,
        catalog: Catalog,
        dtype: DType,
        precision: str,
        place: Place | None,
        *,
        ranks: Ranks,
        parallel: Parallel,
    ) -> None:
        super().__init__(catalog, dtype, precision, place)
        self._ranks, self._parallel = ranks, parallel
        self.cuts = Cuts(catalog.sources, ranks.rank, ranks.count)
        # The copies for inner prefixes share these. Their keys are full names.
        self._blocks: dict[str, Heads] = {}
        self._experts: list[str] = []
        self._vocabularies: dict[str, int] = {}
        self._runs: dict[str, Runs] = {}  # of each layer that ends in a collective

    def plan(self) -> None:
        """Cut what the model's first build asked for."""
        cuts, sources, is_by_expert = self.cuts, self.catalog.sources, self._parallel == "expert"
        if is_by_expert and not self._experts:
            raise no_experts(self.catalog.architecture)
        for path in self._experts:
            keys = [key for name in _STACKS if (key := f"{path}.{name}") in sources]
            self._keep(path, [path], cuts.cut_experts(path, keys, is_required=is_by_expert))
        if is_by_expert:
            return
        for path, size in self._vocabularies.items():
            self._keep(path, [path], cuts.cut(size, cuts.rows(path)))
        for path, heads in self._blocks.items():
            self._keep(path, [f"{path}.{name}" for name in heads.columns], self._cut_block(path, heads))
        for path in (key.removesuffix(".o_proj.weight") for key in sources if key.endswith(".o_proj.weight")):
            if path not in self._blocks:
                cuts.note(path, "whole on every rank, since its heads depend on each other")
        cuts.warn()

    def _cut_block(self, path: str, heads: Heads) -> Runs | None:
        axes = [Axis(f"{path}.{name}.weight", COLUMNS) for name in heads.columns]
        for name, rows in heads.rows.items():
            axes += self.cuts.rows(f"{path}.{name}", sections=rows if isinstance(rows, tuple) else ())
        if not heads.kv_count:
            return self.cuts.cut(heads.count, axes)
        kv_axes = self.cuts.rows(*(f"{path}.{name}" for name in heads.kv_rows))
        return self.cuts.cut_heads(heads.count, axes, heads.kv_count, kv_axes)

    def _keep(self, path: str, layers: Sequence[str], runs: Runs | None) -> None:
        if runs is None:
            self.cuts.note_too_small(path)
        else:
            self._runs.update(dict.fromkeys(layers, runs))

    def load(self) -> None:
        if self._ranks.count > 1:
            self.plan()
        self._requests[:] = [(key, self.cuts.shards.get(key)) for key, _ in self._requests]
        super().load()

    def shard(self, name: str) -> Shard | None:
        return self.cuts.shards.get(self.prefix + name)

    def split(self, heads: Heads) -> Weights:
        self._blocks[self.prefix.removesuffix(".")] = heads
        return self

    def linear(self, name: str, N: int, K: int, *, bias: bool = False) -> Linear:
        local, path = super().linear(name, N, K, bias=bias), self.prefix + name
        if path not in self._runs:
            return local
        if path in self._vocabularies:
            return _GatheredLinear(local, self._ranks, self._runs[path])
        once = local.bias if self._ranks.rank == 0 else None
        return _SummedLinear(local.weight, once, local.precision, self._ranks, self.dtype)

    def embedding(self, name: str, V: int, D: int) -> Embedding:
        local, path = super().embedding(name, V, D), self.prefix + name
        self._vocabularies[path] = V
        if path not in self._runs:
            return local
        return _SummedEmbedding(local.table, local.dtype, self._ranks, self._runs[path][self._ranks.rank])

    def lm_head(self, name: str, V: int, D: int, *, tied_to: Embedding | None) -> Linear:
        self._vocabularies[self.prefix + name] = V
        return super().lm_head(name, V, D, tied_to=tied_to)

    def experts(
        self, name: str, E: int, D: int, width: int, *, bias: bool = False, **options: Any
    ) -> Experts:
        local, path = super().experts(name, E, D, width, bias=bias, **options), self.prefix + name
        if path not in self._runs:
            self._experts.append(path)
            return local
        mask = np.isin(np.arange(E), self._runs[path][self._ranks.rank]).astype(np.int32)
        partial_sums = {**local.options, "expert_mask": mask, "out_dtype": float32}
        return _SummedExperts(local.w1, local.w2, partial_sums, self._ranks, self.dtype)


class _SummedLinear(Linear):
    """A layer that is cut along K. The partial results are summed in float32, and rounded once."""

    def __init__(self, weight: Any, bias: Any, precision: str, ranks: Ranks, dtype: DType) -> None:
        super().__init__(weight, bias, precision)
        self.ranks, self.dtype = ranks, dtype

    def __call__(self, x: Tensor, out_dtype: DType | None = None) -> Tensor:
        part = super().__call__(x, float32)
        return _collective(self.ranks.all_reduce, part, part.shape, out_dtype or self.dtype)


class _GatheredLinear(Linear):
    """The LM head, cut along the vocabulary."""

    def __init__(self, local: Linear, ranks: Ranks, runs: Runs) -> None:
        super().__init__(local.weight, local.bias, local.precision, order=local.order)
        self.gather, self.size = partial(ranks.all_gather_columns, runs=runs), runs[-1].stop

    def __call__(self, x: Tensor, out_dtype: DType | None = None) -> Tensor:
        shape = x.shape[0], self.size
        return _collective(self.gather, super().__call__(x, float32), shape, out_dtype or float32)


@dataclass
class _SummedEmbedding(Embedding):
    """The rows `own` of a table. Other ranks' tokens give zeros, until the sum."""

    ranks: Ranks
    own: range

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = _collective(self._own_rows, tokens, tokens.shape, tokens.dtype)
        part = self.rows(rows, float32)
        return _collective(self.ranks.all_reduce, part, part.shape, self.dtype)

    def _own_rows(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.where(tokens < self.own.stop, tokens - self.own.start, -1)


class _SummedExperts(Experts):
    """This rank's experts. Every rank has all the tokens, so only the results travel."""

    def __init__(self, w1: Any, w2: Any, options: dict[str, Any], ranks: Ranks, dtype: DType) -> None:
        super().__init__(w1, w2, options)
        self.ranks, self.dtype = ranks, dtype

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        part = super().__call__(x, topk_weights, topk_ids)
        return _collective(self.ranks.all_reduce, part, part.shape, self.dtype)


def _collective(
    compute: Callable[[torch.Tensor], torch.Tensor], source: Tensor, shape: tuple[int, ...], dtype: Any
) -> Tensor:
    """Return `compute(source)` for a contiguous NumPy array, as a step of any graph that is recording."""
    dtype = numpy_dtype(dtype) if isinstance(dtype, DType) else dtype
    recycler = current_recycler.get() or Recycler()
    out: Tensor = recycler.lend(prod(shape) * dtype.itemsize, lambda memory: np.ndarray(shape, dtype, memory))
    regions = [adopt_region(out, "out", True)[1], adopt_region(source, "source", False)[1]]
    # By address: a graph that held the arrays themselves could not reuse their memory for later results.
    tensors = cache(lambda: [*map(_as_torch, regions)])
    submit_collective(lambda: tensors()[0].copy_(compute(tensors()[1])), regions, owners_of([out, source]))
    return out


def _as_torch(region: Region) -> torch.Tensor:
    memory = (ctypes.c_char * region.size).from_address(region.address)
    flat = torch.frombuffer(memory, dtype=getattr(torch, region.dtype.name))
    return flat.as_strided(region.shape, region.strides)
