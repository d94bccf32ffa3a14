"""Happens-before: whether an earlier access is ordered before what a thread does now.

Time counts the steps that touch memory or synchronise. An access leaves a *stamp*, its time and its thread in
one integer. Program order and a workgroup's barriers decide nearly every case at once. Atomics and cluster
barriers go into a log, which is searched only for the cases that remain.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.threads import MAX_THREADS, Grid

THREAD = MAX_THREADS - 1
# The access was a whole wave's, so each of its lanes comes after it.
BY_WAVE = MAX_THREADS
TIME_SHIFT = BY_WAVE.bit_length()
# The access is part of a copy that has not been awaited, and so later than any time.
IN_FLIGHT = 1 << 62

_SCRAMBLE = 0x5851F42D4C957F2D  # hashes a workgroup's number into all 64 bits of a word's key
_PASTS_KEPT = 1 << 24  # in times, of all threads

SPACES = {"all": ("shared", "global"), "shared": ("shared",)}


def time_of(stamp: int) -> int:
    return (stamp & ~IN_FLIGHT) >> TIME_SHIFT


@dataclass
class _Past:
    """A thread's vector clock, built by searching the log from its end back to entry `searched`."""

    # For each thread, the time before which its accesses happen before the clock's owner.
    until: Array
    searched: int
    # If this is the past of any thread that has acquired nothing since its last barrier: their workgroup.
    workgroup: int = -1
    acquired: set[int] = field(default_factory=set)


@dataclass
class _Barrier:
    """A logged barrier. Each workgroup that passed it follows all that its team did before arriving."""

    time: int
    spaces: tuple[str, ...]
    size: int  # threads in a workgroup
    workgroups: Array
    teams: Array  # for each workgroup, those that it waited for
    arrivals: Array  # and their times

    def extend(self, past: _Past, space: str) -> None:
        if space in self.spaces:
            until = past.until.reshape(-1, self.size)
            is_passed = (until[self.workgroups].max(axis=1) > self.time) | (self.workgroups == past.workgroup)
            for row in is_passed.nonzero()[0]:
                until[self.teams[row]] = np.maximum(until[self.teams[row]], self.arrivals[row, :, None])


@dataclass
class _Atomics:
    """One step's logged atomics, in execution order.

    A release is seen by each later acquire on the same *channel*. A word has a channel for each workgroup,
    and one for all the atomics whose scope is wider than that.
    """

    time: int
    threads: Array
    channels: Array
    acquires: bool
    releases: bool

    @cached_property
    def distinct(self) -> tuple[Array, Array]:
        return np.unique(self.channels, return_inverse=True)

    def extend(self, past: _Past, space: str) -> None:
        channels, channel_of = self.distinct
        count = len(self.threads)
        last_seen = np.where(np.isin(channels, list(past.acquired)), count, -1)
        if self.acquires:
            turns = (past.until[self.threads] > self.time).nonzero()[0]
            np.maximum.at(last_seen, channel_of[turns], turns)
            past.acquired.update(self.channels[turns].tolist())
        if self.releases:
            released = self.threads[np.arange(count) <= last_seen[channel_of]]
            past.until[released] = np.maximum(past.until[released], self.time + 1)


class Ordering:
    def __init__(self, grid: Grid, *, keeps_log: bool) -> None:
        self.grid, self.keeps_log = grid, keeps_log
        self.ops: list[Op] = [Op("nothing")]  # by time
        # For each workgroup, the time before which all its threads' accesses come before its present.
        self.published = {space: np.zeros(grid.workgroups, np.int64) for space in SPACES["all"]}
        # Stamps below these come before the present of every running thread.
        self.settled = {"shared": 1, "global": 1}
        self.running = slice(0)
        self.log: list[_Barrier | _Atomics] = []
        self.last_acquire = np.zeros(grid.threads if keeps_log else 0, np.int64)
        self.pasts: dict[tuple[int, str], _Past] = {}

    def tick(self, op: Op) -> int:
        self.ops.append(op)
        return len(self.ops) - 1

    def start(self, workgroups: range) -> None:
        self.running, self.settled["shared"] = slice(workgroups.start, workgroups.stop), 1

    def pass_barrier(self, op: Op, memory: str, workgroups: Array, teams: Array, arrivals: Array) -> None:
        for space in SPACES[memory]:
            published = self.published[space]
            published[workgroups] = np.maximum(published[workgroups], arrivals[teams == workgroups[:, None]])
        self.settled["shared"] = max(1, int(self.published["shared"][self.running].min()) << TIME_SHIFT)
        if self.keeps_log:
            size = self.grid.workgroup_size
            self._note(_Barrier(self.tick(op), SPACES[memory], size, workgroups, teams, arrivals))

    def note_atomics(
        self, time: int, threads: Array, words: Array, *, acquires: bool, releases: bool, is_local: bool
    ) -> None:
        if acquires:
            self.last_acquire[threads] = time
        in_workgroup = words ^ (threads // self.grid.workgroup_size + 1) * _SCRAMBLE
        for channels in (in_workgroup,) if is_local else (in_workgroup, words):
            self._note(_Atomics(time, threads, channels, acquires, releases))

    def _note(self, entry: _Barrier | _Atomics) -> None:
        self.log.append(entry)
        self.pasts.clear()

    def unordered(self, stamps: Array, threads: Array, space: str) -> Array | None:
        """Which `stamps` do not happen before the thread of their row, or None if all do."""
        if stamps.max() < self.settled[space]:
            return None
        grid = self.grid
        distance, times = (stamps & THREAD) ^ threads[:, None], stamps >> TIME_SHIFT
        published = self.published[space][threads // grid.workgroup_size]
        is_own = (distance < np.where(stamps & BY_WAVE, grid.wave_size, 1)) & (stamps < IN_FLIGHT)
        is_published = (distance < grid.workgroup_size) & (times < published[:, None])
        unordered: Array = ~(is_own | is_published) & (stamps != 0)
        if self.log and unordered.any():
            # Threads that have acquired nothing since their workgroup's last barrier share one past.
            viewpoints = np.where(
                self.last_acquire[threads] > published, threads, ~(threads // grid.workgroup_size)
            )
            doubtful = unordered.any(axis=1)
            for viewpoint in np.unique(viewpoints[doubtful]).tolist():
                rows = (doubtful & (viewpoints == viewpoint)).nonzero()[0]
                oldest = int(times[rows][unordered[rows]].min())
                until = self._past(viewpoint, space, oldest)
                unordered[rows] &= times[rows] >= until[stamps[rows] & THREAD]
                if unordered[rows].any():  # one case is enough to report
                    unordered[viewpoints > viewpoint] = False
                    break
        return unordered if unordered.any() else None

    def _past(self, viewpoint: int, space: str, oldest: int) -> Array:
        """The vector clock of `viewpoint`: a thread's number, or the complement of a workgroup's."""
        past = self.pasts.get((viewpoint, space))
        if past is None:
            if len(self.pasts) * self.grid.threads > _PASTS_KEPT:
                self.pasts.clear()
            past = self.pasts[viewpoint, space] = _Past(np.zeros(self.grid.threads, np.int64), len(self.log))
            if viewpoint >= 0:
                past.until[viewpoint] = len(self.ops)
            else:
                past.workgroup = ~viewpoint
        while past.searched and self.log[past.searched - 1].time >= oldest:
            past.searched -= 1
            self.log[past.searched].extend(past, space)
        return past.until
