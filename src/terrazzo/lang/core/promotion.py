"""Type promotion, broadcasting and casts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

from terrazzo.formats.dtypes import DType, bool_, float32, float64, int64, integer_dtype
from terrazzo.ir.types import INDEX, Type, tile_type, vector_type
from terrazzo.lang.core.values import Value, describe, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.semantics import implements

MAX_TILE_ELEMENTS = 1 << 20
MAX_TILE_PIECES = 64
MAX_LANES = 1024
_HOW_TO_LOAD = (
    "; to load elements, give it an index for every axis: there is no pointer arithmetic, "
    "so write x[offsets] for x + offsets, and x[n:] for x + n"
)


class Typed(Protocol):
    @property
    def type(self) -> Type: ...

    @property
    def weak(self) -> bool: ...


def is_constant(value: object) -> bool:
    return isinstance(value, int | float)


def operand(value: Any) -> Any:
    """Checks an operand of arithmetic: a number or a Value. A span becomes the tile of its indices."""
    if isinstance(value, int | float) or (isinstance(value, Value) and not value.type.is_pointer):
        return value
    if hasattr(value, "indices_tile"):
        return value.indices_tile()
    hint = _HOW_TO_LOAD if hasattr(value, "modes") else ""
    raise CompileError(f"expected a number, a vector or a tile, not {describe(value)}{hint}")


def check_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise CompileError(f"expected a dtype such as tz.float32, not {describe(dtype)}")
    return dtype


def _wider(a: DType, b: DType) -> DType:
    if a is b or b is bool_:
        return a
    if a is bool_:
        return b
    if a.is_float and b.is_float:
        return float64 if float64 in (a, b) else float32
    if a.is_float or b.is_float:
        return a if a.is_float else b
    if a.kind == b.kind:
        return a if a.bits > b.bits else b
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    if unsigned.bits == 64:
        raise CompileError(f"no integer type holds both {a} and {b}; convert one with .to()")
    return integer_dtype(max(signed.bits, 2 * unsigned.bits), signed=True)


def common_type(operands: Sequence[Typed | float]) -> tuple[Type, bool]:
    """The type that holds all the operands, and whether it is a weak float."""
    typed = [each for each in operands if not isinstance(each, int | float)]
    if any(each.type.is_pointer for each in typed):
        raise CompileError("a pointer is not a number; index the tensor")
    form = common_form([each.type for each in typed])
    dtype = reduce(_wider, [each.type.dtype for each in typed if not each.weak], bool_)
    if not dtype.is_float:
        if any(isinstance(each, float) for each in operands) or any(each.weak for each in typed):
            return (form.with_dtype(float32), False) if form.shape else (Type(float64), True)
        if dtype is bool_ and any(isinstance(each, int) and not isinstance(each, bool) for each in operands):
            dtype = int64
    return form.with_dtype(dtype), False


def element_dtype(scalars: Sequence[Any], dtype: DType | None) -> DType:
    """The dtype of a new vector or tile: the one asked for, else that of its scalars."""
    if dtype is not None:
        return check_dtype(dtype)
    type, weak = common_type(scalars)
    return float32 if weak else type.dtype


def common_form(types: list[Type]) -> Type:
    """A type with the shape and layout to which all of these broadcast. Its dtype means nothing."""
    shaped = [type for type in types if type.shape]
    if not shaped:
        return INDEX
    if not all(type.is_tile for type in shaped):
        if any(type.is_tile or type.shape != shaped[0].shape for type in shaped):
            raise CompileError(f"{' and '.join(map(str, shaped))} do not combine; their shapes should match")
        return shaped[0]
    try:
        shape = np.broadcast_shapes(*(type.shape for type in shaped))
    except ValueError:
        shapes = " and ".join(str(type.shape) for type in shaped)
        raise CompileError(f"tiles of shapes {shapes} do not broadcast together") from None
    layouts = list(dict.fromkeys(t.layout for t in shaped if t.layout is not None and t.shape == shape))
    if len(layouts) > 1:
        raise CompileError(f"tiles in layouts {layouts[0]} and {layouts[1]} do not combine; use tz.convert")
    return tile_type(shaped[0].dtype, checked_tile_shape(shape), layouts[0] if layouts else None)


def checked_tile_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(size.__index__() for size in (shape if isinstance(shape, tuple | list) else (shape,)))
    if not sizes or min(sizes) < 1:
        raise CompileError(f"a tile needs one or more positive sizes, not {sizes}")
    if math.prod(sizes) > MAX_TILE_ELEMENTS:
        raise CompileError(f"a tile of shape {sizes} has more than {MAX_TILE_ELEMENTS:,} elements")
    if (pieces := math.prod(size.bit_count() for size in sizes)) > MAX_TILE_PIECES:
        raise CompileError(
            f"a tile of shape {sizes} is {pieces} pieces with sizes that are powers of two, and can be "
            f"{MAX_TILE_PIECES}; round its sizes up: edges are masked"
        )
    return sizes


def is_power_of_two(size: int) -> bool:
    return size > 0 and size.bit_count() == 1


def check_powers_of_two(shape: tuple[int, ...], what: str) -> None:
    if not all(map(is_power_of_two, shape)):
        raise CompileError(f"the sizes of {what} should be powers of two, not {shape}")


def checked_lanes(lanes: Any) -> int:
    count: int = lanes.__index__()
    if not 1 <= count <= MAX_LANES:
        raise CompileError(f"a vector should have 1 to {MAX_LANES} lanes, not {count}")
    return count


def fits(number: float, dtype: DType) -> bool:
    return dtype.is_float or (not isinstance(number, float) and dtype.min <= number <= dtype.max)


def _represent(number: float, dtype: DType) -> float:
    if dtype is bool_:
        return bool(number)
    if not fits(number, dtype):
        raise CompileError(f"{number!r} does not fit {dtype}; convert to a wider type with .to()")
    with np.errstate(over="ignore"):
        return float(np.float32(number)) if dtype is float32 else (float if dtype.is_float else int)(number)


def constant(number: float | tuple[float, ...], type: Type) -> Value:
    if type.dtype.is_float and type.dtype.bits < 32:
        numbers = number if isinstance(number, tuple) else (number,)
        is_exact = all(_represent(each, float32) == each for each in numbers)  # else it would round twice
        return cast(constant(number, type.with_dtype(float32 if is_exact else float64)), type.dtype)
    if isinstance(number, tuple):
        return emit("const", (), type, value=tuple(_represent(each, type.dtype) for each in number))
    return emit("const", (), type, value=_represent(number, type.dtype))


def materialize(value: Any) -> Value:
    """The run-time form of an operand. Python's int becomes int64, and its float a weak float64."""
    value = operand(value)
    if isinstance(value, Value):
        return value
    type, weak = common_type([value])
    return Value(constant(value, type).var, weak)


@implements("to")
def cast(value: Any, dtype: DType) -> Value:
    """`value` as `dtype`: rounded to nearest, truncated and saturated, or wrapped, as the types need."""
    value, dtype = operand(value), check_dtype(dtype)
    if is_constant(value) and fits(value, dtype):
        return constant(value, Type(dtype))
    value = materialize(value)
    if value.dtype is dtype:
        return Value(value.var)
    return emit("cast", (value,), value.type.with_dtype(dtype))


@implements("bitcast")
def bitcast(value: Value, dtype: DType) -> Value:
    source, dtype = value.type, check_dtype(dtype)
    lanes, spare = divmod(source.size * source.dtype.bits, dtype.bits)
    if bool_ in (source.dtype, dtype) or (spare or (lanes != source.size and not source.is_vector)):
        raise CompileError(f"cannot bitcast {source} to {dtype}, which has another width; use .to()")
    if dtype is source.dtype:
        return Value(value.var)
    result = vector_type(dtype, checked_lanes(lanes)) if source.is_vector else source.with_dtype(dtype)
    return emit("bitcast", (value,), result)


def coerce(value: Any, type: Type) -> Value:
    """An operand converted and broadcast to `type`."""
    if is_constant(value):
        return constant(value, type)
    result: Value = value if value.dtype is type.dtype else cast(value, type.dtype)
    if result.shape == type.shape and result.type.is_tile == type.is_tile:
        return result
    if result.shape:
        padded = (1,) * (len(type.shape) - len(result.shape)) + result.shape
        tiles_fit = type.is_tile and result.type.is_tile and len(padded) == len(type.shape)
        if not tiles_fit or any(size not in (1, to) for size, to in zip(padded, type.shape, strict=True)):
            raise CompileError(f"{result.type} does not fit {type}; their shapes should match")
        if padded != result.shape:
            result = emit("reshape", (result,), tile_type(type.dtype, padded))
    return emit("broadcast", (result,), type)


def assignable(value: Any, type: Type) -> Value:
    """Converts `value` for a store as `type`. Only dropping a fraction needs an explicit conversion."""
    value = operand(value)
    is_float = isinstance(value, float) or (isinstance(value, Value) and value.dtype.is_float)
    if is_float and not type.dtype.is_float:
        raise CompileError(f"storing a float as {type.dtype} drops its fraction; say so with .to() or int()")
    return coerce(value, type)


def index_value(value: Any, what: str = "an index") -> Any:
    """An integer operand as int64, or as the constant that it is."""
    value = operand(value)
    if isinstance(value, bool | float) or (isinstance(value, Value) and not value.dtype.is_integer):
        raise CompileError(f"{what} should be an integer, not {describe(value)}")
    return value if is_constant(value) or value.dtype is int64 else cast(value, int64)


def scalar_index(value: Any, what: str = "an index") -> Any:
    value = index_value(value, what)
    if isinstance(value, Value) and value.shape:
        raise CompileError(f"{what} should be a scalar, not {describe(value)}")
    return value
