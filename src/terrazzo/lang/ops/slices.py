"""Indexing, splitting, joining and gathering of tiles, with NumPy's meaning."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from math import prod
from operator import and_
from typing import Any

from terrazzo.formats.dtypes import bool_, int32, integer_dtype
from terrazzo.ir.types import Type, tile_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.control import check
from terrazzo.lang.core.merging import Slot
from terrazzo.lang.core.promotion import (
    checked_tile_shape,
    coerce,
    common_form,
    common_type,
    index_value,
    is_constant,
)
from terrazzo.lang.core.values import Tile, Value, as_tile, describe, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops import reductions
from terrazzo.lang.ops.indices import Span
from terrazzo.lang.ops.reductions import checked_axes, checked_axis
from terrazzo.lang.ops.tiles import check_tile, full, transpose
from terrazzo.lang.semantics import implements


def resized(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    """The shape with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _checked_tiles(tiles: Any, what: str) -> list[Tile]:
    if not isinstance(tiles, tuple | list) or not tiles:
        raise CompileError(f"{what} needs a tuple or list of one or more tiles, not {describe(tiles)}")
    return [check_tile(each, what) for each in tiles]


def _sliced(tile: Tile, axis: int, part: slice) -> Tile:
    for bound in (part.start, part.stop, part.step):
        if bound is not None and not isinstance(bound, int):
            raise CompileError(
                f"a tile's slice needs constant integers, not {describe(bound)}; "
                "for a run-time start, index with tz.span(start, size)"
            )
    size = tile.shape[axis]
    if part.step == 0 or not (picked := range(size)[part]):
        raise CompileError(f"{part} takes nothing from axis {axis}, of size {size}; a tile cannot be empty")
    if picked == range(size):
        return tile
    type = tile_type(tile.dtype, checked_tile_shape(resized(tile.shape, axis, len(picked))))
    step = picked.step if len(picked) > 1 else 1
    return as_tile(emit("slice", (tile,), type, axis=axis, start=picked.start, step=step))


def take(tile: Value, indices: Value, axis: int) -> Value:
    """Gathers at indices that are known to lie inside the axis. Their other axes may have size 1."""
    shape = checked_tile_shape(resized(tile.shape, axis, indices.shape[axis]))
    return emit("take", (tile, indices.to(int32)), tile_type(tile.dtype, shape), axis=axis)


def _take_or_zero(tile: Value, indices: Value, inside: Value, axis: int) -> Any:
    zero = tile.dtype.min if tile.dtype.is_power_of_two else 0
    return where(inside, take(tile, where(inside, indices, 0), axis), coerce(zero, Type(tile.dtype)))


def sole_element(tile: Value, axis: int, is_chosen: Any = True) -> Any:
    """Removes an axis along which one element is chosen, by a reduction that keeps that element's bits."""
    if tile.dtype is bool_:
        return reductions.any(tile & is_chosen, axis)
    bits = tile.bitcast(integer_dtype(tile.dtype.bits, signed=False))
    return reductions.max(where(is_chosen, bits, 0), axis).bitcast(tile.dtype)


def _along(indices: Value, axis: int, rank: int) -> Any:
    return indices.reshape(*resized((1,) * rank, axis, indices.type.size))


def _at_integer(tile: Tile, axis: int, index: Any) -> Any:
    size = tile.shape[axis]
    if is_constant(index):
        if not -size <= index < size:
            raise CompileError(f"index {index} is outside axis {axis}, of size {size}")
        return _sliced(tile, axis, slice(index % size, index % size + 1))
    check(
        (index >= 0) & (index < size), IndexError, "index ", index, f" is outside axis {axis}, of size {size}"
    )
    return take(tile, full((1,) * len(tile.shape), index), axis)


def _at_span(tile: Tile, axis: int, span: Span) -> Any:
    if is_constant(span.start) and 0 <= span.start <= tile.shape[axis] - len(span):
        return _sliced(tile, axis, slice(span.start, span.start + len(span)))
    return take_along_axis(tile, _along(span.indices_tile(), axis, len(tile.shape)), axis)


def _at_tiles(tile: Tile, indices: dict[int, Value], place: int) -> Any:
    """Replaces some axes by the shape to which their indices broadcast, after `place` of the other axes."""
    others = [axis for axis in range(len(tile.shape)) if axis not in indices]
    before, after = ([tile.shape[axis] for axis in axes] for axes in (others[:place], others[place:]))
    sizes, shape = (
        [tile.shape[axis] for axis in indices],
        common_form([i.type for i in indices.values()]).shape,
    )
    if (order := (*others[:place], *indices, *others[place:])) != tuple(range(len(order))):
        tile = transpose(tile, order)
    pairs = list(zip(indices.values(), sizes, strict=True))
    inside = reduce(and_, [(index >= 0) & (index < size) for index, size in pairs])
    flat: Any = sum(index * prod(sizes[number + 1 :]) for number, (index, _) in enumerate(pairs))
    flat, inside = (_along(each, place, len(others) + 1) for each in (flat, inside))
    taken = _take_or_zero(tile.reshape(*before, prod(sizes), *after), flat, inside, place)
    return taken.reshape(*before, *shape, *after)


def _index_parts(index: Any, rank: int) -> list[Any]:
    """The checked parts of an index, with a `:` after `...` for each axis that it stands for."""
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [number for number, part in enumerate(parts) if part is Ellipsis]
    count = sum(part is not None for part in parts) - len(ellipses)
    if len(ellipses) > 1:
        raise CompileError("an index can have only one ...")
    if count > rank:
        raise CompileError(f"{count} indices are too many for a tile of rank {rank}")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [Ellipsis, *[slice(None)] * (rank - count)]
    parts = [
        p if p is None or p is Ellipsis or isinstance(p, slice | Span) else index_value(p) for p in parts
    ]
    if any(isinstance(part, Value) and part.type.is_vector for part in parts):
        raise CompileError("a vector belongs to one thread, so it cannot index a tile; index with a tile")
    return parts


@implements("tile[]")
def subscript(tile: Tile, index: Any) -> Any:
    """`tile[index]`. As in a tensor's index, a span stands for an axis of its own, like a slice."""
    parts = _index_parts(index, len(tile.shape))
    shape: list[int] = []
    gathers: dict[int, Value] = {}
    places: dict[int, int] = {}  # for each integer or tile among the parts: the result's axes before it
    axis = 0
    for number, part in enumerate(parts):
        if part is None or part is Ellipsis:
            shape += [1] * (part is None)
            continue
        if isinstance(part, slice | Span):
            tile = _sliced(tile, axis, part) if isinstance(part, slice) else _at_span(tile, axis, part)
            shape.append(tile.shape[axis])
        else:
            places[number] = len(shape) - len(gathers)
            if isinstance(part, Tile):
                gathers[len(shape)] = part
                shape.append(tile.shape[axis])
            else:
                tile = _at_integer(tile, axis, part)
        axis += 1
    if not shape:
        return sole_element(tile.reshape(1), 0)
    if not gathers:
        return tile.reshape(*shape)
    # NumPy's rule: the gathered axes stay in place if their indices are adjacent, and otherwise go first.
    are_adjacent = max(places) - min(places) < len(places)
    return _at_tiles(tile.reshape(*shape), gathers, places[min(places)] if are_adjacent else 0)


def take_along_axis(tile: Tile, indices: Tile, axis: int = -1) -> Tile:
    """The elements at `indices` along `axis`. The two tiles have one rank, and their other axes broadcast.

    As in a load, an index outside the axis gives 0, and so does a negative one.
    """
    tile = check_tile(tile, "tz.take_along_axis")
    indices = index_value(check_tile(indices, "tz.take_along_axis"), "each index")
    axis = checked_axis(axis, len(tile.shape))
    if len(indices.shape) != len(tile.shape):
        raise CompileError(
            f"indices of shape {indices.shape} need as many axes as the tile's {tile.shape}; use None"
        )
    size = tile.shape[axis]
    shape = common_form([tile.type, tile_type(int32, resized(indices.shape, axis, size))]).shape
    source = coerce(tile, tile_type(tile.dtype, shape))
    return as_tile(_take_or_zero(source, indices, (indices >= 0) & (indices < size), axis))


def flip(tile: Tile, axis: int | tuple[int, ...] | None = None) -> Tile:
    """The tile in reverse order along one axis, several, or all."""
    tile = check_tile(tile, "tz.flip")
    axes = checked_axes(axis, len(tile.shape))
    return reduce(lambda flipped, each: _sliced(flipped, each, slice(None, None, -1)), axes, tile)


def split(tile: Tile, sections: int | Sequence[int], axis: int = 0) -> list[Tile]:
    """The tile cut along `axis` into `sections` equal parts, or before each of a sequence of indices."""
    tile = check_tile(tile, "tz.split")
    axis = checked_axis(axis, len(tile.shape))
    size = tile.shape[axis]
    if not isinstance(sections, tuple | list | range):
        if type(sections) is not int or sections < 1 or size % sections:
            raise CompileError(
                f"sections is {describe(sections)}; it should be a constant that divides {size}, "
                "or a tuple of the indices to cut at"
            )
        sections = range(size // sections, size, size // sections)
    return [_sliced(tile, axis, slice(*bounds)) for bounds in pairwise((0, *sections, size))]


def concatenate(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """The tiles end to end along `axis`. Their other sizes match, and dtypes promote as in `tz.where`."""
    tiles = _checked_tiles(tiles, "tz.concatenate")
    first = tiles[0].shape
    axis = checked_axis(axis, len(first))
    if any(
        len(each.shape) != len(first) or resized(each.shape, axis) != resized(first, axis) for each in tiles
    ):
        shapes = ", ".join(map(str, dict.fromkeys(each.shape for each in tiles)))
        raise CompileError(f"tiles of shapes {shapes} do not join; they may differ only along axis {axis}")
    dtype = common_type([Slot(Type(each.dtype)) for each in tiles])[0].dtype
    shape = checked_tile_shape(resized(first, axis, sum(each.shape[axis] for each in tiles)))
    return as_tile(
        emit("concatenate", [each.to(dtype) for each in tiles], tile_type(dtype, shape), axis=axis)
    )


def stack(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Tiles of one shape, side by side along a new axis, which is `axis` of the result."""
    tiles = _checked_tiles(tiles, "tz.stack")
    shape, *others = dict.fromkeys(each.shape for each in tiles)
    if others:
        raise CompileError(f"tz.stack needs tiles of one shape, not {shape} and {others[0]}")
    axis = checked_axis(axis, len(shape) + 1)
    return concatenate([each.reshape(*shape[:axis], 1, *shape[axis:]) for each in tiles], axis)
