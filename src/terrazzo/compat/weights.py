"""Weights in a GPU library's layout, converted for the CPU once and kept for as long as they live."""

import ctypes
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from terrazzo.compat.shuffles import WEIGHTS
from terrazzo.diagnostics import warn_once
from terrazzo.host.scopes import on_host
from terrazzo.host.tensors import plain_tensors
from terrazzo.ops import QuantizedTensor

SAMPLES = 1024
# A tensor of up to this many bytes is compared in full.
SMALL = 16 << 10
# So many conversions in a row are no reload of the weights.
_MANY_MISSES = 3


@dataclass
class _Entry:
    """A conversion: what its inputs were, its result, and how many calls in a row have had to convert."""

    state: object
    result: Any
    misses: int


# By the weights' storage, then by the view of it and the conversion.
_kept: weakref.WeakKeyDictionary[Any, dict[Hashable, _Entry]] = weakref.WeakKeyDictionary()


def forget_weights() -> None:
    """Drops every converted copy. Needed only after a write that autograd's version counter cannot see."""
    _kept.clear()


def _state(tensor: Tensor) -> object:
    """Changes when the tensor does. Writes through `.data` leave its version alone, so it is also sampled."""
    shape, strides, address = tensor.shape, tensor.stride(), tensor.data_ptr()
    reach = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
    size = (reach + 1) * tensor.itemsize if tensor.numel() else 0
    if size <= SMALL:
        return tensor.dtype, shape, strides, ctypes.string_at(address, size) if size else b""
    step = (size - 8) // (SAMPLES - 1)
    memory = memoryview((ctypes.c_char * size).from_address(address))
    sample = np.ndarray(SAMPLES, np.uint64, memory, strides=(step,)).tobytes()
    return tensor.dtype, shape, strides, sample, address, tensor.is_inference() or tensor._version


def converted(convert: Callable[..., Any], codes: Tensor, *more: Any) -> Any:
    """`convert(codes, *more)`, which must not share memory with `codes`."""
    tensors = [codes, *[each for each in more if isinstance(each, Tensor)]]
    if not all(each.is_cpu and each.data_ptr() for each in tensors):
        result = convert(codes, *more)
        if not codes.is_cpu and plain_tensors(result)[0].data_ptr() != codes.data_ptr():
            warn_once("weights are copied on every call: a GPU reads only shuffled, unpadded codes in place")
        return result
    entries = _kept.setdefault(codes.untyped_storage(), {})
    key = convert, codes.storage_offset(), codes.shape, *[each for each in more if not torch.is_tensor(each)]
    with on_host("converting weights from another library's layout"):  # any stream may use the result
        state = [_state(each) for each in tensors]
        if (entry := entries.get(key)) is None or entry.state != state:
            entry = entries[key] = _Entry(state, convert(codes, *more), entry.misses + 1 if entry else 1)
        else:
            entry.misses = 0
    if entry.misses >= _MANY_MISSES:
        warn_once("weights are converted again on every call, since they or their scales keep changing")
    return entry.result


def from_shuffled(codes: Tensor, scale: Tensor, scheme: str, name: str, depth: int | None = None) -> Any:
    """`depth` drops the padding after that many codes of each row. A GPU reads this order as it is."""
    if marking(codes) is False:
        raise ValueError(f"{name}.is_shuffled is False; this function takes shuffled weights")
    check_order(codes, name, False)
    if not codes.is_cpu and depth in (None, codes.shape[-1]):
        return QuantizedTensor.from_shuffled(codes, scale, scheme)
    return QuantizedTensor(WEIGHTS.undo(codes, name)[..., :depth], scale, scheme).packed()


def mark_shuffled(tensor: Tensor, is_interleaved: bool = False, is_readable: bool = True) -> Tensor:
    """The storage is marked too, since views and Parameters share that but lose a tensor's attributes."""
    vars(tensor)["is_shuffled"] = True
    vars(tensor.untyped_storage()).update(
        is_shuffled=True, is_interleaved=is_interleaved, is_readable=is_readable
    )
    return tensor


def marking(tensor: Tensor, name: str = "is_shuffled") -> bool | None:
    """None if nothing is known."""
    return getattr(tensor, name, getattr(tensor.untyped_storage(), name, None))


def check_order(shuffled: Tensor, name: str, is_interleaved: bool) -> None:
    """Every order has the same shape, so only the marks can tell them apart."""
    if marking(shuffled, "is_readable") is False:
        raise ValueError(
            f"{name} was shuffled in an order that Terrazzo does not read; "
            "weights should be in that of layout=(16, 16) without use_int4, and scales in shuffle_scale's"
        )
    if marking(shuffled, "is_interleaved") not in (None, is_interleaved):
        raise ValueError(
            f"{name} was shuffled with gate_up={not is_interleaved}, which its use or gate_mode contradicts"
        )


def unshuffled(weights: Tensor, name: str) -> Tensor:
    """For functions that take only plain weights."""
    if marking(weights):
        raise ValueError(f"{name} is shuffled; this function takes plain weights")
    return weights
