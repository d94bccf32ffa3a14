"""gfx1201's rule for scalar registers: once the VALU has read a pair, later writes to it need a wait."""

from collections.abc import Iterator
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.findings import Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.registers import EXEC, M0, SGPRS, VCC, names_of
from terrazzo.verify.amd.isa.waits import wait_text

__all__ = ["check_scalar_forwarding"]

_RULE = Rule("sgpr-write-in-flight", "RDNA4 ISA, 5.7; LLVM, AMDGPUWaitSGPRHazards")
_AFFECTED = SGPRS & ~(EXEC | M0)
_EVEN = SGPRS // 3


class _State(NamedTuple):
    watched: int  # The pairs that the VALU has read.
    writes: dict[tuple[str, int], int]  # By counter and registers: the index of the write in flight.


def check_scalar_forwarding(program: Program) -> Iterator[Finding]:
    if program.chip.name != "gfx1201":
        return
    findings: dict[range, list[Finding]] = {}

    def run(block: range, state: _State) -> _State:
        findings[block] = []
        for index in block:
            state = _step(program, index, state, findings[block])
        return state

    program.solve(_State(0, {}), run, lambda a, b: _State(a.watched | b.watched, b.writes | a.writes))
    for found in findings.values():
        yield from found


def _step(program: Program, index: int, state: _State, findings: list[Finding]) -> _State:
    effects, (watched, writes) = program.effects[index], state
    if effects.kind & (kinds.SMEM | kinds.BUFFER):
        return _State(watched, {})
    if not effects.kind & (kinds.SALU | kinds.VALU):
        return state
    scalar, reads = effects.kind & kinds.SALU, effects.reads & _AFFECTED
    waited = {counter for counter, left in effects.waits if left == 0}
    if scalar:  # The SALU waits for the VALU by itself.
        waited |= {counter for counter, of in (("va_vcc", VCC), ("va_sdst", ~VCC)) if reads & watched & of}
    for (counter, registers), first in writes.items():
        if registers & reads and counter not in waited:
            waited.add(counter)
            message = (
                f"{names_of(registers & reads)} may not be written yet, as the VALU has read its pair before"
            )
            fix = f"insert `{wait_text(counter, 0)}` before the second"
            findings.append(
                Finding(_RULE, program.instructions[first], program.instructions[index], message, fix)
            )
    if not scalar:
        watched |= ((reads | reads >> 1) & _EVEN) * 3
    written = effects.writes & watched
    writes = {
        key: first for key, first in writes.items() if key[0] not in waited and not key[1] & written & VCC
    }
    for counter, registers in (("va_vcc", written & VCC), ("va_sdst", written & ~VCC)):
        if registers:
            writes["sa_sdst" if scalar else counter, registers] = index
    return _State(watched, writes)
