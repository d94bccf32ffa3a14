"""gfx11's faults in forwarding a result to the next instructions, which `s_waitcnt_depctr` works around.

Each rule is a small automaton that starts at one instruction and runs along every path from it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from terrazzo.verify.amd.checker import kinds as k
from terrazzo.verify.amd.checker import ranking
from terrazzo.verify.amd.checker.effects import Effects
from terrazzo.verify.amd.checker.findings import Finding, Rule
from terrazzo.verify.amd.checker.flow import Program
from terrazzo.verify.amd.checker.registers import EXEC, M0, SGPRS, VCC, VGPRS, names_of

_LLVM = "LLVM, GCNHazardRecognizer::"
_TRANSCENDENTAL = Rule("transcendental-in-flight", _LLVM + "fixVALUTransUseHazard")
_PARTIAL = Rule("partial-forwarding", _LLVM + "fixVALUPartialForwardingHazard")
_MASK = Rule("mask-overwritten", _LLVM + "fixVALUMaskWriteHazard")
_WIDE_MAD = Rule("wide-mad-overlap", "LLVM, AMDGPU.td: FeatureMADIntraFwdBug")
_WIDE_MADS = ("v_mad_u64_u32", "v_mad_i64_i32")
_READS_MASK = ("v_cndmask", "v_add_co_ci", "v_sub_co_ci", "v_subrev_co_ci")


class _State(NamedTuple):
    registers: int  # That the first instruction wrote, or read as a mask.
    counter: str = "va_vdst"  # A wait for this to empty ends the hazard. "" until there is a write to await.
    stage: int = 0
    valus: int = 0
    others: int = 0  # That a later instruction wrote.


# Gives the next states, and the registers that the instruction may misread.
_Step = Callable[[_State, Effects], tuple[list[_State], int]]


def _after_transcendental(state: _State, effects: Effects) -> tuple[list[_State], int]:
    """Its result is safe after six VALU instructions, or two transcendentals, which `stage` counts."""
    if not effects.kind & k.VALU:
        return [state], 0
    valus, stage = state.valus + 1, state.stage + bool(effects.kind & k.TRANSCENDENTAL)
    later = state._replace(valus=valus, stage=stage)
    return [later] if valus < 6 and stage < 2 else [], state.registers & effects.named


def _across_exec_write(state: _State, effects: Effects) -> tuple[list[_State], int]:
    """The stages: the SALU writes EXEC; the VALU writes another VGPR; the VALU reads both VGPRs."""
    if not effects.kind & k.VALU:
        return [state._replace(stage=1) if effects.writes & EXEC and not state.stage else state], 0
    is_misread = effects.named & state.registers and effects.named & state.others
    kept = state._replace(registers=state.registers & ~effects.writes, others=state.others & ~effects.writes)
    later = [kept._replace(valus=state.valus + 1)] if state.valus < (4 if state.stage == 2 else 2) else []
    if state.stage == 1:
        later.append(kept._replace(stage=2, valus=0, others=effects.writes & VGPRS))
    return later, effects.named & (state.registers | state.others) if is_misread else 0


def _after_mask_read(state: _State, effects: Effects) -> tuple[list[_State], int]:
    """The stages: an ALU overwrites the mask; an ALU reads it. The SALU does wait for the VALU."""
    is_scalar, written = effects.kind & k.SALU, effects.writes & state.registers
    kept = state._replace(registers=state.registers & ~written)
    if state.counter:
        is_exposed = effects.kind & k.VALU or (is_scalar and state.counter == "sa_sdst")
        misread = effects.reads & state.registers
        return [] if misread else [kept], misread if is_exposed else 0
    if written and effects.kind & (k.SALU | k.VALU):
        return [
            kept,
            _State(written, "sa_sdst" if is_scalar else "va_vcc" if written & VCC else "va_sdst"),
        ], 0
    return [kept], 0


def _mask_of(effects: Effects) -> int:
    opcode = effects.instruction.opcode
    mask = VCC if effects.kind & k.DIV_FMAS else effects.operands[-1] if opcode.startswith(_READS_MASK) else 0
    return mask & SGPRS & ~(EXEC | M0)


def _follow(program: Program, rule: Rule, step: _Step, first: int, start: _State) -> Iterator[Finding]:
    work, seen = [(index, start) for index in program.successors[first]], set()
    while work:
        index, state = place = work.pop()
        effects = program.effects[index]
        # A memory instruction waits for all VALU results by itself.
        is_over = (state.counter, 0) in effects.waits or (
            state.counter == "va_vdst" and effects.kind & k.MEMORY
        )
        if place in seen or is_over or not state.registers:
            continue
        seen.add(place)
        states, misread = step(state, effects)
        if misread:
            message = f"{names_of(misread)} may be read before it is written"
            finding = program.missing_wait(rule, first, index, message, state.counter, 0)
            window = ranking.alu_window(program.effects[first], program.chip.name)
            yield ranking.ranked(program, finding, first, index, window)
        else:
            work += ((successor, each) for successor in program.successors[index] for each in states)


def check_forwarding(program: Program) -> Iterator[Finding]:
    chip, is_wave64 = program.chip, program.kernel.descriptor.wave_size == 64
    for index in program.reached if chip.generation == 11 else ():
        effects, instruction = program.effects[index], program.instructions[index]
        result = _State(effects.writes & VGPRS)
        if chip.misforwards_slow_results and effects.kind & k.TRANSCENDENTAL:
            yield from _follow(program, _TRANSCENDENTAL, _after_transcendental, index, result)
        is_wide_mad = chip.misforwards_slow_results and instruction.opcode in _WIDE_MADS
        # LLVM does overlap the result with a word of the addend that nothing depends on.
        if is_wide_mad and (shared := result.registers & (effects.operands[2] | effects.operands[3])):
            message = f"{names_of(shared)} is both a factor and the result"
            yield Finding(_WIDE_MAD, None, instruction, message, "put the result elsewhere", rank="medium")
        if is_wave64 and effects.kind & k.VALU:
            yield from _follow(program, _PARTIAL, _across_exec_write, index, result)
            yield from _follow(program, _MASK, _after_mask_read, index, _State(_mask_of(effects), ""))
