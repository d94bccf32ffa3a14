"""A cache of pinned host memory, which is slow to allocate."""

from __future__ import annotations

import weakref
from collections import defaultdict
from contextlib import suppress
from functools import cache

from terrazzo.host.regions import Region
from terrazzo.runtime.gpus.gpu import Gpu
from terrazzo.runtime.streams.buffers import KEPT_BYTES, Block

_SMALLEST = 512


class PinnedPool:
    """A block comes back only when nothing refers to it, and queued work does until it has run."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._sizes: dict[int, int] = {}  # of every allocation, by address
        self._idle: defaultdict[int, list[int]] = defaultdict(list)

    def allocate(self, size: int) -> Block:
        step = max(_SMALLEST, 1 << max(0, size.bit_length() - 3))
        rounded = max(_SMALLEST, -(-size // step) * step)
        try:
            address = self._idle[rounded].pop()
        except IndexError:
            with self._gpu.current(), self._gpu.driver.outside_capture():
                self._trim()
                address, _ = self._gpu.driver.allocate_mapped(rounded)
            self._sizes[address] = rounded
        block = Block(address, size)
        weakref.finalize(block, self._idle[rounded].append, address).atexit = False
        return block

    def _trim(self) -> None:
        bins = list(self._idle.items())
        if sum(size * len(addresses) for size, addresses in bins) > KEPT_BYTES:
            for _, addresses in bins:
                with suppress(IndexError):
                    while True:
                        address = addresses.pop()
                        del self._sizes[address]
                        self._gpu.driver.free_mapped(address)

    def holds(self, region: Region) -> bool:
        return any(
            0 <= region.address - start <= size - region.size for start, size in list(self._sizes.items())
        )


pinned_pool = cache(PinnedPool)
