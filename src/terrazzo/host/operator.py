"""`tz.operator`: one function gives an operator's checks, result shapes, aliasing rules and fast path.

The function's body sees tensors as `Operand`s, which hold metadata only. So whatever it does for one call, it
would do for any call with the same *fast key*: the shapes, strides, dtypes and devices of the tensors, the
other arguments, the grad mode and the target. The first such call runs the body, and records its allocations
and program calls. Later ones replay those on other addresses, and repeat only the checks that depend on them.

Two protocols let other types be arguments and results. `__terrazzo_argument__()` takes an object apart into a
named tuple of tensors and constants, and `__terrazzo_result__()` on such a tuple puts the object together.
"""

from __future__ import annotations

import gc
import inspect
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from functools import cached_property, partial, update_wrapper
from numbers import Real
from types import FunctionType, ModuleType, NoneType, UnionType
from typing import Any, Protocol, TypeVar, Union, get_args, get_origin, get_type_hints, overload

from terrazzo.formats.dtypes import DType, float32
from terrazzo.formats.schemes import Scheme
from terrazzo.host.guards import guards_of, is_our_module
from terrazzo.host.operands import (
    Operand,
    check_aliasing,
    either,
    operands_in,
    refuse_gradient,
    wants_gradient,
)
from terrazzo.host.programs import BoundCall, Guard, recorder, recording, still_hold
from terrazzo.host.provider import chosen_target
from terrazzo.host.replay import (
    Addresses,
    Arguments,
    Function,
    Replay,
    Trace,
    rebuilt,
    result_builder,
    written_by,
)
from terrazzo.host.tensors import FastKey, adopt, fast_keys, key_reader, libraries, plain_tensors

_Result = TypeVar("_Result", covariant=True)

_MAX_REPLAYS = 1024  # each of some 3 KB; a server meets new shapes for ever
_FAKE = ("FakeTensor", "FunctionalTensor")

# Every operator, by the function that its users call.
declarations: dict[Function, Operator] = {}
# Each is called with every operator that is declared from then on. PyTorch's integration is one.
listeners: list[Callable[[Operator], object]] = []


class _Composite(Protocol[_Result]):
    """A body's result that its caller gets as another type, which type checkers can then name."""

    def __terrazzo_result__(self) -> _Result: ...


class _Decorator(Protocol):
    @overload
    def __call__(self, body: Callable[..., _Composite[_Result]], /) -> Callable[..., _Result]: ...
    @overload
    def __call__(self, body: Function, /) -> Function: ...


@overload
def operator(body: Callable[..., _Composite[_Result]], /) -> Callable[..., _Result]: ...
@overload
def operator(body: Function, /) -> Function: ...
@overload
def operator(
    *,
    name: str | None = None,
    mutates: str = "",
    in_place: Mapping[str, str] | None = None,
    ignores_gradient: str = "",
    autograd: Function | None = None,
) -> _Decorator: ...
def operator(body: Function | None = None, /, **options: Any) -> Any:
    """Declare an operator: a function that checks its arguments, allocates results and calls programs.

    Callers pass PyTorch, NumPy or DLPack tensors, and get results of the same kind. The body gets each tensor
    as a `tz.Operand`, and each `QuantizedTensor` as a `tz.QuantizedOperand`. It returns None, an operand, or
    a tuple of operands. Every parameter, and the result, needs an annotation.

    A call whose arguments match an earlier call's in all but the tensors' values and addresses skips the
    body, and replays its allocations and program calls. The body should therefore have no other effects.
    It runs again when a global, an attribute or a container that it or its helpers read has changed. It runs
    every time if it uses state that cannot be watched, such as a stream, a file or a global tensor.

    Once `terrazzo.integrations.torch` is imported, the operator is also a PyTorch custom op, whose schema
    comes from the annotations and whose result shapes come from the body. `torch.compile` and `torch.export`
    then trace calls of it.

    Args:
        name: Its name in `torch.ops`, as "namespace::name". By default the namespace is the function's
            top-level module.
        mutates: The names of the arguments that it writes, separated by spaces. Each call checks that they
            overlap no other argument. Writing any other argument is an error.
        in_place: For a mutated argument, the one input that may be the very same elements.
        ignores_gradient: The names of the arguments that may require a gradient, although the results have
            none. Any other argument that requires one is refused.
        autograd: A function with the operator's signature, which is called in its place when an argument
            requires a gradient. It would usually apply a `torch.autograd.Function`.
    """
    if body is None:
        return partial(operator, **options)
    declaration = Operator(body, **options)
    declarations[declaration.function] = declaration
    for listener in listeners:
        listener(declaration)
    return declaration.function


class Operator:
    """A declaration. `function` is what users call."""

    def __init__(
        self,
        body: Function,
        name: str | None = None,
        mutates: str = "",
        in_place: Mapping[str, str] | None = None,
        ignores_gradient: str = "",
        autograd: Function | None = None,
    ) -> None:
        if not inspect.isfunction(body):
            raise TypeError(f"tz.operator was given {body!r:.80}; it should be a function written with `def`")
        self.body, self.signature, self.autograd = body, inspect.signature(body), autograd
        self.is_builtin = all(map(is_our_module, (body.__module__, body.__globals__.get("__name__", ""))))
        namespace = re.sub(r"\W|^(?=\d)", "_", body.__module__.partition(".")[0].strip("_"))
        self.name = name or f"{namespace}::{body.__name__}"
        self.mutates, self.ignores_gradient = mutates.split(), ignores_gradient.split()
        self.in_place = dict(in_place or {})
        kinds = {each.kind: name for name, each in self.signature.parameters.items()}
        self._options = kinds.get(inspect.Parameter.VAR_KEYWORD, "")
        self._check_declaration()
        # What PyTorch's integration has in place of the function, for the fake tensors of `torch.export`.
        self.on_fake_tensors: Function | None = None
        self.replays: dict[Hashable, Replay] = {}
        self._guards: list[Guard] | None = [] if self.is_builtin else None
        self.function = _with_fast_path(self)

    def _check_declaration(self) -> None:
        title, parameters = self.body.__name__, self.signature.parameters
        if [each.isidentifier() for each in self.name.split("::")] != [True, True]:
            raise ValueError(f"the name of {title} is {self.name!r}; it should be like 'mylib::{title}'")
        for name in (*self.mutates, *self.ignores_gradient, *self.in_place, *self.in_place.values()):
            if name not in parameters:
                raise ValueError(f"{title} has no parameter {name}; it has {', '.join(parameters)}")
        for name, each in parameters.items():
            if each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY):
                raise TypeError(f"{name} of {title} is positional only; an operator's arguments need names")
            if each.annotation is each.empty:
                raise TypeError(f"{name} of {title} has no annotation; that of a tensor is tz.Operand")
            if hasattr(each.default, "__dlpack__") or isinstance(each.default, list | dict):
                raise TypeError(f"the default of {name} in {title} can change; it should be a constant")
        if self.signature.return_annotation is self.signature.empty:
            raise TypeError(f"the result of {title} has no annotation; that of a tensor is tz.Operand")

    @cached_property
    def types(self) -> dict[str, tuple[Any, ...]]:
        """For each parameter, and for "return", the members of its annotation's union."""
        return {name: members_of(hint) for name, hint in get_type_hints(self.body).items()}

    @cached_property
    def _accepted(self) -> dict[str, tuple[type, ...]]:
        """For each parameter that takes tensors, the classes that the body may be given."""
        return {
            name: tuple(Real if each is float else get_origin(each) or each for each in members)
            for name, members in self.types.items()
            if any(each is Operand or hasattr(each, "__terrazzo_result__") for each in members)
        }

    def _call(self, function: Function, arguments: Sequence[Any]) -> Any:
        named = dict(zip(self.signature.parameters, arguments, strict=True))
        options = named.pop(self._options, ())
        return function(**named, **dict(options))

    def _operands(self, arguments: Arguments) -> dict[str, Any]:
        """The arguments by name, as the body is to see them."""
        converted = {}
        for name, value in zip(self.signature.parameters, arguments, strict=True):
            if name == self._options:
                converted[name] = tuple((key, to_operands(each, key)) for key, each in value)
                continue
            converted[name], accepted = to_operands(value, name), self._accepted.get(name)
            if accepted and not isinstance(converted[name], accepted):
                if Operand in accepted:
                    adopt(value, name)  # raises the usual error
                wanted = either(each.__name__.replace("Operand", "Tensor") for each in accepted)
                raise TypeError(f"{name} is a {type(value).__name__}; it should be a {wanted}")
        return converted

    def run(self, key: Hashable, addresses: Addresses, arguments: Arguments) -> Any:
        """The slow path: check the call, run the body, and record a replay if there is a `key`."""
        if self.on_fake_tensors and any(type(each).__name__ in _FAKE for each in plain_tensors(arguments)):
            return self._call(self.on_fake_tensors, arguments)
        if self.autograd is not None and wants_gradient(*arguments):
            return self._call(self.autograd, arguments)
        values = self._operands(arguments)
        given, written = [], []
        for name, value in values.items():
            if not self.is_builtin:
                _refuse_hidden_tensors(value, name)
            for operand in operands_in(value):
                if name not in self.ignores_gradient:
                    refuse_gradient(operand, operand.name)
                given.append(operand)
                written += [operand] * (name in self.mutates)
        read = [each for each in given if each not in written]
        if not any(each.is_fake for each in given):
            try:
                check_aliasing(written, read, self.in_place)
            except ValueError:
                with recording(dry=True):  # a wrong shape or dtype is the likelier cause, so it comes first
                    self._call(self.body, [*values.values()])
                raise

        if recorder.get() is not None:  # inside another operator, whose replay covers this one
            result = self._call(self.body, [*values.values()])
            return result if any(operands_in(arguments)) else to_tensors(result)
        guards = None if key is None else self._current_guards()
        with recording(check=partial(self._check_writes, read)) as calls:
            result = self._call(self.body, [*values.values()])
        tensors = to_tensors(result)
        if guards is not None and still_hold(guards) and addresses == tuple(each.slots[0] for each in given):
            trace = Trace(given, written, calls, result)
            if trace.is_replayable():
                if len(self.replays) >= _MAX_REPLAYS:
                    self.replays.clear()
                self.replays[key] = trace.replay(partial(self.run, key), guards)
        return tensors

    def _current_guards(self) -> list[Guard] | None:
        """Guards on what the body and its arguments' classes read, or None if it may not be replayed."""
        guards = self._guards
        if guards is None or not still_hold(guards):
            classes = [each for members in self.types.values() for each in members if isinstance(each, type)]
            guards = self._guards = guards_of([self.body, *classes])
        return guards

    def _check_writes(self, read: Sequence[Operand], call: BoundCall) -> None:
        for leaf in written_by([call]):
            if leaf.base in read:
                raise TypeError(
                    f"{self.body.__name__} writes to {leaf.base.name}; "
                    "that argument should be named in tz.operator(mutates=...)"
                )
            if leaf.is_copy:
                raise ValueError(
                    f"{leaf.name} has strides {leaf.base.strides}, so flatten() copied it and the write was "
                    "lost; its leading axes should be contiguous"
                )


def _refuse_hidden_tensors(argument: Any, name: str) -> None:
    """Raise if `to_operands` has left a tensor in an argument, where no check would see it."""
    pending, seen = [argument], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, Operand | type | ModuleType | FunctionType):
            continue
        if hasattr(type(value), "__dlpack__"):
            raise TypeError(
                f"{name} holds a tensor inside an object that an operator cannot check; "
                "pass the tensor by itself, or in a tuple, a list or a NamedTuple"
            )
        seen.add(id(value))
        pending += gc.get_referents(value)


def members_of(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or else the annotation alone."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def to_operands(value: Any, name: str, wrap: Callable[[Any, str], Operand] = Operand) -> Any:
    """An argument with each tensor in it as an Operand, named by its path."""
    if type(value) in libraries or hasattr(value, "__dlpack__"):
        return wrap(value, name)
    if hasattr(value, "__terrazzo_argument__"):
        return to_operands(value.__terrazzo_argument__(), name, wrap)
    if type(value) not in fast_keys:
        _learn_fast_key(value)
    if not isinstance(value, tuple | list):
        return value
    paths = [f"{name}.{each}" for each in getattr(value, "_fields", ())]
    if hasattr(value, "__terrazzo_result__"):
        paths[0] = name  # the caller passed one object, and its first tensor stands for it
    paths = paths or [f"{name}[{at}]" for at in range(len(value))]
    return rebuilt(type(value), [to_operands(*each, wrap) for each in zip(value, paths, strict=True)])


def to_tensors(result: Any, *, with_constants: bool = False) -> Any:
    """A body's result as its caller is to get it."""
    return result_builder(result, lambda operand: lambda _: operand.as_result(), with_constants)(None)


# Fast keys


def _constant_key(value: Hashable) -> FastKey:
    return (type(value), value), ()  # 1, 1.0 and True are equal, but are not checked alike


def _float_key(value: float) -> FastKey:
    return (type(value), value or repr(value)), ()  # 0.0 and -0.0 are equal too


def _tuple_key(values: Sequence[Any]) -> FastKey:
    return key_reader()(type(values), tuple(values))


def _learn_fast_key(value: Any) -> None:
    """Give the value's type a fast key, if it is known to be immutable or is a sequence. Others have none."""
    kind = type(value)
    is_dtype = any(each.__name__ == "dtype" for each in kind.__mro__)  # PyTorch's or NumPy's
    if isinstance(value, tuple | list):
        fast_keys[kind] = _tuple_key
    elif is_dtype or isinstance(value, NoneType | int | str | type | Enum | DType | Scheme):
        fast_keys[kind] = _constant_key
    elif isinstance(value, Real):
        fast_keys[kind] = _float_key


for _example in (None, (), "", 0, 0.0, False, float32):
    _learn_fast_key(_example)

# Generated for each signature, since `*args` and `**kwargs` would slow a small call.
_FAST_PATH = """\
def operator{signature}:
    _tz_arguments = ({arguments})
    try:
        _tz_key, _tz_addresses = _tz_reader()(_tz_target(), {keyed})
        _tz_replay = _tz_replays.get(_tz_key)
    except (KeyError, TypeError, RuntimeError):  # of a new kind, or wrong: the checks will say
        _tz_key = _tz_addresses = _tz_replay = None
    if _tz_replay is None or _tz_recorder() is not None:
        return _tz_run(_tz_key, _tz_addresses, _tz_arguments)
    return _tz_replay(_tz_addresses, _tz_arguments)
"""


def _with_fast_path(declaration: Operator) -> Function:
    """A function with the body's signature, which looks up a replay and else takes the slow path."""
    body, parameters = declaration.body, declaration.signature.parameters
    namespace: dict[str, Any] = {
        "_tz_absent": object(),
        "_tz_reader": key_reader,
        "_tz_recorder": recorder.get,
        "_tz_replays": declaration.replays,
        "_tz_run": declaration.run,
        "_tz_target": chosen_target.get,
        "_tz_tuple": tuple,
    }
    arguments, keyed = [], []
    for at, (name, parameter) in enumerate(parameters.items()):
        is_options = name == declaration._options
        arguments.append(f"({name} := _tz_tuple({name}.items()))" if is_options else name)
        default = namespace[f"_tz_default{at}"] = () if is_options else parameter.default
        # A default need not have a fast key, nor the time that one takes.
        is_plain = default is parameter.empty or type(default) in (NoneType, int, str)
        keyed.append(name if is_plain else f"_tz_absent if {name} is _tz_default{at} else {name}")
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters.values()]
    source = _FAST_PATH.format(
        signature=inspect.Signature(bare),
        arguments="".join(f"{each}, " for each in arguments),
        keyed="_tz_arguments" if keyed == [*parameters] else f"({', '.join(keyed)},)",
    )
    exec(compile(source, f"<fast path of {declaration.name}>", "exec"), namespace)
    function: Function = namespace["operator"]
    optional = [each for each in parameters.values() if each.default is not each.empty]
    function.__defaults__ = tuple(each.default for each in optional if each.kind is not each.KEYWORD_ONLY)
    function.__kwdefaults__ = {each.name: each.default for each in optional if each.kind is each.KEYWORD_ONLY}
    return update_wrapper(function, body)
