"""Argument checks that the operators share. `tz.Operand.check` does those of a tensor's dtype and shape."""

from collections.abc import Collection
from math import inf, isfinite, prod
from numbers import Integral, Real
from typing import Any, TypeAlias

from terrazzo.diagnostics import warn_once
from terrazzo.formats.dtypes import DType, float32, int32, int64
from terrazzo.host.operands import FLOATS, Operand, either, surely
from terrazzo.host.tensors import as_dtype

INDICES = (int32, int64)

# A dtype of Terrazzo's, or its name. PyTorch's and NumPy's are accepted too.
DTypeLike: TypeAlias = DType | str


def check_optional(operand: Operand | None, *shape: int | str, dtypes: Collection[DType] = FLOATS) -> None:
    """`Operand.check`, for an argument that may be None."""
    if operand is not None:
        operand.check(*shape, dtypes=dtypes)


def one_element(operand: Operand | None, dtypes: Collection[DType]) -> Operand | None:
    """Check that a tensor has one element, and view it with shape [1]. None stays None."""
    if operand is None:
        return None
    if surely(prod(operand.check(..., dtypes=dtypes).shape) != 1):
        raise ValueError(f"{operand.name} has shape {operand.shape}; it should have one element")
    return operand.flatten(0)


def result_dtype(out_dtype: DTypeLike | None, default: DType) -> DType:
    """Check an `out_dtype` argument, which should be a float type or None."""
    dtype = default if out_dtype is None else as_dtype(out_dtype, "out_dtype", FLOATS)
    if dtype not in FLOATS:
        raise TypeError(f"out_dtype is {dtype}; it should be {either(FLOATS)}")
    return dtype


def finite_number(value: Any, name: str, least: float | None = None, most: float = float32.max) -> float:
    """Check a float argument. By default it has to be finite in float32, in which kernels compute."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r:.80}; it should be a number")
    number = float(value)
    if not isfinite(number) or abs(number) > most or (least is not None and number < least):
        floor = "" if least is None else f", and at least {least:g}"
        raise ValueError(f"{name} is {value}; it should be finite{floor}{', in float32' * (most < inf)}")
    return number


def whole_number(value: Any, name: str, low: int, high: int) -> int:
    """Check an integer argument, or a size. A symbolic one is checked when the operator runs."""
    if type(value).__name__ == "SymInt":
        return value
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r:.80}; it should be an integer")
    if surely(int(value) < low) or surely(int(value) > high):
        raise ValueError(f"{name} is {value}; it should be from {low} to {high}")
    return int(value)


def flag(value: Any, name: str) -> bool:
    """Check a bool argument."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r:.80}; it should be True or False")
    return value


def one_of(value: Any, name: str, choices: Collection[str]) -> str:
    """Check a string argument."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r:.80}; it should be {either(map(repr, choices))}")
    return value


def warn_of_strided_cache(cache: Operand) -> None:
    """Warn once of a KV cache whose last axis is strided. It is too large to copy, so it is read slowly."""
    if not cache.is_fake and not cache.signature.has_unit_stride:
        warn_once("%s is read an element at a time, since its last axis is not contiguous", cache.name)
