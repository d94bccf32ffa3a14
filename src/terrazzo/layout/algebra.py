"""The layout algebra: composition, the complement and the inverses, divides, products and recasts."""

from collections.abc import Callable
from itertools import pairwise, zip_longest
from math import gcd
from typing import NamedTuple, TypeAlias, TypeVar, overload

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import (
    MAX_DEPTH,
    Integer,
    add,
    as_integer,
    as_static,
    ceil_divide,
    is_negative,
    is_static,
    multiply,
    same,
    unflatten,
)
from terrazzo.layout.strided import (
    Layout,
    Leaf,
    compact_strides,
    concatenate,
    from_leaves,
    is_empty,
    leaves_of,
    merge,
    require_layout,
)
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
    """The digits of the outer layout's index, and how far each can still grow before it carries.

    The outer layout reads an index as digits, one a leaf, and is linear in them. So the composition is a
    layout provided that adding up the inner layout's strides never carries from one digit into the next.
    Each inner leaf is cut where it would carry, and the pieces must then fit the digits together.
    """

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


AnyLayout = TypeVar("AnyLayout", Layout, SwizzledLayout)


def logical_divide(layout: AnyLayout, tiler: Tiler) -> AnyLayout:
    """Split each mode that `tiler` names into (tile, rest). The number of tiles is rounded up."""
    return _under_swizzle(layout, lambda plain: by_mode(_divide, plain, tiler))


def zipped_divide(layout: AnyLayout, tiler: Tiler) -> AnyLayout:
    """`logical_divide`, regrouped as ((tiles...), (rests..., undivided modes...))."""
    return _under_swizzle(layout, lambda plain: concatenate(*_tile_and_rest(plain, tiler)))


def tiled_divide(layout: AnyLayout, tiler: Tiler) -> AnyLayout:
    """`logical_divide`, regrouped as ((tiles...), rests..., undivided modes...)."""

    def divide(plain: Layout) -> Layout:
        tile, rest = _tile_and_rest(plain, tiler)
        return concatenate(tile, *rest)

    return _under_swizzle(layout, divide)


def _under_swizzle(layout: AnyLayout, operation: Callable[[Layout], Layout]) -> AnyLayout:
    if isinstance(layout, Layout):
        return operation(layout)
    if not isinstance(layout, SwizzledLayout):
        raise TypeError(f"layout must be a Layout or a SwizzledLayout, not {type(layout).__name__}")
    return SwizzledLayout(layout.swizzle, operation(layout.layout))


def _tile_and_rest(layout: Layout, tiler: Tiler) -> tuple[Layout, Layout]:
    return _unzip(by_mode(_divide, layout, tiler), tiler)


def _unzip(divided: Layout, tiler: Tiler) -> tuple[Layout, Layout]:
    if not isinstance(tiler, tuple):
        return divided[0], divided[1]
    modes = list(divided)
    pairs = list(map(_unzip, modes, tiler))
    rests = [rest for _, rest in pairs] + modes[len(tiler) :]
    return concatenate(*(tile for tile, _ in pairs)), concatenate(*rests)


def _divide(layout: Layout, tile: Layout) -> Layout:
    try:
        gaps, span = gaps_and_span(tile)
        # In one composition, so that a carry between the tile and its gaps is caught.
        tiled, *rests = compose(layout, concatenate(tile, *(Layout(*gap) for gap in gaps)))
        repeats = _every_nth(layout, span)
    except LayoutError as cause:
        raise LayoutError(f"cannot divide {layout} by {tile}: {cause}") from None
    if not rests or not same(repeats.shape, 1):
        rests.append(repeats)
    return concatenate(tiled, rests[0] if len(rests) == 1 else concatenate(*rests))


def _every_nth(layout: Layout, step: Integer) -> Layout:
    """The layout of every `step`-th index.

    Composing with `size / step : step` would do for static sizes, but a run-time size hides its factors.
    """
    *leaves, last = merge(leaves_of(layout), keep_end=True) or [Leaf(1, 0)]
    kept = []
    for leaf in leaves:
        if same(step, 1):
            kept.append(leaf)
        elif same(step, leaf.extent):
            step = 1
        elif not is_static(step, leaf.extent):
            raise LayoutError(f"whether the tiles line up with {leaf} depends on a run-time value")
        elif leaf.extent % step == 0:
            kept.append(Leaf(leaf.extent // step, multiply(leaf.stride, step)))
            step = 1
        elif step % leaf.extent == 0:
            step //= leaf.extent
        else:
            raise LayoutError(
                f"tiles {step} apart do not divide {leaf}, and only the last leaf is rounded up"
            )
    kept.append(Leaf(ceil_divide(last.extent, step), multiply(last.stride, step)))
    return from_leaves(merge(kept) or kept)


def logical_product(block: Layout, pattern: Tiler) -> Layout:
    """(block, copies): the copy at coordinate c takes the `pattern(c)`-th free place for a block."""
    return by_mode(lambda mode, mode_pattern: concatenate(mode, _copies(mode, mode_pattern)), block, pattern)


def blocked_product(block: Layout, pattern: Layout) -> Layout:
    """The product in which each mode is (block, copies), so that each copy stays together."""
    return concatenate(*(concatenate(within, across) for within, across in _paired_modes(block, pattern)))


def raked_product(block: Layout, pattern: Layout) -> Layout:
    """The product in which each mode is (copies, block), so that the copies interleave."""
    return concatenate(*(concatenate(across, within) for within, across in _paired_modes(block, pattern)))


def _paired_modes(block: Layout, pattern: Layout) -> list[tuple[Layout, Layout]]:
    require_layout(block, "block")
    require_layout(pattern, "pattern")
    # As a tuple of modes, a pattern that is one leaf stays one mode even if the composition splits it.
    copies = _copies(block, concatenate(*pattern))
    return list(zip_longest(block, copies, fillvalue=Layout(1, 0)))


def _copies(block: Layout, pattern: Layout) -> Layout:
    try:
        gaps, span = gaps_and_span(block)
        # A last leaf goes on without end, so the complement needs no size.
        return compose(from_leaves([*gaps, Leaf(1, span)]), pattern)
    except LayoutError as cause:
        raise LayoutError(f"cannot repeat {block} in the pattern {pattern}: {cause}") from None


def recast(layout: Layout, from_bits: int, to_bits: int) -> Layout:
    """The layout of `to_bits`-wide elements over the bits that `layout` covers with `from_bits`-wide ones.

    The nesting is kept. The leaf of stride 1 changes its size, and the other leaves their strides.
    """
    leaves = leaves_of(layout)
    from_bits, to_bits = as_static(from_bits, "from_bits"), as_static(to_bits, "to_bits")
    if from_bits < 1 or to_bits < 1:
        raise LayoutError(f"from_bits and to_bits must be positive, but are {from_bits} and {to_bits}")
    common = gcd(from_bits, to_bits)
    try:
        if from_bits > common:
            leaves = _narrow(leaves, from_bits // common, whole=to_bits // common)
        if to_bits > common:
            leaves = _widen(leaves, to_bits // common)
    except LayoutError as cause:
        raise LayoutError(f"cannot recast {layout} from {from_bits} to {to_bits} bits: {cause}") from None
    return Layout(
        unflatten((leaf.extent for leaf in leaves), layout.shape),
        unflatten((leaf.stride for leaf in leaves), layout.shape),
    )


def _narrow(leaves: list[Leaf], parts: int, whole: int) -> list[Leaf]:
    """Split each element into `parts`, of which `whole` will then be joined again."""
    contiguous = [position for position, leaf in enumerate(leaves) if same(leaf.stride, 1)]
    if not contiguous:
        raise LayoutError("no leaf is known to have stride 1")
    # In (4,1):(1,1) or (1,4):(1,1), the leaf of size 1 is the inner one, unless its parts cannot be joined.
    inner = min(contiguous, key=lambda position: same(leaves[position].extent, 1) != (whole == 1))
    return [
        Leaf(multiply(extent, parts), 1) if position == inner else Leaf(extent, multiply(stride, parts))
        for position, (extent, stride) in enumerate(leaves)
    ]


def _widen(leaves: list[Leaf], parts: int) -> list[Leaf]:
    """Join each `parts` adjacent elements, which may lie along several leaves."""
    joined: dict[int, Leaf] = {}
    run = 1
    while run < parts:
        position = _leaf_with_stride(leaves, run)
        extent, missing = leaves[position].extent, parts // run
        if not is_static(extent):
            raise LayoutError(f"whether {missing} divides {leaves[position]} depends on a run-time value")
        if extent % missing and missing % extent:
            raise LayoutError(f"{leaves[position]} does not divide into groups of {missing}")
        taken = gcd(extent, missing)
        joined[position] = Leaf(extent // taken, 1)
        run *= taken
    return [
        joined[position] if position in joined else _rescale(leaf, parts)
        for position, leaf in enumerate(leaves)
    ]


def _leaf_with_stride(leaves: list[Leaf], stride: int) -> int:
    for position, leaf in enumerate(leaves):
        if same(leaf.stride, stride) and not same(leaf.extent, 1):
            return position
    raise LayoutError(f"the elements to join are not adjacent: no leaf is known to have stride {stride}")


def _rescale(leaf: Leaf, parts: int) -> Leaf:
    if is_static(leaf.stride) and leaf.stride % parts == 0:
        return Leaf(leaf.extent, leaf.stride // parts)
    if same(leaf.extent, 1):
        return Leaf(1, 0)
    if is_static(leaf.stride):
        raise LayoutError(f"{parts} does not divide the stride of {leaf}")
    raise LayoutError(f"whether {parts} divides the stride of {leaf} depends on a run-time value")
