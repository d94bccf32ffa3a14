"""The right-hand operand of compositions, divides and products."""

from collections.abc import Callable
from typing import TypeAlias

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import Integer, as_integer
from terrazzo.layout.nested import MAX_DEPTH
from terrazzo.layout.strided import Layout, concatenate, require_layout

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
