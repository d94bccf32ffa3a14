"""Composition of layouts.

The outer layout reads an index as digits, one a leaf, and is linear in those digits. So the composition is
a layout provided that adding up the inner layout's strides never carries from one digit into the next.
Each inner leaf is cut where it would carry, and the pieces must then fit the digits together.
"""

from collections.abc import Callable
from typing import TypeAlias, overload

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import (
    Integer,
    add,
    as_integer,
    ceil_divide,
    is_negative,
    is_static,
    multiply,
    same,
)
from terrazzo.layout.leaves import Leaf, from_leaves, is_empty, leaves_of, merge
from terrazzo.layout.nested import MAX_DEPTH, unflatten
from terrazzo.layout.strided import Layout, concatenate, require_layout
from terrazzo.layout.swizzle import Swizzle, SwizzledLayout

# A Layout, an integer n that stands for the layout n:1, or a tuple with one tiler for each leading mode.
Tiler: TypeAlias = Layout | Integer | tuple["Tiler", ...]


def by_mode(
    operation: Callable[[Layout, Layout], Layout], layout: Layout, tiler: Tiler, level: int = 0
) -> Layout:
    """Apply `operation` to each mode that `tiler` names, and leave the other modes as they are."""
    require_layout(layout, "layout")
    if isinstance(tiler, Layout):
        return operation(layout, tiler)
    if not isinstance(tiler, tuple):
        return operation(layout, Layout(as_integer(tiler, "a tiler that is no Layout or tuple")))
    if level == MAX_DEPTH:
        raise LayoutError(f"the tiler is nested more than {MAX_DEPTH} deep")
    if len(tiler) > layout.rank:
        raise LayoutError(f"the tiler has {len(tiler)} modes, but {layout} has only {layout.rank}")
    modes = list(layout)
    for index, mode_tiler in enumerate(tiler):
        modes[index] = by_mode(operation, modes[index], mode_tiler, level + 1)
    return concatenate(*modes)


@overload
def composition(outer: Layout, inner: Tiler) -> Layout: ...
@overload
def composition(outer: Swizzle, inner: Layout) -> SwizzledLayout: ...
@overload
def composition(outer: SwizzledLayout, inner: Tiler) -> SwizzledLayout: ...
def composition(outer: Layout | Swizzle | SwizzledLayout, inner: Tiler) -> Layout | SwizzledLayout:
    """The layout that takes the coordinates of `inner` to `outer(inner(coordinate))`."""
    if isinstance(outer, Swizzle):
        return SwizzledLayout(outer, inner)  # type: ignore[arg-type]
    if isinstance(outer, SwizzledLayout):
        return SwizzledLayout(outer.swizzle, composition(outer.layout, inner))
    return by_mode(compose, outer, inner)


def compose(outer: Layout, inner: Layout) -> Layout:
    outer_leaves, inner_leaves = leaves_of(outer), leaves_of(inner)
    if is_empty(outer_leaves[:-1]) and not is_empty(inner_leaves):
        raise LayoutError(f"cannot compose {outer} with {inner}: the outer layout is empty")
    outer_leaves = merge(outer_leaves, keep_end=True) or [Leaf(1, 0)]
    if len(outer_leaves) == 1:
        strides = [multiply(leaf.stride, outer_leaves[0].stride) for leaf in inner_leaves]
        return Layout(inner.shape, unflatten(strides, inner.shape))
    if is_empty(inner_leaves):
        return Layout(inner.shape, unflatten([0] * len(inner_leaves), inner.shape))
    try:
        digits = _Digits(outer_leaves)
        modes = [from_leaves(digits.place(leaf)) for leaf in inner_leaves]
    except LayoutError as cause:
        raise LayoutError(f"cannot compose {outer} with {inner}: {cause}") from None
    return Layout(
        unflatten((mode.shape for mode in modes), inner.shape),
        unflatten((mode.stride for mode in modes), inner.shape),
    )


class _Digits:
    """The digits of the outer layout's index, and how far each can still grow before it carries."""

    def __init__(self, leaves: list[Leaf]) -> None:
        # The last digit has no radix: it takes whatever is left, as it does when a layout is called.
        self.radices = [leaf.extent for leaf in leaves[:-1]]
        self.strides = [leaf.stride for leaf in leaves]
        # A digit with a run-time radix can be taken only whole, which counts as 1.
        self.room = [radix - 1 if is_static(radix) else 1 for radix in self.radices]

    def place(self, leaf: Leaf) -> list[Leaf]:
        """The leaves of the result that stand for one leaf of the inner layout."""
        if is_negative(leaf.stride) and not same(leaf.extent, 1):
            raise LayoutError(f"the negative stride of {leaf} leads outside the outer layout")
        pieces = []
        remaining, step = leaf
        while not same(remaining, 1):
            digits = self._split(step, leaf)
            steps = self._take_steps(remaining, digits, leaf)
            stride = 0
            for digit, digit_stride in zip(digits, self.strides, strict=True):
                stride = add(stride, multiply(digit, digit_stride))
            pieces.append(Leaf(steps, stride))
            if same(steps, remaining):
                break
            remaining, step = remaining // steps, multiply(step, steps)
        return pieces

    def _split(self, step: Integer, leaf: Leaf) -> list[Integer]:
        digits = []
        for radix in self.radices:
            if is_static(step, radix):
                step, digit = divmod(step, radix)
            elif same(step, radix):
                step, digit = 1, 0
            elif same(step, 0) or same(step, 1):
                step, digit = 0, step
            else:
                raise _undecidable(leaf)
            digits.append(digit)
        return [*digits, step]

    def _take_steps(self, wanted: Integer, digits: list[Integer], leaf: Leaf) -> Integer:
        """Reserve as many of the `wanted` steps as there are before the first carry."""
        moving = [(place, digit) for place, digit in enumerate(digits[:-1]) if digit]
        if not moving:
            return wanted
        if is_static(wanted, *(self.radices[place] for place, _ in moving)):
            steps = min(wanted, *(ceil_divide(self.radices[place], digit) for place, digit in moving))
            if wanted % steps:
                raise LayoutError(
                    f"{leaf} crosses into another outer mode after {steps} steps, "
                    f"which does not divide {wanted}"
                )
            for place, digit in moving:
                self.room[place] -= digit * (steps - 1)
        elif len(moving) == 1 and same(wanted, self.radices[moving[0][0]]):
            steps = wanted
            self.room[moving[0][0]] -= 1
        else:
            raise _undecidable(leaf)
        if min(self.room) < 0:
            raise LayoutError(
                f"{leaf} and the leaves before it together carry from one outer mode to the next"
            )
        return steps


def _undecidable(leaf: Leaf) -> LayoutError:
    return LayoutError(f"where {leaf} crosses from one outer mode to the next depends on a run-time value")
