"""Quotients, remainders and reciprocal roots."""

import math
from collections import Counter
from typing import Any

from terrazzo.formats.dtypes import float32, float64, uint32
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.builder import current
from terrazzo.lang.core.control import branch
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.ops import reductions
from terrazzo.lang.ops.maths import fma, sqrt
from terrazzo.passes.legalize.floats import LEAST_NORMAL, anywhere, approximate, has_instruction

# Dividing takes 11 instructions. A shared reciprocal takes about 20, and then 4 to 6 for each element.
_LEAST_SHARING = 4
# Numbers whose exponents lie within this have a normal quotient, and an exact remainder.
_MODERATE = 60


def find_shared_divisors(function: Function) -> dict[Op, list[Op]]:
    """Find the float32 divisions whose divisors serve many elements, and the operations that repeat those."""
    ops = list(function.body.walk())
    views = {op.result: op for op in ops if op.name in ("broadcast", "permute") and len({*op.operands}) == 1}
    chains: dict[Op, list[Op]] = {}
    served = Counter[Var]()
    for op in ops:
        if op.name == "div" and op.result.type.dtype is float32:
            chain, divisor = list[Op](), op.operands[1]
            while divisor in views:
                chain, divisor = [views[divisor], *chain], views[divisor].operands[0]
            served[divisor] += op.result.type.size
            chains[op] = chain

    def is_shared(source: Var) -> bool:
        return served[source] >= _LEAST_SHARING * source.type.size

    return {op: chain for op, chain in chains.items() if chain and is_shared(chain[0].operands[0])}


def _repeated(value: Value, views: list[Op]) -> Value:
    """Repeat a value that was computed from a shared divisor as `views` repeat the divisor."""
    for view in views:
        type = view.result.type.with_dtype(value.dtype)
        value = emit(view.name, [value] * len(view.operands), type, **view.attrs)
    return value


def divide_by_shared(a: Value, b: Value, views: list[Op]) -> Any:
    """Divide with correct rounding, by way of the reciprocal of the divisor that `views` repeat to give b."""
    divisor = Value(views[0].operands[0])
    if current().target.fast_float64:
        return _divide_in_float64(a, divisor.to(float64), views)
    return _divide_if_moderate(a, b, divisor, views) if a.type.size >= _LEAST_SHARING else None


def _divide_in_float64(a: Value, divisor: Value, views: list[Op]) -> Any:
    """Multiply by a reciprocal in two parts. Both have its sign, so zeros and infinities come out right."""
    inverse = 1 / divisor
    high = inverse * (1 - 2.0**-30)
    low = fma(-high, divisor, 1.0) * inverse
    wide, low = a.to(float64), where(low != low, high, low)
    return fma(wide, _repeated(high, views), wide * _repeated(low, views)).to(float32)


def _divide_if_moderate(a: Value, b: Value, divisor: Value, views: list[Op]) -> Any:
    """Correct a product with the rounded reciprocal once, if no step can underflow or overflow.

    Brisebarre, Muller and Raina (2004) prove that exact. A positive divisor keeps the sign of a zero.
    """
    inverse, sizes = _repeated(1 / divisor, views), a.bitcast(uint32) << 1
    least, most = ((127 + exponent) << 24 for exponent in (-_MODERATE, _MODERATE))
    is_moderate = (reductions.min(sizes - 1) >= least - 1) & (reductions.max(sizes) <= most)  # 0 wraps
    is_usable = (divisor >= 2.0**-_MODERATE) & (divisor <= 2.0**_MODERATE)
    is_moderate &= reductions.all(is_usable) if is_usable.shape else is_usable

    def corrected() -> Any:
        quotient = a * inverse
        return fma(-inverse, fma(b, quotient, -a), quotient)

    return branch(is_moderate, corrected, lambda: a / b, usually=True)


def rsqrt(x: Value) -> Any:
    if x.dtype is not float32 or not has_instruction("rsqrt", ulps=1):
        return 1 / sqrt(x)
    is_subnormal = x < LEAST_NORMAL
    root = approximate("rsqrt", where(is_subnormal, x * 2.0**24, x))
    return where(is_subnormal, root * 2.0**12, root)


@function
def remainder(a: Value, b: Value) -> Any:
    """The exact remainder by long division: each subtraction is of numbers within a factor of two."""
    rest, divisor = abs(a), abs(b)
    is_defined = (rest < math.inf) & (divisor > 0)
    multiple = divisor
    while anywhere(is_defined & (multiple * 2 <= rest)):
        multiple = where(multiple * 2 <= rest, multiple * 2, multiple)
    while anywhere(is_defined & (rest >= divisor)):
        rest, multiple = where((rest >= multiple) & (rest >= divisor), rest - multiple, rest), multiple / 2
    return where(is_defined, where(a < 0, -rest, where(a == 0, a, rest)), math.nan)
