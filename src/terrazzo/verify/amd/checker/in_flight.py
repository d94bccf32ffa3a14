"""Finds missing waits: tracks the outstanding operations on every path, and the uses that need them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds, ranking
from terrazzo.verify.amd.checker.counters import (
    HOLDS,
    QUEUES,
    Hold,
    Queue,
    is_finished,
    queues_aged_by,
    queues_of,
)
from terrazzo.verify.amd.checker.effects import Effects, union
from terrazzo.verify.amd.checker.findings import Doubt, Finding, Rule, Window
from terrazzo.verify.amd.checker.flow import CALLS, Program
from terrazzo.verify.amd.checker.modes import reach_of_index
from terrazzo.verify.amd.checker.registers import EXEC, M0, SGPRS, VCC, both_halves, names_of

__all__ = ["check_in_flight", "check_scalar_forwarding", "check_tensor_queue", "is_finished", "queues_of"]


class _Group(NamedTuple):
    """Operations with the same hold, in the same queues. The first queue is the one to wait on."""

    hold: Hold
    queues: tuple[Queue, ...]


# By the registers held: the operation's index, and its age in each queue (how many were issued after it).
_Held = dict[int, tuple[int, tuple[int, ...]]]
_State = dict[_Group, _Held]

_WINDOWS: dict[str, Callable[[Effects, str], Window]] = {
    "va_vdst": ranking.alu_window,
    "vm_vsrc": ranking.source_window,
}


class _Conflict(NamedTuple):
    group: _Group
    first: int
    second: int
    registers: int
    age: int
    left: int  # By the weakest wait that is enough.


def check_in_flight(program: Program, modes: Sequence[int]) -> Iterable[Finding | Doubt]:
    reports: dict[range, list[_Conflict | Doubt]] = {}

    def run(block: range, state: _State) -> _State:
        wave = _Wave(program, state)
        for index in block:
            wave.run(index, modes[index])
        reports[block] = wave.reports
        return wave.state()

    program.solve(_State(), run, _join)
    found = chain.from_iterable(reports.values())
    return (report if isinstance(report, Doubt) else _finding(program, report) for report in found)


def _finding(program: Program, conflict: _Conflict) -> Finding:
    (hold, (queue, *_)), first, second, registers, age, left = conflict
    message, chip = hold.message.format(registers=names_of(registers)), program.chip.name
    finding = program.missing_wait(hold.rule, first, second, message, queue.counter, left)
    if queue.counter == "xcnt":
        return finding.lowered("low", "it takes a page fault")
    if age >= queue.capacity:
        return finding.lowered("low", f"more have issued since than {queue.counter} can count")
    window = _WINDOWS.get(queue.counter, ranking.result_window)(program.effects[first], chip)
    if not (later := program.effects[second]).reads & registers:
        window = window.less(ranking.cost(later, chip).latency)  # It only writes them, and that much later.
    return ranking.ranked(program, finding, first, second, window, queue)


@functools.cache
def _groups(queues: tuple[Queue, ...]) -> tuple[_Group, ...]:
    return tuple(
        _Group(hold, (queue, *(later for later in queues if later.counter in hold.implied_by)))
        for hold in HOLDS
        for queue in queues
        if queue.counter in hold.counters
    )


def _join(first: _State, second: _State) -> _State:
    joined = dict(first)
    for group, held in second.items():
        joined[group] = merged = dict(first.get(group, ()))
        for registers, (index, ages) in held.items():
            old_index, old_ages = merged.get(registers, (index, ages))
            merged[registers] = index if ages[0] < old_ages[0] else old_index, tuple(map(min, ages, old_ages))
    return joined


@dataclass(slots=True)
class _Pending:
    """A group's outstanding operations within a block, each with the queues' clocks at its issue."""

    held: _Held = field(default_factory=dict)
    registers: int = 0


class _Wave:
    def __init__(self, program: Program, state: _State) -> None:
        self.program, self.chip = program, program.chip.name
        self.reports: list[_Conflict | Doubt] = []
        self.clocks = dict.fromkeys(QUEUES[self.chip], 0)
        self.pending = {
            group: _Pending(
                {r: (i, tuple(-age for age in ages)) for r, (i, ages) in held.items()}, union(held)
            )
            for group, held in state.items()
        }

    def state(self) -> _State:
        return {group: held for group in self.pending if (held := self._unfinished(group, -1))}

    def run(self, index: int, mode: int) -> None:
        effects = self.program.effects[index]
        for counter, left in effects.waits:
            self._wait(counter, left)
        indexed = reach_of_index(effects, mode)
        for group, pending in tuple(self.pending.items()):
            queue = group.queues[0]
            if effects.kind & queue.drained_by or mode & queue.mode != queue.mode:
                del self.pending[group]
            elif broken := pending.registers & group.hold.broken_by(effects):
                self._conflict(index, group, broken)
            elif group.hold.ordered_before and not effects.kind & queue.members:
                if needed := pending.registers & group.hold.ordered_before(effects):
                    self._finish(group, needed)
            elif indexed and (loading := union(self._unfinished(group, indexed)) & indexed):
                reason = f"its register is chosen at run time, while {names_of(loading)} may be in flight"
                self.reports.append(Doubt(self.program.instructions[index], reason))
        if queues_of(self.chip, effects.kind, mode):
            self._issue(index, effects, mode)

    def _issue(self, index: int, effects: Effects, mode: int) -> None:
        # The hardware counts a scaled WMMA's prefix as an instruction of its own (LLVM PR 196353).
        count = 2 if effects.kind & kinds.WMMA and "_scale" in effects.instruction.opcode else 1
        for queue in queues_aged_by(self.chip, effects.kind, mode):
            self.clocks[queue] += count
        for group in _groups(queues_of(self.chip, effects.kind, mode)):
            if registers := group.hold.takes(effects):
                if (
                    self.program.chip.generation == 11
                ):  # A 16-bit load disturbs the other half (LLVM PR 157795).
                    registers = both_halves(registers)
                pending = self.pending.get(group) or self.pending.setdefault(group, _Pending())
                pending.held[registers] = index, tuple(map(self.clocks.__getitem__, group.queues))
                pending.registers |= registers

    def _unfinished(self, group: _Group, among: int) -> _Held:
        """The group's outstanding operations that hold any register of `among`, with their ages."""
        found = {}
        for registers, (index, issued) in self.pending[group].held.items():
            if registers & among:
                ages = tuple(
                    min(self.clocks[q] - at, q.capacity) for q, at in zip(group.queues, issued, strict=True)
                )
                if not any(map(is_finished, group.queues, ages)):
                    found[registers] = index, ages
        return found

    def _finish(self, group: _Group, registers: int) -> None:
        """Retires the operations that hold `registers`, and all older ones in their queue."""
        queue, held = group.queues[0], self.pending[group].held
        newest = max(issued[0] for taken, (_, issued) in held.items() if taken & registers)
        self._wait(queue, self.clocks[queue] - newest)

    def _wait(self, on: str | Queue, left: int) -> None:
        """Applies a wait that leaves `left` operations in one queue, or in each queue of a counter."""
        for group, pending in self.pending.items():
            for at, queue in enumerate(group.queues):
                if on in (queue, queue.counter) and pending.held:
                    clock = self.clocks[queue]
                    pending.held = {
                        registers: operation
                        for registers, operation in pending.held.items()
                        if not is_finished(queue, clock - operation[1][at], left)
                    }
                    pending.registers = union(pending.held)

    def _conflict(self, index: int, group: _Group, broken: int) -> None:
        """Reports the newest operation that holds `broken`, and continues as if it had been waited for."""
        hold, queue = group.hold, group.queues[0]
        in_the_way = self._unfinished(group, broken)
        if not in_the_way:
            return
        registers, (first, ages) = min(in_the_way.items(), key=lambda entry: entry[1][1][0])
        left = min(ages[0], queue.capacity - 1) if queue.ordered else 0
        self._wait(queue.counter, left)
        if not self.program.effects[index].kind & hold.waited_by:
            self.reports.append(_Conflict(group, first, index, registers & broken, ages[0], left))


_FULL = Rule("tensor-queue-full", "LLVM, GCNHazardRecognizer::fixTDM")
_MAX_COPIES = 10  # In flight when another is issued.


def check_tensor_queue(program: Program) -> Iterable[Finding]:
    """gfx1250's rule for tensor DMA: the code must keep its queue from filling."""
    findings: dict[int, Finding] = {}

    def run(block: range, state: tuple[int, int]) -> tuple[int, int]:
        count, latest = state
        for index in block:
            effects = program.effects[index]
            count = min([count, *(left for counter, left in effects.waits if counter == "tensorcnt")])
            if effects.kind & kinds.TENSOR:
                if count > _MAX_COPIES:
                    message = f"more than {_MAX_COPIES} tensor copies may be in flight when another is issued"
                    finding = program.missing_wait(_FULL, latest, index, message, "tensorcnt", _MAX_COPIES)
                    findings[index] = replace(finding, rank="medium")
                count, latest = min(count, _MAX_COPIES) + 1, index
        return count, latest

    if program.chip.has_tensor_dma:
        program.solve((0, 0), run, max)
    return findings.values()


_SGPR_WRITE = Rule("sgpr-write-in-flight", "RDNA4 ISA, 5.7; LLVM, AMDGPUWaitSGPRHazards")
_AFFECTED = SGPRS & ~(EXEC | M0)
_EVEN = SGPRS // 3


class _ScalarWrites(NamedTuple):
    watched: int  # The pairs that the VALU has read.
    writes: dict[tuple[str, int], int]  # By counter and registers: the index of the write in flight.


def check_scalar_forwarding(program: Program) -> Iterable[Finding]:
    """RDNA 4's rule for scalar registers: once the VALU has read a pair, later writes to it need a wait."""
    findings: dict[range, list[Finding]] = {}

    def run(block: range, state: _ScalarWrites) -> _ScalarWrites:
        findings[block] = []
        for index in block:
            state = _forward(program, index, state, findings[block])
        return state

    def join(a: _ScalarWrites, b: _ScalarWrites) -> _ScalarWrites:
        return _ScalarWrites(a.watched | b.watched, b.writes | a.writes)

    if program.chip.misforwards_scalars:
        program.solve(_ScalarWrites(0, {}), run, join)
    return chain.from_iterable(findings.values())


def _forward(program: Program, index: int, state: _ScalarWrites, findings: list[Finding]) -> _ScalarWrites:
    effects, (watched, writes) = program.effects[index], state
    if effects.kind & (kinds.SMEM | kinds.BUFFER):
        return _ScalarWrites(watched, {})
    if not effects.kind & (kinds.SALU | kinds.VALU):
        return state
    scalar, reads = effects.kind & kinds.SALU, effects.reads & _AFFECTED
    waited = {counter for counter, left in effects.waits if left == 0}
    if scalar:  # The SALU waits for the VALU whichever register it reads: see Mesa's parse_depctr_wait.
        waited |= {counter for counter, of in (("va_vcc", VCC), ("va_sdst", ~VCC)) if reads & of}
    for (counter, registers), first in writes.items():
        if registers & reads and counter not in waited:
            waited.add(counter)
            names = names_of(registers & reads)
            message = f"{names} may not be written yet, as the VALU has read its pair before"
            finding = program.missing_wait(_SGPR_WRITE, first, index, message, counter, 0)
            window = ranking.alu_window(program.effects[first], program.chip.name)
            findings.append(ranking.ranked(program, finding, first, index, window))
    if not scalar:
        watched |= ((reads | reads >> 1) & _EVEN) * 3
    is_call = effects.instruction.opcode.startswith(CALLS)  # LLVM never waits for a return address.
    written = 0 if is_call else effects.writes & watched
    writes = {
        key: first for key, first in writes.items() if key[0] not in waited and not key[1] & written & VCC
    }
    for counter, registers in (("va_vcc", written & VCC), ("va_sdst", written & ~VCC)):
        if registers:
            writes["sa_sdst" if scalar else counter, registers] = index
    return _ScalarWrites(watched, writes)
