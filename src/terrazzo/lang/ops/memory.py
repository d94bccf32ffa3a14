"""Scratch memory, atomics and prefetching."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo.formats.dtypes import DType, float32, int16
from terrazzo.ir.spec import ATOMIC_ORDERS, ATOMIC_SCOPES
from terrazzo.ir.types import INDEX, Type, pointer_type
from terrazzo.lang.core.arithmetic import apply
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.control import Loop, State, branch, build_loop, check
from terrazzo.lang.core.promotion import assignable, check_dtype, coerce, scalar_index
from terrazzo.lang.core.values import Value, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.warpgroups import SWIZZLE_ALIGNMENT
from terrazzo.lang.ops.selection import Mask
from terrazzo.lang.ops.vectors import vector
from terrazzo.lang.ops.views import (
    Tensor,
    TilePlace,
    checked_layout,
    estimated_span,
    lane_places,
    retype_pointer,
    selects_tile,
    thread_type,
    view_of,
)
from terrazzo.layout import Layout, SwizzledLayout, row_major

_MAX_WORKSPACE_BYTES = 2.0**48


def _layout_of(shape: Any) -> Any:
    if isinstance(shape, Layout | SwizzledLayout):
        return shape
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    return row_major(*(scalar_index(size, "a size") for size in sizes))


def _allocate(space: str, shape: Any, dtype: DType) -> Tensor:
    only_in("kernel", f"{space} memory")
    layout = _layout_of(shape)
    if not layout.is_static:
        raise CompileError(f"{space} memory needs compile-time sizes; use tz.Const[int], or tz.workspace")
    if space == "shared" and isinstance(layout, SwizzledLayout):
        return view_of(allocate_swizzled(layout.cosize, check_dtype(dtype)), layout)
    return view_of(emit("alloc", (), pointer_type(check_dtype(dtype), space), size=layout.cosize), layout)


def allocate_swizzled(size: int, dtype: DType) -> Value:
    """Shared memory for swizzled views. They swizzle offsets, and warpgroup atoms whole addresses."""
    aligned = {"align": SWIZZLE_ALIGNMENT} if current().target.warpgroup_atoms else {}
    return emit("alloc", (), pointer_type(dtype, "shared"), size=size, **aligned)


def shared(shape: Any, dtype: DType) -> Tensor:
    """Uninitialised memory for one workgroup, of a constant shape or layout."""
    return _allocate("shared", shape, dtype)


def private(shape: Any, dtype: DType) -> Tensor:
    """Uninitialised memory for one thread, of a constant shape or layout."""
    return _allocate("private", shape, dtype)


def workspace(shape: Any, dtype: DType) -> Tensor:
    """Uninitialised memory that lasts until the program ends. Its sizes may be run-time values."""
    only_in("program", "tz.workspace")
    layout, dtype = checked_layout(_layout_of(shape)), check_dtype(dtype)
    estimate = (
        estimated_span(layout.layout if isinstance(layout, SwizzledLayout) else layout) * dtype.itemsize
    )
    check(estimate < _MAX_WORKSPACE_BYTES, MemoryError, "the workspace is larger than any memory")
    size = coerce(layout.cosize * dtype.itemsize, INDEX)
    return view_of(emit("workspace", (size,), pointer_type(dtype)), layout)


def _checked_tensor(tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise CompileError(f"expected a tensor, not {describe(tensor)}")
    return tensor


def prefetch(tensor: Tensor, index: Any) -> None:
    """Prefetches the cache line of `tensor[index]`. The index may lie outside the tensor."""
    view, selectors = _checked_tensor(tensor).unchecked().narrow(index)
    if selectors:
        raise CompileError(f"this needs one element of {describe(tensor)}: give each axis an integer")
    perform("prefetch", view.address())


def _update_element(pointer: Value, values: Sequence[Value], **attrs: Any) -> Any:
    """One `atomic`. No CPU has one for 16-bit floats, so there it is a loop of compare-exchanges."""
    dtype, combine = pointer.dtype, attrs["combine"]
    if dtype.bits >= 32 or combine == "exchange" or current().target.is_gpu:
        return emit("atomic", (pointer, *values), values[0].type, **attrs)
    bits, attrs = retype_pointer(pointer, int16), attrs | {"combine": "compare_exchange"}

    def attempt(state: State, loop: Loop) -> None:
        guess = state["seen"]
        new = apply(combine, Type(float32), False, guess.bitcast(dtype), *values).to(dtype).bitcast(int16)
        seen = emit("atomic", (bits, guess, new), new.type, **attrs)
        branch(seen == guess, lambda: loop.exit.arrive({"seen": seen}))
        loop.repeat({"seen": seen})

    after = build_loop({"seen": coerce(0, Type(int16))}, ("seen",), attempt)
    assert after is not None
    return after["seen"].bitcast(dtype)


def _check_atomic(combine: str, dtype: DType) -> None:
    if dtype.is_float and combine in ("and", "or", "xor", "compare_exchange"):
        raise CompileError(
            f"tz.atomic_{combine} does not take {dtype}; use a 32- or 64-bit integer, "
            "such as tensor.view(tz.int32) of float32"
        )
    if dtype.bits < (16 if dtype.is_float else 32):
        remedy = (
            "floats of 16 bits or more, and convert afterwards"
            if dtype.is_float
            else "32- or 64-bit integers"
        )
        raise CompileError(f"tz.atomic_{combine} does not take {dtype}; use a tensor of {remedy}")


def atomic(
    tensor: Tensor, index: Any, values: Sequence[Any], combine: str, order: str, scope: str, mask: Any = None
) -> Any:
    """Any of the atomics. `values` are the value, or what a compare-exchange expects and then the value."""
    for name, given, options in (("order", order, ATOMIC_ORDERS), ("scope", scope, ATOMIC_SCOPES)):
        if not isinstance(given, str) or given not in options:
            raise CompileError(f"{name} is {describe(given)}; it should be {' or '.join(map(repr, options))}")
    conditions = Mask.of(mask)
    view, selectors = _checked_tensor(tensor).narrow(index, conditions.enabled)
    if any(selector is None for selector in selectors):
        raise CompileError(
            f"this needs one element of {describe(tensor)}, a vector or a tile: "
            "give each axis an integer, a tz.span or indices"
        )
    _check_atomic(combine, view.dtype)
    attrs = {
        "combine": combine,
        "order": order,
        "scope": scope if view.pointer.type.space == "global" else "workgroup",
    }
    if selects_tile(selectors):
        place = TilePlace(view, selectors, conditions)
        *expected, value = map(place.fitted, values)
        operands = (place.pointer, value, *place.operands, *expected)
        return emit("atomic_tile", operands, place.type, **place.attrs, **attrs).reshape(*place.shape)

    def update(wanted: Any, pointer: Value, scalars: list[Value]) -> Any:
        return branch(
            wanted, lambda: _update_element(pointer, scalars, **attrs), lambda: coerce(0, scalars[0].type)
        )

    values = [assignable(each, thread_type(view, selectors, conditions)) for each in values]
    if not selectors:
        return update(conditions.enabled, view.address(), values)
    return vector(
        update(wanted, emit("offset", (view.pointer, offset), view.pointer.type), scalars)
        for offset, wanted, *scalars in zip(
            *lane_places(view, selectors[0], conditions), *values, strict=True
        )
    )


def atomic_add(
    tensor: Tensor, index: Any, value: Any, *, mask: Any = None, order: str = "acq_rel", scope: str = "device"
) -> Any:
    """Atomically adds `value` to `tensor[index]`, and returns the old value.

    `index` selects a scalar, a vector or a tile, as in a load. Each element is updated on its own, and
    repeated indices all count. Elements outside the view, or where `mask` is false, are skipped and give 0.
    `order` is "relaxed", "acquire", "release" or "acq_rel", and `scope` is "workgroup", "device" or "system".
    A sum that only later kernels read needs no more than "relaxed", which is much the fastest on a GPU.
    """
    return atomic(tensor, index, [value], "add", order, scope, mask)


def atomic_max(
    tensor: Tensor, index: Any, value: Any, *, mask: Any = None, order: str = "acq_rel", scope: str = "device"
) -> Any:
    """Atomically raises `tensor[index]` to at least `value`, and returns the old value."""
    return atomic(tensor, index, [value], "max", order, scope, mask)


def atomic_min(
    tensor: Tensor, index: Any, value: Any, *, mask: Any = None, order: str = "acq_rel", scope: str = "device"
) -> Any:
    """Atomically lowers `tensor[index]` to at most `value`, and returns the old value."""
    return atomic(tensor, index, [value], "min", order, scope, mask)


def atomic_and(
    tensor: Tensor, index: Any, value: Any, *, mask: Any = None, order: str = "acq_rel", scope: str = "device"
) -> Any:
    """Atomically does `tensor[index] &= value`, and returns the old value."""
    return atomic(tensor, index, [value], "and", order, scope, mask)


def atomic_or(
    tensor: Tensor, index: Any, value: Any, *, mask: Any = None, order: str = "acq_rel", scope: str = "device"
) -> Any:
    """Atomically does `tensor[index] |= value`, and returns the old value."""
    return atomic(tensor, index, [value], "or", order, scope, mask)


def atomic_xor(
    tensor: Tensor, index: Any, value: Any, *, mask: Any = None, order: str = "acq_rel", scope: str = "device"
) -> Any:
    """Atomically does `tensor[index] ^= value`, and returns the old value."""
    return atomic(tensor, index, [value], "xor", order, scope, mask)


def atomic_exchange(
    tensor: Tensor, index: Any, value: Any, *, mask: Any = None, order: str = "acq_rel", scope: str = "device"
) -> Any:
    """Atomically stores `value` at `tensor[index]`, and returns the old value."""
    return atomic(tensor, index, [value], "exchange", order, scope, mask)


def atomic_compare_exchange(
    tensor: Tensor,
    index: Any,
    expected: Any,
    value: Any,
    *,
    mask: Any = None,
    order: str = "acq_rel",
    scope: str = "device",
) -> Any:
    """Atomically stores `value` at `tensor[index]` if that equals `expected`, and returns the old value."""
    return atomic(tensor, index, [expected, value], "compare_exchange", order, scope, mask)
