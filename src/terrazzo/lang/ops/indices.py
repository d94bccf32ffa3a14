"""Runs of consecutive indices, which select a tile or a vector from a tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from terrazzo.formats.dtypes import int64
from terrazzo.ir.types import INDEX, tile_type
from terrazzo.lang.core.builder import only_in
from terrazzo.lang.core.merging import Record
from terrazzo.lang.core.promotion import checked_lanes, checked_tile_shape, operand, scalar_index
from terrazzo.lang.core.values import BinaryOperators, Value, emit
from terrazzo.lang.semantics import SEMANTICS


@dataclass(frozen=True)
class _Size:
    """A size that stays a compile-time constant when the paths of a kernel merge."""

    count: int


@dataclass(frozen=True, eq=False)
class Span(Record, BinaryOperators):
    """What `tz.span` gives: the consecutive indices of a tile's axis. In arithmetic, an int64 tile."""

    start: Any
    size: _Size

    def __len__(self) -> int:
        return self.size.count

    def indices_tile(self) -> Any:
        return emit("iota", (), tile_type(int64, (len(self),))) + self.start

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def reshape(self, *shape: int) -> Any:
        return self.indices_tile().reshape(*shape)

    def to(self, dtype: Any) -> Any:
        return self.indices_tile().to(dtype)

    def __getitem__(self, index: Any) -> Any:
        return self.indices_tile()[index]

    def __neg__(self) -> Any:
        return -self.indices_tile()

    def __pos__(self) -> Any:
        return self

    def __invert__(self) -> Any:
        return ~self.indices_tile()

    def __abs__(self) -> Any:
        return abs(self.indices_tile())

    def _operate(self, symbol: str, other: Any, reflected: bool) -> Any:
        other = operand(other)
        is_offset = type(other) is int or (isinstance(other, Value) and other.type == INDEX)
        if is_offset and (symbol == "+" or (symbol == "-" and not reflected)):
            return Span(self.start + other if symbol == "+" else self.start - other, self.size)
        operands = (self.indices_tile(), other)
        return SEMANTICS[symbol](*(operands[::-1] if reflected else operands))


@dataclass(frozen=True, eq=False)
class Lanes(Record):
    """What `tz.lanes` gives: consecutive indices that select a vector from a tensor."""

    start: Any
    size: _Size

    def __len__(self) -> int:
        return self.size.count


def span(start: Any, size: int) -> Any:
    """The indices `start` to `start + size` of a tile's axis. `size` is a constant."""
    only_in("kernel", "a tile")
    return Span(scalar_index(start, "a span's start"), _Size(*checked_tile_shape(size)))


def lanes(start: Any, count: int) -> Any:
    """The indices `start` to `start + count` of a vector. `count` is a constant."""
    return Lanes(scalar_index(start, "the first lane's index"), _Size(checked_lanes(count)))
