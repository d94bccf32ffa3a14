"""Host memory that starts on a cache line, and a pool that recycles results.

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
from typing import Any, TypeVar

from terrazzo.host.scopes import current_scope
from terrazzo.interrupts import Block, assigned

_Loan = TypeVar("_Loan")

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
# Smaller results of PyTorch's stay with its allocator.
MIN_RECYCLED_BYTES = 128 << 10


def _padding(buffer: bytearray | mmap.mmap, alignment: int) -> int:
    return -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % alignment


def _mapped(size: int, slack: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from None


def sparse_bytes(size: int) -> memoryview:
    """Allocate zeroed bytes that take memory only where they are written, a small page at a time."""
    pages = _mapped(size, 1)
    with suppress(AttributeError, OSError):  # not Linux, or no huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return memoryview(pages)[:size]


def aligned_bytes(size: int) -> memoryview:
    """Allocate zeroed bytes that start on a cache line. Large blocks get huge pages, which read faster."""
    if size < _HUGE_PAGE:
        small = bytearray(size + CACHE_LINE)
        return memoryview(small)[_padding(small, CACHE_LINE) :][:size]
    pages = _mapped(size, _HUGE_PAGE)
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
    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.lease: Callable[[], object] = lambda: None


class _Lease(weakref.ref[Any]):
    """A weak reference to a loan whose memory a graph may reuse."""

    memory: object


class Recycler:
    """One thread's pool of memory for results that soon die, as those between a model's layers do.

    The C allocator hands large blocks back to the system, so that each page of the next one faults again.

    Args:
        reuses_in_graphs: Whether a graph keeps only a result's block, so that later results can share it.
            Each replay then overwrites the blocks, so nothing in them lasts. Work on streams is exempt.
    """

    def __init__(self, *, reuses_in_graphs: bool = False) -> None:
        self._blocks: defaultdict[object, list[_Block]] = defaultdict(list)
        self._reuses_in_graphs = reuses_in_graphs

    def lend(
        self, size: int, wrap: Callable[[Any], _Loan], allocate: Callable[[int], object] = aligned_bytes
    ) -> _Loan:
        """Return `wrap(memory)` for a free block, which is free again once that loan has been dropped."""
        size = 1 << (size - 1).bit_length()  # so that results of ever new sizes need few blocks
        for block in self._blocks[size, allocate]:
            if block.lease() is None:
                break
        else:
            self._blocks[size, allocate].append(block := _Block(allocate(size)))
        loan = wrap(block.memory)
        if self._reuses_in_graphs:
            block.lease = lease = _Lease(loan)
            lease.memory = block.memory
        else:
            block.lease = weakref.ref(loan)
        return loan


current_recycler: ContextVar[Recycler | None] = ContextVar("recycler", default=None)


def recycling(recycler: Recycler | None = None) -> Block[None]:
    """Inside the block, results reuse each other's memory. PyTorch's do if they are large and on the CPU."""
    return assigned(current_recycler, recycler or Recycler())


def owner_of(loan: object) -> object:
    """What a call has to keep alive: the loan, or only its block if a graph may reuse that."""
    scope = current_scope.get()
    if current_recycler.get() is not None and (scope.queue is None or scope.backlog is not None):
        for reference in weakref.getweakrefs(loan):
            if isinstance(reference, _Lease):
                return reference.memory
    return loan
