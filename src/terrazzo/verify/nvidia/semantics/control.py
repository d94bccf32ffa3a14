"""Branches, calls, exits and named barriers."""

from terrazzo.verify.emulation.native import memory as transfers
from terrazzo.verify.emulation.steps import Lanes, Unsupported, look_up
from terrazzo.verify.nvidia.native import barriers, control, memory, state
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics.table import instruction
from terrazzo.verify.nvidia.syntax import Function, Group, Label, Malformed, Operand, Register, Variable

_WARP_SYNC, _CTA_SYNC = 1, 2  # Meetings: lanes may come to these at different instructions.
_COPIED_BYTES, _MAX_PASSED_BYTES = 256, 4096


def _target(op: Operands, operand: Operand) -> int:
    if not isinstance(label := op.find(operand), Label):
        raise Malformed("the branch's target is not a label")
    return op.storage.entries[op.function] + label.index


@instruction("bra")
def _branch(op: Operands) -> None:
    op.take("uni")
    op.steps.do(control.branch, _target(op, op.operands(1)[0]))


@instruction("brx.idx")
def _branch_by_index(op: Operands) -> None:
    op.take("uni")
    index, name = op.operands(2)
    listed = op.function.body[_target(op, name) - op.storage.entries[op.function]]
    if listed.opcode != "branchtargets" or not listed.operands:
        raise Malformed("the label is not that of a .branchtargets list")
    targets, choice = tuple(_target(op, each) for each in listed.operands), op.read(index, "u32") & op.active
    op.steps.fail_if(choice >= len(targets), "wild jump", "the index {} is past the list of targets", choice)
    op.steps.do(control.branch_each, look_up(op.storage.table_of(targets), choice))


@instruction("branchtargets")
def _list_targets(op: Operands) -> None:
    op.operands(1, 1 << 20)


def _pass(op: Operands, to: Register | Variable, source: Register | Variable) -> None:
    """Copies a `.param` variable of a call to or from the callee's own."""
    steps = op.steps
    if not isinstance(to, Variable) or not isinstance(source, Variable):
        raise Unsupported("arguments and results are emulated only in .param variables")
    if to.size != source.size or {op.storage.space_of(each) for each in (to, source)} != {state.LOCAL}:
        raise Malformed(f"{source.name} does not match {to.name}")
    if to.size > _MAX_PASSED_BYTES:
        raise Unsupported(f"{source.name} is larger than the limit of {_MAX_PASSED_BYTES} bytes")
    for first in range(0, to.size, _COPIED_BYTES):
        steps.next_temporary, size = steps.first_temporary, min(to.size - first, _COPIED_BYTES)
        counts, words = op.active & size, -(-size // 4)
        steps.do(memory.locate, op.storage.address_of(source) + first, counts, 1, state.LOCAL, 0, 0)
        data = steps.make(transfers.load, counts, words, rows=words)
        steps.do(memory.locate, op.storage.address_of(to) + first, counts, 1, state.LOCAL, 1, 0)
        steps.do(transfers.store, data, counts)


def _variables(op: Operands, group: Operand | None, count: int) -> list[Variable]:
    found = [op.find(each) for each in group.items] if isinstance(group, Group) else []
    if len(found) != count:
        raise Malformed("the call does not match the function's parameters")
    if not all(isinstance(each, Variable) for each in found):
        raise Unsupported("arguments and results are emulated only in .param variables")
    return [each for each in found if isinstance(each, Variable)]


def _callee(op: Operands) -> tuple[Operand | None, Function, Operand | None]:
    """Splits a call's operands into its results, its function and its arguments."""
    op.take("uni")
    operands = list(op.operands(1, 4))
    results = operands.pop(0) if isinstance(operands[0], Group) and len(operands) > 1 else None
    if not isinstance(callee := op.find(operands[0]), Function) or callee.is_kernel:
        raise Unsupported("indirect calls are not emulated")
    return results, callee, operands[1] if len(operands) > 1 else None


def _link(op: Operands, function: Function) -> Lanes:
    return Lanes(op.steps, op.storage.row_of(op.storage.return_addresses[function]))


@instruction("call")
def _call(op: Operands) -> None:
    (_, callee, arguments), steps = _callee(op), op.steps
    if callee.name == "__assertfail" and not callee.body:
        steps.fail_if(op.active, "trap", "an assertion failed in lane {}", steps.lane)
        return
    if not callee.body:
        raise Unsupported(f"{callee.name} is defined in another module")
    for to, source in zip(callee.parameters, _variables(op, arguments, len(callee.parameters)), strict=True):
        _pass(op, to, source)
    op.writes.append((_link(op, callee).row, steps.constant(op.storage.pc + 1)))
    steps.do(control.branch, op.storage.entries[callee])


@instruction("call.results")
def _take_results(op: Operands) -> None:
    """The parser puts this after each call, and the callee returns to it."""
    results, callee, _ = _callee(op)
    for to, source in zip(_variables(op, results, len(callee.results)), callee.results, strict=True):
        _pass(op, to, source)


@instruction("ret exit")
def _return(op: Operands) -> None:
    op.take("uni")
    if op.name == "exit" or op.function.is_kernel:
        op.steps.do(barriers.exit_lanes)
    else:
        op.steps.do(control.branch_each, _link(op, op.function))


@instruction("trap brkpt")
def _trap(op: Operands) -> None:
    op.steps.fail_if(op.active, "trap", "lane {} traps", op.steps.lane)


@instruction("nanosleep")
def _sleep(op: Operands) -> None:
    op.read(op.operands(1)[0], op.type("u32"))
    op.steps.do(control.poll)


@instruction("griddepcontrol")
def _depend(op: Operands) -> None:
    """Launches never overlap here, so the grid before this one has ended."""
    op.need("wait", "launch_dependents")


@instruction("bar.warp.sync")
def _synchronize_warp(op: Operands) -> None:
    op.steps.do(control.meet, op.bits(op.operands(1)[0], "b32"), _WARP_SYNC)


@instruction("bar barrier")
def _barrier(op: Operands) -> None:
    op.take("cta")
    op.take("aligned")
    steps, action = op.steps, op.need("sync", "arrive", "red")
    votes, operands = steps.zero, op.operands(*{"sync": (1, 2), "arrive": (2, 2), "red": (3, 4)}[action])
    if action == "red":
        op.converge(-1)
        votes, operands = op.read(operands[-1], "pred"), operands[1:-1]
    else:
        steps.do(control.meet, steps.all, _CTA_SYNC)
    number, count = (op.read(each, "u32") for each in (*operands, 0)[:2])
    if not isinstance(operands[0], int) or not 0 <= operands[0] < state.BARRIERS:
        steps.fail_if((number >= state.BARRIERS) & op.active, "barrier", "there is no barrier {}", number)
    if len(operands) == 2:
        is_wrong = ((count & state.LANES - 1 != 0) | (count == 0)) & op.active
        steps.fail_if(is_wrong, "barrier", "its {} threads are not one or more whole warps", count)
    mode = {"arrive": barriers.ARRIVES, "sync": barriers.WAITS, "red": barriers.REDUCES}[action]
    steps.do(barriers.arrive, number, count, mode, votes)
    if action == "red":
        reduction, yes = op.need("popc", "and", "or"), steps.make(barriers.count_votes, rows=2)
        result = yes if reduction == "popc" else yes == yes.word(1) if reduction == "and" else yes != 0
        op.write(op.instruction.operands[0], op.type("u32" if reduction == "popc" else "pred"), result)
