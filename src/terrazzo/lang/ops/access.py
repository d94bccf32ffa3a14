"""Loads and stores of scalars, vectors and tiles. Elements outside a view are masked."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from terrazzo.formats.dtypes import bool_, int64
from terrazzo.ir.types import INDEX, Type, tile_type, vector_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.errors import CompileError
from terrazzo.lang.core.promotion import assignable, checked_tile_shape, coerce, is_constant
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.ops.indices import Lanes, Span, span
from terrazzo.lang.ops.maths import clamp
from terrazzo.lang.ops.vectors import vector
from terrazzo.lang.ops.views import Tensor
from terrazzo.lang.semantics import implements
from terrazzo.layout import Layout, concatenate
from terrazzo.layout.nested import flatten


@implements("load")
def load(view: Tensor, selectors: list[Any], fill: Any) -> Any:
    type = _selected_type(view, selectors)
    if view.dtype.is_power_of_two and is_constant(fill) and fill == 0:  # it has no zero
        fill = view.dtype.min
    if type.is_scalar:
        return emit("load", (view.address(),), type)
    if type.is_tile:
        view, selectors = _unnested(view, selectors)
        operands = (view.pointer, assignable(fill, Type(view.dtype)), *_tile_axes(view, selectors))
        attrs = {"swizzle": view.access.swizzle, "checked": view.access.checked}
        return emit("load_tile", operands, _selected_type(view, selectors), **attrs).reshape(*type.shape)
    return _access_vector(view, selectors[0], _Loading(type, fill))


@implements("store")
def store(view: Tensor, selectors: list[Any], value: Any) -> None:
    type = _selected_type(view, selectors)
    value = assignable(value, type)
    if type.is_scalar:
        perform("store", view.address(), value)
    elif type.is_tile:
        view, selectors = _unnested(view, selectors)
        operands = (view.pointer, value.reshape(*map(len, selectors)), *_tile_axes(view, selectors))
        perform("store_tile", *operands, swizzle=view.access.swizzle, checked=view.access.checked)
    else:
        _access_vector(view, selectors[0], _Storing(value))


def _selected_type(view: Tensor, selectors: list[Any]) -> Type:
    if open_axes := sum(selector is None for selector in selectors):
        raise CompileError(
            f"this index leaves {open_axes} of the tensor's axes open; give as many "
            "indices as its rank, each an integer, a tz.span or tz.lanes: "
            "fewer indices and slices only make views"
        )
    if any(
        isinstance(each, Lanes) or (isinstance(each, Value) and each.type.is_vector) for each in selectors
    ):
        if len(selectors) > 1:
            raise CompileError("a vector runs along one axis; give the other axes integers")
        return vector_type(view.dtype, len(selectors[0]))
    gathers = [each for each in selectors if isinstance(each, Value)]
    if len(gathers) > 1 or any(len(each.shape) > 1 for each in gathers):
        raise CompileError(
            "only one axis can be indexed by a tile, of one dimension; use tz.span on the others"
        )
    return tile_type(view.dtype, checked_tile_shape(list(map(len, selectors))) if selectors else ())


def _unnested(view: Tensor, selectors: list[Any]) -> tuple[Tensor, list[Any]]:
    """Flattens each nested axis that a span covers exactly, so that its contiguous runs stay vectorised."""
    modes, spans = [], []
    for mode, selector in zip(view.modes, selectors, strict=True):
        starts_at_zero = isinstance(selector, Span) and is_constant(selector.start) and selector.start == 0
        if mode.depth and starts_at_zero and is_constant(mode.size) and mode.size == len(selector):
            leaves = list(zip(flatten(mode.shape), flatten(mode.stride), strict=True))[::-1]
            modes += [Layout(*leaf) for leaf in leaves]
            spans += [span(0, size) for size, _ in leaves]
        else:
            modes.append(mode)
            spans.append(selector)
    return replace(view, modes=concatenate(*modes)), spans


def _tile_axes(view: Tensor, selectors: list[Any]) -> list[Value]:
    """The operands of a tile access: (start or indices, extent, stride) for each axis, then the origin."""
    operands = []
    for selector, mode in zip(selectors, view.modes, strict=True):
        index, extent, stride = (
            selector.start if isinstance(selector, Span) else selector,
            mode.size,
            mode.stride,
        )
        if mode.depth:  # offsets stand in for the indices of a nested axis
            indices = selector.indices_tile() if isinstance(selector, Span) else selector
            index, extent, stride = (
                where((indices >= 0) & (indices < extent), mode(indices), -1),
                int64.max,
                1,
            )
        operands += [index, extent, stride]
    return [coerce(each, INDEX) if is_constant(each) else each for each in (*operands, view.origin)]


class _Loading:
    def __init__(self, type: Type, fill: Any) -> None:
        self.type = type
        self.fill = fill

    def whole(self, pointer: Value, **attrs: int) -> Any:
        return emit("load", (pointer,), self.type, **attrs)

    def part(self, *operands: Value) -> Any:
        return emit("load_part", (*operands, assignable(self.fill, self.type)), self.type)

    def scattered(self, *operands: Value) -> Any:
        return emit("gather", (*operands, assignable(self.fill, self.type)), self.type)


class _Storing:
    def __init__(self, value: Value) -> None:
        self.value = value

    def whole(self, pointer: Value, **attrs: int) -> Any:
        perform("store", pointer, self.value, **attrs)

    def part(self, *operands: Value) -> Any:
        perform("store_part", *operands, self.value)

    def scattered(self, *operands: Value) -> Any:
        perform("scatter", *operands, self.value)


def _access_vector(view: Tensor, selector: Any, how: _Loading | _Storing) -> Any:
    mode, count, swizzle = view.modes[0], len(selector), view.access.swizzle
    if isinstance(selector, Value) or mode.depth or swizzle is not None:
        indices = selector if isinstance(selector, Value) else selector.start + vector(range(count), int64)
        mask = (indices >= 0) & (indices < mode.size) if view.access.checked else True
        offsets = mode(indices) if swizzle is None else swizzle(view.origin + mode(indices))
        return how.scattered(
            view.pointer, coerce(offsets, vector_type(int64, count)), coerce(mask, vector_type(bool_, count))
        )

    start, pointer = selector.start, view.address(mode(selector.start))

    def part() -> Any:
        low, high = 0, count
        if view.access.checked:
            first = clamp(start, -count, mode.size)  # so that no difference overflows
            low, high = clamp(-first, 0, count), clamp(mode.size - first, 0, count)
        return how.part(pointer, *(coerce(each, INDEX) for each in (mode.stride, low, high)))

    if not (is_constant(mode.stride) and mode.stride == 1):
        return part()
    is_whole = (start >= 0) & (start <= mode.size - count) if view.access.checked else True
    size, target = count * view.dtype.itemsize, current().target
    align = min(size & -size, target.vector_bytes)
    if target.needs_alignment and pointer.type.space == "global" and align > view.dtype.itemsize:
        # Such a chip moves a vector element by element, unless it is known to be aligned.
        is_aligned = emit("address", (pointer,), INDEX) & (align - 1) == 0
        return branch(is_whole & is_aligned, lambda: how.whole(pointer, align=align), part)
    return branch(is_whole, lambda: how.whole(pointer), part)
