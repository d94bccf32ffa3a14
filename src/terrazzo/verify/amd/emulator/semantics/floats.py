"""Float arithmetic, scalar and vector. 16-bit operands arrive as f32, and a result is rounded to its type."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from terrazzo.verify.amd.emulator.operands import Operands
from terrazzo.verify.amd.emulator.semantics.integers import median
from terrazzo.verify.amd.emulator.semantics.table import alu, instruction, packed, packed_source, type_in
from terrazzo.verify.emulation.arithmetic import (
    copy_sign,
    largest,
    pack,
    sine,
    smallest,
)
from terrazzo.verify.emulation.narrow_floats import decode
from terrazzo.verify.emulation.steps import Lanes, fma, is_nan, where

_ALL, _NARROW = "f{16,32,64}", "f{16,32}"


def _narrow_fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """An FMA for 16-bit results, in f64, since in f32 the sum would be rounded twice."""
    return fma(a.to("f64"), b.to("f64"), c.to("f64"))


def _keeping_nan(name: str, *values: Lanes) -> Lanes:
    return reduce(lambda a, b: a.call(name, b), values)


def _median(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    middle = median(a, b, c)
    return where(is_nan(middle), smallest(a, b, c), middle)


def _power_of_two(exponent: Lanes) -> Lanes:
    return exponent.steps.join(0, exponent + 1023 << 20, kind="f64")


def _ldexp(x: Lanes, exponent: Lanes) -> Lanes:
    """`x * 2**exponent` by three factors, ordered so that the result is rounded only once."""
    last = exponent.clamp(-1022, 1023)
    if x.kind == "f32":
        return x.to("f64") * _power_of_two(last)
    middle = (exponent - last).clamp(-1022, 1023)
    first = (exponent - last - middle).clamp(-1022, 1023)
    return x * _power_of_two(first) * _power_of_two(middle) * _power_of_two(last)


def _is_ordinary(x: Lanes) -> Lanes:
    """Whether `x` is finite and not zero."""
    return (abs(x) < math.inf) & (x != 0.0)


def _frexp(x: Lanes) -> tuple[Lanes, Lanes]:
    x = x.to("f64")
    is_tiny, is_ordinary = abs(x) < 2.0**-1022, _is_ordinary(x)
    normal = where(is_tiny, x * 2.0**64, x)
    mantissa = (normal.bits & ~(0x7FF << 52) | 1022 << 52).view("f64")
    return where(is_ordinary, mantissa, x), normal.field(52, 11) - 1022 - (is_tiny & 64) & is_ordinary


def _fraction(below_one: float, x: Lanes) -> Lanes:
    return (x - x.call("floor")).minimum(below_one)


def _flushed(x: Lanes) -> Lanes:
    return x.steps.apply("flush", "f32", x, 0)


def _without_subnormals(function: Callable[[Lanes], Lanes], x: Lanes) -> Lanes:
    """Applies `function` as the transcendental unit does, flushing f32 subnormals whatever the mode."""
    return _flushed(function(_flushed(x)).to("f32"))


alu(f"v_add_{_ALL} s_add_{_NARROW}", "T T -> T", operator.add)
alu(f"{{v,s}}_sub_{_NARROW}", "T T -> T", operator.sub)
alu(f"v_subrev_{_NARROW}", "T T -> T", lambda a, b: b - a)
alu(f"v_mul_{_ALL} s_mul_{_NARROW}", "T T -> T", operator.mul)
alu("v_mul_{legacy,dx9_zero}_f32", "T T -> T", lambda a, b: where((a == 0.0) | (b == 0.0), 0.0, a * b))
alu("v_fma_f{32,64} v_fma{mk,ak}_f{32,64} s_fma{mk,ak}_f32", "T T T -> T", fma)
alu("v_fmac_f{32,64} s_fmac_f32", "T T old -> T", fma)
alu("v_fma{,_legacy,mk,ak}_f16", "T T T -> T", _narrow_fma)
alu("{v,s}_fmac_f16", "T T old -> T", _narrow_fma)
alu("v_ldexp_f{32,64}", "T i32 -> T", _ldexp)
alu("v_ldexp_f16", "T i16 -> T", _ldexp)
alu(f"v_frexp_mant_{_ALL}", "T -> T", lambda x: _frexp(x)[0])
alu("v_frexp_exp_i32_f{32,64}", "T -> i32", lambda x: _frexp(x)[1])
alu("v_frexp_exp_i16_f16", "T -> i16", lambda x: _frexp(x)[1])

for _name, _function in (("min", smallest), ("max", largest)):
    alu(f"v_{_name}{{,_num}}_{_ALL} s_{_name}{{,_num}}_{_NARROW}", "T T -> T", _function)
    alu(f"v_{_name}3{{,_num}}_{_NARROW}", "T T T -> T", _function)
    packed(f"v_pk_{_name}{{,_num}}_{{f16,bf16}}", 2, _function)
    packed(f"v_pk_{_name}3_num_f16", 3, _function)
for _name in ("minimum", "maximum"):
    _function = partial(_keeping_nan, _name)
    alu(f"v_{_name}_{_ALL} s_{_name}_{_NARROW}", "T T -> T", _function)
    alu(f"v_{_name}3_{_NARROW}", "T T T -> T", _function)
    packed(f"v_pk_{_name}_f16", 2, _function)
    packed(f"v_pk_{_name}3_f16", 3, _function)
alu(f"v_med3{{,_num}}_{_NARROW}", "T T T -> T", _median)
alu(f"v_minmax{{,_num}}_{_NARROW}", "T T T -> T", lambda a, b, c: largest(smallest(a, b), c))
alu(f"v_maxmin{{,_num}}_{_NARROW}", "T T T -> T", lambda a, b, c: smallest(largest(a, b), c))
alu(f"v_minimummaximum_{_NARROW}", "T T T -> T", lambda a, b, c: a.minimum(b).maximum(c))
alu(f"v_maximumminimum_{_NARROW}", "T T T -> T", lambda a, b, c: a.maximum(b).minimum(c))

_ROUNDINGS: dict[str, Callable[[Lanes], Lanes]] = {
    "floor": lambda x: x.call("floor"),
    "ceil": lambda x: -(-x).call("floor"),
    "rndne": lambda x: x.call("rint"),
    "trunc": lambda x: copy_sign(abs(x).call("floor"), x),
}
for _name, _rounding in _ROUNDINGS.items():
    alu(f"v_{_name}_{_ALL} s_{_name}_{_NARROW}", "T -> T", _rounding)
for _type, _precision in (("f16", 11), ("f32", 24), ("f64", 53)):
    alu(f"v_fract_{_type}", "T -> T", partial(_fraction, 1 - 2.0**-_precision))

_TRANSCENDENTALS: dict[str, Callable[[Lanes], Lanes]] = {
    "rcp": lambda x: 1.0 / x,
    "sqrt": lambda x: x.call("sqrt"),
    "rsq": lambda x: 1.0 / x.to("f64").call("sqrt"),
    "exp": lambda x: x.call("exp2"),
    "log": lambda x: x.call("log2"),
}
for _name, _unary in _TRANSCENDENTALS.items():
    alu(f"v{{,_s}}_{_name}_f32 v_{_name}_bf16", "T -> T", partial(_without_subnormals, _unary))
    alu(f"v{{,_s}}_{_name}_f16", "T -> T", _unary)
    if _name not in ("exp", "log"):
        alu(f"v_{_name}_f64", "T -> T", _unary)
alu("v_rcp_iflag_f32", "T -> T", partial(_without_subnormals, _TRANSCENDENTALS["rcp"]))
alu("v_tanh_{f16,bf16,f32}", "T -> T", lambda x: x.call("tanh"))
alu("v_sin_{f16,bf16,f32}", "T -> T", lambda x: sine(x.to("f64")))
alu("v_cos_{f16,bf16,f32}", "T -> T", lambda x: sine(0.25 - abs(x - x.call("rint")).to("f64")))

packed("v_pk_add_{f16,bf16,f32}", 2, operator.add)
packed("v_pk_mul_{f16,bf16,f32}", 2, operator.mul)
packed("v_pk_fma_f32", 3, fma)
packed("v_pk_fma_{f16,bf16}", 3, _narrow_fma)


@instruction("v_pk_fmac_f16")
def _packed_accumulate(op: Operands) -> None:
    words = [op.read(index, "u32") for index in (1, 2, 0)]
    totals = (_narrow_fma(*(op.number(word >> first, "f16") for word in words)) for first in (0, 16))
    op.put(0, pack(*(op.encode(total, "f16") for total in totals)))


@instruction("v_fma_mix{_f32,lo_f16,hi_f16} v_fma_mix{_f32,lo,hi}_bf16")
def _mixed_fma(op: Operands) -> None:
    opcode, values = op.instruction.opcode, []
    narrow = "bf16" if opcode.endswith("bf16") else "f16"
    for slot in range(3):
        operand, type = op.operand(1 + slot), narrow if op.selector("op_sel_hi", slot) else "f32"
        value = op.bits(1 + slot, type)
        value = value >> 16 if op.selector("op_sel", slot) and type == narrow else value
        value = op.with_sign(value, 16 if type == narrow else 32, operand.absolute, operand.negated)
        values.append(op.number(value, type))
    if "mix_f32" in opcode:
        op.put(0, op.encode(fma(*values), "f32"))
    else:
        op.put_field(0, op.encode(fma(*values), narrow), 16 * ("mixhi" in opcode), 16)


@instruction("v_dot2{,c,acc}_f32_{f16,bf16}")
def _dot2(op: Operands) -> None:
    type = type_in(op.instruction.opcode)
    total = op.read(3 if op.count == 4 else 0, "f32").to("f64")
    total = -total if op.selector("neg_lo", 2) else total
    for is_high in (False, True):
        a, b = (packed_source(op, index, type, is_high).to("f64") for index in (1, 2))
        total = fma(a, b, total)
    op.write(0, "f32", total)


@instruction("v_dot4_f32_{fp8,bf8}_{fp8,bf8}")
def _dot4(op: Operands) -> None:
    names = [getattr(op.chip, name) for name in op.instruction.opcode.split("_")[3:]]
    words, total = [op.read(1, "u32"), op.read(2, "u32")], op.read(3, "f32").to("f64")
    for first in range(0, 32, 8):
        a, b = (decode(word, first, name).to("f64") for word, name in zip(words, names, strict=True))
        total = fma(a, b, total)
    op.write(0, "f32", total)


# Division is a sequence: scale the operands away from the ends of the range, refine a reciprocal, scale back,
# and mend the special cases. By type: the mantissa's bits, the exponent's bits, and the power that scales.
_DIVISION = {"f32": (23, 8, 64), "f64": (52, 11, 128)}


def _exponent(x: Lanes) -> Lanes:
    mantissa_bits, exponent_bits, _ = _DIVISION[x.kind]
    return x.field(mantissa_bits, exponent_bits).view("i32")


def _scale_for_division(x: Lanes, divisor: Lanes, dividend: Lanes) -> tuple[Lanes, Lanes]:
    """`v_div_scale` of `x`, the divisor or the dividend. The mask says that the quotient is scaled."""
    mantissa_bits, exponent_bits, power = _DIVISION[x.kind]
    bias, gap = (1 << exponent_bits - 1) - 1, _exponent(dividend) - _exponent(divisor)
    up, down, is_divisor = x * 2.0**power, x * 2.0**-power, x == divisor
    is_huge = abs(divisor) > 2.0 ** (bias - 1)
    underflows = abs(dividend / divisor) < 2.0 ** (1 - bias)
    never, always = x.steps.zero, x.steps.all
    cases = (
        ((dividend == 0.0) | (divisor == 0.0), x * math.nan, never),
        (gap >= (bias + 1) * 3 // 4, where(is_divisor, up, x), always),
        (_exponent(divisor) == 0, up, never),
        (is_huge & underflows, where(is_divisor, down, x), always),
        (is_huge, down, never),
        (underflows, where(x == dividend, up, x), always),
        (_exponent(dividend) <= mantissa_bits + 1, up, never),
    )
    result, mask = x, never
    for applies, value, is_lopsided in reversed(cases):
        result, mask = where(applies, value, result), where(applies, is_lopsided, mask)
    return result, mask


def _finish_division(a: Lanes, b: Lanes, quotient: Lanes, is_scaled: Lanes) -> Lanes:
    mantissa_bits, exponent_bits, power = _DIVISION[a.kind]
    factor = _power_of_two(where(abs(quotient) >= 2.0, power, -power) & is_scaled).to(a.kind)
    # The chip rounds once. Here a subnormal result rounds again, so the first rounding's error breaks a tie.
    total, half_of_least = fma(a, b, quotient), 2.0 ** (power + 1 - 2 ** (exponent_bits - 1) - mantissa_bits)
    dropped, error = total - total * factor / factor, fma(a, b, quotient - total)
    is_tie = (abs(dropped) == half_of_least) & (error != 0.0)
    return where(is_tie, total + copy_sign(dropped, error), total) * factor


def _mend_division(quotient: Lanes, divisor: Lanes, dividend: Lanes) -> Lanes:
    # Where the sequence has broken down, the answer is 0, infinity or NaN, and plain division gives it.
    is_sound = _is_ordinary(divisor) & _is_ordinary(dividend) & ~is_nan(quotient)
    return where(is_sound, copy_sign(quotient, dividend * divisor), dividend / divisor)


alu("v_div_scale_f{32,64}", "T T T -> T mask", _scale_for_division)
alu("v_div_fmas_f{32,64}", "T T T vcc -> T", _finish_division)
alu(f"v_div_fixup_{_ALL} v_div_fixup_legacy_f16", "T T T -> T", _mend_division)
