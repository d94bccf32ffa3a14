"""Streams, copies, queued Python functions and graphs on the CPU, over native/streams.c and programs.c."""

from __future__ import annotations

import ctypes
import itertools
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, ContextVar
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from functools import lru_cache
from typing import Any

from terrazzo.host import abi, runtime, threads
from terrazzo.host.regions import Region
from terrazzo.host.runtime import address_of
from terrazzo.host.scopes import Scope, current_scope
from terrazzo.runtime.streams.buffers import Block, host_block, host_tensor
from terrazzo.runtime.streams.queues import (
    Marker,
    Queue,
    Record,
    Run,
    Step,
    Work,
    covered_by,
    in_doubt,
    spans_streams,
)

MAX_FAILURES = 8  # that a stream keeps until they are raised

_api = runtime.Functions(
    run_traced=(c_int32, c_void_p, c_char_p),
    stream_create=(c_void_p,),
    stream_destroy=(None, c_void_p),
    stream_enqueue=(c_int32, c_void_p, c_void_p, c_char_p, c_size_t),
    stream_wait=(c_int32, c_void_p, c_void_p, c_int64),
    stream_has_reached=(c_bool, c_void_p, c_int64),
    stream_wait_briefly=(c_bool, c_void_p, c_int64),
    stream_take_error=(c_int32, c_void_p, c_int64, c_char_p),
)
# The names of CPU streams, by address, for profiles.
stream_names: dict[int, str] = {}


# Native streams


class _Failure(ctypes.Structure):
    _fields_ = (("ticket", c_int64), ("status", c_int32), ("message", ctypes.c_char * abi.MESSAGE_BYTES))


class NativeStream(ctypes.Structure):
    """The first fields of tzrt_stream."""

    _fields_ = (
        ("older", c_void_p),
        ("submitted", c_int64),
        ("completed", c_int64),
        ("failure_count", c_int64),
        ("failures", _Failure * MAX_FAILURES),
    )

    def block_until(self, ticket: int) -> None:
        while not _api.stream_wait_briefly(ctypes.addressof(self), ticket):
            pass  # Python looks for Ctrl-C here

    def take_failure(self, ticket: int) -> BaseException | None:
        """Remove and return the stream's first failure up to a ticket."""
        message = ctypes.create_string_buffer(abi.MESSAGE_BYTES)
        status = _api.stream_take_error(ctypes.addressof(self), ticket, message)
        return _error_of(status, message.value) if status else None


def native_streams() -> Iterator[NativeStream]:
    """Yield every native stream, the newest first, including those that C made."""
    address = c_void_p.from_address(address_of("streams")).value if runtime.is_loaded() else None
    while address:
        yield (stream := NativeStream.from_address(address))
        address = stream.older


def wait_for_native_streams() -> None:
    for stream in native_streams():
        stream.block_until(stream.submitted)


def forget_fork_failures() -> None:
    """Drop the failures that tell a forked child that its streams' work was its parent's."""
    for stream in native_streams():
        if stream.failure_count and stream.failures[0].status == abi.FORKED:
            stream.take_failure(stream.submitted)


class CpuQueue(Queue):
    """A queue over a native stream. Positions are that stream's tickets."""

    def __init__(self, name: str | None = None) -> None:
        threads.refresh_stream_pool()
        self.address = _api.stream_create()
        if not self.address:
            raise abi.error_of(abi.NOT_QUEUED, b"")
        self._stream = NativeStream.from_address(self.address)
        super().__init__(name)
        stream_names[self.address] = self.name
        # The stream is idle by then: a queue with work in flight is among the unsettled.
        weakref.finalize(self, _api.stream_destroy, self.address).atexit = False

    def _issue(self, work: Work) -> None:
        if status := _api.stream_enqueue(self.address, work.program, work.slots, len(work.slots)):
            raise abi.error_of(status, b"")

    def _issue_wait(self, marker: Marker) -> None:
        assert isinstance(marker.queue, CpuQueue)
        awaited = dict(self._awaited)
        for queue, position in covered_by(marker):
            if queue is not self:
                awaited[queue] = max(position, awaited.get(queue, 0))
        self._awaited = in_doubt(awaited)
        if status := _api.stream_wait(self.address, marker.queue.address, marker.position):
            raise abi.error_of(status, b"")

    def position(self) -> int:
        return int(self._stream.submitted)

    def has_reached(self, position: int) -> bool:
        # Only the native load orders the stream's writes before ours.
        return self._stream.completed >= position and bool(_api.stream_has_reached(self.address, position))

    def block_until(self, position: int) -> None:
        self._stream.block_until(position)

    def take_failures(self, position: int) -> list[BaseException]:
        failures = []
        while self.has_failure() and (failure := self._stream.take_failure(position)) is not None:
            failure.add_note(f"This comes from earlier work on {self.name}.")
            failures.append(failure)
        return failures

    def has_failure(self) -> bool:
        return bool(self._stream.failure_count)

    def entered(self) -> AbstractContextManager[None]:
        threads.refresh_stream_pool()
        return nullcontext()

    def allocate_staging(self, size: int) -> Block:
        return host_block(size)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return host_tensor(host_block, shape, dtype)


# Python functions as programs

_IN_QUEUED_FUNCTION = Scope(is_private=True, is_queued=True)
_RECENT_EXCEPTIONS = 16  # may still be on their way into a stream's list
_numbers = itertools.count(1)
running_function: ContextVar[int | None] = ContextVar("running function", default=None)
# No exception can pass through native code, so it waits here, and its number goes into the message.
_raised: dict[int, BaseException] = {}


class _PythonSlots(ctypes.Structure):
    _fields_ = (("number", c_int64), ("function", ctypes.py_object))


def _call_in_scope(slots: _PythonSlots) -> None:
    current_scope.set(_IN_QUEUED_FUNCTION)
    running_function.set(slots.number)
    slots.function()


def _forget_dropped_exceptions() -> None:
    """Free the exceptions whose failures a stream has dropped, as it does when its list is full."""
    if older := list(_raised)[:-_RECENT_EXCEPTIONS]:
        failures = (each for stream in native_streams() for each in stream.failures[: stream.failure_count])
        kept = {failure.message.partition(b" ")[0] for failure in failures}
        for number in older:
            if b"%d" % number not in kept:
                _raised.pop(number, None)


def _call_python(context: int, slots: int) -> int:
    try:
        Context().run(_call_in_scope, _PythonSlots.from_address(slots))
    except BaseException as error:
        number = next(_numbers)
        _raised[number] = error
        _forget_dropped_exceptions()
        text = f"{number} {type(error).__name__}".encode()
        abi.Context.from_address(context).message = text[: abi.MESSAGE_BYTES - 1]
        return abi.PYTHON_FAILED
    return 0


_callback = runtime.immortal(ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p)(_call_python))
PYTHON_PROGRAM = ctypes.cast(_callback, c_void_p).value or 0


def python_work(
    name: str,
    function: Callable[[], object],
    regions: Callable[[], Sequence[Region]],
    owners: Sequence[object],
) -> Work:
    """Return work that calls a Python function. Its first slot tells a profile which function ran."""
    number = next(_numbers)
    slots = struct.pack("=qQ", number, id(function))
    return Work(name, "call", regions, (*owners, function), PYTHON_PROGRAM, slots, function_number=number)


def _error_of(status: int, message: bytes) -> BaseException:
    if status != abi.PYTHON_FAILED:
        return abi.error_of(status, message)
    number, _, kind = message.decode(errors="replace").partition(" ")
    return _raised.pop(int(number), None) or RuntimeError(f"a queued function raised {kind}")


def run_here(work: Work) -> None:
    """Run CPU work on the calling thread, in a way that a profile sees."""
    if status := _api.run_traced(work.program, work.slots or bytes(8)):
        raise _error_of(status, runtime.last_message())


# Copies

_Sizes = tuple[int, ...]


@lru_cache(maxsize=1024)
def _packed_axes(shape: _Sizes, to_strides: _Sizes, source_strides: _Sizes, itemsize: int) -> bytes:
    """Pack a copy's longest contiguous run and its other axes, the destination's largest strides first."""
    if 0 in shape:
        return bytes(16)
    run, every = itemsize, zip(shape, to_strides, source_strides, strict=True)
    axes = [(size, ours * itemsize, theirs * itemsize) for size, ours, theirs in every if size > 1]
    axes.sort(key=lambda axis: -abs(axis[1]))
    while axes and axes[-1][1:] == (run, run):
        run *= axes.pop()[0]
    return struct.pack(f"={2 + 3 * len(axes)}q", run, len(axes), *(word for axis in axes for word in axis))


def copy_slots(to: Region, source: Region) -> bytes:
    """Return the slots of the native copy program."""
    header = struct.pack("=3Q", to.element_bytes, to.first_element, source.first_element)
    return header + _packed_axes(to.shape, to.strides, source.strides, to.dtype.itemsize)


# Graphs

_Row = tuple[int, bytes]  # a program and its slots


class _GraphPlan:
    """The tables that the native graph program walks, made from recorded steps.

    The thread that replays does what the recording thread did, on streams that only this graph uses.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._memory: list[object] = []
        self._branches: dict[Queue, CpuQueue] = {}
        self._events: dict[Marker, int] = {}
        if spans_streams(steps):
            rows = self._rows(steps)
            self.slots = self._graph(rows, [branch.address for branch in self._branches.values()])
        else:
            works = [step.work for step in steps if isinstance(step, Run)]
            is_native = all(work.kind in ("program", "copy") for work in works)
            self.slots = self._graph(
                [(work.program, work.slots) for work in works], may_hold_threads=is_native
            )

    def _store(self, data: bytes) -> int:
        self._memory.append(words := (ctypes.c_uint64 * (len(data) // 8 + 1))())
        ctypes.memmove(words, data, len(data))
        return ctypes.addressof(words)

    def _graph(
        self, rows: Sequence[_Row], streams: Sequence[int] = (), may_hold_threads: bool = False
    ) -> bytes:
        at = self._store(b"".join(slots for _, slots in rows))
        table: list[int] = []
        for program, slots in rows:
            table += program, at
            at += len(slots)
        steps, others = (self._store(struct.pack(f"={len(each)}Q", *each)) for each in (table, streams))
        return struct.pack("=5Q", len(rows), steps, len(streams), others, may_hold_threads)

    def _branch(self, queue: Queue | None) -> int:
        if queue is not None and queue not in self._branches:
            self._branches[queue] = CpuQueue(f"{queue.name} (graph)")
        return 0 if queue is None else self._branches[queue].address

    def _rows(self, steps: Sequence[Step]) -> list[_Row]:
        rows: list[_Row] = []
        for (queue, are_runs), group in itertools.groupby(
            steps, lambda step: (step.queue, isinstance(step, Run))
        ):
            stream, runs = self._branch(queue), []
            for step in group:
                if isinstance(step, Run):
                    runs.append((step.work.program, step.work.slots))
                    continue
                if is_record := isinstance(step, Record):
                    self._events[step.marker] = self._store(bytes(16))
                slots = struct.pack("=2Q", stream, self._events[step.marker])
                rows.append((address_of("record_program" if is_record else "wait_program"), slots))
            if are_runs and stream:
                runs = [(address_of("branch_program"), struct.pack("=Q", stream) + self._graph(runs))]
            rows += runs
        return rows


class CpuDevice:
    """The CPU, as a `StreamDevice`."""

    def new_queue(self, name: str | None) -> Queue:
        return CpuQueue(name)

    def run(self, work: Work) -> None:
        run_here(work)

    def prepare_copy(self, work: Work) -> None:
        work.program, work.slots = address_of("copy_program"), copy_slots(*work.regions())

    def prepare_graph(self, work: Work) -> None:
        plan = _GraphPlan(work.steps)
        work.program, work.slots, work.owners = address_of("graph_program"), plan.slots, (*work.owners, plan)
