"""Finds the instructions of a kernel on which its branches and addresses depend. A trace runs no others.

This is a backward slice, by strong liveness. A set of registers is an integer, with a bit for each row of the
emulator's register file, and one more each for LDS and scratch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from terrazzo.verify.amd.emulator.native import interpreter, memory, ordering, state
from terrazzo.verify.amd.emulator.translation import Translation
from terrazzo.verify.amd.isa.costs import Unit, cost_of
from terrazzo.verify.amd.isa.instructions import EXEC, UNDECODED, Instruction, Register, destination_count
from terrazzo.verify.amd.timing.native import tracer
from terrazzo.verify.emulation.native import crosslane
from terrazzo.verify.emulation.native import memory as transfers
from terrazzo.verify.emulation.native.lanewise import Lanewise
from terrazzo.verify.emulation.steps import TEMPORARY_ROWS, WORDS

_MEMORY_BITS = {memory.locate_lds: 1 << 2048, memory.locate_scratch: 1 << 2049}
_EVERYTHING = (1 << 2050) - 1
_STEERING = (interpreter.jump, ordering.signal, ordering.wait_at, ordering.end)
_ACCESS_UNITS = (Unit.MEMORY, Unit.SCALAR_MEMORY)
_EXEC = 3 << EXEC


class Plans(NamedTuple):
    """What the tracer does with each instruction: for the path alone, and for the addresses too."""

    path: np.ndarray
    addresses: np.ndarray
    waves_talk: bool  # Whether a wave's trace may depend on what others put in LDS.


class _Effects(NamedTuple):
    unit: Unit
    reads: int
    address_reads: int
    writes: int
    scalar_kills: int
    vector_kills: int  # Overwritten in every active lane.
    steers: bool
    is_branch: bool
    crosses_lanes: bool


def _rows(first: int, count: int) -> int:
    return (1 << count) - 1 << first


def _named(program: Translation, instruction: Instruction) -> Iterator[tuple[int, bool, bool]]:
    """The rows of each register operand, whether it is a destination, and whether it is a store's data."""
    firsts = {"s": 0, "v": state.VECTOR_ROW, "a": state.VECTOR_ROW + program.kernel.descriptor.vgprs}
    for part in instruction.halves or (instruction,):
        written, opcode = destination_count(part), part.opcode
        stores = any(word in opcode for word in ("store", "write", "atomic")) and "lds" not in opcode
        data = 0 if opcode.startswith(("buffer", "s_")) or "addtid" in opcode else written + 1
        for index, operand in enumerate(part.operands):
            if isinstance(operand, Register):
                is_data = stores and (index == data or (opcode.startswith("ds_") and index > data))
                yield _rows(firsts[operand.file] + operand.first, operand.width), index < written, is_data


def _effects(program: Translation, index: int) -> _Effects:
    instruction, registers = program.listing[index], program.first_constant - TEMPORARY_ROWS
    reads = writes = kills = data = addresses = spaces = 0
    for bits, is_written, is_data in _named(program, instruction):
        writes |= bits * is_written
        reads |= bits * (is_data or not is_written)
        data, addresses = data | bits * is_data, addresses | bits * (not is_data and not is_written)
    # The steps also show what goes unnamed: SCC, VCC, EXEC, M0, and a destination that is read.
    words = program.steps[program.instructions[index, 0] : program.instructions[index + 1, 0]].tolist()
    steps = [interpreter.STEPS[code] for code, *_ in words]
    for step, (_, out, *sources) in zip(steps, words, strict=True):
        if isinstance(step, Lanewise):
            if out < registers:
                writes |= 1 << out
                if step.name == "copy" or (step.name == "select" and sources[0] == state.ACTIVE):
                    kills, sources = kills | 1 << out, sources[:2]
            for row, kind in zip(sources, step.operands, strict=False):
                reads |= _rows(row, WORDS[kind]) if row < registers else 0
        elif step in (interpreter.jump, crosslane.spread):
            row = sources[0] if step is crosslane.spread else out
            reads |= _rows(row, 1 + (step is crosslane.spread)) if row < registers else 0
        spaces |= _MEMORY_BITS.get(step, 0)
    unit = cost_of(instruction, program.kernel.chip).unit
    if unit in (Unit.VECTOR, Unit.LDS, Unit.MEMORY):
        reads |= 1 << state.ACTIVE
    address_reads = reads & ~data | addresses
    reads |= spaces * bool(writes or "from_lds" in instruction.opcode)
    writes |= spaces * (transfers.store in steps)
    if unit is Unit.MATRIX:  # Its result is never computed.
        reads = writes = 0
    steers = any(step in _STEERING for step in steps) or not instruction.words
    steers |= instruction.opcode.startswith(("s_trap", "s_barrier", "s_cbranch", "s_branch", UNDECODED))
    scalars = _rows(0, state.VECTOR_ROW)
    is_branch, crosses = interpreter.jump in steps, crosslane.gather in steps
    return _Effects(
        unit, reads, address_reads, writes, kills & scalars, kills & ~scalars, steers, is_branch, crosses
    )


def _successors(program: Translation, effects: list[_Effects]) -> list[tuple[int, ...] | None]:
    """The instructions that may follow each. None stands for any, after an indirect jump."""
    index_at = {each.address: index for index, each in enumerate(program.listing) if each.words}
    entry = program.kernel.address + program.kernel.descriptor.skipped_bytes
    found: list[tuple[int, ...] | None] = [(index_at.get(entry, 1),)]
    for index, each in enumerate(program.listing[1:], 1):
        target = (index_at[each.branch_target],) if each.branch_target in index_at else ()
        falls = bool(each.words) and each.opcode not in ("s_branch", "s_endpgm")
        found.append(None if effects[index].is_branch and not target else target + (index + 1,) * falls)
    return found


class _Masks(NamedTuple):
    """What is certain of EXEC, in the idioms by which LLVM lowers divergent control flow."""

    is_full: bool  # It has every lane that the wave started with.
    saved: int  # The scalar registers that would make it so again.
    exits: int  # Likewise, of a loop: they gather the lanes that have left it.


def _masks_after(instruction: Instruction, writes: int, masks: _Masks) -> _Masks:
    opcode, (is_full, saved, exits) = instruction.opcode, masks
    if not opcode.startswith("s_") or not instruction.operands:
        return _Masks(is_full and not writes & _EXEC, saved & ~writes, exits & ~writes)
    out, *rest = (1 << each.first if isinstance(each, Register) else 0 for each in instruction.operands)
    sources, constant = sum(set(rest)), instruction.operands[-1][0]
    restores, moves = bool(sources & (saved | exits)), opcode.startswith("s_mov_b")
    if "saveexec" in opcode:
        is_else = restores and not opcode.startswith("s_and_saveexec")
        return _Masks(False, saved & ~writes | out * (is_full or is_else), 0)
    if out & _EXEC:
        widens = opcode.startswith("s_or_b") and (is_full or restores)
        return _Masks(widens or (moves and (constant == -1 or bool(sources & saved))), saved, exits)
    if writes & _EXEC:
        return _Masks(False, saved & ~writes, 0)
    saves = (moves and is_full) or (opcode.startswith("s_xor_b") and bool(sources & out & saved))
    gathers = (moves and is_full and constant == 0) or (
        opcode.startswith("s_or_b") and bool(sources & out & exits)
    )
    return _Masks(
        is_full, saved & ~writes | out * (saves and bool(sources & _EXEC)), exits & ~writes | out * gathers
    )


def _has_every_lane(
    listing: list[Instruction], effects: list[_Effects], successors: list[tuple[int, ...] | None]
) -> list[bool]:
    """Whether each instruction is certain to run with no lane masked off."""
    known: dict[int, _Masks] = {}
    work = [(each, _Masks(True, 0, 0)) for each in successors[0] or ()]
    while work:
        index, masks = work.pop()
        if before := known.get(index):
            masks = _Masks(
                masks.is_full and before.is_full, masks.saved & before.saved, masks.exits & before.exits
            )
        if masks != before:
            known[index] = masks
            after = _masks_after(listing[index], effects[index].writes, masks)
            work += [(each, after) for each in successors[index] or ()]
    return [index in known and known[index].is_full for index in range(len(listing))]


def _needed(
    effects: list[_Effects], successors: list[tuple[int, ...] | None], is_full: list[bool], addresses: bool
) -> tuple[list[bool], int]:
    """Whether each instruction's result is needed, and all the registers that ever are.

    A register is `near` if it is read before EXEC next changes, and `far` if after. Lanes that are masked off
    keep their old values, which only a far read can see.
    """
    live, needed, ever, is_stale = [(0, 0)] * len(effects), [False] * len(effects), 0, True
    while is_stale:
        is_stale = False
        for index in reversed(range(len(effects))):
            each, following = effects[index], successors[index]
            near, far = 0, _EVERYTHING if following is None else 0
            for successor in following or ():
                near, far = near | live[successor][0], far | live[successor][1]
            needed[index] = each.steers or bool(each.writes & (near | far))
            near &= ~(each.scalar_kills | each.vector_kills)
            far &= ~(each.scalar_kills | each.vector_kills * is_full[index])
            if each.writes & _EXEC:
                near, far = 0, near | far
            reads = (
                each.reads if needed[index] else each.address_reads * (addresses and each.unit >= Unit.LDS)
            )
            near, far = near | reads, far | reads * each.crosses_lanes
            if (near, far) != live[index]:
                live[index], ever, is_stale = (near, far), ever | near, True
    return needed, ever


def plan_traces(program: Translation) -> Plans:
    known: dict[object, _Effects] = {}
    effects = []
    for index, each in enumerate(program.listing):
        key = (each.text, each.banks, each.branch_target)
        effects.append(known.get(key) or known.setdefault(key, _effects(program, index)))
    successors = _successors(program, effects)
    is_full = _has_every_lane(program.listing, effects, successors)
    unneeded = {Unit.LDS: tracer.SAMPLE, Unit.MEMORY: tracer.LOCATE, Unit.SCALAR_MEMORY: tracer.LOCATE}
    plans = []
    for addresses in (False, True):
        needed, ever = _needed(effects, successors, is_full, addresses)
        plan = np.zeros((len(effects) + 1, tracer.PLAN_WORDS), np.int32)
        plan[:, tracer.FIRST_STEP] = program.instructions[:, 0]
        plan[:-1, tracer.MODE] = [
            tracer.RUN if is_needed else unneeded.get(each.unit, tracer.SKIP) * addresses
            for each, is_needed in zip(effects, needed, strict=True)
        ]
        plan[:-1, tracer.IS_BRANCH] = [each.is_branch for each in effects]
        plan[:-1, tracer.IS_ACCESS] = [each.unit in _ACCESS_UNITS for each in effects]
        plans.append(plan)
    return Plans(plans[0], plans[1], bool(ever & _MEMORY_BITS[memory.locate_lds]))
