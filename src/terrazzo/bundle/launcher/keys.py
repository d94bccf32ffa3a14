"""The name of a variant: what each of its arguments is at compile time, as `terrazzo compile` spells it."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from terrazzo.formats.dtypes import DType
from terrazzo.formats.schemes import REGROUPED, SCHEMES, Scheme
from terrazzo.host.tensors import Signature
from terrazzo.lang.frontend.functions import Function
from terrazzo.runtime.jit.compile_key import Constant

_NAMED = SCHEMES | REGROUPED


def variant_key(kinds: Mapping[str, Any]) -> str:
    """Arguments that are None are left out."""
    given = {name: _kind_text(kind) for name, kind in kinds.items()}
    return " ".join(f"{name}={text}" for name, text in given.items() if text != "None")


def _kind_text(kind: Any) -> str:
    if isinstance(kind, Signature):
        axes = ",".join(":" * kind.ndim) + ":" * (not kind.has_unit_stride)
        return f"{kind.dtype}[{axes}]"
    return _constant_text(kind.value) if isinstance(kind, Constant) else kind.__name__


def _constant_text(value: Any) -> str:
    kind = type(value)
    if isinstance(value, DType) or (isinstance(value, Scheme) and _NAMED.get(value.name) == value):
        return value.name
    if isinstance(value, Enum):
        return f"{kind.__name__}.{value.name}"
    if isinstance(value, Function):
        return str(getattr(value, "__name__"))  # noqa: B009
    if is_dataclass(kind):
        value = tuple(getattr(value, field.name) for field in fields(kind))
    if isinstance(value, tuple):
        return f"{'' if kind is tuple else kind.__name__}({','.join(map(_constant_text, value))})"
    return ascii(value)
