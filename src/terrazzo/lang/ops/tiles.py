"""Tiles: values spread over a workgroup."""

from __future__ import annotations

from math import prod
from typing import Any

from terrazzo.formats.dtypes import DType, float32
from terrazzo.ir.types import tile_type
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.promotion import (
    assignable,
    check_powers_of_two,
    checked_tile_shape,
    coerce,
    element_dtype,
    operand,
)
from terrazzo.lang.core.values import Tile, Value, as_tile, describe, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.tile_layouts import normalized_layout
from terrazzo.lang.semantics import implements
from terrazzo.layout import Layout


def check_tile(value: Any, what: str) -> Tile:
    value = operand(value)
    if not isinstance(value, Tile):
        raise CompileError(f"{what} needs a tile, not {describe(value)}")
    return value


def full(shape: int | tuple[int, ...], value: Any, dtype: DType | None = None) -> Tile:
    """A tile with the scalar `value` in every element."""
    only_in("kernel", "a tile")
    value = operand(value)
    return as_tile(assignable(value, tile_type(element_dtype([value], dtype), checked_tile_shape(shape))))


def zeros(shape: int | tuple[int, ...], dtype: DType = float32) -> Tile:
    """A tile of zeros."""
    return full(shape, 0, dtype)


def broadcast_to(tile: Tile, shape: tuple[int, ...]) -> Tile:
    """The tile with its axes of size 1 repeated, as in NumPy."""
    tile = check_tile(tile, "tz.broadcast_to")
    return as_tile(coerce(tile, tile_type(tile.dtype, checked_tile_shape(shape))))


def convert(tile: Tile, layout: Layout) -> Tile:
    """The tile in a named layout, which maps (thread, value) to an offset in the row-major tile."""
    tile = check_tile(tile, "tz.convert")
    check_powers_of_two(tile.shape, "a tile with a named layout")
    named = normalized_layout(layout, tile.shape, current().target.threads)
    return as_tile(emit("convert", (tile,), tile.type.with_layout(named)))


@implements("reshape")
def reshape(tile: Any, shape: Any) -> Value:
    tile = check_tile(tile, "reshape")
    given = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    unknown = [axis for axis, size in enumerate(given) if type(size) is int and size == -1][:1]
    sizes = checked_tile_shape([1 if axis in unknown else size for axis, size in enumerate(given)])
    sizes = tuple(tile.type.size // prod(sizes) if axis in unknown else n for axis, n in enumerate(sizes))
    if prod(sizes) != tile.type.size:
        raise CompileError(f"cannot reshape a tile of shape {tile.shape} to {sizes}")
    return tile if sizes == tile.shape else emit("reshape", (tile,), tile_type(tile.dtype, sizes))


@implements("transpose")
def transpose(tile: Tile, axes: tuple[int, ...] | None = None) -> Tile:
    """The tile with its axes in the given order, or reversed."""
    tile = check_tile(tile, "a transpose")
    in_order = list(range(len(tile.shape)))
    order = tuple(in_order[::-1] if axes is None else (axis.__index__() for axis in axes))
    if sorted(order) != in_order:
        raise CompileError(f"axes is {order}; it should name each of {in_order} once")
    return as_tile(
        emit("transpose", (tile,), tile_type(tile.dtype, tuple(tile.shape[n] for n in order)), axes=order)
    )
