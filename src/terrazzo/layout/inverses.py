"""The complement and the inverses, which all walk a layout's leaves in order of stride."""

from itertools import pairwise
from typing import NamedTuple

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import Integer, as_integer, ceil_divide, is_negative, is_static, multiply, same
from terrazzo.layout.leaves import Leaf, from_leaves, is_empty, leaves_of, merge
from terrazzo.layout.strided import Layout, compact_strides

# What the first leaf in order of stride follows: the single offset 0.
_ORIGIN = Leaf(1, 1)


class _Placed(NamedTuple):
    leaf: Leaf
    # Which of the layout's leaves it is.
    position: int


def complement(layout: Layout, size: Integer = None) -> Layout:
    """The increasing offsets at which copies of `layout` fill `range(size)` without overlap.

    The number of copies is rounded up. Without `size`, they fill only the gaps inside `layout`.
    """
    gaps, span = gaps_and_span(layout)
    if size is not None:
        size = as_integer(size, "size")
        if is_negative(size):
            raise LayoutError(f"size must not be negative, but is {size}")
        gaps.append(Leaf(ceil_divide(size, span), span))
    return from_leaves(merge(gaps))


def gaps_and_span(layout: Layout) -> tuple[list[Leaf], Integer]:
    """The leaves that fill the gaps in `layout`, and the number of offsets that are then covered."""
    leaves = leaves_of(layout)
    failure = f"{layout} has no complement"
    if is_empty(leaves):
        raise LayoutError(f"{failure}: it is empty")
    chain = [_ORIGIN, *(placed.leaf for placed in _in_stride_order(leaves, failure))]
    gaps = []
    for previous, leaf in pairwise(chain):
        if not leaf.continues(previous):
            span = previous.extent * previous.stride
            if leaf.stride % span:
                raise LayoutError(
                    f"{failure}: stride {leaf.stride} is no multiple of the {span} offsets below"
                )
            gaps.append(Leaf(leaf.stride // span, span))
    return gaps, multiply(*chain[-1])


def left_inverse(layout: Layout) -> Layout:
    """A layout that takes each offset of `layout` back to its index."""
    leaves = leaves_of(layout)
    failure = f"cannot left-invert {layout}"
    if is_empty(leaves):
        return Layout(0, 0)
    for leaf in leaves:
        if same(leaf.stride, 0) and not same(leaf.extent, 1):
            raise LayoutError(f"{failure}: the coordinates of {leaf} overlap at one offset")
    index_strides = compact_strides([leaf.extent for leaf in leaves])
    inverse = []
    previous, index_stride = _ORIGIN, 0
    for leaf, position in _in_stride_order(leaves, failure):
        # Padding needs no leaf of its own, so it may have any length: the leaf below it grows to cover it.
        if leaf.continues(previous):
            inverse.append(Leaf(previous.extent, index_stride))
        elif leaf.stride % previous.stride:
            raise LayoutError(f"{failure}: stride {previous.stride} does not divide stride {leaf.stride}")
        else:
            inverse.append(Leaf(leaf.stride // previous.stride, index_stride))
        previous, index_stride = leaf, index_strides[position]
    return from_leaves(merge([*inverse, Leaf(previous.extent, index_stride)]))


def right_inverse(layout: Layout) -> Layout:
    """A layout that takes the offsets 0, 1, 2, ... to indices at which `layout` has them.

    It follows the leaves from stride 1, for as long as one starts where the last ended.
    """
    leaves = leaves_of(layout)
    if is_empty(leaves):
        return Layout(0, 0)
    unused = [placed for placed in _moving(leaves) if not is_negative(placed.leaf.stride)]
    failure = f"cannot right-invert {layout}"
    chain, last = [], _ORIGIN
    while following := [placed for placed in unused if placed.leaf.continues(last)]:
        unused = [placed for placed in unused if not placed.leaf.continues(last)]
        if len(following) > 1 and not is_static(*(placed.leaf.extent for placed in following)):
            raise LayoutError(f"{failure}: which overlapping leaf is the longest depends on a run-time value")
        chosen = max(following, key=lambda placed: placed.leaf.extent)
        chain.append(chosen)
        last = chosen.leaf
    for leaf, _ in unused:
        if not is_static(leaf.stride, *last):
            raise LayoutError(f"{failure}: whether {leaf} continues the offsets depends on a run-time value")
    index_strides = compact_strides([leaf.extent for leaf in leaves])
    return from_leaves(merge([Leaf(leaf.extent, index_strides[position]) for leaf, position in chain]))


def _moving(leaves: list[Leaf]) -> list[_Placed]:
    """The leaves whose size and stride let them change the offset."""
    return [
        _Placed(leaf, position)
        for position, leaf in enumerate(leaves)
        if not same(leaf.extent, 1) and not same(leaf.stride, 0)
    ]


def _in_stride_order(leaves: list[Leaf], failure: str) -> list[_Placed]:
    """The moving leaves, each of which continues the one before or statically starts beyond its end."""
    moving = _moving(leaves)
    ordered = sorted(
        (placed for placed in moving if is_static(placed.leaf.stride)), key=lambda placed: placed.leaf.stride
    )
    unplaced = [placed for placed in moving if not is_static(placed.leaf.stride)]
    while unplaced:
        last = ordered[-1].leaf if ordered else _ORIGIN
        index = next((i for i, placed in enumerate(unplaced) if placed.leaf.continues(last)), 0)
        ordered.append(unplaced.pop(index))

    for previous, leaf in pairwise([_ORIGIN, *(placed.leaf for placed in ordered)]):
        if is_negative(leaf.stride):
            raise LayoutError(f"{failure}: {leaf} has a negative stride")
        if leaf.continues(previous):
            continue
        if not is_static(leaf.stride, *previous):
            raise LayoutError(f"{failure}: whether {leaf} overlaps other leaves depends on a run-time value")
        if leaf.stride < previous.extent * previous.stride:
            raise LayoutError(f"{failure}: the ranges of {previous} and {leaf} overlap")
    return ordered
