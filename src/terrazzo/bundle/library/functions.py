"""Functions that a bundle spells otherwise than `tz.ops` does. They are shipped, and run only there."""

import weakref
from typing import Any

from terrazzo.host.tensors import adopt, fast_keys
from terrazzo.ops.gemm.operator import linear as _linear
from terrazzo.ops.quantized_tensor import QuantizedTensor

# By the id of the codes, for as long as they live: what they and their scales were, and the pair.
_paired: dict[int, tuple[Any, QuantizedTensor]] = {}


def paired(codes: Any, scale: Any, scheme: str = "fp8-block128") -> QuantizedTensor:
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
    weights = weight if weight_scale is None else paired(weight, weight_scale, scheme)
    return _linear(x, weights, bias, out_dtype, precision)
