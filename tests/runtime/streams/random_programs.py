"""Seeded programs on several streams, with what they should compute and whether they race."""

import random
import time
from functools import partial
from typing import NamedTuple

import numpy as np
from runtime.gpu_checks import add

import terrazzo as tz

STREAMS, BUFFERS, LENGTH = 3, 6, 64


class Step(NamedTuple):
    stream: int
    kind: str
    written: int
    read: tuple[int, ...]
    waits: tuple[int, ...]  # for these earlier steps
    delay: float


def _conflict(first, second):
    return first.written in (second.written, *second.read) or second.written in first.read


def ordered_program(seed, length):
    """Each step waits for the last step of every other stream that it conflicts with."""
    rng, steps = random.Random(seed), []
    for _ in range(length):
        kind, reads = rng.choice([("subtract", 2), ("subtract", 2), ("copy", 1), ("upload", 0)])
        written, *read = rng.sample(range(BUFFERS), 1 + reads)
        step = Step(rng.randrange(STREAMS), kind, written, tuple(read), (), rng.choice([0, 0, 1e-4, 5e-4]))
        last = {each.stream: number for number, each in enumerate(steps) if _conflict(each, step)}
        steps.append(step._replace(waits=tuple(n for stream, n in last.items() if stream != step.stream)))
    return steps


def without_a_wait(steps, seed):
    rng = random.Random(seed)
    number = rng.choice([n for n, step in enumerate(steps) if step.waits])
    waits = rng.sample(steps[number].waits, len(steps[number].waits) - 1)
    return [*steps[:number], steps[number]._replace(waits=tuple(waits)), *steps[number + 1 :]]


def has_race(steps):
    """By the transitive closure of the order, where the checker uses clocks."""
    before = []
    for number, step in enumerate(steps):
        direct = [*step.waits, *(n for n in range(number) if steps[n].stream == step.stream)]
        before.append(set(direct).union(*(before[n] for n in direct)))
        if any(_conflict(steps[n], step) and n not in before[number] for n in range(number)):
            return True
    return False


def _values(seed):
    return np.random.default_rng(seed).standard_normal(LENGTH, np.float32)


def expected(steps, times=1):
    buffers = [_values(n) for n in range(BUFFERS)]
    for number, step in [*enumerate(steps)] * times:
        read = [buffers[n] for n in step.read]
        buffers[step.written] = np.subtract(*read) if len(read) == 2 else [*read, _values(number)][0]
    return np.stack(buffers)


class Runner:
    def __init__(self, device="cpu"):
        self.streams = [tz.Stream(device) for _ in range(STREAMS)]
        self.buffers = [self.streams[0].empty(LENGTH, tz.float32) for _ in range(BUFFERS)]
        for number, buffer in enumerate(self.buffers):
            self.streams[0].copy(buffer, _values(number))
        self.streams[0].synchronize()

    def queue(self, steps):
        events = []
        for number, step in enumerate(steps):
            stream, out = self.streams[step.stream], self.buffers[step.written]
            read = [self.buffers[n] for n in step.read]
            if step.delay:
                stream.call(partial(time.sleep, step.delay))
            for earlier in step.waits:
                stream.wait(events[earlier])
            if step.kind == "subtract":
                with stream:
                    add[1](*read, out, -1.0)
            else:
                stream.copy(out, read[0] if read else _values(number))
            events.append(stream.record())

    def results(self):
        for stream in self.streams:
            stream.synchronize()
        results = np.empty((BUFFERS, LENGTH), np.float32)
        for row, buffer in zip(results, self.buffers, strict=True):
            tz.copy(row, buffer)
        return results
