"""Collective operations, which threads have to reach together: barriers, shuffles and wave-wide atoms."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from terrazzo.verify.simulator.arithmetic import Array
from terrazzo.verify.simulator.code import Step
from terrazzo.verify.simulator.launches import Batch
from terrazzo.verify.simulator.threads import ThreadGroup

WAVE_WIDE = frozenset(
    {
        "start_product",
        "await_products",
        "wave_shuffle",
        "elect",
        "mbarrier_arrive",
        "mbarrier_wait",
        "tensor_load",
    }
)


class Collectives:
    """Runs collectives. A thread that misses one is at fault, unless the scheduler has put it to sleep."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.grid = batch, batch.grid
        self.is_alive = batch.is_real.copy()
        self.is_out_of_step = np.full(len(batch.workgroups), batch.launch.has_teams)
        target = batch.launch.target
        self.shuffles_need_whole_wave = target.shuffles_need_whole_wave
        # For each scope and workgroup: its arrival that no wait has followed, as a time, or 0.
        self.open = {scope: np.zeros(len(batch.workgroups), np.int64) for scope in ("workgroup", "cluster")}
        # For each workgroup: how often it has arrived for its cluster, and the times of the last two.
        self.cluster_rounds = np.zeros(len(batch.workgroups), np.int64)
        self.cluster_arrivals = np.zeros((len(batch.workgroups), 2), np.int64)

    def _by_workgroup(self, mask: Array) -> Array:
        return np.asarray(mask.reshape(-1, self.grid.workgroup_size).any(axis=1))

    def end(self, step: Step, group: ThreadGroup, *results: Array) -> None:
        self.is_alive &= ~group.mask

    def falls_behind(self, group: ThreadGroup) -> None:
        self.is_out_of_step |= self._by_workgroup(group.mask)

    # Who is missing

    def _needed(self, step: Step, group: ThreadGroup, operands: list[Array]) -> Array | None:
        """The threads that have to join this collective, if those of `group` reach it."""
        atom, size = step.op.attrs.get("atom"), self.grid.wave_size
        if step.name in ("barrier", "shuffle"):
            needed: Array = self._by_workgroup(group.mask)[self.batch.workgroup_of] & self.is_alive
            return needed & self.batch.team_of(step.op) if "role" in step.op.attrs else needed
        size = step.op.attrs["product"].atom.threads if step.name == "start_product" else size
        if step.name == "wave_shuffle" and not self.shuffles_need_whole_wave:
            needed = np.zeros(self.batch.size, bool)
            needed[self._source_threads(operands[1], size)[group.threads]] = True
            return needed
        if step.name in WAVE_WIDE or getattr(atom, "threads", 1) > 1 or getattr(atom, "kind", "") == "tile":
            return group.mask.reshape(-1, size).any(axis=1).repeat(size)
        return None

    def must_wait(self, step: Step, group: ThreadGroup, operands: list[Array]) -> Array | None:
        needed = None if group.is_everyone else self._needed(step, group, operands)
        waiting = np.zeros_like(self.is_out_of_step)
        if needed is not None and (missing := needed & ~group.mask).any():
            at_fault = missing & ~(self.is_alive & self.is_out_of_step[self.batch.workgroup_of])
            if at_fault.any():
                self._report_missing(step, group, int(at_fault.argmax()))
            waiting = self._by_workgroup(missing)
        if step.name == "barrier" and step.op.attrs["scope"] == "cluster":
            waiting |= self._waits_for_cluster(step, self._by_workgroup(group.mask) & ~waiting)
        return group.mask & waiting[self.batch.workgroup_of] if waiting.any() else None

    def _report_missing(self, step: Step, group: ThreadGroup, absent: int) -> NoReturn:
        batch, op = self.batch, step.op
        is_barrier = step.name in ("barrier", "shuffle")
        size = self.grid.workgroup_size if is_barrier else self.grid.wave_size
        size = op.attrs["product"].atom.threads if step.name == "start_product" else size
        present = group.threads[group.threads // size == absent // size]
        name = {"wave_shuffle": "tz.wave_shuffle", "elect": "a TMA copy"}.get(step.name, "an mbarrier")
        what = f"a {step.name}" if is_barrier else op.attrs.get("atom", name)
        whole = "wave" if not is_barrier else "role" if "role" in op.attrs else "workgroup"
        what = "a load of tensor memory" if step.name == "tensor_load" else what
        if "product" in step.name:
            whole, what = "warpgroup" if step.name == "start_product" else whole, "a tz.dot"
        size = op.attrs.get("role", batch.launch.kernel).threads if is_barrier else size
        may_be_partial = step.name == "wave_shuffle" and not self.shuffles_need_whole_wave
        rule = "reads a lane that is not there" if may_be_partial else "needs them all"
        batch.findings.stop(
            "divergent-barrier" if is_barrier else "divergent-wave",
            f"only {len(present)} of a {whole}'s {size} threads reach {what}, which {rule}",
            batch.site("is there", present[0], op),
            batch.site("is not there" if self.is_alive[absent] else "has ended", absent, op),
        )

    def check_all_came(self, step: Step, group: ThreadGroup) -> None:
        operands = [group.values[var] for var in step.operands]
        needed = self._needed(step, group, operands)
        if needed is not None and (needed & ~group.mask).any():
            self._report_missing(step, group, int((needed & ~group.mask).argmax()))

    def never_meets(self, step: Step, group: ThreadGroup) -> NoReturn:
        self.check_all_came(step, group)
        self.batch.findings.stop(
            "divergent-barrier",
            "a workgroup of the cluster never arrives at this barrier",
            self.batch.site("waits", group.threads[0], step.op),
        )

    # Shuffles

    def _source_threads(self, lane: Array, size: int) -> Array:
        threads: Array = (self.batch.threads & -size) + (lane[:, 0] & size - 1)
        return threads

    def shuffle(self, step: Step, group: ThreadGroup, value: Array, lane: Array) -> Array:
        size = self.grid.wave_size if step.name == "wave_shuffle" else self.grid.workgroup_size
        return value if len(value) == 1 else value.take(self._source_threads(lane, size), axis=0)

    # Barriers

    def _teams(self, workgroups: Array) -> Array:
        size = self.grid.cluster_size
        teams: Array = (workgroups // size * size)[:, None] + np.arange(size)
        return teams

    def _waits_for_cluster(self, step: Step, is_here: Array) -> Array:
        """The threads that must wait at a cluster barrier. An unsplit one arrives on the first try."""
        phase = step.op.attrs["phase"]
        if phase == "both":
            arrived = self.open["cluster"]
            earlier = [self.batch.ordering.ops[time] is step.op for time in arrived.tolist()]
            self._arrive(step, (is_here & ~np.array(earlier)).nonzero()[0])
        rounds = self.cluster_rounds
        is_late = rounds[self._teams(np.arange(len(rounds)))].min(axis=1) < rounds
        waits: Array = is_here & is_late & (phase != "arrive")
        return waits

    def _check_halves(self, step: Step, workgroups: Array, is_wrong: Array, message: str) -> None:
        if is_wrong.any():
            thread = workgroups[is_wrong.argmax()] * self.grid.workgroup_size
            thread += self.is_alive[thread:].argmax()
            self.batch.findings.stop(
                "divergent-barrier", message, self.batch.site("is there", thread, step.op)
            )

    def _arrive(self, step: Step, workgroups: Array) -> None:
        scope, time = step.op.attrs["scope"], self.batch.ordering.tick(step.op)
        is_open = self.open[scope][workgroups] != 0
        self._check_halves(step, workgroups, is_open, "a workgroup arrives again before its tz.barrier_wait")
        self.open[scope][workgroups] = time
        if scope == "cluster":
            self.cluster_rounds[workgroups] += 1
            self.cluster_arrivals[workgroups, self.cluster_rounds[workgroups] % 2] = time

    def barrier(self, step: Step, group: ThreadGroup) -> None:
        if self.grid.wave_size == 1:
            return
        phase, scope, memory = (step.op.attrs[name] for name in ("phase", "scope", "memory"))
        workgroups, ordering = self._by_workgroup(group.mask).nonzero()[0], self.batch.ordering
        if (team := step.op.attrs.get("role")) is not None:
            if phase != "arrive":
                firsts = workgroups * self.grid.workgroup_size + team.first
                ordering.pass_role_barrier(step.op, firsts[:, None] + np.arange(team.threads))
            return
        self.is_out_of_step[workgroups] = self.batch.launch.has_teams
        if phase == "arrive" or (phase == "both" and scope == "workgroup"):
            self._arrive(step, workgroups)
        if phase == "arrive":
            return
        teams, arrivals = workgroups[:, None], self.open[scope][workgroups, None]
        self._check_halves(step, workgroups, arrivals == 0, "no tz.barrier_arrive comes before this wait")
        self.open[scope][workgroups] = 0
        if scope == "cluster":
            teams = self._teams(workgroups)
            arrivals = self.cluster_arrivals[teams, self.cluster_rounds[workgroups, None] % 2]
        if any(ordering.ops[time].attrs["memory"] == "shared" for time in set(arrivals.ravel().tolist())):
            memory = "shared"
        first = self.batch.workgroups.start
        ordering.pass_barrier(step.op, memory, workgroups + first, teams + first, arrivals)
