"""XOR swizzles, which spread the rows of a tile over the banks of shared memory."""

from dataclasses import dataclass
from typing import final

from terrazzo.layout.drawable import Drawable
from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import Integer, Nested, as_integer, as_static, ceil_divide, is_static, multiply
from terrazzo.layout.strided import Layout, require_layout

_OFFSET_BITS = 63


@final
@dataclass(frozen=True)
class Swizzle:
    """XORs the `bits` bits at position `base + shift` of an offset into those at position `base`.

    A negative `shift` goes the other way: from position `base` into position `base - shift`.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        for name in ("bits", "base", "shift"):
            object.__setattr__(self, name, as_static(getattr(self, name), name))
        if self.bits < 0 or self.base < 0:
            raise LayoutError(f"{self}: bits and base must not be negative")
        if abs(self.shift) < self.bits:
            raise LayoutError(f"{self}: the two bit fields overlap; abs(shift) must be at least bits")
        if self.base + abs(self.shift) + self.bits > _OFFSET_BITS:
            raise LayoutError(f"{self}: base + abs(shift) + bits must be at most {_OFFSET_BITS}")

    def __call__(self, offset: Integer) -> Integer:
        offset = as_integer(offset, "offset")
        if self.bits == 0:
            return offset
        field = offset & (((1 << self.bits) - 1) << self._source)
        return offset ^ (field >> self.shift if self.shift > 0 else field << -self.shift)

    def __repr__(self) -> str:
        return f"Swizzle({self.bits}, {self.base}, {self.shift})"

    @property
    def _source(self) -> int:
        return self.base + max(self.shift, 0)

    @property
    def _destination(self) -> int:
        return self.base - min(self.shift, 0)


@final
@dataclass(frozen=True, repr=False)
class SwizzledLayout(Drawable):
    """A layout whose offsets pass through a swizzle."""

    swizzle: Swizzle
    layout: Layout

    def __post_init__(self) -> None:
        if not isinstance(self.swizzle, Swizzle):
            raise TypeError(f"swizzle must be a Swizzle, not {type(self.swizzle).__name__}")
        require_layout(self.layout, "layout")

    @property
    def shape(self) -> Nested:
        return self.layout.shape

    @property
    def size(self) -> Integer:
        """The number of coordinates."""
        return self.layout.size

    @property
    def cosize(self) -> Integer:
        """A bound above every offset. It can exceed `layout.cosize`, since a swizzle may raise an offset."""
        cosize, swizzle = self.layout.cosize, self.swizzle
        if swizzle.bits == 0 or (is_static(cosize) and cosize <= 1 << swizzle._source):
            return cosize
        # No offset leaves its aligned block of this size.
        block = 1 << (swizzle._destination + swizzle.bits)
        return multiply(ceil_divide(cosize, block), block)

    @property
    def rank(self) -> int:
        """The number of modes."""
        return self.layout.rank

    @property
    def is_static(self) -> bool:
        """Whether every size and stride is a Python int."""
        return self.layout.is_static

    def __call__(self, *coords: Nested) -> Integer:
        return self.swizzle(self.layout(*coords))

    def __str__(self) -> str:
        return f"{self.swizzle} o {self.layout}"

    def __repr__(self) -> str:
        return f"SwizzledLayout({self.swizzle!r}, {self.layout!r})"
