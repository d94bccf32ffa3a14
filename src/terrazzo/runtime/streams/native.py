"""Builds the native side of CPU streams and graphs, and offers it to Python and to C."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from ctypes import c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path
from string import Template
from typing import Any

from terrazzo.host import threads
from terrazzo.host.context import HostContext
from terrazzo.runtime.jit import loader
from terrazzo.targets.cpu import abi
from terrazzo.targets.cpu.host import host_paths
from terrazzo.targets.llvm.codegen import Machine

NEVER = (1 << 63) - 1  # a ticket after all others
MOST_SPANS = 1 << 20
KEPT_BYTES = 256 << 20
MOST_FAILURES = 8  # that a stream keeps until they are raised
_BINS = 256
# Statuses beside those of compiled programs.
PYTHON_FAILED, NOT_QUEUED, FORKED = -2, -3, -4

_Pointer = c_void_p
# The table that C is given, in order: each function's result and parameters.
_C_INTERFACE: dict[str, tuple[Any, ...]] = {
    "stream_create": (_Pointer,),
    "stream_destroy": (None, _Pointer),
    "stream_synchronize": (None, _Pointer),
    "stream_query": (c_int32, _Pointer),
    "stream_take_error": (c_int32, _Pointer, _Pointer),
    "stream_wait_event": (c_int32, _Pointer, _Pointer),
    "stream_wait_stream": (c_int32, _Pointer, _Pointer),
    "event_create": (_Pointer,),
    "event_destroy": (None, _Pointer),
    "event_record": (None, _Pointer, _Pointer),
    "event_query": (c_int32, _Pointer),
    "event_synchronize": (None, _Pointer),
    "launch": (c_int32, _Pointer, _Pointer, _Pointer, c_int64),
    "copy": (c_int32, _Pointer, _Pointer, _Pointer, c_int64),
    "fill": (c_int32, _Pointer, _Pointer, c_uint32, c_int64),
    "callback": (c_int32, _Pointer, _Pointer, _Pointer),
    "allocate": (_Pointer, _Pointer, c_int64),
    "free": (None, _Pointer, _Pointer),
    "synchronize_all": (None,),
    "memory_usage": (None, _Pointer, _Pointer),
}
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    **_C_INTERFACE,
    "run": (c_int32, _Pointer, _Pointer, _Pointer),
    "enqueue": _C_INTERFACE["launch"],
    "has_reached": (c_int32, _Pointer, c_int64),
    "wait_briefly": (c_int32, _Pointer, c_int64),
    "wait_for_ticket": (c_int32, _Pointer, _Pointer, c_int64),
    "take_error": (c_int32, _Pointer, c_int64, _Pointer),
    "trim": (None, c_int64),
    "init_lock": (None,),
    "init_conditions": (None, _Pointer),
}
_PROGRAMS = [f"{name}_program" for name in ("copy", "fill", "callback", "graph", "branch", "record", "wait")]
_OTHERS = ("await", "copy_callback", "streams", "template", "trace", "traced", "bins", "bytes_cached")


class Failure(ctypes.Structure):
    _fields_ = (("ticket", c_int64), ("status", c_int32), ("message", ctypes.c_char * abi.MESSAGE_BYTES))


class NativeStream(ctypes.Structure):
    _fields_ = (
        ("context", HostContext),
        ("older", c_void_p),
        ("in_use", c_int64),
        ("thread", c_int64),
        ("head", c_void_p),
        ("tail", c_void_p),
        ("submitted", c_int64),
        ("completed", c_int64),
        ("awaited", c_int64),  # the earliest ticket that a sleeper wants
        ("arrival", c_int64 * 16),  # condition variables
        ("progress", c_int64 * 16),
        ("failure_count", c_int64),
        ("failures", Failure * MOST_FAILURES),
    )

    def address(self) -> int:
        return ctypes.addressof(self)


def module_text(machine: Machine) -> str:
    text = "\n".join(
        (Path(__file__).parent / f"{name}.ll").read_text()
        for name in ("../../host/clock", "programs", "queues", "blocks")
    )
    fields = {f"stream_{name}": getattr(NativeStream, name).offset for name, *_ in NativeStream._fields_}
    return abi.prelude(machine) + Template(text).substitute(
        fields,
        context_message=abi.Context.message.offset,
        context_arena=HostContext.arena.offset,
        CONTEXT_BYTES=ctypes.sizeof(HostContext),
        STREAM_BYTES=ctypes.sizeof(NativeStream),
        FAILURE_BYTES=ctypes.sizeof(Failure),
        MOST_FAILURES=MOST_FAILURES,
        MESSAGE_BYTES=abi.MESSAGE_BYTES,
        CLOCK_REALTIME=time.CLOCK_REALTIME,
        CLOCK_MONOTONIC=time.CLOCK_MONOTONIC,
        SPIN_HINT=abi.SPIN_HINT[machine.architecture],
        SPINS=1024,  # some tens of microseconds: a longer spin would take a core from the kernels
        BRIEFLY=50_000_000,
        MOST_QUEUED=4096,
        MOST_SPANS=MOST_SPANS,
        NEVER=NEVER,
        NOT_QUEUED=NOT_QUEUED,
        BINS=_BINS,
        KEPT_BYTES=KEPT_BYTES,
        BEYOND_ANY_MEMORY=1 << 60,
    )


class Native:
    """Each function of the module as an attribute, and each symbol's address."""

    def __init__(self) -> None:
        machine, names = host_paths()["generic"].machine, [*_FUNCTIONS, *_PROGRAMS, *_OTHERS]
        _, addresses = loader.build(module_text(machine), machine, [f"terrazzo_{name}" for name in names])
        self.addresses = dict(zip(names, addresses, strict=True))
        self.table = (c_void_p * len(_C_INTERFACE))(*(self.addresses[name] for name in _C_INTERFACE))
        self.template = HostContext()
        self.template.pool = ctypes.addressof(threads.stream_pool)
        self.word("template").value = self.template.address
        self.init_lock()
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def __getattr__(self, name: str) -> Any:
        function = vars(self)[name] = ctypes.CFUNCTYPE(*_FUNCTIONS[name])(self.addresses[name])
        return function

    def word(self, name: str) -> ctypes.c_uint64:
        return ctypes.c_uint64.from_address(self.addresses[name])

    def streams(self) -> Iterator[NativeStream]:
        """All that exist, those that C made included."""
        address = self.word("streams").value
        while address:
            yield (stream := NativeStream.from_address(address))
            address = stream.older

    def _reset_after_fork(self) -> None:
        """The threads are gone, and may have left any list half changed. Queued work is the parent's."""
        self.init_lock()
        ctypes.memset(self.addresses["bins"], 0, 8 * _BINS)
        self.word("bytes_cached").value = self.word("trace").value = 0
        for stream in self.streams():
            self.init_conditions(stream.address())
            stream.head, stream.thread = None, 0
            if stream.completed < stream.submitted:
                stream.failures[0], stream.failure_count = Failure(stream.completed + 1, FORKED), 1
                stream.completed, stream.context.arena[:] = stream.submitted, [0] * 4


_built: list[Native] = []
_building = threading.RLock()
os.register_at_fork(after_in_child=_building._at_fork_reinit)  # type: ignore[attr-defined]


def message_buffer() -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(abi.MESSAGE_BYTES)


def is_built() -> bool:
    return bool(_built)


def native() -> Native:
    if not _built:
        with _building:
            if not _built:
                _built.append(loader.immortal(Native()))
    return _built[0]


def c_interface() -> int:
    """The address of the table of functions through which C uses streams. It lasts as long as the process."""
    from terrazzo.runtime.streams import lifetime  # noqa: F401  (drains the streams at exit)

    threads.refresh_stream_pool()
    return ctypes.addressof(native().table)
