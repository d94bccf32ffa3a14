"""Tiles: values spread over a workgroup."""

from __future__ import annotations

from math import prod
from typing import Any

from terrazzo.formats.dtypes import DType, float8_e8m0fnu, float32
from terrazzo.ir.types import Type, tile_type
from terrazzo.lang.builder import current, only_in
from terrazzo.lang.errors import CompileError
from terrazzo.lang.maths import fma
from terrazzo.lang.promotion import assignable, cast, checked_tile_shape, coerce, element_dtype, operand
from terrazzo.lang.tile_layouts import depth_order, normalized_layout
from terrazzo.lang.values import Value, describe, emit
from terrazzo.layout import Layout


def _check_tile(value: Any, what: str) -> Value:
    value = operand(value)
    if not isinstance(value, Value) or not value.type.is_tile:
        raise CompileError(f"{what} needs a tile, not {describe(value)}")
    return value


def full(shape: int | tuple[int, ...], value: Any, dtype: DType | None = None) -> Any:
    """A tile with the scalar `value` in every element."""
    only_in("kernel", "a tile")
    value = operand(value)
    return assignable(value, tile_type(element_dtype([value], dtype), checked_tile_shape(shape)))


def zeros(shape: int | tuple[int, ...], dtype: DType = float32) -> Any:
    """A tile of zeros."""
    return full(shape, 0, dtype)


def convert(tile: Any, layout: Layout) -> Any:
    """The tile in a named layout, which maps (thread, value) to an offset in the row-major tile."""
    tile = _check_tile(tile, "tz.convert")
    named = normalized_layout(layout, tile.shape, current().target.threads)
    return emit("convert", (tile,), tile.type.with_layout(named))


def reshape(tile: Any, shape: Any) -> Value:
    tile = _check_tile(tile, "reshape")
    sizes = checked_tile_shape(shape[0] if len(shape) == 1 else shape)
    if prod(sizes) != tile.type.size:
        raise CompileError(f"cannot reshape a tile of shape {tile.shape} to {sizes}")
    return tile if sizes == tile.shape else emit("reshape", (tile,), tile_type(tile.dtype, sizes))


def transpose(tile: Any, axes: tuple[int, ...] | None = None) -> Any:
    """The tile with its axes in the given order, or reversed."""
    tile = _check_tile(tile, "a transpose")
    in_order = list(range(len(tile.shape)))
    order = tuple(in_order[::-1] if axes is None else (axis.__index__() for axis in axes))
    if sorted(order) != in_order:
        raise CompileError(f"axes is {order}; it should name each of {in_order} once")
    return emit("transpose", (tile,), tile_type(tile.dtype, tuple(tile.shape[n] for n in order)), axes=order)


def add_axes(tile: Value, index: Any) -> Value:
    """`tile[:, None]` and its like."""
    parts = index if isinstance(index, tuple) else (index,)
    kept = [part for part in parts if part is not None]
    is_whole = [isinstance(part, slice) and part.start is part.stop is part.step is None for part in kept]
    if not all(is_whole) or len(kept) > len(tile.shape):
        raise CompileError("a tile's elements belong to many threads; index it only with : and None")
    sizes = iter(tile.shape)
    return reshape(tile, [(*(1 if part is None else next(sizes) for part in parts), *sizes)])


def dot(a: Any, b: Any, accumulator: Any = None, scales: tuple[Any, Any] | None = None) -> Any:
    """`a @ b + accumulator`. Narrow floats accumulate in float32, and narrow integers in int32.

    `scales` multiply the rows and the columns of `a @ b` first, and the result is then float32.
    Each is a 1-D tile or a scalar.
    """
    a, b = _check_tile(a, "tz.dot"), _check_tile(b, "tz.dot")
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise CompileError(f"tz.dot needs shapes (m, k) and (k, n), not {a.shape} and {b.shape}")
    if a.dtype is not b.dtype or a.dtype.kind == "bool":
        raise CompileError(
            f"tz.dot needs two numeric tiles of one dtype, not {a.dtype} and {b.dtype}; use .to()"
        )
    if a.layout is not None and b.layout is not None:
        orders = depth_order(a.layout, a.shape, axis=1), depth_order(b.layout, b.shape, axis=0)
        if orders[0] != orders[1]:
            raise CompileError(
                f"A in layout {a.layout} and B in layout {b.layout} have different K orders; use tz.convert"
            )
    (rows, depth), columns = a.shape, b.shape[1]
    atom = current().target.matrix_atom(a.dtype, (rows, columns, depth))
    type = tile_type(
        atom.accumulator_dtype if scales is None else float32, checked_tile_shape((rows, columns))
    )
    total = coerce(0, type) if accumulator is None else _check_accumulator(accumulator, type)
    factors = [] if scales is None else _check_scales(scales, (rows, columns))
    if factors and all(each.dtype is float8_e8m0fnu for each in factors):
        atom = next((each for each in _scaled_atoms(a.dtype) if each.divides((rows, columns, depth))), atom)
    if not atom.is_scaled:
        factors = [cast(each, float32) for each in factors]
    if factors and (atom.threads == 1 or atom.accumulator_dtype is not float32):
        return fma(cast(dot(a, b), float32), factors[0][:, None] * factors[1][None, :], total)
    operands = cast(a, atom.operand_dtype), cast(b, atom.operand_dtype), total, *factors
    return emit("dot", operands, type, atom=atom)


def _scaled_atoms(dtype: DType) -> list[Any]:
    atoms: Any = current().target.atoms
    return [
        atom
        for atom in atoms
        if getattr(atom, "is_scaled", False) and atom.operand_dtype is dtype and dtype.is_float
    ]


def _check_scales(scales: Any, shape: tuple[int, int]) -> list[Any]:
    if not isinstance(scales, tuple | list) or len(scales) != 2:
        raise CompileError(f"scales is {describe(scales)}; it should be a pair, for the rows and the columns")
    dtypes = [each.dtype if isinstance(each, Value) and not each.weak else float32 for each in scales]
    return [
        coerce(operand(each), tile_type(dtype, (size,)))
        for each, dtype, size in zip(scales, dtypes, shape, strict=True)
    ]


def _check_accumulator(accumulator: Any, type: Type) -> Value:
    tile = _check_tile(accumulator, "the accumulator")
    if tile.type.with_layout(None) != type:
        raise CompileError(f"the accumulator is {tile.type}; it should be {type}")
    return tile
