"""Functions written in the language: helpers, kernels and programs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, update_wrapper
from types import FunctionType, MethodType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

from terrazzo.formats.dtypes import float64
from terrazzo.ir import nodes
from terrazzo.ir.types import INDEX
from terrazzo.lang.core import promotion
from terrazzo.lang.core.builder import Builder, current, is_tracing, only_in
from terrazzo.lang.core.control import Diverged, State, check
from terrazzo.lang.core.merging import is_run_time, named_nodes, pack, unpack, varying
from terrazzo.lang.core.values import Value, describe, perform
from terrazzo.lang.errors import CompileError
from terrazzo.lang.frontend.source import Source
from terrazzo.lang.frontend.statements import trace_call
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.grid import GRID_AXES
from terrazzo.lang.ops.views import Tensor

_T = TypeVar("_T")
_Callable = TypeVar("_Callable", bound=Callable[..., Any])

_CONSTANT = "terrazzo.Const"
Const = Annotated[_T, _CONSTANT]
"""Marks a compile-time parameter, as in `block: tz.Const[int]`. Each value compiles a new specialisation."""

MAX_WORKGROUPS = 1 << 48


@dataclass(frozen=True)
class Parameter:
    name: str
    is_constant: bool
    # Tensor, int, float or bool, where the annotation names just one of them.
    kind: type | None
    is_optional: bool = False


class Function:
    """A Python function that is traced, never run."""

    traceable = True

    def __init__(self, python: Callable[..., Any]) -> None:
        if not isinstance(python, FunctionType):
            raise TypeError(f"expected a function written with `def`, not {describe(python)}")
        self.python = python
        self.source = Source(python)
        update_wrapper(self, python)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.python, follow_wrapped=False)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> State:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.python.__name__}(): {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            raise TypeError(f"{self.python.__name__} is a @tz.function; call it from a kernel or a program")
        return trace_call(self.python, self.source, self.bind(args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.python.__qualname__}>"


def function(python: _Callable) -> _Callable:
    """Marks a helper that kernels and programs may call. It is inlined."""
    return cast(_Callable, Function(python))


class EntryPoint(Function):
    """A kernel or a program: a traced function that has a native signature."""

    kind: Literal["kernel", "program"]

    @cached_property
    def symbol(self) -> str:
        """The name in generated code. Assign to it to keep a released symbol through a rename."""
        return self.python.__name__

    @cached_property
    def parameters(self) -> list[Parameter]:
        result = []
        for name, parameter in self.signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise CompileError(f"a {self.kind} cannot take *{name}; name each argument of {self!r}")
            result.append(self._parameter(parameter))
        return result

    def _parameter(self, parameter: inspect.Parameter) -> Parameter:
        name, annotation = parameter.name, parameter.annotation
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, self.python.__globals__)
            except NameError as error:
                raise CompileError(f"the annotation of {name} in {self!r} cannot be read: {error}") from None
        options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
        is_constant = any(_CONSTANT in getattr(each, "__metadata__", ()) for each in options)
        kinds = [kind for kind in (Tensor, int, float, bool) if any(kind is each for each in options)]
        is_optional = not kinds or parameter.default is None or any(each is type(None) for each in options)
        return Parameter(name, is_constant, kinds[0] if len(kinds) == 1 else None, is_optional)

    def trace_body(self, arguments: State) -> None:
        if trace_call(self.python, self.source, arguments) is not None:
            where = self.source.location(self.source.tree.lineno, current().location)
            raise CompileError(f"a {self.kind} returns nothing; write its results to a tensor", where)


def trace_entry(
    name: str,
    kind: Literal["kernel", "program"],
    templates: State,
    target: Target,
    body: Callable[[State], None],
    caller: nodes.Location | None = None,
) -> nodes.Function:
    """The IR of `body` for arguments of these templates, whose slots become its parameters."""
    result = nodes.Function(name, kind, threads=target.threads if kind == "kernel" else 1)
    with Builder(result, target).active() as builder, suppress(Diverged):
        builder.location = caller
        body({name: unpack(template, result.body.params) for name, template in templates.items()})
        perform("return")
    return result


class KernelFunction(EntryPoint):
    """A kernel, as a traced program launches it."""

    kind = "kernel"
    fast_math = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self.python.__name__
        raise TypeError(f"{name} is a kernel; launch it on a grid, as {name}[workgroups](...)")

    def trace_launch(self, grid: Any, arguments: State) -> None:
        only_in("program", "a launch")
        builder, sizes = current(), _grid_sizes(grid)
        arguments = {each.name: _launch_argument(each, arguments[each.name]) for each in self.parameters}
        templates = {
            each.name: arguments[each.name] if each.is_constant else varying(arguments[each.name])
            for each in self.parameters
        }
        kernel = trace_entry(self.symbol, "kernel", templates, builder.target, self._trace, builder.location)
        kernel.fast_math = self.fast_math
        if any(param.type.shape for param in kernel.body.params):
            raise CompileError("a kernel cannot take a vector; pass scalars or a tensor")
        passed = [
            Value(var) for name, template in templates.items() for var in pack(template, arguments[name])
        ]
        perform("launch", *sizes, *passed, kernel=kernel)

    def _trace(self, arguments: State) -> None:
        kernel = current().function
        for name in (each.name for each in self.parameters if not each.is_constant):
            for path, node in named_nodes(name, arguments[name]):
                if isinstance(node, Tensor):
                    axes = {"shape": node.modes.shape, "layout.stride": node.modes.stride}
                    leaves = (leaf for part in axes for leaf in named_nodes(f"{path}.{part}", axes[part]))
                    names = {leaf.var: text for text, leaf in leaves if isinstance(leaf, Value)}
                    kernel.tensors[node.pointer.var] = [*names]
                    kernel.names |= names | {node.pointer.var: path}
                elif isinstance(node, Value):
                    kernel.names.setdefault(node.var, path)
        self.trace_body(arguments)


def _launch_argument(parameter: Parameter, argument: Any) -> Any:
    name, kind = parameter.name, parameter.kind
    if parameter.is_constant:
        if is_run_time(argument):
            raise CompileError(f"{name} is a tz.Const, but is given a run-time value")
        return argument
    if kind is None or (argument is None and parameter.is_optional):
        return argument
    if kind is Tensor:
        fits = isinstance(argument, Tensor)
    else:
        is_scalar = promotion.is_constant(argument) or (isinstance(argument, Value) and not argument.shape)
        given = promotion.common_type([argument])[0].dtype if is_scalar else None
        fits = given is not None and (
            kind is float or (not given.is_float if kind is int else given.bits == 1)
        )
        if fits and kind is float and given is not None and not given.is_float:
            return Value(promotion.cast(argument, float64).var, weak=True)
    if not fits:
        raise CompileError(f"{name} is {describe(argument)}; it should be of type {kind.__name__}")
    return argument


def _grid_sizes(grid: Any) -> list[Value]:
    sizes = [
        promotion.scalar_index(each, "a grid size") for each in (grid if isinstance(grid, tuple) else (grid,))
    ]
    if not 1 <= len(sizes) <= GRID_AXES:
        raise CompileError(f"a grid has 1 to {GRID_AXES} sizes, not {len(sizes)}")
    count: Any = 1.0  # in floats, which do not wrap
    for size in sizes:
        check(size >= 0, ValueError, "a grid size is ", size, "; it should not be negative")
        count = count * size
    check(count <= MAX_WORKGROUPS, ValueError, "the grid has more than 2**48 workgroups")
    return [promotion.coerce(size, INDEX) for size in (*sizes, 1, 1)[:GRID_AXES]]
