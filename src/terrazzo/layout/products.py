"""Products, which repeat a block in the pattern of a second layout."""

from itertools import zip_longest

from terrazzo.layout.compose import compose
from terrazzo.layout.errors import LayoutError
from terrazzo.layout.inverses import gaps_and_span
from terrazzo.layout.leaves import Leaf, from_leaves
from terrazzo.layout.strided import Layout, concatenate, require_layout
from terrazzo.layout.tilers import Tiler, by_mode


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
