"""Times calls with the GPU's own events, with a cold L2 and without the host's share."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from terrazzo.bench.timing import ROUNDS, collector_paused
from terrazzo.runtime.gpus.gpu import Gpu
from terrazzo.runtime.gpus.streams import GpuEvent

CALLS_PER_TURN = 6
_SECONDS_PER_TURN = 0.1  # a slow contender gets fewer calls
_MOST_FLUSHES = 64


@dataclass
class Samples:
    """Times are in seconds."""

    gpu: list[float] = field(default_factory=list)
    host: list[float] = field(default_factory=list)  # until the call has returned
    flushes: int = 2
    # The GPU reached a call before the host had queued all of it, so its time includes the host's.
    is_host_bound: bool = False


def _sample(gpu: Gpu, call: Callable[[], object], flush: Callable[[], object], samples: Samples) -> None:
    """Time one call, queued behind enough flushes that the GPU never waits for the host inside it."""
    stream = gpu.library_stream()
    while True:
        for _ in range(samples.flushes):
            flush()
        start = GpuEvent(gpu, stream, is_timed=True)
        began = time.perf_counter()
        call()
        returned = time.perf_counter()
        end = GpuEvent(gpu, stream, is_timed=True)
        was_late = start.has_happened()
        gpu.synchronize()
        if not was_late or samples.flushes >= _MOST_FLUSHES:
            break
        samples.flushes *= 2
    samples.gpu.append(start.milliseconds_until(end) / 1e3)
    samples.host.append(returned - began)
    samples.is_host_bound |= was_late


def race(
    gpu: Gpu, calls: Mapping[str, Callable[[], object]], flush: Callable[[], object], rounds: int = ROUNDS
) -> dict[str, Samples]:
    """Time the calls in interleaved rounds. `flush` queues work that evicts all of L2."""
    samples = {name: Samples() for name in calls}
    for call in (flush, *calls.values()):  # loads the kernels
        call()
    gpu.synchronize()
    with collector_paused():
        for _ in range(rounds):
            for name, call in calls.items():
                deadline = time.perf_counter() + _SECONDS_PER_TURN
                for _ in range(CALLS_PER_TURN):
                    _sample(gpu, call, flush, samples[name])
                    if time.perf_counter() > deadline:
                        break
    return samples
