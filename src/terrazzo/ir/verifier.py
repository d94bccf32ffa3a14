"""Checks a function against `spec.py`, so that a compiler fault is an exception and not wrong code."""

from typing import NoReturn

from terrazzo.ir.nodes import JUMPS, TERMINATORS, Block, Function, Op, Var
from terrazzo.ir.spec import SPECS, same

_BLOCK_COUNTS = {"if": 2, "loop": 1, "scope": 1}
_ONLY_IN = {
    "program": {"launch", "workspace", "num_workers"},
    "kernel": {"program_id", "num_programs", "thread_id", "wave_id", "shuffle", "wave_shuffle", "barrier"},
}


class InvalidIRError(RuntimeError):
    """The IR breaks its specification: a bug in Terrazzo, not in the user's kernel."""


def verify(function: Function, *, tiles_allowed: bool = True, with_kernels: bool = True) -> None:
    """Checks the function and the kernels that it launches."""
    for each in function.with_kernels() if with_kernels else [function]:
        _Verifier(each, tiles_allowed).check_block(each.body, [])


class _Verifier:
    def __init__(self, function: Function, tiles_allowed: bool) -> None:
        self.function = function
        self.tiles_allowed = tiles_allowed
        self.misplaced = _ONLY_IN["kernel" if function.kind == "program" else "program"]
        self.visible: set[Var] = set()
        self.defined: set[Var] = set()
        self.left: set[Op] = set()

    def reject(self, op: Op, reason: str) -> NoReturn:
        raise InvalidIRError(f"invalid IR in {self.function.name}: {op.name} at {op.location} {reason}")

    def check_block(self, block: Block, enclosing: list[Op]) -> None:
        if not block.is_terminated:
            raise InvalidIRError(f"invalid IR in {self.function.name}: a block has no terminator")
        local = list(block.params)
        self.visible.update(local)
        self.defined.update(local)
        for op in block.ops:
            if op is not block.ops[-1] and (op.name in TERMINATORS or "diverges" in op.attrs):
                self.reject(op, "is not the last of its block")
            self.check_op(op, enclosing)
            if not self.defined.isdisjoint(op.results):
                self.reject(op, "defines a value again")
            self.defined.update(op.results)
            self.visible.update(op.results)
            local += op.results
        self.visible.difference_update(local)

    def check_op(self, op: Op, enclosing: list[Op]) -> None:
        if op.name not in SPECS or op.name in self.misplaced:
            self.reject(op, f"is not an operation of a {self.function.kind}")
        if not self.visible.issuperset(op.operands):
            self.reject(op, "uses a value outside its definition")
        ins, outs = [var.type for var in op.operands], [var.type for var in op.results]
        if not self.tiles_allowed and any(type.is_tile for type in ins + outs):
            self.reject(op, "still has a tile")
        try:
            well_typed = SPECS[op.name].rule(ins, outs, op.attrs)
        except (IndexError, KeyError, TypeError, ValueError):
            well_typed = False
        if not well_typed or len(op.blocks) != _BLOCK_COUNTS.get(op.name, 0):
            self.reject(op, f"is ill-formed: ({', '.join(map(str, ins))}) -> ({', '.join(map(str, outs))})")
        if op.name in JUMPS:
            if op.target is None or op.target not in enclosing:
                self.reject(op, "jumps to an operation that does not enclose it")
            if op.target.name != "loop" if op.name == "repeat" else "diverges" in op.target.attrs:
                self.reject(op, f"cannot jump to this {op.target.name}")
            if op.name == "leave":
                self.left.add(op.target)
        if op.name in JUMPS or op.name == "loop":
            wanted = [var.type for var in op.receivers]
            if len(ins) != len(wanted) or not all(map(same, ins, wanted)):
                self.reject(op, "passes values of the wrong types")
        for block in op.blocks:
            self.check_block(block, [*enclosing, op])
        if op.blocks and op not in self.left and "diverges" not in op.attrs:
            self.reject(op, "is never left, but is not marked as diverging")
