"""Rewrites the casts and functions that the target has no instruction for."""

from typing import Any

from terrazzo.formats.dtypes import DType, bfloat16, bool_, float16, float32, int16, int32
from terrazzo.ir.nodes import Block, Function, Op
from terrazzo.lang.core.values import Value
from terrazzo.lang.hardware.target import Target
from terrazzo.lang.ops.vectors import concat
from terrazzo.passes import conversions, math_functions
from terrazzo.passes.rewriting import Rewriter

_TRANSCENDENTALS = ("exp", "exp2", "log", "log2", "tanh")


def legalize(function: Function, target: Target) -> None:
    rewriter = Rewriter(function, target)

    def handle(op: Op) -> None:
        if op.name not in ("cast", "rem", *_TRANSCENDENTALS):
            rewriter.keep(op, handle)
            return
        expansion = Block()
        with rewriter.builder.inside(expansion):
            value = _expand(op, target)
        if value is None:
            rewriter.keep(op, handle)
            return
        rewriter.rewrite(expansion, handle)
        rewriter.builder.block.ops += expansion.ops
        rewriter.replacements[op.result] = rewriter.replacements.get(value.var, value.var)

    rewriter.rewrite(function.body, handle)


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _expand(op: Op, target: Target) -> Any:
    """Trace an operation's replacement, or return None to keep the operation."""
    x, dtype = Value(op.operands[0]), op.result.type.dtype
    if op.name == "rem":
        lacks_it = dtype.is_float and target.is_gpu  # a CPU calls libm
        return math_functions.remainder(x, Value(op.operands[1])) if lacks_it else None
    if op.name != "cast":
        return getattr(math_functions, op.name)(x) if dtype is float32 else None
    if atom := target.conversion_atom(x.dtype, dtype, x.type.size):
        lanes = atom.result[1]
        return concat(*(atom(x[start : start + lanes]) for start in range(0, len(x), lanes)))
    if _is_narrow(x.dtype) or _is_narrow(dtype):
        if x.dtype.is_float and x.dtype.bits == 8 and dtype is bfloat16:  # exact, so nothing to round
            return (x.to(float32).bitcast(int32) >> 16).to(int16).bitcast(dtype)
        if dtype is float32 and target.conversion_atom(x.dtype, float16, x.type.size):
            return x.to(float16).to(dtype)
        if float32 not in (x.dtype, dtype):
            would_round_twice = _is_narrow(dtype) and x.dtype.bits >= 32
            return (conversions.round_to_odd(x) if would_round_twice else x.to(float32)).to(dtype)
        if float16 in (x.dtype, dtype) and target.converts_float16:
            return None
        return conversions.widen(x) if dtype is float32 else conversions.narrow(x, dtype)
    if dtype is bool_:
        return x != 0
    if x.dtype.is_float and dtype.is_integer and "in_range" not in op.attrs:
        return conversions.saturate(x, dtype)
    return None
