"""Expert parallelism: tokens travel to the ranks that hold their experts, and results travel back."""

from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from terrazzo.integrations.distributed.ranks import Ranks
from terrazzo.integrations.distributed.recording import fill
from terrazzo.integrations.torch import Experts
from terrazzo.integrations.torch.recordable import Recordable
from terrazzo.integrations.torch.stored import device_of
from terrazzo.ops import moe, scatter_add
from terrazzo.ops.fused_moe.arguments import MAX_EXPERTS, read_choices, whole_number
from terrazzo.ops.inputs import Input, refuse_gradient

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def expert_mask(own: range, experts: int, device: Any) -> Tensor:
    return torch.tensor([each in own for each in range(experts)], dtype=torch.int32, device=device)


def partial_sums(local: Experts, x: Tensor, weights: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    """What one rank's experts add to each token. It is in float32, so that the total is rounded once."""
    options = {"bias1": local.bias1, "bias2": local.bias2, "out_dtype": torch.float32, **local.options}
    result: Tensor = moe(x, local.w1, local.w2, weights, ids, expert_mask=mask, **options)
    return result


class ParallelExperts(Recordable):
    """One layer of experts, of which each rank holds some, and to which each brings tokens of its own.

    Experts are numbered through the ranks, in their order. Every rank constructs it, and every rank makes
    each call, if need be with no tokens. There is no gradient.
    """

    mask: Tensor
    ends: Tensor

    def __init__(self, local: Experts, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        if not isinstance(local, Experts):
            raise TypeError(f"local is a {type(local).__name__}; it should be this rank's Experts")
        self.local, self.ranks, device = local, Ranks(group), device_of(local.w2)
        counts, depths = zip(*self.ranks.numbers(*local.w2.shape[:2], device=device), strict=True)
        if len(set(depths)) > 1:
            raise ValueError(f"the ranks' experts take tokens of widths {list(depths)}; they should agree")
        self.num_experts = whole_number(sum(counts), "the number of experts on all ranks", 1, MAX_EXPERTS)
        ends = list(accumulate(counts))
        own = range(ends[self.ranks.rank] - local.num_experts, ends[self.ranks.rank])
        self.register_buffer("mask", expert_mask(own, self.num_experts, device), persistent=False)
        self.register_buffer("ends", torch.tensor(ends, device=device), persistent=False)

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        tokens = Input(x, "x").with_shape("T", self.local.w2.shape[1]).without_gradient().shape[0]
        read_choices(topk_weights, topk_ids, tokens)
        for name, parameter in self.local.named_parameters():
            refuse_gradient(parameter, name)
        return fill(x.new_empty(x.shape), self._there_and_back, [x, topk_weights, topk_ids])

    def _there_and_back(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        # A token goes to a rank once, however many of its experts are there.
        owners = torch.bucketize(ids.contiguous(), self.ends, right=True).masked_fill_(ids < 0, -1)
        is_wanted = (owners == torch.arange(self.ranks.count, device=x.device)[:, None, None]).any(-1)
        tokens, sent = is_wanted.nonzero()[:, 1].contiguous(), is_wanted.sum(1).tolist()
        received = self._announce(sent, x, ids)

        # Ids and weights ride in the same message, since its latency costs more than its bytes.
        fields = ids.clamp(min=-1).int(), weights.float(), x
        rows = torch.cat([_retyped(each[tokens], torch.uint8) for each in fields], 1)
        widths = [each.shape[1] * each.itemsize for each in fields]
        arrived = self.ranks.exchange(rows, sent, received).split(widths, 1)  # type: ignore[no-untyped-call]
        ids, weights, inputs = map(_retyped, arrived, [each.dtype for each in fields])

        results = partial_sums(self.local, inputs, weights, ids, self.mask)
        total = x.new_zeros(x.shape, dtype=torch.float32)
        scatter_add(total, self.ranks.exchange(results, received, sent), tokens)
        return total

    def _announce(self, sent: list[int], x: Tensor, ids: Tensor) -> list[int]:
        """How many tokens each rank will send here. What is wrong on one rank is raised on all."""
        form = _FLOATS.index(x.dtype), ids.shape[1], int(ids.max()) if ids.numel() else 0
        headers = self.ranks.swap(torch.tensor([[count, *form] for count in sent], device=x.device))
        received, dtypes, slots, highest = headers.T.tolist()
        if len(set(dtypes)) > 1:
            raise ValueError(
                f"the ranks' x have the dtypes {[_FLOATS[n] for n in dtypes]}; they should agree"
            )
        if len(set(slots)) > 1:
            raise ValueError(f"the ranks' topk_ids have {slots} columns; they should agree")
        if (worst := max(highest)) >= self.num_experts:
            raise ValueError(
                f"topk_ids holds {worst} on rank {highest.index(worst)}; there are {self.num_experts} experts"
            )
        return list(received)

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts on {self.ranks.count} ranks"


def _retyped(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """A new matrix with the same bytes in each row. `view` alone refuses some that are empty, or slices."""
    rows, columns = matrix.shape
    result = matrix.new_empty((rows, columns * matrix.itemsize // dtype.itemsize), dtype=dtype)
    if matrix.numel():
        result.view(matrix.dtype).copy_(matrix)
    return result


class TravellingExperts(ParallelExperts):
    """With the arguments in transformers' order."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, top_k_weights, top_k_index)
