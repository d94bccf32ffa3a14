"""`tz.kernel` and `tz.program`: functions that are compiled on their first call from Python."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, overload

from terrazzo.host import binder
from terrazzo.host.binder import GRID, Kind, Parameter
from terrazzo.host.programs import Dispatcher, KernelDispatcher, ProgramDispatcher
from terrazzo.host.provider import current_target, target_named
from terrazzo.lang import triton_names
from terrazzo.lang.core.builder import is_tracing, only_in
from terrazzo.lang.core.control import State
from terrazzo.lang.core.merging import Record
from terrazzo.lang.errors import CompileError
from terrazzo.lang.frontend.functions import EntryPoint, Function, KernelFunction
from terrazzo.lang.frontend.probes import BreakpointError
from terrazzo.runtime.debugger.build import DebugBuild, is_watched, runs_on_cpu
from terrazzo.runtime.jit.compile_key import CompileKey, Report
from terrazzo.runtime.jit.specialization import Specialization, specialize


@cache
def _record_type(dataclass: Any) -> Any:
    """Subclass a dataclass to hold run-time values, without the checks that already ran in Python."""

    def initialize(self: object, *values: Any) -> None:
        for name, value in zip(binder.field_names(dataclass), values, strict=True):
            object.__setattr__(self, name, value)

    members = {"__init__": initialize, "__module__": dataclass.__module__}
    return type(dataclass.__name__, (dataclass, Record), members)


class JitFunction(EntryPoint, Dispatcher):
    """The base of `Kernel` and `Program`, which compiles on a cache miss."""

    def __init__(self, python: Callable[..., Any]) -> None:
        EntryPoint.__init__(self, python)
        Dispatcher.__init__(self)
        self.flat_signature = getattr(python, "flat_signature", None)

    @cached_property
    def declared(self) -> list[Parameter]:  # type: ignore[override]
        def accepts(is_constant: bool, kind: type | None) -> str:
            return "constant" if is_constant else kind.__name__.lower() if kind else "any"

        return [Parameter(p.name, accepts(p.is_constant, p.kind), p.is_optional) for p in self.parameters]

    @cached_property
    def in_order(self) -> Callable[..., tuple[Any, ...]]:  # type: ignore[override]
        """A lambda with this function's signature, which binds ten times as fast as `inspect` does."""
        names = "".join(f"{each.name}, " for each in self.parameters)
        bare = [
            each.replace(annotation=each.empty, default=each.empty)
            for each in self.signature.parameters.values()
        ]
        bind = eval(f"lambda {str(inspect.Signature(bare))[1:-1]}: ({names})")
        bind.__defaults__, bind.__kwdefaults__ = self.python.__defaults__, self.python.__kwdefaults__
        bind.__qualname__ = self.python.__name__
        return bind  # type: ignore[no-any-return]

    def compile_key(self, kinds: dict[str, Kind]) -> CompileKey:
        return CompileKey(self, kinds, self._trace_flat)

    def load(self, kinds: dict[str, Kind]) -> Specialization:
        key = self.compile_key(kinds)
        if not is_watched(key):
            try:
                return specialize(key)
            except BreakpointError:
                if not runs_on_cpu(key):
                    raise
        return DebugBuild(key)

    def specialize(self, **kinds: Kind) -> Specialization:
        """The code for one kind of each parameter, for callers that pack their own slots."""
        return self.load({each.name: kinds[each.name] for each in self.parameters})

    def _trace_flat(self, flat: State) -> None:
        leaves = self.flat_signature.by_path(flat) if self.flat_signature else flat
        arguments = {
            each.name: binder.unflatten(each.name, leaves, lambda kind, items: _record_type(kind)(*items))
            for each in self.parameters
        }
        self._trace_call(tuple(flat[each.name] for each in GRID if each.name in flat), arguments)

    def _trace_call(self, grid: tuple[Any, ...], arguments: State) -> None:
        self.trace_body(arguments)

    def report(self, target: str | None = None) -> Callable[..., Report]:
        """`function.report("neon")(*arguments)` compiles without running, by default for their device."""

        def compile_for(*args: Any, **kwargs: Any) -> Report:
            key = self.compile_key(self.kinds_for(*self._arguments(1, self.in_order(*args, **kwargs))))
            return Report.of(key, current_target(key.place()) if target is None else target_named(target))

        return compile_for


class Program(JitFunction, ProgramDispatcher):
    """Host code that checks sizes, takes workspace and launches kernels, as one native function."""

    kind = "program"

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if is_tracing():
            only_in("program", "a call of a program")
            self.trace_body(self.bind(args, kwargs))
        else:
            self._call(None, args, kwargs)


class _Launch(partial[None]):
    """A kernel with its grid."""

    traceable = True


class Kernel(JitFunction, KernelFunction, KernelDispatcher):
    """Code that runs once for each workgroup of a grid: `kernel[workgroups](*arguments)`.

    The grid may be a function of the arguments: `kernel[lambda args: tz.cdiv(args["n"], args["block"])]`.
    """

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return _Launch(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        if is_tracing():
            arguments = self.bind(args, kwargs)
            if callable(grid) and not isinstance(grid, Function):
                raise CompileError("in a program, a grid that is a function should be a @tz.function")
            self.trace_launch(binder.grid_of(grid, arguments) if callable(grid) else grid, arguments)
            return
        try:
            self._call(grid, args, kwargs)
        except TypeError as error:
            if not isinstance(error, CompileError) and (advice := triton_names.for_call(error)):
                raise TypeError(f"{error}{advice}") from None
            raise

    def _trace_call(self, grid: tuple[Any, ...], arguments: State) -> None:
        self.trace_launch(grid, arguments)


@overload
def kernel(python: Callable[..., None], *, fast_math: bool = False) -> Kernel: ...
@overload
def kernel(*, fast_math: bool = False) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(python: Callable[..., None] | None = None, *, fast_math: bool = False) -> Any:
    """Compiles a function as a kernel, on its first launch with each set of argument types and constants.

    `@tz.kernel(fast_math=True)` trades the last bits of float32 arithmetic for speed, in its helpers too.
    """
    if not isinstance(fast_math, bool):
        raise TypeError(f"fast_math is {fast_math!r:.80}; it should be True or False")
    if python is None:
        return partial(kernel, fast_math=fast_math)
    result = Kernel(python)
    result.fast_math = fast_math
    return result


def program(python: Callable[..., None]) -> Program:
    """Compiles a function as a program, on its first call with each set of argument types and constants."""
    return Program(python)
