"""`tz.kernel` and `tz.program`: calls from Python."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property, partial
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import DType
from terrazzo.host.scopes import is_diverted
from terrazzo.host.tensors import adopt, count_change, libraries
from terrazzo.lang.core.builder import is_tracing, only_in
from terrazzo.lang.core.control import State
from terrazzo.lang.frontend.functions import EntryPoint, Function, KernelFunction, Parameter
from terrazzo.lang.ops.grid import GRID_AXES
from terrazzo.lang.ops.views import Tensor
from terrazzo.runtime.devices import chosen_target, current_target, target_named
from terrazzo.runtime.jit.compile_key import Constant, Kind, Request
from terrazzo.runtime.jit.dependencies import still_hold
from terrazzo.runtime.jit.reports import Report
from terrazzo.runtime.jit.specialization import Specialization, specialize

# Python cannot spell these, so they clash with no argument.
_GRID = [Parameter(f"grid[{axis}]", False, int) for axis in range(GRID_AXES)]
_ACCEPTED = {bool: (bool,), int: (int, bool), float: (float, int, bool)}
_DESCRIPTIONS: dict[type | None, str] = {
    Tensor: "a PyTorch, NumPy or DLPack tensor",
    int: "an int",
    float: "a float",
    bool: "a bool",
    None: "a tensor or a number, or be marked tz.Const",
}


def constant_key(value: Any, name: str) -> tuple[Any, ...]:
    """Equal only for constants that compile alike: 1, 1.0 and True do not, nor do 0.0 and -0.0."""
    kind = type(value)
    if value is None or isinstance(value, int | str | DType | Function | Enum):
        return kind, value
    if isinstance(value, float | np.generic):
        return kind, repr(value)
    if is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        return kind, *(constant_key(each, name) for each in value)
    raise TypeError(
        f"{name} holds a {kind.__name__}; a tz.Const should be a number, a string, None, a dtype, a layout, "
        "an enum, a @tz.function, or a tuple or frozen dataclass of these"
    )


def _scalar(parameter: Parameter, value: Any) -> tuple[type, Any]:
    name, wanted = parameter.name, parameter.kind
    value = value.item() if isinstance(value, np.generic) else value
    given = next((kind for kind in (bool, int, float) if isinstance(value, kind)), None)
    if given is None or given not in _ACCEPTED.get(wanted or given, ()):
        raise TypeError(f"{name} is {value!r:.80}; it should be {_DESCRIPTIONS[wanted]}")
    return wanted or given, value


def with_grid(
    grid: Any, parameters: list[Parameter], values: tuple[Any, ...]
) -> tuple[list[Parameter], tuple[Any, ...]]:
    """A launch is a program whose first arguments are the grid's sizes."""
    sizes = grid if isinstance(grid, tuple) else (grid,)
    if not 1 <= len(sizes) <= GRID_AXES:
        raise ValueError(f"the grid is {grid}; it should have 1 to {GRID_AXES} sizes")
    return _GRID[: len(sizes)] + parameters, sizes + values


class _Callable(EntryPoint):
    def __init__(self, python: Callable[..., Any]) -> None:
        super().__init__(python)
        self._specializations: dict[Hashable, Specialization] = {}

    @cached_property
    def _in_order(self) -> Callable[..., tuple[Any, ...]]:
        """Binds arguments ten times as fast as `inspect` does."""
        names = "".join(f"{each.name}, " for each in self.parameters)
        bare = [
            each.replace(annotation=each.empty, default=each.empty)
            for each in self.signature.parameters.values()
        ]
        binder = eval(f"lambda {str(inspect.Signature(bare))[1:-1]}: ({names})")
        binder.__defaults__, binder.__kwdefaults__ = self.python.__defaults__, self.python.__kwdefaults__
        binder.__qualname__ = self.python.__name__
        return binder  # type: ignore[no-any-return]

    def _trace_call(self, arguments: State) -> None:
        self.trace_body(arguments)

    def _request(self, kinds: dict[str, Kind]) -> Request:
        return Request(self, kinds, self._trace_call)

    def specialize(self, **kinds: Kind) -> Specialization:
        """The code for one kind of each parameter. Operators read their own arguments."""
        return specialize(self._request({each.name: kinds[each.name] for each in self.parameters}))

    @staticmethod
    def _read(
        parameters: Sequence[Parameter], values: Sequence[Any]
    ) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """Each argument's key, the slots, and the tensors, which have to outlive the call."""
        keys: list[Any] = []
        slots: list[Any] = []
        tensors = {}
        for parameter, value in zip(parameters, values, strict=True):
            name = parameter.name
            if parameter.is_constant or (value is None and parameter.is_optional):
                keys.append(constant_key(value, name))
            elif parameter.kind in (Tensor, None) and (
                type(value) in libraries or hasattr(value, "__dlpack__")
            ):
                tensors[name] = value, library = adopt(value, name)
                signature, words = library.read(value, name)
                keys.append(signature)
                slots += words
            else:
                kind, value = _scalar(parameter, value)
                keys.append(kind)
                slots.append(value)
        return keys, slots, tensors

    def _request_for(
        self, parameters: Sequence[Parameter], values: Sequence[Any], keys: list[Any]
    ) -> Request:
        arguments = zip(parameters, values, keys, strict=True)
        return self._request(
            {each.name: Constant(value) if isinstance(key, tuple) else key for each, value, key in arguments}
        )

    def _run(self, parameters: Sequence[Parameter], values: Sequence[Any]) -> None:
        keys, slots, tensors = self._read(parameters, values)
        key = (chosen_target.get(), *keys)
        found = self._specializations.get(key)
        if found is None or not still_hold(found.guards):
            found = self._specializations[key] = specialize(self._request_for(parameters, values, keys))
        for name in found.written:
            tensor, library = tensors[name]
            if not library.is_writable(tensor):
                raise ValueError(f"{name} is read-only, but {self.python.__name__} writes to it")
            count_change(tensor)
        found.run(*slots, tensors=[tensor for tensor, _ in tensors.values()] if is_diverted() else None)

    def _report(self, parameters: Sequence[Parameter], values: Sequence[Any], target: str | None) -> Report:
        request = self._request_for(parameters, values, self._read(parameters, values)[0])
        return Report.of(request, current_target(request.place()) if target is None else target_named(target))


class Program(_Callable):
    """Host code that checks sizes, takes workspace and launches kernels, as one native function."""

    kind = "program"

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if is_tracing():
            only_in("program", "a call of a program")
            self.trace_body(self.bind(args, kwargs))
        else:
            self._run(self.parameters, self._in_order(*args, **kwargs))

    def report(self, target: str | None = None) -> Callable[..., Report]:
        """`program.report("neon")(*arguments)` compiles without running, by default for where they are."""
        return lambda *args, **kwargs: self._report(self.parameters, self._in_order(*args, **kwargs), target)


class _Launch(partial[None]):
    """A kernel with its grid."""

    traceable = True


class Kernel(_Callable, KernelFunction):
    """Code that runs once for each workgroup of a grid: `kernel[workgroups](*arguments)`."""

    __iter__ = None  # else Python would iterate through __getitem__, for ever

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return _Launch(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        if is_tracing():
            self.trace_launch(grid, self.bind(args, kwargs))
            return
        self._run(*with_grid(grid, self.parameters, self._in_order(*args, **kwargs)))

    def _trace_call(self, arguments: State) -> None:
        self.trace_launch(tuple(arguments[each.name] for each in _GRID if each.name in arguments), arguments)

    def report(self, target: str | None = None) -> Callable[..., Report]:
        """`kernel.report("neon")(*arguments)` compiles without running, by default for where they are."""
        parameters = _GRID[:1] + self.parameters
        return lambda *args, **kwargs: self._report(parameters, (1, *self._in_order(*args, **kwargs)), target)


def kernel(python: Callable[..., None]) -> Kernel:
    """Compiles a function as a kernel, on its first launch with each set of argument types and constants."""
    return Kernel(python)


def program(python: Callable[..., None]) -> Program:
    """Compiles a function as a program, on its first call with each set of argument types and constants."""
    return Program(python)
