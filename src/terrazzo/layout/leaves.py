"""A layout as a flat list of leaves, which is the form that the algebra works on."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from terrazzo.layout.integers import Integer, is_product, multiply, same
from terrazzo.layout.nested import flatten, show
from terrazzo.layout.strided import Layout, require_layout


class Leaf(NamedTuple):
    extent: Integer
    stride: Integer

    def __str__(self) -> str:
        return f"{show(self.extent)}:{show(self.stride)}"

    def continues(self, previous: "Leaf") -> bool:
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
