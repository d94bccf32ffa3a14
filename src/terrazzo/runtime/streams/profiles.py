"""`tz.profile`: when each launch, copy and wait ran, as a Chrome trace and as a summary."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from terrazzo.host.scopes import observers
from terrazzo.interrupts import appended, safe_contextmanager
from terrazzo.runtime.devices import synchronize
from terrazzo.runtime.jit import loader
from terrazzo.runtime.jit.specialization import program_names
from terrazzo.runtime.streams.native import MOST_SPANS, native
from terrazzo.runtime.streams.queues import Queue, stream_names
from terrazzo.runtime.streams.work import PYTHON_PROGRAM, Run, Step, Work

_SPAN_WORDS = 6
_MOST_ROWS = 20
# The native programs that are shown, with their names and kinds. Those that move bytes take the count first.
_BUILT_IN = {
    "copy_program": ("copy", "copy"),
    "fill_program": ("fill", "copy"),
    "callback_program": ("callback", "call"),
    "await": ("wait", "wait"),
    "wait_program": ("wait", "wait"),
    "graph_program": ("graph", "graph"),
}

active: list[Profile] = []
# The first of these may go on; the others are refused.
_claims: list[Profile] = []


class Span(NamedTuple):
    """Times are in seconds from the start of the profile."""

    lane: str  # a stream, or a thread of the host
    name: str
    kind: str  # program, copy, call, wait or graph
    start: float
    end: float
    bytes: int = 0


def _now() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


@cache
def _trace() -> np.ndarray[Any, Any]:
    """Never freed: a stream may be about to write a span when the profile ends."""
    trace: np.ndarray[Any, Any] = loader.immortal(np.zeros((MOST_SPANS, _SPAN_WORDS), np.uint64))
    return trace


def _covered(spans: Sequence[Span]) -> float:
    """The time during which at least one of them ran."""
    total = reached = 0.0
    for start, end in sorted((span.start, span.end) for span in spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


class Profile:
    """Its `spans` are there once the block has ended. As a string, it is the summary."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.seconds, self._start, self._dropped = 0.0, _now(), 0
        self._python_names: dict[int, str] = {}
        self._threads: dict[int, str] = {}
        self._lanes: defaultdict[str, dict[object, int]] = defaultdict(dict)
        # Streams and graphs, kept so that no other takes their lanes.
        self._seen: set[object] = set()
        self._gpu_spans: list[tuple[str, str, str, Callable[[dict[Any, Any]], tuple[int, int]], int]] = []

    def _observe(self, step: Step) -> None:
        self._threads[threading.get_ident()] = threading.current_thread().name
        self._seen.add(step.queue)
        if isinstance(step, Run) and step.work not in self._seen:
            if step.work.steps:
                self._seen.add(step.work)
            self._python_names.update(step.work.functions())

    def _lane(self, owner: object, name: str) -> str:
        """Streams or threads that share a name are numbered."""
        owners = self._lanes[name]
        number = owners.setdefault(owner, len(owners) + 1)
        return name if number == 1 else f"{name} #{number}"

    def add_gpu_span(
        self, queue: Queue, work: Work, times: Callable[[dict[Any, Any]], tuple[int, int]]
    ) -> None:
        size = work.regions()[0].element_bytes if work.kind == "copy" else 0
        kind = "copy" if size else "program"  # a graph's steps are not timed apart
        self._gpu_spans.append((self._lane(queue, queue.name), work.name, kind, times, size))

    def _add(self, lane: str, name: str, kind: str, times: Sequence[int], size: int) -> None:
        start, end = ((each - self._start) / 1e9 for each in times)
        self.spans.append(Span(lane, name, kind, start, end, size))

    def _collect(self, count: int) -> None:
        self.seconds, self._dropped = (_now() - self._start) / 1e9, max(0, count - MOST_SPANS)
        addresses = native().addresses
        built_in = {addresses[symbol]: each for symbol, each in _BUILT_IN.items()}
        hidden = addresses["branch_program"], addresses["record_program"]
        streams = [stream.address() for stream in native().streams()][::-1]
        lanes = {at: stream_names.get(at, f"native stream {n}") for n, at in enumerate(streams, 1)}
        for context, thread, program, first, *times in _trace()[:count].tolist():
            if program in hidden or times[0] < self._start:
                continue
            name, kind = built_in.get(program) or (program_names.get(program, "native function"), "program")
            if program == PYTHON_PROGRAM:
                name, kind = self._python_names.get(first, "a function"), "call"
            if context in lanes:
                lane = self._lane(context, lanes[context])
            else:
                lane = self._lane(thread, f"host ({self._threads.get(thread, 'another thread')})")
            self._add(lane, name, kind, times, first if kind == "copy" else 0)
        clocks: dict[Any, Any] = {}
        for lane, name, kind, measure, size in self._gpu_spans:
            self._add(lane, name, kind, measure(clocks), size)
        self._gpu_spans.clear()
        self._seen.clear()
        self._lanes.clear()
        self.spans.sort(key=lambda span: (span.start, -span.end))

    def _trace_events(self) -> list[dict[str, Any]]:
        lanes = {
            lane: number for number, lane in enumerate(dict.fromkeys(span.lane for span in self.spans), 1)
        }
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": os.getpid(), "tid": number, "args": {"name": lane}}
            for lane, number in lanes.items()
        ]
        for lane, name, kind, start, end, size in self.spans:
            times = {"ts": round(start * 1e6, 3), "dur": round((end - start) * 1e6, 3)}
            place = {"pid": os.getpid(), "tid": lanes[lane], "args": {"bytes": size} if size else {}}
            events.append({"ph": "X", "name": name, "cat": kind, **times, **place})
        return events

    def __str__(self) -> str:
        working = [each for each in self.spans if each.kind not in ("wait", "graph")]
        by_lane, by_name = defaultdict(list), defaultdict(list)
        for span in working:
            by_name[span.name].append(span)
            by_lane[span.lane].append(span)
        busy = {lane: _covered(spans) for lane, spans in by_lane.items()}
        overlap = sum(busy.values()) - _covered(working)
        width = max(map(len, ["stream", *by_lane, *by_name]))
        lines = [f"{self.seconds * 1e3:.3f} ms, with {max(0.0, overlap) * 1e3:.3f} ms of work overlapped"]
        lines += [f"{'stream':<{width}}  {'busy ms':>10}  {'share':>6}"]
        for lane, seconds in busy.items():
            lines += [f"{lane:<{width}}  {seconds * 1e3:>10.3f}  {seconds / self.seconds:>6.0%}"]
        lines += [f"{'work':<{width}}  {'total ms':>10}  {'calls':>6}  {'mean us':>10}  {'GB/s':>6}"]
        totals = {name: sum(span.end - span.start for span in spans) for name, spans in by_name.items()}
        for name in sorted(totals, key=totals.__getitem__, reverse=True)[:_MOST_ROWS]:
            total, calls, size = totals[name], len(by_name[name]), sum(span.bytes for span in by_name[name])
            rate = f"  {size / total / 1e9:>6.1f}" if size and total else ""
            lines += [
                f"{name:<{width}}  {total * 1e3:>10.3f}  {calls:>6}  {total / calls * 1e6:>10.1f}{rate}"
            ]
        if len(totals) > _MOST_ROWS:
            lines += [f"and {len(totals) - _MOST_ROWS} more kinds of work"]
        if self._dropped:
            lines += [f"the last {self._dropped:,} spans are missing: a profile holds {MOST_SPANS:,}"]
        return "\n".join(lines)


def _check_path(path: Path) -> None:
    """Before the work, whose profile would else be lost."""
    if path.is_dir():
        raise IsADirectoryError(f"path is the folder {path}; it should name a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path is {path}, but there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"path is {path}, which cannot be written")


@safe_contextmanager
def _tracing(result: Profile) -> Iterator[None]:
    trace, traced = native().word("trace"), native().word("traced")
    traced.value = 0
    try:
        trace.value = _trace().ctypes.data
        with appended(observers, result._observe), appended(active, result):
            yield
            synchronize()
    finally:
        trace.value = 0
        result._collect(traced.value)


@safe_contextmanager
def profile(
    path: str | os.PathLike[str] | None = "terrazzo-trace.json", *, summary: bool = True
) -> Iterator[Profile]:
    """Times every launch, copy and wait, on all streams and threads, and waits for them at the end.

    It then writes a trace for Perfetto or chrome://tracing, unless `path` is None, and prints a summary.
    """
    file = None if path is None else Path(path).absolute()
    if file:
        _check_path(file)
    result = Profile()
    with appended(_claims, result):
        if _claims[0] is not result:
            raise RuntimeError("a profile is being taken already; there can be one at a time")
        synchronize()
        native()
        try:
            with _tracing(result):
                yield result
        finally:
            if file:
                file.write_text(json.dumps({"traceEvents": result._trace_events()}))
            if summary:
                print(result, *[f"trace: {file}"] * bool(file), sep="\n")
