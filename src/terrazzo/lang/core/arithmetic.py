"""Python's operators on run-time values, with Python's meaning."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from terrazzo.formats.dtypes import bool_, float32, float64, int64, integer_dtype
from terrazzo.ir.types import Type
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import check
from terrazzo.lang.core.promotion import (
    cast,
    coerce,
    common_form,
    common_type,
    fits,
    is_constant,
    materialize,
    operand,
)
from terrazzo.lang.core.values import Value, describe, emit
from terrazzo.lang.errors import CompileError
from terrazzo.lang.semantics import SEMANTICS, implements

MAX_EXPONENT = 64


def number_type(*operands: Any) -> tuple[Type, bool]:
    """The type in which arithmetic happens: booleans count as int64, and narrow floats as float32."""
    type, weak = common_type(operands)
    if type.dtype is bool_:
        return type.with_dtype(int64), False
    return (type.with_dtype(float32) if type.dtype.is_float and type.dtype.bits < 32 else type), weak


def float_type(*operands: Any) -> tuple[Type, bool]:
    return number_type(*operands, 0.0)


def apply(name: str, type: Type, weak: bool, *operands: Any) -> Any:
    """Emits one IR operation, on operands coerced to `type`."""
    return Value(emit(name, [coerce(each, type) for each in operands], type).var, weak)


def _ring(name: str, neutral: int, a: Any, b: Any) -> Any:
    type, weak = number_type(a, b)
    if type.dtype.is_integer:
        # Address arithmetic is full of + 0 and * 1, and LLVM is slower to drop them than we are.
        if is_constant(b) and b == neutral:
            return coerce(a, type)
        if is_constant(a) and a == neutral and name != "sub":
            return coerce(b, type)
    return apply(name, type, weak, a, b)


def _compare(name: str, a: Any, b: Any) -> Any:
    type, _ = number_type(a, b)
    if type.dtype.is_float:
        if any(isinstance(each, Value) and each.dtype.is_integer and each.dtype.bits > 16 for each in (a, b)):
            type = type.with_dtype(float64)  # float32 would round the integer
    elif any(is_constant(each) and not fits(each, type.dtype) for each in (a, b)) and type.dtype.bits < 64:
        type = type.with_dtype(int64)
    return emit(name, (coerce(a, type), coerce(b, type)), type.with_dtype(bool_))


def truth(value: Any) -> Any:
    """Whether each element is non-zero."""
    value = operand(value)
    if is_constant(value):
        return bool(value)
    return value if value.dtype is bool_ else value != 0


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """`then` where the condition holds, else `otherwise`. Both are evaluated."""
    condition, then, otherwise = truth(condition), operand(then), operand(otherwise)
    if all(map(is_constant, (condition, then, otherwise))):
        return then if condition else otherwise
    type, weak = common_type([condition, then, otherwise])
    operands = coerce(condition, type.with_dtype(bool_)), coerce(then, type), coerce(otherwise, type)
    return Value(emit("select", operands, type).var, weak)


def proves_ranges() -> bool:
    """Whether passes will find the ranges of the integers that are being traced, as in a GPU's kernels."""
    return current().target.is_gpu and current().function.kind == "kernel"


def if_proven(condition: Any, quick: Callable[[], Any], general: Callable[[], Any]) -> Any:
    """`general()`, or the equal scalar `quick()` if ranges show at compile time that the condition holds."""
    if is_constant(condition):
        return quick() if condition else general()
    arms = quick(), general()
    return emit("select", (condition, *arms), arms[0].type, if_proven=True)


def _check_divisor(type: Type, weak: bool, divisor: Any) -> None:
    """Raise on a zero divisor where Python would. Typed floats, vectors and tiles follow NumPy."""
    if (type.dtype.is_integer or weak) and (is_constant(divisor) or not type.shape):
        check(divisor != 0, ZeroDivisionError, "division by zero")


def _divide(a: Any, b: Any) -> Any:
    type, weak = float_type(a, b)
    _check_divisor(type, weak, b)
    return apply("div", type, weak, a, b)


def divide_and_remainder(a: Any, b: Any) -> tuple[Any, Any]:
    """Python's divmod. Whichever half goes unused is dropped by a later pass."""
    type, weak = number_type(a, b)
    _check_divisor(type, weak, b)
    a = Value(coerce(a, type).var, weak)
    if type.dtype.is_float:
        return _float_divmod(a, Value(coerce(b, type).var, weak))
    if is_constant(b) and b > 0 and fits(b, type.dtype):
        if b & (b - 1) == 0:
            return a >> (b.bit_length() - 1), a & (b - 1)
        divisor = b
    else:
        # The hardware traps on zero, and on the most negative integer over -1, which wraps to itself.
        # Even a checked divisor is guarded, since passes may compute the quotient ahead of its check.
        b = coerce(b, type)
        overflows = type.dtype.kind == "int" and (a == type.dtype.min) & (b == -1)
        divisor = where((b == 0) | overflows, 1, b)
    quotient, remainder = apply("div", type, False, a, divisor), apply("rem", type, False, a, divisor)
    if type.dtype.kind == "int":
        rounded_up = (remainder != 0) & ((remainder ^ b) < 0)
        quotient, remainder = (
            where(rounded_up, quotient - 1, quotient),
            where(rounded_up, remainder + b, remainder),
        )
    if type.shape and not is_constant(divisor):
        quotient = where(b == 0, 0, quotient)
    return quotient, remainder


def _float_divmod(a: Value, b: Value) -> tuple[Any, Any]:
    type, weak = a.type, a.weak
    remainder = apply("rem", type, weak, a, b)
    quotient = apply("div", type, weak, a - remainder, b)
    rounded_up = (remainder != 0) & ((remainder < 0) != (b < 0))
    quotient = where(rounded_up, quotient - 1, quotient)
    whole = apply("floor", type, weak, quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    ratio = apply("div", type, weak, a, b)
    whole = where(b == 0, ratio, where(quotient == 0, ratio * 0.0, whole))
    signed_zero = where(b < 0, coerce(-0.0, type), 0.0)
    remainder = where(remainder == 0, signed_zero, where(rounded_up, remainder + b, remainder))
    return whole, Value(remainder.var, weak)


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int) or not 0 <= exponent <= MAX_EXPONENT:
        if number_type(base, exponent)[0].dtype.is_float:
            return apply("pow", *float_type(base, exponent), base, exponent)
        raise CompileError(
            f"the exponent of an integer should be a constant integer from 0 to {MAX_EXPONENT}, not "
            f"{describe(exponent)}; convert the base to a float, or use <<"
        )
    if exponent < 2:
        type, weak = number_type(base)
        return Value(coerce(base if exponent else 1, type).var, weak)
    half = _power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _integer_type(symbol: str, type: Type) -> Type:
    if type.dtype.is_float:
        raise CompileError(f"{symbol} needs integers, not {type}; use .bitcast() to reach a float's bits")
    return type


def _bitwise(name: str, symbol: str, a: Any, b: Any) -> Any:
    type = _integer_type(symbol, common_type((a, b))[0])
    if type.dtype is bool_ and (is_constant(a) or is_constant(b)) and name != "xor":
        known, other = (a, b) if is_constant(a) else (b, a)
        if known == (name == "and"):
            return other
    return apply(name, type, False, a, b)


def _shift(name: str, symbol: str, a: Any, count: Any) -> Any:
    """Shift `a`, keeping its type. As in Python, a count past the width shifts everything out."""
    for each in (a, count):
        _integer_type(symbol, common_type([each])[0])
    form = common_form([each.type for each in (a, count) if isinstance(each, Value)])
    type = form.with_dtype(number_type(count if is_constant(a) and form.shape else a)[0].dtype)
    last = type.dtype.bits - 1
    if is_constant(count) or not count.shape:
        check(count >= 0, ValueError, "negative shift count")
    keeps_sign = name == "shr" and type.dtype.kind == "int"
    if is_constant(count):
        if count <= last or keeps_sign:
            return apply(name, type, False, a, min(count, last)) if count else coerce(a, type)
        return coerce(0, type)
    too_far = cast(count, integer_dtype(max(8, count.dtype.bits), signed=False)) > last
    shifted = apply(name, type, False, a, where(too_far, last, count))
    return shifted if keeps_sign else where(too_far, 0, shifted)


@implements("neg")
def negate(value: Value) -> Any:
    type, weak = number_type(value)
    return apply("neg", type, weak, value) if type.dtype.is_float else 0 - value


@implements("~")
def invert(value: Value) -> Any:
    dtype = _integer_type("~", value.type).dtype
    if dtype is bool_ and not value.shape:
        raise CompileError("~ of a scalar bool means one thing in Python and another in NumPy; use `not`")
    return value ^ {"bool": True, "int": -1, "uint": dtype.max}[dtype.kind]


@implements("abs")
def absolute(value: Any) -> Any:
    value = materialize(value)
    type, weak = number_type(value)
    return apply("abs", type, weak, value) if type.dtype.is_float else where(value < 0, -value, value)


SEMANTICS |= {
    "+": partial(_ring, "add", 0),
    "-": partial(_ring, "sub", 0),
    "*": partial(_ring, "mul", 1),
    "/": _divide,
    "//": lambda a, b: divide_and_remainder(a, b)[0],
    "%": lambda a, b: divide_and_remainder(a, b)[1],
    "divmod": divide_and_remainder,
    "**": _power,
    "&": partial(_bitwise, "and", "&"),
    "|": partial(_bitwise, "or", "|"),
    "^": partial(_bitwise, "xor", "^"),
    "<<": partial(_shift, "shl", "<<"),
    ">>": partial(_shift, "shr", ">>"),
    "==": partial(_compare, "eq"),
    "!=": partial(_compare, "ne"),
    "<": partial(_compare, "lt"),
    "<=": partial(_compare, "le"),
    ">": partial(_compare, "gt"),
    ">=": partial(_compare, "ge"),
}
