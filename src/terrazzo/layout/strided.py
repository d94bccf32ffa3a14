"""`Layout`, the map from coordinates to offsets, and its flat list of leaves, on which the algebra works."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, final

from terrazzo.layout.drawable import Drawable
from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import (
    Integer,
    Nested,
    add,
    as_nested,
    as_static,
    comparable,
    congruent,
    depth,
    flatten,
    is_negative,
    is_product,
    is_static,
    multiply,
    positive_part,
    product,
    same,
    show,
    sign_mask,
    unflatten,
)


@final
@dataclass(frozen=True, init=False, repr=False, eq=False)
class Layout(Drawable):
    """A shape and a stride, nested alike. The offset of a coordinate is its dot product with the stride.

    The default stride is compact and column-major. Any leaf may be a run-time integer.
    """

    shape: Nested
    stride: Nested

    def __init__(self, shape: Nested, stride: Nested = None) -> None:
        shape = as_nested(shape, "shape")
        extents = flatten(shape)
        if any(map(is_negative, extents)):
            raise LayoutError(f"shape {show(shape)} has a negative size")
        if stride is None:
            stride = unflatten(compact_strides(extents), shape)
        stride = as_nested(stride, "stride")
        if not congruent(shape, stride):
            raise LayoutError(f"stride {show(stride)} is not nested like shape {show(shape)}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stride", stride)

    @property
    def size(self) -> Integer:
        """The number of coordinates."""
        return product(flatten(self.shape))

    @property
    def cosize(self) -> Integer:
        """One more than the largest offset, or 0 if there are no coordinates."""
        size = self.size
        if same(size, 0):
            return 0
        bound = 1
        for extent, stride in leaves_of(self):
            if not (same(extent, 1) or same(stride, 0) or is_negative(stride)):
                bound = add(bound, multiply(extent - 1, positive_part(stride)))
        # A run-time size may turn out to be 0.
        return bound if is_static(size) else bound & sign_mask(0 - size)

    @property
    def rank(self) -> int:
        """The number of modes."""
        return len(self.shape) if isinstance(self.shape, tuple) else 1

    @property
    def depth(self) -> int:
        """How deeply the shape is nested: 0 for a leaf, 1 for a flat tuple."""
        return depth(self.shape)

    @property
    def is_static(self) -> bool:
        """Whether every size and stride is a Python int."""
        return is_static(*flatten((self.shape, self.stride)))

    def __getitem__(self, mode: int) -> Layout:
        mode = as_static(mode, "mode")
        if not -self.rank <= mode < self.rank:
            raise IndexError(f"{self} has no mode {mode}: its rank is {self.rank}")
        return Layout(self.shape[mode], self.stride[mode]) if isinstance(self.shape, tuple) else self

    def __iter__(self) -> Iterator[Layout]:
        return (self[mode] for mode in range(self.rank))

    def __call__(self, *coords: Nested) -> Integer:
        """The offset of one 1-D index, or of one coordinate a mode.

        Bounds are not checked: an index past the end of a mode carries on along the mode's last leaf.
        """
        coordinate = as_nested(coords[0] if len(coords) == 1 else coords, "the coordinate")
        return _offset(coordinate, self.shape, self.stride)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        return f"{show(self.shape)}:{show(self.stride)}"

    def __repr__(self) -> str:
        return f"Layout({show(self.shape, as_python=True)}, {show(self.stride, as_python=True)})"

    def _identity(self) -> object:
        return comparable((self.shape, self.stride))


def column_major(*sizes: Nested) -> Layout:
    """The compact layout with one mode a size, whose first leaf has stride 1."""
    return Layout(sizes)


def row_major(*sizes: Nested) -> Layout:
    """The compact layout with one mode a size, whose last leaf has stride 1."""
    shape = as_nested(sizes, "shape")
    return Layout(shape, unflatten(compact_strides(flatten(shape)[::-1])[::-1], shape))


def concatenate(*modes: Layout) -> Layout:
    """The layout whose modes are the given layouts."""
    for mode in modes:
        require_layout(mode, "each mode")
    return Layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))


def require_layout(value: object, name: str) -> None:
    if not isinstance(value, Layout):
        raise TypeError(f"{name} must be a Layout, not {type(value).__name__}")


def compact_strides(extents: Sequence[Integer]) -> list[Integer]:
    strides = [1] if extents else []
    for extent in extents[:-1]:
        strides.append(multiply(strides[-1], extent))
    return strides


def _offset(coordinate: Nested, shape: Nested, stride: Nested) -> Integer:
    if not isinstance(coordinate, tuple):
        return _offset_of_index(coordinate, flatten(shape), flatten(stride))
    shapes, strides = (shape, stride) if isinstance(shape, tuple) else ((shape,), (stride,))
    if len(coordinate) != len(shapes):
        raise LayoutError(f"coordinate {show(coordinate)} does not have the modes of shape {show(shape)}")
    offset = 0
    for mode in zip(coordinate, shapes, strides, strict=True):
        offset = add(offset, _offset(*mode))
    return offset


def _offset_of_index(index: Integer, extents: list[Integer], strides: list[Integer]) -> Integer:
    if any(same(extent, 0) for extent in extents[:-1]):
        raise LayoutError(f"an index cannot be split over the empty shape {show(tuple(extents))}")
    # Dividing the index for leaves that add nothing would emit dead code.
    last_used = max((leaf for leaf, stride in enumerate(strides) if not same(stride, 0)), default=-1)
    offset, divisor = 0, 1
    for leaf in range(last_used + 1):
        extent, stride, is_last = extents[leaf], strides[leaf], leaf == len(extents) - 1
        if not same(stride, 0) and (is_last or not same(extent, 1)):
            if not (same(divisor, 1) or same(index, 0)):
                index = index // divisor
            divisor = 1
            digit = index if is_last or same(index, 0) else index % extent
            offset = add(offset, multiply(digit, stride))
        if leaf < last_used:
            divisor = multiply(divisor, extent)
    return offset


class Leaf(NamedTuple):
    extent: Integer
    stride: Integer

    def __str__(self) -> str:
        return f"{show(self.extent)}:{show(self.stride)}"

    def continues(self, previous: Leaf) -> bool:
        """Whether this leaf is known to start exactly where `previous` ends."""
        return is_product(self.stride, previous.extent, previous.stride)


def leaves_of(layout: Layout) -> list[Leaf]:
    require_layout(layout, "layout")
    return list(map(Leaf, flatten(layout.shape), flatten(layout.stride)))


def from_leaves(leaves: Sequence[Leaf]) -> Layout:
    if len(leaves) > 1:
        return Layout(*zip(*leaves, strict=True))
    return Layout(*leaves[0]) if leaves else Layout(1, 0)


def is_empty(leaves: Sequence[Leaf]) -> bool:
    return any(same(leaf.extent, 0) for leaf in leaves)


def merge(leaves: Sequence[Leaf], *, keep_end: bool = False) -> list[Leaf]:
    """Drop leaves of size 1 and join those that continue each other.

    `keep_end` keeps a last leaf of size 1, whose stride decides where indices past the end go.
    """
    kept = [leaf for leaf in leaves if not same(leaf.extent, 1)]
    if keep_end and leaves and same(leaves[-1].extent, 1):
        kept.append(leaves[-1])
    merged = kept[:1]
    for previous, leaf in pairwise(kept):
        if leaf.continues(previous):
            merged[-1] = Leaf(multiply(merged[-1].extent, leaf.extent), merged[-1].stride)
        else:
            merged.append(leaf)
    return merged


def coalesce(layout: Layout) -> Layout:
    """The flat layout with the fewest leaves that gives every index the same offset."""
    leaves = leaves_of(layout)
    return Layout(0, 0) if is_empty(leaves) else from_leaves(merge(leaves))
