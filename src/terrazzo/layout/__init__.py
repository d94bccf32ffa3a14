"""Layouts, which map coordinates to offsets, and their algebra. See docs/layouts.md."""

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.strided import Layout, column_major, concatenate, row_major
from terrazzo.layout.swizzle import Swizzle, SwizzledLayout

__all__ = ["Layout", "LayoutError", "Swizzle", "SwizzledLayout", "column_major", "concatenate", "row_major"]
