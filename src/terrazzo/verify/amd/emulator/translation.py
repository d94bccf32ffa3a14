"""Translates a kernel's instructions into the tables that the native loop runs, and caches them."""

import functools
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from terrazzo.verify.amd.emulator.entry import start_wave
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.operands import Operands
from terrazzo.verify.amd.emulator.semantics import SEMANTICS
from terrazzo.verify.amd.emulator.semantics.control import SKIPS_VECTORS, may_change_float_mode
from terrazzo.verify.amd.emulator.steps import Unsupported
from terrazzo.verify.amd.emulator.translator import Translator, Undeclared
from terrazzo.verify.amd.isa.code_object import CodeObject, Kernel, Source, read_code_objects
from terrazzo.verify.amd.isa.disassembler import decode, disassemble
from terrazzo.verify.amd.isa.instructions import UNDECODED, Instruction

MAX_CODE_BYTES = 4 << 20
_CALLS = ("s_swap", "s_call", "s_setpc", "s_set_pc")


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
    kernels = {each.address for each in code_object.kernels}
    others = sorted(
        {extent for extent in code_object.functions.values() if extent.start not in kernels}, key=_start
    )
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


def _start(extent: range) -> int:
    return extent.start


def _translate(translator: Translator, instruction: Instruction, may_skip: bool) -> None:
    if instruction.banks is None:
        raise Unsupported("the paths that lead here disagree on the register banks (s_set_vgpr_msb)")
    parts = [Operands(translator, part) for part in instruction.halves or (instruction,)]
    may_skip = may_skip and not instruction.opcode.startswith("s_")
    with translator.steps.unless(parts[0].mode(SKIPS_VECTORS)) if may_skip else nullcontext():
        for op in parts:
            if op.instruction.opcode not in SEMANTICS:
                is_undecoded = instruction.opcode == UNDECODED
                raise Unsupported(
                    "no instruction has this encoding" if is_undecoded else "it is not emulated"
                )
            SEMANTICS[op.instruction.opcode](op)
            if op.unread:
                raise Unsupported(f"its modifier {min(op.unread)} is not emulated")
        translator.commit()


def translate(code_object: CodeObject, kernel: Kernel) -> Translation:
    listing = _listing(code_object, kernel)
    index_at = {each.address: index for index, each in enumerate(listing) if each.words}
    translator = Translator(kernel, index_at, any(map(may_change_float_mode, listing)))
    may_skip = any(each.opcode == "s_setvskip" for each in listing)
    steps, starts = translator.steps, [(0, 0)]
    start_wave(translator)
    translator.commit()
    for instruction in listing[1:]:
        starts.append((steps.count, len(translator.uses)))
        if not instruction.words:
            steps.fail_if(steps.all, "wild jump", "the wave runs past the end of its function")
            continue
        try:
            _translate(translator, instruction, may_skip)
        except Unsupported as error:
            translator.forget()
            del steps.words[starts[-1][0] * state.STEP_WORDS :], translator.uses[starts[-1][1] :]
            kind = "unsupported" if instruction.opcode in SEMANTICS else "unknown instruction"
            steps.fail_if(
                steps.all, "undeclared register" if isinstance(error, Undeclared) else kind, str(error)
            )
    starts.append((steps.count, len(translator.uses)))

    # Most registers are never loaded into, and need no check.
    instructions, uses = np.array(starts, np.int64), np.array(translator.uses, np.int32)
    is_checked = np.isin(uses // state.QUEUES, list(translator.loaded))
    instructions[:, 1] = np.concatenate([[0], np.cumsum(is_checked)])[instructions[:, 1]]
    constants = np.zeros((len(steps.constants) + 1, state.ROW), np.uint32)  # Unpacking reads one row ahead.
    for row, value in zip(constants, steps.constants, strict=False):
        row[:] = value
    return Translation(
        code_object,
        kernel,
        listing,
        instructions,
        np.array(steps.words, np.int32).reshape(-1, state.STEP_WORDS),
        uses[is_checked],
        np.concatenate([*steps.tables, np.zeros(1, np.uint32)]),
        constants,
        steps.first_constant,
        {fault: check for check, fault in steps.checks.items()},
    )


class _Key:
    """The cache key of a kernel's translation, which compares by contents."""

    def __init__(self, code_object: CodeObject, kernel_name: str | None) -> None:
        self.code_object, self.kernel = code_object, code_object.kernel(kernel_name)
        self.contents = (code_object.chip, self.kernel.name, self.kernel.arguments, code_object.segments)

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
