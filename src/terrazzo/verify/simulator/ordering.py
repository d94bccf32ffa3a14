"""Happens-before: whether an earlier access is ordered before what a thread does now.

Time counts the steps that touch memory or synchronise. An access leaves a *stamp*, its time and its thread in
one integer. Program order and a workgroup's barriers decide nearly every case at once. Atomics and cluster
barriers go into a log, which is searched only for the cases that remain. Roles and mbarriers order whole
waves, so each wave has a vector clock for them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.threads import MAX_THREADS, Grid

THREAD = MAX_THREADS - 1
# The access was a whole wave's, so each of its lanes comes after it.
BY_WAVE = MAX_THREADS
# The access is part of a copy that landed on the mbarrier with this number, in its thread's workgroup.
CHANNEL_SHIFT, CHANNEL = BY_WAVE.bit_length(), 0xFF
TIME_SHIFT = CHANNEL_SHIFT + CHANNEL.bit_length()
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


@dataclass
class _Meeting:
    """A logged barrier of a role. Each row of `threads` met."""

    time: int
    spaces: tuple[str, ...]
    threads: Array

    def extend(self, past: _Past, space: str) -> None:
        if space in self.spaces:
            passed = self.threads[past.until[self.threads].max(axis=1) > self.time]
            past.until[passed] = np.maximum(past.until[passed], self.time)


class WaveClocks:
    """For each wave of a batch and each space: the times before which it follows its cluster's accesses.

    A workgroup has a column for each of its waves, and for each mbarrier. Threads count within the batch.
    """

    def __init__(self, grid: Grid, mbarriers: int, workgroups: range) -> None:
        self.grid, self.first_thread = grid, workgroups.start * grid.workgroup_size
        self.waves = grid.workgroup_size // grid.wave_size
        self.columns = self.waves + mbarriers
        shape = len(workgroups) * self.waves, len(SPACES["all"]), grid.cluster_size * self.columns
        self.times = np.zeros(shape, np.int64)

    def column(self, thread: Any, channel: Any = 0) -> Any:
        workgroup, wave = divmod(thread // self.grid.wave_size, self.waves)
        own = wave + (channel > 0) * (self.waves + channel - 1 - wave)
        return workgroup % self.grid.cluster_size * self.columns + own

    def release(self, thread: int, clock: Array, now: int) -> None:
        np.maximum(clock, self.times[thread // self.grid.wave_size], out=clock)
        clock[:, self.column(thread)] = now

    def acquire(self, thread: int, clock: Array) -> None:
        own = self.times[thread // self.grid.wave_size]
        np.maximum(own, clock, out=own)

    def meet(self, threads: Array, others: Array, time: int, memory: str) -> None:
        """Puts the waves of `threads` after all that those of `others` did before `time`."""
        size, spaces = self.grid.wave_size, len(SPACES[memory])
        clock = self.times[others[::size] // size, :spaces].max(axis=0)
        clock[:, self.column(others[::size])] = time
        waves = threads[::size] // size
        self.times[waves, :spaces] = np.maximum(self.times[waves, :spaces], clock)

    def follow(self, stamps: Array, threads: Array, space: str) -> Array:
        """Which stamps happen before the wave of their row."""
        grid, others = self.grid, stamps & THREAD
        rows, size = (
            (threads[:, None] - self.first_thread) // grid.wave_size,
            grid.cluster_size * grid.workgroup_size,
        )
        columns = self.column(others, stamps >> CHANNEL_SHIFT & CHANNEL)
        is_earlier = stamps >> TIME_SHIFT < self.times[rows, SPACES["all"].index(space), columns]
        return np.asarray(is_earlier & (others // size == threads[:, None] // size))


class Ordering:
    clocks: WaveClocks

    def __init__(self, grid: Grid, *, keeps_log: bool, mbarriers: int | None = None) -> None:
        """`mbarriers` is how many a workgroup has, or None if it has neither those nor roles."""
        self.grid, self.keeps_log, self.mbarriers = grid, keeps_log, mbarriers
        self.ops: list[Op] = [Op("nothing")]  # by time
        # For each workgroup, the time before which all its threads' accesses come before its present.
        self.published = {space: np.zeros(grid.workgroups, np.int64) for space in SPACES["all"]}
        # Stamps below these come before the present of every running thread.
        self.settled = {"shared": 1, "global": 1}
        self.running = slice(0)
        self.log: list[_Barrier | _Atomics | _Meeting] = []
        self.last_acquire = np.zeros(grid.threads if keeps_log else 0, np.int64)
        self.pasts: dict[tuple[int, str], _Past] = {}

    def tick(self, op: Op) -> int:
        self.ops.append(op)
        return len(self.ops) - 1

    def start(self, workgroups: range) -> None:
        self.running, self.settled["shared"] = slice(workgroups.start, workgroups.stop), 1
        if self.mbarriers is not None:
            self.clocks = WaveClocks(self.grid, self.mbarriers, workgroups)

    def pass_barrier(self, op: Op, memory: str, workgroups: Array, teams: Array, arrivals: Array) -> None:
        for space in SPACES[memory]:
            published = self.published[space]
            published[workgroups] = np.maximum(published[workgroups], arrivals[teams == workgroups[:, None]])
        size = self.grid.workgroup_size
        if self.mbarriers is None:
            self.settled["shared"] = max(1, int(self.published["shared"][self.running].min()) << TIME_SHIFT)
        else:  # no barrier settles a copy that lands on an mbarrier
            threads = np.arange(size) - self.clocks.first_thread
            for own, team, times in zip(workgroups, teams, arrivals, strict=True):
                others = (team[:, None] * size + threads).ravel()
                self.clocks.meet(own * size + threads, others, times.max(), memory)
        if self.keeps_log:
            self._note(_Barrier(self.tick(op), SPACES[memory], size, workgroups, teams, arrivals))

    def pass_role_barrier(self, op: Op, teams: Array) -> None:
        """Each row of `teams` is a role's threads in one workgroup of the batch."""
        time, memory = self.tick(op), op.attrs["memory"]
        for threads in teams:
            self.clocks.meet(threads, threads, time, memory)
        if self.keeps_log:
            self.last_acquire[teams + self.clocks.first_thread] = time
            self._note(_Meeting(time, SPACES[memory], teams + self.clocks.first_thread))

    def note_atomics(
        self, time: int, threads: Array, words: Array, *, acquires: bool, releases: bool, is_local: bool
    ) -> None:
        if acquires:
            self.last_acquire[threads] = time
        in_workgroup = words ^ (threads // self.grid.workgroup_size + 1) * _SCRAMBLE
        for channels in (in_workgroup,) if is_local else (in_workgroup, words):
            self._note(_Atomics(time, threads, channels, acquires, releases))

    def _note(self, entry: _Barrier | _Atomics | _Meeting) -> None:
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
        if self.mbarriers is not None:
            is_unseen, is_copy = (
                ~self.clocks.follow(stamps, threads, space),
                stamps >> CHANNEL_SHIFT & CHANNEL > 0,
            )
            if (copies := is_copy & is_unseen).any():
                return np.asarray(copies)
            unordered &= is_unseen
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
