"""Legalization: rewrites the casts and math functions that the target has no instruction for."""

from collections.abc import Callable
from typing import Any

from terrazzo.formats.dtypes import float32
from terrazzo.ir.nodes import Block, Function, Op
from terrazzo.ir.spec import EXPONENTIALS, TRIGONOMETRY
from terrazzo.lang.core.values import Value
from terrazzo.lang.hardware.target import Target
from terrazzo.passes.legalize import division, exponentials, normals, trigonometry
from terrazzo.passes.legalize.casts import expand_cast
from terrazzo.passes.legalize.fast_math import FAST_FORMS
from terrazzo.passes.rewriting import Rewriter

_OF_ANY_FLOAT: dict[str, Callable[..., Any]] = {"rsqrt": division.rsqrt, "sigmoid": exponentials.sigmoid}
# LLVM would call libm on each lane, as it does for float64 on a CPU.
_OF_FLOAT32: dict[str, Callable[..., Any]] = {
    **_OF_ANY_FLOAT,
    **{name: getattr(exponentials, name) for name in EXPONENTIALS},
    **{name: getattr(trigonometry, name) for name in TRIGONOMETRY},
}


class Legalizer(Rewriter):
    """Replaces each illegal operation by its expansion, which is legalized in turn."""

    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function, target)
        self.fast_math = function.fast_math
        self.shared_divisors = division.find_shared_divisors(function) if target.is_gpu else {}

    def handle(self, op: Op) -> None:
        is_fast = self.fast_math and len(op.results) == 1 and op.result.type.dtype is float32
        if is_fast and self.expand(op, _fast_form, fast_math=True):
            return
        # The accurate expansions rely on each of their roundings.
        if not self.expand(op, self.accurate_form, fast_math=False):
            if is_fast and op.name in ("add", "sub", "mul", "div"):
                op.attrs["relaxed"] = True
            self.keep(op)

    def expand(self, op: Op, form: Callable[[Op], Any], *, fast_math: bool) -> bool:
        """Replace `op` by what `form` traces, unless that returns None."""
        outer, self.builder.block = self.builder.block, (expansion := Block())
        value = form(op)
        self.builder.block = outer
        if value is None:
            return False
        was_fast, self.fast_math = self.fast_math, fast_math
        self.rewrite(expansion)
        self.fast_math = was_fast
        outer.ops += expansion.ops
        self.replace(op, value)
        return True

    def accurate_form(self, op: Op) -> Any:
        if op.name == "cast":
            return expand_cast(op)
        if op in self.shared_divisors:
            return division.divide_by_shared(
                Value(op.operands[0]), Value(op.operands[1]), self.shared_divisors[op]
            )
        if op.name == "box_muller":
            return normals.box_muller(Value(op.operands[0]), Value(op.operands[1]), op.attrs["phase"])
        if op.name == "rem" and op.result.type.dtype.is_float and self.target.is_gpu:  # a CPU calls libm
            return division.remainder(*map(Value, op.operands))
        if op.name in _OF_ANY_FLOAT or (op.name in _OF_FLOAT32 and op.result.type.dtype is float32):
            return _OF_FLOAT32[op.name](*map(Value, op.operands))
        return None


def _fast_form(op: Op) -> Any:
    return FAST_FORMS[op.name](*map(Value, op.operands)) if op.name in FAST_FORMS else None
