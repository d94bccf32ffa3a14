"""What the runtime needs of a vendor's driver."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from terrazzo.targets.gpu.binary import Binary


class DriverError(RuntimeError):
    """The driver is missing, or refused a call."""


class _HostFunction(threading.local):
    """Whether this thread is inside a host function (`cuLaunchHostFunc`, `hipLaunchHostFunc`)."""

    is_running = False


host_function = _HostFunction()


def refuse_in_host_function() -> None:
    """Raise inside a host function, where a driver call may fail or deadlock."""
    if host_function.is_running:
        raise RuntimeError(
            "a function that a GPU's stream runs cannot use a GPU, since the driver allows no call there; "
            "queue that work after stream.call instead"
        )


class Description(NamedTuple):
    name: str
    chip: str  # as a target would be named, whether or not there is one
    units: int


class Driver(Protocol):
    """Streams and addresses are integers. All but the first four methods act on the current GPU."""

    def version(self) -> str:
        """The newest CUDA or HIP that the driver supports, such as "CUDA 13.0"."""

    def count(self) -> int: ...

    def describe(self, ordinal: int) -> Description: ...

    def enter(self, ordinal: int) -> Any:
        """Makes the GPU's primary context this thread's current one. Gives what `leave` takes."""

    def leave(self, previous: Any) -> None: ...

    def outside_capture(self) -> AbstractContextManager[None]:
        """Allows the calls that are no part of any stream, while a graph is being captured."""

    def is_capturing(self, stream: int) -> bool: ...

    def load(self, binary: Binary) -> Any:
        """The kernel's function, which stays loaded for good."""

    def launch(self, function: Any, binary: Binary, grid: Sequence[int], stream: int, pointers: int) -> None:
        """`pointers` is the address of an array with the address of each parameter."""

    def allocate(self, size: int, stream: int) -> int: ...

    def free(self, address: int, stream: int) -> None: ...

    def allocate_mapped(self, size: int) -> tuple[int, int]:
        """Host memory that kernels can write to: its address for the host, and for them."""

    def free_mapped(self, host_address: int) -> None: ...

    def synchronize(self) -> None: ...

    def create_stream(self) -> int:
        """One that the default stream does not wait for, nor it for the default stream."""

    def create_event(self, is_timed: bool) -> int: ...

    def record(self, event: int, stream: int) -> None: ...

    def wait_for_event(self, stream: int, event: int) -> None: ...

    def has_happened(self, event: int) -> bool: ...

    def milliseconds_between(self, first: int, second: int) -> float: ...

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        """The addresses say which way it goes. Host memory is pinned."""

    def call_on_host(self, function: int, data: int, stream: int) -> None: ...

    def begin_capture(self, stream: int) -> None:
        """In the relaxed mode."""

    def end_capture(self, stream: int) -> int:
        """The graph, ready to launch."""

    def launch_graph(self, graph: int, stream: int) -> None: ...

    def destroy_graph(self, graph: int) -> None: ...


def refusal(call: str, reason: str, is_out_of_memory: bool) -> Exception:
    return (MemoryError if is_out_of_memory else DriverError)(f"{call} failed: {reason}")
