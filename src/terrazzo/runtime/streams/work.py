"""What streams queue, graphs record and observers see."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from terrazzo.host.context import HostContext, idle_contexts
from terrazzo.host.places import Place
from terrazzo.host.regions import Region
from terrazzo.host.scopes import Scope, current_scope
from terrazzo.ir.spec import ERRORS
from terrazzo.runtime.jit import loader
from terrazzo.runtime.streams.native import FORKED, NOT_QUEUED, PYTHON_FAILED, native
from terrazzo.targets.cpu import abi

if TYPE_CHECKING:
    from terrazzo.runtime.streams.queues import Marker, Queue


@dataclass(eq=False)
class Work:
    name: str
    kind: Literal["program", "copy", "call", "graph", "free", "empty", "torch"]
    regions: Callable[[], Sequence[Region]]
    # What has to live until it has run.
    owners: Sequence[object]
    # For the CPU: a native program, and its slots.
    program: int = 0
    slots: bytes = b""
    # For a GPU: a function that hands it to one of the driver's streams.
    place: Place | None = None
    issue: Callable[[int], None] | None = None
    uses_host_memory: bool = False
    host_source: Region | None = None  # of an upload
    site: str | None = None  # where a graph recorded it
    # The PyTorch tensors that it writes. A graph moves their version counters on each replay.
    written: Sequence[object] = ()
    # Of a graph.
    steps: Sequence[Step] = ()

    def functions(self) -> Iterator[tuple[int, str]]:
        """The number and the name of each Python function that it runs."""
        if self.program == PYTHON_PROGRAM:
            yield struct.unpack_from("=q", self.slots)[0], self.name
        for step in self.steps:
            if isinstance(step, Run):
                yield from step.work.functions()


# In each step, None stands for the calling thread.
class Run(NamedTuple):
    queue: Queue | None
    work: Work


class Record(NamedTuple):
    queue: Queue
    marker: Marker


class Wait(NamedTuple):
    queue: Queue | None
    marker: Marker


Step = Run | Record | Wait
Observer = Callable[[Step], None]

_IN_QUEUED_FUNCTION = Scope(is_private=True, is_queued=True)
_RECENT_EXCEPTIONS = 16  # may still be on their way into a stream's list
_numbers = itertools.count(1)
running_function: ContextVar[int | None] = ContextVar("running function", default=None)
# No exception can pass through native code, so it waits here, and its number goes into the message.
_raised: dict[int, BaseException] = {}


class _PythonSlots(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int64), ("function", ctypes.py_object))


def _call_in_scope(slots: _PythonSlots) -> None:
    current_scope.set(_IN_QUEUED_FUNCTION)
    running_function.set(slots.number)
    slots.function()


def _forget_dropped_exceptions() -> None:
    if older := list(_raised)[:-_RECENT_EXCEPTIONS]:
        failures = (each for stream in native().streams() for each in stream.failures[: stream.failure_count])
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
        return PYTHON_FAILED
    return 0


_callback = loader.immortal(ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(_call_python))
PYTHON_PROGRAM = ctypes.cast(_callback, ctypes.c_void_p).value or 0


def python_work(
    name: str,
    function: Callable[[], object],
    regions: Callable[[], Sequence[Region]],
    owners: Sequence[object],
) -> Work:
    """The first slot tells a profile or a checker which function is running."""
    slots = struct.pack("=qQ", next(_numbers), id(function))
    return Work(name, "call", regions, (*owners, function), PYTHON_PROGRAM, slots)


def error_of(status: int, message: bytes) -> BaseException:
    text = message.decode(errors="replace")
    if status == PYTHON_FAILED:
        number, _, kind = text.partition(" ")
        return _raised.pop(int(number), None) or RuntimeError(f"a queued function raised {kind}")
    if status == NOT_QUEUED:
        return MemoryError("there is no memory or no thread for a stream's work")
    if status == FORKED:
        return RuntimeError("this process was forked while the stream had work, which only its parent runs")
    return ERRORS[status - 1](text) if 0 < status <= len(ERRORS) else RuntimeError(text)


def run_here(work: Work) -> None:
    """On the calling thread, in a way that a profile sees."""
    try:
        context = idle_contexts.pop()
    except IndexError:
        context = HostContext()
    try:
        if status := native().run(context.address, work.program, work.slots or bytes(8)):
            raise error_of(status, context.public.message)
    finally:
        idle_contexts.append(context)
