"""Comparisons and selections."""

import operator
from collections.abc import Callable

from terrazzo.verify.emulation.steps import Lanes, is_nan, where
from terrazzo.verify.nvidia.operands import Operands
from terrazzo.verify.nvidia.semantics.floats import FLOATS, HALVES, elements, joined
from terrazzo.verify.nvidia.semantics.rounding import flushed
from terrazzo.verify.nvidia.semantics.table import INTEGERS, UNTYPED, instruction
from terrazzo.verify.nvidia.syntax import Operand, is_float

Test = Callable[[Lanes, Lanes], Lanes]

_ORDERS: dict[str, Test] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED_TESTS = _ORDERS | {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_FLOAT_TESTS: dict[str, Test] = _ORDERS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: is_nan(a) | is_nan(b),
}
_LOGIC: dict[str, Test] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_TRUE = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}
_SELECTED = f"{UNTYPED} {INTEGERS} f32 f64"


def _compare(op: Operands) -> tuple[Operand, list[Lanes], Callable[[Lanes], Lanes]]:
    """Returns the destination, each element's outcome, and what combines one with the third source."""
    type, logic = op.type(f"{UNTYPED} {INTEGERS} {FLOATS}"), op.take(*_LOGIC)
    tests = _FLOAT_TESTS if is_float(type) else _UNSIGNED_TESTS if type[0] == "u" else _ORDERS
    test, (d, *sources) = tests[op.need(*tests)], op.operands(3 + bool(logic))
    a, b = (elements(op.bits(each, type), type) for each in sources[:2])
    if is_float(type) and op.take("ftz"):
        a, b = ([flushed(each, type.removesuffix("x2")) for each in numbers] for numbers in (a, b))
    return d, list(map(test, a, b)), lambda x: _LOGIC[logic](x, op.read(sources[2], "pred")) if logic else x


@instruction("setp")
def _set_predicate(op: Operands) -> None:
    d, outcomes, combine = _compare(op)
    first, second = op.pair(d)
    op.write(first, "pred", combine(outcomes[0]))
    if first is not d:
        op.write(second, "pred", combine(outcomes[1] if len(outcomes) == 2 else ~outcomes[0]))


@instruction("set")
def _set(op: Operands) -> None:
    type = op.type(f"u16 s16 u32 s32 f32 {HALVES}")
    d, outcomes, combine = _compare(op)
    true = _TRUE.get(type.removesuffix("x2"), -1)
    op.write(d, type, joined([combine(each) & true for each in outcomes], type))


@instruction("selp")
def _select(op: Operands) -> None:
    type, (d, a, b, condition) = op.type(_SELECTED), op.operands(4)
    op.write(d, type, where(op.read(condition, "pred"), op.bits(a, type), op.bits(b, type)))


@instruction("slct")
def _select_by_sign(op: Operands) -> None:
    type, tested, (d, a, b, c) = op.type(_SELECTED), op.type("s32 f32"), op.operands(4)
    x = op.read(c, tested)
    x = flushed(x, tested) if tested == "f32" and op.take("ftz") else x
    op.write(d, type, where(x >= 0, op.bits(a, type), op.bits(b, type)))
