"""The simulator's pure operations, whose results depend only on their operands.

A value is an array of (threads, lanes), with one row where all threads agree. Narrow floats are their bits.
A pointer has two lanes: a byte offset, and the number of the allocation that it came from.
Threads that are not running compute too, on whatever they hold, so nothing here may raise.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrazzo.formats.dtypes import DType, bool_, float16, float32
from terrazzo.ir.nodes import Op
from terrazzo.ir.spec import LIBRARY_FUNCTIONS

Array = NDArray[Any]
Computation = Callable[..., Array]

_ON_ANY_NUMBER: dict[str, Computation] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select": np.where,
    **{name: getattr(np, name) for name in ("abs", "sqrt", "floor", "ceil", "rint")},
}


@cache
def carrier(dtype: DType) -> np.dtype[Any]:
    return np.dtype(f"uint{dtype.bits}" if dtype.is_float and dtype.bits < 32 else dtype.name)


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _float_extreme(pick: Computation, join_signs: Computation, a: Array, b: Array) -> Array:
    """A minimum or maximum that orders -0.0 below 0.0, which NumPy leaves open."""
    return np.where(a == b, join_signs(_bits(a), _bits(b)).view(a.dtype), pick(a, b))


def _truncated_quotient(a: Array, b: Array) -> Array:
    quotient: Array = (a - np.fmod(a, b)) // b
    return quotient


_ON_INTEGERS: dict[str, Computation] = {"div": _truncated_quotient, "min": np.minimum, "max": np.maximum}
_ON_FLOATS: dict[str, Computation] = {
    "div": np.divide,
    "min": partial(_float_extreme, np.minimum, np.bitwise_or),
    "max": partial(_float_extreme, np.maximum, np.bitwise_and),
    "minnum": partial(_float_extreme, np.fmin, np.bitwise_or),
    "maxnum": partial(_float_extreme, np.fmax, np.bitwise_and),
}


def elementwise(name: str, dtype: DType) -> Computation | None:
    return _ON_ANY_NUMBER.get(name) or (_ON_FLOATS if dtype.is_float else _ON_INTEGERS).get(name)


def _fma_float32(a: Array, b: Array, c: Array) -> Array:
    """A float32 FMA: the product is exact in float64, and rounding the sum to odd avoids double rounding."""
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    of_c = total - product
    lost = (product - (total - of_c)) + (c - of_c)
    is_inexact = np.abs(lost) > 0
    if is_inexact.any():
        towards_zero = total.view(np.int64) - (is_inexact & ((lost < 0) != (total < 0)))
        total = (towards_zero | is_inexact).view(np.float64)
    result: Array = total.astype(np.float32)
    return result


@cache
def _from_c_library(name: str, count: int) -> Computation:
    """A function of `count` float64, as the CPU's kernels call it."""
    prototype = ctypes.CFUNCTYPE(*[ctypes.c_double] * (count + 1))
    function = np.frompyfunc(prototype((name, ctypes.CDLL(None))), count, 1)
    return lambda *operands: function(*operands).astype(np.float64)


def _fma(op: Op, fuses: bool) -> Computation:
    if not fuses:
        return lambda a, b, c: a * b + c
    if op.result.type.dtype is float32:
        return _fma_float32
    return _from_c_library("fma", 3)


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) < 2.0**-126, x * 0, x)


def _approximate(op: Op) -> Computation:
    """An approximate instruction, as if it were correctly rounded."""
    name = op.attrs["function"]
    exact = (lambda x: 1 / np.sqrt(x)) if name == "rsqrt" else getattr(np, name)
    return lambda x: _flushed(exact(_flushed(x).astype(np.float64)).astype(np.float32))


def _const(op: Op) -> Computation:
    type, given = op.result.type, op.attrs["value"]
    elements = given if isinstance(given, tuple) else (given,) * type.size
    if type.dtype.is_float:
        value = np.array([elements], np.float64).astype(carrier(type.dtype))
    else:
        value = np.array([[int(each) % (1 << 64) for each in elements]], np.uint64).astype(
            carrier(type.dtype)
        )
    return lambda: value


def _cast(op: Op) -> Computation:
    source, result = op.operands[0].type.dtype, op.result.type.dtype
    if result is float16:
        return lambda x: x.astype(np.float16).view(np.uint16)
    to = carrier(result)
    return (lambda x: x.view(np.float16).astype(to)) if source is float16 else (lambda x: x.astype(to))


def _bitcast(op: Op) -> Computation:
    source, result = op.operands[0].type, op.result.type
    to = carrier(result.dtype)
    if result.is_pointer or source.dtype is result.dtype:
        return lambda x: x
    if source.dtype is bool_:
        return lambda x: np.ascontiguousarray(np.packbits(x, axis=1, bitorder="little")).view(to)
    if result.dtype is bool_:
        return lambda x: np.unpackbits(as_bytes(x), axis=1, bitorder="little").view(to)
    if source.size == result.size:
        return lambda x: x.view(to)
    return lambda x: np.ascontiguousarray(x).view(to)


def as_bytes(x: Array) -> Array:
    return np.ascontiguousarray(x).view(np.uint8)


def _broadcast(op: Op) -> Computation:
    lanes = op.result.type.size
    return lambda x: x.repeat(lanes, axis=1)


def _side_by_side(parts: list[Array]) -> Array:
    rows = max(map(len, parts))
    return np.concatenate(
        [part if len(part) == rows else part.repeat(rows, axis=0) for part in parts], axis=1
    )


def _permute(op: Op) -> Computation:
    """A permutation of lanes, done as slices, since most are one slice or the join of two."""
    lanes, indices = op.operands[0].type.size, op.attrs["indices"]
    breaks = [n for n, index in enumerate(indices) if not n or index != indices[n - 1] + 1 or index == lanes]
    runs = [
        (indices[first] // lanes, slice(indices[first] % lanes, indices[end - 1] % lanes + 1))
        for first, end in pairwise([*breaks, len(indices)])
    ]
    if len(runs) == 1:
        ((side, run),) = runs
        return lambda *sides: sides[side][:, run]
    if len(runs) == 2:
        return lambda *sides: _side_by_side([sides[side][:, run] for side, run in runs])
    picked = np.array(indices)
    if max(indices) < lanes:
        return lambda a, b: a[:, picked]
    return lambda a, b: _side_by_side([a, b])[:, picked]


def _extract(vector: Array, lane: Array) -> Array:
    if len(lane) == 1:
        first = int(lane[0, 0]) % vector.shape[1]
        return vector[:, first : first + 1]
    return np.take_along_axis(vector, lane % vector.shape[1], axis=1)


def _insert(vector: Array, lane: Array, element: Array) -> Array:
    return np.where(np.arange(vector.shape[1]) == lane, element, vector)


def _offset(op: Op) -> Computation:
    step = np.array([[op.result.type.dtype.itemsize, 0]], np.int64)
    return lambda pointer, count: pointer + count * step


_MAKERS: dict[str, Callable[[Op], Computation]] = {
    "const": _const,
    "approximate": _approximate,
    "cast": _cast,
    "bitcast": _bitcast,
    "broadcast": _broadcast,
    "permute": _permute,
    "extract": lambda op: _extract,
    "insert": lambda op: _insert,
    "offset": _offset,
}


def computation(op: Op, *, fuses: bool) -> Computation | None:
    """The NumPy function that computes `op`, or None if `op` has effects. `fuses`: the chip has an FMA."""
    if op.name in _MAKERS:
        return _MAKERS[op.name](op)
    if op.name in LIBRARY_FUNCTIONS:
        return _from_c_library(op.name, len(op.operands))
    if op.name == "fma":
        return _fma(op, fuses)
    return elementwise(op.name, op.result.type.dtype) if op.results else None
