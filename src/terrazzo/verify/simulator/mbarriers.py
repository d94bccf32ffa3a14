"""Mbarriers: their phases, the order that they give to waves and copies, and their misuse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.verify.simulator.accesses import Accesses
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.code import Step
from terrazzo.verify.simulator.copies import Copies
from terrazzo.verify.simulator.findings import Site
from terrazzo.verify.simulator.ordering import CHANNEL_SHIFT, THREAD, TIME_SHIFT
from terrazzo.verify.simulator.races import History, Touch
from terrazzo.verify.simulator.threads import ThreadGroup


@dataclass
class _Mbarrier:
    workgroup: int  # in the batch
    channel: int  # counts a workgroup's mbarriers from 1
    arrivals: int
    # The vector clocks of the arrivals so far, and of the phases that have completed.
    gathered: Array
    published: Array
    phase: int = 0
    arrived: int = 0
    bytes_due: int = 0
    # For each wave that the last phase let through, by its first thread: when.
    waiters: dict[int, int] = field(default_factory=dict)
    unawaited_copy: Site | None = None


class Mbarriers:
    """The mbarriers of a batch. Copies land at once, but only a wait orders them before what follows."""

    def __init__(self, accesses: Accesses, copies: Copies) -> None:
        self.accesses, self.copies, self.batch = accesses, copies, accesses.batch
        self.grid, self.ordering = self.batch.grid, self.batch.ordering
        self.channels: dict[int, int] = {}  # by address, or by the complement of a matrix unit's wave
        self.barriers: dict[tuple[int, int], _Mbarrier] = {}  # by workgroup and address

    def _address(self, pointer: Array, thread: int) -> int:
        offset, number = pointer[thread % len(pointer)].tolist()
        return int(self.batch.allocations[number].start + offset)

    def at(self, step: Step, pointer: Array, thread: int, member: int | None = None) -> _Mbarrier:
        """The mbarrier that a thread names: in its own workgroup, or in that member of its cluster."""
        workgroup = thread // self.grid.workgroup_size
        if member is not None:
            workgroup += member - workgroup % self.grid.cluster_size
        if (found := self.barriers.get((workgroup, self._address(pointer, thread)))) is None:
            site = self.batch.site("uses it", thread, step.op)
            self.batch.findings.stop("uninitialised", "an mbarrier has not been initialised", site)
        return found

    def unit_of(self, thread: int) -> int:
        """The channel of the tensor products that a thread's wave starts."""
        wave = thread % self.grid.workgroup_size // self.grid.wave_size
        return self.channels.setdefault(~wave, len(self.channels) + 1)

    def _waves(self, step: Step, group: ThreadGroup, *operands: Array) -> list[int]:
        """The first thread of each wave, all of whose threads should pass the same operands."""
        for value in operands:
            self.copies.check_uniform(step, group, "mbarrier and parity", value)
        firsts: list[int] = group.threads[:: self.grid.wave_size].tolist()
        return firsts

    def init(self, step: Step, group: ThreadGroup, pointer: Array) -> None:
        for thread in group.threads.tolist():
            first, workgroup = self._address(pointer, thread), thread // self.grid.workgroup_size
            for address in range(first, first + 8 * step.op.attrs["count"], 8):
                channel = self.channels.setdefault(address, len(self.channels) + 1)
                clocks = (np.zeros_like(self.ordering.clocks.times[0]) for _ in range(2))
                self.barriers[workgroup, address] = _Mbarrier(
                    workgroup, channel, step.op.attrs["arrivals"], *clocks
                )

    def expect(self, step: Step, group: ThreadGroup, pointer: Array) -> None:
        for thread in group.threads.tolist():
            barrier = self.at(step, pointer, thread)
            barrier.bytes_due += step.op.attrs["bytes"]
            if "arrives" in step.op.attrs:
                self._count_arrival(barrier, thread, step.op, self.ordering.tick(step.op))

    def arrive(self, step: Step, group: ThreadGroup, pointer: Array) -> None:
        now = self.ordering.tick(step.op)
        members = range(self.grid.cluster_size) if step.op.attrs["scope"] == "cluster" else (None,)
        for thread in self._waves(step, group, pointer):
            for member in members:
                self._count_arrival(self.at(step, pointer, thread, member), thread, step.op, now)

    def _count_arrival(self, barrier: _Mbarrier, thread: int, op: Op, now: int) -> None:
        if barrier.arrived == barrier.arrivals:
            message = f"more than the {barrier.arrivals} arrivals of an mbarrier come in one phase"
            self.batch.findings.stop("phase", message, self.batch.site("arrives", thread, op))
        barrier.arrived += 1
        clocks = self.ordering.clocks
        clocks.release(thread, barrier.gathered, now)
        if "commits" in op.attrs:
            barrier.gathered[:, clocks.column(thread, self.unit_of(thread))] = now
        self._complete(barrier, thread, op)

    def _complete(self, barrier: _Mbarrier, thread: int, op: Op) -> None:
        self.accesses.writes += 1
        if barrier.arrived < barrier.arrivals or barrier.bytes_due:
            return
        clocks, ops = self.ordering.clocks, self.ordering.ops
        for waiter, time in barrier.waiters.items():
            if barrier.gathered[0, clocks.column(waiter)] <= time:
                self.batch.findings.add(
                    "phase",
                    "an mbarrier can complete a phase before a wave has seen the last one, which it would "
                    "then miss; make the arrivals wait for that wave",
                    self.batch.site("completes it", thread, op),
                    self.batch.site("waits for the last", waiter, ops[time]),
                )
        column = clocks.column(barrier.workgroup * self.grid.workgroup_size, barrier.channel)
        barrier.gathered[:, column] = len(ops)
        barrier.published, barrier.waiters = barrier.gathered.copy(), {}
        barrier.phase, barrier.arrived = barrier.phase + 1, 0

    def land(self, barrier: _Mbarrier, history: History, touch: Touch, size: int = 0) -> None:
        """Hands a copy's accesses to an mbarrier, and takes `size` bytes from those that it expects."""
        batch, size_of_workgroup = self.batch, self.grid.workgroup_size
        threads = (
            batch.first_thread + barrier.workgroup * size_of_workgroup + touch.threads % size_of_workgroup
        )
        time = self.ordering.tick(touch.op)
        history.land(touch, threads | barrier.channel << CHANNEL_SHIFT | time << TIME_SHIFT)
        thread = int(touch.stamps[0] & THREAD) - batch.first_thread
        barrier.unawaited_copy = batch.site("starts it", thread, touch.op)
        barrier.bytes_due -= size
        self._complete(barrier, thread, touch.op)

    def track(self, step: Step, group: ThreadGroup, pointer: Array) -> None:
        self._waves(step, group, pointer)
        by_workgroup = self.batch.workgroup_of
        for workgroup, thread in zip(*np.unique(by_workgroup[group.threads], return_index=True), strict=True):
            barrier = self.at(step, pointer, int(group.threads[thread]))
            for history, touch in self.copies.take(group.mask & (by_workgroup == workgroup)):
                self.land(barrier, history, touch)

    def _waits(
        self, step: Step, group: ThreadGroup, pointer: Array, parity: Array
    ) -> Iterator[tuple[int, _Mbarrier, bool]]:
        """Yields each wave's first thread, its mbarrier, and whether it has to wait."""
        for thread in self._waves(step, group, pointer, parity):
            barrier = self.at(step, pointer, thread)
            yield thread, barrier, barrier.phase % 2 == parity[thread % len(parity), 0]

    def must_wait(self, step: Step, group: ThreadGroup, operands: list[Array]) -> Array | None:
        waiting = np.zeros(self.batch.size, bool)
        for thread, _, is_open in self._waits(step, group, *operands):
            waiting[thread : thread + self.grid.wave_size] = is_open
        return waiting if waiting.any() else None

    def wait(self, step: Step, group: ThreadGroup, pointer: Array, parity: Array) -> None:
        now = self.ordering.tick(step.op)
        self.accesses.writes += 1
        for thread, barrier, _ in self._waits(step, group, pointer, parity):
            self.ordering.clocks.acquire(thread, barrier.published)
            barrier.waiters[thread], barrier.unawaited_copy = now, None

    def deadlock(self, stuck: Sequence[tuple[Step, ThreadGroup]]) -> NoReturn:
        """Reports the waits that nothing can end, in the first workgroup that has any."""
        sites, workgroup = [], min(group.threads[0] for _, group in stuck) // self.grid.workgroup_size
        for step, group in stuck:
            waits = self._waits(step, group, *(group.values[var] for var in step.operands))
            for thread, barrier, _ in [each for each in waits if each[1].workgroup == workgroup][:1]:
                action = (
                    f"waits for phase {barrier.phase}, with {barrier.arrived} of {barrier.arrivals} arrivals"
                )
                action += f" and {barrier.bytes_due:,} bytes due" * bool(barrier.bytes_due)
                sites.append(self.batch.site(action, thread, step.op))
        self.batch.findings.stop("deadlock", "no thread is left to complete an mbarrier's phase", *sites)

    def check_all_awaited(self) -> None:
        for site in filter(None, (barrier.unawaited_copy for barrier in self.barriers.values())):
            message = "a workgroup ends, and gives up its shared memory, before it has waited for a copy"
            self.batch.findings.add("copy-in-flight", message, site)
