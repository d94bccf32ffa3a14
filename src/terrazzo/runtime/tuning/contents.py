"""Saves, restores and compares what tensors hold."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from terrazzo.host.regions import Region
from terrazzo.host.tensors import adopt, numpy_dtype

Array = np.ndarray[Any, Any]

# A step of the format, or what another order of summation costs. Every other dtype has to match exactly.
TOLERANCES = {
    "float64": 1e-10,
    "float32": 1e-4,
    "float16": 2e-3,
    "bfloat16": 1e-2,
    "float8_e4m3fn": 0.125,
    "float8_e4m3fnuz": 0.125,
    "float8_e5m2": 0.25,
}
# Values from here up are taken for masks, and do not excuse errors in the rest of their row.
_HUGE = 1e9


class Contents:
    """The elements of a tensor, as unsigned words. The gaps between strided ones are never touched."""

    def __init__(self, tensor: Any, name: str) -> None:
        self.tensor, self.library = adopt(tensor, name)
        signature, (address, *geometry) = self.library.read(self.tensor, name)
        shape, strides = tuple(geometry[: signature.ndim]), tuple(geometry[signature.ndim :])
        self.device, self.dtype = signature.device, numpy_dtype(signature.dtype)
        self.region = Region(name, address, signature.dtype, shape, strides, is_written=True)

    def overlaps(self, other: Contents) -> bool:
        ours, theirs = self.region, other.region
        return ours.address < theirs.address + theirs.size and theirs.address < ours.address + ours.size

    def _on_host(self) -> Array:
        region, size = self.region, self.dtype.itemsize
        if not region.size:
            return np.empty(region.shape, f"u{size}")
        memory = memoryview((ctypes.c_char * region.size).from_address(region.address))
        strides = [stride * size for stride in region.strides]
        return np.ndarray(region.shape, f"u{size}", memory, region.first_element - region.address, strides)

    def _on_gpu(self) -> Any:
        if not hasattr(self.tensor, "data_ptr"):
            raise TypeError(
                f"{self.region.name} is a DLPack tensor on {self.device}; to be checked and restored in "
                "tuning it should be PyTorch's, as torch.from_dlpack gives"
            )
        return self.tensor.data.view(getattr(sys.modules["torch"], f"int{8 * self.dtype.itemsize}"))

    def get(self) -> Array:
        words: Array = self._on_host().copy() if self.device is None else self._on_gpu().cpu().numpy()
        return words.view(f"u{self.dtype.itemsize}")

    def put(self, words: Array) -> None:
        if self.device is None:
            self._on_host()[...] = words
        else:
            self._on_gpu().copy_(
                sys.modules["torch"].from_numpy(np.asarray(words).view(f"i{words.itemsize}"))
            )

    def values(self) -> Array:
        values: Array = self.get().view(self.dtype)
        return values


def _row_levels(values: Array) -> Array:
    """The mean magnitude, but for zeros and masks, along the last axis that has more than one element."""
    axis = max((axis for axis, size in enumerate(values.shape) if size > 1), default=-1)
    magnitudes = np.abs(values)
    counts = (magnitudes > 0) & (magnitudes < _HUGE)
    total = np.sum(magnitudes, axis, where=counts, keepdims=True)
    return np.asarray(total / np.maximum(counts.sum(axis, keepdims=True), 1))


def difference(name: str, found: Array, wanted: Array, tolerance: float | None) -> str | None:
    """Describe how `found` differs from `wanted` by more than the tolerance, or return None."""
    if not found.size:
        return None
    found, wanted = np.atleast_1d(found, wanted)
    is_float = found.dtype.kind not in "biu"
    with np.errstate(all="ignore"):
        if is_float:
            allowed = TOLERANCES.get(found.dtype.name, 0.0) if tolerance is None else tolerance
            # A wider reference may hold what overflows or underflows in the result's format.
            rounded = wanted.astype(np.float64).astype(found.dtype)
            found, wanted, rounded = (each.astype(np.float64) for each in (found, wanted, rounded))
            is_close = np.abs(found - wanted) <= allowed * (np.abs(wanted) + _row_levels(wanted))
            is_same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
            is_wrong = ~(is_same | (is_close & np.isfinite(wanted)))
        else:
            is_wrong = found != wanted
    if not is_wrong.any():
        return None
    first = np.unravel_index(is_wrong.argmax(), found.shape)
    return (
        f"{is_wrong.sum():,} of {found.size:,} elements differ; "
        f"{name}[{', '.join(map(str, first))}] is {found[first]}, and should be {wanted[first]}"
    )
