"""The thread hierarchy: grid, workgroup, wave and lane indices, barriers and shuffles."""

from __future__ import annotations

from typing import Any

from terrazzo.formats.dtypes import int32
from terrazzo.ir.types import INDEX, Type
from terrazzo.lang.core.builder import current, only_in
from terrazzo.lang.core.control import check
from terrazzo.lang.core.promotion import cast, coerce, materialize, scalar_index
from terrazzo.lang.core.values import Value, describe, emit, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.hardware.target import Target

GRID_AXES = 3
WARPGROUP = 128  # threads
BARRIER_SCOPES = ("workgroup", "cluster")
BARRIER_MEMORIES = ("all", "shared")


def _along(name: str, axis: int) -> Any:
    only_in("kernel", f"tz.{name}")
    if type(axis) is not int or not 0 <= axis < GRID_AXES:
        raise CompileError(f"axis is {describe(axis)}; it should be the constant 0, 1 or 2")
    return emit(name, (), INDEX, axis=axis)


def program_id(axis: int = 0) -> Any:
    """This workgroup's index along one axis of the grid."""
    return _along("program_id", axis)


def num_programs(axis: int = 0) -> Any:
    """The number of workgroups along one axis of the grid."""
    return _along("num_programs", axis)


def num_workers() -> Any:
    """In a program: how many workgroups can run at once, for choosing a grid."""
    only_in("program", "tz.num_workers")
    return emit("num_workers", (), INDEX)


def thread_id() -> Any:
    """This thread's index in its workgroup, which has `tz.target().threads`."""
    _about_threads("tz.thread_id")
    return emit("thread_id", (), INDEX)


def lane_id() -> Any:
    """This thread's index in its wave, which has `tz.target().wave_size`."""
    _about_threads("tz.lane_id")
    return thread_id() & (current().target.wave_size - 1)


def wave_id() -> Any:
    """This wave's index in its workgroup. The chip holds it once for the whole wave."""
    _about_threads("tz.wave_id")
    return emit("wave_id", (), INDEX) if current().target.is_gpu else thread_id()


def _shuffled(value: Any, what: str) -> Value:
    _about_threads(what)
    result = materialize(value)
    if result.type.is_tile:
        raise CompileError(f"{what} takes a scalar or a vector; move a tile's elements with tz.convert")
    return result


def wave_shuffle(value: Any, lane: Any) -> Any:
    """The scalar or vector `value`, as another lane of this wave holds it. `lane` wraps round the wave."""
    value = _shuffled(value, "tz.wave_shuffle")
    if not (isinstance(lane, Value) and lane.type == Type(int32)):
        lane = cast(scalar_index(lane, "lane"), int32)
    if not current().target.is_gpu:
        return value
    return Value(emit("wave_shuffle", (value, lane), value.type).var, value.weak)


def set_workgroup(threads: int, cluster: tuple[int, ...] = (1,)) -> None:
    """Sets the workgroup's threads on a GPU, and its cluster's shape, as a kernel's first statement."""
    only_in("kernel", "tz.set_workgroup")
    builder, function = current(), current().function
    earlier = (op for op in function.body.walk() if op.name != "scope" and "probe" not in op.attrs)
    if builder.workgroup_is_settled or any(earlier):
        raise CompileError("tz.set_workgroup should be the kernel's first statement")
    has_roles = builder.target.has_tma
    is_count = type(threads) is int and threads > 0
    if not is_count or (threads & (threads - 1) and not (has_roles and threads % WARPGROUP == 0)):
        for_roles = f", or for tz.run_roles a multiple of {WARPGROUP}" * has_roles
        raise CompileError(f"threads is {describe(threads)}; it should be a constant power of two{for_roles}")
    is_shape = isinstance(cluster, tuple) and 1 <= len(cluster) <= GRID_AXES
    if not is_shape or any(type(size) is not int or size < 1 for size in cluster):
        raise CompileError(
            f"cluster is {describe(cluster)}; it should be a tuple of 1 to 3 positive constants"
        )
    across, down, deep = (*cluster, 1, 1)[:GRID_AXES]
    builder.target = builder.target.with_workgroup(threads, (across, down, deep))
    builder.workgroup_is_settled, builder.threads_asked = True, threads
    function.threads = builder.target.threads
    if builder.target.is_gpu:
        function.cluster = across, down, deep


def _about_threads(what: str) -> None:
    only_in("kernel", what)
    builder = current()
    builder.workgroup_is_settled = True
    if builder.threads_asked not in (None, builder.target.threads):
        raise CompileError(
            f"{what} needs the {builder.threads_asked} threads that the kernel asked for, but a workgroup of "
            f"{builder.target.name} has one; run it on a GPU, or under tz.simulate"
        )


def _barrier(phase: str, scope: str, memory: str) -> None:
    only_in("kernel", "a barrier")
    for name, given, options in (("scope", scope, BARRIER_SCOPES), ("memory", memory, BARRIER_MEMORIES)):
        if not isinstance(given, str) or given not in options:
            raise CompileError(f"{name} is {describe(given)}; it should be {' or '.join(map(repr, options))}")
    if current().function.cluster == (1, 1, 1):
        scope = "workgroup"
    perform("barrier", phase=phase, scope=scope, memory=memory)


def barrier(scope: str = "workgroup", memory: str = "all") -> None:
    """Waits until every thread of the workgroup is here, and makes their writes visible to each other.

    With `memory="shared"` it orders only shared memory, and leaves global loads in flight.
    """
    _barrier("both", scope, memory)


def barrier_arrive(scope: str = "workgroup", memory: str = "all") -> None:
    """The first half of a barrier: it publishes this thread's accesses so far, and does not wait."""
    _barrier("arrive", scope, memory)


def barrier_wait(scope: str = "workgroup", memory: str = "all") -> None:
    """The second half of a barrier: it waits until every thread has arrived."""
    _barrier("wait", scope, memory)


def shuffle(value: Any, thread: Any) -> Any:
    """The scalar or vector `value`, as another thread of the workgroup holds it."""
    value = _shuffled(value, "tz.shuffle")
    thread, threads = scalar_index(thread, "thread"), current().target.threads
    is_inside = (thread >= 0) & (thread < threads)
    check(is_inside, IndexError, "thread ", thread, f" is outside a workgroup of {threads}")
    return Value(emit("shuffle", (value, coerce(thread, INDEX)), value.type).var, value.weak)


def target() -> Target:
    """The facts and atoms of the chip that is being compiled for."""
    current().workgroup_is_settled = True
    return current().target
