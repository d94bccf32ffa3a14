"""Nested tuples of integers: the shapes, strides and coordinates of layouts."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from terrazzo.layout.errors import LayoutError
from terrazzo.layout.integers import Integer, as_integer, is_static

# An Integer, or a tuple of Nested.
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
