"""What is known of a function's integers and pointers at compile time."""

from typing import Any

from terrazzo.formats.dtypes import bool_
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.lang.core.values import Value
from terrazzo.passes.plan_memory import SHARED_ALIGNMENT

_LARGEST_BITS = 20  # no tile is longer
_LARGEST = 1 << _LARGEST_BITS


def power_dividing(number: int) -> int:
    """The largest power of two, within reason, that divides it."""
    return min(number & -number or _LARGEST, _LARGEST)


class KnownValues:
    def __init__(self, function: Function) -> None:
        ops = list(function.body.walk())
        self.constants = {
            op.result: op.attrs["value"] for op in ops if op.name == "const" and op.result.type.is_scalar
        }
        # A power of two that divides each integer, and each pointer's address. It starts high and only falls.
        self.divisors = {
            var: var.type.dtype.itemsize if var.type.space else 1 for var in function.body.params
        }
        while any([self._update(op) for op in ops]):  # noqa: C419  (each has to run)
            pass

    def value(self, var: Var) -> Any:
        return self.constants.get(var, Value(var))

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
