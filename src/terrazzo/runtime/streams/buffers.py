"""The memory behind `Stream.empty` and `Stream.staging`."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import DType
from terrazzo.host.tensors import as_dtype, numpy_dtype
from terrazzo.runtime.streams.native import KEPT_BYTES, native

_MOST_BYTES = 1 << 60
_MOST_AXES = 32
_MOST_FREED = 64

# Whether it is PyTorch's, its dtype, and its length.
_Kind = tuple[bool, DType, int]


class Block:
    """Host memory that stays allocated for as long as a tensor, a queue or a graph refers to this."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        interface = {"data": (address, False), "typestr": "|u1", "shape": (size,)}
        self.__array_interface__ = {"version": 3, **interface}


class FreedBuffers:
    """Those that one stream may have again at once. Dropping one is safe: queued work keeps its own."""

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
            if size > KEPT_BYTES or count >= _MOST_FREED:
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
    if not (address := native().allocate(None, size)):
        raise MemoryError(f"there is no memory for a buffer of {size:,} bytes")
    block = Block(address, size)
    # Queued work refers to it, so it is idle by then.
    weakref.finalize(block, native().free, None, address).atexit = False
    return block


def read_request(shape: int | Sequence[int], dtype: Any) -> tuple[tuple[int, ...], DType]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    except TypeError:
        raise TypeError(f"shape is {shape!r:.80}; it should be an int or a sequence of ints") from None
    ours = as_dtype(dtype, "dtype")
    if min(sizes, default=0) < 0 or len(sizes) > _MOST_AXES:
        raise ValueError(f"shape is {sizes}; it should have at most {_MOST_AXES} sizes, none negative")
    if (size := prod(sizes) * ours.itemsize) > _MOST_BYTES:
        raise MemoryError(f"there is no memory for a buffer of {size:,} bytes")
    return sizes, ours


def is_torch_dtype(dtype: Any) -> bool:
    return isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))


def host_tensor(allocate: Callable[[int], Block], shape: tuple[int, ...], dtype: Any) -> Any:
    """PyTorch's for one of its dtypes, and else NumPy's."""
    ours = as_dtype(dtype, "dtype")
    memory = np.asarray(allocate(prod(shape) * ours.itemsize))
    if not is_torch_dtype(dtype):
        return memory.view(numpy_dtype(ours)).reshape(shape)
    torch = sys.modules["torch"]
    if not memory.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype).view(shape)
