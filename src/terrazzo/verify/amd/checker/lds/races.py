"""Reports a read and a write of the same LDS bytes that no wait and barrier put in order."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from terrazzo.verify.amd.checker import kinds, ranking
from terrazzo.verify.amd.checker.counters import Queue, is_finished, queues_of
from terrazzo.verify.amd.checker.declarations import LDS_SIZE
from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.findings import RANKS, Doubt, Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.lds.accesses import Access, Overlap, accesses_of, address_registers, overlap
from terrazzo.verify.amd.checker.lds.exploration import Step, Walker, explore
from terrazzo.verify.amd.checker.lds.values import Values
from terrazzo.verify.amd.checker.modes import SKIPPING
from terrazzo.verify.amd.checker.registers import numbers_in
from terrazzo.verify.amd.isa.instructions import Constant, Instruction, wait_text

__all__ = ["Issue", "Memo", "RaceChecker", "Unordered"]

_REMEMBERED = 512  # Of each stage. Forgetting the oldest can only hide a race.


class Issue(NamedTuple):
    at: int  # The instruction's index.
    queue: Queue
    clock: int
    crossed: int | None = None  # The address of the first barrier that it was in flight at.


class _Stamp(NamedTuple):
    cycle: int  # At which an access issued.
    reported: int = len(RANKS)  # The place in RANKS of the likeliest finding whose fix would order it too.


_Stage = dict[Access, Issue]


@dataclass
class Unordered:
    """The unordered LDS accesses. Each is in flight, then retired, then signalled, until a barrier ends."""

    in_flight: _Stage = field(default_factory=dict)
    finished: _Stage = field(default_factory=dict)
    signalled: _Stage = field(default_factory=dict)
    clocks: dict[Queue, int] = field(default_factory=dict)
    cycle: int = 0
    stamps: dict[Access, _Stamp] = field(default_factory=dict)

    def copy(self) -> "Unordered":
        in_flight, finished, signalled = map(dict, self._stages())
        return Unordered(in_flight, finished, signalled, dict(self.clocks), self.cycle, dict(self.stamps))

    def common(self, other: "Unordered") -> "Unordered":
        """The accesses that both states have, each at the later of its two stages.

        Branches on the inputs often go together, so a race counts only if it is there on both paths.
        """
        if other.cycle < self.cycle:  # Cycles go on from the quicker path.
            return other.common(self)
        both = Unordered(clocks=other.clocks | self.clocks, cycle=self.cycle, stamps=self.stamps)
        for access, issue in self.in_flight.items():
            if theirs := other.in_flight.get(access):
                clock = both.clocks[issue.queue] - max(self.age(issue), other.age(theirs))
                both.in_flight[access] = issue if clock == issue.clock else issue._replace(clock=clock)
        for first, second in ((self, other), (other, self)):
            both.finished |= _among(first.finished, second.in_flight, second.finished)
            both.signalled |= _among(first.signalled, *second._stages())
        return both

    def age(self, issue: Issue) -> int:
        return self.clocks[issue.queue] - issue.clock

    def count(self, queue: Queue) -> None:
        self.clocks[queue] = self.clocks.get(queue, 0) + 1

    def add(self, access: Access, index: int, queue: Queue) -> None:
        for stage in self._stages():
            stage.pop(access, None)
        _remember(self.in_flight, access, Issue(index, queue, self.clocks[queue]))
        self.stamps[access] = _Stamp(self.cycle)
        if len(self.stamps) > 2 * sum(map(len, self._stages())):
            self.stamps = {each: self.stamps[each] for stage in self._stages() for each in stage}

    def wait(self, counter: str, left: int) -> None:
        for access, issue in list(self.in_flight.items()):
            if issue.queue.counter == counter and is_finished(issue.queue, self.age(issue), left):
                _remember(self.finished, access, self.in_flight.pop(access))

    def arrive(self, barrier: int) -> None:
        self.signalled, self.finished = self.signalled | self.finished, {}
        for access, issue in self.in_flight.items():
            if issue.crossed is None:
                self.in_flight[access] = issue._replace(crossed=barrier)

    def depart(self) -> None:
        self.signalled = {}

    def opposing(self, access: Access) -> Iterator[tuple[Access, Issue, bool]]:
        """Yields the writes that may overlap a read, or the reverse, and whether each is in flight."""
        _, start, end, writes, _ = access
        for stage in self._stages():
            for other in [a for a in stage if a.writes is not writes and a.start < end and start < a.end]:
                yield other, stage[other], stage is self.in_flight

    def forget(self, writes: bool, rank: str = "high") -> None:
        """Keeps the writes, or the reads, out of further findings, unless those rank above `rank`."""
        place = RANKS.index(rank)
        for stage in self._stages():
            for access in [access for access in stage if access.writes == writes]:
                if not place:
                    del stage[access]
                elif place < self.stamps[access].reported:
                    self.stamps[access] = self.stamps[access]._replace(reported=place)

    def _stages(self) -> tuple[_Stage, _Stage, _Stage]:
        return self.in_flight, self.finished, self.signalled


def _remember(stage: _Stage, access: Access, issue: Issue) -> None:
    stage[access] = issue
    if len(stage) > _REMEMBERED:
        del stage[next(iter(stage))]


def _among(stage: _Stage, *others: _Stage) -> _Stage:
    shared = set[Access]().union(*(stage.keys() & other.keys() for other in others))
    return {access: issue for access, issue in stage.items() if access in shared}


Answer = TypeVar("Answer")


class Memo(Generic[Answer]):
    """Caches a function of an instruction and of the values of the registers that `inputs_of` names."""

    def __init__(
        self, compute: Callable[[Effects, Values], Answer], inputs_of: Callable[[Effects], int]
    ) -> None:
        self._compute, self._inputs_of = compute, inputs_of
        self._numbers: dict[Effects, tuple[int, ...]] = {}
        self._answers: dict[tuple[object, ...], tuple[Answer, object]] = {}

    def __call__(self, effects: Effects, values: Values) -> Answer:
        if (numbers := self._numbers.get(effects)) is None:
            numbers = self._numbers[effects] = tuple(numbers_in(self._inputs_of(effects)))
        inputs = list(map(values.known.get, numbers))
        # Integers are not negative. An array is known by its identity, so the entry keeps it alive.
        key = (effects, *[value if type(value) is int else -id(value) for value in inputs])
        if (entry := self._answers.get(key)) is None:
            entry = self._answers[key] = self._compute(effects, values), inputs
        return entry[0]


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
        times = ranking.issue_times(program)
        start = unordered.cycle - times[block.start]
        for clobbered, index, evaluated in self.steps[block]:
            unordered.cycle = start + times[block.stop if index < 0 else index]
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
        # A wave's own read is served long before the data of a copy that it starts later comes back. But a
        # tensor copy's one known byte stands for a tile, of which other waves may read the rest.
        is_late = access.writes and not self.program.effects[index].kind & kinds.TENSOR
        races = []
        for earlier, issue, in_flight in self.unordered.opposing(access):
            overtakes = in_flight and issue.queue is not queue and (earlier.by_copy or not is_late)
            if found := overlap(earlier, access, waves, same_wave=overtakes):
                race = self._finding(index, access, earlier, issue, in_flight, found)
                if RANKS.index(race.rank) < self.unordered.stamps[earlier].reported:
                    races.append((race, earlier, issue))
        if races:
            race, earlier, issue = min(races, key=lambda entry: entry[0].urgency)
            if not self.sees_all_order:
                reason = "only a named barrier, or one in LDS, could order this after an earlier access"
                self.doubts = self.doubts or [Doubt(self.program.instructions[index], reason)]
            elif index not in self.findings or race.urgency[0] < self.findings[index].urgency[0]:
                self.findings[index] = race
                self.crossed[index] = issue.crossed if earlier.writes and not earlier.by_copy else None
            self.unordered.forget(earlier.writes, race.rank)  # The same fix is likely to mend the others.
        self.unordered.add(access, index, queue)

    def _finding(
        self, index: int, access: Access, earlier: Access, issue: Issue, in_flight: bool, found: Overlap
    ) -> Finding:
        first, second = ("write", "read") if earlier.writes else ("read", "write")
        message = f"wave {found.second_wave} may {second} LDS byte {found.address}"
        message += f" before wave {found.first_wave}'s {first} of it"
        counter, chip, effects = issue.queue.counter, self.program.chip.name, self.program.effects
        wait = f"`{wait_text(counter, min(self.unordered.age(issue), issue.queue.capacity - 1))}`"
        window, drift = ranking.result_window(effects[issue.at], chip), ranking.drift_window(chip)
        if issue.crossed is not None:
            rule, fix = _UNFINISHED, f"wait on {counter} for the first before the barrier between them"
        elif not in_flight:
            rule, fix, window = _RACE, "put a barrier between them", drift
        elif found.first_wave == found.second_wave:
            rule, fix = _UNFINISHED, f"insert {wait} before the second"
        else:
            rule, fix = _RACE, f"insert {wait} and a barrier before the second"
            window = drift.less(-window.typical)
        if access.by_copy and access.writes:
            window = window.less(ranking.cost(effects[index], chip).latency)
        issued = self.unordered.stamps[earlier].cycle + ranking.cost(effects[issue.at], chip).issue
        cycles = self.unordered.cycle - issued
        pair = self.program.instructions[issue.at], self.program.instructions[index]
        waited = counter if in_flight or issue.crossed is not None else None
        return Finding(rule, *pair, message, fix, window.rank(cycles), cycles, window, waited)
