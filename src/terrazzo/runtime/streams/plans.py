"""Turns recorded steps into the tables that the native graph program walks."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from itertools import groupby

from terrazzo.runtime.streams.native import native
from terrazzo.runtime.streams.queues import CpuQueue, Marker, Queue
from terrazzo.runtime.streams.work import Record, Run, Step

_Row = tuple[int, bytes]  # a program and its slots


def spans_streams(steps: Sequence[Step]) -> bool:
    """If not, the recorded order is all that a replay has to keep."""
    return len({step.queue for step in steps if isinstance(step, Run)}) > 1


class CpuPlan:
    """The thread that replays does what the recording thread did, on streams that only this graph uses."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._memory: list[object] = []
        self._branches: dict[Queue, CpuQueue] = {}
        self._events: dict[Marker, int] = {}
        if spans_streams(steps):
            rows = self._rows(steps)
        else:
            rows = [(step.work.program, step.work.slots) for step in steps if isinstance(step, Run)]
        self.slots = self._graph(rows, [branch.address for branch in self._branches.values()])

    @property
    def has_branches(self) -> bool:
        return bool(self._branches)

    def _store(self, data: bytes) -> int:
        self._memory.append(words := (ctypes.c_uint64 * (len(data) // 8 + 1))())
        ctypes.memmove(words, data, len(data))
        return ctypes.addressof(words)

    def _graph(self, rows: Sequence[_Row], streams: Sequence[int] = ()) -> bytes:
        at = self._store(b"".join(slots for _, slots in rows))
        table: list[int] = []
        for program, slots in rows:
            table += program, at
            at += len(slots)
        steps, others = (self._store(struct.pack(f"={len(each)}Q", *each)) for each in (table, streams))
        return struct.pack("=4Q", len(rows), steps, len(streams), others)

    def _branch(self, queue: Queue | None) -> int:
        if queue is not None and queue not in self._branches:
            self._branches[queue] = CpuQueue(f"{queue.name} (graph)")
        return 0 if queue is None else self._branches[queue].address

    def _rows(self, steps: Sequence[Step]) -> list[_Row]:
        rows: list[_Row] = []
        programs = native().addresses
        for (queue, are_runs), group in groupby(steps, lambda step: (step.queue, isinstance(step, Run))):
            stream, runs = self._branch(queue), []
            for step in group:
                if isinstance(step, Run):
                    runs.append((step.work.program, step.work.slots))
                    continue
                if is_record := isinstance(step, Record):
                    self._events[step.marker] = self._store(bytes(16))
                slots = struct.pack("=2Q", stream, self._events[step.marker])
                rows.append((programs["record_program" if is_record else "wait_program"], slots))
            if are_runs and stream:
                runs = [(programs["branch_program"], struct.pack("=Q", stream) + self._graph(runs))]
            rows += runs
        return rows
