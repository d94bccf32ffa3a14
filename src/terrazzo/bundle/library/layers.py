"""Layers for `kernels.kernelize`. Each reads the attributes of the transformers module that it stands for."""

from typing import Any

import torch

from terrazzo.bundle.library.functions import linear, paired
from terrazzo.ops.fused_moe.operator import moe
from terrazzo.ops.rowwise.activations import silu_mul
from terrazzo.ops.rowwise.norms import rms_norm

_GATE_OPTIONS = ("limit", "swiglu_alpha", "gate_softcap", "up_softcap")


def _require_blocks_of_128(module: Any) -> None:
    """Check the module's block size, since other sizes can give scales of the same shape."""
    if tuple(getattr(module, "block_size", None) or (128, 128)) != (128, 128):
        raise ValueError(f"block_size is {module.block_size}; it should be (128, 128)")


class FP8Linear(torch.nn.Module):
    has_backward = False

    def forward(self: Any, input: Any) -> Any:
        _require_blocks_of_128(self)
        return linear(input, self.weight, getattr(self, "weight_scale_inv", None), self.bias)


class FP8Experts(torch.nn.Module):
    has_backward = False

    def forward(self: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        _require_blocks_of_128(self)
        if "silu" not in (activation := type(getattr(self, "act_fn", torch.nn.SiLU())).__name__).lower():
            raise ValueError(f"act_fn is a {activation}; it should be SiLU")
        for name in _GATE_OPTIONS:
            if (value := getattr(self, name, None)) is not None:
                raise ValueError(f"{name} is {value}; it should be None, since this layer has the plain gate")
        first = paired(self.gate_up_proj, self.gate_up_proj_scale_inv)
        second = paired(self.down_proj, self.down_proj_scale_inv)
        return moe(hidden_states, first, second, top_k_weights.float(), top_k_index.int())


class RMSNorm(torch.nn.Module):
    has_backward = False

    def forward(self: Any, hidden_states: Any) -> Any:
        return rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)


class SiluAndMul(torch.nn.Module):
    has_backward = False

    def forward(self, x: Any) -> Any:
        return silu_mul(*x.chunk(2, -1))
