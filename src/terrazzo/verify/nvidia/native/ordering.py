"""Happens-before, as vector clocks: what each warp knows to have finished, and how it learns more.

An access takes effect when it is issued, and is stamped with its stream's time. A wait moves the warp's own
clock past it, and barriers, fences and atomics carry clocks between warps. So a race is found whatever order
the warps happened to run in.
"""

import terrazzo as tz
from terrazzo.verify.emulation.native.rows import CHUNK, EARLY_USE, PC, fail
from terrazzo.verify.nvidia.native import state
from terrazzo.verify.nvidia.native.state import ACQUIRED, FENCED, ISSUED, QUEUES, THREAD, Warp


@tz.function
def stream_of(warp: Warp, queue: tz.Index) -> tz.Index:
    return state.FIRST_STREAM + warp.number * QUEUES + queue


@tz.function
def time_of(warp: Warp, queue: tz.Index) -> tz.Index:
    """The time of the accesses that the warp issues to a queue until its next `commit`."""
    return warp.record[ISSUED + queue] + 1


@tz.function
def commit(warp: Warp, queue: tz.Index) -> None:
    warp.record[ISSUED + queue] += 1


@tz.function
def retire(warp: Warp, queue: tz.Index, pending: tz.Index) -> None:
    """Waits for all but the latest `pending` groups of a queue."""
    stream = stream_of(warp, queue)
    warp.clock[stream] = max(warp.clock[stream], warp.record[ISSUED + queue] - pending)


@tz.function
def tick(warp: Warp) -> None:
    """Orders the ordinary accesses that the warp's lanes have made before all their later ones."""
    commit(warp, THREAD)
    retire(warp, THREAD, 0)


@tz.function
def join(clock: tz.Tensor, other: tz.Tensor) -> None:
    for at in range(0, clock.shape[0], CHUNK):
        clock[tz.lanes(at, CHUNK)] = tz.maximum(clock[tz.lanes(at, CHUNK)], other[tz.lanes(at, CHUNK)])


@tz.function
def clear(clock: tz.Tensor) -> None:
    for at in range(0, clock.shape[0], CHUNK):
        clock[tz.lanes(at, CHUNK)] = 0


@tz.function
def release(warp: Warp, clock: tz.Tensor) -> None:
    """Adds the warp's accesses so far, and all that it knows of, to the clock of a synchronising object."""
    tick(warp)
    join(clock, warp.clock)


@tz.function
def acquire(warp: Warp, clock: tz.Tensor) -> None:
    join(warp.clock, clock)


@tz.function
def fence_proxy(warp: Warp, view: tz.Index) -> None:
    """Shows the async proxy all the accesses, to the space of `view`, that the warp knows to be over."""
    tick(warp)
    streams = warp.clock.shape[0] // state.VIEWS
    for at in range(0, streams, CHUNK):
        warp.clock[tz.lanes(view * streams + at, CHUNK)] = warp.clock[tz.lanes(at, CHUNK)]


@tz.function
def published_by(warp: Warp, cluster: tz.Index) -> tz.Tensor:
    return warp.machine.published[cluster & (warp.machine.published.shape[0] - 1)]


@tz.function
def acquire_memory(warp: Warp, scope: tz.Index, is_fence: tz.Index) -> None:
    """An acquiring access, or a fence. It learns of every release so far, at whatever address that was."""
    acquire(warp, warp.machine.released)
    warp.clock[ACQUIRED] = max(warp.clock[ACQUIRED], scope)
    warp.clock[FENCED] = max(warp.clock[FENCED], scope * is_fence)


@tz.function
def release_memory(warp: Warp, scope: tz.Index, is_relaxed: tz.Index) -> None:
    """A strong write. A relaxed one releases only after a fence, and no further than that fence's scope."""
    scope = min(scope, warp.clock[FENCED].to(tz.int64)) if is_relaxed else scope
    if scope >= state.NARROW_SCOPE:
        release(warp, warp.machine.released)
    if scope == state.WIDE_SCOPE:
        join(published_by(warp, warp.status[state.RUNNING_CLUSTER]), warp.clock)


@tz.function
def mark_pending(warp: Warp, rows: tz.Index, count: tz.Index, queue: tz.Index) -> None:
    """Notes that the registers in a table of rows are in flight until the queue's open group is retired."""
    for at in range(rows, rows + count):
        tag = time_of(warp, queue) << 32 | warp.record[PC] * QUEUES + queue
        warp.machine.pending[warp.number, warp.tables[at].to(tz.int64)] = tag


@tz.function
def check_use(warp: Warp, use: tz.Index) -> None:
    row, exempt = divmod(use, QUEUES)
    tag = warp.machine.pending[warp.number, row]
    if tag >> 32 > warp.clock[stream_of(warp, tag % QUEUES)] and tag % QUEUES != exempt:
        fail(warp, EARLY_USE, row, tag)
