"""Where a thread is, and how the threads of a workgroup meet."""

from __future__ import annotations

from typing import Any

from terrazzo.ir.types import INDEX
from terrazzo.lang.builder import current, only_in
from terrazzo.lang.control import check
from terrazzo.lang.errors import CompileError
from terrazzo.lang.promotion import coerce, materialize, scalar_index
from terrazzo.lang.protocols import Target
from terrazzo.lang.values import Value, describe, emit, perform

GRID_AXES = 3


def _along(name: str, axis: int) -> Any:
    only_in("kernel", f"tz.{name}")
    if type(axis) is not int or not 0 <= axis < GRID_AXES:
        raise CompileError(f"axis is {describe(axis)}; it should be the constant 0, 1 or 2")
    return emit(name, (), INDEX, axis=axis)


def program_id(axis: int = 0) -> Any:
    """This workgroup's index in the grid."""
    return _along("program_id", axis)


def num_programs(axis: int = 0) -> Any:
    """The grid's size."""
    return _along("num_programs", axis)


def num_workers() -> Any:
    """In a program: how many workgroups can run at once, for choosing a grid."""
    only_in("program", "tz.num_workers")
    return emit("num_workers", (), INDEX)


def thread_id() -> Any:
    """This thread's index in its workgroup, which has `tz.target().threads`."""
    only_in("kernel", "tz.thread_id")
    return emit("thread_id", (), INDEX)


def barrier() -> None:
    """Waits until every thread of the workgroup is here, and makes their writes visible to each other."""
    only_in("kernel", "tz.barrier")
    perform("barrier")


def shuffle(value: Any, thread: Any) -> Any:
    """The scalar or vector `value`, as another thread of the workgroup holds it."""
    only_in("kernel", "tz.shuffle")
    value, thread, threads = materialize(value), scalar_index(thread, "thread"), current().target.threads
    if value.type.is_tile:
        raise CompileError("tz.shuffle takes a scalar or a vector; move a tile's elements with tz.convert")
    check(
        (thread >= 0) & (thread < threads),
        IndexError,
        "thread ",
        thread,
        f" is outside a workgroup of {threads}",
    )
    return Value(emit("shuffle", (value, coerce(thread, INDEX)), value.type).var, value.weak)


def target() -> Target:
    """The facts and atoms of the chip that is being compiled for."""
    return current().target
