"""The matrix that expands DeepSeek's latent to keys and values, cut up by head. It stays quantised."""

from typing import Any

import torch

import terrazzo as tz
from terrazzo.formats import get_scheme
from terrazzo.integrations.torch.parts import Parts, member, unpacked_parts
from terrazzo.ops import QuantizedTensor, batched_linear
from terrazzo.ops.gemm.transposed import linear_transposed


def _split(matrix: torch.Tensor, heads: int, key_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    stack = torch.unflatten(matrix, 0, (heads, -1))
    return stack[:, :key_rows], stack[:, key_rows:]


def _split_by_rows(weight: QuantizedTensor, heads: int, key_width: int) -> list[Any]:
    """Blocks may straddle heads, so each row gets its own copy of their scales."""
    (data, scale, extra), scheme = unpacked_parts(weight), weight.scheme
    height, width = scheme.block
    if height != 1:
        scale = scale.repeat_interleave(height or len(data), 0)[: len(data)]
        scheme = get_scheme("fp8-row" if width is None else f"fp8-group{width}")
    extras: Any = extra, extra
    if extra is not None and scheme.extra == "offset":
        extras = [each.contiguous() for each in _split(extra, heads, key_width)]
    elif extra is not None:
        extras = [extra.reshape(1, 1, 1).repeat(heads, 1, 1)] * 2
    halves = zip(_split(data, heads, key_width), _split(scale, heads, key_width), extras, strict=True)
    return [
        Parts(codes.contiguous(), scales.contiguous(), other, scheme.name).packed()
        for codes, scales, other in halves
    ]


class Absorption:
    """`weight` is [H * (key + value), latent]. Operands and results are [H, B, width]."""

    def __init__(self, weight: Any, heads: int, key_width: int) -> None:
        self._latent_width = weight.shape[1]
        self._transposed_keys: Any = None
        self._values: Any
        if not isinstance(weight, QuantizedTensor):
            keys, self._values = _split(weight.detach(), heads, key_width)
            self._transposed_keys = keys.mT
            return
        height, width = weight.scheme.block
        if height and height == width and key_width % height == weight.shape[0] // heads % height == 0:
            keys, values = _split(weight.data, heads, key_width)
            key_scales, value_scales = _split(weight.scale, heads, key_width // height)
            self._transposed_keys = QuantizedTensor(keys.mT, key_scales.mT, weight.scheme).packed()
            self._values = QuantizedTensor(values, value_scales, weight.scheme).packed()
        else:  # scales that run along rows have no transposed form
            keys, self._values = _split_by_rows(weight, heads, key_width)
            self._keys = [member(keys, head) for head in range(heads)]

    def to_latent(self, queries: torch.Tensor) -> Any:
        if self._transposed_keys is not None:
            return batched_linear(queries, self._transposed_keys)
        results = queries.new_empty((*queries.shape[:2], self._latent_width))
        for result, query, keys in zip(results, queries, self._keys, strict=True):
            tz.copy(result, linear_transposed(query, keys))
        return results

    def to_values(self, latents: torch.Tensor) -> Any:
        return batched_linear(latents, self._values)
