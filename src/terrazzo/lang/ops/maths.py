"""Elementwise functions of scalars, vectors and tiles."""

from __future__ import annotations

from typing import Any

from terrazzo.ir.types import INDEX
from terrazzo.lang.core.arithmetic import absolute, apply, float_type, if_proven, number_type, proves_ranges
from terrazzo.lang.core.promotion import materialize, operand
from terrazzo.lang.core.values import Value


def _float_function(name: str, *operands: Any) -> Any:
    values = [operand(each) for each in operands]
    return apply(name, *float_type(*values), *values)


def _rounding(name: str, x: Any) -> Any:
    x = operand(x)
    return _float_function(name, x) if number_type(x)[0].dtype.is_float else x


def _extreme(name: str, a: Any, b: Any) -> Any:
    a, b = operand(a), operand(b)
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b) if name == "min" else max(a, b)
    return apply(name, *number_type(a, b), a, b)


def abs(x: Any) -> Any:
    """The absolute value, as Python's `abs` gives it too."""
    return absolute(x)


def minimum(a: Any, b: Any) -> Any:
    """The elementwise minimum, or NaN where either operand is."""
    return _extreme("min", a, b)


def maximum(a: Any, b: Any) -> Any:
    """The elementwise maximum, or NaN where either operand is."""
    return _extreme("max", a, b)


def clamp(x: Any, low: Any, high: Any) -> Any:
    """`x`, kept within `low` and `high`. NaN stays NaN."""
    return minimum(maximum(x, low), high)


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once on targets that have the instruction. Only `fast_math` fuses others."""
    return _float_function("fma", a, b, c)


def sqrt(x: Any) -> Any:
    """The square root, correctly rounded."""
    return _float_function("sqrt", x)


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return _float_function("rsqrt", x)


def exp(x: Any) -> Any:
    """e to the power `x`."""
    return _float_function("exp", x)


def exp2(x: Any) -> Any:
    """2 to the power `x`."""
    return _float_function("exp2", x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return _float_function("log", x)


def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return _float_function("log2", x)


def expm1(x: Any) -> Any:
    """`exp(x) - 1`, accurate near 0."""
    return _float_function("expm1", x)


def log1p(x: Any) -> Any:
    """`log(1 + x)`, accurate near 0."""
    return _float_function("log1p", x)


def pow(x: Any, y: Any) -> Any:
    """`x` to the power `y`, with the special cases of IEEE 754. For two integers, it is `x ** y`."""
    x, y = operand(x), operand(y)
    return _float_function("pow", x, y) if number_type(x, y)[0].dtype.is_float else materialize(x) ** y


def erf(x: Any) -> Any:
    """The error function."""
    return _float_function("erf", x)


def sin(x: Any) -> Any:
    """The sine of `x` radians."""
    return _float_function("sin", x)


def cos(x: Any) -> Any:
    """The cosine of `x` radians."""
    return _float_function("cos", x)


def tan(x: Any) -> Any:
    """The tangent of `x` radians."""
    return _float_function("tan", x)


def asin(x: Any) -> Any:
    """The inverse sine, from -pi/2 to pi/2."""
    return _float_function("asin", x)


def acos(x: Any) -> Any:
    """The inverse cosine, from 0 to pi."""
    return _float_function("acos", x)


def atan(x: Any) -> Any:
    """The inverse tangent, from -pi/2 to pi/2."""
    return atan2(x, 1.0)


def atan2(y: Any, x: Any) -> Any:
    """The angle of the point (x, y), from -pi to pi."""
    return _float_function("atan2", y, x)


power, arcsin, arccos, arctan, arctan2 = pow, asin, acos, atan, atan2  # NumPy's names


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return _float_function("tanh", x)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _float_function("sigmoid", x)


def floor(x: Any) -> Any:
    """Rounds `x` down, keeping its type."""
    return _rounding("floor", x)


def ceil(x: Any) -> Any:
    """Rounds `x` up, keeping its type."""
    return _rounding("ceil", x)


def rint(x: Any) -> Any:
    """Rounds `x` to the nearest integer, ties to even, keeping its type."""
    return _rounding("rint", x)


def isnan(x: Any) -> Any:
    """Whether each element is NaN."""
    x = operand(x)
    return x != x


def cdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up. It works outside kernels too, for grid sizes."""
    if "SymInt" in (type(a).__name__, type(b).__name__):  # PyTorch's, to which no condition can be added
        return -(-a // b)
    # Adding to `a`, or negating it, could wrap.
    is_index = isinstance(a, Value) and a.type == INDEX and type(b) is int and 0 < b < 1 << 61
    has_room = is_index and proves_ranges() and a <= 1 << 61
    return if_proven(has_room, lambda: (a + (b - 1)) // b, lambda: a // b + (a % b != 0))
