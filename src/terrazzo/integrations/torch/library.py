"""Makes a PyTorch custom op from a `tz.operator`: its schema from the annotations, its shapes from the body.

An argument keeps its place in the schema, and what more it needs follows all the others: a quantised `w`
brings `w_scale`, `w_extra`, `w_scheme` and `w_packing`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from inspect import Parameter
from itertools import count, takewhile
from math import inf
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from terrazzo.formats import Scheme, get_scheme
from terrazzo.formats.dtypes import DType
from terrazzo.host.operands import Operand, refuse_gradient, wants_gradient
from terrazzo.host.operator import Operator, members_of, to_operands
from terrazzo.host.programs import recording
from terrazzo.host.scopes import prepare_host_work
from terrazzo.host.tensors import as_dtype
from terrazzo.integrations.torch.parts import Parts, parts_of
from terrazzo.ops.quantized_tensor import QuantizedOperand, QuantizedTensor, refuse_hidden_gradient


class FakeOperand(Operand):
    """An Operand over a fake or meta tensor, whose sizes may be symbolic."""

    is_fake = True

    def __init__(self, tensor: Tensor, name: str) -> None:
        self.name, self.given, self.owner, self.requires_grad = name, tensor, tensor, wants_gradient(tensor)
        self.dtype, self.device = as_dtype(tensor.dtype, f"the dtype of {name}"), None
        self.shape, self.strides, self._base = tuple(tensor.shape), tensor.stride(), None

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.owner
        return tensor if self.shape is self.base.shape else tensor.reshape(self.shape)

    def empty(self, shape: Sequence[int], dtype: Any = None) -> Operand:
        return FakeOperand(self.owner.new_empty(tuple(shape), dtype=_torch_dtype(dtype)), "the result")


# How each annotation is spelled in a schema


def _itself(value: Any) -> tuple[Any, ...]:
    return (value,)


def _unchanged(value: Any) -> Any:
    return value


class Kind(NamedTuple):
    """`split` gives a value of `type`, and one for each (suffix, type) of `more`. `join` undoes it."""

    type: str
    split: Callable[[Any], tuple[Any, ...]] = _itself
    join: Callable[..., Any] = _unchanged
    more: tuple[tuple[str, str], ...] = ()


def optional_tensors(*suffixes: str) -> tuple[tuple[str, str], ...]:
    return tuple((suffix, "Tensor?") for suffix in suffixes)


def _split_quantized(value: Any) -> tuple[Any, ...]:
    return parts_of(value) if isinstance(value, QuantizedTensor) else (value, None, None, None, None)


def _from_bytes(data: Tensor, scale: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """FP8 may come as bytes, since parts of PyTorch, `opcheck` among them, cannot compare FP8 tensors."""
    if data.dtype is torch.uint8 and (storage := get_scheme(name).storage).is_float:
        data = data.view(getattr(torch, storage.name))
    if scale.dtype is torch.uint8:
        dtype = get_scheme(name).scale
        scale = scale.view(getattr(torch, dtype.name) if dtype.bits == 8 else torch.float8_e8m0fnu)
    return data, scale


def _join_quantized(data: Tensor, scale: Any, extra: Any, scheme: str | None, layout: str | None) -> Any:
    if scheme is not None and scale is not None:
        return Parts(*_from_bytes(data, scale, scheme), extra, scheme, layout)
    if any(each is not None for each in (scale, extra, scheme, layout)):
        raise ValueError("a quantised operand should be given both its scale and its scheme")
    return data


def _split_factor(value: Any) -> tuple[Any, ...]:
    return (None, value) if isinstance(value, Tensor) else (value, None)


def _join_factor(number: float | None, tensor: Tensor | None) -> Any:
    if number is not None and tensor is not None:
        raise ValueError("a factor is given both as a number and as a tensor")
    return number if tensor is None else tensor


def _torch_dtype(value: Any) -> Any:
    if value is None or isinstance(value, torch.dtype):
        return value
    return getattr(torch, as_dtype(value, "a dtype").name)


def _split_dtype(value: Any) -> tuple[Any, ...]:
    return (_torch_dtype(value),)


def _split_scheme(value: Any) -> tuple[Any, ...]:
    return (value.name if isinstance(value, Scheme) else value,)


def _join_list(values: list[Any] | None) -> Any:
    return None if values is None else tuple(values)


_QUANTIZED = Kind(
    "Tensor",
    _split_quantized,
    _join_quantized,
    (*optional_tensors("scale", "extra"), ("scheme", "str?"), ("packing", "str?")),
)
# By annotation, without its `| None`.
KINDS: dict[Any, Kind] = {
    Operand: Kind("Tensor"),
    QuantizedOperand: _QUANTIZED,
    Operand | QuantizedOperand: _QUANTIZED,
    float | Operand: Kind("float?", _split_factor, _join_factor, optional_tensors("tensor")),
    int: Kind("SymInt"),
    float: Kind("float"),
    bool: Kind("bool"),
    str: Kind("str"),
    DType: Kind("ScalarType", _split_dtype, lambda value: value and as_dtype(value, "a dtype")),
    DType | str: Kind("ScalarType", _split_dtype),
    Scheme: Kind("str", _split_scheme, lambda name: name and get_scheme(name)),
    Scheme | str: Kind("str", _split_scheme),
    tuple[float, float]: Kind("float[]", join=_join_list),
    tuple[float, ...]: Kind("float[]", join=_join_list),
    tuple[int, ...]: Kind("SymInt[]", join=_join_list),
    tuple[Operand, ...]: Kind("Tensor[]", join=_join_list),
}


def _kind_of(name: str, members: Sequence[Any]) -> Kind:
    for annotation, kind in KINDS.items():
        if set(members_of(annotation)) == set(members) - {NoneType}:
            return kind._replace(type=kind.type.removesuffix("?") + "?") if NoneType in members else kind
    raise TypeError(f"a PyTorch schema has no type for the annotation of {name}")


def _result_type(members: Sequence[Any]) -> str:
    """A result whose form varies is a list of its tensors."""
    annotation = members[0] if len(members) == 1 else None
    if get_origin(annotation) is tuple and set(items := get_args(annotation)) == {Operand} and len(items) > 1:
        return f"({', '.join(['Tensor'] * len(items))})"
    return {NoneType: "()", Operand: "Tensor"}.get(annotation, "Tensor[]")  # type: ignore[arg-type]


def _tensors_in(result: Any) -> Iterator[Tensor]:
    """The tensors of a real or a fake result, in order."""
    if isinstance(result, QuantizedTensor):
        result = parts_of(result)[:3]
    if isinstance(result, tuple | list):
        for each in result:
            yield from _tensors_in(each)
    elif isinstance(result, Operand | Tensor):
        yield result.tensor if isinstance(result, Operand) else result


def _form(result: Any) -> Any:
    """A result without its tensors: its nesting, and the scheme of each quantised part."""
    if isinstance(result, QuantizedTensor | QuantizedOperand):
        return str(result.scheme), len([*_tensors_in(result)])
    return [*map(_form, result)] if isinstance(result, tuple | list) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_tensor_scale(scheme: str) -> bool:
    return get_scheme(scheme).extra == "tensor_scale"


# For each result of the op that last ran or was traced: which of its tensor arguments that is, or -1.
_returned: ContextVar[Sequence[int]] = ContextVar("returned")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _argument_returned_as(result: int) -> int:
    return _returned.get()[result]


def _detached(value: Any) -> Any:
    if type(value) in (tuple, list):
        return tuple([_detached(each) for each in value])
    return value.detach() if isinstance(value, Tensor) else value


@cache
def library(namespace: str) -> Any:
    """A registration lasts as long as its library does."""
    return torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]


def _call(function: Callable[..., Any], /, **arguments: Any) -> Any:
    return function(**arguments)


class CustomOp:
    """The op in `torch.ops` for one declaration.

    Args:
        declaration: The operator.
        replaced: For a schema that differs from the function's signature: what stands in place of some of
            its parameters, or None to leave one out. The key "return" gives the result's annotation.
        adapter: Then `adapter(function, **arguments)` makes a call of the function from the op's arguments.
        has_gradient: Whether the caller registers a backward pass. Otherwise gradients are refused.
        appended: Parameters that are newer than a released schema. They go last, so as to displace no field.
    """

    def __init__(
        self,
        declaration: Operator,
        replaced: Mapping[str, Any] | None = None,
        adapter: Callable[..., Any] = _call,
        has_gradient: bool = False,
        appended: tuple[str, ...] = (),
    ) -> None:
        self.declaration, self.adapter, self.has_gradient = declaration, adapter, has_gradient
        self.kinds: dict[str, Kind] = {}
        self.defaults: dict[str, Any] = {}
        self.detached = [*declaration.ignores_gradient]
        for parameter in self._parameters(replaced or {}):
            self.kinds[parameter.name] = _kind_of(parameter.name, members_of(parameter.annotation))
            self.defaults |= (
                {} if parameter.default is Parameter.empty else {parameter.name: parameter.default}
            )
        self.fields: dict[str, tuple[str, ...]] = {}
        for name, kind in self.kinds.items():
            more = [f"{name}_{suffix}" for suffix, _ in kind.more]
            self.fields[name] = (name, *(f"{each}_" if each in self.kinds else each for each in more))
        more = [field for fields in self.fields.values() for field in fields[1:]]
        own = [name for name in self.kinds if name not in appended]
        self.flat_defaults = {name: self.defaults.get(name) for name in (*own, *more, *appended)}
        results = (replaced or {}).get("return", declaration.types["return"])
        self.returns = _result_type(results)
        self.may_quantize = "QuantizedOperand" in repr(results)
        self.returns_tuple = all(get_origin(each) is tuple for each in results)
        self.autograd = None if has_gradient else declaration.autograd
        self._register()

    def _parameters(self, replaced: Mapping[str, Any]) -> Iterator[Parameter]:
        """The op's parameters, with their annotations evaluated, and `**options: Unpack[...]` spelled out."""
        hints = get_type_hints(self.declaration.body)
        for name, parameter in self.declaration.signature.parameters.items():
            if parameter.kind is Parameter.VAR_KEYWORD:
                if not get_args(hints[name]):
                    raise TypeError(f"**{name} should be annotated with Unpack of a TypedDict")
                for option, hint in get_type_hints(get_args(hints[name])[0]).items():
                    self.detached += [option] * (name in self.detached)
                    yield Parameter(option, Parameter.KEYWORD_ONLY, default=None, annotation=hint)
            elif found := replaced.get(name, parameter.replace(annotation=hints[name])):
                yield found

    def _register(self) -> None:
        namespace, name = self.declaration.name.split("::")
        # A notebook may declare one name again, while the first is still in use.
        names = (f"{name}_{number}" if number > 1 else name for number in count(1))
        self.name = next(each for each in names if not hasattr(getattr(torch.ops, namespace), each))
        ops = library(namespace)
        ops.define(self._schema(), tags=(torch.Tag.pt2_compliant_tag,))
        ops.impl(self.name, self._real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{namespace}::{self.name}", self._fake, lib=ops)
        if not self.has_gradient:  # so the request reaches the op, which refuses it
            ops.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        self.overload = getattr(getattr(torch.ops, namespace), self.name).default

    def _schema(self) -> str:
        def has_literal_default(name: str) -> bool:
            default = self.defaults.get(name, ...)
            return isinstance(default, NoneType | str) or (
                isinstance(default, int | float) and abs(default) < inf
            )

        spelled, defaulted = {}, [*takewhile(has_literal_default, reversed(self.kinds))]
        for at, (name, kind) in enumerate(self.kinds.items()):
            is_written = name in self.declaration.mutates
            if is_written and kind.more:
                raise TypeError(
                    f"a PyTorch schema cannot mark {name} as written; it should be a plain tensor"
                )
            spelling = kind.type.replace("Tensor", f"Tensor(a{at}!)") if is_written else kind.type
            spelled[name] = f"{spelling} {name}" + (f"={self.defaults[name]!r}" if name in defaulted else "")
            fields = zip(self.fields[name][1:], kind.more, strict=True)
            spelled |= {field: f"{spelling} {field}=None" for field, (_, spelling) in fields}
        return f"{self.name}({', '.join(spelled[name] for name in self.flat_defaults)}) -> {self.returns}"

    def named(self, flat: tuple[Any, ...]) -> dict[str, Any]:
        """The dispatcher passes arguments by position, and omits trailing defaults."""
        return self.flat_defaults | dict(zip(self.flat_defaults, flat, strict=False))

    def _run(self, function: Callable[..., Any], flat: tuple[Any, ...]) -> Any:
        named = self.named(flat)
        if torch.is_grad_enabled() and not self.has_gradient:
            for name, value in named.items():
                refuse_gradient(value, name)
        arguments = {
            name: kind.join(*[named[field] for field in self.fields[name]])
            for name, kind in self.kinds.items()
        }
        result = self.adapter(function, **arguments)
        tensors = [*_tensors_in(result)]
        if self.returns == "Tensor[]" and _form(result) != _form(self._result(tensors, named)):
            raise TypeError(
                f"PyTorch cannot trace the result of {self.name}; it should be a flat tuple, of which only "
                "the first may be quantised, in the scheme that an argument named `scheme` gives"
            )
        if not self.declaration.is_builtin:
            flat = tuple(_tensors_in(flat))
            self._note_returned_arguments(tensors, flat)
        given = [each.untyped_storage() for each in flat if isinstance(each, Tensor)]
        for at, tensor in enumerate(tensors):
            if tensor.untyped_storage() in given:  # a custom op may not return a view of an argument
                prepare_host_work("copying an argument that is also a result")
                tensors[at] = tensor.clone()
        return self._as_schema(tensors)

    def _note_returned_arguments(self, results: Sequence[Tensor], given: Sequence[Tensor]) -> None:
        """Tell `call` which results are arguments. It can restore no other sharing of memory."""
        places = {id(each): at for at, each in enumerate(given)}
        for at, result in enumerate(results):
            others = [each.untyped_storage() for each in (*given, *results[:at])]
            if id(result) not in places and result.untyped_storage() in others:
                raise TypeError(
                    f"PyTorch cannot trace {self.name}, which returns a view of an argument or of "
                    "another result; it should return whole arguments, and each allocation once"
                )
        _returned.set([places.get(id(each), -1) for each in results])

    def _as_schema(self, tensors: list[Tensor]) -> Any:
        if self.returns == "Tensor[]":
            return tensors
        return tensors[0] if self.returns == "Tensor" else tuple(tensors) or None

    def _real(self, *flat: Any) -> Any:
        return self._run(self.declaration.function, flat)

    def _fake(self, *flat: Any) -> Any:
        return self._run(self._describe, flat)

    def _describe(self, **arguments: Any) -> Any:
        """Run the body on fake tensors, with its program calls skipped."""
        with recording(dry=True):
            operands = {name: to_operands(value, name, FakeOperand) for name, value in arguments.items()}
            return self.declaration.body(**operands)

    def _result(self, tensors: Sequence[Tensor], named: Mapping[str, Any]) -> Any:
        """The function's result, from the op's list. A first result is quantised if a `scheme` is given."""
        results: list[Any] = [*tensors]
        if self.may_quantize and (scheme := named.get("scheme")) is not None:
            parts = 3 if _has_tensor_scale(scheme) and named.get("scale") is None else 2
            results[:parts] = [Parts(tensors[0], tensors[1], tensors[2] if parts == 3 else None, scheme)]
        return results[0] if len(results) == 1 and not self.returns_tuple else tuple(results)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call the op with the function's arguments and results, in Python that PyTorch can trace."""
        values = {**self.defaults, **dict(zip(self.kinds, args, strict=False)), **kwargs}
        if len(args) > len(self.kinds) or set(values) != set(self.kinds):
            raise TypeError(f"{self.name} takes the arguments {', '.join(self.kinds)}")
        if self.autograd is not None and wants_gradient(*values.values()):
            return self.autograd(**values)
        refuse_hidden_gradient(values.get("x"), "x")
        named: dict[str, Any] = {}
        for name, kind in self.kinds.items():
            value = _detached(values[name]) if name in self.detached else values[name]
            named.update(zip(self.fields[name], kind.split(value), strict=True))
        flat = [named[field] for field in self.flat_defaults]
        results = self.overload(*flat)
        if not self.declaration.is_builtin:  # the op gave a copy of each argument that the function returns
            given, tensors = [*_tensors_in(flat)], [*_tensors_in(results)]
            for at in range(len(tensors)):
                if (place := _argument_returned_as(at)) >= 0:
                    tensors[at] = given[place]
            results = self._as_schema(tensors)
        return self._result(results, named) if self.returns == "Tensor[]" else results


# Dynamo lets a substitute capture only constants, such as a key of this dict.
_traced: dict[int, Callable[..., Any]] = {}


def trace_as(declaration: Operator, traced: Callable[..., Any]) -> None:
    """Have `torch.compile` and `torch.export` call `traced` in place of the operator's function."""
    _traced[key := len(_traced)] = traced

    @torch.compiler.substitute_in_graph(declaration.function)
    def _(*args: Any, **kwargs: Any) -> Any:
        return _traced[key](*args, **kwargs)

    declaration.on_fake_tensors = traced
    # Where a caller is left uncompiled, `torch.compile` would try its callees: all of our runtime.
    # `torch.compiler.disable` would slow every call. Without these private names, such calls are only slower.
    with suppress(ImportError):
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
        set_code_exec_strategy(declaration.function.__code__, skip)
