"""Divides, which split a layout into tiles, and products, which repeat a block in a pattern."""

from collections.abc import Callable
from itertools import zip_longest
from typing import TypeVar

from terrazzo.layout.compose import Tiler, by_mode, compose
from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import Integer, ceil_divide, is_static, multiply, same
from terrazzo.layout.inverses import gaps_and_span
from terrazzo.layout.leaves import Leaf, from_leaves, leaves_of, merge
from terrazzo.layout.strided import Layout, concatenate, require_layout
from terrazzo.layout.swizzle import SwizzledLayout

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
