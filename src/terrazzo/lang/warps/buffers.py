"""Buffers in shared memory, in the swizzled layouts that TMA copies and warpgroup matrix units expect."""

from __future__ import annotations

from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.ir.types import pointer_type
from terrazzo.lang.core.builder import only_in
from terrazzo.lang.core.promotion import check_dtype, checked_tile_shape, is_constant
from terrazzo.lang.core.values import describe, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.lang.hardware.warpgroups import GROUP_ROWS, MAX_ROW_BYTES, row_swizzle
from terrazzo.lang.ops.maths import cdiv
from terrazzo.lang.ops.views import Tensor, byte_view, view_of
from terrazzo.layout import Layout, SwizzledLayout, row_major

MAX_BOX = 256  # elements along an axis, in one TMA instruction


def panel_bytes(shape: tuple[int, ...], dtype: DType, swizzled: bool = True) -> int:
    """The width of the panels, side by side, into which a tile's buffer is cut."""
    width = shape[-1] * dtype.itemsize
    widest = MAX_ROW_BYTES if swizzled else MAX_BOX * dtype.itemsize
    return width if len(shape) == 1 or width % CHUNK_BYTES else min(width & -width, widest)


def swizzle_bytes(shape: tuple[int, ...], dtype: DType, swizzled: bool = True) -> int:
    """The span of a tile's swizzle: 32, 64 or 128, or 0 for none."""
    width = panel_bytes(shape, dtype)
    return width if swizzled and len(shape) == 2 and width in (32, 64, 128) else 0


def swizzled_layout(shape: Any, dtype: DType, swizzled: bool = True) -> Any:
    """The layout of a tile's buffer: row-major panels, of up to 128 bytes if swizzled, one after another."""
    shape = checked_tile_shape(shape)
    if len(shape) not in (1, 2):
        raise CompileError(f"a buffer's shape is {shape}; it should have one or two axes")
    columns = panel_bytes(shape, check_dtype(dtype), swizzled) // dtype.itemsize
    layout, rows, panels = row_major(*shape), shape[0], shape[-1] // columns
    if panels > 1:
        if rows % GROUP_ROWS and (swizzled or columns * dtype.itemsize % MAX_ROW_BYTES):
            raise CompileError(
                f"a buffer of {shape[1]} {dtype} columns needs a multiple of 8 rows, not {rows}"
            )
        layout = Layout((rows, (columns, panels)), (columns, (1, rows * columns)))
    span = swizzle_bytes(shape, dtype, swizzled)
    return SwizzledLayout(row_swizzle(span, dtype.itemsize), layout) if span else layout


class Buffers:
    """A tile's buffer for each of some stages. A static layout may stand for the tile's shape."""

    def __init__(self, shape: Any, dtype: DType, stages: int, swizzled: bool = True, **attrs: bool) -> None:
        if isinstance(shape, Layout) and shape.is_static:
            self.layout, size, span = shape, shape.cosize, 0
        else:
            self.layout, shape = swizzled_layout(shape, dtype, swizzled), checked_tile_shape(shape)
            size, span = self.layout.size, swizzle_bytes(shape, dtype, swizzled)
        align = max(span * GROUP_ROWS, MAX_ROW_BYTES)
        self.step = cdiv(size * dtype.itemsize, align) * align // dtype.itemsize
        type = pointer_type(dtype, "shared")
        self.memory = view_of(
            emit("alloc", (), type, size=stages * self.step, align=align, **attrs), Layout(1)
        )

    def __getitem__(self, stage: Any) -> Tensor:
        return view_of(self.memory.address(stage * self.step), self.layout)


def swizzled_shared(shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Uninitialised shared memory for a tile of one or two axes, laid out as a `tz.TensorMap` copies it."""
    only_in("kernel", "shared memory")
    return Buffers(shape, dtype, 1)[0]


def buffer_bytes(buffer: Any, shape: tuple[int, ...], dtype: DType, swizzled: bool = True) -> Tensor:
    """Check that a view is a buffer for such a tile, and return its memory as bytes."""
    layout = swizzled_layout(shape, dtype, swizzled)
    is_view = isinstance(buffer, Tensor) and buffer.pointer.type.space == "shared" and buffer.dtype is dtype
    is_whole = is_view and buffer.modes.is_static and is_constant(buffer.origin) and buffer.origin == 0
    if not (is_whole and buffer.layout == layout):
        raise CompileError(
            f"the buffer is {describe(buffer)}; it should be a whole one of {shape} {dtype}, "
            "from a tz.Ring or from tz.swizzled_shared"
        )
    return byte_view(buffer.pointer)
