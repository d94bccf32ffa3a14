"""Layouts, which map coordinates to offsets, and their algebra. See docs/layouts.md."""

from terrazzo.layout.compose import composition
from terrazzo.layout.errors import LayoutError
from terrazzo.layout.inverses import complement, left_inverse, right_inverse
from terrazzo.layout.leaves import coalesce
from terrazzo.layout.recasts import recast
from terrazzo.layout.strided import Layout, column_major, concatenate, row_major
from terrazzo.layout.swizzle import Swizzle, SwizzledLayout
from terrazzo.layout.tiling import (
    blocked_product,
    logical_divide,
    logical_product,
    raked_product,
    tiled_divide,
    zipped_divide,
)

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
