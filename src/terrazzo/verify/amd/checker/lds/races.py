"""Reports a read and a write of the same LDS bytes that no wait and barrier put in order."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.counters import Queue
from terrazzo.verify.amd.checker.declarations import LDS_SIZE
from terrazzo.verify.amd.checker.findings import Doubt, Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.in_flight import queues_of
from terrazzo.verify.amd.checker.lds.accesses import Access, Overlap, accesses_of, address_registers, overlap
from terrazzo.verify.amd.checker.lds.exploration import Walker, explore
from terrazzo.verify.amd.checker.lds.memo import Memo
from terrazzo.verify.amd.checker.lds.ordering import Issue, Unordered
from terrazzo.verify.amd.checker.lds.slicing import Step
from terrazzo.verify.amd.checker.lds.values import Values
from terrazzo.verify.amd.checker.modes import SKIPPING
from terrazzo.verify.amd.isa.instructions import Constant, Instruction
from terrazzo.verify.amd.isa.waits import wait_text

__all__ = ["RaceChecker"]

_RACE = Rule("lds-race", "LLVM, AMDGPUUsage: Memory Model, workgroup scope")
_UNFINISHED = Rule("lds-access-in-flight", "LLVM, AMDGPUUsage: Memory Model; SIInsertWaitcnts: LDS DMA")
_WORKGROUP_BARRIER, _CLUSTER_BARRIER = 0xFFFF, 0xFFFD


def _barrier_number(instruction: Instruction) -> int | None:
    if instruction.opcode == "s_barrier":
        return _WORKGROUP_BARRIER
    number = instruction.operands[0] if instruction.operands else None
    return int(number.value) & 0xFFFF if isinstance(number, Constant) else None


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
        barriers = (i for index in program.reached if "barrier" in (i := program.instructions[index]).opcode)
        self.sees_all_order = set(map(_barrier_number, barriers)) <= {_WORKGROUP_BARRIER, _CLUSTER_BARRIER}
        self.findings: dict[object, Finding] = {}
        self.crossed: dict[object, int | None] = {}  # For a finding about a `ds_write`: `Issue.crossed`.
        self.accesses = defaultdict[int, set[Access]](set)
        self.partly_known: set[int] = set()
        self.results_of = Memo(lambda effects, values: values.results_of(effects), lambda e: e.touches)
        self.accesses_of = Memo(
            partial(accesses_of, waves=waves, lds_bytes=program.chip.lds_bytes), address_registers
        )
        self.doubts: list[Doubt] = []
        self.unordered = Unordered()

    def check(self, values: Values) -> "RaceChecker":
        start = Walker(tuple(range(self.waves)), values, Unordered())
        if not explore(self.program, start, self._run, Unordered.common):
            reason = "the kernel has too many paths for all its LDS accesses to be compared"
            self.doubts.append(Doubt(self.program.instructions[0], reason))
        return self

    def footprints(self) -> dict[int, set[Access]]:
        """The LDS accesses of each instruction whose addresses were always known."""
        return {index: found for index, found in self.accesses.items() if index not in self.partly_known}

    def _run(self, block: range, walker: Walker[Unordered]) -> Unordered:
        program, values = self.program, walker.values
        self.unordered = unordered = walker.facts.copy()
        for clobbered, index, evaluated in self.steps[block]:
            if clobbered:
                values.forget(clobbered)
            if index < 0:
                break
            effects = program.effects[index]
            if evaluated:
                values.assign(self.results_of(effects, values))
            for counter, left in effects.waits:
                unordered.wait(counter, left)
            if effects.kind & (kinds.ARRIVES | kinds.DEPARTS):
                self._barrier(program.instructions[index], effects.kind)
            if effects.kind & (kinds.MEMORY | kinds.TENSOR):
                queues = queues_of(program.chip.name, effects.kind, 0)
                for queue in queues:
                    unordered.count(queue)
                if effects.kind & kinds.ACCESSES_LDS:
                    accesses, is_all = self.accesses_of(effects, values)
                    self.accesses[index].update(accesses)
                    if not is_all:
                        self.partly_known.add(index)
                    for access in () if self.modes[index] & SKIPPING else accesses:
                        self._access(index, access, queues[0], walker.waves)
        return unordered

    def _barrier(self, instruction: Instruction, kind: int) -> None:
        if _barrier_number(instruction) == _WORKGROUP_BARRIER:
            if kind & kinds.ARRIVES:
                self.unordered.arrive(instruction.address)
            if kind & kinds.DEPARTS:
                self.unordered.depart()

    def _access(self, index: int, access: Access, queue: Queue, waves: tuple[int, ...]) -> None:
        if access.end > self.lds_bytes and len(waves) == self.waves and LDS_SIZE not in self.findings:
            message = f"it reaches byte {access.end - 1} of LDS, and the kernel has {self.lds_bytes}"
            fix = "raise .amdhsa_group_segment_fixed_size, or state the LDS that the launch adds"
            self.findings[LDS_SIZE] = Finding(LDS_SIZE, None, self.program.instructions[index], message, fix)
        for earlier, issue, in_flight in self.unordered.opposing(access):
            if found := overlap(earlier, access, waves, same_wave=in_flight and issue.queue is not queue):
                if not self.sees_all_order:
                    reason = "only a named barrier, or one in LDS, could order this after an earlier access"
                    self.doubts = self.doubts or [Doubt(self.program.instructions[index], reason)]
                elif index not in self.findings:
                    self.findings[index] = self._finding(index, earlier, issue, in_flight, found)
                    self.crossed[index] = issue.crossed if earlier.writes and not earlier.by_copy else None
                self.unordered.forget(earlier.writes)  # The same fix is likely to mend the others.
                break
        self.unordered.add(access, index, queue)

    def _finding(self, index: int, earlier: Access, issue: Issue, in_flight: bool, found: Overlap) -> Finding:
        first, second = ("write", "read") if earlier.writes else ("read", "write")
        message = f"wave {found.second_wave} may {second} LDS byte {found.address}"
        message += f" before wave {found.first_wave}'s {first} of it"
        counter = issue.queue.counter
        wait = f"`{wait_text(counter, min(self.unordered.age(issue), issue.queue.capacity - 1))}`"
        if issue.crossed is not None:
            rule, fix = _UNFINISHED, f"wait on {counter} for the first before the barrier between them"
        elif not in_flight:
            rule, fix = _RACE, "put a barrier between them"
        elif found.first_wave == found.second_wave:
            rule, fix = _UNFINISHED, f"insert {wait} before the second"
        else:
            rule, fix = _RACE, f"insert {wait} and a barrier before the second"
        return Finding(
            rule, self.program.instructions[issue.at], self.program.instructions[index], message, fix
        )
