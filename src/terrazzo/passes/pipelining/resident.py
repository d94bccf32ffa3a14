"""Keeps a loop's unchanging dot operands in shared memory, where registers would otherwise spill."""

from __future__ import annotations

from collections.abc import Iterator

from terrazzo.ir.nodes import Block, Function, Op, Var
from terrazzo.ir.types import pointer_type
from terrazzo.lang.core.builder import Builder
from terrazzo.lang.core.values import Value, emit, perform
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.grid import barrier
from terrazzo.passes.gpu.dataflow import uses_matrix_unit
from terrazzo.passes.rewriting import nested

# For addresses, operands on their way from shared memory, and the arithmetic between dots.
_WORKING_REGISTERS = 136


def _bytes(tile: Var) -> int:
    return tile.type.size * tile.type.dtype.itemsize


def _crowded_out(loop: Op, target: Target) -> Iterator[Var]:
    """Yield the operands from outside a loop that do not fit in registers beside its accumulators."""
    ops = list(loop.blocks[0].walk())
    inside = {var for op in ops for var in op.results}
    inside.update(var for op in nested(loop) if op.blocks for var in op.receivers)
    dots = list(filter(uses_matrix_unit, ops))
    operands = list(dict.fromkeys(var for dot in dots for var in dot.operands[:2] if var not in inside))
    products = [dot.result for dot in dots if dot.result not in loop.blocks[0].ops[-1].operands]
    held = sum(map(_bytes, [*operands, *products, *(var for var in loop.receivers if var.type.is_tile)]))
    for operand in sorted(operands, key=_bytes, reverse=True):
        if held > 4 * target.threads * (target.registers - _WORKING_REGISTERS):
            held -= _bytes(operand)
            yield operand


def keep_operands_resident(
    function: Function, target: Target, loops: list[Op], numbers: Iterator[int], budget: int
) -> None:
    """Write each such operand once, and let the loops' dots read it again in each iteration."""
    blocks = [function.body, *(block for op in function.body.walk() for block in op.blocks)]
    defined = {var: (block, op) for block in blocks for op in block.ops for var in op.results}
    inner = [block for loop in loops for op in nested(loop) for block in op.blocks]
    builder = Builder(function, target)
    for tile in dict.fromkeys(tile for loop in loops for tile in _crowded_out(loop, target)):
        if tile not in defined or tile.type.layout is not None or _bytes(tile) > budget:
            continue
        (block, definition), number, budget = defined[tile], next(numbers), budget - _bytes(tile)
        with builder.active(), builder.inside(written := Block()):
            builder.location = definition.location
            pointer = emit("alloc", (), pointer_type(tile.type.dtype, "shared"), size=tile.type.size)
            barrier(memory="shared")  # an outer loop may bring slower waves here while they still read
            perform("stage_write", pointer, Value(tile), buffer=number)
            if any("warpgroup" in op.attrs and tile in op.operands for body in inner for op in body.ops):
                written.ops[0].attrs["is_fenced"] = True  # once, and not by the readers in each iteration
                perform("proxy_fence")
            barrier(memory="shared")
        at = block.ops.index(definition) + 1
        block.ops[at:at] = written.ops
        function.remark(definition, "pipelining", "kept in shared memory, for lack of registers")
        for body in (each for each in inner if each is not block):
            for dot in [op for op in body.ops if uses_matrix_unit(op) and tile in op.operands[:2]]:
                for n in (n for n in (0, 1) if dot.operands[n] is tile):
                    read = Op(
                        "stage_read", [pointer.var], [Var(tile.type)], {"buffer": number}, [], dot.location
                    )
                    body.ops.insert(body.ops.index(dot), read)
                    dot.operands[n] = read.result
