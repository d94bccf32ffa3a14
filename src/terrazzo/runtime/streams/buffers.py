"""The memory behind `Stream.empty` and `Stream.staging`."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_size_t, c_void_p
from math import prod
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import DType
from terrazzo.host import runtime
from terrazzo.host.tensors import as_dtype, numpy_dtype

KEPT_BYTES = 256 << 20  # of idle memory, in each cache
_MAX_BYTES = 1 << 60
_MAX_AXES = 32
_MAX_FREED = 64

_api = runtime.Functions(
    allocate=(c_void_p, c_void_p, c_size_t), free=(None, c_void_p, c_void_p), trim=(None, c_int64)
)
# Whether a buffer is PyTorch's, its dtype, and its length.
_Kind = tuple[bool, DType, int]


class Block:
    """Host memory that stays allocated for as long as a tensor, a queue or a graph refers to this."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        interface = {"data": (address, False), "typestr": "|u1", "shape": (size,)}
        self.__array_interface__ = {"version": 3, **interface}


class FreedBuffers:
    """Freed buffers that one stream may reuse at once. Dropping one is safe: queued work keeps its own."""

    def __init__(self) -> None:
        # By kind and address, the oldest first. Each change is one step, so threads and Ctrl-C are harmless.
        self._buffers: dict[tuple[_Kind, int], Any] = {}

    def overlaps(self, address: int, size: int) -> bool:
        return any(
            at < address + size and address < at + dtype.itemsize * length
            for (_, dtype, length), at in list(self._buffers)
        )

    def add(self, kind: _Kind, address: int, buffer: Any) -> None:
        size = 0
        for count, key in enumerate(reversed(list(self._buffers)), 1):
            (_, dtype, length), _ = key
            size += dtype.itemsize * length
            if size > KEPT_BYTES or count >= _MAX_FREED:
                self._buffers.pop(key, None)
        self._buffers[kind, address] = buffer

    def take(self, kind: _Kind) -> Any:
        for key in reversed(list(self._buffers)):
            if key[0] == kind and (buffer := self._buffers.pop(key, None)) is not None:
                return buffer
        return None

    def clear(self) -> None:
        self._buffers.clear()


def host_block(size: int) -> Block:
    """Return host memory from the native runtime's caching allocator."""
    if not (address := _api.allocate(None, size)):
        raise MemoryError(f"there is no memory for a buffer of {size:,} bytes")
    block = Block(address, size)
    # Queued work refers to the block, so its memory is idle by then.
    weakref.finalize(block, _api.free, None, address).atexit = False
    return block


def trim_cache(kept_bytes: int = KEPT_BYTES) -> None:
    """Return idle host blocks to the system, until at most `kept_bytes` are cached."""
    _api.trim(kept_bytes)


def read_request(shape: int | Sequence[int], dtype: Any) -> tuple[tuple[int, ...], DType]:
    """Check the shape and the dtype of a new buffer, and return them in Terrazzo's terms."""
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    except TypeError:
        raise TypeError(f"shape is {shape!r:.80}; it should be an int or a sequence of ints") from None
    ours = as_dtype(dtype, "dtype")
    if min(sizes, default=0) < 0 or len(sizes) > _MAX_AXES:
        raise ValueError(f"shape is {sizes}; it should have at most {_MAX_AXES} sizes, none negative")
    if (size := prod(sizes) * ours.itemsize) > _MAX_BYTES:
        raise MemoryError(f"there is no memory for a buffer of {size:,} bytes")
    return sizes, ours


def is_torch_dtype(dtype: Any) -> bool:
    return isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))


def host_tensor(allocate: Callable[[int], Block], shape: tuple[int, ...], dtype: Any) -> Any:
    """Return a tensor over a new block: PyTorch's if `dtype` is one of PyTorch's, and else NumPy's."""
    ours = as_dtype(dtype, "dtype")
    memory = np.asarray(allocate(prod(shape) * ours.itemsize))
    if not is_torch_dtype(dtype):
        return memory.view(numpy_dtype(ours)).reshape(shape)
    torch = sys.modules["torch"]
    if not memory.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype).view(shape)
