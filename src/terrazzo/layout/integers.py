"""Integers that are static (a Python int) or known only at run time, and nested tuples of them.

A run-time integer cannot be compared or branched on, and each operation on it may emit an instruction.
So the predicates here mean "known to hold", and the operations skip what changes nothing.
"""

import operator
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from terrazzo.layout.errors import LayoutError


class _Factors(NamedTuple):
    """The factors of a run-time product that this layer made.

    The stride `4 * n` of `row_major(m, n, 4)` is a new opaque value. Only its factors tell the algebra that
    it starts where the mode `n:4` ends. The references are weak, so that a finished trace is not kept alive.
    """

    coefficient: int
    # Sorted by id. An object has one plain weak reference, so that id stands for it even after it dies.
    unknowns: tuple[weakref.ref[object], ...]


_products: dict[int, _Factors] = {}


def remember_product(value: object, left: object, right: object) -> None:
    """Record that the run-time `value` is `left * right`."""
    # Values that allow no weak reference simply stay opaque.
    with suppress(TypeError):
        if id(value) not in _products:
            factors = _factorise(left, right)
            weakref.finalize(value, _products.pop, id(value))
            _products[id(value)] = factors


def has_factors(value: object, left: object, right: object) -> bool:
    """Whether `value` is remembered to have the factors of `left * right`, in any order."""
    try:
        actual, expected = _factorise(value), _factorise(left, right)
    except TypeError:
        return False
    same_unknowns = list(map(id, actual.unknowns)) == list(map(id, expected.unknowns))
    return same_unknowns and actual.coefficient == expected.coefficient


def _factorise(*values: object) -> _Factors:
    coefficient = 1
    unknowns: list[weakref.ref[object]] = []
    for value in values:
        if isinstance(value, int):
            coefficient *= value
        elif known := _products.get(id(value)):
            coefficient *= known.coefficient
            unknowns.extend(known.unknowns)
        else:
            unknowns.append(weakref.ref(value))
    return _Factors(coefficient, tuple(sorted(unknowns, key=id)))


# The compiler owns the class of run-time integers, and this layer may not import it.
Integer: TypeAlias = Any


def as_integer(value: object, name: str) -> Integer:
    """Return `value` as a Python int if it is one in any guise, and unchanged if it is a run-time integer."""
    if type(value) is int:
        return value
    if type(value).__name__ != "bool":  # NumPy's too, which is an index before 2.3
        try:
            return int(operator.index(value))  # type: ignore[arg-type]
        except TypeError:
            kind = type(value)
            # Arrays, and NumPy's floats and bools, have every operator without being integers.
            if hasattr(kind, "__floordiv__") and hasattr(kind, "__xor__") and not hasattr(kind, "__array__"):
                return value
    raise TypeError(f"{name} must be an integer, not {type(value).__name__}")


def as_static(value: object, name: str) -> int:
    integer = as_integer(value, name)
    if not isinstance(integer, int):
        raise TypeError(f"{name} must be a static integer, not a run-time value")
    return integer


def is_static(*values: Integer) -> bool:
    return all(type(value) is int for value in values)


def same(left: Integer, right: Integer) -> bool:
    """Whether two integers are known to be equal."""
    return left is right or (type(left) is int and type(right) is int and left == right)


def is_negative(value: Integer) -> bool:
    """Whether `value` is known to be negative."""
    return type(value) is int and value < 0


def add(left: Integer, right: Integer) -> Integer:
    if same(left, 0):
        return right
    return left if same(right, 0) else left + right


def multiply(left: Integer, right: Integer) -> Integer:
    if same(left, 0) or same(right, 0):
        return 0
    if same(left, 1):
        return right
    if same(right, 1):
        return left
    result = left * right
    if not is_static(result):
        remember_product(result, left, right)
    return result


def product(values: Iterable[Integer]) -> Integer:
    # Static factors first, so that they fold into one.
    return reduce(multiply, sorted(values, key=is_static, reverse=True), 1)


def is_product(value: Integer, left: Integer, right: Integer) -> bool:
    """Whether `value` is known to be `left * right`. Emits no run-time operation."""
    needs_no_instruction = is_static(left, right) or any(
        same(factor, trivial) for factor in (left, right) for trivial in (0, 1)
    )
    if needs_no_instruction and same(value, multiply(left, right)):
        return True
    return has_factors(value, left, right)


def ceil_divide(dividend: Integer, divisor: Integer) -> Integer:
    if same(divisor, 1) or same(dividend, 0):
        return dividend
    return 1 if same(dividend, divisor) else add(dividend, divisor - 1) // divisor


def sign_mask(value: Integer) -> Integer:
    """-1 for a negative run-time value of up to 64 bits, else 0."""
    # In steps, because a 32-bit value cannot be shifted by 63 at once.
    return value >> 31 >> 31 >> 1


def positive_part(value: Integer) -> Integer:
    """`max(value, 0)`, without a comparison."""
    return max(value, 0) if is_static(value) else value - (value & sign_mask(value))


# An Integer, or a tuple of Nested: a shape, a stride or a coordinate.
Nested: TypeAlias = Any

MAX_DEPTH = 32
MAX_ENTRIES = 1024


def as_nested(value: object, name: str) -> Nested:
    """Check `value`, and return it as plain tuples of integers."""
    entries = 0

    def convert(node: object, level: int) -> Nested:
        nonlocal entries
        if not isinstance(node, tuple):
            return as_integer(node, f"each leaf of {name}")
        entries += len(node)
        if level == MAX_DEPTH:
            raise LayoutError(f"{name} is nested more than {MAX_DEPTH} deep")
        if entries > MAX_ENTRIES:
            raise LayoutError(f"{name} has more than {MAX_ENTRIES} entries")
        return tuple(convert(child, level + 1) for child in node)

    return convert(value, 0)


def flatten(tree: Nested) -> list[Integer]:
    return [leaf for child in tree for leaf in flatten(child)] if isinstance(tree, tuple) else [tree]


def unflatten(leaves: Iterable[Nested], like: Nested) -> Nested:
    """Put `leaves` in the places of the leaves of `like`."""

    def fill(node: Nested, remaining: Iterator[Nested]) -> Nested:
        return tuple(fill(child, remaining) for child in node) if isinstance(node, tuple) else next(remaining)

    return fill(like, iter(leaves))


def depth(tree: Nested) -> int:
    return 1 + max(map(depth, tree), default=0) if isinstance(tree, tuple) else 0


def congruent(left: Nested, right: Nested) -> bool:
    """Whether two nested tuples have the same structure."""
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(congruent, left, right))
    return not isinstance(left, tuple) and not isinstance(right, tuple)


def comparable(tree: Nested) -> object:
    """A stand-in for `tree` that is safe to compare and hash, for as long as `tree` is alive."""
    if isinstance(tree, tuple):
        return tuple(map(comparable, tree))
    return tree if is_static(tree) else ("run time", id(tree))


def show(tree: Nested, *, as_python: bool = False) -> str:
    """Write `tree` out, with `?` for a run-time leaf, whose own repr may differ from run to run."""
    if not isinstance(tree, tuple):
        return str(tree) if is_static(tree) else "?"
    children = [show(child, as_python=as_python) for child in tree]
    if as_python:
        return f"({', '.join(children)}{',' if len(children) == 1 else ''})"
    return f"({','.join(children)})"
