"""Replaces operations by tracing language code in their place."""

from collections.abc import Callable

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.lang.core.builder import Builder
from terrazzo.lang.core.values import Value
from terrazzo.lang.hardware.target import Target


class Rewriter:
    def __init__(self, function: Function, target: Target) -> None:
        self.builder = Builder(function, target)
        self.replacements: dict[Var, Var] = {}

    def rewrite(self, block: Block, handle: Callable[[Op], None]) -> None:
        """Empties the block, and has `handle` keep or replace each of its operations."""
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
