"""Tensor-parallel layers: each rank holds a shard, and every rank gets the whole result.

No layer has a `weight`, since code that read one would take a shard for the whole.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from terrazzo.host.operands import wants_gradient
from terrazzo.integrations.distributed.expert_parallel import expert_mask, partial_sums
from terrazzo.integrations.distributed.ranks import Ranks
from terrazzo.integrations.distributed.recording import run_collective
from terrazzo.integrations.torch.stored import Recordable
from terrazzo.ops import linear


class _Sharded(Recordable):
    """Wraps a rank's `local` layer. `runs` has every rank's range of the sharded axis."""

    def __init__(self, local: Any, runs: Sequence[range], ranks: Ranks) -> None:
        super().__init__()
        self.local, self.runs, self.ranks = local, runs, ranks

    def _refuse_gradients(self, *inputs: Tensor) -> None:
        if wants_gradient(*inputs, *self.local._parameters.values()):
            raise ValueError("a model that is split over ranks has no gradients; use torch.no_grad()")

    def extra_repr(self) -> str:
        own = self.runs[self.ranks.rank]
        return f"{own.start}:{own.stop} of {self.runs[-1].stop}"


class RowParallelLinear(_Sharded):
    """A linear layer sharded along K. It takes its shard of x, and all-reduces results in float32."""

    def forward(self, x: Tensor) -> Tensor:
        self._refuse_gradients(x)
        local = self.local
        bias = local.bias if self.ranks.rank == 0 else None
        partial = linear(x, local.weight, bias, torch.float32, local.precision)
        return run_collective(x.new_empty(partial.shape), self.ranks.all_reduce, [partial])


class ColumnParallelLinear(_Sharded):
    """A linear layer sharded along N. It takes all of x, and all-gathers the results."""

    @property
    def out_features(self) -> int:
        return self.runs[-1].stop

    def forward(self, x: Tensor) -> Tensor:
        self._refuse_gradients(x)
        return run_collective(
            x.new_empty((*x.shape[:-1], self.out_features)), self._all_gather, [self.local.forward(x)]
        )

    def _all_gather(self, piece: Tensor) -> Tensor:
        return self.ranks.all_gather_columns(piece, self.runs)


class VocabParallelEmbedding(_Sharded):
    """An embedding sharded by token. Other ranks' rows are zero until the all-reduce."""

    def __init__(self, local: Any, runs: Sequence[range], ranks: Ranks) -> None:
        super().__init__(local, runs, ranks)
        self.num_embeddings, self.embedding_dim = runs[-1].stop, local.embedding_dim
        local.num_embeddings, local.padding_idx = local.weight.shape[0], None

    @property
    def activation_type(self) -> Tensor:
        empty: Tensor = self.local.activation_type
        return empty

    def forward(self, input: Tensor) -> Tensor:
        self._refuse_gradients()
        return run_collective(
            self.activation_type.new_empty((*input.shape, self.embedding_dim)), self._rows, [input]
        )

    def _rows(self, tokens: Tensor) -> Tensor:
        if len(unknown := tokens[(tokens < 0) | (tokens >= self.num_embeddings)]):
            raise IndexError(
                f"a token is {int(unknown[0])}; it should be from 0 to {self.num_embeddings - 1}"
            )
        own = self.runs[self.ranks.rank]
        nearest = tokens.clamp(own.start, own.stop - 1)
        rows = self.local.forward(nearest - own.start).float()
        return self.ranks.all_reduce(rows.masked_fill_((nearest != tokens)[..., None], 0))


class AllReduceExperts(_Sharded):
    """A layer sharded by expert, for ranks that all have every token and so only all-reduce the results."""

    mask: Tensor

    def __init__(self, local: Any, runs: Sequence[range], ranks: Ranks) -> None:
        super().__init__(local, runs, ranks)
        self.num_experts = runs[-1].stop
        self.register_buffer("mask", expert_mask(runs[ranks.rank], self.num_experts, "cpu"), persistent=False)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self._refuse_gradients(hidden_states, top_k_weights)
        partial = partial_sums(self.local, hidden_states, top_k_weights, top_k_index, self.mask)
        return run_collective(hidden_states.new_empty(partial.shape), self.ranks.all_reduce, [partial])
