"""Tools that every pass uses to edit IR: a rewriter, and dead-code elimination."""

from collections import defaultdict
from collections.abc import Callable

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.lang.core.builder import Builder
from terrazzo.lang.core.values import Value
from terrazzo.lang.hardware.target import Target


class Rewriter:
    """Replaces operations by tracing kernel-language code in their place."""

    def __init__(self, function: Function, target: Target) -> None:
        self.builder = Builder(function, target)
        self.replacements: dict[Var, Var] = {}

    def rewrite(self, block: Block, handle: Callable[[Op], None]) -> None:
        """Empty the block, and have `handle` keep or replace each of its operations."""
        ops, block.ops = block.ops, []
        with self.builder.active(), self.builder.inside(block):
            for op in ops:
                op.operands = [self.replacements.get(var, var) for var in op.operands]
                self.builder.location = op.location
                handle(op)

    def keep(self, op: Op, handle: Callable[[Op], None]) -> None:
        self.builder.block.ops.append(op)
        for block in op.blocks:
            self.rewrite(block, handle)

    def replace(self, op: Op, value: Value) -> None:
        self.replacements[op.result] = value.var


def remove_dead_code(function: Function) -> None:
    """Remove the operations and loop-carried values that no effect depends on."""
    ops = list(function.body.walk())
    needs: defaultdict[Var, list[Var]] = defaultdict(list)
    pending: list[Var] = []
    for op in ops:
        if op.receivers:
            for receiver, passed in zip(op.receivers, op.operands, strict=True):
                needs[receiver].append(passed)
        elif SPECS[op.name].has_effects:
            pending += op.operands
        else:
            needs[op.result] = op.operands
    live: set[Var] = set()
    while pending:
        var = pending.pop()
        if var not in live:
            live.add(var)
            pending += needs.get(var, ())

    for op in ops:
        if op.receivers:
            op.operands = [
                var for var, receiver in zip(op.operands, op.receivers, strict=True) if receiver in live
            ]
    _sweep(function.body, live)


def _sweep(block: Block, live: set[Var]) -> None:
    block.ops = [op for op in block.ops if SPECS[op.name].has_effects or op.result in live]
    for op in block.ops:
        for inner in op.blocks:
            op.results = [var for var in op.results if var in live]
            inner.params = [var for var in inner.params if var in live]
            _sweep(inner, live)
