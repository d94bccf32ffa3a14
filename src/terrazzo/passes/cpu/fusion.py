"""Decides which tiles are never stored, but computed inside the loop that consumes them."""

from collections import defaultdict

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.spec import SPECS

# These cost nothing to evaluate again, given that their operand is stored or is one of them.
_FREE = {"const", "iota", "broadcast", "transpose"}


def fused_tiles(function: Function) -> dict[Var, Op]:
    """The tiles that one loop alone consumes, once for each element, with their definitions."""
    fused: dict[Var, Op] = {}
    # The loops that read each tile, with the block of each; None stands for reading it many times.
    readers: defaultdict[Var, set[tuple[Block, object] | None]] = defaultdict(set)

    def visit(block: Block) -> None:
        for op in reversed(block.ops):
            for inner in op.blocks:
                visit(inner)
            reader: tuple[Block, object] | None = (block, op)
            if len(op.results) == 1 and op.result.type.is_tile and not op.blocks:
                ours = readers[op.result]
                only = next(iter(ours)) if len(ours) == 1 else None
                if op.name in _FREE or op.name == "reshape":
                    fused[op.result] = op
                    reader = only if op.name == "reshape" else None
                elif SPECS[op.name].is_elementwise and only is not None and only[0] is block:
                    fused[op.result] = op
                    reader = only
            for position, var in enumerate(op.operands):
                if op.receivers:
                    readers[var].add((block, (op, position)))
                else:
                    rereads = (op.name == "dot" and position < 2) or (
                        op.name.endswith("_tile") and position > 1
                    )
                    readers[var].add(None if rereads else reader)

    visit(function.body)
    return fused
