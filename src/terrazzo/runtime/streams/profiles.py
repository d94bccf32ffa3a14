"""`tz.profile`: when each launch, copy and wait ran, as a Chrome trace and as a summary."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from ctypes import addressof, c_uint64, c_void_p, string_at
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from terrazzo.host import runtime
from terrazzo.host.provider import synchronize
from terrazzo.host.scopes import observers
from terrazzo.interrupts import appended, safe_contextmanager
from terrazzo.runtime.streams.cpu import PYTHON_PROGRAM, native_streams, stream_names
from terrazzo.runtime.streams.queues import Queue, Run, Step, Work

MAX_SPANS = 1 << 20
_SPAN_WORDS = 6  # of a tzrt_span
_MAX_ROWS = 20
_api = runtime.Functions(start_trace=(None, c_void_p, c_uint64), stop_trace=(c_uint64,))
# The native programs that are shown, with their names and kinds. Those that move bytes take the count first.
_BUILT_IN = {
    "copy_program": ("copy", "copy"),
    "fill_program": ("fill", "copy"),
    "await_program": ("wait", "wait"),
    "wait_program": ("wait", "wait"),
    "graph_program": ("graph", "graph"),
}

# Native programs whose first slot is the address of their work's name.
labelled_programs: set[int] = set()
active: list[Profile] = []
# The first of these may go on; the others are refused.
_claims: list[Profile] = []


class Span(NamedTuple):
    """One launch, copy, call or wait. Times are in seconds from the start of the profile."""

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
    """Return the buffer of native spans. It is never freed: a stream may write one after a profile ends."""
    trace: np.ndarray[Any, Any] = runtime.immortal(np.zeros((MAX_SPANS, _SPAN_WORDS), np.uint64))
    return trace


def _covered(spans: Sequence[Span]) -> float:
    """Return the time during which at least one of the spans ran."""
    total = reached = 0.0
    for start, end in sorted((span.start, span.end) for span in spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


class Profile:
    """What `tz.profile` measured. `spans` is filled when the block ends, and `str()` gives the summary."""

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
        """Return the lane of a stream or a thread. Those that share a name are numbered."""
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
        self.seconds, self._dropped = (_now() - self._start) / 1e9, max(0, count - MAX_SPANS)
        built_in = {runtime.address_of(symbol): each for symbol, each in _BUILT_IN.items()}
        hidden = runtime.address_of("branch_program"), runtime.address_of("record_program")
        streams = [addressof(stream) for stream in native_streams()][::-1]
        lanes = {at: stream_names.get(at, f"native stream {n}") for n, at in enumerate(streams, 1)}
        names = runtime.program_names
        for stream, thread, program, first, *times in _trace()[:count].tolist():
            if program in hidden or times[0] < self._start:
                continue
            name, kind = built_in.get(program) or (names.get(program, "native function"), "program")
            if program == PYTHON_PROGRAM:
                name, kind = self._python_names.get(first, "a function"), "call"
            elif program in labelled_programs:
                name = string_at(first).decode()
            if stream in lanes:
                lane = self._lane(stream, lanes[stream])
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
            device = {"pid": os.getpid(), "tid": lanes[lane], "args": {"bytes": size} if size else {}}
            events.append({"ph": "X", "name": name, "cat": kind, **times, **device})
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
        for name in sorted(totals, key=totals.__getitem__, reverse=True)[:_MAX_ROWS]:
            total, calls, size = totals[name], len(by_name[name]), sum(span.bytes for span in by_name[name])
            rate = f"  {size / total / 1e9:>6.1f}" if size and total else ""
            lines += [
                f"{name:<{width}}  {total * 1e3:>10.3f}  {calls:>6}  {total / calls * 1e6:>10.1f}{rate}"
            ]
        if len(totals) > _MAX_ROWS:
            lines += [f"and {len(totals) - _MAX_ROWS} more kinds of work"]
        if self._dropped:
            lines += [f"the last {self._dropped:,} spans are missing: a profile holds {MAX_SPANS:,}"]
        return "\n".join(lines)


def _check_path(path: Path) -> None:
    """Refuse a trace file that cannot be written, before the work whose profile would be lost."""
    if path.is_dir():
        raise IsADirectoryError(f"path is the folder {path}; it should name a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path is {path}, but there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"path is {path}, which cannot be written")


@safe_contextmanager
def _tracing(result: Profile) -> Iterator[None]:
    try:
        _api.start_trace(_trace().ctypes.data, MAX_SPANS)
        with appended(observers, result._observe), appended(active, result):
            yield
            synchronize()
    finally:
        result._collect(_api.stop_trace())


@safe_contextmanager
def profile(
    path: str | os.PathLike[str] | None = "terrazzo-trace.json", *, summary: bool = True
) -> Iterator[Profile]:
    """Time every launch, copy and wait, on all streams and threads, and wait for them at the end.

    Then write a trace for Perfetto or chrome://tracing, unless `path` is None, and print a summary.
    """
    file = None if path is None else Path(path).absolute()
    if file:
        _check_path(file)
    result = Profile()
    with appended(_claims, result):
        if _claims[0] is not result:
            raise RuntimeError("a profile is being taken already; there can be one at a time")
        synchronize()
        runtime.library()  # a first use compiles it, which should not be timed
        try:
            with _tracing(result):
                yield result
        finally:
            if file:
                file.write_text(json.dumps({"traceEvents": result._trace_events()}))
            if summary:
                print(result, *[f"trace: {file}"] * bool(file), sep="\n")
