"""Translates a kernel's instructions into the tables that the native loop runs, and caches them."""

import functools
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from terrazzo.verify.amd.emulator.early_reads import EarlyReads
from terrazzo.verify.amd.emulator.native import interpreter, memory, state
from terrazzo.verify.amd.emulator.operands import Operands, Translator, Undeclared
from terrazzo.verify.amd.emulator.semantics import SEMANTICS
from terrazzo.verify.amd.emulator.semantics.control import may_change_float_mode, set_mode
from terrazzo.verify.amd.isa.chips import VSKIP_BIT
from terrazzo.verify.amd.isa.code_object import CodeObject, Kernel, Source, read_code_objects
from terrazzo.verify.amd.isa.disassembler import decode, disassemble
from terrazzo.verify.amd.isa.instructions import EXEC, TTMP, UNDECODED, Instruction
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.emulation.native.memory import load
from terrazzo.verify.emulation.steps import Lanes, Unsupported, ballot

MAX_CODE_BYTES = 4 << 20
_CALLS = ("s_swap", "s_call", "s_setpc", "s_set_pc")
_POINTERS = {"dispatch_ptr": state.DISPATCH_PACKET, "kernarg_segment_ptr": state.KERNARG}
_WORKGROUP_INFO = 1 << 10  # In rsrc2.


@dataclass(frozen=True, eq=False)
class Translation:
    code_object: CodeObject
    kernel: Kernel
    listing: list[Instruction]  # By program counter.
    instructions: np.ndarray  # Each one's first step and first use.
    steps: np.ndarray
    uses: np.ndarray
    tables: np.ndarray
    constants: np.ndarray  # The last rows of a wave's file.
    first_constant: int
    checks: dict[int, tuple[str, str]]  # By fault: its kind and its message.


def _marker(address: int, text: str) -> Instruction:
    return Instruction(address, (), text, "", "", (), {})


def _listing(code_object: CodeObject, kernel: Kernel) -> list[Instruction]:
    """The instructions to translate: a start marker, then the kernel and each callee, with end markers."""
    others = sorted(set(code_object.callees.values()), key=lambda extent: extent.start)
    if (size := len(kernel.code) + sum(map(len, others))) > MAX_CODE_BYTES:
        raise ValueError(
            f"{kernel.name} has {size} bytes of code; the emulator takes at most {MAX_CODE_BYTES}"
        )
    listing = [_marker(kernel.address, "(entry)"), *disassemble(kernel)]
    listing.append(_marker(kernel.address + len(kernel.code), "(end of code)"))
    if any(each.opcode.startswith(_CALLS) for each in listing):
        for extent in others:
            code = code_object.read(extent.start, len(extent))
            listing += decode(code, kernel.chip, extent.start, kernel.descriptor.wave_size)
            listing.append(_marker(extent.stop, "(end of code)"))
    return listing


def _coordinates(number: Lanes, sizes: list[Lanes]) -> list[Lanes]:
    return [number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])]


def _fields(width: int, *values: Lanes) -> Lanes:
    return sum((value << width * at for at, value in enumerate(values[1:], 1)), values[0])


def _user_registers(translator: Translator) -> list[Lanes]:
    steps, descriptor = translator.steps, translator.kernel.descriptor
    registers = []
    for name, width in descriptor.user_sgprs:
        if name in _POINTERS:
            registers += [Lanes(steps, _POINTERS[name] + at) for at in range(width)]
        else:
            value = descriptor.scratch_bytes if name == "private_segment_size" else 0
            registers += [steps.constant(value)] * width
    if preloaded := descriptor.preloaded_kernargs[: state.SCALAR_ROWS - len(registers)]:
        counts = steps.constant(4 * len(preloaded))
        steps.do(memory.locate_global, Lanes(steps, state.KERNARG, "u64") + 4 * preloaded.start, counts, 0, 0)
        loaded = steps.make(load, counts, len(preloaded), rows=len(preloaded))
        registers += [loaded.word(at) for at in range(len(preloaded))]
    return registers


def _start_wave(translator: Translator) -> None:
    """Sets the registers that a wave starts with (LLVM's AMDGPUUsage: Initial Kernel Execution State)."""
    steps, kernel, descriptor = translator.steps, translator.kernel, translator.kernel.descriptor
    clusters, cluster, block = (
        [Lanes(steps, row + axis) for axis in range(3)]
        for row in (state.CLUSTERS, state.CLUSTER, state.BLOCK)
    )
    threads = block[0] * block[1] * block[2]
    waves, number = (threads + (steps.lanes - 1)) // steps.lanes, Lanes(steps, state.WAVE_NUMBER)
    rank, wave = number // waves, number % waves
    thread = wave * steps.lanes + steps.lane
    cluster_id = _coordinates(Lanes(steps, state.CLUSTER_NUMBER), clusters)
    in_cluster = _coordinates(rank, cluster)

    registers = dict(enumerate(_user_registers(translator)))
    system = [
        cluster_id[axis] * cluster[axis] + in_cluster[axis]
        for axis in range(3)
        if descriptor.workgroup_ids[axis]
    ]
    if descriptor.rsrc2 & _WORKGROUP_INFO:
        system.append((wave == 0) & 1 << 31 | waves)
    registers |= enumerate(system, descriptor.user_sgpr_count)
    if translator.chip.generation >= 12:
        registers |= {TTMP + 7: _fields(16, *cluster_id[1:]), TTMP + 8: wave << 25, TTMP + 9: cluster_id[0]}
    if translator.chip.has_clusters:
        last = [size - 1 for size in (*cluster, steps.cluster_size)]
        registers[TTMP + 6] = _fields(4, *in_cluster, *last)
    lanes = ballot(thread < threads)
    registers |= {EXEC: lanes.word(0), EXEC + 1: lanes.word(1), state.SCC: steps.zero, state.RANK: rank}
    registers[state.VECTOR_ROW] = _fields(10, *_coordinates(thread, block)[: descriptor.workitem_dimensions])
    for row, value in registers.items():
        translator.write(row, value)
    set_mode(translator, steps.constant(translator.initial_mode), 0, 32)

    first = translator.index_at.get(kernel.address + descriptor.skipped_bytes)
    if first is None:
        steps.fail_if(steps.all, "wild jump", "no instruction starts where the kernel is entered")
    else:
        steps.do(interpreter.jump, steps.all, steps.constant(first))


def _translate(translator: Translator, instruction: Instruction, may_skip: bool) -> None:
    if instruction.opcode == UNDECODED:
        raise Unsupported("no instruction has this encoding")
    if instruction.banks is None:
        raise Unsupported("the paths that lead here disagree on the register banks (s_set_vgpr_msb)")
    parts = [Operands(translator, part) for part in instruction.halves or (instruction,)]
    may_skip = may_skip and not instruction.opcode.startswith("s_")
    with translator.steps.unless(parts[0].mode(1 << VSKIP_BIT)) if may_skip else nullcontext():
        for op in parts:
            if op.instruction.opcode not in SEMANTICS:
                raise Unsupported("it is not emulated")
            SEMANTICS[op.instruction.opcode](op)
            if op.unread:
                raise Unsupported(f"its modifier {min(op.unread)} is not emulated")
        translator.commit()


def translate(code_object: CodeObject, kernel: Kernel) -> Translation:
    listing = _listing(code_object, kernel)
    index_at = {each.address: index for index, each in enumerate(listing) if each.words}
    early = EarlyReads(kernel, listing)
    translator = Translator(kernel, index_at, any(map(may_change_float_mode, listing)), len(early.old_rows))
    may_skip = any(each.opcode == "s_setvskip" for each in listing)
    steps, starts = translator.steps, [(0, 0)]
    _start_wave(translator)
    translator.commit()
    for pc, instruction in enumerate(listing[1:], 1):
        starts.append((steps.count, len(translator.uses)))
        if not instruction.words:
            steps.fail_if(steps.all, "wild jump", "the wave runs past the end of its function")
            continue
        try:
            with early.around(steps, pc):
                _translate(translator, instruction, may_skip)
        except Unsupported as error:
            translator.forget()
            del steps.words[starts[-1][0] * rows.STEP_WORDS :], translator.uses[starts[-1][1] :]
            kind = "unsupported" if instruction.opcode in SEMANTICS else "unknown instruction"
            kind = "undeclared register" if isinstance(error, Undeclared) else kind
            steps.fail_if(steps.all, kind, str(error))
    starts.append((steps.count, len(translator.uses)))

    # Most registers are never loaded into, and need no check.
    instructions, uses = np.array(starts, np.int64), np.array(translator.uses, np.int32)
    is_checked = np.isin(uses // state.QUEUES, list(translator.loaded))
    instructions[:, 1] = np.concatenate([[0], np.cumsum(is_checked)])[instructions[:, 1]]
    words, tables, constants = steps.arrays()
    return Translation(
        code_object,
        kernel,
        listing,
        instructions,
        words,
        uses[is_checked],
        tables,
        constants,
        steps.first_constant,
        {fault: check for check, fault in steps.checks.items()},
    )


class _Key:
    """The cache key of a kernel's translation, which compares by contents."""

    def __init__(self, code_object: CodeObject, kernel_name: str | None) -> None:
        self.code_object, self.kernel = code_object, code_object.kernel(kernel_name)
        self.contents = (
            code_object.chip,
            self.kernel.name,
            self.kernel.arguments,
            code_object.segments,
            code_object.relocations,
        )

    def __hash__(self) -> int:
        return hash(self.contents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.contents == other.contents


@functools.lru_cache(maxsize=32)
def _translated(key: _Key) -> Translation:
    return translate(key.code_object, key.kernel)


def load_kernel(source: Source, kernel_name: str | None, chip: str | None = None) -> Translation:
    objects = [each for each in read_code_objects(source) if chip in (None, each.chip)]
    if not objects:
        raise ValueError(f"chip is {chip!r}, but the file has no code object for it")
    holders = [each for each in objects if any(kernel_name in (None, kernel.name) for kernel in each.kernels)]
    if len(chips := dict.fromkeys(each.chip for each in holders)) > 1:
        raise ValueError(f"the file has the kernel for {', '.join(chips)}; choose one with chip=")
    return _translated(_Key((holders or objects)[0], kernel_name))


@functools.lru_cache(maxsize=64)
def load_binary(code: bytes, kernel_name: str) -> Translation:
    """`load_kernel`, cached by the file's bytes, so that a repeated launch parses nothing."""
    return load_kernel(code, kernel_name)


def forget_translations() -> None:
    _translated.cache_clear()
    load_binary.cache_clear()
