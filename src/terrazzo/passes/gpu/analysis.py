"""Static analyses of integers and pointers: constants, divisibility, ranges, and motion in loops."""

from math import copysign
from typing import Any

from terrazzo.formats.dtypes import bool_
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.ir.spec import SPECS
from terrazzo.lang.core.values import Value
from terrazzo.passes.integers.ranges import Bounds, Ranges, is_integral
from terrazzo.passes.plan_memory import alignment_of
from terrazzo.passes.rewriting import AccessOperands

LOADS = {"load", "load_part", "gather", "load_tile", "stage_copy"}
_KEEP_DIVISORS = {"add", "sub", "min", "max", "or", "xor", "cast", "broadcast", "reshape", "transpose"}
_LARGEST_BITS = 20  # no tile is longer
_LARGEST = 1 << _LARGEST_BITS


def power_dividing(number: int) -> int:
    """Return the largest power of two that divides `number`, up to `_LARGEST`."""
    return min(number & -number or _LARGEST, _LARGEST)


def _is_zero(value: Any) -> bool:
    return value == 0 and copysign(1, value) > 0


class KnownValues:
    """A function's scalar constants, and the bounds of each integer and a power of two that divides it.

    An address's divisor is in bytes. What is said of a tile holds for each of its elements.
    """

    def __init__(self, function: Function) -> None:
        ops = list(function.body.walk())
        self.constants = {
            op.result: op.attrs["value"] for op in ops if op.name == "const" and op.result.type.is_scalar
        }
        self.zeros: set[Var] = set()  # the constants that have no bit set
        for op in ops:
            is_cast = op.name == "cast" and not op.result.type.dtype.is_power_of_two
            if (
                op.operands[0] in self.zeros
                if is_cast
                else op.name == "const" and _is_zero(op.attrs["value"])
            ):
                self.zeros.add(op.result)
        # A fixed point: each divisor starts high and only falls.
        self.divisors = {
            var: var.type.dtype.itemsize if var.type.space else 1 for var in function.body.params
        }
        self.divisors |= {var: max(self.divisors[var], fact.divisor) for var, fact in function.facts.items()}
        self._ranges = Ranges(function)
        while any([self._update(op) for op in ops]):  # noqa: C419  (each has to run)
            pass

    def value(self, var: Var) -> Any:
        """Return a scalar as a constant if it is one, or else as a traced value. A tile stays a `Var`."""
        return var if var.type.is_tile else self.constants.get(var, Value(var))

    def divisor(self, value: int | Value | Var) -> int:
        if isinstance(value, int):
            return power_dividing(value)
        return self.divisors.get(value.var if isinstance(value, Value) else value, 1)

    def bounds(self, value: int | Value | Var, at: Op | None = None) -> Bounds:
        """Return an integer's least and greatest value: anywhere, or when the operation `at` runs."""
        if isinstance(value, int):
            return value, value
        return self._ranges.bounds(value.var if isinstance(value, Value) else value, at)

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
            return alignment_of(op) if type.space == "shared" else type.dtype.itemsize
        if op.name == "rebase":
            return max(given[1], type.dtype.itemsize)
        if type.is_pointer:
            return min(given[0], given[1] * type.dtype.itemsize) if op.name == "offset" else given[0]
        if not all(is_integral(var) and not var.type.is_vector for var in (op.result, *op.operands)):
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
        if op.name == "shr" and op.operands[1] in self.constants:
            return max(given[0] >> self.constants[op.operands[1]], 1)
        if op.name == "and":
            return max(given)
        if op.name == "select":
            return min(given[1:])
        return min(given) if op.name in _KEEP_DIVISORS else 1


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
        """List the terms of a sum that vary between iterations."""
        op = self.varying.get(var)
        if op is not None and op.name == "add":
            return [term for each in op.operands for term in self._terms(each)]
        return [var] if var in self.varying else []

    def _steps_by(self, start: Var, size: int) -> bool:
        return all(self.known.divisors.get(term, 1) >= size for term in self._terms(start))

    def _changes_only_rows(self, pointer: Var) -> bool:
        """Whether a pointer moves only by integer indices, and not by the start of a slice."""
        if pointer not in self.varying:
            return True
        op = self.varying[pointer]
        if op is None or op.name != "offset":
            return False
        products = [self.varying[term] for term in self._terms(op.operands[1])]
        by_rows = all(each and each.name == "mul" and "slices" not in op.attrs for each in products)
        return by_rows and self._changes_only_rows(op.operands[0])
