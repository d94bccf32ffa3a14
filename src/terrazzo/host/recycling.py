"""Memory for large results that soon die, as those between a model's layers do.

The C allocator hands such blocks back to the system, so that each page of the next one faults again.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar

from terrazzo.host.alignment import aligned_empty
from terrazzo.interrupts import Block, assigned

# Smaller blocks stay with the C allocator.
LEAST_BYTES = 128 << 10


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = aligned_empty((size,)).data
        self.lease: Callable[[], object] = lambda: None


class Recycler:
    """For one thread. A block is lent again once the last loan of it has gone."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[_Block]] = defaultdict(list)

    def lend(self, size: int) -> memoryview:
        for block in self._blocks[size]:
            if block.lease() is None:
                break
        else:
            self._blocks[size].append(block := _Block(size))
        block.lease = weakref.ref(loan := block.memory[:])
        return loan


current_recycler: ContextVar[Recycler | None] = ContextVar("recycler", default=None)


def recycling() -> Block[None]:
    """Inside, large PyTorch results on the CPU reuse each other's memory, and cannot be resized."""
    return assigned(current_recycler, Recycler())
