"""Everything that tracing a function can read, found without tracing it.

That gives a fingerprint, by which the cache finds compiled code, and guards, which tell a call whether a
captured value has changed since. Terrazzo's own functions are covered by `cache.package_key`.
"""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from terrazzo.host.cache import key_of
from terrazzo.host.guards import contents_guard, items_of
from terrazzo.host.programs import Guard
from terrazzo.lang.errors import CompileError
from terrazzo.lang.frontend.functions import EntryPoint, Function, KernelFunction
from terrazzo.lang.frontend.source import hides_state, is_ours

MAX_OBJECTS = 100_000
_ABSENT = object()
_PLAIN = (type(None), int, float, complex, str, bytes, range, slice, np.generic)
_MUTABLE = (list, dict, MappingProxyType, KeysView, ValuesView, ItemsView)


def _attribute(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except Exception:  # the name may be meant for another object
        return _ABSENT


def _contents(cell: CellType) -> object:
    return _attribute(cell, "cell_contents")


def _parts_of_ours(value: Any) -> list[object]:
    """The parts of one of Terrazzo's own objects, which never change and so need no guards."""
    if isinstance(value, Enum):
        return [value.name]
    if isinstance(value, tuple):
        return list(value)
    return [getattr(value, field.name) for field in fields(value)] if is_dataclass(type(value)) else []


def _package_of(function: object) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _nested_code(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(nested for each in inner for nested in _nested_code(each))]


class Dependencies:
    """The `fingerprint` and the `guards` of all that can be reached from `roots`.

    Plain Python runs only in a property's getter. The walk enters those, and the other functions of their
    packages, but no other library's.
    """

    def __init__(self, roots: object) -> None:
        self.packages: set[str] = set()
        # Any attribute that any function names may be read on any object that reaches it.
        self.attributes: set[str] = set()
        while True:
            known = len(self.attributes), len(self.packages)
            self.guards: list[Guard] = []
            self.functions: list[Function] = []  # the user's
            self.fingerprint = key_of(*self._walk(roots))
            if (len(self.attributes), len(self.packages)) == known:
                return

    def _walk(self, roots: object) -> Iterator[object]:
        pending = [roots]
        seen: dict[int, tuple[int, object]] = {}
        while pending:
            value = pending.pop()
            # A GPU's atoms hold thousands of integers, which are quicker to take a tuple at a time.
            is_integers = type(value) is tuple and {int}.issuperset(map(type, value))
            if is_integers or (isinstance(value, _PLAIN) and not isinstance(value, Enum)):
                yield type(value).__name__, repr(value)
            elif id(value) in seen:
                yield seen[id(value)][0]
            else:
                if len(seen) == MAX_OBJECTS:
                    raise CompileError(
                        f"the kernel captures more than {MAX_OBJECTS:,} objects; pass a tensor"
                    )
                seen[id(value)] = len(seen), value
                label, children = self._describe(value)
                yield label, len(children)
                pending += children

    def _watch(self, read: Callable[[], object]) -> object:
        self.guards.append((read, read()))
        return self.guards[-1][1]

    def _describe(self, value: Any) -> tuple[object, list[object]]:
        kind: type = type(value)
        if isinstance(value, Function):
            return self._describe_function(value)
        if isinstance(value, property | cached_property):
            getter = value.fget if isinstance(value, property) else value.func
            self.packages.add(_package_of(getter))
            return "property", [getter]
        if isinstance(value, FunctionType) and _package_of(value) in self.packages and not is_ours(value):
            return self._describe_python(value)
        if isinstance(value, MethodType):
            return "method", [value.__func__, value.__self__]
        if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
            return value.__qualname__, [value.__self__]
        names = [_attribute(each, name) for each in (kind, value) for name in ("__module__", "__name__")]
        label = [name for name in names if isinstance(name, str)]
        is_our_module = isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "terrazzo"
        if value is _ABSENT or hides_state(kind) or is_our_module:
            return label, []
        if is_ours(value):
            return label, _parts_of_ours(value)
        children: list[object] = []
        if isinstance(value, frozenset):
            children += sorted(value, key=repr)
        elif isinstance(value, (tuple, *_MUTABLE)):
            children += items_of(value)
            if not isinstance(value, tuple):
                self.guards.append(contents_guard(value))
        if kind not in (tuple, list, dict, frozenset):
            own = {field.name for field in fields(value)} if is_dataclass(kind) else set()
            own |= {"name", "value"} if isinstance(value, Enum) else set()
            own |= {"_fields", "_field_defaults"} if isinstance(value, tuple | type) else set()
            for name in sorted(self.attributes | own):
                if _attribute(value, name) is not _ABSENT:
                    children += [name, self._watch(partial(_attribute, value, name))]
        return label, children

    def _describe_python(self, python: FunctionType) -> tuple[object, list[object]]:
        codes = _nested_code(python.__code__)
        names = sorted({name for code in codes for name in code.co_names})
        self.attributes.update(names)
        reads = [partial(_contents, cell) for cell in python.__closure__ or ()]
        reads += [partial(python.__globals__.get, name) for name in names if name in python.__globals__]
        constants = [each for code in codes for each in code.co_consts if not isinstance(each, CodeType)]
        label = [(code.co_code, code.co_names) for code in codes]
        return label, [*map(self._watch, reads), *constants, python.__defaults__, python.__kwdefaults__]

    def _describe_function(self, function: Function) -> tuple[object, list[object]]:
        python, code = function.python, function.source.code
        cells = [self._watch(partial(_contents, cell)) for cell in python.__closure__ or ()]
        cells.append(isinstance(function, KernelFunction) and function.fast_math)
        if is_ours(python):
            defaults = (python.__defaults__, *(python.__kwdefaults__ or {}).items())
            return (python.__module__, python.__qualname__, code.co_firstlineno), [*cells, *defaults]
        self.functions.append(function)
        names, attributes = function.source.names_read
        self.attributes |= attributes
        captured = [self._watch(partial(python.__globals__.get, name, _ABSENT)) for name in names]
        parameters = function.parameters if isinstance(function, EntryPoint) else None
        label = (
            type(function).__name__,
            code.co_filename,
            code.co_firstlineno,
            function.source.lines,
            parameters,
        )
        return label, [*cells, *captured, python.__defaults__, python.__kwdefaults__]


@lru_cache(maxsize=64)
def summarized(target: object) -> object:
    """A fingerprint to stand for a target's many atoms, or the target itself if users wrote any of them."""
    dependencies = Dependencies(target)
    return target if dependencies.functions else dependencies.fingerprint
