"""Our logits against those of stock transformers on the same weights, dequantised to float32."""

from dataclasses import dataclass
from typing import Any

import torch

from terrazzo.integrations.transformers.experts import Experts
from terrazzo.integrations.transformers.layers import QuantizedLinear
from terrazzo.ops import QuantizedTensor

LIMIT = 1e-3
# Where the last expert that is chosen leads the next by less than this, rounding may choose either.
NEAR_TIE = 1e-4


@dataclass(frozen=True)
class Accuracy:
    """The relative L2 error at the worst position, apart from and among those with a router's near-tie."""

    positions: int
    error: float
    near_ties: int
    error_at_near_ties: float

    @property
    def is_met(self) -> bool:
        return self.error <= LIMIT


def _dequantize_into(stock: Any, ours: Any) -> None:
    for name, module in ours.named_modules():
        if isinstance(module, QuantizedLinear):
            stock.get_submodule(name).weight = torch.nn.Parameter(module.weight.dequantize())
        elif isinstance(module, Experts) and isinstance(module.w1, QuantizedTensor):
            theirs, first, second = stock.get_submodule(name), module.w1.dequantize(), module.w2.dequantize()
            if theirs.has_gate and not theirs.is_concatenated:
                first = torch.stack(first.chunk(2, 1), 2).flatten(1, 2)
            stacks = theirs.gate_up_proj if theirs.has_gate else theirs.up_proj, theirs.down_proj
            for stack, values in zip(stacks, (first, second), strict=True):
                stack.copy_(values.mT if theirs.is_transposed else values)


@torch.no_grad()
def measure_accuracy(ours: Any, stock: Any, tokens: torch.Tensor) -> Accuracy:
    """Overwrites the weights of `stock`. Ours takes half the tokens as a prompt, and the rest one by one."""
    _dequantize_into(stock, ours)
    count, chosen = tokens.shape[1], getattr(stock.config, "num_experts_per_tok", 0)
    expected = stock(tokens, **({"output_router_logits": True} if chosen else {}))
    steps = [ours(tokens[:, : count // 2], use_cache=True)]
    for token in torch.split(tokens[:, count // 2 :], 1, 1):
        steps.append(ours(token, cache=steps[-1].cache, use_cache=True))
    actual, wanted = torch.cat([each.logits[0] for each in steps]).double(), expected.logits[0].double()
    errors = (actual - wanted).norm(dim=-1) / wanted.norm(dim=-1)

    is_tied = torch.zeros(count, dtype=torch.bool)
    for logits in expected.router_logits if chosen else ():
        gaps = -logits.sort(descending=True).values.diff()
        is_tied |= (gaps[:, chosen - 1 : chosen] < NEAR_TIE).any(1)
    clear, tied = (float(errors.where(each, 0).max()) for each in (~is_tied, is_tied))
    return Accuracy(count, clear, int(is_tied.sum()), tied)
