"""`tz.autotune`: kernels and programs that choose some of their own constants."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice, product
from types import CodeType
from typing import Any, NamedTuple, Protocol, overload

from terrazzo.host import binder
from terrazzo.host.operands import Operand, operands_in
from terrazzo.host.operator import to_tensors
from terrazzo.host.programs import BoundCall, is_dry_run, members_of, recorder, still_hold
from terrazzo.host.provider import Candidate, chosen_target
from terrazzo.host.threads import threads_in_use
from terrazzo.runtime.jit.entry_points import JitFunction, Kernel, Program
from terrazzo.runtime.tuning.choices import Choice, bucketed, choose
from terrazzo.runtime.tuning.records import Tuning
from terrazzo.runtime.tuning.search import Problem

MAX_CANDIDATES = 1024

Arguments = dict[str, Any]

_bucketed_sizes = lru_cache(4096)(bucketed)


class _Settings(NamedTuple):
    candidates: Sequence[Candidate]
    key: Callable[..., Any] | None
    reference: Callable[..., Any] | None
    tolerance: float | None
    progress: bool


def _source_of(value: Any) -> object:
    """A plain function's code, without the addresses that differ between processes."""
    code = getattr(value, "__code__", value)
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, code.co_varnames, [_source_of(each) for each in code.co_consts]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value


class _Tuned(JitFunction):
    """What tuned kernels and programs share: each call from Python first chooses a candidate."""

    def __init__(self, python: Callable[..., Any], settings: _Settings) -> None:
        super().__init__(python)
        self._settings = settings
        self._names = [each.name for each in self.parameters]
        constants = [each.name for each in self.parameters if each.is_constant]
        for name in settings.candidates[0]:
            if name not in constants:
                raise ValueError(
                    f"candidates set {name}; they should set only tz.Const parameters of {python.__name__}, "
                    f"which has {', '.join(constants) or 'none'}"
                )
        self._first_tuned = min(map(self._names.index, settings.candidates[0]))
        offered = [name for name in self._names if name not in settings.candidates[0]]
        self._taken = {
            role: binder.names_taken_by(function, offered, role)
            for role in ("key", "reference")
            if (function := getattr(settings, role))
        }
        self._known: dict[Hashable, Choice] = {}

    @property
    def tunings(self) -> list[Tuning]:
        """The searches that this process has made or recalled."""
        return [each.tuning for each in self._known.values() if each.tuning]

    def _apply(self, function: Callable[..., Any], role: str, arguments: Arguments) -> Any:
        return function(**{name: arguments[name] for name in self._taken[role]})

    def _complete(self, grid: Any, arguments: Arguments) -> binder.Arguments:
        return self._arguments(grid, tuple(arguments.values()))

    def _choice(self, grid: Any, arguments: Arguments) -> Choice:
        """Choose the constants for a call. `arguments` hold those of the first candidate."""
        candidates, key_of, reference, tolerance, progress = self._settings
        parameters, values = binder.flatten(self.declared, tuple(arguments.values()), self.flat_signature)
        kinds, _, tensors = binder.read(parameters, values)
        if key_of is None:
            shapes = [tensor.shape for tensor in members_of(tensors).values()]
            counts = [value for value, kind in zip(values, kinds, strict=True) if kind is int]
            key = _bucketed_sizes((*shapes, *map(int, counts)))
        else:
            key = bucketed(self._apply(key_of, "key", arguments))
        grid_code = getattr(grid, "__code__", None)
        situation = (chosen_target.get(), threads_in_use(), grid_code, key, *kinds)
        known = self._known.get(situation)
        if known and still_hold(known.guards):
            return known

        def prepare(candidate: Candidate) -> BoundCall:
            return self._prepare(*self._complete(grid, {**arguments, **candidate}))

        def run_reference(function: Callable[..., Any]) -> Any:
            """Inside an operator the arguments are Operands, which have no values."""
            held = {name: each for name, each in arguments.items() if any(operands_in(each))}
            given = {name: to_tensors(each, with_constants=True) for name, each in held.items()}
            return self._apply(function, "reference", arguments | given)

        expected = reference and partial(run_reference, reference)
        for parameter, value in zip(parameters, values, strict=True):
            if isinstance(value, Operand) and value.shape != value.base.shape:  # flattened
                tensors[parameter.name] = value.tensor
        problem = Problem(
            self.python.__name__, candidates, prepare, members_of(tensors), expected, tolerance, progress
        )
        request = self.compile_key(binder.kinds_of(parameters, values, kinds))
        sources = callable(grid) and _source_of(grid), _source_of(reference)
        known = self._known[situation] = choose(problem, request, request.place(), key, sources)
        return known

    def _call(self, grid: Any, args: tuple[Any, ...], kwargs: Arguments) -> None:
        first = self._settings.candidates[0]
        is_chosen = len(args) > self._first_tuned or not first.keys().isdisjoint(kwargs)
        values = self.in_order(*args, **kwargs, **({} if is_chosen else first))
        arguments = dict(zip(self._names, values, strict=True))
        if is_dry_run():
            return
        choice = None if is_chosen else self._choice(grid, arguments)
        call = self._prepare(
            *self._complete(grid, {**arguments, **choice.candidate} if choice else arguments)
        )
        if choice and recorder.get() is not None:
            call.guards = [*call.guards, *choice.guards, (threads_in_use, threads_in_use())]
        call.run()


class TunedProgram(_Tuned, Program):
    """A program that chooses the constants that its caller leaves out."""


class TunedKernel(_Tuned, Kernel):
    """A kernel that chooses the constants that its caller leaves out."""


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Kernel, /) -> TunedKernel: ...
    @overload
    def __call__(self, function: Program, /) -> TunedProgram: ...


def _listed(candidates: Any) -> list[Candidate]:
    wanted = "it should be a list of dicts of constants, or a dict of lists of them"
    if isinstance(candidates, Mapping) and all(
        isinstance(each, list | tuple | range) for each in candidates.values()
    ):
        names, axes = list(candidates), [each[: MAX_CANDIDATES + 1] for each in candidates.values()]
        candidates = (dict(zip(names, each, strict=True)) for each in product(*axes))
    listed: list[Any] = (
        list(islice(candidates, MAX_CANDIDATES + 1)) if isinstance(candidates, Iterable) else [None]
    )
    if not all(isinstance(each, Mapping) for each in listed):
        raise TypeError(f"candidates is {candidates!r:.80}; {wanted}")
    if not listed or not listed[0] or len(listed) > MAX_CANDIDATES:
        raise ValueError(f"there should be 1 to {MAX_CANDIDATES} candidates, each with at least one constant")
    for candidate in listed:
        if candidate.keys() != listed[0].keys():
            raise ValueError(
                f"candidate {dict(candidate)} should set {', '.join(listed[0])}, as the first does"
            )
        for name, value in candidate.items():
            binder.constant_key(value, name)
    return [dict(each) for each in listed]


def autotune(
    candidates: Iterable[Mapping[str, Any]] | Mapping[str, Sequence[Any]],
    *,
    key: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    progress: bool = True,
) -> _Decorator:
    """Make the `@tz.kernel` or `@tz.program` below this decorator use its fastest candidate that is right.

    A candidate is a dict of tz.Const arguments; a dict of lists stands for every combination.
    `key` gives the sizes that the choice depends on; by default every shape and int. `reference` gives what
    should be written: a tensor, or a dict of them by parameter; by default the first candidate's result.
    Both are given the arguments that they name. Inside a
    `tz.operator`, `reference` gets tensors, and `key` gets `tz.Operand`s.
    """
    for name, function in (("key", key), ("reference", reference)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} is {function!r:.80}; it should be a function of some of the arguments")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
        raise ValueError(f"tolerance is {tolerance!r}; it should be at least 0, and less than 1")
    settings = _Settings(_listed(candidates), key, reference, tolerance, progress)

    def decorate(function: Any, /) -> Any:
        if isinstance(function, _Tuned) or not isinstance(function, Kernel | Program):
            raise TypeError(
                f"tz.autotune was given {function!r}; put it just above @tz.kernel or @tz.program"
            )
        if isinstance(function, Program):
            return TunedProgram(function.python, settings)
        tuned = TunedKernel(function.python, settings)
        tuned.fast_math = function.fast_math
        return tuned

    return decorate
