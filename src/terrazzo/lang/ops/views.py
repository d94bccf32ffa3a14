"""Tensor views (a pointer and a layout), and loads and stores through them, masked to the view's shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from typing import Any

from terrazzo.formats.dtypes import DType, bool_, int64, uint8
from terrazzo.ir.types import INDEX, Type, pointer_type, tile_type, vector_type
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch, check
from terrazzo.lang.core.merging import Record, Slot, map_leaves
from terrazzo.lang.core.promotion import (
    assignable,
    check_dtype,
    coerce,
    index_value,
    is_constant,
    operand,
    scalar_index,
)
from terrazzo.lang.core.values import BinaryOperators, Tile, Value, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.indices import Lanes, Span
from terrazzo.lang.ops.maths import clamp, maximum, minimum
from terrazzo.lang.ops.selection import Mask, Selection
from terrazzo.lang.ops.vectors import vector
from terrazzo.layout import Layout, Swizzle, SwizzledLayout, concatenate, row_major
from terrazzo.layout.integers import flatten
from terrazzo.layout.strided import leaves_of

# The operations for a vector that is whole, masked at its ends, or scattered.
_VECTOR_LOADS = ("load", "load_part", "gather")
_VECTOR_STORES = ("store", "store_part", "scatter")


@dataclass(frozen=True)
class Access:
    """The compile-time options of a view: its swizzle, and what is tested before an access."""

    swizzle: Swizzle | None = None
    checked: bool = True
    aligned: bool = field(default=False, repr=False)  # the repr is part of a released signature


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Record, BinaryOperators):
    """A view of memory, and the annotation for a kernel's tensor argument.

    Integers and slices give a smaller view or an element, `tz.lanes` a vector, and `tz.span` a tile.
    """

    pointer: Value
    modes: Layout  # one mode an axis
    origin: Any = 0  # of a swizzled view, which cannot move its pointer
    access: Access = Access()

    def __post_init__(self) -> None:
        if not isinstance(self.modes, Layout):
            raise CompileError(
                f"tz.Tensor needs a layout, not {describe(self.modes)}; write tz.Layout(shape, stride)"
            )
        if not (isinstance(self.pointer, Value | Slot) and self.pointer.type.is_pointer):
            raise CompileError(f"tz.Tensor needs another tensor's .pointer, not {describe(self.pointer)}")

    @property
    def dtype(self) -> DType:
        return self.pointer.dtype

    @property
    def ndim(self) -> int:
        return self.modes.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(mode.size for mode in self.modes)

    @property
    def layout(self) -> Any:
        """The map from coordinates to offsets, in elements."""
        return self.modes if self.access.swizzle is None else SwizzledLayout(self.access.swizzle, self.modes)

    @property
    def T(self) -> Tensor:
        return replace(self, modes=concatenate(*list(self.modes)[::-1]))

    def unchecked(self) -> Tensor:
        """The same view without bounds checks or masks. An access outside it is then undefined."""
        return replace(self, access=replace(self.access, checked=False))

    def aligned(self) -> Tensor:
        """The same view, with a promise that each vector of `tz.lanes` starts at a multiple of its size.

        16 bytes are enough for any. Without the promise, NVIDIA's chips test each access, and branch.
        """
        return replace(self, access=replace(self.access, aligned=True))

    def is_aligned(self, size: int) -> Any:
        """Whether this view of global memory starts at a multiple of `size` bytes."""
        if self.pointer.type.space != "global" or type(size) is not int or size < 1:
            raise CompileError("is_aligned needs a view of global memory, and a positive constant size")
        return emit("address", (self.address(),), INDEX) % size == 0

    def view(self, dtype: DType) -> Tensor:
        """Reinterprets the memory as another dtype of the same width."""
        if check_dtype(dtype).bits != self.dtype.bits or bool_ in (dtype, self.dtype):
            raise CompileError(f"cannot view {self.dtype} as {dtype}; load a vector and .bitcast() it")
        return replace(self, pointer=retype_pointer(self.pointer, dtype))

    def with_layout(self, layout: Layout | SwizzledLayout) -> Tensor:
        """A view of this contiguous tensor through another layout."""
        if self.access.swizzle is not None:
            raise CompileError("a swizzled view cannot take another layout; start from the plain view")
        result = view_of(self.pointer, layout)
        if not self.access.checked:
            return result.unchecked()
        check(self._is_contiguous(), ValueError, "only a contiguous view can take another layout")
        check(estimated_span(result.modes) < 2.0**62, IndexError, "the layout spans more than any memory")
        needed, available = result.layout.cosize, self.modes.size
        check(needed <= available, IndexError, "the layout spans ", needed, " elements of ", available)
        return result

    def reshape(self, *shape: Any) -> Tensor:
        """A view of this contiguous tensor in another row-major shape."""
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        layout = row_major(*(scalar_index(size, "a size") for size in sizes))
        if self.access.checked:
            size, wanted = self.modes.size, layout.size
            check(size == wanted, ValueError, "cannot reshape ", size, " elements to ", wanted)
        return self.with_layout(layout)

    def load(self, index: Any, fill: Any = 0, mask: Any = None) -> Any:
        """`self[index]`, with `fill` for the elements that lie outside the view, or where `mask` is false.

        Both broadcast to the result. Masked elements are not read.
        """
        if isinstance(fill, Value) and fill.dtype.kind == "bool" != self.dtype.kind:
            raise CompileError(
                f"fill is {describe(fill)}; pass a mask as `mask=`, or convert a fill with .to()"
            )
        conditions = Mask.of(mask)
        view, selectors = self.narrow(index, conditions.enabled)
        if view.ndim and mask is None and all(selector is None for selector in selectors):
            return view
        return _load(view, selectors, fill, conditions)

    def store(self, index: Any, value: Any, mask: Any = None) -> None:
        """`self[index] = value`, but only where `mask`, which broadcasts, is true."""
        conditions = Mask.of(mask)
        _store(*self.narrow(index, conditions.enabled), value, conditions)

    def __getitem__(self, index: Any) -> Any:
        return self.load(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.store(index, value)

    def __len__(self) -> int:
        size: int = self.shape[0].__index__()
        return size

    def __bool__(self) -> bool:
        raise CompileError(f"{describe(self)} has no truth value; test `is None`, or load an element")

    def _operate(self, symbol: str, other: Any, reflected: bool) -> Any:
        if symbol in ("==", "!="):
            raise CompileError(f"{describe(self)} cannot be compared; load elements and compare those")
        return self._as_operand()

    def _as_operand(self, *_: Any) -> Any:
        return operand(self)  # refuses it

    __neg__ = __pos__ = __invert__ = __abs__ = __matmul__ = to = bitcast = _as_operand

    def __iter__(self) -> Any:
        raise CompileError("cannot iterate over a tensor; loop over range(tensor.shape[0])")

    def __repr__(self) -> str:
        return f"<{self.dtype} tensor {self.layout}>"

    def address(self, offset: Any = 0, **attrs: bool) -> Value:
        """The pointer to an offset that `modes` gave."""
        if self.access.swizzle is not None:
            offset = self.access.swizzle(self.origin + offset)
        if is_constant(offset) and offset == 0:
            return self.pointer
        return emit("offset", (self.pointer, coerce(offset, INDEX)), self.pointer.type, **attrs)

    def narrow(self, index: Any, enabled: Any = True) -> tuple[Tensor, list[Any]]:
        """Applies integers and slices. For each axis left: the span, lanes or indices on it, or None.

        Integers may lie outside the view when `enabled` is false.
        """
        parts = list(index) if isinstance(index, tuple) else [index]
        if len(parts) > self.ndim:
            raise CompileError(f"{len(parts)} indices are too many for a tensor with ndim {self.ndim}")
        parts += [slice(None)] * (self.ndim - len(parts))
        offset, sliced, modes, selectors = 0, 0, [], []
        for axis, (part, mode) in enumerate(zip(parts, self.modes, strict=True)):
            if isinstance(part, slice):
                start, mode = self._slice(part, mode)
                sliced += start
                part = None
            elif not isinstance(part, Span | Lanes):
                part = index_value(part)
                if is_constant(part) or not part.shape:
                    offset += mode(self._checked_index(part, mode.size, axis, enabled))
                    continue
            modes.append(mode)
            selectors.append(part)
        return replace(
            self.shifted(offset).shifted(sliced, slices=True), modes=concatenate(*modes)
        ), selectors

    def shifted(self, offset: Any, **attrs: bool) -> Tensor:
        if self.access.swizzle is not None:
            return replace(self, origin=self.origin + offset)
        return replace(self, pointer=self.address(offset, **attrs))

    def _checked_index(self, index: Any, size: Any, axis: int, enabled: Any) -> Any:
        position = index + size if is_constant(index) and index < 0 else index
        if is_constant(position) and is_constant(size) and not 0 <= position < size:
            raise CompileError(f"index {index} is outside axis {axis}, of size {size}")
        if self.access.checked:
            inside = (position >= 0) & (position < size)
            inside = inside if enabled is True else where(enabled, inside, True)
            check(inside, IndexError, "index ", index, f" is outside axis {axis}, of size ", size)
        return position

    def _slice(self, part: slice, mode: Layout) -> tuple[Any, Layout]:
        """The slice's first offset and its mode. Bounds are clamped as in Python."""
        if part.start is None and part.stop is None and part.step is None:
            return 0, mode
        step = 1 if part.step is None else part.step
        if mode.depth or type(step) is not int or step < 1:
            raise CompileError("a slice needs an axis that is not nested, and a positive constant step")

        def bound(given: Any, default: Any) -> Any:
            if given is None:
                return default
            given = scalar_index(given, "a slice's bound")
            if not self.access.checked and not (is_constant(given) and given < 0):
                return given
            return where(given < 0, maximum(given + mode.size, 0), minimum(given, mode.size))

        start, stop = bound(part.start, 0), bound(part.stop, mode.size)
        # The minimum changes nothing, but shows the compiler that the slice is no larger than the axis.
        length = minimum(stop - start, mode.size) if self.access.checked else stop - start
        count = (maximum(length, 0) + (step - 1)) // step
        return mode(start), Layout(count, mode(step))

    def _is_contiguous(self) -> Any:
        conditions, expected = [True], 1
        for size, stride in reversed(leaves_of(self.modes)):
            if stride is not expected:
                conditions.append((stride == expected) | (size == 1))
            expected = expected * size
        return reduce(and_, conditions) | (expected == 0)


def retype_pointer(pointer: Value, dtype: DType) -> Value:
    return emit("bitcast", (pointer,), pointer_type(dtype, str(pointer.type.space)))


def byte_view(pointer: Value, offset: Any = 0) -> Tensor:
    """The memory from `offset` bytes past `pointer` on, as bytes with no bound."""
    as_bytes = pointer if pointer.dtype is uint8 else retype_pointer(pointer, uint8)
    return Tensor(as_bytes, Layout((int64.max,), (1,)), 0, Access(checked=False)).shifted(offset)


def checked_layout(layout: Any) -> Any:
    """A layout with one mode an axis and int64 leaves, none of them negative."""
    if isinstance(layout, SwizzledLayout):
        return SwizzledLayout(layout.swizzle, checked_layout(layout.layout))
    if not isinstance(layout, Layout):
        raise CompileError(f"expected a layout, not {describe(layout)}")
    layout = map_leaves(lambda leaf: scalar_index(leaf, "a size or stride"), concatenate(*layout))
    for leaf in flatten((layout.shape, layout.stride)):
        check(leaf >= 0, ValueError, "a size or stride is ", leaf, "; it should not be negative")
    return layout


def estimated_span(layout: Layout) -> Any:
    """About the largest offset, in floats, which do not wrap as `cosize` can."""
    return sum((size - 1.0) * stride for size, stride in leaves_of(layout))


def view_of(pointer: Value, layout: Any) -> Tensor:
    layout = checked_layout(layout)
    if isinstance(layout, SwizzledLayout):
        return Tensor(pointer, layout.layout, 0, Access(layout.swizzle))
    return Tensor(pointer, layout)


def _load(view: Tensor, selectors: list[Any], fill: Any, mask: Mask) -> Any:
    if view.dtype.is_power_of_two and is_constant(fill) and fill == 0:  # it has no zero
        fill = view.dtype.min
    if selects_tile(selectors):
        place, fill = TilePlace(view, selectors, mask), operand(fill)
        is_tile = isinstance(fill, Value) and bool(fill.shape)
        filler = (
            coerce(max(0, view.dtype.min), Type(view.dtype))
            if is_tile
            else assignable(fill, Type(view.dtype))
        )
        tile = emit("load_tile", (place.pointer, filler, *place.operands), place.type, **place.attrs)
        return (where(place.is_inside(), tile, place.fitted(fill)) if is_tile else tile).reshape(*place.shape)
    type = thread_type(view, selectors, mask)
    if type.is_scalar:
        return branch(
            mask.enabled, lambda: emit("load", (view.address(),), type), lambda: assignable(fill, type)
        )

    def read(name: str, *operands: Value, **attrs: int) -> Value:
        is_masked = name != "load"
        return emit(name, (*operands, assignable(fill, type)) if is_masked else operands, type, **attrs)

    return _access_vector(view, selectors[0], mask, _VECTOR_LOADS, read)


def _store(view: Tensor, selectors: list[Any], value: Any, mask: Mask) -> None:
    if selects_tile(selectors):
        place = TilePlace(view, selectors, mask)
        perform("store_tile", place.pointer, place.fitted(value), *place.operands, **place.attrs)
        return
    value = assignable(value, thread_type(view, selectors, mask))
    if value.type.is_scalar:
        branch(mask.enabled, lambda: perform("store", view.address(), value))
    else:

        def write(name: str, *operands: Value, **attrs: int) -> None:
            perform(name, *operands, value, **attrs)

        _access_vector(view, selectors[0], mask, _VECTOR_STORES, write)


def selects_tile(selectors: list[Any]) -> bool:
    """Whether what `Tensor.narrow` left selects a tile, rather than a scalar or a vector."""
    if open_axes := sum(selector is None for selector in selectors):
        raise CompileError(
            f"this index leaves {open_axes} of the tensor's axes open; give as many "
            "indices as its rank, each an integer, a tz.span or tz.lanes: "
            "fewer indices and slices only make views"
        )
    return bool(selectors) and all(isinstance(each, Span | Tile) for each in selectors)


def thread_type(view: Tensor, selectors: list[Any], mask: Mask) -> Type:
    """The type of the scalar or vector that is selected."""
    if len(selectors) > 1:
        raise CompileError("a vector runs along one axis; give the other axes integers")
    type = vector_type(view.dtype, len(selectors[0])) if selectors else Type(view.dtype)
    if mask.terms:
        coerce(mask.whole, type.with_dtype(bool_))  # refuses another shape
    return type


class TilePlace(Selection):
    """Where a tile lies in a view: what load_tile, store_tile and atomic_tile have in common."""

    def __init__(self, view: Tensor, selectors: list[Any], mask: Mask) -> None:
        super().__init__(view.modes, selectors, mask)
        view = view.shifted(sum(axis.shift for axis in self.axes))
        self.pointer, self.type = view.pointer, tile_type(view.dtype, self.sizes)
        self.operands = [*self.axis_operands(), coerce(view.origin, INDEX)]
        self.attrs = {
            "swizzle": view.access.swizzle,
            "checked": view.access.checked or mask.whole is not None,
        }

    def fitted(self, value: Any) -> Any:
        """A value for the selected elements, in the dtype and the shape that the operation takes."""
        return assignable(value, tile_type(self.type.dtype, self.shape)).reshape(*self.sizes)


def lane_places(view: Tensor, selector: Any, mask: Mask) -> tuple[Value, Value]:
    """Each lane's offset from the view's pointer, and whether it is accessed."""
    mode, count, swizzle = view.modes[0], len(selector), view.access.swizzle
    indices = selector if isinstance(selector, Value) else selector.start + vector(range(count), int64)
    inside = (indices >= 0) & (indices < mode.size) if view.access.checked else True
    offsets = mode(indices) if swizzle is None else swizzle(view.origin + mode(indices))
    wanted = inside if mask.whole is None else inside & mask.whole
    return coerce(offsets, vector_type(int64, count)), coerce(wanted, vector_type(bool_, count))


def _access_vector(
    view: Tensor, selector: Any, mask: Mask, names: tuple[str, ...], issue: Callable[..., Any]
) -> Any:
    """Chooses among the three operations that move a vector, and calls `issue(name, *address operands)`."""
    whole, masked, scattered = names
    mode, count = view.modes[0], len(selector)
    if isinstance(selector, Value) or mode.depth or view.access.swizzle is not None or mask.whole is not None:
        return issue(scattered, view.pointer, *lane_places(view, selector, mask))

    start, pointer = selector.start, view.address(mode(selector.start))

    def part() -> Any:
        low, high = 0, count
        if view.access.checked:
            first = clamp(start, -count, mode.size)  # so that no difference overflows
            low, high = clamp(-first, 0, count), clamp(mode.size - first, 0, count)
        return issue(masked, pointer, *(coerce(each, INDEX) for each in (mode.stride, low, high)))

    if not (is_constant(mode.stride) and mode.stride == 1):
        return part()
    is_whole = (start >= 0) & (start <= mode.size - count) if view.access.checked else True
    size, target = count * view.dtype.itemsize, current().target
    align = min(size & -size, target.vector_bytes)
    if target.needs_alignment and pointer.type.space == "global" and align > view.dtype.itemsize:
        # Such a chip moves a vector element by element, unless it is known to be aligned.
        is_aligned = view.access.aligned or emit("address", (pointer,), INDEX) & (align - 1) == 0
        return branch(is_whole & is_aligned, lambda: issue(whole, pointer, align=align), part, usually=True)
    return branch(is_whole, lambda: issue(whole, pointer), part, usually=True)
