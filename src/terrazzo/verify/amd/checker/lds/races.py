"""Reports a read and a write of the same LDS bytes that no wait and barrier put in order."""

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.counters import QUEUES, Queue
from terrazzo.verify.amd.checker.declarations import LDS_SIZE
from terrazzo.verify.amd.checker.findings import Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.in_flight import is_finished, queues_of
from terrazzo.verify.amd.checker.lds.accesses import Access, Overlap, accesses_of, overlap
from terrazzo.verify.amd.checker.lds.exploration import Walker, explore
from terrazzo.verify.amd.checker.lds.slicing import Step
from terrazzo.verify.amd.checker.lds.values import Values
from terrazzo.verify.amd.checker.modes import SKIPPING
from terrazzo.verify.amd.checker.waits import wait_text
from terrazzo.verify.amd.instructions import Instruction

__all__ = ["RaceChecker"]

_RACE = Rule("lds-race", "LLVM, AMDGPUUsage: Memory Model, workgroup scope")
_UNFINISHED = Rule("lds-access-in-flight", "LLVM, AMDGPUUsage: Memory Model; SIInsertWaitcnts: LDS DMA")
_WORKGROUP_BARRIER = (
    "s_barrier",
    "s_barrier_signal -1",
    "s_barrier_signal_isfirst -1",
    "s_barrier_wait 0xffff",
)
_CLUSTER_BARRIER = ("s_barrier_signal -3", "s_barrier_wait 0xfffd")

# An access goes through these stages. After the last, it is forgotten as the wave leaves the barrier.
_IN_FLIGHT, _FINISHED, _SIGNALLED = range(3)


class _Progress(NamedTuple):
    stage: int
    age: int  # In `queue`, while in flight. Within a block, it is less that queue's clock.
    issuer: int
    queue: Queue
    crossed: int | None = None  # The address of the first barrier that it was in flight at.


_Unordered = dict[Access, _Progress]


def _common(first: _Unordered, second: _Unordered) -> _Unordered:
    """Branches on the inputs often go together, so a race is reported only if it is there on both paths."""
    return {
        access: max(progress, second[access], key=lambda either: either[:2])
        for access, progress in first.items()
        if access in second
    }


def _has_other_barriers(instruction: Instruction) -> bool:
    return "barrier" in instruction.opcode and instruction.text not in _WORKGROUP_BARRIER + _CLUSTER_BARRIER


class RaceChecker:
    def __init__(
        self,
        program: Program,
        modes: Sequence[int],
        steps: dict[range, list[Step]],
        waves: int,
        dynamic_lds: int | None,
    ) -> None:
        self.program, self.modes, self.steps, self.waves = program, modes, steps, waves
        static = program.kernel.descriptor.lds_bytes
        self.lds_bytes = static + dynamic_lds if dynamic_lds is not None else static or program.chip.lds_bytes
        # Named barriers, and those held in LDS, order accesses in ways that this analysis cannot see.
        self.sees_all_order = not any(_has_other_barriers(program.instructions[i]) for i in program.reached)
        self.findings: dict[object, Finding] = {}
        self.crossed: dict[object, int | None] = {}  # For findings about a write by the wave itself.
        self.accesses: dict[int, set[Access]] = {}
        self.partly_known: set[int] = set()
        self.unordered: _Unordered = {}
        self.clocks: dict[Queue, int] = {}

    def check(self, values: Values) -> "RaceChecker":
        explore(self.program, Walker[_Unordered](tuple(range(self.waves)), values, {}), self._run, _common)
        return self

    def footprints(self) -> dict[int, set[Access]]:
        """Of the instructions whose addresses were always known."""
        return {index: found for index, found in self.accesses.items() if index not in self.partly_known}

    def _run(self, block: range, walker: Walker[_Unordered]) -> _Unordered:
        program, values = self.program, walker.values
        self.unordered, self.clocks = dict(walker.facts), dict.fromkeys(QUEUES[program.chip.name], 0)
        for clobbered, index, evaluated in self.steps[block]:
            values.forget(clobbered)
            if index < 0:
                break
            effects, mode = program.effects[index], self.modes[index]
            if evaluated:
                values.run(effects)
            for counter, left in effects.waits:
                self._wait(counter, left)
            if (
                effects.kind & (kinds.ARRIVES | kinds.DEPARTS)
                and effects.instruction.text in _WORKGROUP_BARRIER
            ):
                self._barrier(effects.kind, program.instructions[index].address)
            if effects.kind & (kinds.MEMORY | kinds.TENSOR):
                queues = queues_of(program.chip.name, effects.kind, 0)
                for queue in queues:
                    self.clocks[queue] += 1
                if effects.kind & kinds.ACCESSES_LDS:
                    accesses, is_all = accesses_of(effects, values, self.waves, program.chip.lds_bytes)
                    self.accesses.setdefault(index, set()).update(accesses)
                    if not is_all:
                        self.partly_known.add(index)
                    for access in () if mode & SKIPPING else accesses:
                        self._access(index, access, queues[0], walker.waves)
        return {access: p._replace(age=p.age + self.clocks[p.queue]) for access, p in self.unordered.items()}

    def _wait(self, counter: str, left: int) -> None:
        for access, progress in self.unordered.items():
            stage, age, _, queue, _ = progress
            if (
                stage == _IN_FLIGHT
                and queue.counter == counter
                and is_finished(queue, age + self.clocks[queue], left)
            ):
                self.unordered[access] = progress._replace(stage=_FINISHED, crossed=None)

    def _barrier(self, kind: int, address: int) -> None:
        if kind & kinds.ARRIVES:
            self.unordered = {
                access: progress._replace(crossed=progress.crossed or address)
                if progress.stage == _IN_FLIGHT
                else progress._replace(stage=_SIGNALLED)
                for access, progress in self.unordered.items()
            }
        if kind & kinds.DEPARTS:
            self.unordered = {access: p for access, p in self.unordered.items() if p.stage != _SIGNALLED}

    def _access(self, index: int, access: Access, queue: Queue, waves: tuple[int, ...]) -> None:
        instruction, start, end = self.program.instructions[index], access.start, access.end
        if end > self.lds_bytes and len(waves) == self.waves and LDS_SIZE not in self.findings:
            message = f"it reaches byte {end - 1} of LDS, and the kernel has {self.lds_bytes}"
            fix = "raise .amdhsa_group_segment_fixed_size, or state the LDS that the launch adds"
            self.findings[LDS_SIZE] = Finding(LDS_SIZE, None, instruction, message, fix)
        if not self.sees_all_order:
            return
        for earlier in [
            a for a in self.unordered if a.writes != access.writes and a.start < end and start < a.end
        ]:
            progress = self.unordered[earlier]
            overtakes = progress.stage == _IN_FLIGHT and progress.queue is not queue
            if found := overlap(earlier, access, waves, overtakes):
                self._report(index, earlier, progress, found)
                break
        self.unordered[access] = _Progress(_IN_FLIGHT, -self.clocks[queue], index, queue)

    def _report(self, index: int, earlier: Access, progress: _Progress, found: Overlap) -> None:
        """Also forgets the earlier reads, or writes, since the same fix is likely to mend them."""
        first, second = ("write", "read") if earlier.writes else ("read", "write")
        message = f"wave {found.second_wave} may {second} LDS byte {found.address}"
        message += f" before wave {found.first_wave}'s {first} of it"
        queue = progress.queue
        wait = f"`{wait_text(queue.counter, min(progress.age + self.clocks[queue], queue.capacity - 1))}`"
        if progress.stage != _IN_FLIGHT:
            rule, fix = _RACE, "put a barrier between them"
        elif progress.crossed:
            rule, fix = (
                _UNFINISHED,
                f"wait on {queue.counter} for the first before the barrier between them",
            )
        elif found.first_wave == found.second_wave:
            rule, fix = _UNFINISHED, f"insert {wait} before the second"
        else:
            rule, fix = _RACE, f"insert {wait} and a barrier before the second"
        instructions = self.program.instructions
        finding = Finding(rule, instructions[progress.issuer], instructions[index], message, fix)
        if self.findings.setdefault(index, finding) is finding and earlier.writes and not earlier.by_copy:
            self.crossed[index] = progress.crossed
        self.unordered = {a: p for a, p in self.unordered.items() if a.writes != earlier.writes}
