"""Expert parallelism: an all-to-all dispatches tokens to their experts' ranks, and another combines them."""

from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from terrazzo.host.operands import Operand, refuse_gradient
from terrazzo.integrations.distributed.ranks import Ranks
from terrazzo.integrations.distributed.recording import run_collective
from terrazzo.integrations.torch import Experts
from terrazzo.integrations.torch.stored import Recordable, device_of
from terrazzo.ops import moe, scatter_add
from terrazzo.ops.checks import whole_number
from terrazzo.ops.fused_moe.operator import MAX_EXPERTS, check_top_k

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def expert_mask(own: range, experts: int, device: Any) -> Tensor:
    return torch.tensor([each in own for each in range(experts)], dtype=torch.int32, device=device)


def partial_sums(local: Experts, x: Tensor, weights: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    """Return what one rank's experts add to each token, in float32 so that the total is rounded once."""
    options = {"bias1": local.bias1, "bias2": local.bias2, "out_dtype": torch.float32, **local.options}
    result: Tensor = moe(x, local.w1, local.w2, weights, ids, expert_mask=mask, **options)
    return result


class ParallelExperts(Recordable):
    """An expert-parallel MoE layer: each rank holds some of the experts, and brings tokens of its own.

    Experts are numbered through the ranks, in rank order. Every rank constructs the layer, and every rank
    makes each call, if need be with no tokens. There is no gradient.

    Args:
        local: This rank's experts.
        group: The process group; by default, the one of all ranks.
    """

    mask: Tensor
    ends: Tensor

    def __init__(self, local: Experts, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        if not isinstance(local, Experts):
            raise TypeError(f"local is a {type(local).__name__}; it should be this rank's Experts")
        self.local, self.ranks, device = local, Ranks(group), device_of(local.w2)
        counts, hidden_sizes = zip(
            *self.ranks.all_gather_ints(*local.w2.shape[:2], device=device), strict=True
        )
        if len(set(hidden_sizes)) > 1:
            raise ValueError(
                f"the ranks' experts take tokens of widths {list(hidden_sizes)}; they should agree"
            )
        self.num_experts = whole_number(sum(counts), "the number of experts on all ranks", 1, MAX_EXPERTS)
        ends = list(accumulate(counts))
        own = range(ends[self.ranks.rank] - local.num_experts, ends[self.ranks.rank])
        self.register_buffer("mask", expert_mask(own, self.num_experts, device), persistent=False)
        self.register_buffer("ends", torch.tensor(ends, device=device), persistent=False)

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """Run this rank's tokens [T, D] through the experts `topk_ids` [T, k], and sum them by weight."""
        tokens = Operand(x, "x").check("T", self.local.w2.shape[1]).shape[0]
        check_top_k(Operand(topk_weights, "topk_weights"), Operand(topk_ids, "topk_ids"), tokens)
        for name, parameter in (("x", x), ("topk_weights", topk_weights), *self.local.named_parameters()):
            refuse_gradient(parameter, name)
        return run_collective(x.new_empty(x.shape), self._dispatch_and_combine, [x, topk_weights, topk_ids])

    def _dispatch_and_combine(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        # A token goes to a rank once, however many of its experts are there.
        owners = torch.bucketize(ids.contiguous(), self.ends, right=True).masked_fill_(ids < 0, -1)
        is_wanted = (owners == torch.arange(self.ranks.count, device=x.device)[:, None, None]).any(-1)
        tokens, sent = is_wanted.nonzero()[:, 1].contiguous(), is_wanted.sum(1).tolist()
        received = self._exchange_counts(sent, x, ids)

        # Ids and weights ride in the same message, since its latency costs more than its bytes.
        fields = ids.clamp(min=-1).int(), weights.float(), x
        rows = torch.cat([_bitcast(each[tokens], torch.uint8) for each in fields], 1)
        widths = [each.shape[1] * each.itemsize for each in fields]
        arrived = self.ranks.all_to_all(rows, sent, received).split(widths, 1)  # type: ignore[no-untyped-call]
        ids, weights, inputs = map(_bitcast, arrived, [each.dtype for each in fields])

        results = partial_sums(self.local, inputs, weights, ids, self.mask)
        total = x.new_zeros(x.shape, dtype=torch.float32)
        scatter_add(total, self.ranks.all_to_all(results, received, sent), tokens)
        return total

    def _exchange_counts(self, sent: list[int], x: Tensor, ids: Tensor) -> list[int]:
        """Return how many tokens each rank will send here. Bad input on any rank raises on all."""
        form = _FLOATS.index(x.dtype), ids.shape[1], int(ids.max()) if ids.numel() else 0
        headers = self.ranks.all_to_all_rows(
            torch.tensor([[count, *form] for count in sent], device=x.device)
        )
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


def _bitcast(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy each row's bytes into a matrix of another dtype; `view` refuses some empty or sliced ones."""
    rows, columns = matrix.shape
    result = matrix.new_empty((rows, columns * matrix.itemsize // dtype.itemsize), dtype=dtype)
    if matrix.numel():
        result.view(matrix.dtype).copy_(matrix)
    return result


class AllToAllExperts(ParallelExperts):
    """`ParallelExperts` with the arguments of `forward` in transformers' order."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, top_k_weights, top_k_index)
