"""The cheaper forms of float32 operations that `fast_math=True` allows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from terrazzo.formats.dtypes import float32, int32
from terrazzo.lang.core.values import Value
from terrazzo.passes.legalize import exponentials
from terrazzo.passes.legalize.exponentials import LN2
from terrazzo.passes.legalize.floats import (
    ROUNDER,
    approximate,
    has_instruction,
    limited,
    maxnum,
    minnum,
    polynomial,
)

# The minimax fit of 2**x, from -1/2 to 1/2.
_EXP2 = (1.0, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269406)


def _in_hardware(name: str, x: Value) -> Any:
    return approximate(name, x) if has_instruction(name) else None


def _exp2(x: Value) -> Any:
    if has_instruction("exp2"):
        return approximate("exp2", x)
    # 2**(n - 1) * 2**(x - n + 1). The first factor is 0 at the lower limit, and infinite at the upper.
    x = limited(x, -126.0, 129.0)
    biased = x + (ROUNDER + 126)
    rest = x - (biased - (ROUNDER + 126))
    return polynomial(rest, [2 * each for each in _EXP2]) * (biased.bitcast(int32) << 23).bitcast(float32)


def _exp(x: Value) -> Any:
    return _exp2(x * (1 / LN2))


def _log(x: Value) -> Any:
    return approximate("log2", x) * LN2 if has_instruction("log2") else None


def _divide(a: Value, b: Value) -> Any:
    """LLVM merges the reciprocals of a broadcast divisor, and moves them out of loops."""
    return a * approximate("reciprocal", b) if has_instruction("reciprocal") else None


# Each traces an operation's replacement, or returns None if the target has nothing cheaper than the default.
FAST_FORMS: dict[str, Callable[..., Any]] = {
    **{name: partial(_in_hardware, name) for name in ("log2", "sqrt", "rsqrt")},
    "exp2": _exp2,
    "exp": _exp,
    "log": _log,
    "div": _divide,
    "tanh": partial(exponentials.tanh, exponential=_exp),
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "min": minnum,
    "max": maxnum,
}
