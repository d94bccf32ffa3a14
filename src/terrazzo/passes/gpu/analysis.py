"""Static analyses of integers and pointers: constants, divisibility, and motion between loop iterations."""

from typing import Any

from terrazzo.formats.dtypes import bool_
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.lang.core.values import Value
from terrazzo.passes.plan_memory import SHARED_ALIGNMENT
from terrazzo.passes.rewriting import AccessOperands

LOADS = {"load", "load_part", "gather", "load_tile", "stage_copy"}
_LARGEST_BITS = 20  # no tile is longer
_LARGEST = 1 << _LARGEST_BITS


def power_dividing(number: int) -> int:
    """Return the largest power of two that divides `number`, up to `_LARGEST`."""
    return min(number & -number or _LARGEST, _LARGEST)


class KnownValues:
    """A function's scalar constants, and a power of two that divides each integer and each address."""

    def __init__(self, function: Function) -> None:
        ops = list(function.body.walk())
        self.constants = {
            op.result: op.attrs["value"] for op in ops if op.name == "const" and op.result.type.is_scalar
        }
        # A fixed point: each divisor starts high and only falls.
        self.divisors = {
            var: var.type.dtype.itemsize if var.type.space else 1 for var in function.body.params
        }
        while any([self._update(op) for op in ops]):  # noqa: C419  (each has to run)
            pass

    def value(self, var: Var) -> Any:
        """Return a scalar as a constant if it is one, or else as a traced value. A tile stays a `Var`."""
        return var if var.type.is_tile else self.constants.get(var, Value(var))

    def divisor(self, value: Any) -> int:
        return power_dividing(value) if isinstance(value, int) else self.divisors.get(value.var, 1)

    def _update(self, op: Op) -> bool:
        given = [self.divisors.get(var, _LARGEST) for var in op.operands]
        if op.receivers:
            found = dict(zip(op.receivers, given, strict=True))
        else:
            found = {} if op.blocks else {var: self._of_result(op, given) for var in op.results}
        changes = {var: each for var, each in found.items() if each < self.divisors.get(var, 2 * _LARGEST)}
        self.divisors.update(changes)
        return bool(changes)

    def _of_result(self, op: Op, given: list[int]) -> int:
        type = op.result.type
        if op.name == "alloc":
            return SHARED_ALIGNMENT if type.space == "shared" else type.dtype.itemsize
        if type.is_pointer:
            return min(given[0], given[1] * type.dtype.itemsize) if op.name == "offset" else given[0]
        if not all(var.type.is_scalar and not var.type.dtype.is_float for var in (op.result, *op.operands)):
            return 1
        if type.dtype is bool_:
            return 1
        if op.name == "const":
            return power_dividing(int(op.attrs["value"]))
        if op.name == "mul":
            return min(given[0] * given[1], _LARGEST)
        if op.name == "shl":
            return min(
                given[0] << min(max(self.constants.get(op.operands[1], 0), 0), _LARGEST_BITS), _LARGEST
            )
        if op.name == "and":
            return max(given)
        if op.name == "select":
            return min(given[1:])
        return min(given) if op.name in ("add", "sub", "min", "max", "or", "xor", "cast") else 1


class LoopMotion:
    """How the address of a tile changes from one iteration of a loop to another."""

    def __init__(self, loop: Op, known: KnownValues) -> None:
        self.known = known
        # Each value that may differ between iterations, and its operation if that only computes.
        self.varying: dict[Var, Op | None] = dict.fromkeys(loop.receivers)
        for op in loop.blocks[0].walk():
            if op.blocks or op.name in LOADS or SPECS[op.name].has_effects:
                self.varying |= dict.fromkeys([*op.results, *(op.receivers if op.blocks else ())])
            elif any(var in self.varying for var in op.operands):
                self.varying[op.result] = op

    def moves_by_whole_tiles(self, access: Op) -> bool:
        """Whether any two iterations reach either the same tile, or tiles that share no element."""
        tile, starts, extents, strides, origin = AccessOperands.of(access)
        return (
            not any(var in self.varying for var in (*extents, *strides, origin))
            and self._changes_only_rows(access.operands[0])
            and all(self._steps_by(start, size) for start, size in zip(starts, tile.type.shape, strict=True))
        )

    def _terms(self, var: Var) -> list[Var]:
        """List the terms of a sum or of a pointer that vary between iterations."""
        op = self.varying.get(var)
        if op is not None and op.name in ("add", "offset"):
            return [term for each in op.operands for term in self._terms(each)]
        return [var] if var in self.varying else []

    def _steps_by(self, start: Var, size: int) -> bool:
        return all(self.known.divisors.get(term, 1) >= size for term in self._terms(start))

    def _changes_only_rows(self, pointer: Var) -> bool:
        """Whether a pointer moves only by integer indices. A slice's start is told apart by its clamp."""

        def is_clamped(var: Var) -> bool:
            op = self.varying.get(var)
            return op is not None and op.name == "select"

        products = [self.varying[term] for term in self._terms(pointer)]
        return all(op and op.name == "mul" and not any(map(is_clamped, op.operands)) for op in products)
