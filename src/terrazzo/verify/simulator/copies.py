"""The rules of copy atoms, and the asynchronous copies that are in flight.

A copy's bytes move at once, but its stamps say "in flight" until its thread has awaited it.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.lang.hardware.atoms import CHUNK_BYTES
from terrazzo.verify.simulator.accesses import AtomRun
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.code import Step
from terrazzo.verify.simulator.launches import Batch
from terrazzo.verify.simulator.ordering import BY_WAVE, IN_FLIGHT, THREAD, TIME_SHIFT
from terrazzo.verify.simulator.races import History, Touch
from terrazzo.verify.simulator.threads import ThreadGroup

_TILE_OPERANDS = "destination source stride rows width tile_rows tile_width padding multicast"
# For each kind of copy, the operands that a wave passes only once, by position.
_UNIFORM = {
    "registers": {0: "source", 2: "bound"},
    "thread": {},
    "wave": {0: "destination", 1: "source", 3: "bound"},
    "tile": dict(enumerate(_TILE_OPERANDS.split())),
}
_FLAGS = {"registers": 0, "thread": IN_FLIGHT, "wave": IN_FLIGHT | BY_WAVE, "tile": IN_FLIGHT | BY_WAVE}


class _Flight(NamedTuple):
    history: History
    touch: Touch
    # For each row: its thread in the batch, and how many groups that had committed before.
    threads: Array
    groups: Array

    def only(self, kept: Array) -> _Flight:
        touch = self.touch._replace(places=self.touch.places[kept], stamps=self.touch.stamps[kept])
        return _Flight(self.history, touch, self.threads[kept], self.groups[kept])


class Copies:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.committed = np.zeros(batch.size, np.int64)
        self.flights: list[_Flight] = []
        # By cluster and operands: a thread that asked, its operation, and how often each workgroup did.
        self.multicasts: dict[tuple[int, ...], tuple[int, Op, Counter[int]]] = {}

    def start(self, step: Step, group: ThreadGroup, operands: list[Array]) -> AtomRun:
        kind = step.op.attrs["atom"].kind
        for position, name in _UNIFORM[kind].items():
            self.check_uniform(step, group, name, operands[position])
        if kind == "tile":
            self._check_rows_aligned(step, group, *operands[1:5])
            self._note_multicasts(step, group, operands[1:])
        return AtomRun(step, _FLAGS[kind])

    def check_uniform(self, step: Step, group: ThreadGroup, name: str, value: Array) -> None:
        if len(value) > 1:
            rows, waves = group.own_rows(value), group.threads // self.batch.grid.wave_size
            differs = (rows[1:] != rows[:-1]).any(axis=1) & (waves[1:] == waves[:-1])
            if differs.any():
                before, thread = group.threads[differs.argmax() :][:2]
                self.batch.findings.stop(
                    "divergent-wave",
                    f"{step.op.attrs.get('atom', step.name)} takes one {name} for a whole wave",
                    self.batch.site("passes one", before, step.op),
                    self.batch.site("passes another", thread, step.op),
                )

    def _check_rows_aligned(
        self, step: Step, group: ThreadGroup, source: Array, stride: Array, rows: Array, width: Array
    ) -> None:
        """Checks a tile copy's alignment. Its body reads single bytes, which would pass any check."""
        pointers, stride, rows, width = map(group.own_rows, (source, stride, rows, width))
        starts = self.batch.address(pointers) | np.where(rows > 1, stride, 0)
        misaligned = (starts % CHUNK_BYTES != 0) & (rows > 0) & (width > 0)
        if misaligned.any():
            row = misaligned.argmax()
            name = self.batch.allocations[pointers[row, 1]].name
            self.batch.findings.add(
                "misaligned",
                f"rows of {name} from byte {pointers[row, 0]:,}, {stride[row, 0]:,} bytes apart, have "
                f"addresses that are not multiples of {CHUNK_BYTES}, which this copy needs",
                self.batch.site("copies them", group.threads[row], step.op),
            )

    def _note_multicasts(self, step: Step, group: ThreadGroup, operands: list[Array]) -> None:
        if operands[-1].any():
            grid, (source, *sizes) = self.batch.grid, map(group.own_rows, operands)
            requests = np.hstack([self.batch.address(source), *sizes])
            for row in ((group.threads % grid.wave_size == 0) & (requests[:, -1] != 0)).nonzero()[0]:
                thread = int(group.threads[row])
                cluster, member = divmod(thread // grid.workgroup_size, grid.cluster_size)
                key = cluster, *requests[row].tolist()
                self.multicasts.setdefault(key, (thread, step.op, Counter()))[2][member] += 1

    def check_multicasts(self) -> None:
        """Checks at the end that each workgroup in a multicast mask made the request, as the chip needs."""
        for (*_, mask), (thread, op, counts) in self.multicasts.items():
            named = [member for member in range(32) if mask >> member & 1]
            if sorted(counts) != named or len(set(counts.values())) > 1:
                self.batch.findings.add(
                    "multicast",
                    f"the mask names workgroups {named} of the cluster, which should each ask for this tile "
                    f"equally often; those that do are {sorted(counts.elements())[:32]}",
                    self.batch.site("asks for it", thread, op),
                )

    def finish(self, run: AtomRun) -> None:
        for history, touch in run.touches:
            threads = touch.threads - self.batch.first_thread
            self.flights.append(_Flight(history, touch, threads, self.committed[threads]))

    def take(self, threads: Array) -> list[tuple[History, Touch]]:
        """Removes the copies of the threads in a mask from those in flight, for an mbarrier to track."""
        flights = [(flight, threads[flight.threads]) for flight in self.flights]
        self.flights = [flight.only(~taken) for flight, taken in flights if not taken.all()]
        return [(flight.history, flight.only(taken).touch) for flight, taken in flights if taken.any()]

    def commit(self, step: Step, group: ThreadGroup) -> None:
        self.committed += group.mask

    def wait(self, step: Step, group: ThreadGroup) -> None:
        awaited = np.where(group.mask, self.committed - step.op.attrs["pending"], 0)
        flights, self.flights = self.flights, []
        for flight in flights:
            lands = flight.groups < awaited[flight.threads]
            if not lands.all():
                self.flights.append(flight.only(~lands) if lands.any() else flight)
            if lands.any():
                touch = flight.only(lands).touch
                now = self.batch.ordering.tick(touch.op) << TIME_SHIFT
                flight.history.land(touch, touch.stamps & (THREAD | BY_WAVE) | now)
