"""Quotients, remainders and reciprocal roots."""

import math
from collections import Counter
from typing import Any

from terrazzo.formats.dtypes import float32, float64
from terrazzo.ir.nodes import Function, Op, Var
from terrazzo.lang.core.arithmetic import where
from terrazzo.lang.core.values import Value, emit
from terrazzo.lang.frontend.functions import function
from terrazzo.lang.ops.maths import fma, sqrt
from terrazzo.passes.legalize.floats import LEAST_NORMAL, anywhere, approximate, has_instruction

# Dividing takes 11 instructions. A shared reciprocal takes about 20, and then 4 for each element.
_LEAST_SHARING = 4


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


def divide_by_shared(a: Value, views: list[Op]) -> Any:
    """Divide with correct rounding, by a product in float64 with a reciprocal of twice that precision.

    Both parts of the reciprocal have its sign, so that zeros and infinities come out right.
    """
    divisor = Value(views[0].operands[0]).to(float64)
    inverse = 1 / divisor
    high = inverse * (1 - 2.0**-30)
    low = fma(-high, divisor, 1.0) * inverse
    parts = [high, where(low != low, high, low)]
    for view in views:
        type = view.result.type.with_dtype(float64)
        parts = [emit(view.name, [part] * len(view.operands), type, **view.attrs) for part in parts]
    wide = a.to(float64)
    return fma(wide, parts[0], wide * parts[1]).to(float32)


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
