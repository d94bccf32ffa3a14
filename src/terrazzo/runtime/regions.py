"""The memory that a call may touch."""

from dataclasses import dataclass
from functools import cached_property

from terrazzo.formats.dtypes import DType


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
        below = sum(min(0, reach) for reach in self._reaches())
        return self.first_element + below * self.dtype.itemsize

    @cached_property
    def size(self) -> int:
        """The bytes from its lowest to its highest. A strided tensor does not own them all."""
        return 0 if 0 in self.shape else (sum(map(abs, self._reaches())) + 1) * self.dtype.itemsize

    def _reaches(self) -> list[int]:
        pairs = zip(self.shape, self.strides, strict=True)
        return [] if 0 in self.shape else [(size - 1) * stride for size, stride in pairs]
