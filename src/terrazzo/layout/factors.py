"""Remembers the factors of the run-time products that this layer makes.

The stride `4 * n` of `row_major(m, n, 4)` is a new opaque value. Only its factors tell the algebra that
it starts where the mode `n:4` ends. The references are weak, so that a finished trace is not kept alive.
"""

import weakref
from contextlib import suppress
from typing import NamedTuple


class _Factors(NamedTuple):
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
