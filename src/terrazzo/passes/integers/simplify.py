"""Simplification: merges common subexpressions, and folds the operations and branches that ranges decide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.ir.types import Type
from terrazzo.passes.integers.checks import fuse_checks, hoist_checks
from terrazzo.passes.integers.ranges import Bounds, Ranges, is_integral

_PURE = {"const", "offset", "program_id", "num_programs", "thread_id", "wave_id"}
_HARMLESS = {"if", "scope", "leave", "fail"}  # to memory
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1}
_COMMUTATIVE = {"add", "mul", "or", "xor"}


def simplify(function: Function) -> None:
    """Simplify a kernel in place. What that leaves unused is for `remove_dead_code`."""
    _Merger().merge(function.body)
    hoist_checks(function.body)
    Folder(function).run()
    _Merger().merge(function.body)
    fuse_checks(function.body)


class _Merger:
    """Computes each integer and pointer once, and loads a scalar once while nothing can change it.

    Tiles are left alone, since sharing one would tie its readers' layouts together.
    """

    def __init__(self) -> None:
        self.available: dict[Hashable, Var] = {}
        self.merged: dict[Var, Var] = {}
        self.effects = 0  # how many have been passed, with the starts of loops

    def merge(self, block: Block) -> None:
        ops, block.ops, count = block.ops, [], len(self.available)
        for op in ops:
            op.operands = [self.merged.get(var, var) for var in op.operands]
            self.effects += SPECS[op.name].has_effects and op.name not in _HARMLESS
            if (key := self.key(op)) and (
                first := self.available.setdefault(key, op.result)
            ) is not op.result:
                self.merged[op.result] = first
                continue
            block.ops.append(op)
            for inner in op.blocks:
                self.merge(inner)
        while len(self.available) > count:
            self.available.popitem()

    def key(self, op: Op) -> Hashable:
        is_pure = op.name in _PURE or SPECS[op.name].is_elementwise
        if not (is_pure or op.name == "load") or op.result.type.shape:
            return None
        if is_pure and not (op.result.type.is_pointer or is_integral(op.result)):
            return None
        return op.name, op.result.type, 0 if is_pure else self.effects, *op.operands, *op.attrs.items()


def _unchanged(op: Op, a: Bounds, b: Bounds) -> int | None:
    """Return the number of the operand that an operation on these ranges always gives back, if any."""
    if op.name in ("min", "max") and (a[1] <= b[0] or b[1] <= a[0]):
        return int((a[1] <= b[0]) == (op.name == "max"))
    if op.name == "rem" and a[0] >= 0 and a[1] < b[0]:
        return 0
    for number, (kept, (low, high)) in enumerate(((a, b), (b, a))):
        if low == high == _NEUTRAL.get(op.name) and (number == 0 or op.name in _COMMUTATIVE):
            return number
        if op.name == "and" and low == high and low & (low + 1) == 0 and 0 <= kept[0] <= kept[1] <= low:
            return number
    return None


class Folder:
    """Replaces what has only one possible value by a constant, and removes the paths that are never taken."""

    def __init__(self, function: Function) -> None:
        self.function, self.ranges = function, Ranges(function)
        self.replacements: dict[Var, Var] = {}
        self.leaves = Counter[Op | None]()
        self.ops: list[Op] = []  # of the block that is being rewritten
        self.location = function.body.ops[0].location

    def run(self) -> None:
        self.rewrite(self.function.body)

    def emit(self, name: str, operands: list[Var], type: Type, **attrs: Any) -> Var:
        self.ops.append(Op(name, operands, [Var(type)], attrs, location=self.location))
        return self.ops[-1].result

    def rewrite(self, block: Block) -> None:
        outer, self.ops = self.ops, []
        self.receive(block.params)
        for op in block.ops:
            self.location = op.location
            arm = self.ranges.choice(op) if op.name in ("if", "select") else None
            given = [self.ranges.bounds(var, op) for var in op.operands]
            op.operands = [self.replacements.get(var, var) for var in op.operands]
            if op.blocks:
                self.control(op, arm)
                if "diverges" in op.attrs:
                    break
            elif op.target is not None:
                self.leaves[op.target] += op.name == "leave"
                self.jump(op)
            elif (found := self.folded(op, given, arm)) is not None:
                self.replacements[op.result] = found
            else:
                self.compute(op, given)
        block.ops, self.ops = self.ops, outer

    def receive(self, variables: list[Var]) -> None:
        """Go on from where a block's parameters, or the results of a control operation, are defined."""
        for var in variables:
            if (found := self.constant(var)) is not None:
                self.replacements[var] = found

    def jump(self, op: Op) -> None:
        self.ops.append(op)

    def compute(self, op: Op, given: list[Bounds]) -> None:
        """Keep an operation that does not fold. `given` are the bounds of its operands."""
        self.ops.append(op)

    def control(self, op: Op, arm: int | None) -> None:
        if arm is not None:
            op.name, op.operands, op.blocks = "scope", [], [op.blocks[arm]]
        for block in op.blocks:
            self.rewrite(block)
        if not self.leaves[op]:
            op.results, op.attrs["diverges"] = [], True
        last = op.blocks[0].ops[-1]
        if op.name == "scope" and self.leaves[op] == 1 and last.target is op:
            pairs = list(zip(op.results, last.operands, strict=True))
            if all(result.type == passed.type for result, passed in pairs):
                self.ops += op.blocks[0].ops[:-1]
                self.replacements.update(pairs)
                return self.receive(op.results)
        self.ops.append(op)
        return self.receive(op.results)

    def constant(self, var: Var) -> Var | None:
        low, high = self.ranges.bounds(var)
        if low != high or not is_integral(var):
            return None
        return self.emit("const", [], var.type, value=low if var.type.dtype.is_integer else bool(low))

    def folded(self, op: Op, given: list[Bounds], arm: int | None) -> Var | None:
        if not SPECS[op.name].is_elementwise:
            return None
        if (found := self.constant(op.result)) is not None:
            return found
        if arm is not None:
            number: int | None = 1 + arm
        else:
            is_binary = len(given) == 2 and is_integral(op.operands[0])
            number = _unchanged(op, *given) if is_binary else None
        is_same = number is not None and op.operands[number].type == op.result.type
        return op.operands[number] if number is not None and is_same else None
