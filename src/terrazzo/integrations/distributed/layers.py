"""Layers of which each rank holds a share. Each gives every rank the whole result.

None has a `weight`: code that reached for one would take a share for the whole.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from terrazzo.integrations.distributed.experts import expert_mask, partial_sums
from terrazzo.integrations.distributed.ranks import Ranks
from terrazzo.integrations.distributed.recording import fill
from terrazzo.integrations.torch.recordable import Recordable
from terrazzo.ops import linear
from terrazzo.ops.inputs import wants_gradient


class _Split(Recordable):
    """`runs` has each rank's part of the axis that is cut."""

    def __init__(self, local: Any, runs: Sequence[range], ranks: Ranks) -> None:
        super().__init__()
        self.local, self.runs, self.ranks = local, runs, ranks

    def _refuse_gradients(self, *inputs: Tensor) -> None:
        if wants_gradient(*inputs, *self.local._parameters.values()):
            raise ValueError("a model that is split over ranks has no gradients; use torch.no_grad()")

    def extra_repr(self) -> str:
        own = self.runs[self.ranks.rank]
        return f"{own.start}:{own.stop} of {self.runs[-1].stop}"


class SummedLinear(_Split):
    """Has some columns of the matrix, and takes those of x. Partial results stay in float32."""

    def forward(self, x: Tensor) -> Tensor:
        self._refuse_gradients(x)
        local = self.local
        bias = local.bias if self.ranks.rank == 0 else None
        partial = linear(x, local.weight, bias, torch.float32, local.precision)
        return fill(x.new_empty(partial.shape), self.ranks.total, [partial])


class GatheredLinear(_Split):
    """Has some rows of the matrix, and takes all of x."""

    @property
    def out_features(self) -> int:
        return self.runs[-1].stop

    def forward(self, x: Tensor) -> Tensor:
        self._refuse_gradients(x)
        return fill(x.new_empty((*x.shape[:-1], self.out_features)), self._joined, [self.local.forward(x)])

    def _joined(self, piece: Tensor) -> Tensor:
        leading = piece.shape[:-1]
        pieces = self.ranks.gather(piece.flatten(), [leading.numel() * len(run) for run in self.runs])
        return torch.cat(
            [each.view(*leading, len(run)) for each, run in zip(pieces, self.runs, strict=True)], -1
        )


class SummedEmbedding(_Split):
    """Has the rows of some tokens."""

    def __init__(self, local: Any, runs: Sequence[range], ranks: Ranks) -> None:
        super().__init__(local, runs, ranks)
        self.num_embeddings, self.embedding_dim = runs[-1].stop, local.embedding_dim
        local.num_embeddings, local.padding_idx = len(local.weight), None

    @property
    def activation_type(self) -> Tensor:
        empty: Tensor = self.local.activation_type
        return empty

    def forward(self, input: Tensor) -> Tensor:
        self._refuse_gradients()
        return fill(self.activation_type.new_empty((*input.shape, self.embedding_dim)), self._rows, [input])

    def _rows(self, tokens: Tensor) -> Tensor:
        if len(unknown := tokens[(tokens < 0) | (tokens >= self.num_embeddings)]):
            raise IndexError(
                f"a token is {int(unknown[0])}; it should be from 0 to {self.num_embeddings - 1}"
            )
        own = self.runs[self.ranks.rank]
        nearest = tokens.clamp(own.start, own.stop - 1)
        rows = self.local.forward(nearest - own.start).float()
        return self.ranks.total(rows.masked_fill_((nearest != tokens)[..., None], 0))


class SummedExperts(_Split):
    """Has some of the experts. Every rank has all the tokens already, so only results travel."""

    mask: Tensor

    def __init__(self, local: Any, runs: Sequence[range], ranks: Ranks) -> None:
        super().__init__(local, runs, ranks)
        self.num_experts = runs[-1].stop
        self.register_buffer("mask", expert_mask(runs[ranks.rank], self.num_experts, "cpu"), persistent=False)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self._refuse_gradients(hidden_states, top_k_weights)
        partial = partial_sums(self.local, hidden_states, top_k_weights, top_k_index, self.mask)
        return fill(hidden_states.new_empty(partial.shape), self.ranks.total, [partial])
