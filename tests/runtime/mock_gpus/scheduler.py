"""The mock GPUs' streams, events and graphs. Work runs in a random order, of those that the waits allow."""

import ctypes
import itertools
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_word = ctypes.c_uint64.from_address
_HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@dataclass(eq=False)
class Moment:
    """One record of an event."""

    is_captured: bool = False
    time: float | None = None


class Entry(NamedTuple):
    lane: object
    action: Callable | None = None
    awaits: Moment | None = None
    marks: Moment | None = None


class Scheduler:
    def __init__(self):
        self.queues, self.random = defaultdict(list), random.Random(0)
        self.handles = itertools.count(0x1000, 16)
        self.streams, self.events, self.timed, self.graphs = {}, {}, set(), {}
        self.captured_streams, self.captured = [], []
        # `is_capturing` stands for torch.cuda.graph, in the global capture mode. Its work still runs.
        self.is_capturing = self.is_in_host_function = False
        self.capture_mode, self.relaxed = 0, None

    def check_outside_capture(self):
        assert not self.is_capturing or self.capture_mode == self.relaxed, "this ends a graph's capture"

    def is_captured_by_torch(self, stream):
        return self.is_capturing and stream and stream not in self.streams

    def capture_status(self, stream, result, active):
        is_active = stream in self.captured_streams or self.is_captured_by_torch(stream)
        ctypes.c_int.from_address(result).value = active if is_active else 0

    def new_handle(self, result):
        _word(result).value = handle = next(self.handles)
        return handle

    def enqueue(self, stream, *details, **named):
        """The default stream and PyTorch's count as one."""
        assert self.streams.get(stream, self.ordinal) == self.ordinal
        queue = self.captured if stream in self.captured_streams else self.queues[self.ordinal]
        queue.append(Entry(stream if stream in self.streams else None, *details, **named))

    def advance(self, ordinal):
        queue, heads = self.queues[ordinal], {}
        for number, entry in enumerate(queue):
            heads.setdefault(entry.lane, number)
        ready = [n for n in heads.values() if not queue[n].awaits or queue[n].awaits.time is not None]
        entry = queue.pop(self.random.choice(ready))
        if entry.action:
            entry.action()
        if entry.marks:
            entry.marks.time = time.monotonic()

    def drain(self, ordinal):
        while self.queues[ordinal]:
            self.advance(ordinal)

    def create_stream(self, result):
        self.streams[self.new_handle(result)] = self.ordinal

    def create_event(self, result, is_timed):
        self.events[handle := self.new_handle(result)] = None
        self.timed |= {handle} if is_timed else set()

    def record(self, event, stream):
        assert not any(each.awaits is self.events[event] is not None for each in self.queues[self.ordinal]), (
            "the event is reused while a wait for it is queued"
        )
        self.events[event] = Moment(stream in self.captured_streams or self.is_captured_by_torch(stream))
        self.enqueue(stream, marks=self.events[event])

    def wait(self, stream, event):
        moment = self.events[event]
        if moment.is_captured and stream not in self.captured_streams:
            self.captured_streams.append(stream)
        assert moment.is_captured == (stream in self.captured_streams), "a capture waits for work outside it"
        self.enqueue(stream, awaits=moment)

    def query(self, event, not_ready):
        moment = self.events[event]
        self.check_outside_capture()
        assert not moment.is_captured, "an event that was recorded in a capture is queried"
        if moment.time is None and self.random.random() < 0.25:
            self.advance(self.ordinal)
        return not_ready if moment.time is None else 0

    def elapsed(self, result, first, second):
        assert {first, second} <= self.timed
        ctypes.c_float.from_address(result).value = (self.events[second].time - self.events[first].time) * 1e3

    def call_on_host(self, stream, function, data):
        def call():
            self.is_in_host_function = True
            _HOST_FUNCTION(function)(data)
            self.is_in_host_function = False

        self.enqueue(stream, call)

    def begin_capture(self, stream):
        assert stream in self.streams and not self.captured_streams
        self.captured_streams = [stream]

    def end_capture(self, stream, result):
        (origin, *branches), entries = self.captured_streams, self.captured
        self.captured_streams, self.captured = [], []
        last, joined = (
            {each.lane: each for each in entries},
            {each.awaits for each in entries if each.lane == origin},
        )
        assert stream == origin and all(last[branch].marks in joined - {None} for branch in branches), (
            "not joined"
        )
        self.graphs[self.new_handle(result)] = origin, entries

    def instantiate(self, result, graph):
        self.graphs[self.new_handle(result)] = self.graphs[graph]

    def destroy_graph(self, graph):
        del self.graphs[graph]

    def launch_graph(self, graph, stream):
        assert not self.is_captured_by_torch(stream), "a graph is launched into a capture"
        origin, entries = self.graphs[graph]
        lanes, moments = defaultdict(object), defaultdict(Moment, {None: None})
        lanes[origin] = stream if stream in self.streams else None
        for lane, action, awaits, marks in entries:
            self.queues[self.ordinal].append(Entry(lanes[lane], action, moments[awaits], moments[marks]))
