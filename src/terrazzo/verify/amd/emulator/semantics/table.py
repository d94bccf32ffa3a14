"""The table from opcodes to their semantics, and the three ways to add to it.

Names are separated by spaces, and braces expand as in a shell: "v_{min,max}_u32".
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.operands import BITS, Operands
from terrazzo.verify.amd.isa.instructions import VCC, Register, signed
from terrazzo.verify.emulation.arithmetic import pack
from terrazzo.verify.emulation.steps import Lanes, Unsupported, spread

Semantics = Callable[[Operands], None]
_Semantics = TypeVar("_Semantics", bound=Semantics)

SEMANTICS: dict[str, Semantics] = {}

_BRACES = re.compile(r"\{([^{}]*)\}")
_TYPE = re.compile(r"_(bf16|[biuf](?:16|32|64))(?=_|$)")
# On gfx9 the other 16-bit instructions clear the high half of their destination.
_KEEPS_OTHER_HALF = re.compile(r"v_((mad|fma|div_fixup|min3|max3|med3|bitop3)_.16|(add|sub)_i16|ashr_pk)")


def expand(names: str) -> list[str]:
    expanded: list[str] = []
    for name in names.split():
        if match := _BRACES.search(name):
            for option in match[1].split(","):
                expanded += expand(name[: match.start()] + option + name[match.end() :])
        else:
            expanded.append(name)
    return list(dict.fromkeys(expanded))


def type_in(name: str) -> str:
    """The last type that an opcode names."""
    types = _TYPE.findall(name) or ["u32"]
    return str(types[-1] if types[-1] == "bf16" else types[-1].replace("b", "u"))


def instruction(names: str) -> Callable[[_Semantics], _Semantics]:
    """Registers the semantics of opcodes, as a function that reads and writes its own operands."""

    def register(semantics: _Semantics) -> _Semantics:
        for name in expand(names):
            assert name not in SEMANTICS, name
            SEMANTICS[name] = semantics
        return semantics

    return register


def alu(names: str, signature: str, function: Callable[..., Any], saturates: bool = False) -> None:
    """Registers ALU opcodes as a function of numbers, with a signature such as "f32 i32 -> f32".

    T is the last type in the name. `scc`, `vcc` and `old` (the destination's value) are not operands, and
    `k16` is the instruction's immediate. With `saturates`, the clamp modifier keeps an integer in range.
    """
    for name in expand(names):
        sources, results = (part.split() for part in signature.replace("T", type_in(name)).split("->"))
        instruction(name)(partial(_alu, sources, results, function, saturates))


def _alu(
    sources: list[str], results: list[str], function: Callable[..., Any], saturates: bool, op: Operands
) -> None:
    values, index = [], len(results) - ("scc" in results)
    for type in sources:
        if type == "scc":
            values.append(op.steps.scc)
        elif type == "vcc":
            values.append(spread(op.translator.scalar(VCC, words=op.steps.lanes // 32)))
        elif type == "old":
            values.append(op.read(0, results[0]))
        elif type == "k16":
            immediate, is_unsigned = op.instruction.immediate, op.instruction.opcode.endswith("u32")
            values.append(op.steps.constant(immediate if is_unsigned else signed(immediate, 16), "i32"))
            index += 1
        else:
            values.append(op.read(index, type))
            index += 1
    if index < op.count:
        raise Unsupported("this form of the instruction is not emulated")
    outputs = _evaluate(op, function, values, results[0], saturates)
    for index, (type, value) in enumerate(zip(results, outputs, strict=True)):
        if type == "scc":
            op.translator.write(state.SCC, value)
        else:
            op.write(index, type, value, bool(_KEEPS_OTHER_HALF.match(op.instruction.opcode)))


def _evaluate(
    op: Operands, function: Callable[..., Any], values: list[Lanes], type: str, saturates: bool
) -> tuple[Lanes, ...]:
    if saturates and BITS[type] < 64 and op.modifier("clamp"):
        exact = function(*(value.to("i64") for value in values))
        return (exact.saturate(BITS[type], signed=type[0] == "i").word(0),)
    outputs = function(*values)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def packed_source(op: Operands, index: int, type: str, is_high: bool) -> Lanes:
    """The half of a source that op_sel picks for the low or the high half of the result."""
    slot, operand = index - op.first_source, op.operand(index)
    half = op.selector("op_sel_hi", slot, 1) if is_high else op.selector("op_sel", slot)
    if BITS[type] == 16:
        value = op.bits(index, type) >> 16 if half else op.bits(index, type)
    elif isinstance(operand, Register):
        value = op.rows(index, 2).word(0 if operand.file == "s" and op.chip.repeats_packed_scalars else half)
    else:
        value = op.bits(index, type)
        if half and not op.chip.repeats_packed_scalars:
            value = (value.view("i32") >> 31 if isinstance(operand[0], int) else op.steps.zero).bits
    negated = op.selector("neg_hi" if is_high else "neg_lo", slot)
    return op.number(op.with_sign(value, BITS[type], False, bool(negated)), type)


def packed(names: str, sources: int, function: Callable[..., Lanes], saturates: bool = False) -> None:
    """Registers packed opcodes, which apply `function` to both halves, in the last type of the name."""
    for name in expand(names):
        instruction(name)(partial(_packed, type_in(name), sources, function, saturates))


def _packed(type: str, sources: int, function: Callable[..., Lanes], saturates: bool, op: Operands) -> None:
    halves = []
    for is_high in (False, True):
        values = [packed_source(op, 1 + slot, type, is_high) for slot in range(sources)]
        halves.append(op.encode(_evaluate(op, function, values, type, saturates)[0], type))
    if BITS[type] == 16:
        op.put(0, pack(*halves))
    else:
        op.put(0, op.steps.join(*halves), 2)
