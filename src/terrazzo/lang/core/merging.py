"""How a variable that differs between paths becomes SSA values.

A variable holds a tree: tuples, lists, dicts, views and spans, with constants and Values as leaves.
Its *template* is the same tree with a Slot at each leaf that has to travel along the jumps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from types import MethodType
from typing import Any

from terrazzo.ir.nodes import Var
from terrazzo.ir.types import Type
from terrazzo.lang.core.promotion import coerce, common_type, fits, is_constant
from terrazzo.lang.core.values import Scalar, Value, describe
from terrazzo.lang.errors import CompileError
from terrazzo.layout import Layout, SwizzledLayout


class Record:
    """A dataclass whose fields may hold run-time values."""


@dataclass(frozen=True)
class Slot:
    type: Type
    weak: bool = False

    # These let a slot stand for a run-time integer in a Layout.
    __floordiv__ = __xor__ = None


@dataclass(frozen=True)
class Unusable:
    """Marks a variable that has no one type where paths merge. Only reading it is an error."""

    reason: str


def _branches(tree: Any) -> list[Any] | None:
    if isinstance(tree, tuple | list):
        return list(tree)
    if isinstance(tree, dict):
        return [*tree.values()]
    if isinstance(tree, Record):
        return [getattr(tree, field.name) for field in fields(tree)]  # type: ignore[arg-type]
    if isinstance(tree, slice):
        return [tree.start, tree.stop, tree.step]
    if isinstance(tree, Layout):
        return [tree.shape, tree.stride]
    if isinstance(tree, SwizzledLayout):
        return [tree.swizzle, tree.layout]
    if isinstance(tree, MethodType):
        return [tree.__func__, tree.__self__]
    return None


def _rebuild(like: Any, branches: list[Any]) -> Any:
    if isinstance(like, dict):
        return dict(zip(like, branches, strict=True))
    if isinstance(like, Record | Layout | SwizzledLayout | MethodType | slice) or hasattr(like, "_fields"):
        return type(like)(*branches)
    return type(like)(branches)


def map_leaves(function: Callable[[Any], Any], tree: Any, whole: tuple[type, ...] = ()) -> Any:
    """The tree with each leaf replaced. Subtrees of the types in `whole` count as leaves."""
    branches = None if whole and isinstance(tree, whole) else _branches(tree)
    if branches is None:
        return function(tree)
    mapped = [map_leaves(function, branch, whole) for branch in branches]
    return (
        tree if all(new is old for new, old in zip(mapped, branches, strict=True)) else _rebuild(tree, mapped)
    )


def nodes(tree: Any) -> Iterator[Any]:
    """The tree, its subtrees and its leaves, in no set order."""
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        if type(node) is tuple:
            waiting += node
        elif type(node) not in (int, Scalar, str):
            waiting += _branches(node) or ()


def named_nodes(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """The tree, its subtrees and its leaves, parents first, each with a path that starts at `name`."""
    yield name, tree
    labels = [*getattr(tree, "__dataclass_fields__" if isinstance(tree, Record) else "_fields", ())]
    for at, branch in enumerate(_branches(tree) or ()):
        yield from named_nodes(f"{name}.{labels[at]}" if labels else f"{name}[{at}]", branch)


def is_run_time(tree: Any) -> bool:
    """Whether any leaf of the tree is a run-time value."""
    return isinstance(tree, Value) or any(map(is_run_time, _branches(tree) or ()))


def slot_for(leaf: Any) -> Any:
    return Slot(leaf.type, leaf.weak) if isinstance(leaf, Value) else leaf


def varying(tree: Any) -> Any:
    """The template for a tree whose numbers all vary. A view keeps its static sizes."""
    branches = _branches(tree)
    if branches is None:
        return Slot(*common_type([tree])) if is_constant(tree) else slot_for(tree)
    if isinstance(tree, Record | Layout | SwizzledLayout | MethodType):
        return map_leaves(slot_for, tree)
    return _rebuild(tree, [varying(branch) for branch in branches])


def unify(template: Any, other: Any) -> Any:
    """A template that covers `template` and `other`. It is `template` itself where that already does."""
    if template is other or isinstance(template, Unusable):
        return template
    if isinstance(other, Unusable):
        return other
    ours, theirs = _branches(template), _branches(other)
    if ours is None and theirs is None:
        return _unify_leaves(template, other)
    same_kind = type(template) is type(other) and (not isinstance(other, dict) or [*template] == [*other])
    if ours is None or theirs is None or not same_kind or len(ours) != len(theirs):
        return _mismatch(template, other)
    unified = list(map(unify, ours, theirs))
    if all(new is old for new, old in zip(unified, ours, strict=True)):
        return template
    return next((each for each in unified if isinstance(each, Unusable)), None) or _rebuild(template, unified)


def _unify_leaves(template: Any, other: Any) -> Any:
    pair = (template, other)
    if not all(isinstance(each, int | float | Value | Slot) for each in pair):
        return template if type(template) is type(other) and template == other else _mismatch(template, other)
    if all(map(is_constant, pair)) and repr(template) == repr(other):
        return template
    if len({each.type.shape for each in pair if not is_constant(each)} - {()}) > 1:
        return _mismatch(template, other)  # broadcasting one of them would change its sum
    if any(not is_constant(each) and each.type.is_pointer for each in pair):
        slot = Slot(template.type)
        if template.type != other.type:
            return _mismatch(template, other)
    else:
        try:
            slot = Slot(*common_type(pair))
            if any(is_constant(each) and not fits(each, slot.type.dtype) for each in pair):
                slot = Slot(*common_type([varying(each) for each in pair]))
        except CompileError:
            return _mismatch(template, other)
    return template if isinstance(template, Slot) and template == slot else slot


def _mismatch(a: Any, b: Any) -> Unusable:
    first, second = (
        f"a run-time {each.type}" if isinstance(each, Slot) else describe(each) for each in (a, b)
    )
    if first == second:
        second = "a different one"
    remedy = "give it one type and shape"
    if hasattr(type(a), "indices_tile") != hasattr(type(b), "indices_tile"):
        remedy += ": `.to(tz.int64)` makes a span a tile"
    return Unusable(f"is {first} on one path and {second} on another; {remedy}")


def pack(template: Any, tree: Any) -> list[Var]:
    """The values to pass for the template's slots."""
    if isinstance(template, Slot):
        return [coerce(tree, template.type).var]
    pairs = zip(_branches(template) or (), _branches(tree) or (), strict=False)
    return [var for slot, branch in pairs for var in pack(slot, branch)]


def unpack(template: Any, receivers: list[Var]) -> Any:
    """The template with a fresh Value in each slot; their variables are added to `receivers`."""

    def receive(leaf: Any) -> Any:
        if not isinstance(leaf, Slot):
            return leaf
        receivers.append(Var(leaf.type))
        return Value(receivers[-1], leaf.weak)

    return map_leaves(receive, template)
