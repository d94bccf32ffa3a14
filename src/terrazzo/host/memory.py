"""Host memory that starts on a cache line, and a pool that recycles large results.

NumPy aligns its arrays to only 16 bytes, so a wider register may straddle two cache lines.
"""

import ctypes
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from math import prod
from typing import Any

from terrazzo.interrupts import Block, assigned

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
# Smaller results stay with the C allocator.
MIN_RECYCLED_BYTES = 128 << 10


def _padding(buffer: bytearray | mmap.mmap, alignment: int) -> int:
    return -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % alignment


def aligned_bytes(size: int) -> memoryview:
    """Allocate zeroed bytes that start on a cache line. Large blocks get huge pages, which read faster."""
    if size < _HUGE_PAGE:
        small = bytearray(size + CACHE_LINE)
        return memoryview(small)[_padding(small, CACHE_LINE) :][:size]
    try:
        pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from None
    start = _padding(pages, _HUGE_PAGE)
    # Only whole huge pages are advised, so no more memory is touched than was asked for.
    with suppress(AttributeError, OSError):  # not Linux, or no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return memoryview(pages)[start : start + size]


def aligned_empty(shape: tuple[int, ...], dtype: Any = "uint8") -> Any:
    """Allocate an uninitialised NumPy array that starts on a cache line."""
    import numpy as np

    size = prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = aligned_bytes(size)
        self.lease: Callable[[], object] = lambda: None


class Recycler:
    """One thread's pool of memory for large results that soon die, as those between a model's layers do.

    The C allocator hands such blocks back to the system, so that each page of the next one faults again.
    """

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[_Block]] = defaultdict(list)

    def lend(self, size: int) -> memoryview:
        """Return a view of a free block. The block is free again once that view has been dropped."""
        for block in self._blocks[size]:
            if block.lease() is None:
                break
        else:
            self._blocks[size].append(block := _Block(size))
        block.lease = weakref.ref(loan := block.memory[:])
        return loan


current_recycler: ContextVar[Recycler | None] = ContextVar("recycler", default=None)


def recycling() -> Block[None]:
    """Inside the block, large PyTorch results on the CPU reuse each other's memory, and cannot be resized."""
    return assigned(current_recycler, Recycler())
