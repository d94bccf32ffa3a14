"""Short vectors, held by one thread."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.ir.types import INDEX, Type, vector_type
from terrazzo.lang.core.control import check
from terrazzo.lang.core.promotion import (
    assignable,
    checked_lanes,
    coerce,
    constant,
    element_dtype,
    is_constant,
    operand,
    scalar_index,
)
from terrazzo.lang.core.values import Tile, Value, Vector, as_vector, describe, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.semantics import implements


def _vector_type(elements: list[Any], lanes: int, dtype: DType | None) -> Type:
    if any(isinstance(each, Value) and each.shape for each in elements):
        raise CompileError("a vector's elements should be scalars; join vectors with tz.concat")
    return vector_type(element_dtype(elements, dtype), checked_lanes(lanes))


def splat(value: Any, lanes: int, dtype: DType | None = None) -> Vector:
    """A vector with the scalar `value` in each lane."""
    value = operand(value)
    return as_vector(assignable(value, _vector_type([value], lanes, dtype)))


def vector(elements: Iterable[Any], dtype: DType | None = None) -> Vector:
    """Builds a vector from scalars."""
    scalars = [operand(each) for each in elements]
    type = _vector_type(scalars, len(scalars), dtype)
    result = constant(tuple(each if is_constant(each) else 0 for each in scalars), type)
    for lane, each in enumerate(scalars):
        if not is_constant(each):
            result = emit("insert", (result, constant(lane, INDEX), assignable(each, Type(type.dtype))), type)
    return as_vector(result)


def _check_vector(value: Any) -> Vector:
    if not isinstance(value, Vector):
        hint = "; tiles have tz.transpose and tz.concatenate" if isinstance(value, Tile) else ""
        raise CompileError(f"expected a vector, not {describe(value)}{hint}")
    return value


def permute(source: Vector, indices: Iterable[int], second: Vector | None = None) -> Vector:
    """Selects lanes by constant `indices` into `source`, or into `source` and `second` end to end."""
    source, picked = _check_vector(source), tuple(index.__index__() for index in indices)
    if second is not None and _check_vector(second).type != source.type:
        raise CompileError(f"cannot permute {source.type} with {second.type}; their types should match")
    available = len(source) * (1 if second is None else 2)
    type = vector_type(source.dtype, checked_lanes(len(picked)))
    if not all(0 <= index < available for index in picked):
        raise CompileError(f"the lane indices {picked} should each be in range({available})")
    if picked == tuple(range(len(source))):
        return source
    return as_vector(emit("permute", (source, source if second is None else second), type, indices=picked))


def concat(*parts: Vector) -> Vector:
    """Concatenates vectors of one dtype."""
    if len({_check_vector(part).dtype for part in parts}) != 1:
        raise CompileError("tz.concat needs one or more vectors, all of one dtype")
    if len(parts) == 1:
        return parts[0]
    first, second = concat(*parts[: len(parts) // 2]), concat(*parts[len(parts) // 2 :])
    width = max(len(first), len(second))
    indices = [*range(len(first)), *range(width, width + len(second))]
    first, second = (permute(half, [lane % len(half) for lane in range(width)]) for half in (first, second))
    return permute(first, indices, second)


@implements("vector[]")
def pick(source: Vector, index: Any) -> Value:
    """`source[index]`: one lane, or a constant slice of lanes."""
    if isinstance(index, slice):
        return permute(source, range(len(source))[index])
    index, lanes = scalar_index(index), len(source)
    if not is_constant(index):
        check((index >= 0) & (index < lanes), IndexError, "lane ", index, f" is outside a vector of {lanes}")
    elif not -lanes <= index < lanes:
        raise CompileError(f"lane {index} is outside a vector of {lanes}")
    return emit(
        "extract", (source, coerce(index % lanes if is_constant(index) else index, INDEX)), Type(source.dtype)
    )
