"""Layouts, which map coordinates to offsets, and their algebra. See docs/reference/layouts.md."""

from terrazzo.layout.algebra import (
    blocked_product,
    complement,
    composition,
    left_inverse,
    logical_divide,
    logical_product,
    raked_product,
    recast,
    right_inverse,
    tiled_divide,
    zipped_divide,
)
from terrazzo.layout.errors import LayoutError
from terrazzo.layout.strided import Layout, coalesce, column_major, concatenate, row_major
from terrazzo.layout.swizzle import Swizzle, SwizzledLayout

__all__ = [
    "Layout",
    "LayoutError",
    "Swizzle",
    "SwizzledLayout",
    "blocked_product",
    "coalesce",
    "column_major",
    "complement",
    "composition",
    "concatenate",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "raked_product",
    "recast",
    "right_inverse",
    "row_major",
    "tiled_divide",
    "zipped_divide",
]
