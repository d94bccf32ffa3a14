"""The memory that a tensor covers, and checks of whether two tensors overlap."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from math import gcd, prod
from types import SimpleNamespace
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.host.devices import Device

_MAX_TRIES = 100_000


@dataclass(frozen=True, eq=False)
class Region:
    """A tensor or a workspace. Every launch of one call sees the same object for it."""

    name: str
    first_element: int  # its address
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    # Whether any of the call's code can write to it.
    is_written: bool
    # Whether it holds nothing until a kernel writes to it.
    is_uninitialised: bool = False
    device: Device | None = None

    @cached_property
    def address(self) -> int:
        """The address of the region's lowest byte."""
        return self.first_element + _extent(tuple(self.shape), tuple(self.strides))[0] * self.dtype.itemsize

    @cached_property
    def size(self) -> int:
        """The region's extent in bytes, including any gaps between strided elements."""
        return _extent(tuple(self.shape), tuple(self.strides))[1] * self.dtype.itemsize

    @property
    def element_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @cached_property
    def is_gapless(self) -> bool:
        """Whether the elements cover the region's whole extent."""
        covered = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride > covered:
                return False
            covered += (size - 1) * stride
        return True

    def as_unsigned(self, owner: object = None) -> Any:
        """A NumPy view of the elements' bits, which keeps `owner` alive. It is writable if `is_written`."""
        import numpy as np

        itemsize = self.dtype.itemsize
        if 0 in self.shape:  # it may have no address, which NumPy refuses
            return np.empty(self.shape, f"=u{itemsize}")
        interface = {
            "version": 3,
            "data": (self.first_element, not self.is_written),
            "typestr": f"=u{itemsize}",
            "shape": tuple(self.shape),
            "strides": tuple(stride * itemsize for stride in self.strides),
        }
        return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface))

    def meets(self, other: "Region") -> bool:
        """Whether two regions share a byte. Strides that are too tangled to tell count as sharing."""
        end = min(self.address + self.size, other.address + other.size)
        if max(self.address, other.address) >= end:
            return False
        if self.is_gapless and other.is_gapless:
            return True
        # They meet if steps up from our first byte and steps down from their last can close the distance.
        counts = Counter[int]()
        for each in (self, other):
            counts[1] += each.dtype.itemsize - 1
            for stride, size in zip(each.strides, each.shape, strict=True):
                counts[abs(stride) * each.dtype.itemsize] += size - 1
        steps = sorted((each for each in counts.items() if all(each)), reverse=True)
        return _can_sum_to(other.address + other.size - 1 - self.address, steps)


def _can_sum_to(total: int, steps: Sequence[tuple[int, int]]) -> bool:
    """Whether at most `count` of each `(step, count)`, largest first, sum to `total`. True if too hard."""
    reaches = [sum(step * count for step, count in steps[first:]) for first in range(len(steps) + 1)]
    divisors = [gcd(*(step for step, _ in steps[first:])) for first in range(len(steps))]
    tries = itertools.count()

    @cache
    def solve(rest: int, first: int) -> bool:
        if first == len(steps) or rest % divisors[first]:
            return rest == 0
        step, count = steps[first]
        least, most = max(0, -((reaches[first + 1] - rest) // step)), min(count, rest // step)
        return any(
            next(tries) > _MAX_TRIES or solve(rest - n * step, first + 1) for n in range(least, most + 1)
        )

    return solve(total, 0)


def check_distinct_elements(name: str, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Refuses an output unless each axis steps past all that the axes of smaller stride span.

    Slices and transposes of a dense tensor pass. Broadcasts and sliding windows do not.
    """
    span = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= span and 0 not in shape:
            raise ValueError(
                f"{name} has strides {tuple(strides)}; an output should not repeat elements, "
                "nor interleave its axes"
            )
        span += (size - 1) * stride


@lru_cache(maxsize=1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """In elements: the offset of the lowest, and how many lie from there to the highest."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(0, reach) for reach in reaches), sum(map(abs, reaches)) + 1
