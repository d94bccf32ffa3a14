"""The suite of `--streams`: what double buffering wins, and what a launch costs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

import terrazzo as tz
from terrazzo.bench import operands
from terrazzo.bench.harness import Options, Progress
from terrazzo.bench.report import Goal, Report
from terrazzo.bench.timing import medians
from terrazzo.host.threads import keeping_num_threads

SCHEME, EXPERT, EXPERTS, BATCHES = "fp8-block128", (7168, 2048), 16, (1, 4, 16)
LAUNCHES, GRAPH_LAUNCH = 1000, 1e-6


class _Experts:
    """FP8 experts, each of which is copied into a staging slot and multiplied there."""

    def __init__(self, shape: tuple[int, int], count: int) -> None:
        first = tz.quantize(operands.weights(*shape), SCHEME)
        self.stored = [
            tz.QuantizedTensor(first.data.copy(), first.scale * (number + 1), SCHEME)
            for number in range(count)
        ]
        self.slots = [tz.QuantizedTensor(first.data.copy(), first.scale.copy(), SCHEME) for _ in range(2)]
        self.upload, self.compute = tz.Stream(name="upload"), tz.Stream(name="compute")

    def in_turn(self, x: Any, threads: int) -> list[Any]:
        tz.set_num_threads(threads)
        slot, results = self.slots[0], []
        for expert in self.stored:
            tz.copy(slot.data, expert.data)
            tz.copy(slot.scale, expert.scale)
            results.append(tz.ops.linear(x, slot))
        return results

    def double_buffered(self, x: Any, threads: int) -> list[Any]:
        tz.set_num_threads(threads)
        used, results = [tz.Event(), tz.Event()], []
        for number, expert in enumerate(self.stored):
            slot = self.slots[number % 2]
            self.upload.wait(used[number % 2])
            self.upload.copy(slot.data, expert.data)
            self.upload.copy(slot.scale, expert.scale)
            self.compute.wait(self.upload)
            with self.compute:
                results.append(tz.ops.linear(x, slot))
            self.compute.record(used[number % 2])
        self.compute.synchronize()
        return results


def overlap(shape: tuple[int, int], count: int, batches: Sequence[int], seconds: float) -> list[Goal]:
    """Time double buffering, with and without a core spare for copies, against the best serial run."""
    experts, cores, goals = _Experts(shape, count), tz.get_num_threads(), []
    counts = sorted({max(1, cores - 1), cores})
    for batch in batches:
        x = operands.activations(batch, shape[1]).astype(np.float32)
        calls: dict[str, Callable[[], Any]] = {
            f"{way.__name__} {threads}": partial(way, x, threads)
            for way in (experts.double_buffered, experts.in_turn)
            for threads in counts
        }
        expected = [tz.ops.linear(x, each) for each in experts.stored]
        with keeping_num_threads():
            times = medians(calls, partial(np.array_equal, expected), seconds)
        best = min(times[f"in_turn {threads}"] for threads in counts)
        for threads in counts:
            ours, theirs = times[f"double_buffered {threads}"], times[f"in_turn {threads}"]
            case = f"M = {batch}, {threads} of {cores} threads"
            measured = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f}; {best / ours:.2f}x the best in turn"
            goals.append(
                Goal("Double buffering", case, "beats taking turns", best / ours, measured, ours < best)
            )
    return goals


@tz.kernel
def _count(total: tz.Tensor) -> None:
    total[0] += 1


def launches(seconds: float) -> list[Goal]:
    """Time the launch of a near-empty kernel, from Python and from a graph."""
    total, stream = np.zeros(1, np.int64), tz.Stream()

    def call_each() -> None:
        for _ in range(LAUNCHES):
            _count[1](total)

    def counted(launch: Callable[[], None], is_queued: bool) -> int:
        total[0] = 0
        with stream if is_queued else nullcontext():
            launch()
        if is_queued:
            stream.synchronize()
        return int(total[0])

    with tz.Graph().record() as graph:
        call_each()
    calls: dict[str, Callable[[], Any]] = {
        f"{name}{', on a stream' * is_queued}": partial(counted, launch, is_queued)
        for name, launch in (("graph", graph.replay), ("from Python", call_each))
        for is_queued in (False, True)
    }
    goals = []
    for name, median in medians(calls, lambda count: count == LAUNCHES, seconds).items():
        each, is_judged = median / LAUNCHES, name.startswith("graph")
        target, met = (
            (f"{GRAPH_LAUNCH * 1e6:g} us", each < GRAPH_LAUNCH) if is_judged else ("for comparison", None)
        )
        goals.append(Goal("A launch", name, target, each, f"{each * 1e6:.3f} us", met))
    return goals


def run(options: Options, progress: Progress) -> Report:
    progress("streams: double buffering")
    goals = overlap(EXPERT, EXPERTS, BATCHES, options.seconds)
    progress("streams: launches")
    return Report([*goals, *launches(options.seconds)])
