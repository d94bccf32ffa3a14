"""Grouped-query attention, from a layer's projections to its output."""

from typing import Any

import torch

from terrazzo.integrations.transformers.running.parts import (
    checked_linear,
    checked_norm,
    normalize,
    project,
    project_each,
    require,
)
from terrazzo.integrations.transformers.running.step import Step
from terrazzo.ops import attention
from terrazzo.ops.attn.gqa.cache import MAX_WIDTH
from terrazzo.ops.rowwise.rotary.appending import rotate_and_append


class GroupedQuery:
    """A layer's share of the cache is [B, heads, S, width]: the keys' heads, and then the values'."""

    serves_prompts = True

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        layers = module.q_proj, module.k_proj, module.v_proj, module.o_proj
        *self.projections, self.output = map(checked_linear, layers)
        self.norms = [
            checked_norm(getattr(module, name), dtype)
            for name in ("q_norm", "k_norm")
            if hasattr(module, name)
        ]
        self.rotated_width = self.width = module.head_dim
        self.scale = module.scaling
        self.cache_shape = 2 * module.k_proj.out_features // self.width, self.width
        require(self.width <= MAX_WIDTH, f"heads are {self.width} wide")

    @staticmethod
    def keys_and_values(cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """As transformers holds them, with any leading axes."""
        return cache.chunk(2, -3)

    def prepare(self, step: Step, capacity: int) -> None:
        """Nothing more depends on the step."""

    def __call__(self, x: torch.Tensor, step: Step, cache: torch.Tensor) -> torch.Tensor:
        q, k, v = (step.heads(each, self.width) for each in project_each(self.projections, x))
        if self.norms:
            q, k = map(normalize, self.norms, (q, k))
        keys, values = cache.transpose(1, 2).chunk(2, 2)
        q = rotate_and_append((q, k, v), (keys, values), step.angles, step.past)
        mixed = attention(q, keys, values, lengths=step.lengths, starts=step.padding, scale=self.scale)
        return project(self.output, mixed.view(len(x), -1))
