"""Comparisons, scalar and vector."""

import operator
from collections.abc import Callable
from functools import partial

from terrazzo.verify.amd.emulator.operands import BITS, Operands
from terrazzo.verify.amd.emulator.semantics.table import alu, expand, instruction, type_in
from terrazzo.verify.amd.isa.instructions import EXEC
from terrazzo.verify.emulation.steps import Lanes, ballot, is_nan, where

Test = Callable[[Lanes, Lanes], Lanes]

_ORDERS: dict[str, Test] = {
    "f": lambda a, _: a.steps.zero,
    "lt": operator.lt,
    "eq": operator.eq,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_INTEGER_TESTS: dict[str, Test] = _ORDERS | {"{ne,lg}": operator.ne, "t": lambda a, _: a.steps.all}
_FLOAT_TESTS: dict[str, Test] = _ORDERS | {
    "lg": lambda a, b: (a < b) | (a > b),
    "u": lambda a, b: is_nan(a) | is_nan(b),
}
_OPPOSITES = {"f": "{t,tru}", "u": "o"}
_MANTISSA_BITS = {"f16": 10, "f32": 23, "f64": 52}


def _opposite(test: Test, a: Lanes, b: Lanes) -> Lanes:
    return ~test(a, b)


def _is_in_class(type: str, x: Lanes, classes: Lanes) -> Lanes:
    """`v_cmp_class`. Bits 0 and 1 are signalling and quiet NaN; bits 2 to 9 run from -inf to +inf."""
    sign, smallest_normal = 1 << BITS[type] - 1, 1 << _MANTISSA_BITS[type]
    magnitude, infinity = x & sign - 1, sign - smallest_normal
    rank = -((magnitude > 0) + (magnitude >= smallest_normal) + (magnitude >= infinity))
    of_nan = (magnitude & smallest_normal >> 1 != 0) & 1
    bit = where(magnitude > infinity, of_nan, where(x & sign == 0, 6 + rank, 5 - rank))
    return classes >> bit & 1 == 1


def _compare(test: Test, types: tuple[str, str], op: Operands) -> None:
    holds = test(*(op.read(op.count - 2 + slot, type) for slot, type in enumerate(types)))
    op.modifier("clamp")  # It only raises exceptions.
    if op.count == 3:
        op.write(0, "mask", holds)
    if op.instruction.opcode.startswith("v_cmpx"):
        lanes = ballot(holds & op.mask)
        for at in range(op.steps.lanes // 32):
            op.translator.write(EXEC + at, lanes.word(at))


def _vector(names: str, test: Test) -> None:
    for name in expand(f"v_cmp{{,x}}_{names}"):
        instruction(name)(partial(_compare, test, (type_in(name),) * 2))


for _name, _test in _INTEGER_TESTS.items():
    _vector(f"{_name}_{{i,u}}{{16,32,64}}", _test)
    alu(f"s_cmp_{_name}_{{i32,u32,u64}}", "T T -> scc", _test)
    alu(f"s_cmpk_{_name}_{{i,u}}32", "T k16 -> scc", _test)
for _name, _test in _FLOAT_TESTS.items():
    for _each, _meaning in ((_name, _test), (_OPPOSITES.get(_name, f"n{_name}"), partial(_opposite, _test))):
        _vector(f"{_each}_f{{16,32,64}}", _meaning)
        alu(f"s_cmp_{_each}_f{{16,32}}", "T T -> scc", _meaning)
for _type in _MANTISSA_BITS:
    _types = (f"u{BITS[_type]}", "u16" if _type == "f16" else "u32")
    instruction(f"v_cmp{{,x}}_class_{_type}")(partial(_compare, partial(_is_in_class, _type), _types))
