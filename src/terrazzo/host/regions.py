"""The memory that a call may touch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import DType

_MOST_STEPS = 100_000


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

    @cached_property
    def address(self) -> int:
        """Of its lowest byte."""
        return self.first_element + _extent(tuple(self.shape), tuple(self.strides))[0] * self.dtype.itemsize

    @cached_property
    def size(self) -> int:
        """The bytes from its lowest to its highest. A strided tensor does not own them all."""
        return _extent(tuple(self.shape), tuple(self.strides))[1] * self.dtype.itemsize

    @property
    def element_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @cached_property
    def is_gapless(self) -> bool:
        """Whether every byte from its lowest to its highest is its own."""
        covered = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride > covered:
                return False
            covered += (size - 1) * stride
        return True

    def as_array(self) -> np.ndarray[Any, Any]:
        """A view of its elements' bytes that owns nothing. It may not be empty."""
        itemsize = self.dtype.itemsize
        interface = {
            "data": (self.first_element, True),
            "typestr": f"V{itemsize}",
            "shape": tuple(self.shape),
            "strides": tuple(stride * itemsize for stride in self.strides),
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def meets(self, other: "Region") -> bool:
        """Whether they share a byte. Strides that are too tangled to tell count as sharing."""
        end = min(self.address + self.size, other.address + other.size)
        if max(self.address, other.address) >= end:
            return False
        if self.is_gapless and other.is_gapless:
            return True
        try:
            return np.shares_memory(self.as_array(), other.as_array(), _MOST_STEPS)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


def check_distinct_elements(name: str, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Refuses an output unless each axis steps past all that the axes of smaller stride span.

    Slices and transposes of a dense tensor pass. Broadcasts and sliding windows do not.
    """
    span = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= span and 0 not in shape:
            raise ValueError(
                f"{name} has strides {tuple(strides)}; written to, it should not repeat elements, "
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
