"""Loads a transposed matrix's tiles along its columns, which are contiguous, and then transposes them."""

from __future__ import annotations

from typing import Any

from terrazzo.ir.nodes import Function, Op
from terrazzo.ir.types import INDEX, tile_type
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.promotion import coerce
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.hardware.target import Target
from terrazzo.passes.rewriting import AccessOperands, Rewriter

_LEAST_ROWS = 8  # shorter columns are no quicker to load than single elements


class ColumnMajorLoads(Rewriter):
    """A last stride of 1 is always a constant, so a matrix without one is tested for a first stride of 1."""

    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function, target)
        self.constants = {op.result: op.attrs["value"] for op in function.body.walk() if op.name == "const"}

    def handle(self, op: Op) -> None:
        if op.name != "load_tile" or len(shape := op.result.type.shape) != 2 or shape[0] < _LEAST_ROWS:
            return self.keep(op)
        _, starts, _, (first, last), _ = AccessOperands.of(op)
        if self.constants.get(last) == 1 or starts[0].type.is_tile:
            return self.keep(op)
        pointer, fill, row, rows, _, *columns, origin = operands = list(map(Value, op.operands))

        def by_columns() -> Any:
            swapped = (pointer, fill, *columns, row, rows, coerce(1, INDEX), origin)
            return emit(op.name, swapped, tile_type(op.result.type.dtype, shape[::-1]), **op.attrs).T

        is_transposed = self.constants.get(first, Value(first)) == 1
        return self.replace(
            op, branch(is_transposed, by_columns, lambda: emit(op.name, operands, op.result.type, **op.attrs))
        )
