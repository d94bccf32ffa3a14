"""The argument binder: from a call's Python values to the kinds that select its code, and its slots.

A *kind* is what an argument is at compile time. A *slot* is one 64-bit word that is passed at run time.
Structures are first flattened to their leaves, each named by its path, such as `w.scale` or `layers[1]`.
Inside a structure, tensors and numbers are run-time values, and all else is constant.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

from terrazzo.formats.dtypes import DType
from terrazzo.host.devices import Device, common_device
from terrazzo.host.tensors import Signature, adopt, expected_tensor, is_numpy, libraries

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Parameter(NamedTuple):
    """A parameter of a kernel or a program, or one leaf of a structured argument."""

    name: str
    # "tensor", "int", "float", "bool", "constant" or "any", as a manifest spells them; or "structure".
    accepts: str
    is_optional: bool = False


@dataclass(frozen=True)
class Constant:
    """A compile-time value."""

    value: Any


class TensorView:
    """A tensor argument that has already been read, or reshaped without the help of its library."""

    def __init__(self, signature: Signature, slots: tuple[int, ...], owner: Any) -> None:
        """`owner` is the adopted tensor that the slots point into."""
        self.signature, self.slots, self.owner = signature, slots, owner


# A tensor's signature, or int, float or bool, or a constant.
Kind = Signature | type | Constant
Arguments = tuple[Sequence[Parameter], Sequence[Any]]

# Python cannot spell these names, so they clash with no argument.
GRID = tuple(Parameter(f"grid[{axis}]", "int") for axis in range(3))

_SCALARS: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int, bool), "float": (float, int, bool)}
_NUMBERS = (bool, int, float)
_EXPECTED = {
    "int": "an int",
    "float": "a float",
    "bool": "a bool",
    "any": "a tensor or a number, or be marked tz.Const",
}
_MAX_DEPTH = 32


def names_taken_by(function: Callable[..., Any], offered: Sequence[str], role: str) -> list[str]:
    """The arguments that a function of some of a call's arguments names. `role` names it in errors."""
    names: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += offered
        elif name in offered and parameter.kind is not parameter.POSITIONAL_ONLY:
            names.append(name)
        elif parameter.default is parameter.empty:
            raise TypeError(f"{role} takes {name}; it should take some of {', '.join(offered)}, by name")
    return names


# By a function's code, since a lambda is a new object at each launch, and by the kernel's parameters.
_grid_names: dict[tuple[Any, ...], list[str] | None] = {}


def grid_of(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a grid function with the arguments that it names, or else with one dict of them all."""
    key = (function.__code__, *arguments) if inspect.isfunction(function) else None
    if key in _grid_names:
        names = _grid_names[key]
    else:
        parameters = inspect.signature(function).parameters.values()
        needed = [
            each.name for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL
        ]
        takes_dict = len(needed) == 1 and not any(each.name in arguments for each in parameters)
        names = None if takes_dict else names_taken_by(function, [*arguments], "grid")
        if key:
            _grid_names[key] = names
    return (
        function(dict(arguments)) if names is None else function(**{each: arguments[each] for each in names})
    )


def with_grid(grid: Any, parameters: Sequence[Parameter], values: Sequence[Any]) -> Arguments:
    """A kernel's launch is a program whose first arguments are the grid's sizes."""
    sizes = grid if isinstance(grid, tuple) else (grid,)
    if not 1 <= len(sizes) <= len(GRID):
        raise ValueError(f"the grid is {grid}; it should have 1 to {len(GRID)} sizes")
    return (*GRID[: len(sizes)], *parameters), (*sizes, *values)


def _is_tensor(value: Any) -> bool:
    return type(value) in libraries or isinstance(value, TensorView) or hasattr(value, "__dlpack__")


def is_traced_function(value: Any) -> bool:
    """Whether `value` is a `@tz.function`, a kernel or a program."""
    return getattr(type(value), "traceable", False) and hasattr(value, "__name__")


def constant_key(value: Any, name: str) -> tuple[Any, ...]:
    """A key that is equal only for constants that compile alike: not for 1, 1.0 and True, nor for ±0.0."""
    kind = type(value)
    if value is None or isinstance(value, (int, str, DType, Enum)):
        return kind, value
    if isinstance(value, float):
        return kind, repr(value)
    if is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        value = tuple([getattr(value, field) for field in field_names(kind)])
    if isinstance(value, tuple):
        return kind, *[constant_key(each, name) for each in value]
    if is_traced_function(value):
        return kind, value
    if is_numpy(value, "generic"):
        return kind, repr(value)
    raise TypeError(
        f"{name} holds a {kind.__name__}; a tz.Const should be a number, a string, None, a dtype, a layout, "
        "an enum, a @tz.function, or a tuple or frozen dataclass of these"
    )


def _read_scalar(name: str, accepts: str, value: Any) -> tuple[type, Any]:
    if type(value) not in _NUMBERS and is_numpy(value, "generic"):
        value = value.item()
    for given in _NUMBERS:
        if isinstance(value, given):
            allowed = (given,) if accepts == "any" else _SCALARS.get(accepts, ())
            if given in allowed:
                return allowed[0], value
            break
    raise TypeError(f"{name} is {value!r:.80}; it should be {_EXPECTED.get(accepts) or expected_tensor()}")


def read(
    parameters: Sequence[Parameter], values: Sequence[Any]
) -> tuple[list[Any], list[Any], dict[str, Any]]:
    """Check flat arguments. Returns a key for each, the slots, and the tensors that the slots point into."""
    keys: list[Any] = []
    slots: list[Any] = []
    tensors = {}
    for (name, accepts, is_optional), value in zip(parameters, values, strict=True):
        if accepts == "constant" or (value is None and is_optional):
            keys.append(constant_key(value, name))
        elif accepts == "structure":
            keys.append((name, value))
        elif accepts in _SCALARS or not (type(value) in libraries or _is_tensor(value)):
            kind = type(value)
            if kind not in _SCALARS.get(accepts, ())[:1]:
                kind, value = _read_scalar(name, accepts, value)
            keys.append(kind)
            slots.append(value)
        else:
            if isinstance(value, TensorView):
                signature, words, tensors[name] = value.signature, value.slots, value.owner
            else:
                tensors[name], library = adopt(value, name)
                signature, words = library.read(tensors[name], name)
            keys.append(signature)
            slots += words
    return keys, slots, tensors


def kinds_of(parameters: Sequence[Parameter], values: Sequence[Any], keys: Sequence[Any]) -> dict[str, Kind]:
    """The kind of each flat argument, given the keys that `read` returned."""
    arguments = zip(parameters, values, keys, strict=True)
    return {each.name: Constant(value) if isinstance(key, tuple) else key for each, value, key in arguments}


def slot_formats(kinds: Mapping[str, Kind]) -> list[tuple[str, str]]:
    """For each slot, the name of its argument and its `struct` format. Only addresses are "Q"."""

    def formats(kind: Kind) -> str:
        if isinstance(kind, Signature):
            return "Q" + "qq" * kind.ndim
        return "" if isinstance(kind, Constant) else "d" if kind is float else "q"

    return [(name, each) for name, kind in kinds.items() for each in formats(kind)]


def device_of(kinds: Mapping[str, Kind]) -> Device | None:
    """The device of all the tensors among `kinds`."""
    return common_device({name: kind.device for name, kind in kinds.items() if isinstance(kind, Signature)})


@cache
def field_names(kind: Any) -> tuple[str, ...]:
    """The fields of a NamedTuple's or a dataclass's type."""
    return kind._fields if issubclass(kind, tuple) else tuple(each.name for each in fields(kind))


@cache
def _child_paths(path: str, structure: type | int) -> list[str]:
    if isinstance(structure, int):
        return [f"{path}[{index}]" for index in range(structure)]
    return [f"{path}.{field}" for field in field_names(structure)]


def _is_structure(value: Any) -> bool:
    """Whether to flatten `value`: a tuple or a dataclass, unless that is frozen and has no tensors."""
    kind = type(value)
    if isinstance(value, tuple):
        return True
    if not is_dataclass(kind) or kind is Constant or _is_tensor(value):
        return False
    return not kind.__dataclass_params__.frozen or _holds_tensor(value)  # type: ignore[attr-defined]


def _holds_tensor(value: Any) -> bool:
    if value is None or isinstance(value, (int, float, str, DType)):
        return False
    if _is_tensor(value) or hasattr(value, "__terrazzo_argument__"):
        return True
    return (isinstance(value, tuple) or is_dataclass(type(value))) and any(map(_holds_tensor, _items(value)))


def _items(structure: Any) -> Sequence[Any]:
    if isinstance(structure, tuple):
        return structure
    return [getattr(structure, field) for field in field_names(structure.__class__)]


def _refuse_shadowing(path: str, structure: Any) -> None:
    """Refuse an instance attribute that shadows a class attribute, since only fields reach a kernel."""
    kind = structure.__class__
    for name in vars(structure).keys() - field_names(kind):
        if hasattr(kind, name) and not isinstance(getattr(kind, name), cached_property):
            raise TypeError(f"{path}.{name} hides an attribute of {kind.__name__}; it should be a field")


def _leaves(
    parameter: Parameter, value: Any, whole: Collection[str], depth: int = 0
) -> Iterator[tuple[Parameter, Any]]:
    """Yield an argument's leaves. A structure's follow `type(path)`: its class, or a tuple's length."""
    path = parameter.name
    if parameter.accepts != "any" or path in whole:
        yield parameter, value
        return
    if hasattr(value, "__terrazzo_argument__"):
        value = value.__terrazzo_argument__()
    if _is_structure(value):
        if depth == _MAX_DEPTH:
            raise ValueError(f"{path:.80} is nested more than {_MAX_DEPTH} deep; it may contain itself")
        if hasattr(value, "__dict__") and not isinstance(value, tuple):
            _refuse_shadowing(path, value)
        is_plain = isinstance(value, tuple) and not hasattr(value, "_fields")
        structure: Any = len(value) if is_plain else type(value)
        yield Parameter(f"type({path})", "structure"), structure
        for child, item in zip(_child_paths(path, structure), _items(value), strict=True):
            yield from _leaves(Parameter(child, "any", True), item, whole, depth + 1)
    elif not depth or _is_tensor(value) or isinstance(value, (int, float)) or is_numpy(value, "generic"):
        is_constant = depth and isinstance(value, Enum)
        yield Parameter(path, "constant") if is_constant else parameter, value
    else:
        yield Parameter(path, "constant"), _unwrapped(value)


def _unwrapped(value: Any) -> Any:
    return value.value if type(value) is Constant else value


class FlatSignature:
    """Fixed names and a fixed order for the leaves of a program's arguments. See `flat_signature`."""

    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        arguments = ast.parse(f"def flat(*, {self.text}): ...").body[0].args  # type: ignore[attr-defined]
        # For each flat name: what it accepts, or None for a parameter of the program, and its source.
        self._entries: dict[str, tuple[str | None, Any]] = {}
        self._paths: set[str] = set()
        for each, source in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            accepts = ast.unparse(each.annotation) if each.annotation else source and "tensor"
            if accepts not in (None, "tensor", "constant", *_SCALARS):
                raise ValueError(
                    f"{each.arg} is a {accepts}; it should be a tensor, int, float, bool or constant"
                )
            self._entries[each.arg] = accepts, self._source(source or ast.Name(each.arg))

    def _source(self, node: ast.expr) -> Any:
        """A leaf's path, or a nested tuple of them."""
        if isinstance(node, ast.Tuple):
            return tuple(map(self._source, node.elts))
        self._paths.add(path := ast.unparse(node))
        return path

    def parameters(self, declared: Sequence[Parameter]) -> list[Parameter]:
        """The flat parameters of a program that has the `declared` ones."""
        own = {each.name: each for each in declared}
        if unknown := [name for name, (accepts, _) in self._entries.items() if not (accepts or name in own)]:
            raise ValueError(f"the flat signature lists {unknown[0]}, which is not a parameter")
        return [
            Parameter(name, accepts, True) if accepts else own[name]
            for name, (accepts, _) in self._entries.items()
        ]

    def arrange(self, parameters: Sequence[Parameter], values: Sequence[Any]) -> Arguments:
        """The grid, the listed arguments in their order, and then the structures' types."""
        grid, types, by_path = [], [], {}
        for parameter, value in zip(parameters, values, strict=True):
            for leaf, item in _leaves(parameter, value, self._paths):
                if leaf.name in self._paths:
                    by_path[leaf.name] = _unwrapped(item)
                elif leaf.accepts == "structure":
                    types.append((leaf, item))
                elif leaf in GRID:
                    grid.append((leaf, item))
                elif not (item is None or isinstance(item, (int, float))):
                    raise TypeError(f"{leaf.name} is not in the program's flat signature; it should be None")

        given = [_gathered(by_path, source) for _, source in self._entries.values()]
        return _unzipped([*grid, *zip(self.parameters(parameters), given, strict=True), *types])

    def by_path(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        """Undo the renaming that `arrange` does."""
        found = {name: value for name, value in flat.items() if name not in self._entries}
        pending: list[tuple[Any, Any]] = [
            (source, flat.get(name)) for name, (_, source) in self._entries.items()
        ]
        while pending:
            source, value = pending.pop()
            if isinstance(source, tuple):
                pending += zip(source, value, strict=True)
            else:
                found[source] = value
        return found


def _gathered(by_path: Mapping[str, Any], source: Any) -> Any:
    # Not a closure: one that calls itself is a reference cycle, which would keep the call's tensors alive.
    return by_path.get(source) if type(source) is str else tuple(_gathered(by_path, each) for each in source)


def flat_signature(text: str) -> Callable[[_Function], _Function]:
    """Fix the flat names and order of a program's arguments, which its C function and its variants show.

    It goes below `@tz.program`. `text` reads as a parameter list, such as
    `"w=w.data, rows: int = w.rows, out, format: constant = (w.scheme, w.packing)"`. A bare name is a
    parameter of the program. A path is a tensor unless annotated. A leaf that is not listed has to be
    None or a number, and is None in the program.
    """

    def decorate(python: _Function) -> _Function:
        python.flat_signature = FlatSignature(text)  # type: ignore[attr-defined]
        return python

    return decorate


def _unzipped(pairs: Sequence[tuple[Parameter, Any]]) -> Arguments:
    return [parameter for parameter, _ in pairs], [value for _, value in pairs]


def flatten(parameters: Sequence[Parameter], values: Sequence[Any], flat: FlatSignature | None) -> Arguments:
    """Replace each structured argument by its type and its leaves."""
    if flat is not None:
        return flat.arrange(parameters, values)
    for at, parameter in enumerate(parameters):
        if parameter.accepts == "any" and not (type(values[at]) in libraries or type(values[at]) in _NUMBERS):
            pairs = zip(parameters, values, strict=True)
            return _unzipped([leaf for each, given in pairs for leaf in _leaves(each, given, ())])
    return parameters, values


def unflatten(path: str, leaves: Mapping[str, Any], make: Callable[[Any, list[Any]], Any]) -> Any:
    """Rebuild the argument at `path` from leaves by their paths. `make(type, fields)` builds a dataclass."""
    structure = leaves.get(f"type({path})")
    if structure is None:
        return leaves.get(path)
    items = [unflatten(child, leaves, make) for child in _child_paths(path, structure)]
    if isinstance(structure, int):
        return tuple(items)
    return structure._make(items) if issubclass(structure, tuple) else make(structure, items)
