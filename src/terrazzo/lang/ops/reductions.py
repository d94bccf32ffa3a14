"""Reductions of vectors and tiles. The order of the additions depends only on the type and the target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from terrazzo.formats.dtypes import int32, int64
from terrazzo.ir.types import tile_type, vector_type
from terrazzo.lang.core.arithmetic import number_type, truth, where
from terrazzo.lang.core.combiners import Combiner, Fields, combined, emit_parts, packed_like, with_combiner
from terrazzo.lang.core.promotion import cast, coerce, operand
from terrazzo.lang.core.values import Value, describe
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.indices import span
from terrazzo.lang.ops.vectors import concat, vector

Axes = int | tuple[int, ...] | None


def shaped(x: Any, what: str = "a reduction") -> Value:
    x = operand(x)
    if not isinstance(x, Value) or not x.shape:
        raise CompileError(f"{what} needs a vector or a tile, not {describe(x)}")
    return x


def checked_axis(axis: Any, rank: int) -> int:
    if type(axis) is not int or not -rank <= axis < rank:
        raise CompileError(f"axis is {describe(axis)}; it should be a constant from {-rank} to {rank - 1}")
    return axis % rank


def checked_axes(axis: Axes, rank: int) -> list[int]:
    """Return one axis, a tuple of them, or all for None, in ascending order."""
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = sorted(checked_axis(each, rank) for each in given)
    if len(set(axes)) < len(axes):
        raise CompileError(f"axis is {axis}; it should name no axis twice")
    return axes


def checked_flag(name: str, flag: Any) -> bool:
    if not isinstance(flag, bool):
        raise CompileError(f"{name} is {describe(flag)}; it should be the constant True or False")
    return flag


def indices_along(x: Value, axis: int) -> Any:
    """Return the int32 index of each element along an axis, in a shape that broadcasts to that of `x`."""
    size = x.shape[axis]
    if x.type.is_vector:
        return vector(range(size), int32)
    return cast(span(0, size), int32).reshape(size, *[1] * (len(x.shape) - 1 - axis))


def _fold_vectors(combine: str | Combiner, fields: Fields) -> Fields:
    while (count := len(fields[0])) > 1:
        half = count // 2
        # Halves are cheaper to take than neighbours, but change the order.
        sides = (slice(half), slice(half, 2 * half))
        if isinstance(combine, Combiner):
            sides = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        folded = combined(combine, *(tuple(each[side] for each in fields) for side in sides))
        fields = tuple(map(concat, folded, [each[-1:] for each in fields])) if count % 2 else folded
    return tuple(each[0] for each in fields)


def _with_axes_kept(result: Value, x: Value, axes: list[int]) -> Any:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if result.shape:
        return result.reshape(*shape) if axes else result
    return coerce(result, tile_type(result.dtype, shape) if x.type.is_tile else vector_type(result.dtype, 1))


def _reduce(combine: str | Combiner, fields: Fields, axis: Axes, keepdims: bool = False) -> Fields:
    x = fields[0]
    left = axes = checked_axes(axis, len(x.shape))
    if x.type.is_vector and axes:
        fields, left = _fold_vectors(combine, fields), []
    elif len(axes) == len(x.shape) and x.type.size.bit_count() == 1:  # one step crosses the threads once
        fields, left = tuple(each.reshape(x.type.size) for each in fields), [0]
    for each in reversed(left):
        shape = fields[0].shape
        fields = emit_parts("reduce", fields, shape[:each] + shape[each + 1 :], combine=combine, axis=each)
    keepdims = checked_flag("keepdims", keepdims)
    return tuple(_with_axes_kept(each, x, axes) for each in fields) if keepdims else fields


def reduce(combine: Callable[[Any, Any], Any], x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """Folds a vector or tile, or a tuple of them, with the `@tz.function` `combine(earlier, later)`.

    That has to be associative and elementwise, but not commutative. It takes and returns the likes of `x`.
    """
    return packed_like(x, _reduce(*with_combiner("tz.reduce", combine, x), axis, keepdims))


def _numbers(x: Any, what: str = "a reduction") -> Value:
    x = shaped(x, what)
    return cast(x, number_type(x)[0].dtype)


def summands(x: Any, what: str = "a reduction") -> Value:
    """Return a vector or a tile in the type in which its elements add up."""
    x = _numbers(x, what)
    return cast(x, int64) if x.dtype.bits < 32 else x


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The sum of a vector or tile, along `axis` or in all. Booleans and narrow integers add up in int64."""
    return _reduce("add", (summands(x),), axis, keepdims)[0]


def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The maximum of a vector or tile, along `axis` or in all. NaN propagates."""
    return _reduce("max", (_numbers(x),), axis, keepdims)[0]


def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The minimum of a vector or tile, along `axis` or in all. NaN propagates."""
    return _reduce("min", (_numbers(x),), axis, keepdims)[0]


def any(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """Whether any element of a vector or tile is non-zero, along `axis` or in all."""
    return _reduce("or", (truth(shaped(x)),), axis, keepdims)[0]


def all(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """Whether every element of a vector or tile is non-zero, along `axis` or in all."""
    return _reduce("and", (truth(shaped(x)),), axis, keepdims)[0]


def _place_of(extreme: Callable[..., Any], x: Any, axis: int | None, keepdims: bool) -> Any:
    """Find the extreme, then its first index: two plain reductions are cheaper than one of pairs."""
    given = _numbers(x)
    x = given.reshape(given.type.size) if axis is None and given.type.is_tile else given
    along = checked_axis(0 if axis is None else axis, len(x.shape))
    is_extreme = x == extreme(x, along, keepdims=len(x.shape) > 1)
    is_first = is_extreme | (x != x) if x.dtype.is_float else is_extreme
    index = cast(min(where(is_first, indices_along(x, along), x.shape[along] - 1), along), int64)
    return (
        _with_axes_kept(index, given, checked_axes(axis, len(given.shape)))
        if checked_flag("keepdims", keepdims)
        else index
    )


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    """The int64 index of the first maximum, or of the first NaN, along `axis` or in row-major order."""
    return _place_of(max, x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    """The int64 index of the first minimum, or of the first NaN, along `axis` or in row-major order."""
    return _place_of(min, x, axis, keepdims)
