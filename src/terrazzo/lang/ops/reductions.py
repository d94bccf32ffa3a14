"""Reductions of vectors and tiles. The order of the additions depends only on the type and the target."""

from __future__ import annotations

from typing import Any

from terrazzo.formats.dtypes import int64
from terrazzo.ir.types import tile_type
from terrazzo.lang.core.arithmetic import number_type, truth
from terrazzo.lang.core.promotion import cast, operand
from terrazzo.lang.core.values import Value, as_vector, describe, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.vectors import concat


def combine(name: str, a: Value, b: Value) -> Value:
    return emit(name, (a, b), a.type)


def _reduce(name: str, x: Any, axis: int | None) -> Any:
    rank = len(x.shape)
    if axis is not None and (type(axis) is not int or not -rank <= axis < rank):
        raise CompileError(f"axis is {describe(axis)}; it should be None or a constant in range({rank})")
    if x.type.is_vector:
        while len(x) > 1:
            half = len(x) // 2
            folded = as_vector(combine(name, x[:half], x[half : 2 * half]))
            x = concat(folded, x[-1:]) if len(x) % 2 else folded
        return x[0]
    if axis is None:
        x, axis, rank = x.reshape(x.type.size), 0, 1
    kept = tuple(size for each, size in enumerate(x.shape) if each != axis % rank)
    return emit("reduce", (x,), tile_type(x.dtype, kept), combine=name, axis=axis % rank)


def _shaped(x: Any) -> Value:
    x = operand(x)
    if not isinstance(x, Value) or not x.shape:
        raise CompileError(f"a reduction needs a vector or a tile, not {describe(x)}")
    return x


def _numbers(x: Any) -> Value:
    x = _shaped(x)
    return cast(x, number_type(x)[0].dtype)


def sum(x: Any, axis: int | None = None) -> Any:
    """The sum of a vector or tile, along `axis` or in all. Booleans and narrow integers add up in int64."""
    x = _numbers(x)
    return _reduce("add", cast(x, int64) if x.dtype.bits < 32 else x, axis)


def max(x: Any, axis: int | None = None) -> Any:
    """The maximum of a vector or tile, along `axis` or in all. NaN propagates."""
    return _reduce("max", _numbers(x), axis)


def min(x: Any, axis: int | None = None) -> Any:
    """The minimum of a vector or tile, along `axis` or in all. NaN propagates."""
    return _reduce("min", _numbers(x), axis)


def any(x: Any, axis: int | None = None) -> Any:
    """Whether any element of a vector or tile is non-zero, along `axis` or in all."""
    return _reduce("or", truth(_shaped(x)), axis)


def all(x: Any, axis: int | None = None) -> Any:
    """Whether every element of a vector or tile is non-zero, along `axis` or in all."""
    return _reduce("and", truth(_shaped(x)), axis)
