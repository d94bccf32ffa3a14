"""Sends work to the current stream or to its device, and waits for all of them. Also `tz.copy`."""

from __future__ import annotations

import atexit
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

from terrazzo.host import runtime, scopes
from terrazzo.host.devices import Device, common_device
from terrazzo.host.regions import check_distinct_elements
from terrazzo.host.tensors import adopt_region, count_change, is_writable, owners_of, versioned
from terrazzo.runtime.gpus.gpu import gpu_at, wait_for_gpus
from terrazzo.runtime.gpus.streams import streams_of
from terrazzo.runtime.streams import buffers, cpu, queues
from terrazzo.runtime.streams.queues import (
    Run,
    StreamDevice,
    Work,
    announce,
    current_queue,
    raise_first,
    remember,
)

_CPU = cpu.CpuDevice()


def device_at(device: Device | None) -> StreamDevice:
    return _CPU if device is None else streams_of(gpu_at(device))


def submit(work: Work) -> None:
    """Queue work on the current stream, or else run it as a plain call."""
    if (queue := current_queue()) is None:
        announce(step := Run(None, work))
        device_at(work.device).run(work)
        remember(step)
    elif work.device == queue.device:
        queue.run(work)
    else:
        raise ValueError(
            f"the tensors of {work.name} are on {work.device or 'the CPU'}, but {queue.name} is on "
            f"{queue.device or 'the CPU'}; they should be on one device"
        )


def copy(destination: Any, source: Any) -> None:
    """Copy a tensor into another of its shape and dtype, on the current stream or else at once.

    Either may be on the host or on a GPU, where it has to be contiguous. The two may not overlap.
    """
    destination, to = adopt_region(destination, "destination", True)
    if not is_writable(destination):
        raise ValueError("destination is read-only; it should be writable")
    source, origin = adopt_region(source, "source", False)
    if to.dtype != origin.dtype:
        raise TypeError(f"the dtype of source is {origin.dtype}; it should be destination's, {to.dtype}")
    if to.shape != origin.shape:
        raise ValueError(f"source has shape {origin.shape}; it should have destination's, {to.shape}")
    check_distinct_elements("destination", to.shape, to.strides)
    if to.device == origin.device and to.meets(origin):
        raise ValueError("destination shares memory with source; it should not")
    count_change(destination)
    work = Work("copy", "copy", lambda: (to, origin), owners_of((destination, source)))
    work.written = versioned([destination])
    if to.device and origin.device:
        common_device({"destination": to.device, "source": origin.device})
    queue = current_queue()
    work.device = to.device or origin.device or (queue.device if queue else None)
    device_at(work.device).prepare_copy(work)
    submit(work)


def wait_for_streams() -> list[BaseException]:
    """Wait for every stream, and return the failures of their work."""
    queues.refuse_in_queued_function("wait for a stream")
    failures = []
    # Idle ones too: a checker has to hear that the host now comes after them.
    for queue in dict.fromkeys([*queues.unsettled, *queues.all_queues]):
        failures += queues.wait_on_host(queue.record())
    if runtime.is_loaded():
        cpu.wait_for_native_streams()
        buffers.trim_cache()
    return failures


def synchronize() -> None:
    """Wait for every stream, and every GPU that Terrazzo has used. Raise any failure of their work."""
    # A private trial waits only for its own launches, and must not take a stream's failure for its own.
    failures = [] if scopes.current_scope.get() is scopes.PRIVATE else wait_for_streams()
    raise_first([*failures, *wait_for_gpus()])


def _drain() -> None:
    queues.is_exiting = True
    try:
        cpu.forget_fork_failures()
        # Queued functions may queue more. Other threads wait for their own by now, and may never stop.
        failures, has_more = [], True
        while has_more:
            queues.is_queueing_at_exit = False
            failures += wait_for_streams()
            has_more = queues.is_queueing_at_exit
        raise_first(failures)
    except KeyboardInterrupt:
        runtime.immortal(list(queues.unsettled))  # the threads still use their tensors
    except BaseException as error:
        print("terrazzo: work on a stream failed, and no call was left to raise it in:", file=sys.stderr)
        traceback.print_exception(error.with_traceback(None))


@cache
def drain_at_exit() -> None:
    """Have every stream finish its work before this process, or a worker that is forked from it, exits."""
    import multiprocessing.util  # slow, and only users of streams need it

    def drain_with_worker(drain: Callable[[], None]) -> None:
        multiprocessing.util.Finalize(None, drain, exitpriority=sys.maxsize)

    queues.is_exiting |= not threading.main_thread().is_alive()
    atexit.register(_drain)
    # A worker of `multiprocessing` may end in `os._exit`, which skips `atexit`.
    multiprocessing.util.register_after_fork(_drain, drain_with_worker)
    if multiprocessing.parent_process() is not None:
        drain_with_worker(_drain)
