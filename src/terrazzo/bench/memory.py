"""Rotation of operands out of the last-level cache, and readings of the process's resident memory."""

import ctypes
import functools
import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from terrazzo.host.memory import aligned_empty

CACHE_PASSES = 4
MAX_COPIES = 256  # tiny weights would need tens of thousands; they are reported as in cache instead
ASSUMED_CACHE = 64 << 20

Copy = TypeVar("Copy")


class Rotation(Generic[Copy]):
    """Copies of an operand, used in turn so that each is out of cache, as a real model's weights are."""

    def __init__(self, make: Callable[[], Copy], nbytes: Callable[[Copy], int]) -> None:
        first = make()
        self.nbytes = nbytes(first)
        needed = max(2, math.ceil(CACHE_PASSES * last_level_cache() / self.nbytes))
        self.copies = min(needed, MAX_COPIES)
        self.out_of_cache = needed <= MAX_COPIES
        self.next = itertools.cycle([first, *(make() for _ in range(self.copies - 1))]).__next__


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """Copy an array to the start of a cache line, like torch's tensors, in NumPy's huge pages."""
    copy: NDArray[Any] = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


@functools.cache
def last_level_cache() -> int:
    """Return the bytes in all the last-level caches that this process's cores reach."""
    try:
        caches = {
            (int(_read(index / "level")), _read(index / "shared_cpu_list")): _read(index / "size")
            for core in os.sched_getaffinity(0)
            for index in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*")
        }
        last = max(level for level, _ in caches)
        return sum(int(size.removesuffix("K")) << 10 for (level, _), size in caches.items() if level == last)
    except (AttributeError, OSError, ValueError):  # not Linux, or the caches are not described
        return ASSUMED_CACHE


def _read(path: Path) -> str:
    return path.read_text().strip()


class PeakMemory:
    """The growth of peak resident memory, native allocations included. Raises OSError except on Linux."""

    def __init__(self) -> None:
        self._start = resident_bytes()
        Path("/proc/self/clear_refs").write_text("5")  # proc(5): sets the peak to the present size

    def extra(self) -> int:
        return max(0, _status_bytes("VmHWM") - self._start)


def resident_bytes() -> int:
    """Return resident memory, less the freed memory that malloc keeps and could reuse unseen."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return _status_bytes("VmRSS")


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) << 10
