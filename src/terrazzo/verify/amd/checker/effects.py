"""The registers that an instruction reads and writes, and the counters that it waits on."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from terrazzo.verify.amd.checker import kinds
from terrazzo.verify.amd.checker.registers import EXEC, M0, SCC, VCC, hardware_register, mask_of
from terrazzo.verify.amd.isa.instructions import Instruction, Register, destination_count, waits_of

__all__ = ["Effects", "effects_of", "union"]

_IMPLICIT_READS = (
    (("v_div_fmas", "s_cbranch_vcc"), VCC),
    (("s_cbranch_exec",), EXEC),
    (("s_cbranch_scc", "s_cselect", "s_cmov", "s_addc", "s_subb", "s_add_co_ci", "s_sub_co_ci"), SCC),
)
_IMPLICIT_WRITES = (
    (("v_cmpx",), EXEC),
    (("s_barrier_signal_isfirst",), SCC),
    (("s_set_gpr_idx_on", "s_set_gpr_idx_idx"), M0),
)
_MAX_CACHED = 1 << 17


@dataclass(eq=False, slots=True)
class Effects:
    """An instruction's reads and writes. Equal encodings share one, so `instruction.address` is arbitrary."""

    instruction: Instruction
    kind: int
    operands: tuple[int, ...]  # The registers of each.
    named: int  # Those that it reads as operands.
    reads: int  # With EXEC, and others that it does not name.
    writes: int
    touches: int
    waits: tuple[tuple[str, int], ...]
    wait_states: int  # How many it fills.


_cache: dict[tuple[object, ...], Effects] = {}


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def effects_of(instruction: Instruction, wave_size: int) -> Effects:
    key = (instruction.text, instruction.words, instruction.banks, wave_size)
    effects = _cache.get(key)
    if effects is None:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        effects = _cache[key] = (_of_pair if instruction.halves else _of_single)(instruction, wave_size)
    return effects


@functools.cache
def _implicit(opcode: str, wave_size: int) -> tuple[int, int]:
    kind = kinds.kind_of(opcode)
    reads, writes = (
        union(mask for prefixes, mask in table if opcode.startswith(prefixes))
        for table in (_IMPLICIT_READS, _IMPLICIT_WRITES)
    )
    if "saveexec" in opcode or "wrexec" in opcode:
        reads, writes = EXEC, EXEC
    reads |= (EXEC if kind & (kinds.VALU | kinds.MEMORY) else 0) | (M0 if kind & kinds.NEEDS_M0 else 0)
    upper_halves = (VCC | EXEC) & (VCC | EXEC) << 1 if wave_size == 32 else 0
    return reads & ~upper_halves, writes & ~upper_halves


def _of_single(instruction: Instruction, wave_size: int) -> Effects:
    opcode, operands = instruction.opcode, instruction.operands
    kind, written = kinds.kind_of(opcode), destination_count(instruction)
    reads, writes = _implicit(opcode, wave_size)
    if written and "_d16" in opcode and "format" not in opcode and isinstance(operands[0], Register):
        operands = (operands[0]._replace(half="h" if "_d16_hi" in opcode else "l"), *operands[1:])
    masks = tuple(map(mask_of, operands))
    named = union(masks if kind & kinds.ACCUMULATES else masks[written:])
    writes |= union(masks[:written])

    if instruction.encoding.endswith("dpp"):
        kind |= kinds.DPP
    if "lds" in instruction.modifiers:
        kind, reads = kind | kinds.ACCESSES_LDS | kinds.COPIES_TO_LDS, reads | M0
    if kind & kinds.LOAD and "_atomic_" in opcode and not written:
        kind ^= kinds.LOAD | kinds.STORE
    if kind & kinds.SETREG:
        writes |= hardware_register(instruction.hardware_register[0])
    if kind & kinds.GETREG:
        reads |= hardware_register(instruction.hardware_register[0])
    reads |= named
    wait_states = 1 + (instruction.immediate & 15 if opcode == "s_nop" else 0)
    return Effects(
        instruction, kind, masks, named, reads, writes, reads | writes, waits_of(instruction), wait_states
    )


def _of_pair(instruction: Instruction, wave_size: int) -> Effects:
    first, second = (_of_single(half, wave_size) for half in instruction.halves)
    selects = any(half.opcode == "v_cndmask_b32" and len(half.operands) == 3 for half in instruction.halves)
    reads = first.reads | second.reads | (VCC & VCC >> 1 if selects else 0)
    kind, writes = first.kind | second.kind, first.writes | second.writes
    operands, named = first.operands + second.operands, first.named | second.named
    return Effects(instruction, kind, operands, named, reads, writes, reads | writes, (), 1)
