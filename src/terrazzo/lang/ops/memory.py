"""Scratch memory, atomics and prefetching."""

from __future__ import annotations

from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.ir.types import INDEX, Type, pointer_type
from terrazzo.lang.core.builder import only_in
from terrazzo.lang.core.control import check
from terrazzo.lang.core.promotion import assignable, check_dtype, coerce, scalar_index
from terrazzo.lang.core.values import Value, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.ops.views import Tensor, checked_layout, estimated_span, view_of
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
    return view_of(emit("alloc", (), pointer_type(check_dtype(dtype), space), size=layout.cosize), layout)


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


def _element(tensor: Any, index: Any) -> Value:
    if not isinstance(tensor, Tensor):
        raise CompileError(f"expected a tensor, not {describe(tensor)}")
    view, selectors = tensor.narrow(index)
    if selectors:
        raise CompileError(f"this needs one element of {describe(tensor)}: give each axis an integer")
    return view.address()


def prefetch(tensor: Tensor, index: Any) -> None:
    """Prefetches the cache line of `tensor[index]`. The index may lie outside the tensor."""
    perform("prefetch", _element(tensor.unchecked() if isinstance(tensor, Tensor) else tensor, index))


def _atomic(combine: str, tensor: Tensor, index: Any, *values: Any) -> Any:
    pointer = _element(tensor, index)
    type = Type(pointer.dtype)
    if type.dtype.is_float and combine == "compare_exchange":
        raise CompileError(
            f"tz.atomic_compare_exchange does not take {type}; use a 32- or 64-bit integer, "
            "such as tensor.view(tz.int32) of float32"
        )
    if type.dtype.bits < 32:
        remedy = (
            "float32 or float64, and convert afterwards" if type.dtype.is_float else "32- or 64-bit integers"
        )
        raise CompileError(f"tz.atomic_{combine} does not take {type}; use a tensor of {remedy}")
    return emit("atomic", (pointer, *(assignable(each, type) for each in values)), type, combine=combine)


def atomic_add(tensor: Tensor, index: Any, value: Any) -> Any:
    """Atomically adds `value` to `tensor[index]`, and returns the old value."""
    return _atomic("add", tensor, index, value)


def atomic_max(tensor: Tensor, index: Any, value: Any) -> Any:
    """Atomically raises `tensor[index]` to at least `value`, and returns the old value."""
    return _atomic("max", tensor, index, value)


def atomic_min(tensor: Tensor, index: Any, value: Any) -> Any:
    """Atomically lowers `tensor[index]` to at most `value`, and returns the old value."""
    return _atomic("min", tensor, index, value)


def atomic_exchange(tensor: Tensor, index: Any, value: Any) -> Any:
    """Atomically stores `value` at `tensor[index]`, and returns the old value."""
    return _atomic("exchange", tensor, index, value)


def atomic_compare_exchange(tensor: Tensor, index: Any, expected: Any, value: Any) -> Any:
    """Atomically stores `value` at `tensor[index]` if that equals `expected`, and returns the old value."""
    return _atomic("compare_exchange", tensor, index, expected, value)
