"""How each kind of argument of `tz.ops` is spelled in the schema of a PyTorch operator.

An argument keeps its place, and what more it needs follows all the others: `w` brings `w_scale`, and so on.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from terrazzo.formats import Scheme, get_scheme
from terrazzo.host.tensors import as_dtype
from terrazzo.integrations.torch.parts import Parts, parts_of
from terrazzo.ops import PackedRows, QuantizedTensor


def _itself(value: Any) -> tuple[Any, ...]:
    return (value,)


def _unchanged(value: Any) -> Any:
    return value


class Kind(NamedTuple):
    """`split` gives a value of `type`, and one for each of `more`, by suffix and type. `join` undoes it."""

    type: str
    split: Callable[[Any], tuple[Any, ...]] = _itself
    join: Callable[..., Any] = _unchanged
    more: tuple[tuple[str, str], ...] = ()


def _split_operand(value: Any) -> tuple[Any, ...]:
    return parts_of(value) if isinstance(value, QuantizedTensor) else (value, None, None, None, None)


def _from_bytes(data: Tensor, scale: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """FP8 may come as bytes, since parts of PyTorch, `opcheck` among them, cannot compare FP8 tensors."""
    if data.dtype is torch.uint8 and (storage := get_scheme(name).storage).is_float:
        data = data.view(getattr(torch, storage.name))
    if scale.dtype is torch.uint8:
        dtype = get_scheme(name).scale
        scale = scale.view(getattr(torch, dtype.name) if dtype.bits == 8 else torch.float8_e8m0fnu)
    return data, scale


def _join_operand(data: Tensor, scale: Any, extra: Any, scheme: str | None, layout: str | None) -> Any:
    if scheme is not None and scale is not None:
        return Parts(*_from_bytes(data, scale, scheme), extra, scheme, layout)
    if any(each is not None for each in (scale, extra, scheme, layout)):
        raise ValueError("a quantised operand should be given both its scale and its scheme")
    return data


def _split_rows(value: Any) -> tuple[Any, ...]:
    return (*value, None)[:3] if isinstance(value, tuple) else (value, None, None)


def _join_rows(codes: Tensor, rope: Tensor | None, scales: Tensor | None) -> Any:
    return codes if rope is None and scales is None else PackedRows(codes, rope, scales)


def _split_source(value: Any) -> tuple[Any, ...]:
    return (None,) * 5 if value is None else (*_split_rows(value[0]), *value[1:])


def _join_source(codes: Any, rope: Any, scales: Any, indices: Any, indptr: Any) -> Any:
    if all(each is None for each in (codes, rope, scales, indices, indptr)):
        return None
    return _join_rows(codes, rope, scales), indices, indptr


def _split_factor(value: Any) -> tuple[Any, ...]:
    return (None, value) if isinstance(value, Tensor) else (value, None)


def _join_factor(number: float | None, tensor: Tensor | None) -> Any:
    if number is not None and tensor is not None:
        raise ValueError("a factor is given both as a number and as a tensor")
    return number if tensor is None else tensor


def _split_dtype(value: Any) -> tuple[Any, ...]:
    if value is None or isinstance(value, torch.dtype):
        return (value,)
    return (getattr(torch, as_dtype(value, "a dtype").name),)


def _split_scheme(value: Any) -> tuple[Any, ...]:
    return (value.name if isinstance(value, Scheme) else value,)


def _join_floats(values: list[float] | None) -> Any:
    return None if values is None else tuple(values)


def _tensors(*suffixes: str) -> tuple[tuple[str, str], ...]:
    return tuple((suffix, "Tensor?") for suffix in suffixes)


_QUANTIZED = (*_tensors("scale", "extra"), ("scheme", "str?"), ("packing", "str?"))
_SOURCE = _tensors("rope", "scales", "indices", "indptr")

Operand: TypeAlias = Annotated[Any, Kind("Tensor", _split_operand, _join_operand, _QUANTIZED)]
Rows: TypeAlias = Annotated[Any, Kind("Tensor", _split_rows, _join_rows, _tensors("rope", "scales"))]
Source: TypeAlias = Annotated[Any, Kind("Tensor?", _split_source, _join_source, _SOURCE)]
Factor: TypeAlias = Annotated[Any, Kind("float?", _split_factor, _join_factor, _tensors("tensor"))]
DTypeOrNone: TypeAlias = Annotated[Any, Kind("ScalarType?", _split_dtype)]
SchemeName: TypeAlias = Annotated[Any, Kind("str", _split_scheme)]
SchemeOrNone: TypeAlias = Annotated[Any, Kind("str?", _split_scheme)]
FloatsOrNone: TypeAlias = Annotated[Any, Kind("float[]?", join=_join_floats)]
Written: TypeAlias = Annotated[Tensor, Kind("Tensor(!)")]

_PLAIN = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_KINDS: dict[Any, Kind] = {
    **{annotation: Kind(name) for annotation, name in _PLAIN.items()},
    **{annotation | None: Kind(f"{name}?") for annotation, name in _PLAIN.items()},
}


def kind_of(annotation: Any) -> Kind:
    kind: Kind = annotation.__metadata__[0] if hasattr(annotation, "__metadata__") else _KINDS[annotation]
    return kind
