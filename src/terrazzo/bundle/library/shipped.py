"""What a bundle has that `tz.ops` lacks: `linear` on bare codes, and layers for `kernels.kernelize`.

They are shipped, and run only there. Each layer reads the attributes of the transformers module it replaces.
"""

import weakref
from typing import Any

import torch

from terrazzo.host.tensors import adopt, fast_keys
from terrazzo.ops.fused_moe.operator import moe
from terrazzo.ops.gemm.operator import linear as _linear
from terrazzo.ops.quantized_tensor import QuantizedTensor
from terrazzo.ops.rowwise.activations import silu_mul
from terrazzo.ops.rowwise.norms import rms_norm

_GATE_OPTIONS = ("limit", "swiglu_alpha", "gate_softcap", "up_softcap")
# By the id of the codes, for as long as they live: what they and their scales were, and the pair.
_paired: dict[int, tuple[Any, QuantizedTensor]] = {}


def _pair_of(codes: Any, scale: Any, scheme: str = "fp8-block128") -> QuantizedTensor:
    """Codes and their scales as a QuantizedTensor. It is cached, since building one outlasts a small GEMM."""
    try:
        key = fast_keys[type(codes)](codes), fast_keys[type(scale)](scale), scheme
    except (KeyError, RuntimeError):  # of a new kind, or wrong: the checks will say
        for name, each in {"weight": codes, "weight_scale": scale}.items():
            adopt(each, name)[1].read(each, name)
        key = fast_keys[type(codes)](codes), fast_keys[type(scale)](scale), scheme
    known = _paired.get(id(codes))
    if known is None or known[0] != key:
        pair = QuantizedTensor(codes.detach(), scale.detach(), scheme)
        if known is None:
            weakref.finalize(codes, _paired.pop, id(codes), None)
        known = _paired[id(codes)] = key, pair
    return known[1]


def linear(
    x: Any,
    weight: Any,
    weight_scale: Any = None,
    bias: Any = None,
    *,
    scheme: str = "fp8-block128",
    out_dtype: Any = None,
    precision: str = "exact",
) -> Any:
    """`x @ weight.T + bias`, for x of shape [..., K], a weight of shape [N, K] and a bias of shape [N].

    With `weight_scale`, `weight` holds codes of `scheme`: by default FP8, with a scale for each 128 x 128.
    Without, it is a QuantizedTensor or a float matrix. The rest is as in `tz.ops.linear`.
    """
    weights = weight if weight_scale is None else _pair_of(weight, weight_scale, scheme)
    return _linear(x, weights, bias, out_dtype, precision)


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
        first = _pair_of(self.gate_up_proj, self.gate_up_proj_scale_inv)
        second = _pair_of(self.down_proj, self.down_proj_scale_inv)
        return moe(hidden_states, first, second, top_k_weights.float(), top_k_index.int())


class RMSNorm(torch.nn.Module):
    has_backward = False

    def forward(self: Any, hidden_states: Any) -> Any:
        return rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)


class SiluAndMul(torch.nn.Module):
    has_backward = False

    def forward(self, x: Any) -> Any:
        return silu_mul(*x.chunk(2, -1))
