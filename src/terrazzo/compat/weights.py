"""Weights in a GPU library's layout, converted for the CPU once and kept for as long as they live."""

import ctypes
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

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
# This many consecutive misses are more than a reload of the weights would cause.
_MANY_MISSES = 3


@dataclass
class _Entry:
    """A cached conversion: its inputs' fingerprints, its result, and its consecutive cache misses."""

    fingerprint: object
    result: Any
    misses: int


# By the weights' storage, then by the view of it and the conversion.
_cache: weakref.WeakKeyDictionary[Any, dict[Hashable, _Entry]] = weakref.WeakKeyDictionary()


def forget_weights() -> None:
    """Drops every converted copy. Needed only after a write that autograd's version counter cannot see."""
    _cache.clear()


def _fingerprint(tensor: Tensor) -> object:
    """Fingerprint a tensor by its version and a sample, since writes through `.data` keep the version."""
    shape, strides, address = tensor.shape, tensor.stride(), tensor.data_ptr()
    reach = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
    size = (reach + 1) * tensor.itemsize if tensor.numel() else 0
    if size <= SMALL:
        return tensor.dtype, shape, strides, ctypes.string_at(address, size) if size else b""
    words = memoryview((ctypes.c_char * (size & -8)).from_address(address)).cast("B").cast("Q")
    sample = words[:: len(words) // SAMPLES].tobytes()
    return tensor.dtype, shape, strides, sample, address, tensor.is_inference() or tensor._version


def converted(convert: Callable[..., Any], codes: Tensor, *more: Any) -> Any:
    """Cache `convert(codes, *more)` while the inputs stay the same. The result must not alias `codes`."""
    tensors = [codes, *[each for each in more if isinstance(each, Tensor)]]
    if not all(each.is_cpu and each.data_ptr() for each in tensors):
        result = convert(codes, *more)
        if not codes.is_cpu and plain_tensors(result)[0].data_ptr() != codes.data_ptr():
            warn_once("weights are copied on every call: a GPU reads only shuffled, unpadded codes in place")
        return result
    entries = _cache.setdefault(codes.untyped_storage(), {})
    key = convert, codes.storage_offset(), codes.shape, *[each for each in more if not torch.is_tensor(each)]
    with on_host("converting weights from another library's layout"):  # any stream may use the result
        fingerprint = [_fingerprint(each) for each in tensors]
        if (entry := entries.get(key)) is None or entry.fingerprint != fingerprint:
            entry = entries[key] = _Entry(
                fingerprint, convert(codes, *more), entry.misses + 1 if entry else 1
            )
        else:
            entry.misses = 0
    if entry.misses >= _MANY_MISSES:
        warn_once("weights are converted again on every call, since they or their scales keep changing")
    return entry.result


def from_shuffled(
    codes: Tensor, scale: Tensor, scheme: str, name: str, K: int | None = None
) -> QuantizedTensor:
    """Wrap (16, 16)-shuffled weights: in place on a GPU, and repacked on a CPU. `K` drops row padding."""
    if shuffle_flag(codes) is False:
        raise ValueError(f"{name}.is_shuffled is False; this function takes shuffled weights")
    check_order(codes, name, False)
    if not codes.is_cpu and K in (None, codes.shape[-1]):
        return QuantizedTensor.from_shuffled(codes, scale, scheme)
    return QuantizedTensor(WEIGHTS.undo(codes, name)[..., :K], scale, scheme).packed()


def mark_shuffled(tensor: Tensor, is_interleaved: bool = False, is_readable: bool = True) -> Tensor:
    """Flag a tensor as shuffled, and its storage too, since views and Parameters lose attributes."""
    vars(tensor)["is_shuffled"] = True
    vars(tensor.untyped_storage()).update(
        is_shuffled=True, is_interleaved=is_interleaved, is_readable=is_readable
    )
    return tensor


def shuffle_flag(tensor: Tensor, name: str = "is_shuffled") -> bool | None:
    """Read a flag that `mark_shuffled` sets, or None if the tensor has none."""
    return getattr(tensor, name, getattr(tensor.untyped_storage(), name, None))


def check_order(shuffled: Tensor, name: str, is_interleaved: bool) -> None:
    """Refuse a tensor that is flagged as shuffled in another order. Shapes cannot tell orders apart."""
    if shuffle_flag(shuffled, "is_readable") is False:
        raise ValueError(
            f"{name} was shuffled in an order that Terrazzo does not read; "
            "weights should be in that of layout=(16, 16) without use_int4, and scales in shuffle_scale's"
        )
    if shuffle_flag(shuffled, "is_interleaved") not in (None, is_interleaved):
        raise ValueError(
            f"{name} was shuffled with gate_up={not is_interleaved}, which its use or gate_mode contradicts"
        )


def unshuffled(weights: Tensor, name: str) -> Tensor:
    """Return the weights, or raise if they are flagged as shuffled."""
    if shuffle_flag(weights):
        raise ValueError(f"{name} is shuffled; this function takes plain weights")
    return weights
