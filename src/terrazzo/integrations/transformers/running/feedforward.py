"""The second half of a decoder's layer: a gated MLP, or experts."""

from typing import Any

import torch

from terrazzo.integrations.torch.recordable import Recordable
from terrazzo.integrations.transformers.experts import Experts
from terrazzo.integrations.transformers.running.layerwise import is_gated_mlp
from terrazzo.integrations.transformers.running.parts import (
    checked_linear,
    checked_stock,
    project,
    project_each,
    require,
)
from terrazzo.integrations.transformers.running.routers import is_known_router, route
from terrazzo.integrations.transformers.running.step import Step
from terrazzo.integrations.transformers.stock import activation_name
from terrazzo.ops import gather_scale, moe_route, scatter_add, silu_mul


class Dense:
    def __init__(self, mlp: Any) -> None:
        require(is_gated_mlp(mlp), f"an MLP is a {type(mlp).__name__}")
        require(activation_name(mlp.act_fn) == "silu", f"the activation is {type(mlp.act_fn).__name__}")
        *self.gate_and_up, self.down = map(checked_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))

    def __call__(self, x: torch.Tensor, step: Step) -> torch.Tensor:
        return project(self.down, silu_mul(*project_each(self.gate_and_up, x)))


class Sparse:
    """DeepSeek adds experts that every token takes, and Qwen2 gives those a gate."""

    def __init__(self, block: Any, prefix: str) -> None:
        checked_stock(block, f"{prefix}SparseMoeBlock", f"{prefix}MoE")
        self.router, self.experts = block.router if hasattr(block, "router") else block.gate, block.experts
        require(is_known_router(self.router), f"a router is a {type(self.router).__name__}")
        is_known = type(self.experts) is Experts or isinstance(self.experts, Recordable)
        require(is_known, f"the experts are a {type(self.experts).__name__}")
        shared = getattr(block, "shared_experts", getattr(block, "shared_expert", None))
        self.shared = None if shared is None else Dense(shared)
        gate = getattr(block, "shared_expert_gate", None)
        self.shared_gate = None if gate is None else checked_linear(gate)

    def __call__(self, x: torch.Tensor, step: Step) -> torch.Tensor:
        _, weights, ids = route(self.router, x)
        result: torch.Tensor = self.experts.forward(x, ids, weights)
        if self.shared is not None:
            shared = self.shared(x, step)
            if self.shared_gate is not None:
                gates, _ = moe_route(project(self.shared_gate, x), 1, score="sigmoid")
                shared = gather_scale(shared, step.rows, gates.view(-1))
            scatter_add(result, shared, step.rows)
        return result
