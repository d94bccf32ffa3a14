"""The in-memory form of packed weights on a CPU.

The codes keep their order: rows that lie far apart make the fastest streams, and no order of the bits
decodes in fewer instructions. What packing buys is rows that start on cache lines, huge pages, and the
knowledge that no code is NaN, without which the quick decoders have to look for one on every call.
"""

import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

import terrazzo as tz
from terrazzo.ops.gemm.decoders import NAN_MAGNITUDE, magnitude_codes
from terrazzo.runtime.tensors import numpy_dtype

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


def _aligned_bytes(size: int) -> np.ndarray[Any, Any]:
    """Huge pages back only the whole ones in the range, so no more memory is touched than is asked for."""
    if size < _HUGE_PAGE:
        memory = np.empty(size + _CACHE_LINE, np.uint8)
        return memory[-memory.ctypes.data % _CACHE_LINE :][:size]
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    with suppress(AttributeError, OSError):  # not Linux, or no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return memory[start : start + size]


@tz.kernel
def _copy_rows(source: tz.Tensor, destination: tz.Tensor, found_nan: tz.Tensor) -> None:
    row, largest = tz.program_id(0), tz.splat(0, _CACHE_LINE, tz.uint8)
    for start in range(0, source.shape[1], _CACHE_LINE):
        codes = source[row, tz.lanes(start, _CACHE_LINE)]
        destination[row, tz.lanes(start, _CACHE_LINE)] = codes
        largest = tz.maximum(largest, magnitude_codes(codes))
    if tz.max(largest) == NAN_MAGNITUDE:
        tz.atomic_max(found_nan, 0, 1)


@tz.program
def _copy_codes(source: tz.Tensor, destination: tz.Tensor, found_nan: tz.Tensor) -> None:
    if source.ndim == 2:
        _copy_rows[source.shape[0]](source, destination, found_nan)
    else:
        for index in range(source.shape[0]):
            _copy_codes(source[index], destination[index], found_nan)


def copy_codes(source: Any, destination: Any) -> bool:
    """Returns whether any code is NaN."""
    found_nan = np.zeros(1, np.int32)
    _copy_codes(source, destination, found_nan)
    return bool(found_nan[0])


def empty_packed(shape: tuple[int, ...], dtype: tz.DType) -> np.ndarray[Any, Any]:
    *leading, columns = shape
    padded = (*leading, tz.cdiv(columns, _CACHE_LINE) * _CACHE_LINE)
    return _aligned_bytes(prod(padded)).reshape(padded)[..., :columns].view(numpy_dtype(dtype))
