"""Guards on all that a plain Python function can read besides its arguments, found from its bytecode.

Unlike a kernel, such a function may call anything. What is not known to be safe makes it unguardable.
"""

from __future__ import annotations

import builtins
import dis
import inspect
from collections.abc import Callable, ItemsView, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from numbers import Number
from operator import is_
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from terrazzo.host.binder import is_traced_function
from terrazzo.host.programs import Guard

_MAX_OBJECTS = 1000  # more would take longer to check than a body takes to run
_ABSENT = object()
# "terrazzo.", or in a bundle "package._python.", which holds "terrazzo__ops" and a user's "project__x".
_ROOT = __name__.removesuffix("host.guards")
# Of Terrazzo, these have no effect that a replay would leave out, as streams and simulators do.
_OUR_PURE = ("formats", "lang", "layout", "ops", "targets", "host.operands", "host.provider.current_target")
_PURE = ("builtins", "math", "operator", "itertools", "functools", "typing", "types", "abc")
_IMPURE = ("open", "input", "eval", "exec", "globals", "vars", "getattr", "hasattr", "__import__")
_CONSTANTS = (type(None), type(...), Number, str, bytes, range, slice, Enum, type(Enum))
_WRAPPERS = (MethodType, staticmethod, classmethod, property, cached_property, partial, type(cache(len)))


class _UnguardableError(Exception):
    pass


def is_our_module(name: str) -> bool:
    """Whether a module belongs to this copy of Terrazzo."""
    return f"{name}.".startswith(_ROOT) and not name.startswith(f"{_ROOT}project__")


def guards_of(roots: Iterable[object]) -> list[Guard] | None:
    """Guards on what functions and classes can reach, or None if a change to any of it could go unseen."""
    guards: list[Guard] = []
    pending, seen = [*roots], dict[int, object]()
    with suppress(_UnguardableError):
        while len(seen) + len(pending) < _MAX_OBJECTS:
            if not pending:
                return guards
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += _parts(value, guards)
    return None


@lru_cache(1024)
def _paths(code: CodeType) -> set[tuple[str, ...]]:
    """Each global or closure variable that code loads, with the attributes that it then takes in turn."""
    paths: list[list[str]] = []
    path: list[str] = []
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(each.argval)
        elif each.opname.startswith("LOAD") and each.opname.endswith(("GLOBAL", "GLOBALS", "NAME", "DEREF")):
            paths.append(path := [each.argval])
        else:
            path = []
            paths += [["__import__"]] * (each.opname == "IMPORT_NAME")
    return set(map(tuple, paths)).union(*[_paths(each) for each in code.co_consts if type(each) is CodeType])


def _follow(root: Callable[[], object], attributes: Iterable[str]) -> object:
    try:
        value = root()
        for name in attributes:
            value = getattr(value, name)
    except Exception:  # the body may never read it
        return _ABSENT
    return value


def _captured(function: FunctionType, guards: list[Guard]) -> Iterator[object]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    names = function.__globals__
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for name, *attributes in _paths(function.__code__):
        if name in cells:
            read = partial(_follow, partial(getattr, cells[name], "cell_contents"), attributes)
        elif name in _IMPURE and name not in names:
            raise _UnguardableError
        elif name in names or not hasattr(builtins, name):
            read = partial(names.get, name, _ABSENT)
            read = partial(_follow, read, attributes) if attributes else read
        else:
            continue
        guards.append((read, value := read()))
        yield value


def items_of(container: Any) -> list[Any]:
    if isinstance(container, dict | MappingProxyType):
        return [*container, *container.values()]
    if isinstance(container, ItemsView):  # its pairs are new objects each time
        return [each for pair in container for each in pair]
    return list(container)


def _is_unchanged(container: Any, snapshot: list[Any]) -> bool:
    items = items_of(container)
    return len(items) == len(snapshot) and all(map(is_, items, snapshot))


def contents_guard(container: Any) -> Guard:
    """A guard that a list, set, dict or view still holds the very objects that it holds now."""
    return partial(_is_unchanged, container, items_of(container)), True


def _parts(value: Any, guards: list[Guard]) -> Iterable[object]:
    """Add the guards on one object, and return the objects that it leads to."""
    kind: Any = type(value)
    if isinstance(value, _CONSTANTS) or value is _ABSENT or is_traced_function(value):
        return ()  # a kernel's guards come with its calls
    if "dtype" in (each.__name__ for each in kind.__mro__):
        return ()
    if isinstance(value, _WRAPPERS):
        names = ("__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords")
        return [getattr(value, name, None) for name in names]
    owner = value if isinstance(value, type) or inspect.isroutine(value) else kind
    # `functools.wraps` changes a function's `__module__`, but not its globals.
    module = str(
        value.__globals__.get("__name__") if kind is FunctionType else getattr(owner, "__module__", "")
    )
    if kind is FunctionType and "_tz_run" in value.__globals__:  # another operator
        return [value.__wrapped__]
    if is_our_module(module):
        path = module.removeprefix(_ROOT).removeprefix("terrazzo__").replace("__", ".")
        if f"{path}.{owner.__name__}".startswith(_OUR_PURE):
            return ()
    elif kind is FunctionType:
        return _captured(value, guards)
    elif isinstance(value, type):
        if module.lstrip("_") in _PURE or issubclass(value, Number | Exception):
            return ()
        if value.__new__ is object.__new__ or issubclass(value, tuple):
            guards.append(contents_guard(vars(value)))
            members = [each for name, each in vars(value).items() if _is_users(name, each)]
            return [*members, *value.__bases__]
    elif inspect.isbuiltin(value):
        if not isinstance(value.__self__, ModuleType | None):
            return [value.__self__]
        if module.lstrip("_") in _PURE and value.__name__ not in _IMPURE:
            return ()
    elif isinstance(value, tuple | frozenset):
        return [*value, kind]
    elif kind in (list, set, dict, MappingProxyType):
        guards.append(contents_guard(value))
        return items_of(value)
    elif kind is SimpleNamespace or (_is_plain_class(kind) and _has_only_a_dict(value)):
        return [vars(value), kind]
    raise _UnguardableError


def _is_users(name: str, member: object) -> bool:
    """Whether a member of a class is code or data, and not a field's descriptor or Python's bookkeeping."""
    if name.startswith("__") and name.endswith("__"):
        return name != "__repr__" and isinstance(member, (FunctionType, *_WRAPPERS))
    return isinstance(member, property) or not inspect.isdatadescriptor(member) or hasattr(member, "__dict__")


def _has_only_a_dict(value: object) -> bool:
    return hasattr(value, "__dict__") and not getattr(value, "__slots__", ())


def _is_plain_class(kind: Any) -> bool:
    """Whether a class has no base that is written in C, whose state would be hidden."""
    return kind.__new__ is object.__new__
