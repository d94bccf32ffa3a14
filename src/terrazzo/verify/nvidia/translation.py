"""Translates a kernel's instructions into the tables that the native loop runs, and caches them."""

import functools
from dataclasses import dataclass

import numpy as np

from terrazzo.verify.emulation.native import stepping
from terrazzo.verify.emulation.native.lanewise import Lanewise
from terrazzo.verify.emulation.native.rows import STEP_WORDS
from terrazzo.verify.emulation.steps import WORDS, Unsupported
from terrazzo.verify.nvidia.chips import Target, needed_target
from terrazzo.verify.nvidia.native import control, interpreter, state
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.parser import parse
from terrazzo.verify.nvidia.semantics import semantics_of
from terrazzo.verify.nvidia.storage import Storage
from terrazzo.verify.nvidia.syntax import (
    Function,
    Instruction,
    Malformed,
    Module,
    Name,
    Variable,
    malformed_at,
    printable,
)

MAX_INSTRUCTIONS, MAX_ROWS, MAX_CALL_DEPTH = 500_000, 500_000, 64
_GO_TO_STEP = interpreter.STEPS.index(stepping.go_to_step)


@dataclass(frozen=True, eq=False)
class Translation:
    module: Module
    kernel: Function
    listing: list[Instruction]  # By program counter.
    arrays: dict[str, np.ndarray]  # The first fields of `state.Machine`.
    rows: int
    register_names: dict[int, str]  # By row.
    has_late_rows: bool
    has_tensor_memory: bool
    image: dict[Variable, int]  # The offsets of the parameters, constants and global variables.
    dynamic_shared_offset: int
    local_bytes: int
    checks: dict[int, tuple[str, str]]  # By fault: its kind and its message.

    @property
    def target(self) -> Target:
        return self.module.target


def _add_callees(function: Function, callers: tuple[Function, ...], found: dict[Function, None]) -> None:
    """Lists a function after all that it calls, so that lanes in a call run before those that are past it."""
    for each in (each for each in function.body if each.opcode.startswith("call")):
        name = next((operand.text for operand in each.operands if isinstance(operand, Name)), "")
        callee = each.scope.find(name)
        if callee in (*callers, function) or len(callers) == MAX_CALL_DEPTH:
            problem = f"the emulator takes no recursion, and calls at most {MAX_CALL_DEPTH} deep"
            raise malformed_at(each.line, problem, each.text)
        if isinstance(callee, Function) and callee.body and callee not in found:
            _add_callees(callee, (*callers, function), found)
    found[function] = None


def _retargets(op: Operands, first_word: int) -> bool:
    """Makes the last step write to the instruction's register, if that step computes all of its result."""
    steps, words = op.steps, op.steps.words
    if len(words) == first_word or _GO_TO_STEP in words[first_word::STEP_WORDS]:
        return False
    step, out = interpreter.STEPS[words[-STEP_WORDS]], words[1 - STEP_WORDS]
    if not isinstance(step, Lanewise) or not steps.first_temporary <= out < steps.first_constant:
        return False
    row = op.writes[0][0]
    if [(to, value.row) for to, value in op.writes] != [
        (row + at, out + at) for at in range(WORDS[step.result])
    ]:
        return False
    words[1 - STEP_WORDS] = row
    return True


def _commit(op: Operands, first_word: int) -> None:
    if not op.writes or _retargets(op, first_word):
        return
    rows = [row for row, _ in op.writes]
    values = [
        op.steps.join(value) if value.row in rows[:at] else value for at, (_, value) in enumerate(op.writes)
    ]
    if len(rows) == 1:
        op.steps.apply("copy", "u32", values[0], out=rows[0])
    else:
        pairs = tuple(each for row, value in zip(rows, values, strict=True) for each in (row, value.row))
        op.steps.do(interpreter.copy_rows, op.storage.table_of(pairs), len(rows))


def _translate(storage: Storage, function: Function, instruction: Instruction) -> tuple[Operands, int]:
    """Appends an instruction's steps. Returns its operands and its GUARD."""
    steps, target = storage.steps, storage.module.target
    if needed := needed_target(instruction.opcode, target):
        raise Malformed(f"{instruction.opcode} needs {needed}, and the file's .target is {target.name}")
    name, semantics = semantics_of(instruction.opcode)
    op, first_word, guard = Operands(storage, function, instruction, name), len(steps.words), 0
    if instruction.guard:
        guard = op.register(instruction.guard, "pred")[0].row * (-1 if instruction.guard.negated else 1)
    steps.next_temporary = steps.first_temporary
    try:
        if semantics is None:
            raise Unsupported("it is not emulated")
        semantics(op)
        if op.unread:
            raise Unsupported(f"its modifier .{op.unread[0]} is not emulated")
        if op.has_unread_operands or len(op.writes) > state.MAX_OUTPUTS:
            raise Unsupported("its operands are not emulated")
        _commit(op, first_word)
    except Unsupported as error:
        del steps.words[first_word:], op.writes[:]
        message = printable(str(error), 300).replace("{", "{{").replace("}", "}}")
        steps.fail_if(steps.all, "unsupported" if semantics else "unknown instruction", message)
    return op, guard


def translate(module: Module, kernel: Function) -> Translation:
    functions: dict[Function, None] = {}
    _add_callees(kernel, (), functions)
    entries, listing = {}, [kernel.body[0]._replace(text="(entry)")]
    for function in functions:
        entries[function] = len(listing)
        listing += function.body
    if len(listing) > MAX_INSTRUCTIONS:
        raise ValueError(f"{kernel.name} has {len(listing)} instructions; the limit is {MAX_INSTRUCTIONS}")

    storage = Storage(module, kernel, entries)
    steps, starts = storage.steps, [(0, 0, 0, 0)]
    uses: list[int] = []
    outputs: list[int] = []
    steps.do(control.branch, entries[kernel])
    for function in functions:
        for storage.pc, instruction in enumerate(function.body, entries[function]):
            start = steps.count, len(uses), len(outputs)
            try:
                op, guard = _translate(storage, function, instruction)
            except Malformed as error:
                raise malformed_at(instruction.line, error, instruction.text) from None
            starts.append((*start, guard))
            uses += [row * state.QUEUES + queue for row, queue in op.uses.items()]
            outputs += [row for row, _ in op.writes]
    starts.append((steps.count, len(uses), len(outputs), 0))
    if len(steps.constants) > MAX_ROWS:
        raise ValueError(f"{kernel.name} has more registers and constants than the limit of {MAX_ROWS}")

    # Most registers are never in flight, and need no check.
    instructions, named = np.array(starts, np.int64), np.array(uses, np.int32)
    is_checked = np.isin(named // state.QUEUES, list(storage.late_rows))
    instructions[:, state.FIRST_USE] = np.concatenate([[0], np.cumsum(is_checked)])[
        instructions[:, state.FIRST_USE]
    ]
    dynamic_shared_offset = storage.place_dynamic_shared()
    words, tables, constants = steps.arrays()
    arrays = {"instructions": instructions, "steps": words, "tables": tables, "initial": constants.ravel()}
    # With two more entries, since the native loop would be compiled again for an array of 0 or 1.
    arrays |= {"uses": np.pad(named[is_checked], (0, 2)), "outputs": np.array([*outputs, 0, 0], np.int32)}
    return Translation(
        module,
        kernel,
        listing,
        arrays,
        steps.first_constant + len(constants),
        {row: register.name for register, row in storage.rows.items()},
        bool(storage.late_rows),
        storage.has_tensor_memory,
        {each: at for each, at in storage.offsets.items() if storage.space_of(each) == state.GLOBAL},
        dynamic_shared_offset,
        storage.ends[state.LOCAL],
        {fault: check for check, fault in steps.checks.items()},
    )


_parsed = functools.lru_cache(maxsize=4)(parse)


@functools.lru_cache(maxsize=64)
def load_kernel(text: str, kernel_name: str | None) -> Translation:
    module = _parsed(text)
    return translate(module, module.kernel(kernel_name))


def forget_translations() -> None:
    _parsed.cache_clear()
    load_kernel.cache_clear()
