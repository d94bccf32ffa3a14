"""Llama 4's mixture of experts, in the form that transformers gives those of other models.

Its own runs every expert on every token, with the tokens scaled by the router's scores, most of them zero.
"""

from typing import Any

import torch
from torch import nn

from terrazzo.integrations.transformers.stock import modeling, same_code


class Llama4Moe(nn.Module):
    """Has the children of a `Llama4TextMoe`, and calls the experts with the router's top k."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.experts, self.router, self.shared_expert = (
            original.experts,
            original.router,
            original.shared_expert,
        )

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        ids = logits.topk(self.router.top_k).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits


def is_llama4_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts" and same_code(
        type(module).forward, modeling("llama4").Llama4TextExperts.forward
    )
